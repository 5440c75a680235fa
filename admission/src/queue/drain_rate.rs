//! How fast a class's queue moves.

use crate::Seconds;

/// Measurements fade with this time constant.
const MEMORY: Seconds = 10.0;
/// The pool's estimated capacity counts as this much measuring time.
const PRIOR_WEIGHT: Seconds = 2.0;

/// Work dispatched per second while the class had waiters. It is measured, so it includes the
/// effect of higher classes and of other gateways.
#[derive(Default)]
pub(crate) struct DrainRate {
    work: f64,
    time: Seconds,
    updated: Seconds,
    backlogged: bool,
    /// When the class last turned a request away for lack of capacity.
    pub last_shed: Option<Seconds>,
}

impl DrainRate {
    pub fn set_backlogged(&mut self, now: Seconds, backlogged: bool) {
        if backlogged != self.backlogged {
            self.advance(now);
            self.backlogged = backlogged;
        }
    }

    pub fn dispatched(&mut self, now: Seconds, work: f64) {
        self.advance(now);
        self.work += work;
    }

    /// Leaves the time between `from` and `to` out of the measurement.
    pub fn skip(&mut self, from: Seconds, to: Seconds) {
        self.advance(from.max(self.updated));
        self.updated = to;
    }

    /// Work per second. It starts at `capacity` and moves to the measured rate.
    pub fn rate(&self, now: Seconds, capacity: f64) -> f64 {
        let (work, time) = self.faded(now);
        (work + capacity * PRIOR_WEIGHT) / (time + PRIOR_WEIGHT)
    }

    fn advance(&mut self, now: Seconds) {
        (self.work, self.time) = self.faded(now);
        self.updated = now;
    }

    fn faded(&self, now: Seconds) -> (f64, Seconds) {
        let kept = ((self.updated - now) / MEMORY).exp();
        let added = if self.backlogged { MEMORY * (1.0 - kept) } else { 0.0 };
        (self.work * kept, self.time * kept + added)
    }
}
