//! What the driver says about a request, and what it hears back.

use crate::estimate::Estimate;
use crate::pacing::{InFlightId, Job};
use crate::registry::TenantId;
use crate::{BackendId, KeyId, PoolId, Prefix, Reason, Refusal, Seconds, Shape};

/// A request that is waiting or running. Tickets sort by age, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    pub(crate) serial: u64,
    pub(crate) slot: usize,
}

#[derive(Clone, Debug)]
pub struct Arrival<'a> {
    pub key: KeyId,
    pub pool: PoolId,
    /// A class that no longer exists counts as the lowest.
    pub class: &'a str,
    /// Token estimates are calibrated under this name.
    pub model: &'a str,
    pub shape: Shape,
    pub prefix: Prefix,
    /// The memory it holds while it waits.
    pub bytes: u64,
    pub streamed: bool,
    /// The client's own bound on its wait.
    pub max_wait: Option<Seconds>,
    /// The client says that it has sent this before, so it is not new demand.
    pub is_retry: bool,
    pub payment: Payment,
}

/// Which buckets pay for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payment {
    /// This gateway's own.
    Local,
    /// Buckets shared with other gateways have already paid.
    Shared,
    /// The shared buckets have refused.
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Run(Grant),
    /// An [`Event`] will follow.
    Wait(Ticket),
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    pub ticket: Ticket,
    pub pool: PoolId,
    pub backend: BackendId,
    /// In dry-run mode, what enforcing would have done instead of running it.
    pub dry_run: Option<DryRun>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DryRun {
    WouldWait,
    WouldRefuse(Reason),
}

/// The decision on a request that was waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Run(Grant),
    Refuse(Ticket, Refusal),
}

impl From<Event> for (Ticket, Verdict) {
    fn from(event: Event) -> Self {
        match event {
            Event::Run(grant) => (grant.ticket, Verdict::Run(grant)),
            Event::Refuse(ticket, refusal) => (ticket, Verdict::Refuse(refusal)),
        }
    }
}

/// Token counts as a backend reported them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt: u64,
    pub output: u64,
    pub cached: Option<u64>,
}

/// How a request left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The reply is complete.
    Served(Option<Usage>),
    /// The client left or the reply broke off. A backend may have done part of the work.
    Interrupted(Option<Usage>),
    /// The backend answered with an error and produced nothing. Costs a request and no tokens.
    Rejected,
    /// No backend took it. Costs nothing.
    Unsent,
}

/// What a request was finally charged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settlement {
    pub requests: u64,
    pub prompt: u64,
    pub output: u64,
    /// From arrival, for a stream that produced a token.
    pub ttft: Option<Seconds>,
}

/// What the queue needs to know of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueEntry {
    pub key: KeyId,
    pub tenant: TenantId,
    pub weight: f64,
    /// The fraction of the tenant's traffic that comes to this gateway. It scales the weight.
    pub portion: f64,
    pub class: usize,
    /// In the units of [`crate::estimate::cost`].
    pub cost: f64,
    pub bytes: u64,
}

pub(crate) struct Request {
    pub serial: u64,
    pub pool: PoolId,
    pub entry: QueueEntry,
    pub estimate: Estimate,
    pub prefix: Prefix,
    pub streamed: bool,
    pub is_retry: bool,
    pub arrived: Seconds,
    /// When its class's or its client's timeout ends.
    pub timeout_at: Seconds,
    /// It arrived when the pool had no backend, and waits for one to start.
    pub is_cold: bool,
    /// Tokens taken so far from the key's and the tenant's buckets; `None` if it pays nothing.
    pub paid: Option<[f64; 2]>,
    pub run: Option<Run>,
}

#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub backend: BackendId,
    pub in_flight: InFlightId,
    pub sent: Seconds,
    pub job: Job,
    /// Output tokens streamed so far, and when the first and the latest came.
    pub seen: f64,
    pub streamed: Option<(Seconds, Seconds)>,
}
