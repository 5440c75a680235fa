//! One model server: whether it may be used, and whether it can take a request now.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::{HashSet, fast::FixedState};
use serde::{Deserialize, Serialize};

use crate::pacing::{Bottleneck, Gate, InFlightId, Job, Pacer, PeerLoad};
use crate::prefix::PrefixIndex;
use crate::priority::Occupancy;
use crate::request::Request;
use crate::tickets::TicketSet;
use crate::{BackendId, Prefix, Seconds};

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

/// A hash of a model's name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ModelId(u64);

impl ModelId {
    pub fn of(name: &str) -> Self {
        Self(FixedState::default().hash_one(name))
    }
}

#[derive(Default)]
pub struct Backend {
    pub(crate) name: String,
    pub(crate) health: Health,
    /// `None` if it may have any.
    pub(crate) models: Option<HashSet<ModelId>>,
    pub(crate) running: TicketSet,
    pub(crate) pacer: Pacer,
    pub(crate) prefixes: PrefixIndex,
    pub(crate) occupancy: Occupancy,
    /// After it has refused work, nothing is sent until then, or until a request ends.
    pub(crate) backoff_until: Option<Seconds>,
    /// Free slots under a fixed cap that is shared with other gateways, if known.
    pub(crate) shared_slots: Option<u32>,
    /// The time during which a new backend's fixed cap rises from 1 to its full value.
    easing_in: Range<Seconds>,
}

impl Backend {
    pub(crate) fn new(name: &str, easing_in: Range<Seconds>, peers: PeerLoad) -> Self {
        let mut backend = Self { name: name.to_owned(), easing_in, ..Self::default() };
        backend.pacer.set_peers(peers);
        backend
    }

    /// Whether this backend, whose id is `id`, has the model and the state that the request needs.
    pub(crate) fn can_serve(&self, id: BackendId, request: &Request) -> bool {
        let models = self.models.as_ref().zip(request.model);
        models.is_none_or(|(models, model)| models.contains(&model))
            && request.reach.only.is_none_or(|only| only == id)
    }

    /// The prompt's tokens that this backend probably has in its prefix cache.
    pub(crate) fn cached_tokens(&self, prompt: f64, prefix: &Prefix) -> f64 {
        (prompt * self.prefixes.held(prefix, self.cache_tokens())).floor()
    }

    /// Whether what it cached when it had `written` so many tokens is probably still there.
    pub(crate) fn still_caches(&self, written: f64) -> bool {
        self.prefixes.written() - written < self.cache_tokens()
    }

    fn cache_tokens(&self) -> f64 {
        self.pacer.cache_tokens().unwrap_or(ASSUMED_CACHE_TOKENS)
    }

    /// Whether `job` could start now, if the running requests `without` were taken off.
    pub(crate) fn gate(
        &self,
        now: Seconds,
        cap: Option<u32>,
        job: &Job,
        without: &[InFlightId],
    ) -> Gate {
        match (self.backoff_until, cap) {
            (Some(until), _) if until > now => Gate::Closed(Bottleneck::EngineQueue, until - now),
            (_, Some(cap)) => {
                let Range { start, end } = self.easing_in;
                let eased = if now < end { (now - start) / (end - start) } else { 1.0 };
                let running = self.running.len() - without.len();
                let has_slot = (running as f64) < (f64::from(cap) * eased).max(1.0)
                    && (self.shared_slots != Some(0) || !without.is_empty());
                if has_slot { Gate::Open } else { Gate::full(Bottleneck::Slots) }
            }
            (_, None) => self.pacer.gate(job, without),
        }
    }
}
