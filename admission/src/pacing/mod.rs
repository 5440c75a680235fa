//! Decides when a backend can take the next request, and says why when it cannot.
//!
//! [`Pacer::gate`] is the decision. It rests on a picture of the engine ([`engine`]) with learned
//! costs ([`model`]), a budget for prefill ([`budget`]) and probes for its limits
//! ([`probe`]). [`replies`] and [`metrics`] keep them true to what is seen, and [`tuning`] holds the constants.

mod budget;
mod engine;
mod first_token;
mod forecast;
mod in_flight;
mod job;
mod metrics;
mod model;
mod peers;
mod probe;
mod replies;
mod room;
mod tuning;

use serde::{Deserialize, Serialize};

use self::budget::PrefillBudget;
use self::engine::Engine;
pub(crate) use self::in_flight::InFlightId;
pub(crate) use self::job::{Job, Load};
pub use self::metrics::EngineReport;
use self::model::Work;
pub(crate) use self::peers::PeerLoad;
use self::probe::LimitProbe;
use self::tuning::TUNING;
use crate::Seconds;
use crate::average::Average;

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
    /// The expected steps of recent requests.
    reply_steps: Average<64>,
    /// The part of streams that show nothing when their first token is due.
    silent_rate: Average<64>,
    /// Output tokens per token counted in a stream. It is over 1 if chunks carry several.
    tokens_per_count: Average<16>,
    last_report: EngineReport,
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

        if !self.has_metrics() {
            self.check_overdue();
        }
        let is_queueing = self.has_metrics() && self.last_report.waiting > Some(0.0);
        if now > self.last_sent + self.proof_wait() && !is_queueing {
            self.slots.assume(self.engine.load().sequences);
        }
    }

    /// Whether `job` could start now if the requests `without` were taken off the backend.
    pub fn gate(&self, job: &Job, without: &[InFlightId]) -> Gate {
        let (engine, peers) = (&self.engine, &self.engine.peers);
        let own = engine.own_load_without(without);
        let before = peers.total(own, peers.load);
        let is_relearning = own.sequences == 0.0
            && engine.now() > self.last_sent + TUNING.relearn_interval
            && self.step_time() > job.inter_token;
        if before.sequences == 0.0 || is_relearning {
            return Gate::Open;
        }
        // It is judged as one sequence, or a large `n` would hold up the queue until the backend
        // is empty. All its sequences count once it runs.
        let after =
            before + Job { output: job.output / job.sequences, sequences: 1.0, ..*job }.load();

        let slots = self.slots.allowed(engine.now()) * self.pipelining();
        let slots = if self.is_probe(&self.slots) { slots.max(after.sequences) } else { slots };
        match self.slots.limit() {
            Some(_) if before.sequences > slots => return Gate::full(Bottleneck::EngineQueue),
            Some(_) if after.sequences > slots || !peers.allow(own.sequences, slots) => {
                return Gate::full(Bottleneck::Slots);
            }
            _ => {}
        }
        if let Some(most) = self.kv_limit().filter(|_| !self.is_probe(&self.context)) {
            // Waiting cannot help a prompt that is larger than the cache. The engine will reject it.
            let tokens =
                if self.kv_tokens.is_some_and(|size| job.prompt() > size) { before } else { after }
                    .tokens;
            if tokens > most || !peers.allow(own.tokens, most) {
                return Gate::full(Bottleneck::KvCache);
            }
        }
        let objective = match job.decodes() {
            true => self.objective(without).min(job.inter_token),
            false => self.objective(without),
        };
        // As one more of the mean size, so that a long prompt does not hold up the queue.
        let target = self.target_step(objective);
        if engine.step_time(before * (after.sequences / before.sequences)) > target {
            return Gate::full(Bottleneck::StepTime);
        }
        let spared: Seconds = without.iter().map(|&id| self.prefill_left(id)).sum();
        let repaid = match target.is_finite() {
            true => -(self.budget.credit + spared) / self.earning(target, before).max(1e-3),
            false => 0.0,
        };
        match repaid.max(engine.backlog() - spared - TUNING.prefill_backlog) {
            wait if wait > 1e-6 => Gate::Closed(Bottleneck::Prefill, wait),
            _ if after.sequences > slots => Gate::Closed(Bottleneck::Unproven, self.proof_wait()),
            _ => Gate::Open,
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

    /// Requests in flight per busy slot. A freed slot is filled without a gap only if its next
    /// request is already on its way, which takes the delay and about two steps.
    fn pipelining(&self) -> f64 {
        let on_the_way = 2.0 + self.engine.first_tokens.delay() / self.step_time();
        1.0 + on_the_way / self.reply_steps.or(f64::INFINITY)
    }

    /// Whether the next request may pass a limit that is due for a test. Without metrics, only a
    /// further request can tell a queue from silent streams. Each waits for the one before.
    fn is_probe(&self, limit: &LimitProbe) -> bool {
        let (now, newest) = (self.engine.now(), self.engine.unstarted().next_back());
        let is_answered = newest.is_none_or(|it| it.job.streamed && it.is_overdue(now));
        let due = limit.due_since(now).filter(|_| !self.has_metrics());
        due.is_some_and(|due| self.last_sent < due || is_answered)
    }

    pub fn kv_limit(&self) -> Option<f64> {
        let probed = self.context.limit().map(|_| self.context.allowed(self.engine.now()));
        self.kv_tokens.map(|tokens| tokens * TUNING.kv_fill).or(probed)
    }

    /// The engine queues with so many sequences `running`. If it has run more than that before,
    /// and never many more tokens than now, the cause is its KV cache and not its slots.
    fn found_limit(&mut self, running: f64) {
        let (now, tokens) = (self.engine.now(), self.engine.started_commitment());
        let is_kv = self.kv_tokens.is_none()
            && running < self.slots.proven() * (1.0 - TUNING.probe_size)
            && tokens > self.context.proven() * TUNING.kv_nearly_full;
        match is_kv {
            true => self.context.queued(now, tokens),
            false => self.slots.queued(now, running),
        }
    }

    fn proof_wait(&self) -> Seconds {
        let newest = self.engine.unstarted().next_back();
        let is_proof_near = self.has_metrics() || newest.is_some_and(|it| it.job.shows_start());
        TUNING.proof_wait[usize::from(!is_proof_near)]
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
