//! The pods behind our scheduling gate. They hold no GPU, and count for nothing until released.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use foldhash::fast::FixedState;

use super::pod::HELD_REASON;
use super::pod::workload::workload_key;
use super::{EngineArgs, Inventory, Pod};

#[derive(Debug)]
pub struct HeldPod {
    pub pod: Pod,
    /// Its workload's key. A bare pod is a workload of its own.
    pub workload: String,
    pub created: DateTime<Utc>,
    /// Orders the pods that were created within one second.
    arrival: u64,
    /// Equal for pods that every rule treats alike.
    pub fingerprint: u64,
}

impl HeldPod {
    /// Why it waits, as last written on it.
    pub fn reason(&self) -> Option<&str> {
        self.pod.metadata.annotations.get(HELD_REASON).map(String::as_str)
    }
}

impl Inventory {
    pub(super) fn hold(&mut self, now: DateTime<Utc>, pod: Pod) {
        let meta = &pod.metadata;
        self.arrivals += 1;
        let arrival = self.held.get(&meta.uid).map_or(self.arrivals, |before| before.arrival);
        let created = meta.creation_timestamp.as_ref().and_then(|time| time.parse().ok());
        // A bare pod may have a budget override of its own.
        let origin = (pod.membership(), pod.lineage().unwrap_or(meta.uid.clone()), pod.parents());
        let judged = (origin, &pod.spec, EngineArgs::of(&pod, self));
        let fingerprint = FixedState::default().hash_one(format!("{judged:?}"));
        let workload = pod
            .membership()
            .map_or_else(|| workload_key(&meta.namespace, "Pod", &meta.name), |own| own.key);
        let held = HeldPod { workload, created: created.unwrap_or(now), arrival, fingerprint, pod };
        self.held.insert(held.pod.metadata.uid.clone(), Arc::new(held));
    }

    /// The held pods by priority, then by age.
    pub fn queue(&self) -> Vec<&Arc<HeldPod>> {
        let mut all: Vec<_> = self.held.values().collect();
        all.sort_by_cached_key(|held| {
            (Reverse(held.pod.spec.priority), held.created, held.arrival)
        });
        all
    }
}
