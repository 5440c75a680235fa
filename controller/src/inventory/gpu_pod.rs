//! Adds GPU pods to the inventory's totals and nodes, and takes them out again.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use super::node::Occupant;
use super::pod::resources::Share;
use super::pod::workload::Membership;
use super::{EngineArgs, Inventory, Pod};

/// A pod that is still there this long after its grace period is probably on a dead node. It stops
/// counting against limits, so that it can be replaced.
const STUCK_AFTER: TimeDelta = TimeDelta::minutes(1);

/// A pod that holds GPUs, or that the scheduler is free to give some.
#[derive(Clone, Debug)]
pub struct GpuPod {
    pub uid: String,
    pub namespace: String,
    pub membership: Option<Membership>,
    pub(super) job_uid: String,
    /// See [`Pod::is_restart`].
    pub(super) is_restart: bool,
    /// Whether it runs until it is told to stop, and has not been.
    pub(super) is_lasting: bool,
    /// See [`Self::stranded`].
    stranded_since: Option<DateTime<Utc>>,
    pub node: Option<String>,
    /// Until it is bound: see [`Pod::expected_node`].
    expected_node: Option<String>,
    pub priority: i32,
    pub engine: EngineArgs,
    pub units: BTreeMap<String, f64>,
    share: Option<Share>,
    /// Physical GPUs, not counting `shared_claims`.
    pub own_gpus: f64,
    pub(super) nominal_gpus: f64,
    pub shared_claims: Vec<(String, f64)>,
    /// The end of its grace period, if it is terminating.
    pub deletion: Option<DateTime<Utc>>,
    /// See [`STUCK_AFTER`].
    pub(super) is_stuck: bool,
    /// When it was bound to its node.
    pub since: DateTime<Utc>,
    /// The last value of [`Pod::latest_oom_kill`].
    oom_kill: Option<u64>,
    /// The whole pod, kept only if its GPU count depends on other objects: while it is unbound,
    /// or if it has DRA devices.
    pub(super) recountable: Option<Arc<Pod>>,
}

impl GpuPod {
    /// The pod, if it is about to be given a node.
    pub fn awaiting_node(&self) -> Option<&Pod> {
        let pod = self.recountable.as_deref()?;
        (self.node.is_none() && !pod.is_unschedulable() && self.deletion.is_none()).then_some(pod)
    }

    /// The pod, if it waits for the scheduler and is expected on no particular node.
    pub(super) fn unplaced(&self) -> Option<&Arc<Pod>> {
        self.recountable.as_ref().filter(|_| self.node.is_none() && self.expected_node.is_none())
    }

    /// If the scheduler cannot put it on the one node that we sent it to: since when, and the pod.
    pub fn stranded(&self) -> Option<(DateTime<Utc>, &Pod)> {
        self.stranded_since.zip(self.recountable.as_deref())
    }

    pub(super) fn occupant(&self, resource: &str) -> Occupant<'_> {
        Occupant {
            namespace: &self.namespace,
            models: &self.engine.names,
            utilization: self.engine.share_of_device(),
            units: self.units.get(resource).copied().unwrap_or(0.0),
        }
    }

    fn is_stuck_at(&self, now: DateTime<Utc>) -> bool {
        self.deletion.is_some_and(|deadline| now - deadline > STUCK_AFTER)
    }
}

impl Inventory {
    pub(super) fn apply_pod(&mut self, now: DateTime<Utc>, pod: Pod) {
        let uid = pod.metadata.uid.clone();
        self.loads.apply(&pod);
        if pod.is_held() && !pod.is_terminating() && !pod.has_ended() {
            return self.hold(now, pod);
        }
        self.held.remove(&uid);
        if pod.is_gated() {
            if pod.is_terminating() {
                self.ended.insert(now, &uid, None);
            }
            return;
        }
        let (has_ended, finished_at) = (pod.has_ended(), pod.finished_at());
        let before = self.take_pod(&uid);
        if let Some(before) = before.as_ref().filter(|_| has_ended || pod.is_terminating()) {
            self.note_departure(now, before);
        }
        let Some(mut gpu_pod) = self.read_pod(now, pod) else { return };
        let earlier = before.as_ref().and_then(|before| before.stranded_since);
        gpu_pod.stranded_since = gpu_pod.stranded_since.map(|since| earlier.unwrap_or(since));
        if before.as_ref().is_some_and(|before| gpu_pod.oom_kill > before.oom_kill) {
            *self.oom_kills.entry(gpu_pod.namespace.clone()).or_default() += 1;
        }
        if has_ended {
            // One that ended unwatched, and does not say when, cannot be charged for.
            let unstated = if before.is_some() { now } else { gpu_pod.since };
            let end = finished_at.unwrap_or(unstated).min(now);
            return self.ended.insert(now, &uid, Some((end, &gpu_pod)));
        }
        if let Some(name) = &gpu_pod.node
            && !gpu_pod.units.is_empty()
            && before.is_none_or(|before| before.node.is_none())
        {
            self.nodes.entry(name.clone()).or_default().unrecorded_namespace =
                Some(gpu_pod.namespace.clone());
        }
        self.insert_pod(gpu_pod);
    }

