//! Sorts a target's pods into replicas. A replica is one pod, or one group of a LeaderWorkerSet.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anteroom_admission::Signals;
use anteroom_autoscaler::Fleet;
use anteroom_config::BackendUrl;
use foldhash::HashMap;

use crate::inventory::Pod;

const GROUP_INDEX: &str = "leaderworkerset.sigs.k8s.io/group-index";
const WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const POD_INDEX: &str = "apps.kubernetes.io/pod-index";
const REVISION_LABELS: [&str; 3] = [
    "leaderworkerset.sigs.k8s.io/template-revision-hash",
    "pod-template-hash",
    "controller-revision-hash",
];

pub struct Replica {
    pub pods: Vec<Pod>,
    /// Whether all of its pods exist.
    pub is_whole: bool,
    /// The requests that it is running.
    pub in_flight: u32,
}

/// A target's pods at one moment.
#[derive(Default)]
pub struct Replicas {
    /// The last is the first that a scale-down removes.
    pub all: Vec<Replica>,
    /// Whether the workload keeps to that order, whatever the pods' deletion costs.
    pub is_ordered: bool,
    /// Whether its pods are of more than one template.
    pub is_rolling: bool,
    pub terminating: Vec<Pod>,
}

/// A LeaderWorkerSet's scale subresource selects only its leaders. This selects whole groups.
pub fn with_workers(selector: &str) -> String {
    let terms = selector.split(',').filter(|term| !term.starts_with(WORKER_INDEX));
    Some(terms.collect::<Vec<_>>().join(","))
        .filter(|wider| !wider.is_empty())
        .unwrap_or(selector.to_owned())
}

/// The requests that each host of the pool is running, through all gateways.
pub fn in_flight_by_host(pool: &str, reports: &[Option<Signals>]) -> HashMap<String, u32> {
    let pools = reports.iter().flatten().flat_map(|signals| &signals.pools);
    let mut in_flight = HashMap::<String, u32>::default();
    for backend in pools.filter(|one| one.name == pool).flat_map(|pool| &pool.backends) {
        if let Ok(url) = backend.name.parse::<BackendUrl>() {
            let total = in_flight.entry(url.host).or_default();
            *total = backend.in_flight.saturating_add((*total).into()).min(i32::MAX as u64) as u32;
        }
    }
    in_flight
}

fn index(pod: &Pod) -> Option<u32> {
    [GROUP_INDEX, POD_INDEX].iter().find_map(|label| pod.metadata.labels.get(*label))?.parse().ok()
}

fn revision(pod: &Pod) -> Option<&String> {
    REVISION_LABELS.iter().find_map(|label| pod.metadata.labels.get(*label))
}

impl Replica {
    pub fn is_bound(&self) -> bool {
        self.is_whole && self.pods.iter().all(|pod| !pod.spec.node_name.is_empty())
    }

    /// Whether it has tried to get nodes and failed. A group that is wholly held only waits its turn.
    fn has_failed(&self, is_overdue: bool) -> bool {
        let is_half_held =
            self.pods.iter().any(Pod::is_held) && !self.pods.iter().all(Pod::is_gated);
        self.pods.iter().any(Pod::is_unschedulable)
            || is_half_held
            || (is_overdue && !self.is_whole)
    }

    fn is_ready(&self) -> bool {
        self.is_whole && self.pods.iter().all(Pod::is_ready)
    }
}

impl Replicas {
    /// `size` is the number of pods in a replica.
    pub fn new(pods: Vec<Pod>, size: usize, in_flight: &HashMap<String, u32>) -> Self {
        let is_rolling = pods.iter().any(|pod| revision(pod) != revision(&pods[0]));
        let (terminating, mut live): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(Pod::is_terminating);
        let has_indices = live.iter().any(|pod| index(pod).is_some());
        let is_by_cost = live.iter().all(|pod| {
            pod.is_ready() && pod.controller().is_some_and(|it| it.kind == "ReplicaSet")
        });
        let load = |pod: &Pod| in_flight.get(&pod.status.pod_ip).copied().unwrap_or(0);
        // A ReplicaSet's own order, with the requests in flight as the deletion cost.
        live.sort_by_cached_key(|pod| {
            let meta = &pod.metadata;
            (
                pod.spec.node_name.is_empty(),
                !pod.is_ready(),
                Reverse(load(pod)),
                meta.creation_timestamp.clone(),
                meta.name.clone(),
            )
        });
        let mut groups = BTreeMap::<u32, Vec<Pod>>::new();
        for (at, pod) in live.into_iter().enumerate() {
            let group =
                if has_indices { index(&pod).unwrap_or(u32::MAX) } else { (at / size) as u32 };
            groups.entry(group).or_default().push(pod);
        }
        let replica = |pods: Vec<Pod>| Replica {
            is_whole: pods.len() >= size,
            in_flight: pods.iter().map(load).max().unwrap_or(0),
            pods,
        };
        Self {
            all: groups.into_values().map(replica).collect(),
            is_ordered: is_rolling || !is_by_cost,
            is_rolling,
            terminating,
        }
    }

