//! One backend, and sending a request to it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anteroom_admission::{BackendId, EngineReport, Health};
use anteroom_config::{BackendUrl, Digest};
use anteroom_protocol::{Api, Route};
use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::client::{Connection, IdleConnections, RequestBody, request_body};
use super::context::PoolContext;
use super::health::{HealthTracker, Observation};
use super::prefill::PrefillFindings;
use super::response::UNRESPONSIVE_SILENCE;
use super::{Client, ResponseBody};

/// How soon connecting is tried again when this process has no file descriptor to spare.
const SHORTAGE_RETRY: Duration = Duration::from_millis(20);

/// After this many doubts in a row, each further one counts as a failure.
const DOUBTS: u32 = 6;
/// A request that is given up sooner says nothing of its backend.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(1);

pub struct Backend {
    pub(super) name: Arc<str>,
    /// Stands for it in the ids of responses that it stores, the same on every gateway.
    pub mark: String,
    pub(super) url: BackendUrl,
    /// Its name for TLS and `Host`. Under DNS discovery the URL has only an address.
    pub(super) server_name: String,
    host: Option<HeaderValue>,
    pub(super) context: Arc<PoolContext>,
    pub(super) idle: IdleConnections,
    pub(super) findings: PrefillFindings,
    created: Instant,
    /// In tenths of a second from `created`.
    last_active: AtomicU64,
    /// The requests that wait for it to send something: whole replies, and streams.
    awaiting: [AtomicU32; 2],
    /// The requests that it has rejected or left unanswered since it last served one.
    doubts: AtomicU32,
    /// In the scheduler; `None` once it has been removed, since a successor may get the same.
    id: Mutex<Option<BackendId>>,
    tracker: Mutex<HealthTracker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was sent.
    Unreachable,
    /// The connection ended, and the backend may have taken the work.
    Broken,
    /// No reply began within `timeouts.response`.
    Timeout,
    /// The whole backend has fallen silent.
    Hung,
}

/// What a request's fate says about its backend depends on these.
#[derive(Clone, Copy)]
pub struct Sender {
    pub client: Client,
    pub is_streamed: bool,
    /// It does not run the model, so an answer does not show that the engine works.
    pub is_light: bool,
}

/// Doubts a backend that has shown no sign of work by the time that a request is given up.
struct Unanswered<'a> {
    backend: &'a Arc<Backend>,
    sender: Sender,
    /// `None` once the backend has answered.
    since: Option<Instant>,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| {
            since.elapsed() >= SHORTEST_PATIENCE && self.backend.last_active() <= since
        }) {
            self.backend.doubt(self.sender);
        }
    }
}

