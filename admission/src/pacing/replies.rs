//! What the pacer learns from streams and finished replies.
//!
//! Engines start requests in order of arrival. So a first token, or a finished reply, proves that
//! every earlier request has started too, even one that shows nothing. A stream that stays silent
//! is therefore a sign of a queue only until a later request overtakes it.

use super::Pacer;
use super::in_flight::{InFlight, InFlightId, Stream, Totals, is_overdue};
use super::tuning::TUNING;
use crate::Seconds;

impl Pacer {
    /// A stream has delivered `tokens` more.
    pub fn progress(&mut self, id: InFlightId, tokens: f64) {
        let (now, request) = (self.engine.now(), self.engine.in_flight[id]);
        let Some(mut stream) = request.stream else {
            let mut stream = Stream { first_token: now, tokens, is_live: false, timed_from: None };
            self.engine.in_flight[id].stream = Some(stream);
            self.started(id);
            stream.timed_from = Some((self.engine.totals(), tokens));
            self.engine.in_flight[id].stream = Some(stream);
            return;
        };
        stream.tokens += tokens;
        if !std::mem::replace(&mut stream.is_live, true) {
            // Only now is it clear that the first report was not a silent stream's whole reply.
            self.time_first_token(&request, stream.first_token);
        }
        if stream.timed_from.is_none_or(|(from, _)| self.is_long_enough(from)) {
            self.time_stream(&request, stream);
            stream.timed_from = Some((self.engine.totals(), stream.tokens));
        }
        self.engine.in_flight[id].stream = Some(stream);
    }

    /// A reply has ended normally with `output` tokens.
    pub fn completed(&mut self, id: InFlightId, output: f64) {
        self.started(id);
        let (now, request) = (self.engine.now(), self.engine.in_flight[id]);
        let steps = (output / request.job.sequences).max(1.0);
        self.served_steps.add(steps);
        let began = match request.stream.filter(|stream| stream.is_live) {
            Some(stream) => {
                // One that began late may have hidden its reasoning, and shown only the rest.
                if !request.is_overdue(stream.first_token) {
                    self.tokens_per_count.add(output / stream.tokens.max(1.0));
                }
                self.time_stream(&request, stream);
                stream.first_token
            }
            None => {
                self.time_whole_reply(&request, steps);
                request.due
            }
        };
        if request.is_timing_valid && request.job.inter_token.is_finite() && steps >= 2.0 {
            let missed = (now - began) / (steps - 1.0) > request.job.inter_token;
            self.budget.learn(now, request.sent.time, missed);
        }
    }

    /// The engine refused a request as overloaded; call before removing it.
    pub fn overloaded(&mut self, id: InFlightId) {
        let engine = &self.engine;
        let later = engine.unstarted.iter().skip_while(|&&other| other != id).count().max(1);
        self.slots.queued(engine.now(), engine.load().sequences - later as f64);
    }

    /// The gateway itself has stalled, so whatever it was timing would come out too long.
    pub fn discard_timings(&mut self, stalled: Seconds) {
        for (_, request) in &mut self.engine.in_flight {
            request.is_timing_valid = false;
            request.stalled += if request.is_started { 0.0 } else { stalled };
            request.stream.iter_mut().for_each(|stream| stream.timed_from = None);
        }
    }

    /// The request is seen to have started, and with it all that were sent before.
    fn started(&mut self, id: InFlightId) {
        let InFlight { job, is_started, .. } = self.engine.in_flight[id];
        if is_started {
            return;
        }
        while !self.engine.in_flight[id].is_started {
            self.start_oldest();
        }
        let is_on_time = !self.engine.in_flight[id].is_overdue(self.engine.now());
        // An overdue first report may be a silent stream's end, long after its prefill.
        if !job.decodes() || (job.streamed && is_on_time) {
            self.engine.sync_backlog();
        }
        self.context.prove(self.engine.started_commitment());
        // A request that was held up on its way can be overtaken before it starts, so near a
        // known limit the engine's own count is the better one.
        if self.slots.limit().is_none() || !self.has_metrics() {
            self.slots.prove(self.engine.started().sequences);
        }
    }

    pub(super) fn start_oldest(&mut self) {
        let request = self.engine.start_oldest();
        if let Some(request) = request.filter(|it| it.job.streamed && it.job.decodes()) {
            let is_silent = request.stream.is_none() && request.is_overdue(self.engine.now());
            self.silent_rate.add(is_silent.into());
        }
    }

