//! One request's record. It holds the permit, and however the request ends, even by being
//! dropped, it settles and reports exactly one outcome.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_admission::{DryRun, Ending, Quota, Settlement, Ticket};
use http::StatusCode;

use crate::alarm::Alarm;
use crate::inbound::route::Dialect;
use crate::lines::Lines;
use crate::plan::Caller;
use crate::process::{Phase, Watch};
use crate::rejection::Rejection;
use crate::reply::Reply;
use crate::reply::headers::push_quota;
use crate::sharing::Hold;
use crate::state::Gateway;

/// In a dry run, what is recorded of a request that would only have waited.
pub const WOULD_QUEUE: &str = "queued";

/// How a request ended: one of these, or the code of a [`Rejection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outcome(pub &'static str);

impl Outcome {
    pub const OK: Self = Self("ok");
    pub const CLIENT_CLOSED: Self = Self("client_closed");
    pub const CLIENT_TIMEOUT: Self = Self("client_timeout");
    /// The backend's own 4xx, passed on.
    pub const BACKEND_REJECTED: Self = Self("backend_rejected");
    /// Said inside a stream that had already begun.
    pub const BACKEND_OVERLOADED: Self = Self("backend_overloaded");
    pub const BACKEND_ERROR: Self = Self("backend_error");

    /// Whether the gateway turned the request away.
    pub fn is_refusal(self) -> bool {
        self != Self::OK && !self.0.starts_with("client_") && !self.0.starts_with("backend_")
    }
}

impl From<&Rejection> for Outcome {
    fn from(rejection: &Rejection) -> Self {
        match rejection {
            Rejection::BrokenBody => Self::CLIENT_CLOSED,
            _ => Self(rejection.status_and_code().1),
        }
    }
}

#[derive(Clone, Copy)]
pub struct RequestId([u8; 28]);