/// Counts a request as waiting on its backend, until it is dropped.
pub(super) struct Awaiting<'a>(&'a AtomicU32);

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Backend {
    pub(super) fn new(url: BackendUrl, server_name: String, context: Arc<PoolContext>) -> Self {
        let authority = BackendUrl { host: server_name.clone(), ..url.clone() }.authority();
        Self {
            name: url.to_string().into(),
            mark: hex::encode(&Digest::of(url.to_string().as_bytes()).0[..4]),
            host: authority.try_into().ok(),
            url,
            server_name,
            context,
            idle: IdleConnections::default(),
            findings: PrefillFindings::default(),
            created: Instant::now(),
            last_active: 0.into(),
            awaiting: Default::default(),
            doubts: 0.into(),
            id: Mutex::default(),
            tracker: Mutex::default(),
        }
    }

    pub(super) fn set_id(&self, id: Option<BackendId>) {
        *self.id.lock() = id;
    }

    pub fn id(&self) -> Option<BackendId> {
        *self.id.lock()
    }

    /// True unless it is known not to.
    pub fn may_have(&self, model: &str) -> bool {
        self.context.catalog.read().may_have(&self.name, model)
    }

    pub fn honours_salt(&self, api: Api) -> bool {
        self.context.catalog.read().honours_salt(&self.name, api)
    }

    /// Whether it has yet to be asked for its models.
    pub fn is_unread(&self) -> bool {
        self.context.catalog.read().is_unread(&self.name)
    }

    /// An idle connection, or else a new one.
    pub async fn connection(&self) -> Result<Connection, Failure> {
        match self.idle.take() {
            Some(connection) => Ok(connection),
            None => Box::pin(self.connect()).await,
        }
    }

    /// Returns when the reply's headers have come.
    pub async fn post(
        self: &Arc<Self>,
        mut connection: Connection,
        route: Route,
        headers: &HeaderMap,
        body: &[Bytes],
        sender: Sender,
    ) -> Result<Response<ResponseBody>, Failure> {
        let method = if route.api == Api::Info { Method::GET } else { Method::POST };
        let _awaiting = self.await_output(sender);
        let timeouts = self.context.settings.load().pool.timeouts;
        let mut unanswered = Unanswered { backend: self, sender, since: Some(Instant::now()) };
        loop {
            let request = self.request(method.clone(), route.path, headers.clone(), body)?;
            let mut sent = pin!(connection.sender.try_send_request(request));
            let deadline = Instant::now() + timeouts.response.0;
            let silence = timeouts.silence.0.min(UNRESPONSIVE_SILENCE);
            let answer = loop {
                match timeout_at(deadline.min(Instant::now() + silence), &mut sent).await {
                    Ok(answer) => break Ok(answer),
                    Err(_) if Instant::now() >= deadline => break Err(Failure::Timeout),
                    // A reply may take long to begin, so silence alone is not enough.
                    Err(_) if self.is_unresponsive() && self.last_active().elapsed() >= silence => {
                        break Err(Failure::Hung);
                    }
                    Err(_) => {}
                }
            };
            unanswered.since = None;
            let failure = match answer {
                Ok(Ok(response)) => {
                    return Ok(ResponseBody::wrap(response, self.clone(), connection, sender));
                }
                // The backend had closed the idle connection, and got none of the request.
                Ok(Err(error)) if connection.is_reused && error.message().is_some() => {
                    connection = self.connection().await?;
                    continue;
                }
                Ok(Err(_)) => Failure::Broken,
                Err(failure) => failure,
            };
            self.context.judge(self, sender.client, false);
            return Err(failure);
        }
    }

    pub(super) fn await_output(&self, sender: Sender) -> Option<Awaiting<'_>> {
        let count =
            Some(&self.awaiting[usize::from(sender.is_streamed)]).filter(|_| !sender.is_light)?;
        count.fetch_add(1, Relaxed);
        Some(Awaiting(count))
    }

    /// Whether any request waits for it to send a whole reply, and whether any stream does.
    pub(super) fn is_awaited(&self) -> [bool; 2] {
        self.awaiting.each_ref().map(|count| count.load(Relaxed) > 0)
    }

    /// Notes that the engine is generating: a reply has moved on, or its counters have.
    pub(super) fn note_activity(&self, now: Instant) {
        let tenths = (now.saturating_duration_since(self.created).as_millis() / 100) as u64;
        // Every chunk comes here, and threads can share a value that they only read.
        if self.last_active.load(Relaxed) < tenths {
            self.last_active.store(tenths, Relaxed);
        }
    }

    pub(super) fn last_active(&self) -> Instant {
        self.created + Duration::from_millis(100 * self.last_active.load(Relaxed))
    }

    /// Adds the backend's path prefix, host and key, and the body's length.
    pub(super) fn request(
        &self,
        method: Method,
        path: &str,
        mut headers: HeaderMap,
        body: &[Bytes],
    ) -> Result<Request<RequestBody>, Failure> {
        let authorization = self.context.settings.load().authorization.clone();
        headers.extend(self.host.clone().map(|host| (HOST, host)));
        headers.extend(authorization.map(|key| (AUTHORIZATION, key)));
        headers.insert(CONTENT_LENGTH, body.iter().map(Bytes::len).sum::<usize>().into());
        let request = Request::builder().method(method).uri([&self.url.prefix, path].concat());
        let mut request = request.body(request_body(body)).map_err(|error| {
            self.observe(Observation::Unreachable, &format!("its path is not valid: {error}"));
            Failure::Unreachable
        })?;
        *request.headers_mut() = headers;
        Ok(request)
    }

    pub(super) async fn connect(&self) -> Result<Connection, Failure> {
        let settings = self.context.settings.load_full();
        let mut is_our_fault = false;
        let open = async {
            loop {
                match (settings.connector)(self.url.clone(), self.server_name.clone()).await {
                    Err(error) if is_local_shortage(&error) => is_our_fault = true,
                    transport => return anyhow::Ok(Connection::over(transport?).await?),
                }
                self.idle.clear();
                tokio::time::sleep(SHORTAGE_RETRY).await;
            }
        };
        let opened = timeout(settings.pool.timeouts.connect.0, open).await;
        opened.context("connecting timed out").flatten().map_err(|error| {
            match is_our_fault {
                true => tracing::warn!("this process is out of file descriptors"),
                false => self.observe(Observation::Unreachable, &format!("{error:#}")),
            }
            Failure::Unreachable
        })
    }

    pub(super) fn is_unresponsive(&self) -> bool {
        self.tracker.lock().is_unresponsive()
    }

    pub fn is_down(&self) -> bool {
        self.tracker.lock().health == Health::Down
    }

    pub(super) fn note_served(&self) {
        self.doubts.store(0, Relaxed);
        self.note_activity(Instant::now());
        self.observe(Observation::Served, "");
    }

    /// Notes a request that came to nothing, in a way that is usually its client's doing.
    pub(super) fn doubt(self: &Arc<Self>, sender: Sender) {
        if !sender.is_light && self.doubts.fetch_add(1, Relaxed) >= DOUBTS {
            self.context.judge(self, sender.client, false);
        }
    }

    pub fn is_up(&self) -> bool {
        self.tracker.lock().health == Health::Up
    }

    /// Updates its health. `why` is logged if this takes it out of rotation.
    pub(super) fn observe(&self, observation: Observation, why: &str) {
        let mut tracker = self.tracker.lock();
        let before = tracker.health;
        tracker.observe(Instant::now().into_std(), observation);
        let (health, backend) = (tracker.health, &*self.name);
        if health == before {
            return;
        }
        if matches!(observation, Observation::Unreachable) || health == Health::Down {
            self.findings.clear();
        }
        // Time alone can move it from down to suspect, for the reason that it had.
        if health == Health::Up || health > before {
            self.context.note_event(
                &self.name,
                Some(health),
                if health == Health::Up { "" } else { why },
            );
        }
        match health {
            Health::Up => tracing::info!(backend, "backend is up"),
            _ => tracing::warn!(backend, ?health, why, "backend is out of rotation"),
        }
        // Under the tracker's lock, so that the scheduler hears of changes in their order.
        if let Some(id) = *self.id.lock() {
            self.context.scheduler.set_health(self.context.pool, id, health);
        }
    }

    pub(super) fn report(&self, report: EngineReport) {
        if let Some(id) = *self.id.lock() {
            self.context.scheduler.report(self.context.pool, id, report);
        }
    }
}

fn is_local_shortage(error: &anyhow::Error) -> bool {
    /// `ENFILE` and `EMFILE`.
    const NO_DESCRIPTOR: [i32; 2] = [23, 24];
    let code = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    code.is_some_and(|code| NO_DESCRIPTOR.contains(&code))
}
