//! One node: the GPUs that it offers, and the pods on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_config::policy::InventorySettings;
use serde::Deserialize;
use serde_json::Value;

use super::pod::Labels;
use super::pod::affinity::Taint;
use super::pod::resources::{MIG_PREFIX, fraction, mig_fraction};
use super::{GIB, GpuPod, Quantity};

const MIB: f64 = GIB / 1024.0;
/// At least this fraction of the gigabytes in a MIG profile's name is usable.
const MIG_USABLE: f64 = 0.88;
/// Bounds the devices that are modelled one by one.
const MAX_DEVICES: f64 = 256.0;
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const LAST_TENANT: &str = "anteroom.dev/last-tenant";
pub const RESET_MARKER: &str = "anteroom.dev/gpu-reset";
/// Stands for all of a node's DRA devices where a resource name is expected.
pub const DRA: &str = "dra";

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// False for a name that pods are bound to but no Node has.
    pub exists: bool,
    pub labels: Labels,
    /// Its [`HOSTNAME`] label, or nothing.
    pub hostname: String,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub product: String,
    pub allocatable: BTreeMap<String, Allocatable>,
    pub pods: Vec<Arc<GpuPod>>,
    /// Bytes in use on each device, by DCGM.
    pub measured: Vec<f64>,
    pub last_tenant: Option<String>,
    /// Whether it has the [`RESET_MARKER`].
    pub is_reset: bool,
    /// The namespace of a pod that was bound here and is not yet reflected in `last_tenant`.
    pub unrecorded_namespace: Option<String>,
}

/// One GPU resource of a node, such as `nvidia.com/gpu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allocatable {
    pub units: f64,
    /// Physical GPUs in one unit.
    pub fraction: f64,
    /// Bytes that a pod sees on its device.
    pub memory: Option<f64>,
    /// How many units share one device's memory with no isolation: more than 1 under time-slicing.
    pub shares: f64,
    /// The units that one GPU or MIG instance is offered as, by time-slicing or by MPS.
    pub per_device: f64,
}

/// One shared device, with the pods that are assumed to be on it.
#[derive(Clone, Default)]
pub struct Device<'a> {
    pub used: f64,
    pub pods: Vec<&'a GpuPod>,
}

impl Node {
    /// Updates the fields that come from the Node object. Pods, DRA devices and readings are kept.
    pub fn update(&mut self, json: &Value, settings: &InventorySettings) {
        self.labels = Labels::deserialize(&json["metadata"]["labels"]).unwrap_or_default();
        let configured = settings.product_label.as_deref().into_iter();
        let mut products = configured.chain(["nvidia.com/gpu.product", "amd.com/gpu.product-name"]);
        self.product =
            products.find_map(|label| self.labels.get(label)).cloned().unwrap_or_default();
        let amounts = &json["status"]["allocatable"];
        let names = amounts.as_object().into_iter().flat_map(|amounts| amounts.keys());
        let gpus =
            names.filter_map(|name| Some((name.clone(), self.read_gpu(name, amounts, settings)?)));
        let gpus: Vec<_> = gpus.collect();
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
        self.hostname = labels.get(HOSTNAME).cloned().unwrap_or_default();
        self.exists = true;
    }

