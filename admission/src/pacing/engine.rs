//! What one engine is doing, as far as a proxy can tell.
//!
//! Between the things that are seen, time is played forward on the cost model: the engine works
//! off the prefill that it was sent, and decodes in the time that is left. Each first token
//! corrects that picture. Running totals say what the engine did during any stretch of a reply.

use std::collections::VecDeque;

use slab::Slab;

use super::first_token::FirstTokens;
use super::in_flight::{InFlight, InFlightId, Totals};
use super::job::{Job, Load};
use super::model::{CostModel, Work};
use super::peers::PeerLoad;
use crate::Seconds;

#[derive(Default)]
pub struct Engine {
    pub model: CostModel,
    pub first_tokens: FirstTokens,
    pub peers: PeerLoad,
    pub in_flight: Slab<InFlight>,
    /// The requests that are not known to have started, oldest first, and their sums.
    pub unstarted: VecDeque<InFlightId>,
    unstarted_prefill: Work,
    unstarted_sequences: f64,
    /// Prefill that has been sent and is believed not to be done.
    backlog: Work,
    /// All requests at the size that they are expected to reach, and the tokens that they have now.
    expected: Load,
    context: f64,
    totals: Totals,
}

impl Engine {
    pub fn now(&self) -> Seconds {
        self.totals.time
    }

    /// This gateway's requests, at the size that they have or will soon reach.
    pub fn own_load(&self) -> Load {
        Load { tokens: self.expected.tokens.max(self.context), ..self.expected }
    }

    /// The same if the requests `without` were taken off.
    pub fn own_load_without(&self, without: &[InFlightId]) -> Load {
        let (mut expected, mut context) = (self.expected, self.context);
        for request in without.iter().map(|&id| &self.in_flight[id]) {
            expected = expected - request.job.load();
            context -= self.context_of(request);
        }
        Load { tokens: expected.tokens.max(context), ..expected }
    }

    /// The tokens that a request has now, by the model.
    fn context_of(&self, InFlight { job, sent, .. }: &InFlight) -> f64 {
        job.prompt() + (self.totals.steps - sent.steps) * job.sequences
    }

    /// This gateway's sequences that are known to run, and the tokens that it has in the KV cache.
    pub fn own_started(&self) -> Load {
        let tokens = (self.context - self.backlog.fresh - self.backlog.cached).max(0.0);
        Load { sequences: self.expected.sequences - self.unstarted_sequences, tokens }
    }

    pub fn load(&self) -> Load {
        self.peers.total(self.own_load(), self.peers.load)
    }

    pub fn started(&self) -> Load {
        self.peers.total(self.own_started(), self.peers.started)
    }

    /// The tokens of `load`, without the prompts that are not known to have started.
    pub fn started_commitment(&self) -> f64 {
        self.load().tokens - self.unstarted_prefill.fresh - self.unstarted_prefill.cached
    }

    pub fn unstarted(&self) -> impl DoubleEndedIterator<Item = &InFlight> + Clone {
        self.unstarted.iter().map(|&id| &self.in_flight[id])
    }

    /// The time of a step with no prefill in it.
    pub fn step_time(&self, load: Load) -> Seconds {
        self.model.time(Work::steps(1.0, load))
    }

    /// Besides prefill, a first token waits out half a step on average, then takes one of its own.
    pub fn first_steps(&self, load: Load) -> Seconds {
        1.5 * self.step_time(load)
    }

    /// How long the engine takes to get through `prefill`.
    pub fn prefill_wait(&self, prefill: Work) -> Seconds {
        let seen = self.first_tokens.wait_per_token() * self.model.fresh_equivalent(prefill);
        self.model.time(prefill).max(seen)
    }

    /// How long a new request would wait behind earlier prefill. What was sent within the delay is
    /// still on its way, and is no queue.
    pub fn backlog(&self) -> Seconds {
        (self.prefill_wait(self.backlog) - self.first_tokens.delay()).max(0.0)
    }

    /// How long `job` would take to its first token if it were sent now.
    pub fn first_token_time(&self, job: &Job) -> Seconds {
        let prefill = self.backlog() + self.prefill_wait(job.prefill());
        self.first_tokens.delay() + prefill + self.first_steps(self.load())
    }

    pub fn totals(&self) -> Totals {
        let is_awaited = self.unstarted().next().is_some_and(|oldest| oldest.job.shows_start());
        let own = self.prefill_wait(if is_awaited { self.unstarted_prefill } else { self.backlog });
        Totals { uncertainty: own, ..self.totals }
    }

