//! Which resources are GPUs, and how many of them a pod asks for.

use std::collections::BTreeMap;

use anteroom_config::policy::InventorySettings;

use super::{Container, Pod};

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

impl Container {
    /// A template may give only the limit, and a mutating webhook may see only the request.
    fn requested(&self, resource: &str) -> f64 {
        let amounts =
            [&self.resources.limits, &self.resources.requests].map(|all| all.get(resource));
        amounts.into_iter().flatten().fold(0.0, |most, amount| amount.0.max(most))
    }

    fn resource_names(&self) -> impl Iterator<Item = &String> {
        self.resources.limits.keys().chain(self.resources.requests.keys())
    }

    pub fn uses_gpu(&self, settings: &InventorySettings) -> bool {
        let is_gpu =
            |name: &String| fraction(name, settings).is_some() && self.requested(name) > 0.0;
        !self.resources.claims.is_empty() || self.resource_names().any(is_gpu)
    }
}

impl Pod {
    /// The container that serves the model.
    pub fn gpu_container(&self, settings: &InventorySettings) -> Option<&Container> {
        let mut all = self.spec.containers.iter().chain(&self.spec.init_containers);
        all.find(|container| container.uses_gpu(settings))
    }

    /// The effective request for each GPU resource: the larger of what runs together, and of
    /// each init container with the sidecars started before it.
    pub fn gpu_units(&self, settings: &InventorySettings) -> BTreeMap<String, f64> {
        let spec = &self.spec;
        let effective = |name: &String| {
            let (mut sidecars, mut peak) = (0.0, 0.0);
            for container in &spec.init_containers {
                peak = f64::max(peak, sidecars + container.requested(name));
                if container.restart_policy == "Always" {
                    sidecars += container.requested(name);
                }
            }
            let running: f64 = spec.containers.iter().map(|each| each.requested(name)).sum();
            let overhead = spec.overhead.get(name).map_or(0.0, |amount| amount.0);
            (name.clone(), peak.max(sidecars + running) + overhead)
        };
        let names =
            spec.containers.iter().chain(&spec.init_containers).flat_map(Container::resource_names);
        names
            .filter(|name| fraction(name, settings).is_some())
            .map(effective)
            .filter(|(_, units)| *units > 0.0)
            .collect()
    }
}