    /// `None` if it asks for no GPU, and no object that may yet appear would change that.
    fn read_pod(&self, now: DateTime<Utc>, pod: Pod) -> Option<GpuPod> {
        let (meta, request) = (&pod.metadata, self.request(&pod));
        let node = Some(pod.spec.node_name.clone()).filter(|name| !name.is_empty());
        let may_change = request.is_incomplete() || (node.is_none() && request.has_other_resources);
        if request.units.is_empty() && !may_change {
            return None;
        }
        let deletion = meta.deletion_timestamp.as_ref().map(|time| time.parse().unwrap_or(now));
        let mut gpu_pod = GpuPod {
            uid: meta.uid.clone(),
            namespace: meta.namespace.clone(),
            membership: pod.membership().filter(|_| !request.units.is_empty()),
            job_uid: pod.job_uid().to_owned(),
            is_restart: pod.is_restart(),
            is_lasting: !pod.runs_to_completion() && deletion.is_none(),
            stranded_since: pod.is_stranded().then_some(now),
            expected_node: pod
                .expected_node()
                .filter(|_| node.is_none() && !request.units.is_empty()),
            priority: pod.spec.priority,
            engine: EngineArgs::of(&pod, self),
            own_gpus: self.own_gpus(&pod, &request),
            nominal_gpus: self.nominal_gpus(&request),
            deletion,
            is_stuck: false,
            since: pod.scheduled_at().unwrap_or(now),
            oom_kill: pod.latest_oom_kill(),
            recountable: (node.is_none() || may_change || !request.classes.is_empty())
                .then(|| Arc::new(pod)),
            units: request.units,
            share: request.share,
            shared_claims: request.shared_claims,
            node,
        };
        gpu_pod.is_stuck = gpu_pod.is_stuck_at(now);
        Some(gpu_pod)
    }

    pub(super) fn recount(&mut self, now: DateTime<Utc>, gpu_pod: Arc<GpuPod>) {
        let mut gpu_pod = Arc::unwrap_or_clone(gpu_pod);
        if let Some(pod) = gpu_pod.recountable.take() {
            return self.apply_pod(now, Arc::unwrap_or_clone(pod));
        }
        let node = gpu_pod.node.iter().filter_map(|name| self.nodes.get(name));
        gpu_pod.own_gpus = self.physical_gpus(&gpu_pod.units, gpu_pod.share, node);
        gpu_pod.is_stuck = gpu_pod.is_stuck_at(now);
        self.take_pod(&gpu_pod.uid);
        self.insert_pod(gpu_pod);
    }

    /// The pods that have become stuck since they were last counted.
    pub(super) fn newly_stuck(&self, now: DateTime<Utc>) -> Vec<Arc<GpuPod>> {
        self.pods.values().filter(|pod| !pod.is_stuck && pod.is_stuck_at(now)).cloned().collect()
    }

    fn insert_pod(&mut self, gpu_pod: GpuPod) {
        let gpu_pod = Arc::new(gpu_pod);
        self.usage.add(&gpu_pod);
        self.workloads.add(&gpu_pod);
        if let Some(name) = &gpu_pod.node {
            let pods = &mut self.nodes.entry(name.clone()).or_default().pods;
            let order = (gpu_pod.since, &gpu_pod.uid);
            let index = pods.partition_point(|other| (other.since, &other.uid) < order);
            pods.insert(index, gpu_pod.clone());
        } else if let Some(node) =
            gpu_pod.expected_node.as_ref().and_then(|name| self.nodes.get_mut(name))
        {
            node.expected.push(gpu_pod.clone());
        }
        self.pods.insert(gpu_pod.uid.clone(), gpu_pod);
    }

    pub(super) fn take_pod(&mut self, uid: &str) -> Option<Arc<GpuPod>> {
        let gpu_pod = self.pods.remove(uid)?;
        self.usage.subtract(&gpu_pod);
        self.workloads.subtract(&gpu_pod);
        if let Some(name) = gpu_pod.node.as_ref().or(gpu_pod.expected_node.as_ref())
            && let Some(node) = self.nodes.get_mut(name)
        {
            node.pods.retain(|other| other.uid != uid);
            node.expected.retain(|other| other.uid != uid);
            if !node.exists && node.pods.is_empty() && node.allocatable.is_empty() {
                self.nodes.remove(name);
            }
        }
        Some(gpu_pod)
    }
}
