//! What the autoscaler learns of a target: how long a pod takes to start, and how much it does.

use std::collections::VecDeque;

use anteroom_admission::Seconds;

use super::Fleet;
use super::merge::Sample;

/// Until one has been seen. Loading a model takes minutes.
const ASSUMED_STARTUP: Seconds = 120.0;
/// The median of this many is taken, since some pods also wait for an image or a node.
const STARTS_KEPT: usize = 5;
/// Pods that are not ready after this many start-ups, and at least so long, are not going to be.
const STALLED: f64 = 3.0;
const SOONEST_STALLED: Seconds = 300.0;
/// The most starts that are timed at once.
const MAX_ASKED: usize = 10_000;
/// The gateways' estimate of capacity weighs as much as this long at full load,
const TRUST: Seconds = 10.0;
/// and what was measured fades over this long.
const FADE: Seconds = 600.0;

#[derive(Default)]
pub struct Startup {
    /// When each replica that is not ready yet was asked for, oldest first, where that was seen.
    asked: VecDeque<Seconds>,
    took: VecDeque<Seconds>,
    last: Option<Fleet>,
    /// When a replica last became ready, or else when watching began.
    pub last_start: Seconds,
    last_change: Seconds,
    /// Replicas that are not ready, and no longer count as starting.
    pub stalled: u32,
}

impl Startup {
    pub fn observe(&mut self, now: Seconds, fleet: Fleet) {
        if self.last.is_none_or(|before| fleet.ready > before.ready) {
            self.last_start = now;
        }
        if self.last != Some(fleet) {
            self.last_change = now;
        }
        let unready = fleet.replicas.saturating_sub(fleet.ready);
        let is_late = now - self.last_change > (STALLED * self.get()).max(SOONEST_STALLED);
        self.stalled = if is_late { unready } else { self.stalled.min(unready) };
        if is_late {
            self.asked.clear();
        }
        let before = self.last.replace(fleet).unwrap_or(fleet);
        let added = fleet.replicas.saturating_sub(before.replicas);
        self.asked
            .extend(std::iter::repeat_n(now, (added as usize).min(MAX_ASKED - self.asked.len())));
        let started = (fleet.ready.saturating_sub(before.ready) as usize).min(self.asked.len());
        let newest = self.asked.drain(..started).next_back();
        if let Some(asked) = newest {
            self.record(now - asked);
        }
        self.asked.truncate(unready as usize);
    }

    pub fn record(&mut self, took: Seconds) {
        self.took.truncate(STARTS_KEPT - 1);
        self.took.push_front(took);
    }

    pub fn learned(&self) -> Option<Seconds> {
        let mut took: Vec<Seconds> = self.took.iter().copied().collect();
        took.sort_by(f64::total_cmp);
        took.get(took.len().saturating_sub(1) / 2).copied()
    }

    pub fn get(&self) -> Seconds {
        self.learned().unwrap_or(ASSUMED_STARTUP)
    }
}

/// The gateways' estimate, put right by what the pool really took while work was waiting for it.
#[derive(Default)]
pub struct Capacity {
    /// Of one backend; kept while the pool has none.
    estimate: Option<f64>,
    /// Seconds at full load, and the same weighted by dispatched over estimated work.
    full: Seconds,
    achieved: Seconds,
    was_full: bool,
}

impl Capacity {
    pub fn observe(&mut self, sample: &Sample) {
        let kept = (-sample.span / FADE).exp();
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

    /// Work a second of one replica.
    pub fn get(&self) -> Option<f64> {
        let ratio = (self.achieved + TRUST) / (self.full + TRUST);
        self.estimate.map(|estimate| estimate * ratio.clamp(0.25, 2.0))
    }
}
