//! Which resources are GPUs, and how many of them a pod asks for.

use std::collections::{BTreeMap, BTreeSet};

use anteroom_config::policy::InventorySettings;

use super::{Container, Pod};
use crate::inventory::{Inventory, MIB};

pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
/// Compute slices in a GPU that has MIG. The A30 has four, and so is undercounted.
const MIG_SLICES: f64 = 7.0;

/// The fraction of a GPU in a MIG profile such as `3g.40gb`.
pub fn mig_fraction(profile: &str) -> Option<f64> {
    Some(f64::from(profile.split_once("g.")?.0.parse::<u8>().ok()?) / MIG_SLICES)
}

/// The physical GPUs in one unit of a resource, before any sharing; `None` if it is no GPU.
/// Names are matched whole, since vendors keep other things under the same prefixes.
pub fn fraction(resource: &str, settings: &InventorySettings) -> Option<f64> {
    let known = || match resource.strip_suffix(".shared").unwrap_or(resource) {
        NVIDIA_GPU | "amd.com/gpu" | "gpu.intel.com/i915" | "gpu.intel.com/xe" => Some(1.0),
        name => match name.strip_prefix("amd.com/").and_then(|mode| mode.split_once("px_nps")) {
            // The partitions of an MI300X.
            Some((mode, _)) => [("s", 1.0), ("d", 0.5), ("q", 0.25), ("c", 0.125)]
                .iter()
                .find(|known| known.0 == mode)
                .map(|known| known.1),
            None => mig_fraction(name.strip_prefix(MIG_PREFIX)?),
        },
    };
    settings.resources.get(resource).copied().or_else(known)
}

/// The part of each of its GPUs that a pod asks of HAMi.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    bytes: f64,
    /// Fractions of the device's memory and of its cores.
    memory: f64,
    cores: f64,
}

impl Share {
    /// Its memory on a device of this many bytes, if that can be told.
    pub fn memory_on(self, device: Option<f64>) -> Option<f64> {
        let by_fraction = if self.memory > 0.0 { device? * self.memory } else { 0.0 };
        Some(self.bytes.max(by_fraction))
    }

    /// Its fraction of such a device.
    pub fn fraction_of(self, device: Option<f64>) -> f64 {
        let by_bytes =
            if self.bytes > 0.0 { device.map_or(1.0, |all| self.bytes / all) } else { 0.0 };
        by_bytes.max(self.memory).max(self.cores).min(1.0)
    }
}

impl Container {
    /// A template may give only the limit, and a mutating webhook may see only the request.
    fn requested(&self, resource: &str) -> f64 {
        let amounts =
            [&self.resources.requests, &self.resources.limits].map(|all| all.get(resource));
        let amounts = amounts.into_iter().flatten().map(|amount| amount.0.max(0.0));
        // Only built-in resources may have a limit above their request.
        amounts.take(if resource.contains('/') { 2 } else { 1 }).fold(0.0, f64::max)
    }

    /// The names of the extended resources that it asks for.
    fn extended_resources(&self) -> impl Iterator<Item = &String> {
        let names = self.resources.limits.keys().chain(self.resources.requests.keys());
        names.filter(|name| name.contains('/') && self.requested(name) > 0.0)
    }

    /// Whether it asks for a GPU, or has a claim of `pod` that may be for one.
    pub fn uses_gpu(&self, pod: &Pod, inventory: &Inventory) -> bool {
        let is_used = |name: &str| self.resources.claims.iter().any(|own| own["name"] == name);
        let mut claims = pod.spec.resource_claims.iter().filter(|claim| is_used(&claim.name));
        self.extended_resources().any(|name| inventory.is_gpu_resource(name))
            || claims.any(|claim| inventory.may_be_gpu_claim(pod, claim))
    }
}

impl Pod {
    /// The container that serves the model.
    pub fn gpu_container(&self, inventory: &Inventory) -> Option<&Container> {
        self.containers().find(|container| container.uses_gpu(self, inventory))
    }

    /// The larger of what runs together, and of each init container with the sidecars started
    /// before it.
    pub fn effective_request(&self, resource: &str) -> f64 {
        let (spec, mut sidecars, mut peak) = (&self.spec, 0.0, 0.0);
        for container in &spec.init_containers {
            peak = f64::max(peak, sidecars + container.requested(resource));
            if container.restart_policy == "Always" {
                sidecars += container.requested(resource);
            }
        }
        let running: f64 = spec.containers.iter().map(|each| each.requested(resource)).sum();
        let [overhead, pod_level] = [&spec.overhead, &spec.resources.requests]
            .map(|amounts| amounts.get(resource).map_or(0.0, |amount| amount.0.max(0.0)));
        peak.max(sidecars + running).max(pod_level) + overhead
    }

    /// The effective request for each extended resource.
    pub fn extended_requests(&self) -> BTreeMap<String, f64> {
        let names: BTreeSet<_> =
            self.containers().flat_map(Container::extended_resources).collect();
        names.into_iter().map(|name| (name.clone(), self.effective_request(name))).collect()
    }

    /// The largest HAMi share among its GPU containers; `None` if one of them takes whole GPUs.
    pub fn share(&self) -> Option<Share> {
        let users = self.containers().filter(|container| container.requested(NVIDIA_GPU) > 0.0);
        let mut largest = None::<Share>;
        for container in users {
            let amount = |name: &str| container.requested(&format!("{NVIDIA_GPU}{name}"));
            let (bytes, memory) = (amount("mem") * MIB, amount("mem-percentage") / 100.0);
            if bytes + memory == 0.0 {
                return None;
            }
            let before = largest.unwrap_or_default();
            largest = Some(Share {
                bytes: before.bytes.max(bytes),
                memory: before.memory.max(memory),
                cores: before.cores.max(amount("cores") / 100.0),
            });
        }
        largest
    }
}
