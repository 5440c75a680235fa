//! Decides when a backend can take the next request without missing the pool's objectives.
//!
//! The time that `inter_token` leaves after decoding can go to prefill. That slack is earned as
//! credit and spent by each dispatch. The gate is open while credit is not negative, earlier
//! prefills are about done, the next step would still be short enough, and the engine is known
//! to have a slot and KV room.

mod aim;
mod engine;
mod frontier;
mod model;
mod others;

use self::aim::Aim;
use self::engine::{Engine, Flight, Load};
pub(crate) use self::engine::{FlightId, Job};
use self::frontier::Frontier;
use self::model::Work;
pub(crate) use self::others::Others;
use crate::Seconds;
use crate::average::Average;

/// Where the base cost is a large part of the objective, margin is dear. The aim gives up no
/// more throughput than leaves this much of what the objective allows.
const LEAST_THROUGHPUT: f64 = 0.8;
/// Credit is kept up to this fraction of a typical reply's decoding time, which can absorb it.
const SAVINGS: f64 = 0.15;
/// With no `inter_token`, steps may take this many times as long as on an idle engine, which
/// leaves it four fifths of its throughput, and at least `FASTEST_OBJECTIVE`.
const SLOWDOWN: f64 = 5.0;
const FASTEST_OBJECTIVE: Seconds = 0.025;
/// How full the KV cache may get. The rest is for running requests to grow into.
const KV_FILL: f64 = 0.92;
/// Sequences allowed before the engine has proven any. Streams prove theirs at the first token,
/// other replies only at the end, so these need more to start from.
const FIRST_STREAMS: f64 = 2.0;
const FIRST_REPLIES: f64 = 16.0;
/// Prefill that may wait in the engine, in steps: one running, one planned, and one to spare.
const STEPS_AHEAD: f64 = 3.0;
/// No engine prefills fewer tokens a step than this.
const SMALLEST_CHUNK: f64 = 256.0;
/// How often a gateway may send to a backend that it alone takes to be overfull.
const RELEARN: Seconds = 5.0;
/// A report older than this is ignored.
const REPORT_LIFE: Seconds = 3.0;

/// What an engine's `/metrics` says.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineReport {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    pub kv_tokens: Option<f64>,
    /// Any sum of counters that moves while the engine works. It tells a frozen page.
    pub activity: f64,
}

/// What the pool wants of its backends, and the mean request that it sends them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Brief {
    pub inter_token: Option<Seconds>,
    pub typical: Job,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    Open,
    /// Expected to open after this long.
    In(Seconds),
    /// Opens when a request starts or ends.
    Full,
}

pub(crate) struct Pacer {
    engine: Engine,
    credit: Seconds,
    /// Fresh and cached prompt tokens lately sent; they fade at each summary.
    sent: [f64; 2],
    last_sent: Seconds,
    updated: Seconds,
    aim: Aim,
    unloaded_step: Average<8>,
    slots: Frontier,
    context: Frontier,
    /// The KV cache's size in the tokens that we count, which sharing makes larger.
    kv_tokens: Option<f64>,
    last_report: EngineReport,
    /// Until when the engine's own queue is known not to be empty.
    queueing_until: Seconds,
    /// The latest flight found stuck in the engine's queue, by when it was sent.
    stuck: Option<Seconds>,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            engine: Engine::default(),
            credit: 0.0,
            sent: [0.0; 2],
            last_sent: f64::NEG_INFINITY,
            updated: 0.0,
            aim: Aim::default(),
            unloaded_step: Average::default(),
            slots: Frontier::default(),
            context: Frontier::default(),
            kv_tokens: None,
            last_report: EngineReport::default(),
            queueing_until: f64::NEG_INFINITY,
            stuck: None,
        }
    }
}

impl Pacer {
    /// Must precede every other call made at `now`.
    pub fn advance(&mut self, now: Seconds, brief: &Brief) {
        if now <= self.updated {
            return;
        }
        let step = self.target_step(brief);
        let part =
            if self.engine.others.are_pressed { self.engine.others.prefill_part } else { 1.0 };
        let most = part * step * (1.0 + SAVINGS * brief.typical.output);
        self.credit = (self.credit + self.earning(step) * (now - self.updated)).min(most);
        if self.is_idle() {
            self.credit = self.credit.max(0.0);
        }
        self.updated = now;
        self.engine.advance(now);
        self.look_for_stuck();
    }