impl RequestId {
    pub fn random() -> Self {
        let mut id = *b"req_0123456789abcdef01234567";
        let _ = hex::encode_to_slice(&rand::random::<u128>().to_ne_bytes()[..12], &mut id[4..]);
        Self(id)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

/// What is logged and counted. It holds nothing that a client wrote but `client_id`.
pub struct Record {
    pub id: RequestId,
    pub client_id: Option<String>,
    pub began: Instant,
    pub route: &'static str,
    pub caller: Option<Arc<Caller>>,
    pub class: Option<Arc<str>>,
    pub pool: Option<Arc<str>>,
    /// Set only for a model that a pool serves.
    pub model: Option<Arc<str>>,
    pub backend: Option<Arc<str>>,
    pub status: Option<StatusCode>,
    pub retry_after: Option<f64>,
    pub waited: Duration,
    pub spared: Option<&'static str>,
    pub quota: Quota,
    pub settlement: Settlement,
}

pub struct Exchange {
    pub gateway: Arc<Gateway>,
    pub watch: Arc<Watch>,
    /// For the time limits on its body and its backend.
    pub alarm: Alarm,
    pub record: Record,
    pub dialect: Dialect,
    /// Held from admission to the end.
    pub ticket: Option<Ticket>,
    pub hold: Option<Box<Hold>>,
    /// What the ticket is settled as if the request stops here.
    pub ending: Ending,
    /// Set while it waits in the queue.
    pub queued_at: Option<Instant>,
    concluded: bool,
}

impl Exchange {
    pub fn begin(gateway: Arc<Gateway>, watch: Arc<Watch>, client_id: Option<&str>) -> Box<Self> {
        watch.waiting_for_backend();
        let alarm = std::mem::take(&mut *watch.spare_alarm.lock());
        gateway.lifecycle.requests.enter();
        let record = Record {
            id: RequestId::random(),
            client_id: client_id.map(str::to_owned),
            began: Instant::now(),
            route: "",
            caller: None,
            class: None,
            pool: None,
            model: None,
            backend: None,
            status: None,
            retry_after: None,
            waited: Duration::ZERO,
            spared: None,
            quota: Quota::default(),
            settlement: Settlement::default(),
        };
        Box::new(Self {
            gateway,
            alarm,
            watch,
            record,
            dialect: Dialect::OpenAi,
            ticket: None,
            hold: None,
            ending: Ending::Unsent,
            queued_at: None,
            concluded: false,
        })
    }

    pub fn id(&self) -> &str {
        self.record.id.as_str()
    }

    pub fn note_spared(&mut self, spared: Option<DryRun>) {
        self.record.spared = self.record.spared.or(spared.map(|spared| match spared {
            DryRun::WouldWait => WOULD_QUEUE,
            DryRun::WouldRefuse(reason) => reason.code(),
        }));
    }

    pub fn stop_waiting(&mut self) {
        self.record.waited += self.queued_at.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    pub fn progress(&mut self, tokens: u64) {
        self.hold.iter_mut().for_each(|hold| hold.progress(tokens));
        if let Some(ticket) = self.ticket {
            self.gateway.desk.decide(|admission, now| admission.progress(now, ticket, tokens));
        }
    }

    pub fn overloaded(&self) {
        if let Some(ticket) = self.ticket {
            self.gateway.desk.decide(|admission, now| admission.overloaded(now, ticket));
        }
    }

    /// A piece of the reply has been handed over, and the client must take it in time.
    pub fn waiting_for_client(&self) {
        self.watch.waiting_for_reader();
    }

    /// Why the request is being dropped before its end.
    pub fn abandonment(&self) -> Outcome {
        if self.watch.has_expired() { Outcome::CLIENT_TIMEOUT } else { Outcome::CLIENT_CLOSED }
    }

    /// Adds the gateway's headers to a reply that is about to be sent. Returns whether they close
    /// the connection.
    pub fn stamp(&mut self, status: StatusCode, headers: &mut Lines) -> bool {
        self.record.status = Some(status);
        headers.push("x-request-id", self.record.id.as_bytes());
        if self.dialect == Dialect::Anthropic {
            headers.push("request-id", self.record.id.as_bytes());
        }
        headers.push_number("x-anteroom-queue-ms", self.record.waited.as_millis() as u64);
        push_quota(headers, &self.record.quota);
        if let Some(spared) = self.record.spared {
            headers.push("x-anteroom-dry-run", spared.as_bytes());
        }
        // Moves keep-alive clients to another process before this one closes on them.
        let is_last = self.gateway.lifecycle.phase() >= Phase::HandingOver;
        if is_last {
            headers.push("connection", b"close");
        }
        self.waiting_for_client();
        is_last
    }

    /// Answers with a body of the gateway's own.
    pub fn answer(mut self, mut reply: Reply, outcome: Outcome) -> Reply {
        reply.is_last = self.stamp(reply.status, &mut reply.headers);
        self.conclude(outcome, self.ending);
        reply
    }

    pub fn reject(mut self, rejection: &Rejection) -> Reply {
        self.stop_waiting();
        self.settle(self.ending);
        // Shared buckets were read when they were asked to pay; those here are only a share of them.
        let is_shared = self.gateway.store.as_ref().is_some_and(|store| store.is_joined());
        if let Some(caller) = self.record.caller.as_ref().filter(|_| !is_shared) {
            self.record.quota =
                self.gateway.desk.decide(|admission, now| admission.quota(now, caller.id));
        }
        self.record.retry_after = rejection.retry_after();
        let reply = rejection.reply(self.dialect, self.id());
        self.answer(reply, rejection.into())
    }

    fn settle(&mut self, ending: Ending) {
        if let Some(ticket) = self.ticket.take() {
            self.record.settlement = self.gateway.desk.finish(ticket, ending);
        }
        if let Some(hold) = self.hold.take() {
            hold.settle(&self.record.settlement);
        }
    }

    /// Releases the permit and records the outcome. Only the first call counts.
    pub fn conclude(&mut self, outcome: Outcome, ending: Ending) {
        if std::mem::replace(&mut self.concluded, true) {
            return;
        }
        self.stop_waiting();
        self.settle(ending);
        self.gateway.observe(&self.record, outcome);
        *self.watch.spare_alarm.lock() = std::mem::take(&mut self.alarm);
        self.watch.idle();
        self.gateway.lifecycle.requests.leave();
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.conclude(self.abandonment(), self.ending);
    }
}
