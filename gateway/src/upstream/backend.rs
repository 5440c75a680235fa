//! One backend, and sending a request to it.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anteroom_admission::{BackendId, EngineReport, Health};
use anteroom_config::BackendUrl;
use bytes::Bytes;
use http::StatusCode;
use httparse::Header;
use parking_lot::Mutex;

use super::connections::{Idle, connect};
use super::fleet::{Settings, Shared};
use super::health::{Judge, Sign};
use super::wire::{Connection, SendError};
use crate::alarm::Alarm;
use crate::lines::write_number;
use crate::sharing::{Account, Names};

pub struct Backend {
    pub name: Arc<str>,
    pub(super) url: BackendUrl,
    /// The name that it knows itself by, which DNS discovery keeps apart from its address.
    pub(super) server_name: String,
    host: String,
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
    pub connection: Connection,
    /// How long the reply may pause.
    pub silence: Duration,
}

impl Link {
    pub fn succeeded(self, was_stream: bool) {
        self.backend.idle.put(self.connection, was_stream);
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
            host: authority,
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

    /// A request's line and headers. `lines` must hold none of those written here.
    pub(super) fn head(
        &self,
        settings: &Settings,
        method: &str,
        path: &str,
        lines: &[u8],
        body: &[Bytes],
    ) -> Vec<u8> {
        let mut head = Vec::with_capacity(256 + lines.len());
        for part in [method, " ", &self.url.prefix, path, " HTTP/1.1\r\nhost: ", &self.host] {
            head.extend_from_slice(part.as_bytes());
        }
        head.extend_from_slice(b"\r\ncontent-length: ");
        write_number(&mut head, body.iter().map(|piece| piece.len() as u64).sum());
        if let Some(key) = &settings.authorization {
            head.extend_from_slice(b"\r\nauthorization: ");
            head.extend_from_slice(key.as_bytes());
        }
        head.extend_from_slice(b"\r\n");
        head.extend_from_slice(lines);
        head.extend_from_slice(b"\r\n");
        head
    }

    /// Returns when the reply's headers have come, with what `read` makes of them. `sending` is
    /// called before the first byte goes.
    pub async fn post<T>(
        self: Arc<Self>,
        path: &str,
        lines: &[u8],
        body: &[Bytes],
        read: impl Fn(&[Header<'_>]) -> T + Copy,
        alarm: &mut Alarm,
        mut sending: impl FnMut(),
    ) -> Result<(StatusCode, T, Link), Failure> {
        let (head, timeouts) = {
            let settings = self.shared.settings.load();
            (self.head(&settings, "POST", path, lines, body), settings.pool.timeouts)
        };
        loop {
            let reused = self.idle.take();
            let is_fresh = reused.is_none();
            let mut connection = match reused {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await.ok_or(Failure::Unreachable)?,
            };
            sending();
            let deadline = Instant::now() + timeouts.response.0;
            let sent =
                alarm.within(deadline.into(), pin!(connection.send(&head, body, read))).await;
            let (failure, why) = match sent {
                Some(Ok((status, headers))) => {
                    return Ok((
                        status,
                        headers,
                        Link { backend: self, connection, silence: timeouts.silence.0 },
                    ));
                }
                Some(Err(SendError::Unsent)) if !is_fresh => continue,
                Some(Err(_)) => (Failure::Broken, "it closes connections without answering"),
                None => (Failure::Timeout, "requests time out"),
            };
            self.see(Sign::Failed, why);
            return Err(failure);
        }
    }

    pub(super) async fn connect(&self) -> Option<Connection> {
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
