//! Decides when a backend can take the next request, and says why when it cannot.
//!
//! [`gate`] is the decision. It rests on a picture of the engine ([`engine`]) with learned
//! costs ([`model`]), a budget for prefill ([`budget`]) and probes for its limits
//! ([`limits`]). [`replies`] and [`metrics`] keep them true to what is seen, and [`tuning`] holds the constants.

mod budget;
mod engine;
mod first_token;
mod forecast;
mod gate;
mod in_flight;
mod job;
mod limits;
mod metrics;
mod model;
mod peers;
mod probe;
mod replies;
mod room;
mod tuning;

use self::budget::PrefillBudget;
use self::engine::Engine;
pub use self::gate::Bottleneck;
pub(crate) use self::gate::Gate;
pub(crate) use self::in_flight::InFlightId;
pub(crate) use self::job::{Job, Load};
pub use self::metrics::EngineReport;
use self::model::Work;
pub(crate) use self::peers::PeerLoad;
use self::probe::LimitProbe;
use self::tuning::TUNING;
use crate::Seconds;
use crate::average::Average;

#[derive(Default)]
pub(crate) struct Pacer {
    engine: Engine,
    budget: PrefillBudget,
    slots: LimitProbe,
    /// Finds the KV cache's size where no metrics give it.
    context: LimitProbe,
    /// Of whole replies that test the limit on slots: their time over the predicted time.
    probe_slowdown: Average<8>,
    /// The KV cache's size in the tokens that we count.
    kv_tokens: Option<f64>,
    /// The inter-token objective of each class's decoding requests, with how many are in flight.
    objectives: Vec<(Seconds, u32)>,
    /// The steps of recent replies: as expected when they were sent, and as served.
    reply_steps: Average<64>,
    served_steps: Average<64>,
    /// The part of streams that show nothing when their first token is due.
    silent_rate: Average<64>,
    /// Output tokens per token counted in a stream. It is over 1 if chunks carry several.
    tokens_per_count: Average<16>,
    last_report: EngineReport,
    /// The most sequences that its metrics have shown running.
    most_reported: Option<f64>,
    /// When the metrics last showed as many waiters as there were requests still to start.
    all_waiting_at: Seconds,
    /// Whether that report only repeated the one before, although requests were in flight.
    is_report_stale: bool,
    /// Whether the metrics have ever shown a long wait for a start.
    is_slow_to_start: bool,
    /// When the metrics last changed, and when a request was last sent.
    reported_at: Seconds,
    last_sent: Seconds,
    /// Recently sent prefill, which decays with each summary.
    recent_prefill: Work,
}

impl Pacer {
    /// Must precede every other call made at `now`.
    pub fn advance(&mut self, now: Seconds) {
        let elapsed = now - self.engine.now();
        if elapsed <= 0.0 {
            return;
        }
        let target = self.target_step(self.objective(&[]));
        let peers = &self.engine.peers;
        let share = if peers.are_saturated { peers.prefill_share } else { 1.0 };
        let savings = share * target * (1.0 + TUNING.savings * self.reply_steps.or(0.0));
        let credit = self.budget.credit + self.earning(target, self.engine.load()) * elapsed;
        // With no reply to stall, prefill is free.
        self.budget.credit = if target.is_finite() { credit.min(savings) } else { credit.max(0.0) };
        self.engine.advance(now);

        if !self.has_metrics() || self.is_report_stale {
            self.check_overdue();
        }
        if now > self.last_sent + self.proof_wait() && !self.reports_waiters() {
            self.slots.assume(self.engine.load().sequences);
        }
    }

    /// The strictest inter-token objective in flight, leaving out the requests `without`.
    fn objective(&self, without: &[InFlightId]) -> Seconds {
        let jobs = without.iter().map(|&id| self.engine.in_flight[id].job).filter(Job::decodes);
        let remains = |&&(objective, count): &&(Seconds, u32)| {
            jobs.clone().filter(|job| job.inter_token == objective).count() < count as usize
        };
        self.objectives.iter().filter(remains).map(|entry| entry.0).fold(f64::INFINITY, f64::min)
    }

    pub fn target_step(&self, objective: Seconds) -> Seconds {
        match objective.is_finite() {
            true => self.budget.target_step(objective, self.engine.step_time(Load::default())),
            false => objective,
        }
    }

    /// The part of the time that decoding `load` leaves for this gateway's prefill.
    fn earning(&self, target_step: Seconds, load: Load) -> f64 {
        let slack = (1.0 - self.engine.step_time(load) / target_step).max(0.0);
        let peers = &self.engine.peers;
        let unused =
            if peers.are_saturated { 0.0 } else { slack - self.engine.model.time(peers.prefill) };
        unused.max(slack * peers.prefill_share)
    }

    pub fn send(&mut self, job: Job) -> InFlightId {
        self.budget.credit -= self.prefill_time(&job);
        self.recent_prefill = self.recent_prefill + job.prefill();
        self.reply_steps.add((job.output / job.sequences).max(1.0));
        self.last_sent = self.engine.now();
        if job.decodes() {
            match self.objectives.iter_mut().find(|entry| entry.0 == job.inter_token) {
                Some(entry) => entry.1 += 1,
                None => self.objectives.push((job.inter_token, 1)),
            }
        }
        self.engine.send(job)
    }

    /// Takes a request off the backend. Prefill that the engine never `ran` costs nothing.
    pub fn remove(&mut self, id: InFlightId, ran: bool) {
        let job = self.engine.in_flight[id].job;
        self.objectives.retain_mut(|(objective, count)| {
            *count -= u32::from(job.decodes() && *objective == job.inter_token);
            *count > 0
        });
        let spared = self.engine.remove(id, ran);
        self.budget.credit += self.engine.model.time(spared);
        self.recent_prefill = self.recent_prefill - spared.min(self.recent_prefill);
        if self.is_idle() {
            self.budget.credit = f64::INFINITY;
        }
    }
}
