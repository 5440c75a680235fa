//! One model server: whether it may be used, and whether it can take a request now.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::estimate::Estimate;
use crate::pacing::{Brief, Gate, Job, Others, Pacer};
use crate::prefix::PrefixIndex;
use crate::tickets::TicketSet;
use crate::{Prefix, Seconds};

/// The prefix cache assumed for an engine that does not state its size: what an 80 GB GPU has left
/// beside a mid-sized model. A wrong guess does little harm, because the cost of a cached token is
/// learned.
const ASSUMED_CACHE_TOKENS: f64 = 250_000.0;

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Up,
    /// Refusing connections or failing requests. Tried only when no backend is up, since it
    /// fails fast if it is still broken and serves at once if it is back.
    Suspect,
    /// Says that it is not ready, or does not answer.
    Down,
}

#[derive(Default)]
pub struct Backend {
    pub(crate) name: String,
    pub(crate) health: Health,
    pub(crate) running: TicketSet,
    pub(crate) pacer: Pacer,
    pub(crate) prefixes: PrefixIndex,
    /// After it has refused work, nothing is sent until then, or until a request ends.
    pub(crate) backoff_until: Option<Seconds>,
    /// Free slots under a fixed cap that is shared with other gateways, if known.
    pub(crate) shared_slots: Option<u32>,
    /// The time during which a new backend's fixed cap rises from 1 to its full value.
    easing_in: Range<Seconds>,
}

impl Backend {
    pub(crate) fn new(name: &str, easing_in: Range<Seconds>, others: Others) -> Self {
        let mut backend = Self { name: name.to_owned(), easing_in, ..Self::default() };
        backend.pacer.set_others(others);
        backend
    }

    /// The request's size on this backend, given what its prefix cache probably holds.
    pub(crate) fn job(&self, estimate: &Estimate, prefix: &Prefix, streamed: bool) -> Job {
        let capacity = self.pacer.cache_tokens().unwrap_or(ASSUMED_CACHE_TOKENS);
        let cached = (estimate.prompt * self.prefixes.held(prefix, capacity)).floor();
        Job {
            fresh: estimate.prompt - cached,
            cached,
            sequences: estimate.shape.sequences.max(1) as f64,
            output: estimate.output,
            streamed,
        }
    }

    pub(crate) fn gate(&self, now: Seconds, cap: Option<u32>, brief: &Brief, job: &Job) -> Gate {
        match (self.backoff_until, cap) {
            (Some(until), _) if until > now => Gate::In(until - now),
            (_, Some(cap)) => {
                let Range { start, end } = self.easing_in;
                let eased = if now < end { (now - start) / (end - start) } else { 1.0 };
                let has_room = (self.running.len() as f64) < (f64::from(cap) * eased).max(1.0);
                if has_room && self.shared_slots != Some(0) { Gate::Open } else { Gate::Full }
            }
            (_, None) => self.pacer.gate(brief, job),
        }
    }
}