    pub fn objective(&self, brief: &Brief) -> Seconds {
        brief.inter_token.unwrap_or_else(|| {
            let unloaded = self.unloaded_step.get().unwrap_or_else(|| self.lone_step(brief));
            (SLOWDOWN * unloaded).max(FASTEST_OBJECTIVE)
        })
    }

    fn lone_step(&self, brief: &Brief) -> Seconds {
        self.engine.step_time(Load { sequences: 1.0, tokens: brief.typical.commitment() })
    }

    fn target_step(&self, brief: &Brief) -> Seconds {
        let (objective, base) = (self.objective(brief), self.engine.step_time(Load::default()));
        let least = base / (1.0 - LEAST_THROUGHPUT * (1.0 - base / objective));
        (self.aim.fraction * objective).max(least.min(objective))
    }

    /// The share of time that is left for this gateway's prefill.
    fn earning(&self, target_step: Seconds) -> f64 {
        let slack = (1.0 - self.step_time() / target_step).max(0.0);
        let others = &self.engine.others;
        let unused =
            if others.are_pressed { 0.0 } else { slack - self.engine.model.time(others.prefill) };
        unused.max(slack * others.prefill_part)
    }

    pub fn is_idle(&self) -> bool {
        self.engine.flights.is_empty() && self.others_running() == 0.0
    }

    pub fn others_running(&self) -> f64 {
        self.engine.others.load.sequences
    }

    pub fn set_others(&mut self, others: Others) {
        self.engine.others = others;
    }

    /// This gateway's figures for [`Others::reported`], unless they are all nothing. `kept` of
    /// the prompt rate is remembered after `elapsed`.
    pub fn summarize(&mut self, elapsed: Seconds, kept: f64) -> Option<[f32; 6]> {
        let (load, decoding) = (self.engine.own_load(), self.engine.decoding);
        let [fresh, cached] = self.sent.map(|tokens| tokens * (1.0 - kept) / elapsed);
        self.sent = self.sent.map(|tokens| tokens * kept);
        let figures =
            [load.sequences, load.tokens, decoding.sequences, decoding.tokens, fresh, cached]
                .map(|figure| figure.round() as f32);
        (figures != [0.0; 6]).then_some(figures)
    }

    pub fn gate(&self, brief: &Brief, job: &Job) -> Gate {
        if self.is_idle() {
            return Gate::Open;
        }
        let step = self.target_step(brief);
        // The others keep within the aim, so a model that says otherwise is wrong, and can be put
        // right only by a request of our own.
        let is_due = self.engine.flights.is_empty() && self.updated > self.last_sent + RELEARN;
        if is_due && self.step_time() > step {
            return Gate::Open;
        }
        // Judged as one sequence: a large `n` would otherwise hold up the queue until the
        // backend is empty. All of them count once it runs.
        let one = Job { output: job.output / job.sequences, ..*job };
        let load = self.engine.load().plus(1.0, one.commitment());
        let next_step = self.engine.step_time(load);
        if next_step > self.objective(brief)
            || !self.has_room(load, job)
            || self.is_queueing()
            || self.engine.unstarted() > STEPS_AHEAD * step
        {
            return Gate::Full;
        }
        let repaid = -self.credit / self.earning(step).max(1e-3);
        // The load falls by its whole size in the time that one reply takes.
        let thinned = (next_step - step) * brief.typical.output;
        match repaid.max(thinned).max(self.engine.backlog - step) {
            wait if wait > 1e-6 => Gate::In(wait),
            _ => Gate::Open,
        }
    }

