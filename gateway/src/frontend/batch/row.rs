//! One row of a batch, through the same lifecycle as any request. Where a client would be told to come
//! back, the row does.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anteroom_admission::{BucketLevel, Reason, Seconds};
use anteroom_protocol::Route;
use anteroom_store::{Charge, DAY, Row, RowResult, Status, Time, new_id, now};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use parking_lot::Mutex;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::time::{Instant, sleep, sleep_until};

use super::lane::Lane;
use crate::lifecycle::{
    CLASS, Call, Caller, Origin, RETRY_COUNT, Rejection, RoutingTable, whole_body,
};
use crate::telemetry::{Outcome, Record, RequestId, Watcher};

/// A row whose backend fails this often goes to the error file.
const MAX_FAILURES: u32 = 3;
/// The wait after a failure, times the number of failures.
const FAILURE_WAIT: Seconds = 0.5;
const RETRY_WAIT: (Seconds, Seconds) = (0.02, 5.0);
const MAX_REPLY_BYTES: usize = 256 << 20;
/// The part of each rate limit's bucket that rows leave for the tenant's other requests.
const BUCKET_LEFT: f64 = 0.5;
/// Limits may be raised, so a lane tries again after this long at most.
const LONGEST_PAUSE: Seconds = 60.0;
/// For this long after a batch was made, its key may only have not reached this gateway yet. In seconds.
const ISSUED_KEY_DELAY: Time = 5;
const CONFIGURATION_DELAY: Time = 300;

/// While rate limits hold a lane back, its rows go one at a time, each when the buckets allow.
#[derive(Default)]
pub struct Throttle {
    paused_until: Mutex<Option<Instant>>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Throttle {
    async fn wait(&self) -> Option<OwnedMutexGuard<()>> {
        (*self.paused_until.lock())?;
        let turn = self.turn.clone().lock_owned().await;
        let until = (*self.paused_until.lock())?;
        sleep_until(until).await;
        Some(turn)
    }

    fn pause(&self, wait: Seconds) {
        let until = || Instant::now() + Duration::from_secs_f64(wait.min(LONGEST_PAUSE));
        *self.paused_until.lock() = (wait > 0.0).then(until);
    }
}

/// What a row holds and has learned, which its attempts' records change.
struct Progress {
    lane: Arc<Lane>,
    /// Its place among the lane's waiting rows, and its turn under the throttle. It gives both up when it starts.
    place: Option<OwnedSemaphorePermit>,
    turn: Option<OwnedMutexGuard<()>>,
    has_started: bool,
    ending: Option<Ending>,
}

/// How one attempt ended.
struct Ending {
    outcome: Outcome,
    retry_after: Option<Seconds>,
    charge: Option<Charge>,
}

const UNFINISHED: Ending =
    Ending { outcome: Outcome::BACKEND_ERROR, retry_after: None, charge: None };

impl Watcher for Mutex<Progress> {
    fn started(&self, record: &Record) {
        let progress = &mut *self.lock();
        if std::mem::replace(&mut progress.has_started, true) {
            return;
        }
        progress.lane.running.fetch_add(1, Relaxed);
        progress.lane.forecast.lock().learn(record);
        let refill = |BucketLevel { rate, level }| rate.wait(level, BUCKET_LEFT * rate.burst);
        let waits = [record.quota.requests, record.quota.tokens].into_iter().flatten().map(refill);
        progress.lane.throttle.pause(waits.fold(0.0, f64::max) - record.waited.as_secs_f64());
        progress.turn = None;
        // In dry-run nothing waits. A row that would have keeps its place, or the batch would flood the engines.
        progress.place.take_if(|_| record.dry_run.is_none());
    }

