//! What the pacer learns from an engine's own metrics.

use super::Pacer;
use super::in_flight::InFlight;
use super::tuning::TUNING;

/// What an engine's `/metrics` says.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineReport {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    pub kv_tokens: Option<f64>,
    /// Any sum of counters that moves while the engine works. It reveals a frozen page.
    pub activity: f64,
}

impl Pacer {
    pub fn report(&mut self, report: EngineReport) {
        let (now, load) = (self.engine.now(), self.engine.load().sequences);
        self.is_report_stale =
            report == std::mem::replace(&mut self.last_report, report) && load > 0.0;
        self.kv_tokens = self.kv_tokens.or(report.kv_tokens);
        let Some(waiting) = report.waiting.filter(|_| !self.is_report_stale) else { return };
        self.reported_at = now;
        let running = report.running.unwrap_or((load - waiting).max(0.0));
        self.most_reported = Some(running.max(self.most_reported.unwrap_or(0.0)));
        // The page may cover other clients too, or only one of the engines behind the URL. Then
        // only its proportions apply to our requests.
        let running_part = if waiting > 0.0 { running / (running + waiting) } else { 1.0 };
        self.measure_kv(report.kv_usage.unwrap_or(0.0), running_part);

        let waited = self.engine.unstarted().next().map_or(0.0, |oldest| now - oldest.sent.time);
        while self.engine.started().sequences < running && self.is_oldest_unseen() {
            self.start_oldest();
        }
        // A free slot is no proof of speed. An engine that is slow to start requests gets no more
        // until it has been timed, if there is an objective to miss.
        self.is_slow_to_start |= waited > TUNING.slow_start;
        if self.is_trained() || !self.is_slow_to_start || self.objective(&[]).is_infinite() {
            self.slots.prove(running.min(self.engine.started().sequences));
        }
        if waiting > 0.0 && waiting >= load - self.engine.started().sequences {
            self.all_waiting_at = now;
        }
        if self.is_queueing(waiting) {
            self.discard_queued_timings();
            if report.kv_usage.is_none_or(|usage| usage < TUNING.kv_nearly_full) {
                let ours = (load / self.pipelining() * running_part).round();
                self.found_limit(ours.max(running.min(load)));
            }
        }
    }

    pub(super) fn has_metrics(&self) -> bool {
        let is_recent = self.engine.now() < self.reported_at + TUNING.metrics_life;
        is_recent && self.last_report.waiting.is_some()
    }

    pub fn reports_waiters(&self) -> bool {
        self.has_metrics() && self.last_report.waiting > Some(0.0)
    }

    /// Whether more are `waiting` than do so as a matter of course: our requests whose prefill is
    /// not yet due, and a few of the other gateways'. Only a late request of our own shows a limit:
    /// anyone else's may be waiting for its prefill.
    fn is_queueing(&self, waiting: f64) -> bool {
        let engine = &self.engine;
        // Predictions learn from streams' waits, so by themselves they come to excuse a queue.
        let is_seen_waiting = |it: &InFlight| it.job.streamed && self.is_reported_waiting(it);
        let is_due = |it: &InFlight| it.due <= engine.now() || is_seen_waiting(it);
        let not_due = engine.unstarted().filter(|request| !is_due(request)).count();
        let peers = (engine.load().sequences - engine.own_load().sequences).max(0.0).sqrt();
        let is_late = |it: &InFlight| {
            let is_past_due = engine.now() > it.due + it.due_error + TUNING.metrics_lag;
            it.job.decodes() && (is_past_due || is_seen_waiting(it))
        };
        let is_ours_late = engine.unstarted().next().is_some_and(is_late);
        waiting > not_due as f64 + peers && is_ours_late
    }

    /// Whether the oldest unstarted request should be decoding by now, and will not show it by a
    /// first token. One that does not decode holds no slot for long, and shows its start by ending.
    fn is_oldest_unseen(&self) -> bool {
        let now = self.engine.now();
        let oldest = self.engine.unstarted().next().filter(|request| request.job.decodes());
        oldest.is_some_and(|it| if it.job.streamed { it.is_overdue(now) } else { it.due <= now })
    }

    /// Measures the KV cache in the tokens that we count. Shared prefixes make that more than its
    /// stated size, and other clients less. Whoever holds the rest, what is free can be ours.
    fn measure_kv(&mut self, usage: f64, running_part: f64) {
        let tokens = self.engine.started().tokens * running_part;
        let believed_usage = self.kv_tokens.map_or(0.0, |size| tokens / size);
        if usage.max(believed_usage) > TUNING.kv_measurable && usage > 0.0 && tokens > 0.0 {
            let free = self.last_report.kv_tokens.map_or(0.0, |stated| stated * (1.0 - usage));
            let measured = (tokens / usage).max(tokens + free);
            self.kv_tokens = Some(self.kv_tokens.map_or(measured, |old| old.midpoint(measured)));
        }
    }
}
