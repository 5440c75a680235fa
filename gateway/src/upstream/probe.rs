//! Asks a backend, over a connection of its own, for its health, its models and its metrics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_admission::Health;
use http::StatusCode;
use serde::Deserialize;
use tokio::sync::watch;

use super::connections::Idle;
use super::fleet::Models;
use super::health::Sign;
use super::{Backend, engine_metrics};
use crate::inbound::route::MODELS;

/// vLLM's metrics page is about 55 KB for each engine of a pod.
const MAX_PAGE: usize = 4 << 20;
const MAX_MODELS: usize = 4096;
const MODELS_INTERVAL: Duration = Duration::from_secs(10);
const METRICS_INTERVAL: Duration = Duration::from_millis(500);
/// How soon a backend that serves no metrics is asked again.
const METRICS_RETRY: Duration = Duration::from_secs(30);

pub async fn watch(backend: Arc<Backend>, probed: watch::Sender<bool>) {
    tokio::join!(watch_health(&backend, probed), watch_metrics(&backend));
}

async fn watch_health(backend: &Backend, probed: watch::Sender<bool>) {
    let (idle, mut models_read) = (Idle::default(), None::<Instant>);
    loop {
        let settings = backend.shared.settings.load_full();
        let was_up = backend.health() == Health::Up;
        match get(backend, &idle, &settings.pool.health.path).await {
            Ok((status, _)) if status.is_server_error() => {
                backend.see(Sign::ProbeFailed, &format!("its health is {status}"))
            }
            Ok(_) => {
                let is_due = !was_up || models_read.is_none_or(|at| at.elapsed() > MODELS_INTERVAL);
                if is_due && read_models(backend, &idle).await {
                    models_read = Some(Instant::now());
                }
                backend.see(Sign::ProbePassed, "");
            }
            Err(Sign::ProbeTimedOut) => {
                backend.see(Sign::ProbeTimedOut, "its health does not answer")
            }
            Err(_) => {}
        }
        probed.send_replace(true);
        backend.idle.close_stale();
        tokio::time::sleep(settings.pool.health.interval.0).await;
    }
}

/// Returns whether the backend gave a definite answer.
async fn read_models(backend: &Backend, idle: &Idle) -> bool {
    #[derive(Deserialize)]
    struct List {
        data: Vec<Model>,
    }
    #[derive(Deserialize)]
    struct Model {
        id: String,
        max_model_len: Option<u64>,
    }
    if backend.shared.settings.load().pool.models.is_some() {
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
            backend.shared.learn_models(&backend.name, models.collect::<Models>());
        }
        Err(_) => {
            tracing::warn!(backend = &*backend.name, %status, "backend lists no models; set the pool's `models`")
        }
    }
    true
}

async fn watch_metrics(backend: &Backend) {
    let idle = Idle::default();
    loop {
        let pool = &backend.shared.settings.load_full().pool;
        let mut pause = METRICS_INTERVAL;
        if pool.engine_metrics
            && pool.max_concurrency_per_backend.is_none()
            && backend.health() == Health::Up
        {
            match get(backend, &idle, "/metrics")
                .await
                .map(|(_, page)| engine_metrics::read(&String::from_utf8_lossy(&page)))
            {
                Ok(Some(report)) => backend.report(report),
                Ok(None) => pause = METRICS_RETRY,
                Err(_) => {}
            }
        }
        tokio::time::sleep(pause).await;
    }
}

async fn get(backend: &Backend, idle: &Idle, path: &str) -> Result<(StatusCode, Vec<u8>), Sign> {
    let mut connection = match idle.take() {
        Some(connection) => connection,
        None => backend.connect().await.ok_or(Sign::Unreachable)?,
    };
    let head = backend.head(&backend.shared.settings.load(), "GET", path, &[], &[]);
    let fetch = async {
        Some((
            connection.send(&head, &[], |_| ()).await.ok()?.0,
            connection.collect(MAX_PAGE).await?,
        ))
    };
    let timeout = backend.shared.settings.load().pool.health.timeout.0;
    let page =
        tokio::time::timeout(timeout, fetch).await.ok().flatten().ok_or(Sign::ProbeTimedOut)?;
    idle.put(connection, false);
    Ok(page)
}
