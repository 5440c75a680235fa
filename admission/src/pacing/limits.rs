//! The engine's limits on sequences and on KV tokens, and when more may be tried.

use super::Pacer;
use super::probe::LimitProbe;
use super::tuning::TUNING;
use crate::Seconds;

impl Pacer {
    /// Requests in flight per busy slot. A freed slot is filled without a gap only if its next
    /// request is already on its way, which takes the delay and about two steps.
    pub(super) fn pipelining(&self) -> f64 {
        let on_the_way = 2.0 + self.engine.first_tokens.delay() / self.step_time();
        1.0 + on_the_way / self.served_steps.or(f64::INFINITY)
    }

    /// Whether the next request may pass a limit that is due for a test. Without metrics, only a
    /// further request can tell a queue from silent streams. Each waits for the one before.
    pub(super) fn is_probe(&self, limit: &LimitProbe) -> bool {
        let (now, newest) = (self.engine.now(), self.engine.unstarted().next_back());
        let is_answered = newest.is_none_or(|it| it.job.streamed && it.is_overdue(now));
        let due = limit.due_since(now).filter(|_| !self.has_metrics());
        due.is_some_and(|due| self.last_sent < due || is_answered)
    }

    /// The tokens that may be in flight, if a limit is known.
    pub fn kv_limit(&self) -> Option<f64> {
        let probed = self.context.limit().map(|_| self.context.allowed(self.engine.now()));
        self.kv_tokens.map(|tokens| tokens * TUNING.kv_fill).or(probed)
    }

    /// The engine queues with so many sequences `running`. If it has run more than that before,
    /// and never many more tokens than now, the cause is its KV cache and not its slots.
    pub(super) fn found_limit(&mut self, running: f64) {
        let (now, tokens) = (self.engine.now(), self.engine.started_commitment());
        // Requests that reach the engine out of order look like more running than there are.
        let most_run = self.slots.proven().min(self.most_reported.unwrap_or(f64::INFINITY));
        let is_kv = self.kv_tokens.is_none()
            && running < most_run * (1.0 - TUNING.probe_size)
            && tokens > self.context.proven() * TUNING.kv_nearly_full;
        match is_kv {
            true => self.context.queued(now, tokens),
            false => self.slots.queued(now, running),
        }
    }

    /// How long to wait for proof of room before more is assumed.
    pub(super) fn proof_wait(&self) -> Seconds {
        let newest = self.engine.unstarted().next_back();
        let is_proof_near = self.has_metrics() || newest.is_some_and(|it| it.job.shows_start());
        TUNING.proof_wait[usize::from(!is_proof_near)]
    }
}
