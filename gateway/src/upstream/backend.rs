//! One backend, and sending a request to it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anteroom_admission::{BackendId, EngineReport, Health};
use anteroom_config::BackendUrl;
use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::ResponseBody;
use super::backend_set::PoolContext;
use super::client::{Connection, IdleConnections, RequestBody, request_body};
use super::health::{HealthTracker, Observation};
use super::prefill::PrefillFindings;

pub struct Backend {
    pub(super) name: Arc<str>,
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

impl Backend {
    pub(super) fn new(url: BackendUrl, server_name: String, context: Arc<PoolContext>) -> Self {
        let authority = BackendUrl { host: server_name.clone(), ..url.clone() }.authority();
        Self {
            name: url.to_string().into(),
            host: authority.try_into().ok(),
            url,
            server_name,
            context,
            idle: IdleConnections::default(),
            findings: PrefillFindings::default(),
            created: Instant::now(),
            last_active: 0.into(),
            id: Mutex::default(),
            tracker: Mutex::default(),
        }
    }

    pub(super) fn set_id(&self, id: Option<BackendId>) {
        *self.id.lock() = id;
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
        path: &str,
        headers: &HeaderMap,
        body: &[Bytes],
    ) -> Result<Response<ResponseBody>, Failure> {
        let timeouts = self.context.settings.load().pool.timeouts;
        loop {
            let request = self.request(Method::POST, path, headers.clone(), body)?;
            let mut sent = pin!(connection.sender.try_send_request(request));
            let deadline = Instant::now() + timeouts.response.0;
            let answer = loop {
                match timeout_at(deadline.min(Instant::now() + timeouts.silence.0), &mut sent).await
                {
                    Ok(answer) => break Ok(answer),
                    Err(_) if Instant::now() >= deadline => break Err(Failure::Timeout),
                    // A reply may take long to begin, so silence alone is not enough.
                    Err(_)
                        if self.is_unresponsive()
                            && self.last_active().elapsed() >= timeouts.silence.0 =>
                    {
                        break Err(Failure::Hung);
                    }
                    Err(_) => {}
                }
            };
            let (failure, why) = match answer {
                Ok(Ok(response)) => {
                    return Ok(ResponseBody::wrap(response, self.clone(), connection));
                }
                // The backend had closed the idle connection, and got none of the request.
                Ok(Err(error)) if connection.is_reused && error.message().is_some() => {
                    connection = self.connection().await?;
                    continue;
                }
                Ok(Err(_)) => (Failure::Broken, "it closes connections without answering"),
                Err(failure) => (failure, "requests time out"),
            };
            self.observe(Observation::Failed, why);
            return Err(failure);
        }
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
        let open = async {
            let connecting = (settings.connector)(self.url.clone(), self.server_name.clone());
            let connecting = timeout(settings.pool.timeouts.connect.0, connecting);
            let transport = connecting.await.context("connecting timed out")??;
            anyhow::Ok(Connection::over(transport).await?)
        };
        open.await.map_err(|error| {
            self.observe(Observation::Unreachable, &format!("{error:#}"));
            Failure::Unreachable
        })
    }

    pub(super) fn is_unresponsive(&self) -> bool {
        self.tracker.lock().is_unresponsive()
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
        self.findings.clear();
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
