//! What the driver says about a request, and what it hears back.

use crate::backend::ModelId;
use crate::estimate::{Estimate, cost};
use crate::pacing::{InFlightId, Job};
use crate::priority::POLICY;
use crate::queue::LaneId;
use crate::registry::TenantId;
use crate::{BackendId, KeyId, PoolId, Prefix, Refusal, Seconds, Shape};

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
    /// It goes only to backends that have this model, or to any if that is empty. Token estimates are
    /// calibrated under this name.
    pub model: &'a str,
    pub reach: Reach,
    /// It does not run the model, as tokenizing does not. It pays its limits, but takes no slot and never waits.
    pub is_light: bool,
    pub shape: Shape,
    pub prefix: Prefix,
    /// The memory it holds while it waits.
    pub bytes: u64,
    /// Whether the driver will report its progress.
    pub streamed: bool,
    /// Its reply can be continued after the client has seen part of it, or the client sees nothing
    /// until its end. Otherwise it can be cut only before its first token.
    pub resumable: bool,
    /// Its prompt is sent in this many equal parts, one leg each, as a long list of embeddings is.
    pub parts: u32,
    /// The client's own bound on its wait.
    pub max_wait: Option<Seconds>,
    /// The client says that it has sent this before, so it is not new demand.
    pub is_retry: bool,
    pub payment: Payment,
}

/// Narrows the backends that a request may go to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Reach {
    /// The backend that holds state which it needs.
    pub only: Option<BackendId>,
    /// Backends that keep failing its client. They are used only if no other is as healthy.
    pub avoided: Vec<BackendId>,
}

/// Which buckets pay for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payment {
    /// This gateway's own.
    Local,
    /// Buckets shared with other gateways have already paid.
    Shared,
    /// The shared buckets have refused, or a budget has.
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DryRun {
    WouldWait,
    /// It would wait, and came before enough was known to tell whether for too long.
    CannotTell,
    WouldRefuse(Refusal),
}

/// The decision on a request that was waiting, or a demand on one that runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Run(Grant),
    Refuse(Ticket, Refusal),
    /// A higher class needs its room. Close its leg and call `resume`, or else call `pin`.
    Revoke(Ticket),
}

/// Why a leg ended before its request did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Revoked,
    BackendFailed,
    /// One of its `parts` is complete.
    PartDone,
    /// Its key or tenant is too deep in debt.
    OverLimit(Refusal),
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
    /// The part of the prompt that the backend reported as cached.
    pub cached: u64,
    pub output: u64,
    /// From arrival, for a stream that produced a token.
    pub ttft: Option<Seconds>,
    /// Its legs that were cut for a higher class, and those whose backend failed.
    pub preemptions: u32,
    pub continuations: u32,
    /// The tokens that those legs had reached. A prefix cache may spare the engine most of them.
    pub recomputed: u64,
    /// The last word of a dry run, which may know more than it did in the [`Grant`].
    pub dry_run: Option<DryRun>,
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
    pub lane: LaneId,
    /// In the units of [`crate::estimate::cost`].
    pub cost: f64,
    pub bytes: u64,
    /// Numbers the pauses in order of time. It is set once the request has been resumed.
    pub pause: Option<u64>,
    /// Its latest leg completed one of its parts, and was not cut.
    pub is_between_parts: bool,
}

pub(crate) struct Request {
    pub serial: u64,
    pub pool: PoolId,
    pub entry: QueueEntry,
    pub estimate: Estimate,
    pub prefix: Prefix,
    pub model: Option<ModelId>,
    pub reach: Reach,
    pub is_light: bool,
    pub streamed: bool,
    pub resumable: bool,
    pub parts: f64,
    pub is_retry: bool,
    pub arrived: Seconds,
    /// When its class's or its client's timeout ends.
    pub timeout_at: Seconds,
    /// It arrived when the pool had no backend, and waits for one to start.
    pub is_cold: bool,
    /// Tokens taken so far from the key's and the tenant's buckets; `None` if it pays nothing.
    pub paid: Option<[f64; 2]>,
    pub run: Option<Run>,
    pub legs: Legs,
    /// What enforcing would have done, and whether that is final.
    pub dry_run: Option<DryRun>,
    pub is_rehearsed: bool,
    /// It must run to its end.
    pub is_pinned: bool,
    /// It is being offered to the backends under its class's minimum share.
    pub is_owed: bool,
    /// It has no slot and is not in the queue: it is light, or between two legs and refused or over its token limit.
    pub is_parked: bool,
}

/// What a request's earlier legs have left behind.
#[derive(Clone, Copy, Default)]
pub(crate) struct Legs {
    /// The output that the present leg carries as prompt.
    pub kept: f64,
    pub first_token: Option<Seconds>,
    /// The cost of its completed parts, which its tenant's turn in the queue already reflects.
    pub charged: f64,
    /// When the latest leg ended.
    pub paused_at: Option<Seconds>,
    /// The backend that it was cut from, and the tokens which that had written by then.
    pub home: Option<(BackendId, f64)>,
    pub failed_on: Option<BackendId>,
    pub preemptions: u32,
    pub continuations: u32,
    pub recomputed: u64,
}

impl Legs {
    pub fn is_cut_often(&self) -> bool {
        self.preemptions >= POLICY.cuts_before_guarantee
    }

    /// How far back it looks for higher classes before it takes their room again. Each cut doubles
    /// that, so a pattern that keeps cutting it is soon waited out.
    pub fn backoff(&self) -> Seconds {
        (f64::from(self.preemptions).exp2() - 1.0).min(POLICY.shortage_memory[1])
    }
}

impl Request {
    pub fn is_waiting(&self) -> bool {
        self.run.is_none() && !self.is_parked
    }

    pub fn waiting_since(&self) -> Seconds {
        self.legs.paused_at.unwrap_or(self.arrived)
    }

    /// Whether it has been paused for so long that it could be lost.
    pub fn is_urgent(&self, now: Seconds) -> bool {
        self.legs
            .paused_at
            .is_some_and(|at| now - at >= POLICY.urgent_after * (self.timeout_at - at))
    }

    /// Whether its next leg may be one that cannot be cut.
    pub fn may_run_to_its_end(&self) -> bool {
        !self.resumable || (!self.streamed && self.legs.is_cut_often())
    }

    pub fn may_be_cut(&self, run: &Run) -> bool {
        !self.is_pinned && run.revoked_at.is_none() && run.seen >= run.guaranteed
    }

    /// The prompt and the likely output of its next leg.
    pub fn leg_tokens(&self) -> (f64, f64) {
        let (Estimate { prompt, output, shape, .. }, kept) = (self.estimate, self.legs.kept);
        // A reply that has outrun its estimate is not about to end either.
        let left = (output - kept).max(kept / 2.0).ceil();
        let limit = shape.output_limit.filter(|_| kept > 0.0);
        let left = limit.map_or(left, |limit| left.min((limit as f64 - kept).max(1.0)));
        ((prompt / self.parts).ceil() + kept, left)
    }

    /// The work of its next leg, with nothing cached.
    pub fn leg_cost(&self) -> f64 {
        let (prompt, output) = self.leg_tokens();
        cost(prompt, 0.0, output)
    }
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
    /// It is not cut until it has streamed this many tokens.
    pub guaranteed: f64,
    pub revoked_at: Option<Seconds>,
}
