//! Asks a backend, over a connection of its own, for its health, its models and its metrics.

use std::sync::Arc;
use std::time::Duration;

use anteroom_protocol::MODELS;
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::backend::{Backend, Failure};
use super::backend_set::Models;
use super::client::IdleConnections;
use super::engine_metrics;
use super::health::Observation;

/// vLLM's metrics page is about 55 KB for each engine of a pod.
const MAX_PAGE: usize = 4 << 20;
const MAX_MODELS: usize = 4096;
const MODELS_INTERVAL: Duration = Duration::from_secs(10);
const METRICS_INTERVAL: Duration = Duration::from_millis(500);
/// While requests wait for a backend to prove that it has room.
const HURRIED_METRICS_INTERVAL: Duration = Duration::from_millis(25);
/// How soon a backend that serves no metrics is asked again.
const METRICS_RETRY: Duration = Duration::from_secs(30);

pub async fn watch(backend: Arc<Backend>, probed: watch::Sender<bool>) {
    tokio::join!(watch_health(&backend, probed), watch_metrics(&backend));
}

async fn watch_health(backend: &Backend, probed: watch::Sender<bool>) {
    let (idle, mut models_read) = (IdleConnections::default(), None::<Instant>);
    loop {
        let settings = backend.context.settings.load_full();
        let was_up = backend.is_up();
        match get(backend, &idle, &settings.pool.health.path).await {
            Ok((status, _)) if status.is_server_error() => {
                backend.observe(Observation::ProbeFailed, &format!("its health is {status}"))
            }
            Ok(_) => {
                let is_due = !was_up || models_read.is_none_or(|at| at.elapsed() > MODELS_INTERVAL);
                if is_due && read_models(backend, &idle).await {
                    models_read = Some(Instant::now());
                }
                backend.observe(Observation::ProbePassed, "");
            }
            Err(Failure::Timeout | Failure::Hung | Failure::Broken) => {
                backend.observe(Observation::ProbeTimedOut, "its health does not answer")
            }
            // Connecting has already noted this.
            Err(Failure::Unreachable) => {}
        }
        probed.send_replace(true);
        backend.idle.close_stale();
        tokio::time::sleep(settings.pool.health.interval.0).await;
    }
}

/// Returns whether the backend gave a definite answer.
async fn read_models(backend: &Backend, idle: &IdleConnections) -> bool {
    #[derive(Deserialize)]
    struct List {
        data: Vec<Model>,
    }
    #[derive(Deserialize)]
    struct Model {
        id: String,
        max_model_len: Option<u64>,
    }
    if backend.context.settings.load().pool.models.is_some() {
        return false;
    }
    let Ok((status, body)) = get(backend, idle, MODELS).await else { return false };
    match serde_json::from_slice::<List>(&body) {
        Ok(list) => {
            let models = list
                .data
                .into_iter()
                .take(MAX_MODELS)
                .map(|model| (model.id.into(), model.max_model_len));
            backend.context.learn_models(&backend.name, models.collect::<Models>());
        }
        Err(_) => {
            tracing::warn!(backend = &*backend.name, %status, "backend lists no models; set the pool's `models`")
        }
    }
    true
}

/// Pacing needs the metrics often. Under a fixed cap they only tell a silent stream from a hung engine.
async fn watch_metrics(backend: &Backend) {
    let (idle, mut activity) = (IdleConnections::default(), None);
    loop {
        let pool = &backend.context.settings.load_full().pool;
        let is_paced = pool.max_concurrency_per_backend.is_none();
        let unhurried = (pool.timeouts.silence.0 / 4).clamp(METRICS_INTERVAL, METRICS_RETRY);
        let (mut pause, mut may_hurry) =
            (if is_paced { METRICS_INTERVAL } else { unhurried }, false);
        if pool.engine_metrics
            && backend.is_up()
            && let Ok((_, page)) = get(backend, &idle, "/metrics").await
        {
            match engine_metrics::read(&String::from_utf8_lossy(&page)) {
                Some(report) => {
                    if activity.replace(report.activity).is_some_and(|old| old != report.activity) {
                        backend.note_activity(Instant::now());
                    }
                    if is_paced {
                        backend.report(report);
                        may_hurry = true;
                    }
                }
                None => pause = METRICS_RETRY,
            }
        }
        let wanted = async {
            tokio::time::sleep(HURRIED_METRICS_INTERVAL).await;
            backend.context.scheduler.reports_wanted(backend.context.pool).await;
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = wanted, if may_hurry => {}
        }
    }
}

async fn get(
    backend: &Backend,
    idle: &IdleConnections,
    path: &str,
) -> Result<(StatusCode, Bytes), Failure> {
    let request = backend.request(Method::GET, path, HeaderMap::new(), &[])?;
    let mut connection = match idle.take() {
        Some(connection) => connection,
        None => backend.connect().await?,
    };
    let fetch = async {
        let (head, body) = connection.sender.send_request(request).await.ok()?.into_parts();
        Some((head.status, Limited::new(body, MAX_PAGE).collect().await.ok()?.to_bytes()))
    };
    let limit = backend.context.settings.load().pool.health.timeout.0;
    let page = timeout(limit, fetch).await.map_err(|_| Failure::Timeout)?.ok_or(Failure::Broken)?;
    idle.put(connection, false);
    Ok(page)
}
