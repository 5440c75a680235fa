//! One node: the GPUs that it offers, and the pods on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_config::policy::InventorySettings;
use serde::Deserialize;
use serde_json::Value;

use super::allocatable::PRODUCT_LABELS;
use super::engine::memory_use;
use super::load::Load;
use super::pod::affinity::Taint;
use super::{Allocatable, GpuPod};

/// Bounds the devices that are modelled one by one.
const MAX_DEVICES: f64 = 256.0;
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const LAST_TENANT: &str = "anteroom.dev/last-tenant";
pub const RESET_MARKER: &str = "anteroom.dev/gpu-reset";
/// Under tenant isolation, the label on a pod that names its tenant, and on a node the tenant that
/// may use it. A clean node has none.
pub const TENANT_LABEL: &str = "anteroom.dev/tenant";
/// Stands for all of a node's DRA devices where a resource name is expected.
pub const DRA: &str = "dra";

/// Hashed, since a review may look a label up on every node.
pub type NodeLabels = foldhash::HashMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// False for a name that pods are bound to but no Node has.
    pub exists: bool,
    pub labels: NodeLabels,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub product: String,
    pub allocatable: BTreeMap<String, Allocatable>,
    pub summary: Summary,
    /// The CPU and memory that it offers.
    pub capacity: Load,
    pub pods: Vec<Arc<GpuPod>>,
    /// Pods that are on their way here and are not bound yet.
    pub expected: Vec<Arc<GpuPod>>,
    /// Bytes in use on each device, by DCGM.
    pub measured: Vec<f64>,
    pub last_tenant: Option<String>,
    /// Whether it has the [`RESET_MARKER`].
    pub is_reset: bool,
    /// The namespace of a pod that was bound here and is not yet reflected in `last_tenant`.
    pub unrecorded_namespace: Option<String>,
}

/// What a node's GPUs are in all. It lets a review pass over most nodes without a look-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    /// Physical GPUs.
    pub gpus: f64,
    pub has_time_slicing: bool,
    pub has_unknown_memory: bool,
    pub is_a100: bool,
}

/// A pod on a shared device.
#[derive(Clone, Copy)]
pub struct Occupant<'a> {
    pub namespace: &'a str,
    /// The names that it gives its model.
    pub models: &'a [String],
    /// The fraction of the device's memory that its engine takes.
    pub utilization: f64,
    pub units: f64,
}

/// One shared device, with the pods that are assumed to be on it.
#[derive(Clone, Default)]
pub struct Device<'a> {
    pub used: f64,
    pub pods: Vec<Occupant<'a>>,
}

impl Node {
    /// Updates the fields that come from the Node object. Pods, DRA devices and readings are kept.
    pub fn update(&mut self, json: &Value, settings: &InventorySettings) {
        self.labels = NodeLabels::deserialize(&json["metadata"]["labels"]).unwrap_or_default();
        let configured = settings.product_label.as_deref().into_iter();
        let mut products = configured.chain(PRODUCT_LABELS);
        self.product =
            products.find_map(|label| self.labels.get(label)).cloned().unwrap_or_default();
        let amounts = &json["status"]["allocatable"];
        let names = amounts.as_object().into_iter().flat_map(|amounts| amounts.keys());
        let read = |name: &str| Allocatable::read(name, json, &self.labels, settings);
        let gpus: Vec<_> = names.filter_map(|name| Some((name.clone(), read(name)?))).collect();
        self.capacity = Load::offered(amounts);
        self.allocatable.retain(|name, _| name == DRA);
        self.allocatable.extend(gpus);
        let labels = &self.labels;
        let marked = |name: &str| {
            json["metadata"]["annotations"][name].as_str().or(labels.get(name).map(String::as_str))
        };
        self.last_tenant = marked(LAST_TENANT).map(str::to_owned);
        self.is_reset = marked(RESET_MARKER).is_some_and(|value| value != "false");
        self.taints = Vec::deserialize(&json["spec"]["taints"]).unwrap_or_default();
        self.is_cordoned = json["spec"]["unschedulable"] == true;
        self.exists = true;
        self.summarize();
    }

    /// Call it after each change of `allocatable`.
    pub(super) fn summarize(&mut self) {
        let sum = |dra: bool| {
            let all = self.allocatable.iter().filter(|(name, _)| (*name == DRA) == dra);
            all.map(|(_, gpu)| gpu.units * gpu.fraction).sum::<f64>()
        };
        self.summary = Summary {
            // DRA and the device plugin may offer the same GPUs, so the larger count holds.
            gpus: sum(true).max(sum(false)),
            has_time_slicing: self.allocatable.values().any(Allocatable::is_time_sliced),
            has_unknown_memory: self.allocatable.values().any(|gpu| gpu.device_memory.is_none()),
            is_a100: self.product.to_ascii_lowercase().contains("a100"),
        };
    }

    pub fn free_units(&self, resource: &str) -> f64 {
        let used: f64 = self.pods.iter().filter_map(|gpu_pod| gpu_pod.units.get(resource)).sum();
        self.allocatable.get(resource).map_or(0.0, |gpu| gpu.units - used)
    }

    /// Kubernetes does not say which device a pod has. The device plugin gives out the least
    /// shared one, so pods are assigned round-robin in order of arrival. `reserved` come last.
    pub fn devices<'a>(
        &'a self,
        resource: &str,
        reserved: impl IntoIterator<Item = Occupant<'a>>,
    ) -> Vec<Device<'a>> {
        let Some(gpu) = self.allocatable.get(resource) else { return Vec::new() };
        let count = (gpu.units / gpu.per_device).clamp(1.0, MAX_DEVICES) as usize;
        let (mut devices, mut turn) = (vec![Device::default(); count], 0);
        let memory = gpu.memory.unwrap_or(0.0);
        let mut assign = |devices: &mut [Device<'a>], pod: Occupant<'a>| {
            for _ in 0..count.min(pod.units as usize) {
                devices[turn % count].used += memory_use(pod.utilization, memory).min(memory);
                devices[turn % count].pods.push(pod);
                turn += 1;
            }
        };
        self.pods.iter().for_each(|pod| assign(&mut devices, pod.occupant(resource)));
        // A DCGM reading misses pods that are still loading, so it can only raise the estimate.
        if self.allocatable.keys().filter(|name| *name != DRA).count() == 1 {
            for (device, measured) in devices.iter_mut().zip(&self.measured) {
                device.used = device.used.max(*measured);
            }
        }
        let expected = self.expected.iter().map(|pod| pod.occupant(resource));
        expected.chain(reserved).for_each(|pod| assign(&mut devices, pod));
        devices
    }

    /// The most memory that one more pod could have of this resource.
    pub fn headroom(&self, resource: &str) -> Option<f64> {
        let gpu = self.allocatable.get(resource)?;
        let least_used = || {
            self.devices(resource, [])
                .iter()
                .map(|device| device.used)
                .fold(f64::INFINITY, f64::min)
        };
        gpu.memory.map(|memory| match self.free_units(resource) >= 1.0 {
            true if gpu.is_time_sliced() => (memory - least_used()).max(0.0),
            true => memory,
            false => 0.0,
        })
    }
}