    fn ended(&self, record: &Record, outcome: Outcome, charge: Option<Charge>) {
        let progress = &mut *self.lock();
        if std::mem::take(&mut progress.has_started) {
            progress.lane.running.fetch_sub(1, Relaxed);
            progress.lane.forecast.lock().learn(record);
        }
        if [Reason::RateRequests, Reason::RateTokens].iter().any(|it| it.code() == outcome.0) {
            progress.lane.throttle.pause(record.retry_after.unwrap_or(0.0));
        }
        progress.turn = None;
        progress.ending = Some(Ending { outcome, retry_after: record.retry_after, charge });
    }
}

/// What one attempt gave.
struct Attempt {
    status: StatusCode,
    request_id: RequestId,
    /// `None` if it broke off.
    reply: Option<Bytes>,
}

/// Sends the row once, as its key. If that is gone, the reply is a 401.
async fn attempt(
    lane: &Lane,
    route: Route,
    found: Option<(Arc<Caller>, Arc<RoutingTable>)>,
    (body, is_retry): (Bytes, bool),
    mut record: Box<Record>,
) -> Attempt {
    let request_id = record.id;
    let response = match found {
        Some((caller, routing)) => {
            let lowest = routing.config.classes.last().map(|class| class.name.as_bytes());
            let class = lowest.and_then(|name| HeaderValue::from_bytes(name).ok());
            let mut headers = HeaderMap::from_iter(class.map(|class| (CLASS, class)));
            headers.insert(RETRY_COUNT, u16::from(is_retry).into());
            record.caller = Some(caller.identity.clone());
            let call = Call { caller, route, routing, headers };
            lane.runner.frontend.lifecycle.clone().respond(call, Full::new(body), record).await
        }
        None => {
            record.outcome = Some(Rejection::InvalidKey.outcome());
            Rejection::InvalidKey.response(route.api.dialect(), &mut record).map(whole_body)
        }
    };
    let status = response.status();
    let reply = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    Attempt { status, request_id, reply: reply.ok().map(|reply| reply.to_bytes()) }
}

/// `None` if its lane has stopped first. An attempt that has started by then is allowed to finish.
pub async fn run(
    lane: Arc<Lane>,
    route: Route,
    row: Row,
    place: Option<OwnedSemaphorePermit>,
) -> Option<RowResult> {
    let progress =
        Progress { lane: lane.clone(), place, turn: None, has_started: false, ending: None };
    let progress = Arc::new(Mutex::new(progress));
    let mut attempts = pin!(until_answered(&lane, route, row, &progress));
    tokio::select! {
        biased;
        () = lane.stopped.cancelled() => {}
        result = &mut attempts => return result,
    }
    let is_under_way = {
        let progress = progress.lock();
        progress.has_started || progress.ending.is_some()
    };
    if is_under_way { attempts.await } else { None }
}

async fn until_answered(
    lane: &Lane,
    route: Route,
    row: Row,
    progress: &Arc<Mutex<Progress>>,
) -> Option<RowResult> {
    let (frontend, batch) = (&lane.runner.frontend, &lane.batch);
    let (origin, body) = (Origin::named(&batch.key_origin), Bytes::from(row.body));
    let (mut failures, mut is_retry) = (0, false);
    loop {
        let turn = lane.throttle.wait().await;
        let found = frontend.caller_named(origin, (&batch.tenant, &batch.key));
        let delay = if origin == Origin::Issued { ISSUED_KEY_DELAY } else { CONFIGURATION_DELAY };
        let is_known = found.is_some();
        if !is_known && (now() < batch.created_at + delay || !frontend.directory.is_loaded()) {
            sleep(Duration::from_secs(1)).await;
            continue;
        }
        progress.lock().turn = turn;
        let mut record = Record::begin(frontend.telemetry.clone(), Arc::default());
        record.join_trace(&http::HeaderMap::new());
        record.route = route.path;
        record.watcher = Some(progress.clone());
        record.client_id = Some(format!("{}:{}", batch.id, row.line));
        let Attempt { status, request_id, reply } =
            attempt(lane, route, found, (body.clone(), is_retry), record).await;

        let Ending { outcome, retry_after, charge } =
            progress.lock().ending.take().unwrap_or(UNFINISHED);
        let has_failed = reply.is_none()
            || matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT)
            // A reload has removed the key on the way. It may have added it again.
            || (is_known && status == StatusCode::UNAUTHORIZED);
        failures += u32::from(has_failed);
        // The model has answered before, so its backends are only being replaced.
        let is_model_away =
            outcome == Rejection::ModelNotFound.outcome() && lane.has_succeeded.load(Relaxed);
        let wait = match outcome {
            _ if has_failed => {
                (failures < MAX_FAILURES).then_some(FAILURE_WAIT * f64::from(failures))
            }
            _ if is_model_away => Some(RETRY_WAIT.1),
            Outcome::BUDGET_EXHAUSTED => None,
            // A limit of 0 gives a day's wait.
            _ => retry_after.filter(|&wait| wait < DAY as Seconds),
        };
        let Some(wait) = wait else {
            let is_success = status.is_success() && reply.is_some();
            lane.has_succeeded.fetch_or(is_success, Relaxed);
            let text = match reply {
                Some(reply) => answered(&row.custom_id, status, request_id.as_str(), &reply),
                None => unanswered(
                    &row.custom_id,
                    "backend_error",
                    "The model server broke off its reply.",
                ),
            };
            return Some(RowResult { line: row.line, is_success, text, charge });
        };
        if lane.stopped.is_cancelled() {
            return None;
        }
        // It waits in the place of a new row, so that a backend which fails everything uses up few rows.
        if progress.lock().place.is_none() {
            let place = lane.place(body.len()).await;
            progress.lock().place = place;
        }
        is_retry = true;
        sleep(Duration::from_secs_f64(wait.clamp(RETRY_WAIT.0, RETRY_WAIT.1))).await;
    }
}

/// A line of a result file, from parts that are JSON already.
fn line(custom_id: &str, response: &str, error: &str) -> Vec<u8> {
    let id = new_id("batch_req_");
    let mut line =
        format!(r#"{{"id":"{id}","custom_id":{custom_id},"response":{response},"error":{error}}}"#);
    line.push('\n');
    line.into_bytes()
}

fn answered(custom_id: &str, status: StatusCode, request_id: &str, reply: &[u8]) -> Vec<u8> {
    let reply = String::from_utf8_lossy(reply);
    let body = match serde_json::from_str::<&RawValue>(&reply) {
        // In valid JSON, a line break can only be white space.
        Ok(json) => json.get().replace(['\n', '\r'], " "),
        Err(_) => json!(reply).to_string(),
    };
    let status = status.as_u16();
    let response =
        format!(r#"{{"status_code":{status},"request_id":"{request_id}","body":{body}}}"#);
    line(custom_id, &response, "null")
}

fn unanswered(custom_id: &str, code: &str, message: &str) -> Vec<u8> {
    line(custom_id, "null", &json!({"code": code, "message": message}).to_string())
}

/// The line of a row whose batch ended as `status` before the row did.
pub fn stopped(status: Status, custom_id: &str) -> Vec<u8> {
    match status {
        Status::Cancelled => {
            unanswered(custom_id, "batch_cancelled", "The batch was cancelled first.")
        }
        _ => unanswered(custom_id, "batch_expired", "The batch's window ended first."),
    }
}
