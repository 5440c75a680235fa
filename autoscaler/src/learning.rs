//! What the autoscaler learns of a target: a pod's start-up time and its capacity.

use std::collections::VecDeque;

use anteroom_admission::Seconds;

use super::Fleet;
use super::merge::Sample;

/// Used until a start-up has been observed. Loading a model takes minutes.
const ASSUMED_STARTUP: Seconds = 120.0;
/// The median of this many start-ups is used, since some pods also wait for an image or a node.
const STARTS_KEPT: usize = 5;
/// A pod counts as stalled after this many start-up times, and at least `MIN_STALLED_TIME`.
const STALLED_STARTUPS: f64 = 3.0;
const MIN_STALLED_TIME: Seconds = 300.0;
/// The longest that a pool's first replica is waited for with no request. It may need a new node,
/// an image and the weights.
const LONGEST_WAKE: Seconds = 1800.0;
/// The most starts that are timed at once.
const MAX_TIMED: usize = 10_000;
/// The gateways' estimate of capacity has the weight of this many seconds of measurement.
const PRIOR_WEIGHT: Seconds = 10.0;
/// The time constant with which measurements of capacity decay.
const DECAY_TIME: Seconds = 600.0;

#[derive(Default)]
pub struct StartupTime {
    /// When each replica that is not ready yet was asked for, oldest first.
    asked: VecDeque<Seconds>,
    durations: VecDeque<Seconds>,
    last: Option<Fleet>,
    /// When a replica last became ready, or else when watching began.
    pub last_start: Seconds,
    last_change: Seconds,
    /// Replicas that are not ready, and no longer count as starting.
    pub stalled: u32,
    /// Since when the pool has had replicas of which none is ready.
    unready_since: Option<Seconds>,
    /// Whether its first replica is still on its way.
    pub is_waking: bool,
}

impl StartupTime {
    pub fn observe(&mut self, now: Seconds, fleet: Fleet) {
        if self.last.is_none_or(|before| fleet.ready > before.ready) {
            self.last_start = now;
        }
        if self.last != Some(fleet) {
            self.last_change = now;
        }
        let unready = fleet.replicas.saturating_sub(fleet.ready);
        let starting = unready.saturating_sub(fleet.held);
        self.unready_since =
            self.unready_since.or(Some(now)).filter(|_| unready > 0 && fleet.ready == 0);
        let patience = LONGEST_WAKE.max(STALLED_STARTUPS * self.get());
        self.is_waking = self.unready_since.is_some_and(|since| now - since < patience);
        let is_late =
            now - self.last_change > (STALLED_STARTUPS * self.get()).max(MIN_STALLED_TIME);
        self.stalled = if is_late { starting } else { self.stalled.min(starting) };
        if is_late {
            self.asked.clear();
        }
        let before = self.last.replace(fleet).unwrap_or(fleet);
        let added = fleet.replicas.saturating_sub(before.replicas);
        self.asked
            .extend(std::iter::repeat_n(now, (added as usize).min(MAX_TIMED - self.asked.len())));
        let started = (fleet.ready.saturating_sub(before.ready) as usize).min(self.asked.len());
        let newest = self.asked.drain(..started).next_back();
        if let Some(asked) = newest {
            self.record(now - asked);
        }
        self.asked.truncate(unready as usize);
        self.asked.iter_mut().skip(starting as usize).for_each(|held| *held = now);
    }

    pub fn record(&mut self, duration: Seconds) {
        self.durations.truncate(STARTS_KEPT - 1);
        self.durations.push_front(duration);
    }

    pub fn learned(&self) -> Option<Seconds> {
        let mut durations: Vec<Seconds> = self.durations.iter().copied().collect();
        durations.sort_by(f64::total_cmp);
        durations.get(durations.len().saturating_sub(1) / 2).copied()
    }

    pub fn get(&self) -> Seconds {
        self.learned().unwrap_or(ASSUMED_STARTUP)
    }
}

/// The gateways' estimate of capacity, corrected by the throughput measured while work was queued.
#[derive(Default)]
pub struct CapacityEstimate {
    /// The gateways' estimate for one backend; kept while the pool has none.
    estimate: Option<f64>,
    /// Seconds at full load, and the same weighted by dispatched over estimated work.
    full: Seconds,
    achieved: Seconds,
    was_full: bool,
}

impl CapacityEstimate {
    pub fn observe(&mut self, sample: &Sample) {
        let kept = (-sample.span / DECAY_TIME).exp();
        (self.full, self.achieved) = (self.full * kept, self.achieved * kept);
        let is_full = sample.is_complete && sample.is_backed_up();
        let was_full = std::mem::replace(&mut self.was_full, is_full);
        let Some((all, each)) = sample.capacity else { return };
        self.estimate = Some(each);
        if is_full && was_full {
            self.full += sample.span;
            self.achieved += sample.span * sample.dispatched / all;
        }
    }

    /// The work a second that one replica can do.
    pub fn get(&self) -> Option<f64> {
        let ratio = (self.achieved + PRIOR_WEIGHT) / (self.full + PRIOR_WEIGHT);
        self.estimate.map(|estimate| estimate * ratio.clamp(0.25, 2.0))
    }
}
