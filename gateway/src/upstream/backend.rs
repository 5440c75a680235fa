//! One backend, and sending a request to it.

use std::sync::{Arc, OnceLock};

use anteroom_admission::{BackendId, EngineReport, Health};
use anteroom_config::BackendUrl;
use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::ResponseBody;
use super::backend_set::PoolContext;
use super::client::{Connection, IdleConnections, RequestBody, request_body};
use super::health::{HealthTracker, Observation};

pub struct Backend {
    pub(super) name: Arc<str>,
    pub(super) url: BackendUrl,
    /// Its name for TLS and `Host`. Under DNS discovery the URL has only an address.
    pub(super) server_name: String,
    host: Option<HeaderValue>,
    pub(super) context: Arc<PoolContext>,
    pub(super) idle: IdleConnections,
    id: OnceLock<BackendId>,
    tracker: Mutex<HealthTracker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was sent.
    Unreachable,
    /// The connection ended, and the backend may have taken the work.
    Broken,
    Timeout,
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
            id: OnceLock::new(),
            tracker: Mutex::default(),
        }
    }

    /// Tells it its id in the scheduler, which stays the same while it is listed.
    pub(super) fn set_id(&self, id: BackendId) {
        let _ = self.id.set(id);
    }

    /// Returns when the reply's headers have come. `on_send` is called once there is a connection,
    /// before the first byte goes.
    pub async fn post(
        self: Arc<Self>,
        path: &str,
        headers: &HeaderMap,
        body: &[Bytes],
        mut on_send: impl FnMut(),
    ) -> Result<Response<ResponseBody>, Failure> {
        let timeouts = self.context.settings.load().pool.timeouts;
        loop {
            let request = self.request(Method::POST, path, headers.clone(), body)?;
            let reused = self.idle.take();
            let is_reused = reused.is_some();
            let mut connection = match reused {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await?,
            };
            on_send();
            let sent = connection.sender.try_send_request(request);
            let (failure, why) = match timeout(timeouts.response.0, sent).await {
                Ok(Ok(response)) => return Ok(ResponseBody::wrap(response, self, connection)),
                // The backend had closed the idle connection, and got none of the request.
                Ok(Err(error)) if is_reused && error.message().is_some() => continue,
                Ok(Err(_)) => (Failure::Broken, "it closes connections without answering"),
                Err(_) => (Failure::Timeout, "requests time out"),
            };
            self.observe(Observation::Failed, why);
            return Err(failure);
        }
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

    pub(super) fn health(&self) -> Health {
        self.tracker.lock().health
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
        match health {
            Health::Up => tracing::info!(backend, "backend is up"),
            _ => tracing::warn!(backend, ?health, why, "backend is out of rotation"),
        }
        // Under the tracker's lock, so that the scheduler hears of changes in their order.
        if let Some(&id) = self.id.get() {
            self.context.scheduler.set_health(self.context.pool, id, health);
        }
    }

    pub(super) fn report(&self, report: EngineReport) {
        if let Some(&id) = self.id.get() {
            self.context.scheduler.report(self.context.pool, id, report);
        }
    }
}