    pub fn count(&self, is_counted: impl Fn(&Replica) -> bool) -> u32 {
        self.all.iter().filter(|replica| is_counted(replica)).count() as u32
    }

    pub fn unschedulable(&self) -> u32 {
        self.count(|replica| replica.pods.iter().any(Pod::is_unschedulable))
    }

    /// The highest index in use, if the workload numbers its replicas and removes the highest first.
    fn last_index(&self) -> Option<u32> {
        index(self.all.last()?.pods.first()?)
    }

    /// How far the count can fall from `asked` and remove only replicas that have failed to get
    /// nodes. `is_overdue` says that pods which do not exist yet have failed too.
    pub fn removable(&self, asked: u32, is_overdue: bool) -> u32 {
        let from_the_top = self.all.iter().take(asked as usize).rev();
        let has_failed = |replica: &&Replica| replica.has_failed(is_overdue);
        let (end, failed) = match self.last_index() {
            Some(last) => (last.saturating_add(1), from_the_top.take_while(has_failed).count()),
            None => (self.all.len() as u32, from_the_top.filter(has_failed).count()),
        };
        match asked.saturating_sub(end) {
            missing if missing > 0 && !is_overdue => 0,
            missing => missing + failed as u32,
        }
    }

    /// How many replicas without nodes come before one that has them.
    pub fn buried(&self) -> u32 {
        let below = self.all.iter().rev().skip_while(|replica| !replica.is_bound());
        below.filter(|replica| !replica.is_bound()).count() as u32
    }

    /// The lowest count that keeps `wanted` replicas with nodes, or all that there are.
    pub fn count_that_keeps(&self, wanted: u32) -> u32 {
        let bound = self.all.iter().zip(1..).filter(|(replica, _)| replica.is_bound());
        bound.take(wanted as usize).last().map_or(0, |(_, count)| count)
    }

    pub fn fleet(&self, replicas: u32) -> Fleet {
        let held = self.count(|replica| replica.pods.iter().any(Pod::is_gated));
        Fleet { replicas, ready: self.count(Replica::is_ready).min(replicas), held }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::inventory::pod::GATE;

    /// Each word is a group, and each letter a pod: serving, unschedulable, held or missing (`-`).
    fn groups(text: &str, size: usize) -> Replicas {
        let pod = |group: usize, state| {
            let mut pod = json!({"metadata": {"labels": {GROUP_INDEX: group.to_string()}}});
            match state {
                's' => pod["spec"] = json!({"nodeName": "n"}),
                'h' => pod["spec"] = json!({"schedulingGates": [{"name": GATE}]}),
                'u' => {
                    pod["status"] =
                        json!({"conditions": [{"type": "PodScheduled", "status": "False"}]})
                }
                _ => return None,
            }
            Some(Pod::read(&pod).unwrap())
        };
        let words = text.split(' ').enumerate();
        let pods = words.flat_map(|(at, word)| word.chars().filter_map(move |it| pod(at, it)));
        Replicas::new(pods.collect(), size, &HashMap::default())
    }

    #[test]
    fn only_failed_replicas_at_the_end_can_be_taken_back() {
        // The replicas, and how many can go before and after missing pods are overdue.
        let cases = [
            ("s u u", [2, 2]),
            ("u s", [0, 0]),
            ("u s u", [1, 1]),
            ("- s", [0, 0]),
            ("s u -", [0, 2]),
            ("ss s-", [0, 1]),
            ("ss sh", [1, 1]),
            ("ss hh", [0, 0]),
            ("s- ss", [0, 0]),
        ];
        for (text, expected) in cases {
            let (all, asked) = (groups(text, text.find(' ').unwrap()), text.split(' ').count());
            assert_eq!([false, true].map(|it| all.removable(asked as u32, it)), expected, "{text}");
        }
    }

    #[test]
    fn a_pending_replica_below_serving_ones_does_not_stand_in_for_them() {
        let all = groups("u s s u", 1);
        assert_eq!(
            (all.buried(), [0, 1, 2, 3].map(|it| all.count_that_keeps(it))),
            (1, [0, 2, 3, 3])
        );
    }
}
