//! Our picture of what one engine is doing, built from what a proxy sees.
//!
//! Streams show the engine's steps and the end of each prefill. A reply that is not streamed
//! shows nothing until it is complete, so its progress is played out on the cost model.

use std::collections::VecDeque;

use slab::Slab;

use super::model::{CostModel, Work};
use super::others::Others;
use crate::Seconds;
use crate::average::Average;

/// A stretch of streamed steps becomes a measurement once it has lasted this long.
const WINDOW: Seconds = 0.2;
/// Other gateways' prefills are known only as a rate, which takes longer to even out.
const SHARED_WINDOW: Seconds = 2.0;
/// Replies that are not streamed overlap, so they share one measurement's weight per window,
/// and this soon after one another they are not measured at all.
const LEAST_GAP: Seconds = 0.005;
/// A window that takes this many times as long as modelled is not waited out.
const FAR_OFF: f64 = 2.0;

/// Chunks of one stream this close together were held up on the way.
const BACK_TO_BACK: Seconds = 0.002;

pub type FlightId = usize;

/// A request as the engine will feel it.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub fresh: f64,
    pub cached: f64,
    /// At least 1.
    pub sequences: f64,
    /// Expected, over all sequences.
    pub output: f64,
    pub streamed: bool,
}

impl Job {
    pub fn prefill(&self) -> Work {
        Work::prefill(self.fresh, self.cached)
    }

    pub fn cost(&self) -> f64 {
        crate::estimate::cost(self.prompt(), self.cached, self.output)
    }

    fn prompt(&self) -> f64 {
        self.fresh + self.cached
    }