    /// Takes the engine to be queueing if more streams are overdue than silent ones would explain.
    pub(super) fn check_overdue(&mut self) {
        let (engine, now) = (&self.engine, self.engine.now());
        let overdue = engine.unstarted().take_while(|request| request.is_overdue(now));
        let streams =
            overdue.filter(|it| it.job.streamed && it.job.decodes() && it.is_timing_valid);
        let chance = self.silent_rate.or(0.0).powi(streams.count() as i32);
        if chance < TUNING.false_alarm_rate && engine.first_tokens.are_seen() {
            let hidden = engine.unstarted().take_while(|request| !request.job.shows_start());
            let hidden: f64 = hidden.map(|request| request.job.sequences).sum();
            self.found_limit(engine.started().sequences + hidden);
            self.discard_queued_timings();
        }
    }

    /// Requests that do not decode stay valid: their time is all prefill, their own or others'.
    pub(super) fn discard_queued_timings(&mut self) {
        for &id in &self.engine.unstarted {
            let request = &mut self.engine.in_flight[id];
            request.is_timing_valid &= !request.job.decodes();
            request.is_queued |= request.job.decodes();
        }
    }

    fn time_first_token(&mut self, request: &InFlight, at: Seconds) {
        let (engine, InFlight { job, sent, backlog_ahead, .. }) = (&mut self.engine, *request);
        let (took, steps) = (at - sent.time, engine.first_steps(engine.load()));
        let was_alone = request.is_timing_valid && sent.uncertainty == 0.0;
        engine.first_tokens.learn_delay(took - steps - engine.model.time(job.prefill()), was_alone);
        let took = took.min(TUNING.longest_first_token * (request.due - sent.time));
        engine.first_tokens.learn_error(took - (request.due - sent.time));
        let tokens = engine.model.fresh_equivalent(backlog_ahead + job.prefill());
        engine.first_tokens.learn_wait(took - steps, tokens);
    }

    /// Whether a stream's timing is long beside the uncertainty of the prefill at its two ends. Any
    /// timing is better than none.
    fn is_long_enough(&self, from: Totals) -> bool {
        let ([shortest, longest], took) = (TUNING.timing_window, self.engine.now() - from.time);
        let uncertainty = || from.uncertainty + self.engine.totals().uncertainty;
        took >= longest
            || !self.is_trained()
            || (took >= shortest && took * TUNING.timing_error >= uncertainty())
    }

    fn time_stream(&mut self, request: &InFlight, stream: Stream) {
        if let Some((from, tokens)) = stream.timed_from.filter(|from| from.1 < stream.tokens) {
            let tokens = (stream.tokens - tokens) * self.tokens_per_count.or(1.0);
            let work = self.engine.work_since(from, tokens / request.job.sequences, 0.0);
            self.engine.learn(from, work, self.engine.now() - from.time);
        }
    }

    /// Learns from a reply that showed nothing until its end. Without metrics, its time is also
    /// the only sign of whether the engine had a slot for it.
    fn time_whole_reply(&mut self, request: &InFlight, steps: f64) {
        let (now, sent) = (self.engine.now(), request.sent);
        if !request.is_timing_valid {
            return;
        } else if !request.job.decodes() {
            self.time_first_token(request, now);
        }
        let delay = self.engine.first_tokens.delay().min((now - sent.time) / 2.0);
        let (work, took) = (self.engine.work_since(sent, steps, delay), now - sent.time - delay);
        let was_unproven = request.job.decodes() && request.sent_among > self.slots.trusted();
        if was_unproven && !self.has_metrics() {
            let predicted = if self.is_trained() { self.engine.model.time(work) } else { took };
            self.judge_slots(request.sent_among, took, predicted);
            if self.slots.limit().is_some() {
                return;
            }
        }
        self.engine.learn(sent, work, took);
    }

    /// Judges by the time that a whole reply `took` whether the engine runs so many `sequences`.
    fn judge_slots(&mut self, sequences: f64, took: Seconds, predicted: Seconds) {
        let trusted = self.slots.trusted();
        let slowdown = match self.slots.limit() {
            _ if is_overdue(took, predicted) => f64::INFINITY,
            None => return self.slots.prove(sequences),
            // Just over the limit a request may be lucky and hardly wait, so several must agree.
            Some(_) => {
                self.probe_slowdown.add(took / predicted);
                let Some(mean) = self.probe_slowdown.after(8) else { return };
                mean
            }
        };
        self.probe_slowdown = Default::default();
        // By Little's law, a limit at `trusted` would slow replies by `sequences / trusted`.
        match slowdown > (sequences / trusted).sqrt() || slowdown.is_infinite() {
            true => self.slots.queued(self.engine.now(), trusted),
            false => self.slots.prove(sequences),
        }
    }
}
