//! What a pod asks for, in resource units and in physical GPUs, and which nodes could run it.

use std::collections::BTreeMap;

use super::pod::affinity::Constraints;
use super::pod::resources::fraction;
use super::{DRA, Inventory, Kind, Node, Pod};

/// The GPUs that a pod asks for.
#[derive(Clone, Debug, Default)]
pub struct GpuRequest {
    /// By resource name. All DRA devices are under [`DRA`].
    pub units: BTreeMap<String, f64>,
    /// Physical GPUs in claims made from templates.
    pub claimed_gpus: f64,
    /// Named claims, which count once however many pods use them.
    pub shared_claims: Vec<(String, f64)>,
    pub classes: Vec<String>,
    /// Claims and templates that do not exist yet.
    pub missing: Vec<String>,
}

impl Inventory {
    /// The nodes that a pod could be given if they were empty.
    pub fn candidates<'a>(
        &'a self,
        pod: &Pod,
        units: &BTreeMap<String, f64>,
    ) -> Vec<(&'a str, &'a Node)> {
        let (constraints, is_bound) = (Constraints::of(pod), !pod.spec.node_name.is_empty());
        let suits = |(name, node): &(&str, &Node)| {
            let has = |(resource, units): (&String, &f64)| {
                node.allocatable.get(resource).is_some_and(|gpu| gpu.units >= *units)
            };
            constraints.may_allow(&node.hostname)
                && node.exists
                && (is_bound || !node.is_cordoned)
                && units.iter().all(has)
                && constraints.allow(name, &node.labels, &node.taints)
        };
        let named = |(name, node): (&'a String, &'a Node)| (name.as_str(), node);
        match self.nodes.get_key_value(&pod.spec.node_name) {
            Some(bound) => Some(named(bound)).into_iter().filter(suits).collect(),
            None => self.nodes.iter().map(named).filter(suits).collect(),
        }
    }

    pub fn request(&self, pod: &Pod) -> GpuRequest {
        let mut request =
            GpuRequest { units: pod.gpu_units(&self.settings), ..GpuRequest::default() };
        for reference in &pod.spec.resource_claims {
            let (kind, name) =
                match (&reference.resource_claim_name, &reference.resource_claim_template_name) {
                    (Some(name), _) => (Kind::Claim, name),
                    (None, Some(name)) => (Kind::Template, name),
                    (None, None) => continue,
                };
            let key = (kind, format!("{}/{name}", pod.metadata.namespace));
            let Some(claim) = self.claims.get(&key) else {
                request.missing.push(name.clone());
                continue;
            };
            request.classes.extend(claim.classes.iter().cloned());
            if claim.devices > 0.0 {
                *request.units.entry(DRA.to_owned()).or_default() += claim.devices;
                match kind {
                    Kind::Claim => request.shared_claims.push((key.1, claim.gpus)),
                    _ => request.claimed_gpus += claim.gpus,
                }
            }
        }
        request
    }

    /// Converts resource units to physical GPUs. A unit's fraction of a GPU differs between nodes,
    /// so the largest fraction on any of `nodes` is used.
    pub fn physical_gpus<'a>(
        &self,
        units: &BTreeMap<String, f64>,
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> f64 {
        let each = |resource: &String| {
            let whole = fraction(resource, &self.settings)?;
            let mut most = None;
            for gpu in nodes.clone().filter_map(|node| node.allocatable.get(resource)) {
                if gpu.fraction >= whole {
                    return Some(whole);
                }
                most = Some(gpu.fraction.max(most.unwrap_or(0.0)));
            }
            most.or(Some(whole))
        };
        units.iter().filter_map(|(resource, units)| Some(units * each(resource)?)).sum()
    }

    /// The physical GPUs that a pod holds, not counting named claims.
    pub(super) fn own_gpus(&self, pod: &Pod, request: &GpuRequest) -> f64 {
        let candidates = self.candidates(pod, &request.units);
        self.physical_gpus(&request.units, candidates.iter().map(|candidate| candidate.1))
            + request.claimed_gpus
    }
}