    /// Its context halfway through.
    pub fn commitment(&self) -> f64 {
        self.prompt() + self.output / 2.0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub sequences: f64,
    /// Tokens of context.
    pub tokens: f64,
}

impl Load {
    pub fn plus(self, sequences: f64, tokens: f64) -> Self {
        Self { sequences: self.sequences + sequences, tokens: (self.tokens + tokens).max(0.0) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub job: Job,
    pub sent: Seconds,
    /// The model's time to its first token, before `lateness`.
    modelled: Seconds,
    pub due: Seconds,
    /// What the engine had been given, this request included.
    pub load: Load,
    /// The engine's running totals when it was sent.
    pub mark: Work,
    /// The step count at its first token.
    first_step: Option<f64>,
    last_heard: Seconds,
    /// The step count when it was last heard, and the step that its own tokens have reached.
    steps_when_heard: f64,
    reached: f64,
}

#[derive(Default)]
pub struct Engine {
    pub model: CostModel,
    pub others: Others,
    pub flights: Slab<Flight>,
    /// Flights with no first token yet, oldest first.
    pub pending: VecDeque<FlightId>,
    pending_prefill: Work,
    /// Prefill time sent and not yet worked off.
    pub backlog: Seconds,
    /// Flights past their first token, and how many of them are streams.
    pub decoding: Load,
    streams: u32,
    /// All flights, each counted with its `commitment`.
    committed: Load,
    /// All the work done so far.
    pub totals: Work,
    now: Seconds,
    last_step: Seconds,
    /// The start of the stretch being measured.
    window: Option<(Seconds, Work)>,
    last_lesson: Seconds,
    /// Real over modelled time to first token: chunked prefill, tokenizing, the network.
    real_first: Average<32>,
    modelled_first: Average<32>,
}

impl Engine {
    /// The same as `own_load`, with other gateways' requests.
    pub fn load(&self) -> Load {
        self.others.beside(self.own_load(), self.others.load)
    }

    pub fn all_decoding(&self) -> Load {
        self.others.beside(self.decoding, self.others.decoding)
    }

    /// What is in flight, at the size it has or will soon grow to.
    pub fn own_load(&self) -> Load {
        let present =
            self.decoding.tokens + self.pending_prefill.fresh + self.pending_prefill.cached;
        Load { tokens: self.committed.tokens.max(present), ..self.committed }
    }

    /// Sequences seen to be decoding, as opposed to modelled.
    pub fn streams_running(&self) -> f64 {
        self.all_decoding().sequences - (self.decoding.sequences - f64::from(self.streams))
    }

    pub fn step_time(&self, load: Load) -> Seconds {
        self.model.time(Work::step(load.sequences, load.tokens))
    }

    /// The prefill time of the requests behind the oldest stream that has no first token yet.
    /// Unlike `backlog` it rests on what was seen, so it holds where small batches stretch prefill.
    pub fn unstarted(&self) -> Seconds {
        let oldest =
            self.pending.front().map(|&id| self.flights[id].job).filter(|job| job.streamed);
        oldest.map_or(0.0, |job| self.model.time(self.pending_prefill - job.prefill()))
    }

    /// How long `job` would take to its first token if it were sent now.
    pub fn first_token_time(&self, job: &Job) -> Seconds {
        self.modelled_first_token(job, self.backlog.max(self.unstarted()), self.all_decoding())
            * self.lateness()
    }

    /// The same with the engine to itself.
    pub fn best_first_token_time(&self, job: &Job) -> Seconds {
        self.modelled_first_token(job, 0.0, Load::default())
    }

    /// On average it waits out half a step, then takes one of its own.
    fn modelled_first_token(&self, job: &Job, backlog: Seconds, load: Load) -> Seconds {
        backlog + self.model.time(job.prefill()) + 1.5 * self.step_time(load)
    }

    fn lateness(&self) -> f64 {
        (self.real_first.or(1.0) / self.modelled_first.or(1.0)).clamp(1.0, 10.0)
    }

    pub fn advance(&mut self, now: Seconds) {
        // Streams ahead of it in the list say by themselves when they have started.
        while let Some(&id) = self.pending.iter().take(8).find(|&&id| {
            let flight = &self.flights[id];
            !flight.job.streamed && flight.due <= now
        }) {
            self.pass_time(self.flights[id].due);
            self.start_decoding(id);
        }
        self.pass_time(now);
    }

    fn pass_time(&mut self, now: Seconds) {
        let elapsed = (now - self.now).max(0.0);
        self.now += elapsed;
        let prefilling = elapsed.min(self.backlog);
        self.backlog -= prefilling;
        self.totals.fresh += elapsed * self.others.prefill.fresh;
        self.totals.cached += elapsed * self.others.prefill.cached;
        if self.streams == 0 && self.decoding.sequences > 0.0 {
            let theirs =
                elapsed * self.model.time(self.others.prefill) + prefilling * self.others.twins;
            self.take_steps(
                (elapsed - prefilling - theirs).max(0.0) / self.step_time(self.all_decoding()),
            );
            self.window = None;
        }
    }

    fn take_steps(&mut self, steps: f64) {
        self.totals.steps += steps;
        let all = self.all_decoding();
        self.totals.sequence_steps += steps * all.sequences;
        self.totals.context_steps += steps * all.tokens;
        self.decoding.tokens += steps * self.decoding.sequences;
    }

    fn start_decoding(&mut self, id: FlightId) {
        self.leave_pending(id);
        let flight = &mut self.flights[id];
        (flight.first_step, flight.reached) = (Some(self.totals.steps), self.totals.steps);
        self.totals.fresh += flight.job.fresh * (1.0 + self.others.twins);
        self.totals.cached += flight.job.cached * (1.0 + self.others.twins);
        self.decoding = self.decoding.plus(flight.job.sequences, flight.job.prompt());
        self.streams += u32::from(flight.job.streamed);
    }

    fn leave_pending(&mut self, id: FlightId) {
        if let Some(at) = self.pending.iter().position(|&other| other == id) {
            self.pending.remove(at);
        }
        self.pending_prefill = self.pending_prefill - self.flights[id].job.prefill();
        self.backlog = self.backlog.min(self.model.time(self.pending_prefill).max(0.0));
    }

    pub fn send(&mut self, job: Job) -> FlightId {
        if self.flights.is_empty() {
            self.totals = Work::default();
            self.window = job.streamed.then_some((self.now, self.totals));
        }
        let modelled = self.modelled_first_token(
            &job,
            self.backlog.max(self.unstarted()),
            self.all_decoding(),
        );
        self.backlog += self.model.time(job.prefill());
        self.pending_prefill.fresh += job.fresh;
        self.pending_prefill.cached += job.cached;
        self.committed = self.committed.plus(job.sequences, job.commitment());
        let id = self.flights.insert(Flight {
            job,
            sent: self.now,
            modelled,
            due: self.now + modelled * self.lateness(),
            load: self.load(),
            mark: self.totals,
            first_step: None,
            last_heard: self.now,
            steps_when_heard: 0.0,
            reached: 0.0,
        });
        self.pending.push_back(id);
        id
    }

    /// A stream has delivered `tokens` more. `was_stuck` if it waited in the engine's queue.
    pub fn heard(&mut self, id: FlightId, tokens: f64, was_stuck: bool) {
        let (now, flight) = (self.now, self.flights[id]);
        self.flights[id].last_heard = now;
        let previous_step = self.last_step;
        if flight.first_step.is_none() {
            if !was_stuck {
                self.real_first.add((now - flight.sent).min(4.0 * (flight.due - flight.sent)));
                self.modelled_first.add(flight.modelled);
            }
            let alone = self.streams == 0;
            if alone {
                self.take_steps(1.0);
                self.last_step = now;
            }
            self.start_decoding(id);
            if alone {
                self.measure(now, true);
            } else {
                self.measure_if_far_off();
            }
        } else {
            // Each stream reports the pace since it was last heard. Only the part of that time
            // which no other stream has covered adds to the count, and never beyond the step
            // that this one has reached: after a hiccup, all deliver their arrears at once.
            let (gap, steps) = (now - flight.last_heard, tokens / flight.job.sequences);
            let share = if gap > 0.0 { ((now - previous_step) / gap).min(1.0) } else { 1.0 };
            let reached =
                steps + if gap < BACK_TO_BACK { flight.reached } else { flight.steps_when_heard };
            self.flights[id].reached = reached;
            self.take_steps((steps * share).min(reached - self.totals.steps).max(0.0));
            self.last_step = now;
            if gap >= BACK_TO_BACK && (share > 0.5 || now - previous_step > BACK_TO_BACK)
                || self.streams == 1
            {
                self.measure(now - gap / 2.0, false);
            }
        }
        self.flights[id].steps_when_heard = self.totals.steps;
    }

    /// Ends the window with a lesson, unless a request sent before `step_began` may be partway
    /// through its prefill: its cost would fall into one window and its tokens into the next.
    fn measure(&mut self, step_began: Seconds, first_token: bool) {
        let now = self.now;
        let quiet = self.pending.front().is_none_or(|&id| self.flights[id].sent > step_began);
        let Some((start, mark)) = self.window else {
            self.window = quiet.then_some((now, self.totals));
            return;
        };
        let (took, work) = (now - start, self.totals - mark);
        let negligible =
            || work.steps >= 32.0 && self.model.time(self.pending_prefill) < 0.2 * took;
        let window = if self.others.are_present() { SHARED_WINDOW } else { WINDOW };
        let long_enough =
            took >= window || (first_token && window == WINDOW) || !self.model.is_trained();
        if long_enough && (quiet || negligible()) {
            self.model.learn(now, work, took, (took / window).min(1.0));
            self.window = Some((now, self.totals));
        }
    }

    /// An engine whose prefill is far slower than believed is sent so much that it is never quiet.
    /// A first token is a rough end for a window, but good enough for so large a miss.
    fn measure_if_far_off(&mut self) {
        let Some((start, mark)) = self.window else { return };
        let (took, work) = (self.now - start, self.totals - mark);
        let modelled = self.model.time(work) + self.step_time(self.all_decoding());
        let is_mostly_done = self.pending_prefill.fresh <= work.fresh / 4.0;
        if is_mostly_done && took >= WINDOW.max(FAR_OFF * modelled) {
            self.model.learn(self.now, work, took, 1.0);
            self.window = Some((self.now, self.totals));
        }
    }

    /// Learns from a whole reply of `output` tokens that was not streamed.
    pub fn learn_from_reply(&mut self, id: FlightId, output: f64) {
        let (now, flight) = (self.now, self.flights[id]);
        let gap = now - self.last_lesson;
        if gap < LEAST_GAP && self.model.is_trained() {
            return;
        }
        self.last_lesson = now;
        let mut work = self.totals - flight.mark;
        if flight.first_step.is_none() {
            work.fresh += flight.job.fresh;
            work.cached += flight.job.cached;
        }
        // Its output gives the true number of steps; the model only said how full they were.
        let full = match work.steps >= 1.0 {
            true => Load {
                sequences: work.sequence_steps / work.steps,
                tokens: work.context_steps / work.steps,
            },
            false => flight.load,
        };
        work.steps = (output / flight.job.sequences).max(1.0);
        work.sequence_steps = work.steps * full.sequences;
        work.context_steps = work.steps * full.tokens;
        // The few steps of a short reply are mostly waiting for the step before.
        let weight = (gap / WINDOW).min(1.0) * (work.steps / 16.0).clamp(0.1, 1.0);
        self.model.learn(now, work, now - flight.sent, weight);
    }

    pub fn remove(&mut self, id: FlightId) {
        let Flight { job, first_step, .. } = self.flights[id];
        match first_step {
            Some(first_step) => {
                let context = job.prompt() + (self.totals.steps - first_step) * job.sequences;
                self.decoding = self.decoding.plus(-job.sequences, -context);
                self.streams -= u32::from(job.streamed);
            }
            None => {
                // How much of its prefill the window holds is unknown.
                self.leave_pending(id);
                self.window = None;
            }
        }
        self.committed = self.committed.plus(-job.sequences, -job.commitment());
        self.flights.remove(id);
        if self.flights.is_empty() {
            (self.decoding, self.committed) = Default::default();
            (self.pending_prefill, self.backlog) = Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrears_that_every_stream_delivers_at_once_are_counted_once() {
        let mut engine = Engine::default();
        let job = Job { fresh: 10.0, cached: 0.0, sequences: 1.0, output: 100.0, streamed: true };
        let streams: Vec<FlightId> = (0..50).map(|_| engine.send(job)).collect();
        let mut now = 0.0;
        for chunks in [1, 1, 1, 5, 1, 3, 1] {
            now += 0.04 * f64::from(chunks);
            for &id in streams.iter().flat_map(|id| std::iter::repeat_n(id, chunks as usize)) {
                now += 1e-5;
                engine.advance(now);
                engine.heard(id, 1.0, false);
            }
        }
        assert!((engine.totals.steps - 13.0).abs() < 0.5, "{}", engine.totals.steps);
    }
}
