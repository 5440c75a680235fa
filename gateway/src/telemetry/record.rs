//! What is known of one request. It is logged and counted exactly once, when it is dropped.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anteroom_admission::{Bottleneck, DryRun, Limit, Quota, Seconds, Settlement};
use anteroom_config::Price;
use anteroom_store::{Account, Charge, Ledger, Span, Tally};
use http::{HeaderMap, StatusCode};
use opentelemetry::trace::TraceId;
use tokio::time::Instant;

use super::Telemetry;
use super::trace::Trace;

/// A request's waits and attempts beyond this many take the place of the last.
const MAX_STEPS: usize = 32;

/// How a request ended: one of these, or the code of the error that the gateway answered with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outcome(pub &'static str);

impl Outcome {
    pub const OK: Self = Self("ok");
    pub const CLIENT_CLOSED: Self = Self("client_closed");
    pub const CLIENT_TIMEOUT: Self = Self("client_timeout");
    /// The backend's own 4xx, passed on.
    pub const BACKEND_REJECTED: Self = Self("backend_rejected");
    /// The backend reported overload inside a stream that had already begun.
    pub const BACKEND_OVERLOADED: Self = Self("backend_overloaded");
    pub const BACKEND_ERROR: Self = Self("backend_error");
    pub const BUDGET_EXHAUSTED: Self = Self("budget_exhausted");
    /// Only as a dry run's prediction: the request would have waited, and then run.
    pub const WOULD_QUEUE: Self = Self("queued");
    pub const CANNOT_TELL: Self = Self("unknown");

    /// Whether the request was not served, and its client did not leave first.
    pub fn is_failure(self) -> bool {
        self != Self::OK && self != Self::CLIENT_CLOSED
    }