    fn has_room(&self, load: Load, job: &Job) -> bool {
        let first = if job.streamed { FIRST_STREAMS } else { FIRST_REPLIES };
        let slots = self.slots.allowed(self.updated).unwrap_or(2.0 * self.slots.proven() + first);
        let mut tokens = self.context.allowed(self.updated).into_iter().chain(self.kv_limit());
        let own = self.engine.own_load();
        // Whoever frees a slot sees it first, so under contest each keeps to its part of a known limit.
        let Others { are_pressed, work_part, .. } = self.engine.others;
        let within = |own: f64, most: f64| !are_pressed || own < most * work_part;
        let has_slot = load.sequences <= slots
            && self.slots.limit().is_none_or(|most| within(own.sequences, most));
        has_slot && tokens.all(|most| load.tokens <= most && within(own.tokens, most))
    }

    fn kv_limit(&self) -> Option<f64> {
        self.kv_tokens.map(|tokens| tokens * KV_FILL)
    }

    /// Whether work is waiting inside the engine, by its own account or by a missing first token.
    fn is_queueing(&self) -> bool {
        self.updated < self.queueing_until || self.overdue().is_some()
    }

    fn overdue(&self) -> Option<&Flight> {
        let flight = &self.engine.flights[*self.engine.pending.front()?];
        let grace = (flight.due - flight.sent) / 2.0 + 0.05;
        (flight.job.streamed && self.updated > flight.due + grace).then_some(flight)
    }

    /// A slow prefill holds up every stream. If the others keep stepping for longer than any
    /// prefill could last, the request is in the engine's queue: a limit has been found.
    fn look_for_stuck(&mut self) {
        let Some(&flight) = self.overdue().filter(|flight| Some(flight.sent) > self.stuck) else {
            return;
        };
        let done = self.engine.totals - flight.mark;
        if done.steps > 6.0 + (done.fresh + flight.job.fresh + flight.job.cached) / SMALLEST_CHUNK {
            self.stuck = Some(self.updated);
            self.hit_limit(flight.load, self.engine.all_decoding());
        }
    }

    /// The engine ran `running` and would not take `tried`. Blames whichever limit `tried` went
    /// past; if neither, the engine holds less than it used to.
    fn hit_limit(&mut self, tried: Load, running: Load) {
        let now = self.updated;
        let past_slots = tried.sequences > self.slots.proven();
        let past_context = tried.tokens > self.context.proven();
        if past_slots {
            self.slots.hit(now, self.slots.proven().max(running.sequences));
        }
        if past_context && self.kv_tokens.is_none() {
            self.context.hit(now, self.context.proven().max(running.tokens));
        } else if !past_slots {
            self.slots.hit(now, running.sequences);
        }
    }

    pub fn send(&mut self, job: Job) -> FlightId {
        self.credit -= self.prefill_time(&job);
        self.sent = [self.sent[0] + job.fresh, self.sent[1] + job.cached];
        self.last_sent = self.updated;
        self.engine.send(job)
    }

    /// The engine never got the request; call before removing it.
    pub fn refund(&mut self, id: FlightId) {
        self.credit += self.prefill_time(&self.engine.flights[id].job);
    }

    /// A stream has delivered `tokens` more.
    pub fn heard(&mut self, id: FlightId, tokens: f64) {
        let Flight { sent, job, .. } = self.engine.flights[id];
        if job.streamed {
            self.engine.heard(id, tokens, Some(sent) <= self.stuck);
            self.slots.prove(self.engine.streams_running());
            self.context.prove(self.engine.all_decoding().tokens);
        }
    }

    /// Learns from a complete reply of `output` tokens, and its mean gap if that was seen.
    pub fn completed(&mut self, brief: &Brief, id: FlightId, output: f64, gap: Option<Seconds>) {
        let flight = self.engine.flights[id];
        let steps = output / flight.job.sequences - 1.0;
        let mut gap = gap;
        if !flight.job.streamed {
            self.engine.learn_from_reply(id, output);
            gap = (steps >= 4.0).then(|| (self.updated - flight.due) / steps);
        }
        if flight.load.sequences <= 2.0 && self.engine.flights.len() <= 2 && self.is_trained() {
            self.unloaded_step.add(self.lone_step(brief));
        }
        let missed = gap.map(|gap| gap > self.objective(brief));
        if !flight.job.streamed && missed != Some(true) {
            self.slots.prove(flight.load.sequences);
            self.context.prove(flight.load.tokens);
        }
        if let Some(missed) = missed {
            self.aim.learn(self.updated, flight.sent, missed);
        }
    }

