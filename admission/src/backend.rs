//! One model server: whether it may be used, and whether it can take a request now.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::estimate::Estimate;
use crate::pacing::{Brief, Gate, Job, Others, Pacer};
use crate::prefix::PrefixIndex;
use crate::tickets::Tickets;
use crate::{Prefix, Seconds};

/// The cache assumed of an engine that does not state its size: what an 80 GB GPU has left
/// beside a mid-sized model. A wrong guess is priced in, because "cached" has a learned cost.
const ASSUMED_CACHE_TOKENS: f64 = 250_000.0;

/// Best first.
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
    pub(crate) running: Tickets,
    pub(crate) pacer: Pacer,
    pub(crate) prefixes: PrefixIndex,
    /// After it has refused work, nothing is sent until then, or until a request ends.
    pub(crate) resting_until: Option<Seconds>,
    /// What a fixed cap shared with other gateways has room for, where that is known.
    pub(crate) spare: Option<u32>,
    /// While its fixed cap rises from 1.
    easing_in: Range<Seconds>,
}

impl Backend {
    pub(crate) fn new(name: &str, easing_in: Range<Seconds>, others: Others) -> Self {
        let mut backend = Self { name: name.to_owned(), easing_in, ..Self::default() };
        backend.pacer.set_others(others);
        backend
    }

    /// The request as this backend would feel it.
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
        match (self.resting_until, cap) {
            (Some(until), _) if until > now => Gate::In(until - now),
            (_, Some(cap)) => {
                let Range { start, end } = self.easing_in;
                let eased = if now < end { (now - start) / (end - start) } else { 1.0 };
                let has_room = (self.running.len() as f64) < (f64::from(cap) * eased).max(1.0);
                if has_room && self.spare != Some(0) { Gate::Open } else { Gate::Full }
            }
            (_, None) => self.pacer.gate(brief, job),
        }
    }
}
