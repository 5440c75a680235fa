//! What the pacer tells routing, deadlines, the autoscaler and other gateways.

use super::job::{Job, Load};
use super::tuning::TUNING;
use super::{Pacer, PeerLoad};
use crate::Seconds;

impl Pacer {
    pub fn is_idle(&self) -> bool {
        self.engine.load().sequences == 0.0
    }

    pub fn is_trained(&self) -> bool {
        self.engine.model.is_trained()
    }

    pub fn is_settled(&self) -> bool {
        self.engine.model.is_settled()
    }

    pub fn prefill_time(&self, job: &Job) -> Seconds {
        self.engine.model.time(job.prefill())
    }

    /// How long `job` would take to its first token if it were sent now.
    pub fn first_token_time(&self, job: &Job) -> Seconds {
        self.engine.first_token_time(job)
    }

    /// The same with the engine to itself.
    pub fn best_first_token_time(&self, job: &Job) -> Seconds {
        self.engine.first_tokens.delay()
            + self.prefill_time(job)
            + self.engine.first_steps(Load::default())
    }

    /// The time that a first token may need beyond the predicted work of the engine.
    pub fn first_token_allowance(&self) -> Seconds {
        self.engine.first_tokens.delay() + self.engine.first_tokens.error()
    }

    /// The time of a decoding step with what is in flight.
    pub fn step_time(&self) -> Seconds {
        self.engine.step_time(self.engine.load())
    }

    /// How long a new request would take over its first eight tokens, its own prefill aside.
    pub fn latency(&self) -> Seconds {
        self.engine.backlog() + 8.0 * self.step_time()
    }

    /// Tokens that the engine can keep cached beside what is running, if its size is known.
    pub fn cache_tokens(&self) -> Option<f64> {
        let stated = self.last_report.kv_tokens.or(self.kv_tokens)?;
        Some((stated - self.engine.load().tokens).max(stated / 8.0))
    }

    /// How many `typical` requests it runs at once when full, and how many it ends a second.
    /// A fixed `cap` takes the place of the objective.
    pub fn capacity(&self, typical: &Job, cap: Option<u32>) -> (f64, f64) {
        let (steps, load) = (typical.output.max(1.0), typical.load());
        let base = self.engine.step_time(Load::default());
        let each = self.engine.step_time(load) - base + self.prefill_time(typical) / steps;
        let step = match typical.decodes() && typical.inter_token.is_finite() {
            true => self.target_step(typical.inter_token),
            false => TUNING.nominal_slowdown * base,
        };
        let wanted = cap.map_or((step - base) / each, f64::from);
        let by_kv = self.kv_limit().map(|tokens| tokens / load.tokens.max(1.0));
        let running = by_kv.into_iter().chain(self.slots.limit()).fold(wanted, f64::min).max(1.0);
        (running, running / (steps * (base + running * each)))
    }

    pub fn peer_sequences(&self) -> f64 {
        self.engine.peers.load.sequences
    }

    pub fn set_peers(&mut self, peers: PeerLoad) {
        self.engine.peers = peers;
    }

    /// This gateway's figures for [`PeerLoad::reported`], unless all are zero. Its prefill rate
    /// is a moving average, of which the part `kept` remains after `elapsed`.
    pub fn summarize(&mut self, elapsed: Seconds, kept: f64) -> Option<[f32; 6]> {
        let (load, started) = (self.engine.own_load(), self.engine.own_started());
        let rate = self.recent_prefill * ((1.0 - kept) / elapsed);
        self.recent_prefill = self.recent_prefill * kept;
        let figures = [
            load.sequences,
            load.tokens,
            started.sequences,
            started.tokens,
            rate.fresh,
            rate.cached,
        ]
        .map(|figure| figure.round() as f32);
        (figures != [0.0; 6]).then_some(figures)
    }
}
