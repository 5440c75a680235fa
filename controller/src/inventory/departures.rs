//! What a pod that goes leaves to its successor: its room, or the name of a node to stay away from.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use foldhash::HashMap;

use super::{GpuPod, Inventory, Pod};

/// How long a Deployment's or a StatefulSet's room is kept for a replacement.
const KEPT_FOR: TimeDelta = TimeDelta::minutes(1);
/// The same for other kinds, of which it is not known whether they still want the pod.
const BRIEFLY_KEPT_FOR: TimeDelta = TimeDelta::seconds(1);
/// How long nodes are avoided after the last failure to use one of them.
const AVOIDED_FOR: TimeDelta = TimeDelta::minutes(10);

type Departure = (DateTime<Utc>, Arc<GpuPod>);

/// Each list is no longer than its workload's size, and each set than the cluster's nodes.
#[derive(Default)]
pub struct Departures {
    /// By workload: its pods that have ended or are terminating, the latest first.
    pods: BTreeMap<String, VecDeque<Departure>>,
    /// By [`Pod::lineage`], with the time of the last failure.
    avoided: HashMap<String, (DateTime<Utc>, BTreeSet<String>)>,
}

impl Inventory {
    pub(super) fn note_departure(&mut self, now: DateTime<Utc>, pod: &Arc<GpuPod>) {
        let Some(own) = &pod.membership else { return };
        if let Some((_, whole)) = pod.stranded()
            && let Some(lineage) = whole.lineage()
        {
            let (last, nodes) = self.departures.avoided.entry(lineage).or_default();
            *last = now;
            nodes.extend(whole.only_node());
        }
        if pod.job_uid.is_empty() {
            let pods = self.departures.pods.entry(own.key.clone()).or_default();
            pods.retain(|(_, other)| other.uid != pod.uid);
            pods.push_front((now, pod.clone()));
            pods.truncate(self.workloads.get(&own.key).map_or(0, |one| one.size.pods as usize));
        }
    }

    pub(super) fn forget_departures(&mut self, now: DateTime<Utc>) {
        self.departures.avoided.retain(|_, (last, _)| now - *last < AVOIDED_FOR);
        self.departures.pods.retain(|key, pods| {
            pods.front().is_some_and(|(last, _)| now - *last < KEPT_FOR)
                || self.workloads.get(key).is_some_and(|one| one.has_terminating_pods())
        });
    }

    /// The pods whose room is kept for replacements. `missing` gives how many a workload lacks.
    pub fn vacancies(
        &self,
        now: DateTime<Utc>,
        missing: impl Fn(&str) -> usize,
    ) -> impl Iterator<Item = &GpuPod> {
        let each = self.departures.pods.iter().filter_map(move |(key, pods)| {
            let workload = self.workloads.get(key)?;
            let kept_for = if workload.uid.is_some() { KEPT_FOR } else { BRIEFLY_KEPT_FOR };
            let is_kept = now - pods.front()?.0 < kept_for
                || (workload.uid.is_some() && workload.has_terminating_pods());
            is_kept.then(|| pods.iter().take(missing(key)))
        });
        each.flatten().map(|(_, pod)| pod.as_ref())
    }

    /// The nodes that this pod's predecessors were sent to and could not use.
    pub fn avoided_by(&self, pod: &Pod) -> Option<&BTreeSet<String>> {
        self.departures.avoided.get(&pod.lineage()?).map(|(_, nodes)| nodes)
    }
}