    /// Whether the gateway turned the request away.
    pub fn is_refusal(self) -> bool {
        self != Self::OK && !self.0.starts_with("client_") && !self.0.starts_with("backend_")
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

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

/// The names of one key, never its secret.
pub struct Identity {
    pub tenant: Arc<str>,
    /// The tenant's label in metrics, which tenants beyond a bound share.
    pub(super) label: Arc<str>,
    pub key: Arc<str>,
}

/// Follows the request of a batch row. It gets the charge in place of the ledger, to write it with the result.
pub trait Watcher: Send + Sync {
    /// The request has been given a backend.
    fn started(&self, record: &Record);
    fn ended(&self, record: &Record, outcome: Outcome, charge: Option<Charge>);
}

/// A wait in the queue, or an attempt on a backend.
pub struct Step {
    /// Of an attempt.
    pub backend: Option<Arc<str>>,
    /// Of a wait.
    pub reason: &'static str,
    /// From the request's arrival.
    pub began: Duration,
    pub took: Duration,
    /// Empty while it lasts.
    pub result: &'static str,
}

impl Step {
    pub const FAILED: &str = "failed";
}

/// It holds nothing that a client wrote but `client_id` and `requested_model`.
pub struct Record {
    telemetry: Arc<Telemetry>,
    /// Set by the server when it drops the request because its client is too slow.
    client_timed_out: Arc<AtomicBool>,
    pub(super) began: Instant,
    pub id: RequestId,
    /// The client's own `x-request-id`.
    pub client_id: Option<String>,
    pub route: &'static str,
    pub caller: Option<Arc<Identity>>,
    pub class: Option<Arc<str>>,
    pub pool: Option<Arc<str>>,
    /// Set only for a model that a pool serves.
    pub model: Option<Arc<str>>,
    /// The name that the client used, if that is another.
    pub requested_model: Option<Arc<str>>,
    /// The name under which its usage is reported, and that name's price.
    pub billed_as: Option<Arc<str>>,
    pub price: Option<Price>,
    /// Its backend's cache is shared between tenants, so no hit may show, in its charge either.
    pub hides_cache: bool,
    pub backend: Option<Arc<str>>,
    pub status: Option<StatusCode>,
    pub retry_after: Option<Seconds>,
    /// For a refusal for lack of capacity, what the backends lacked.
    pub bottleneck: Option<Bottleneck>,
    /// For a refusal by a key's or a tenant's own limit, which.
    pub limit: Option<Limit>,
    /// Kept only for a request with no valid key.
    pub address: Option<IpAddr>,
    pub is_streamed: bool,
    pub max_tokens: Option<u64>,
    pub choices: u64,
    pub(super) steps: Vec<Step>,
    pub(super) trace_id: Option<TraceId>,
    trace: Option<Box<Trace>>,
    /// Time in the queue.
    pub waited: Duration,
    /// In dry-run: `queued`, or the refusal that enforcing would give.
    pub dry_run: Option<Outcome>,
    pub quota: Quota,
    pub settlement: Settlement,
    /// If none is set by the end, the client left or timed out.
    pub outcome: Option<Outcome>,
    pub watcher: Option<Arc<dyn Watcher>>,
}

impl Record {
    pub fn begin(telemetry: Arc<Telemetry>, client_timed_out: Arc<AtomicBool>) -> Box<Self> {
        telemetry.active_requests.fetch_add(1, SeqCst);
        Box::new(Self {
            telemetry,
            client_timed_out,
            began: Instant::now(),
            id: RequestId::random(),
            client_id: None,
            route: "",
            caller: None,
            class: None,
            pool: None,
            model: None,
            requested_model: None,
            billed_as: None,
            price: None,
            hides_cache: false,
            backend: None,
            status: None,
            retry_after: None,
            bottleneck: None,
            limit: None,
            address: None,
            is_streamed: false,
            max_tokens: None,
            choices: 1,
            steps: Vec::new(),
            trace_id: None,
            trace: None,
            waited: Duration::ZERO,
            dry_run: None,
            quota: Quota::default(),
            settlement: Settlement::default(),
            outcome: None,
            watcher: None,
        })
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.telemetry.ledger()
    }

    /// What it adds to usage, at the price that held when it began. `None` if no backend took it.
    pub(super) fn charge(&self) -> Option<Charge> {
        let Settlement { requests, prompt, cached, output, .. } = self.settlement;
        let caller = self.caller.as_ref().filter(|_| requests > 0)?;
        let account = Account {
            hour: Span::Hour.start(anteroom_store::now()),
            tenant: caller.tenant.clone(),
            key: caller.key.clone(),
            model: self.billed_as.clone().unwrap_or_default(),
        };
        Some((account, Tally::of_request([prompt, cached, output], self.price)))
    }

    /// Joins the trace that these headers name, or starts one if this gateway records them.
    pub fn join_trace(&mut self, headers: &HeaderMap) {
        (self.trace_id, self.trace) = Trace::begin(self.telemetry.tracer.as_ref(), headers);
    }

    /// Notes what a dry run has predicted, unless it has already predicted a refusal.
    pub fn predict(&mut self, prediction: Option<DryRun>) {
        match prediction
            .filter(|_| self.dry_run.is_none_or(|earlier| earlier == Outcome::WOULD_QUEUE))
        {
            Some(DryRun::WouldWait) => self.dry_run = Some(Outcome::WOULD_QUEUE),
            Some(DryRun::CannotTell) => self.dry_run = Some(Outcome::CANNOT_TELL),
            Some(DryRun::WouldRefuse(refusal)) => {
                self.dry_run = Some(Outcome(refusal.reason.code()));
                (self.limit, self.bottleneck) = (refusal.limit, refusal.bottleneck);
            }
            None => {}
        }
    }

    pub fn begin_wait(&mut self, reason: &'static str) {
        self.begin_step(None, reason);
    }

    /// Begins an attempt on its `backend`, and names that in the `headers` that the backend gets.
    pub fn begin_attempt(&mut self, headers: Option<&mut HeaderMap>) {
        self.begin_step(self.backend.clone(), "");
        self.trace.iter().zip(headers).for_each(|(trace, headers)| trace.inject(headers));
    }

    fn begin_step(&mut self, backend: Option<Arc<str>>, reason: &'static str) {
        let step =
            Step { backend, reason, began: self.began.elapsed(), took: Duration::ZERO, result: "" };
        self.trace.iter_mut().for_each(|trace| trace.begin_step(&step));
        self.steps.truncate(MAX_STEPS - 1);
        self.steps.reserve_exact(1);
        self.steps.push(step);
    }

    /// Ends the present wait or attempt, if there is one.
    pub fn end_step(&mut self, result: &'static str) {
        if let Some(step) = self.steps.last_mut().filter(|step| step.result.is_empty()) {
            (step.took, step.result) = (self.began.elapsed().saturating_sub(step.began), result);
            self.trace.iter_mut().for_each(|trace| trace.end_step(result));
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let outcome = self.outcome.unwrap_or_else(|| match self.client_timed_out.load(SeqCst) {
            true => Outcome::CLIENT_TIMEOUT,
            false => Outcome::CLIENT_CLOSED,
        });
        if self.hides_cache {
            self.settlement.cached = 0;
        }
        // A batch row pays only for the attempt that answers it.
        if self.watcher.is_some() && ![Outcome::OK, Outcome::BACKEND_REJECTED].contains(&outcome) {
            self.settlement =
                Settlement { requests: 0, prompt: 0, cached: 0, output: 0, ..self.settlement };
        }
        self.end_step(outcome.0);
        if let Some(trace) = self.trace.take() {
            trace.end(self, outcome);
        }
        let telemetry = self.telemetry.clone();
        telemetry.emit(self, outcome);
        telemetry.history.add(self, outcome);
        self.telemetry.active_requests.fetch_sub(1, SeqCst);
    }
}
