//! Whether a backend can take a request now, and if not, why.

use serde::{Deserialize, Serialize};

use super::job::{Job, Load};
use super::tuning::TUNING;
use super::{InFlightId, Pacer};
use crate::Seconds;

/// Why a backend takes no more for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    /// It runs as many sequences as it can, or as its fixed cap allows.
    Slots,
    /// Its KV cache has no room for the request.
    KvCache,
    /// One more sequence would make its steps too slow for `inter_token`.
    StepTime,
    /// It has enough prefill waiting, or more would stall its running replies.
    Prefill,
    /// Requests are waiting in its own queue, or it has just refused one.
    EngineQueue,
    /// It has not yet shown that it can run this many.
    Unproven,
}

impl Bottleneck {
    /// Its name in metrics, logs and `/signals`.
    pub fn code(self) -> &'static str {
        match self {
            Self::Slots => "slots",
            Self::KvCache => "kv_cache",
            Self::StepTime => "step_time",
            Self::Prefill => "prefill",
            Self::EngineQueue => "engine_queue",
            Self::Unproven => "unproven",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    Open,
    /// With the time until it is expected to open; infinite if a request has to end first.
    Closed(Bottleneck, Seconds),
}

impl Gate {
    pub fn full(bottleneck: Bottleneck) -> Self {
        Self::Closed(bottleneck, f64::INFINITY)
    }

    pub fn bottleneck(self) -> Option<Bottleneck> {
        if let Self::Closed(bottleneck, _) = self { Some(bottleneck) } else { None }
    }

    pub fn wait(self) -> Seconds {
        if let Self::Closed(_, wait) = self { wait } else { 0.0 }
    }
}

/// The engine's load as it would be for one request.
#[derive(Clone, Copy)]
struct Loads {
    /// This gateway's part of `before`.
    own: Load,
    before: Load,
    after: Load,
}

impl Pacer {
    /// Whether `job` could start now if the requests `without` were taken off the backend.
    pub fn gate(&self, job: &Job, without: &[InFlightId]) -> Gate {
        let (own, peers) = (self.engine.own_load_without(without), &self.engine.peers);
        let before = peers.total(own, peers.load);
        if before.sequences == 0.0 || (own.sequences == 0.0 && self.is_due_to_relearn(job)) {
            return Gate::Open;
        }
        // It is judged as one sequence, or a large `n` would hold up the queue until the backend
        // is empty. All its sequences count once it runs.
        let one = Job { output: job.output / job.sequences, sequences: 1.0, ..*job };
        let loads = Loads { own, before, after: before + one.load() };

        let slots = self.check_slots(job, loads);
        if slots.wait().is_infinite() {
            return slots;
        } else if !self.fits_kv_cache(job, loads) {
            return Gate::full(Bottleneck::KvCache);
        }
        let objective = if job.decodes() { job.inter_token } else { f64::INFINITY };
        let target = self.target_step(objective.min(self.objective(without)));
        // As one more of the mean size, so that a long prompt does not hold up the queue.
        if self.engine.step_time(before * (loads.after.sequences / before.sequences)) > target {
            return Gate::full(Bottleneck::StepTime);
        }
        match self.wait_for_prefill(target, before, without) {
            wait if wait > 1e-6 => Gate::Closed(Bottleneck::Prefill, wait),
            // Unproven room comes last, since a caller may overrule it and nothing else.
            _ => slots,
        }
    }

    fn is_due_to_relearn(&self, job: &Job) -> bool {
        self.engine.now() > self.last_sent + TUNING.relearn_interval
            && self.step_time() > job.inter_token
    }

    fn check_slots(&self, job: &Job, Loads { own, before, after }: Loads) -> Gate {
        let mut most = self.slots.allowed(self.engine.now()) * self.pipelining();
        if self.is_probe(&self.slots) {
            most = most.max(after.sequences);
        }
        match self.slots.limit() {
            Some(_) if before.sequences > most => Gate::full(Bottleneck::EngineQueue),
            Some(_) if after.sequences > most || !self.engine.peers.allow(own.sequences, most) => {
                Gate::full(Bottleneck::Slots)
            }
            // One that only prefills never shows as running. The prefill backlog bounds those.
            None if after.sequences > most && job.decodes() => {
                Gate::Closed(Bottleneck::Unproven, self.proof_wait())
            }
            _ => Gate::Open,
        }
    }

    fn fits_kv_cache(&self, job: &Job, Loads { own, before, after }: Loads) -> bool {
        let Some(most) = self.kv_limit().filter(|_| !self.is_probe(&self.context)) else {
            return true;
        };
        // Waiting cannot help a prompt that is larger than the cache. The engine will reject it.
        let is_too_large = self.kv_tokens.is_some_and(|size| job.prompt() > size);
        let tokens = if is_too_large { before.tokens } else { after.tokens };
        tokens <= most && self.engine.peers.allow(own.tokens, most)
    }

    /// How long until earlier prefill is both paid for and nearly done.
    fn wait_for_prefill(
        &self,
        target_step: Seconds,
        load: Load,
        without: &[InFlightId],
    ) -> Seconds {
        let spared: Seconds = without.iter().map(|&id| self.prefill_left(id)).sum();
        let debt = if target_step.is_finite() { -(self.budget.credit + spared) } else { 0.0 };
        let repaid = debt / self.earning(target_step, load).max(1e-3);
        repaid.max(self.engine.backlog() - spared - TUNING.prefill_backlog)
    }
}