    /// The work that the engine has done `since` then, if it took `steps` and spent `idle` seconds
    /// of that time on none of it.
    pub fn work_since(&self, since: Totals, steps: f64, idle: Seconds) -> Work {
        let elapsed = self.now() - since.time;
        let mean_load = (self.totals.load_time - since.load_time) * elapsed.recip();
        let prefill = (self.totals.prefill - since.prefill) * (1.0 - idle / elapsed);
        prefill + Work::steps(steps, mean_load)
    }

    /// Trains the model on the `work` done `since` then, which `took` so long.
    pub fn learn(&mut self, since: Totals, work: Work, took: Seconds) {
        let error = since.uncertainty.hypot(self.totals().uncertainty) / 2.0;
        self.model.learn(self.now(), work, took, (error / took).min(1.0));
    }

    pub fn advance(&mut self, now: Seconds) {
        let elapsed = now - std::mem::replace(&mut self.totals.time, now);
        let load = Load { tokens: self.started().tokens, ..self.load() };
        self.totals.load_time = self.totals.load_time + load * elapsed;

        let before = self.totals.prefill;
        self.totals.prefill = before + self.peers.prefill * elapsed;
        let left = 1.0 - elapsed / self.prefill_wait(self.backlog).max(elapsed);
        self.set_backlog(self.backlog * left);

        let decoding = (elapsed - self.model.time(self.totals.prefill - before)).max(0.0);
        let steps = decoding / self.step_time(load);
        self.totals.steps += steps;
        self.context += steps * self.expected.sequences;
    }

    /// Counts the difference from the present backlog as done.
    fn set_backlog(&mut self, backlog: Work) {
        let done = self.backlog - backlog;
        self.totals.prefill = self.totals.prefill + done * (1.0 + self.peers.unheard);
        self.backlog = backlog;
    }

    /// Corrects the backlog when a prefill is seen to end: all that was sent later is still to do.
    pub fn sync_backlog(&mut self) {
        self.set_backlog(self.unstarted_prefill);
    }

    pub fn send(&mut self, job: Job) -> InFlightId {
        let id = self.in_flight.insert(InFlight {
            job,
            sent: self.totals(),
            sent_among: self.load().sequences + job.sequences,
            backlog_ahead: self.backlog,
            due: self.now() + self.first_token_time(&job),
            due_error: self.first_tokens.error(),
            is_started: false,
            is_timing_valid: true,
            is_queued: false,
            stalled: 0.0,
            stream: None,
        });
        self.unstarted.push_back(id);
        self.unstarted_prefill = self.unstarted_prefill + job.prefill();
        self.unstarted_sequences += job.sequences;
        self.backlog = self.backlog + job.prefill();
        self.expected = self.expected + job.load();
        self.context += job.prompt();
        id
    }

    /// Takes the oldest request that was not known to have started as started.
    pub fn start_oldest(&mut self) -> Option<InFlight> {
        let id = self.unstarted.pop_front()?;
        self.note_started(id);
        Some(self.in_flight[id])
    }

    fn note_started(&mut self, id: InFlightId) {
        let request = &mut self.in_flight[id];
        request.is_started = true;
        self.unstarted_prefill = self.unstarted_prefill - request.job.prefill();
        self.unstarted_sequences -= request.job.sequences;
    }

    /// Returns the prefill that the engine was spared, because it never `ran` or did not finish.
    pub fn remove(&mut self, id: InFlightId, ran: bool) -> Work {
        let InFlight { job, is_started, .. } = self.in_flight[id];
        let mut spared = Work::default();
        if !is_started {
            self.unstarted.retain(|&other| other != id);
            self.note_started(id);
            spared = job.prefill().min(self.backlog);
            self.backlog = self.backlog - spared;
        }
        if !ran {
            self.totals.prefill = self.totals.prefill - (job.prefill() - spared);
            spared = job.prefill();
        }
        self.expected = self.expected - job.load();
        self.context -= self.context_of(&self.in_flight[id]);
        self.in_flight.remove(id);
        if self.in_flight.is_empty() {
            // Resets the sums, which gather rounding errors.
            (self.expected, self.context) = Default::default();
            (self.backlog, self.unstarted_prefill) = Default::default();
            self.totals = Totals { time: self.now(), ..Totals::default() };
        }
        spared
    }
}
