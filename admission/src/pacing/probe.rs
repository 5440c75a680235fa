//! A limit inside the engine that shows only when it starts to queue: its slots, or its KV tokens.

use super::tuning::TUNING;
use crate::Seconds;

/// Like TCP's slow start, load may double past what the engine has been seen to run. Once the
/// engine queues, load stays at what it ran, and a little more is tried at growing intervals.
#[derive(Clone, Copy, Debug, Default)]
pub struct LimitProbe {
    /// The most load seen running since the engine last queued.
    proven: f64,
    /// Load that the engine was given with no sign of a queue, and no proof either.
    assumed: f64,
    limit: Option<Limit>,
}

#[derive(Clone, Copy, Debug)]
struct Limit {
    found_at: f64,
    interval: Seconds,
    next_probe: Seconds,
}

impl LimitProbe {
    /// The engine's limit, if it has shown one.
    pub fn limit(&self) -> Option<f64> {
        self.limit.map(|_| self.proven)
    }

    pub fn proven(&self) -> f64 {
        self.proven
    }

    /// The load beyond which a request is a test: the limit as it was found, or else what is proven.
    pub fn trusted(&self) -> f64 {
        self.limit.map_or(self.proven, |limit| limit.found_at)
    }

    /// The load that may run at `now`.
    pub fn allowed(&self, now: Seconds) -> f64 {
        match self.limit {
            Some(limit) if now < limit.next_probe => self.proven,
            Some(_) => self.proven * (1.0 + TUNING.probe_size) + 1.0,
            None => 2.0 * self.proven.max(self.assumed) + TUNING.first_sequences,
        }
    }

    /// Since when the limit has been due for a test.
    pub fn due_since(&self, now: Seconds) -> Option<Seconds> {
        self.limit.map(|limit| limit.next_probe).filter(|&due| due <= now)
    }

    pub fn prove(&mut self, running: f64) {
        self.proven = self.proven.max(running);
        // The limit has moved, or was never there.
        self.limit.take_if(|limit| running > limit.found_at * TUNING.limit_passed + 1.0);
    }

    pub fn assume(&mut self, load: f64) {
        self.assumed = self.assumed.max(load);
    }

    /// The engine has queued or refused work while it was `running` this load.
    pub fn queued(&mut self, now: Seconds, running: f64) {
        let [shortest, longest] = TUNING.probe_interval;
        let interval = match self.limit {
            Some(limit) if now < limit.next_probe => limit.interval,
            Some(limit) => longest.min(2.0 * limit.interval),
            None => shortest,
        };
        (self.proven, self.assumed) = (running.max(1.0), 0.0);
        self.limit = Some(Limit { found_at: self.proven, interval, next_probe: now + interval });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_limit_is_tested_ever_more_rarely() {
        let (mut slots, mut probes) = (LimitProbe::default(), 0);
        slots.prove(4.0);
        for now in (0..6000).map(|tenth| f64::from(tenth) / 10.0) {
            if slots.allowed(now) > 4.0 {
                probes += 1;
                slots.queued(now, 4.0);
            }
        }
        assert_eq!((slots.limit(), probes), (Some(4.0), 16));
    }

    #[test]
    fn a_false_limit_is_dropped_after_a_few_tests() {
        let mut slots = LimitProbe::default();
        slots.queued(0.0, 40.0);
        (0..3).for_each(|_| slots.prove(slots.allowed(1.0).floor()));
        assert!(slots.limit().is_none() && slots.allowed(1.0) > 80.0);
    }
}