    /// Reads one entry of `status.allocatable`. Returns `None` unless it is a GPU resource.
    fn read_gpu(
        &self,
        name: &str,
        amounts: &Value,
        settings: &InventorySettings,
    ) -> Option<Allocatable> {
        let units_of = |name: &str| Quantity::of(&amounts[name]).filter(|units| *units > 0.0);
        let label = |key: &str| self.labels.get(key).map(String::as_str);
        let number = |text: &str| text.parse().ok().filter(|n: &f64| n.is_normal() && *n > 0.0);
        let (whole, units) = (fraction(name, settings)?, units_of(name)?);
        let base = name.strip_suffix(".shared").unwrap_or(name);
        // Under MIG's `single` strategy, one `nvidia.com/gpu` is one MIG instance.
        let instance = self.product.split_once("-MIG-").and_then(|(_, name)| mig_fraction(name));
        let whole = instance.filter(|_| !base.starts_with(MIG_PREFIX)).unwrap_or(whole);
        // Where shares are renamed to `NAME.shared`, the plain name means unshared devices.
        let is_shared = units_of(&format!("{name}.shared")).is_none();
        let per_device = label(&format!("{base}.replicas")).and_then(number);
        let per_device = per_device.filter(|_| is_shared).unwrap_or(1.0).max(1.0);

        let by_label = || Some(number(label(&format!("{base}.memory"))?)? * MIB);
        let by_profile = || {
            let (_, size) = base.strip_prefix(MIG_PREFIX)?.split_once("g.")?;
            Some(number(size.split_once("gb")?.0)? * MIG_USABLE * GIB)
        };
        let configured = || Some(number(label(settings.memory_label.as_ref()?)?)? * MIB * whole);
        // AMD writes GiB as `192G`.
        let by_amd =
            || Some(number(label("amd.com/gpu.vram")?.trim_end_matches('G'))? * GIB * whole);
        let memory = by_label().or_else(by_profile).or_else(configured).or_else(by_amd);
        // MPS gives each share its own part of the memory.
        let (memory, shares) = match label("nvidia.com/gpu.sharing-strategy") {
            Some("mps") => (memory.map(|bytes| bytes / per_device), 1.0),
            _ => (memory, per_device),
        };
        Some(Allocatable { units, fraction: whole / per_device, memory, shares, per_device })
    }

    /// Physical GPUs. DRA and the device plugin may offer the same ones, so the larger count holds.
    pub fn gpus(&self) -> f64 {
        let sum = |dra: bool| {
            let all = self.allocatable.iter().filter(|(name, _)| (*name == DRA) == dra);
            all.map(|(_, gpu)| gpu.units * gpu.fraction).sum::<f64>()
        };
        sum(true).max(sum(false))
    }

    pub fn free_units(&self, resource: &str) -> f64 {
        let used: f64 = self.pods.iter().filter_map(|gpu_pod| gpu_pod.units.get(resource)).sum();
        self.allocatable.get(resource).map_or(0.0, |gpu| gpu.units - used)
    }

    /// Kubernetes does not say which device a pod has. The device plugin gives out the least
    /// shared one, so pods are assigned round-robin in order of arrival.
    pub fn devices(&self, resource: &str) -> Vec<Device<'_>> {
        let Some(gpu) = self.allocatable.get(resource) else { return Vec::new() };
        let mut devices =
            vec![Device::default(); (gpu.units / gpu.shares).clamp(1.0, MAX_DEVICES) as usize];
        let count = devices.len();
        let shares = self.pods.iter().flat_map(|gpu_pod| {
            let units = gpu_pod.units.get(resource).map_or(0, |&units| units as usize);
            std::iter::repeat_n(gpu_pod, units.min(count))
        });
        for (turn, gpu_pod) in shares.enumerate() {
            let (device, memory) = (&mut devices[turn % count], gpu.memory.unwrap_or(0.0));
            device.used += gpu_pod.engine.memory_use(memory).min(memory);
            device.pods.push(gpu_pod);
        }
        // A DCGM reading misses pods that are still loading, so it can only raise the estimate.
        if self.allocatable.keys().filter(|name| *name != DRA).count() == 1 {
            for (device, measured) in devices.iter_mut().zip(&self.measured) {
                device.used = device.used.max(*measured);
            }
        }
        devices
    }

    /// The most memory that one more pod could have of this resource.
    pub fn headroom(&self, resource: &str) -> Option<f64> {
        let gpu = self.allocatable.get(resource)?;
        let least_used = || {
            self.devices(resource).iter().map(|device| device.used).fold(f64::INFINITY, f64::min)
        };
        gpu.memory.map(|memory| match self.free_units(resource) >= 1.0 {
            true if gpu.shares > 1.0 => (memory - least_used()).max(0.0),
            true => memory,
            false => 0.0,
        })
    }
}
