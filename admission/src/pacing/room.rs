//! What the pacer tells preemption: the engine's limits, and what taking requests off would free.

use super::in_flight::{InFlight, is_overdue};
use super::job::{Job, Load};
use super::tuning::TUNING;
use super::{InFlightId, Pacer};
use crate::Seconds;

impl Pacer {
    /// All gateways' load, if the requests `without` were taken off.
    pub fn load_without(&self, without: &[InFlightId]) -> Load {
        let peers = &self.engine.peers;
        peers.total(self.engine.own_load_without(without), peers.load)
    }

    /// The time of a decoding step with this load.
    pub fn step_time_at(&self, load: Load) -> Seconds {
        self.engine.step_time(load)
    }

    /// The engine's slots, if it has shown a limit. While that is due for a test it is a little
    /// higher, though never by a whole slot for a small engine.
    pub fn slot_limit(&self) -> Option<f64> {
        self.slots.limit().map(|limit| limit.max(self.slots.allowed(self.engine.now()) - 1.0))
    }

    /// The most sequences that the engine is known to run at once.
    pub fn proven_slots(&self) -> f64 {
        self.slots.proven()
    }

    /// The tokens at which the engine is about to preempt its newest request, whatever its class.
    /// A request that `is_stuck` is taken to show that a limit found by probing still holds.
    pub fn kv_full(&self, is_stuck: bool) -> Option<f64> {
        let measured = self.kv_tokens.map(|tokens| tokens * TUNING.kv_fill.midpoint(1.0));
        measured.or(if is_stuck { self.context.limit() } else { self.kv_limit() })
    }

    /// How long a new request would wait behind earlier prefill.
    pub fn backlog(&self) -> Seconds {
        self.engine.backlog()
    }

    /// How long later requests would wait behind the prefill of `job`.
    pub fn prefill_wait(&self, job: &Job) -> Seconds {
        self.engine.prefill_wait(job.prefill())
    }

    /// The time that the request's prefill is predicted still to take.
    pub fn prefill_left(&self, id: InFlightId) -> Seconds {
        let request = &self.engine.in_flight[id];
        let left = (request.due - self.engine.now()).clamp(0.0, self.prefill_wait(&request.job));
        if request.is_started { 0.0 } else { left }
    }

    /// Whether the request's first token is `late` by more than so long, against an engine with
    /// nothing else to do.
    pub fn is_held_up(&self, id: InFlightId, late: Seconds) -> bool {
        let request = &self.engine.in_flight[id];
        let took = self.engine.now() - request.sent.time - request.stalled - late;
        !request.is_started
            && request.job.shows_start()
            && is_overdue(took, self.best_first_token_time(&request.job))
    }

    /// Whether it is a stream that was sent `by` that time and is not known to have started.
    pub fn is_unstarted_stream(&self, id: InFlightId, by: Seconds) -> bool {
        let request = &self.engine.in_flight[id];
        !request.is_started && request.job.streamed && request.sent.time <= by
    }

    /// Whether the request may be waiting in the engine's own queue. Where the metrics can tell,
    /// it is not suspected merely for showing nothing.
    pub fn is_stuck(&self, id: InFlightId) -> bool {
        let request = &self.engine.in_flight[id];
        let is_suspect = request.job.shows_start() || !self.has_metrics();
        let is_late = is_suspect && request.is_overdue(self.engine.now());
        !request.is_started && (is_late || request.is_queued || self.is_reported_waiting(request))
    }

    /// Whether the metrics have shown it waiting with no prefill under way, after the engine has had
    /// a step in which to start it.
    pub(super) fn is_reported_waiting(&self, request: &InFlight) -> bool {
        let grace = TUNING.metrics_lag + self.engine.first_steps(self.engine.load());
        self.all_waiting_at > request.sent.time + request.stalled + grace
    }

    pub fn has_unstarted(&self) -> bool {
        !self.engine.unstarted.is_empty()
    }

    pub fn is_started(&self, id: InFlightId) -> bool {
        self.engine.in_flight[id].is_started
    }

    /// Whether it has been sent more than it was ever seen to run, and has shown no limit yet.
    pub fn is_past_proven_slots(&self) -> bool {
        self.slots.limit().is_none() && self.engine.load().sequences > self.slots.proven()
    }

    /// A request [is stuck](Self::is_stuck) behind no prefill. Takes what runs as the engine's
    /// limit, if it has never run more. Cutting would otherwise end the queue before it is noticed.
    pub fn note_stuck(&mut self) {
        let running = self.engine.started().sequences;
        let is_queue_seen = match self.has_metrics() {
            true => self.last_report.waiting > Some(0.0),
            false => self.engine.unstarted().all(|request| request.job.shows_start()),
        };
        let is_kv_full = self.last_report.kv_usage >= Some(TUNING.kv_nearly_full);
        if is_queue_seen
            && !is_kv_full
            && self.is_past_proven_slots()
            && running >= self.slots.proven()
        {
            self.slots.queued(self.engine.now(), running);
            self.discard_queued_timings();
        }
    }
}
