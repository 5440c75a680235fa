//! One backend, and sending a request to it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anteroom_admission::{BackendId, EngineReport, Health};
use anteroom_config::BackendUrl;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, Uri};
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::connections::{Idle, Sender, connect};
use super::fleet::Shared;
use super::health::{Judge, Sign};
use crate::inbound::rewrite::Spliced;
use crate::sharing::{Account, Names};

pub struct Backend {
    pub name: Arc<str>,
    pub(super) url: BackendUrl,
    /// The name that it knows itself by, which DNS discovery keeps apart from its address.
    pub(super) server_name: String,
    host: Option<HeaderValue>,
    pub(super) shared: Arc<Shared>,
    pub(super) idle: Idle,
    id: OnceLock<BackendId>,
    judge: Mutex<Judge>,
    /// Lets the usual request end without taking `judge`.
    is_clean: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was sent.
    Unreachable,
    /// It may have taken the work.
    Broken,
    Timeout,
}

/// The connection that a reply is arriving on. Dropping it closes the connection.
pub struct Link {
    backend: Arc<Backend>,
    sender: Sender,
    silence: Duration,
}

impl Link {
    pub fn silence(&self) -> Duration {
        self.silence
    }

    pub fn succeeded(self, was_stream: bool) {
        self.backend.idle.put(self.sender, was_stream);
        if !self.backend.is_clean.load(Relaxed) {
            self.backend.see(Sign::Served, "");
        }
    }

    pub fn failed(self) {
        self.backend.see(Sign::Failed, "requests keep failing");
    }
}

impl Backend {
    pub(super) fn new(url: BackendUrl, server_name: String, shared: Arc<Shared>) -> Self {
        let authority = BackendUrl { host: server_name.clone(), ..url.clone() }.authority();
        Self {
            name: url.to_string().into(),
            host: HeaderValue::try_from(authority).ok(),
            url,
            server_name,
            shared,
            idle: Idle::default(),
            id: OnceLock::new(),
            judge: Mutex::default(),
            is_clean: AtomicBool::new(true),
        }
    }

    /// Tells it its handle in admission, which stays the same while it is listed.
    pub fn attach(&self, id: BackendId) {
        let _ = self.id.set(id);
    }

    /// Its account in Redis, if it has a fixed cap.
    pub fn shared_cap(&self, names: &Names) -> Option<Account> {
        let pool = &self.shared.settings.load().pool;
        pool.max_concurrency_per_backend.map(|cap| names.backend(&pool.name, &self.name, cap))
    }

    pub fn request(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Spliced,
    ) -> Request<Spliced> {
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = Uri::try_from([&self.url.prefix, path].concat()).unwrap_or_default();
        *request.headers_mut() = headers;
        request.headers_mut().extend(self.host.clone().map(|host| (header::HOST, host)));
        let key = self.shared.settings.load().authorization.clone();
        request.headers_mut().extend(key.map(|key| (header::AUTHORIZATION, key)));
        request
    }

    /// Returns when the reply's headers have come. `sending` is called before the first byte goes.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<Spliced>,
        mut sending: impl FnMut(),
    ) -> Result<(Response<Incoming>, Link), Failure> {
        let timeouts = self.shared.settings.load().pool.timeouts;
        loop {
            let reused = self.idle.take();
            let is_fresh = reused.is_none();
            let mut sender = match reused {
                Some(sender) => sender,
                None => Box::pin(self.connect()).await.ok_or(Failure::Unreachable)?,
            };
            sending();
            let (failure, why) =
                match tokio::time::timeout(timeouts.response.0, sender.try_send_request(request))
                    .await
                {
                    Ok(Ok(reply)) => {
                        return Ok((
                            reply,
                            Link { backend: self.clone(), sender, silence: timeouts.silence.0 },
                        ));
                    }
                    Ok(Err(mut error)) => match error.take_message() {
                        Some(unsent) if !is_fresh => {
                            request = unsent;
                            continue;
                        }
                        Some(_) => (Failure::Unreachable, "it closes new connections"),
                        None => (Failure::Broken, "it closes connections without answering"),
                    },
                    Err(_) => (Failure::Timeout, "requests time out"),
                };
            self.see(
                if failure == Failure::Unreachable { Sign::Unreachable } else { Sign::Failed },
                why,
            );
            return Err(failure);
        }
    }

    pub(super) async fn connect(&self) -> Option<Sender> {
        let opened = connect(&self.url, &self.server_name, &self.shared.settings.load_full()).await;
        opened.map_err(|error| self.see(Sign::Unreachable, &format!("{error:#}"))).ok()
    }

    pub(super) fn health(&self) -> Health {
        self.judge.lock().health
    }

    pub(super) fn see(&self, sign: Sign, why: &str) {
        let mut judge = self.judge.lock();
        let before = judge.health;
        judge.see(Instant::now(), sign);
        self.is_clean.store(judge.is_clean(), Relaxed);
        let (health, backend) = (judge.health, &*self.name);
        if health == before {
            return;
        }
        match health {
            Health::Up => tracing::info!(backend, "backend is up"),
            _ => tracing::warn!(backend, ?health, why, "backend is out of rotation"),
        }
        // Under the judge's lock, so that admission hears of changes in their order.
        if let Some(&id) = self.id.get() {
            self.shared
                .desk
                .decide(|admission, now| admission.set_health(now, self.shared.pool, id, health));
        }
    }

    pub(super) fn report(&self, report: EngineReport) {
        if let Some(&id) = self.id.get() {
            self.shared
                .desk
                .decide(|admission, now| admission.report(now, self.shared.pool, id, report));
        }
    }
}
