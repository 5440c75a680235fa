//! Adds GPU pods to the inventory's totals and nodes, and takes them out again.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::{EngineArgs, Inventory, Kind, Pod};

/// A pod that holds GPUs, or is waiting for them.
#[derive(Clone, Debug)]
pub struct GpuPod {
    pub uid: String,
    pub namespace: String,
    pub node: Option<String>,
    pub priority: i32,
    pub engine: EngineArgs,
    pub units: BTreeMap<String, f64>,
    /// Physical GPUs, not counting `shared_claims`.
    pub own_gpus: f64,
    pub shared_claims: Vec<(String, f64)>,
    pub is_terminating: bool,
    /// When it was bound to its node.
    pub since: DateTime<Utc>,
    /// The last value of [`Pod::latest_oom_kill`].
    oom_kill: Option<u64>,
    /// The whole pod, kept only if its GPU count depends on other objects: while it is unbound,
    /// or if it has claims.
    pub(super) recountable: Option<Arc<Pod>>,
}

impl GpuPod {
    /// The pod, if it is about to be given a node.
    pub fn awaiting_node(&self) -> Option<&Pod> {
        let pod = self.recountable.as_deref()?;
        (self.node.is_none() && !pod.is_unschedulable() && !self.is_terminating).then_some(pod)
    }
}

impl Inventory {
    pub(super) fn apply_pod(&mut self, now: DateTime<Utc>, pod: Pod) {
        let (meta, request) = (&pod.metadata, self.request(&pod));
        if request.units.is_empty() && request.missing.is_empty() {
            return;
        }
        let (oom_kill, before) = (pod.latest_oom_kill(), self.pods.get(&meta.uid));
        if before.is_some_and(|before| oom_kill > before.oom_kill) {
            *self.oom_kills.entry(meta.namespace.clone()).or_default() += 1;
        }
        if pod.has_ended() {
            return self.remove(now, Kind::Pod, &meta.uid);
        }
        let node = Some(pod.spec.node_name.clone()).filter(|name| !name.is_empty());
        if let Some(name) = &node
            && before.is_none_or(|before| before.node.is_none())
        {
            self.nodes.entry(name.clone()).or_default().unrecorded_namespace =
                Some(meta.namespace.clone());
        }
        let gpu_pod = GpuPod {
            uid: meta.uid.clone(),
            namespace: meta.namespace.clone(),
            priority: pod.spec.priority,
            engine: EngineArgs::of(&pod, &self.settings),
            own_gpus: self.own_gpus(&pod, &request),
            units: request.units,
            shared_claims: request.shared_claims,
            is_terminating: pod.is_terminating(),
            since: pod.scheduled_at().unwrap_or(now),
            oom_kill,
            recountable: (node.is_none() || !pod.spec.resource_claims.is_empty())
                .then(|| Arc::new(pod)),
            node,
        };
        self.insert_pod(gpu_pod);
    }

    pub(super) fn recount(&mut self, gpu_pod: Arc<GpuPod>) {
        let mut gpu_pod = Arc::unwrap_or_clone(gpu_pod);
        match gpu_pod.recountable.as_ref().map(|pod| (pod, self.request(pod))) {
            Some((pod, request)) => {
                gpu_pod.own_gpus = self.own_gpus(pod, &request);
                (gpu_pod.units, gpu_pod.shared_claims) = (request.units, request.shared_claims);
            }
            None => {
                let node = gpu_pod.node.iter().filter_map(|name| self.nodes.get(name));
                gpu_pod.own_gpus = self.physical_gpus(&gpu_pod.units, node);
            }
        }
        self.insert_pod(gpu_pod);
    }

    fn insert_pod(&mut self, gpu_pod: GpuPod) {
        self.take_pod(&gpu_pod.uid);
        let gpu_pod = Arc::new(gpu_pod);
        self.usage.add(&gpu_pod);
        if let Some(name) = &gpu_pod.node {
            let pods = &mut self.nodes.entry(name.clone()).or_default().pods;
            let order = (gpu_pod.since, &gpu_pod.uid);
            let index = pods.partition_point(|other| (other.since, &other.uid) < order);
            pods.insert(index, gpu_pod.clone());
        }
        self.pods.insert(gpu_pod.uid.clone(), gpu_pod);
    }

    pub(super) fn take_pod(&mut self, uid: &str) -> Option<Arc<GpuPod>> {
        let gpu_pod = self.pods.remove(uid)?;
        self.usage.subtract(&gpu_pod);
        if let Some(name) = &gpu_pod.node
            && let Some(node) = self.nodes.get_mut(name)
        {
            node.pods.retain(|other| other.uid != uid);
            if !node.exists && node.pods.is_empty() && node.allocatable.is_empty() {
                self.nodes.remove(name);
            }
        }
        Some(gpu_pod)
    }
}
