//! What the policies would let many copies of a pod have. The webhook asks the same rules about one.

use chrono::TimeDelta;

use super::placement::NodeRules;
use super::rules::{headroom, isolation};
use super::{Finding, PolicyContext, Reservation, ReviewKind};
use crate::inventory::{Node, Pod};

/// The rules whose room one workload can free for another. [`PolicyContext::allowed_nodes`] and
/// [`PolicyContext::gpu_limits`] answer for them.
const SHARED_RULES: [&str; 4] = ["namespaceQuota", "clusterCap", headroom::NAME, isolation::NAME];

/// A limit on the GPUs of a namespace, or with `None` of the cluster.
pub struct GpuLimit<'a> {
    pub policy: &'a str,
    pub namespace: Option<&'a str>,
    pub gpus: f64,
}

impl<'a> PolicyContext<'a> {
    /// The nodes that the pod could land on, and that no enforced rule keeps it from.
    pub fn allowed_nodes(&self, pod: &Pod) -> Vec<(&'a str, &'a Node)> {
        let (inputs, units) = (self.inputs(pod), self.inventory.request(pod).units);
        let (rules, mut nodes) = (NodeRules::of(&inputs), self.inventory.candidates(pod, &units));
        nodes.retain(|(name, node)| rules.allow(name, node));
        nodes
    }

    /// The enforced quotas and caps that a namespace's pods count against.
    pub fn gpu_limits(&self, namespace: &'a str) -> Vec<GpuLimit<'a>> {
        let mut limits = Vec::new();
        for (name, policy) in self.policies_for(namespace) {
            let quota = ("namespaceQuota", Some(namespace), policy.namespace(namespace).gpu_quota);
            for (rule, scope, gpus) in [quota, ("clusterCap", None, policy.cluster_gpu_cap)] {
                let gpus =
                    gpus.filter(|_| policy.mode_for(namespace, rule) == super::Mode::Enforce);
                limits.extend(gpus.map(|gpus| GpuLimit { policy: name, namespace: scope, gpus }));
            }
        }
        limits
    }

    /// How many more copies of the pod the other rules would admit, and the finding that stops the
    /// next. `None` if they admit `wanted`. It is found by bisection.
    pub fn admissible(&self, pod: &Pod, wanted: u32) -> Option<(u32, Finding)> {
        let expires = self.now + TimeDelta::hours(1);
        let copy = Reservation { expires, ..self.inputs(pod).first()?.reservation(None) };
        let denial = |admitted: u32| {
            let reservations = (0..admitted).map(|at| (at.to_string(), copy.clone())).collect();
            let verdict = PolicyContext { reservations: &reservations, ..*self }
                .validate(pod, ReviewKind::Create);
            verdict
                .denials()
                .find(|one| one.wait.is_none() || !SHARED_RULES.contains(&one.rule))
                .cloned()
        };
        denial(wanted.checked_sub(1)?)?;
        let admitted =
            Vec::from_iter(0..wanted).partition_point(|&count| denial(count).is_none()) as u32;
        Some((admitted, denial(admitted)?))
    }
}
