//! Asks a backend, over a connection of its own, for its health, its models and its metrics.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anteroom_protocol::MODELS;
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::backend::{Backend, Failure};
use super::catalog::Listing;
use super::client::IdleConnections;
use super::engine_metrics::{self, Pulse};
use super::health::Observation;

/// vLLM's metrics page is about 55 KB for each engine of a pod.
const MAX_PAGE: usize = 4 << 20;
/// A probe is given up after this long. One that took up to `SLOWEST_USUAL_PROBE` makes the next more patient.
const LONGEST_PROBE: Duration = Duration::from_secs(60);
const SLOWEST_USUAL_PROBE: Duration = Duration::from_secs(15);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const MODELS_INTERVAL: Duration = Duration::from_secs(10);
const METRICS_INTERVAL: Duration = Duration::from_millis(500);
/// While requests wait for a backend to prove that it has room.
const HURRIED_METRICS_INTERVAL: Duration = Duration::from_millis(25);
/// How soon a backend that serves no metrics is asked again.
const METRICS_RETRY: Duration = Duration::from_secs(30);

pub async fn watch(backend: Arc<Backend>, probed: watch::Sender<bool>) {
    let counts_steps = AtomicBool::new(false);
    tokio::join!(
        watch_health(&backend, probed),
        watch_metrics(&backend, &counts_steps),
        watch_progress(&backend, &counts_steps)
    );
}

async fn watch_health(backend: &Backend, probed: watch::Sender<bool>) {
    let (idle, mut models_read, mut took) =
        (IdleConnections::default(), None::<Instant>, Duration::ZERO);
    loop {
        let health = &backend.context.settings.load_full().pool.health;
        let (began, was_up) = (Instant::now(), backend.is_up());
        // A late answer still counts, and shows how long this backend's probes may take.
        let mut probe =
            pin!(get(backend, &idle, &health.path, LONGEST_PROBE.max(health.timeout.0)));
        let patience = health.timeout.0.max(2 * took);
        let time_out = || {
            if backend.last_active() + patience < Instant::now() {
                backend.observe(Observation::ProbeTimedOut, "its health does not answer");
            }
            probed.send_replace(true);
        };
        let answer = loop {
            match timeout(patience, &mut probe).await {
                Ok(answer) => break answer,
                Err(_) => time_out(),
            }
        };
        took =
            if answer.is_ok() { began.elapsed().min(SLOWEST_USUAL_PROBE) } else { Duration::ZERO };
        match answer {
            Ok((status, _)) if status.is_server_error() => {
                backend.observe(Observation::ProbeFailed, &format!("its health is {status}"))
            }
            Ok(_) => {
                if !was_up || models_read.is_none_or(|at| at.elapsed() > MODELS_INTERVAL) {
                    models_read = read_models(backend, &idle).await.then(Instant::now);
                }
                backend.observe(Observation::ProbePassed, "");
            }
            Err(Failure::Broken) => {
                backend.observe(Observation::ProbeTimedOut, "its health does not answer")
            }
            // These have been noted already.
            Err(Failure::Timeout | Failure::Hung | Failure::Unreachable) => {}
        }
        probed.send_replace(true);
        tokio::time::sleep(health.interval.0).await;
    }
}

impl Backend {
    /// Asks for its models now, ahead of the next probe.
    pub async fn refresh_models(&self) {
        read_models(self, &IdleConnections::default()).await;
    }
}

/// Returns whether the backend gave a definite answer.
async fn read_models(backend: &Backend, idle: &IdleConnections) -> bool {
    let pool = &backend.context.settings.load_full().pool;
    let (listing, is_definite) = match get(backend, idle, MODELS, pool.health.timeout.0).await {
        Ok((StatusCode::NOT_FOUND, _)) => {
            let info = get(backend, idle, "/info", pool.health.timeout.0).await;
            (info.ok().and_then(|(_, page)| Listing::of_info(&page)), true)
        }
        Ok((status, page)) if !status.is_server_error() => (Listing::parse(&page), true),
        Err(Failure::Unreachable) => return false,
        _ if backend.is_unread() => (None, false),
        _ => return false,
    };
    if listing.is_none() && pool.models.is_none() {
        tracing::warn!(
            backend = &*backend.name,
            "backend lists no models; set the pool's `models`"
        );
    }
    // One bad answer does not turn a known list into "any model".
    if listing.is_some() || backend.is_unread() {
        backend
            .context
            .change_catalog(|catalog| catalog.learn(&backend.name, listing.unwrap_or_default()));
    }
    is_definite
}

/// Pacing needs the metrics often. Under a fixed cap they only tell whether the engine is working.
async fn watch_metrics(backend: &Backend, counts_steps: &AtomicBool) {
    let (idle, mut progress) = (IdleConnections::default(), None);
    loop {
        let pool = &backend.context.settings.load_full().pool;
        let is_paced = pool.max_concurrency_per_backend.is_none();
        let (mut pause, mut may_hurry) =
            (if is_paced { METRICS_INTERVAL } else { PROGRESS_INTERVAL }, false);
        let mut pulse = Pulse::default();
        if pool.engine_metrics
            && let Ok((status, page)) = get(backend, &idle, "/metrics", pool.health.timeout.0).await
        {
            let page = String::from_utf8_lossy(&page);
            pulse = engine_metrics::pulse(&page);
            if progress.replace(pulse.progress).is_some_and(|old| old != pulse.progress) {
                backend.note_activity(Instant::now());
            }
            match engine_metrics::read(&page) {
                Some(report) if is_paced && !backend.is_down() => {
                    backend.report(report);
                    may_hurry = true;
                }
                // One that is still loading may have metrics later.
                None if pulse == Pulse::default() && status != StatusCode::SERVICE_UNAVAILABLE => {
                    pause = METRICS_RETRY
                }
                _ => {}
            }
        }
        counts_steps.store(pulse.counts_steps, Relaxed);
        backend.observe(Observation::Asleep(pulse.is_asleep), "its engine is asleep");
        let wanted = async {
            tokio::time::sleep(HURRIED_METRICS_INTERVAL).await;
            backend.context.turn_to_read_early().await;
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = wanted, if may_hurry => {}
        }
    }
}

/// Notices an engine that takes requests and does nothing with them.
async fn watch_progress(backend: &Backend, counts_steps: &AtomicBool) {
    let mut last_active = backend.last_active();
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let ([has_whole, has_streams], has_counters) =
            (backend.is_awaited(), counts_steps.load(Relaxed));
        let observation = match std::mem::replace(&mut last_active, backend.last_active()) {
            before if before != last_active => Observation::Progressed,
            // Without counters, a reply that is not streamed shows nothing until its end.
            _ if has_streams || (has_whole && has_counters) => {
                Observation::Stalled { time: PROGRESS_INTERVAL, has_counters }
            }
            _ => Observation::Idle,
        };
        backend.observe(observation, "its engine has requests and makes no progress");
        backend.idle.close_stale();
    }
}

async fn get(
    backend: &Backend,
    idle: &IdleConnections,
    path: &str,
    limit: Duration,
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
    let page = timeout(limit, fetch).await.map_err(|_| Failure::Timeout)?.ok_or(Failure::Broken)?;
    idle.put(connection, false);
    Ok(page)
}