    pub fn remove(&mut self, id: FlightId) {
        self.engine.remove(id);
    }

    /// The engine refused a request as overloaded; call before removing it.
    pub fn overloaded(&mut self, id: FlightId) {
        let taken = self.engine.flights[id].load.sequences - 1.0;
        let most = self.slots.limit().map_or(taken, |limit| limit.min(taken));
        self.slots.hit(self.updated, most.min(self.engine.load().sequences - 1.0).max(1.0));
    }

    /// Metrics can only close the gate or prove room, so a frozen page cannot flood the engine.
    pub fn report(&mut self, report: EngineReport) {
        let previous = std::mem::replace(&mut self.last_report, report);
        let load = self.engine.load();
        if report == previous && load.sequences > 0.0 {
            return;
        }
        self.slots.prove(report.running.unwrap_or(0.0).min(load.sequences));
        let measured =
            report.kv_usage.filter(|&usage| usage > 0.3).map(|usage| load.tokens / usage);
        self.kv_tokens = match (measured, report.kv_tokens) {
            (Some(measured), _) => {
                Some(self.kv_tokens.map_or(measured, |old| 0.7 * old + 0.3 * measured))
            }
            (None, stated) => self.kv_tokens.into_iter().chain(stated).reduce(f64::max),
        };
        // What was sent within the last step or so is waiting as a matter of course, as are a
        // few of the other gateways' requests.
        let expected =
            self.engine.pending.iter().filter(|&&id| self.engine.flights[id].due > self.updated);
        let theirs = (load.sequences - self.engine.own_load().sequences).max(0.0).sqrt();
        let excess = |report: EngineReport| report.waiting.unwrap_or(0.0);
        if excess(report) > expected.count() as f64 + theirs && excess(previous) > 0.0 {
            self.queueing_until = self.updated + REPORT_LIFE;
            let running = report.running.unwrap_or(0.0).clamp(1.0, load.sequences.max(1.0));
            if report.kv_usage.is_none_or(|usage| usage < 0.8) {
                self.slots.hit(self.updated, running);
                self.queueing_until = f64::NEG_INFINITY;
            }
        } else {
            self.queueing_until = f64::NEG_INFINITY;
        }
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

    pub fn first_token_time(&self, job: &Job) -> Seconds {
        self.engine.first_token_time(job)
    }

    pub fn best_first_token_time(&self, job: &Job) -> Seconds {
        self.engine.best_first_token_time(job)
    }

    /// The time of a step with what is in flight.
    pub fn step_time(&self) -> Seconds {
        self.engine.step_time(self.engine.load())
    }

    /// How long a new request would take over its first few tokens, its own prefill aside.
    pub fn delay(&self) -> Seconds {
        self.engine.backlog + 8.0 * self.step_time()
    }

    /// Tokens that the engine can keep cached beside what is running, if it has said.
    pub fn cache_tokens(&self) -> Option<f64> {
        let stated = self.last_report.kv_tokens.or(self.kv_tokens)?;
        Some((stated - self.engine.load().tokens).max(stated / 8.0))
    }

    /// How many typical requests it runs at once when full, and how many it ends a second.
    /// A fixed `cap` takes the place of the objective.
    pub fn capacity(&self, brief: &Brief, cap: Option<u32>) -> (f64, f64) {
        let job = brief.typical;
        let steps = job.output.max(1.0);
        let base = self.engine.model.time(Work::step(0.0, 0.0));
        let decode =
            self.engine.step_time(Load { sequences: 1.0, tokens: job.commitment() }) - base;
        let each = decode + self.prefill_time(&job) / steps;
        let wanted = cap.map_or(((self.target_step(brief) - base) / each).max(1.0), f64::from);
        let tokens = self.context.limit().into_iter().chain(self.kv_limit());
        let limits =
            tokens.map(|tokens| tokens / job.commitment().max(1.0)).chain(self.slots.limit());
        let running = limits.fold(wanted, |most, limit| most.min(limit.max(1.0)));
        (running, running / (steps * (base + running * each)))
    }
}
