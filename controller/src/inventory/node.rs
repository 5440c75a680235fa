//! One node: the GPUs that it offers, and the pods on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_config::policy::InventorySettings;
use serde::Deserialize;
use serde_json::Value;

use super::Holder;
use crate::GIB;
use crate::pod::Labels;
use crate::pod::affinity::Taint;
use crate::pod::demand::{MIG_PREFIX, fraction, mig_fraction};
use crate::pod::quantity::Quantity;

const MIB: f64 = GIB / 1024.0;
/// The least part of the gigabytes in a MIG profile's name that is usable.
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
    pub offers: BTreeMap<String, Offer>,
    pub residents: Vec<Arc<Holder>>,
    /// Bytes in use on each device, by DCGM.
    pub measured: Vec<f64>,
    pub last_tenant: Option<String>,
    pub is_reset: bool,
    /// The namespace of a pod that has arrived since `last_tenant` was written.
    pub newcomer: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    pub units: f64,
    /// Physical GPUs in one unit.
    pub fraction: f64,
    /// Bytes that a pod sees on its device.
    pub memory: Option<f64>,
    /// The units that share one device's memory with nothing between them.
    pub shares: f64,
    /// The units that one GPU or MIG instance is offered as, by time-slicing or by MPS.
    pub per_device: f64,
}

/// One shared device, with the pods taken to be on it.
#[derive(Clone, Default)]
pub struct Device<'a> {
    pub used: f64,
    pub residents: Vec<&'a Holder>,
}

impl Node {
    /// Takes in the Node object, and leaves what is known from elsewhere.
    pub fn describe(&mut self, json: &Value, settings: &InventorySettings) {
        let labels = Labels::deserialize(&json["metadata"]["labels"]).unwrap_or_default();
        let number = |label: &str| {
            labels
                .get(label)?
                .parse::<f64>()
                .ok()
                .filter(|number| number.is_normal() && *number > 0.0)
        };
        let products = settings
            .product_label
            .iter()
            .map(String::as_str)
            .chain(["nvidia.com/gpu.product", "amd.com/gpu.product-name"]);
        self.product =
            products.into_iter().find_map(|label| labels.get(label)).cloned().unwrap_or_default();
        let allocatable = BTreeMap::<String, Quantity>::deserialize(&json["status"]["allocatable"])
            .unwrap_or_default();
        let offer = |(name, units): (&String, &Quantity)| {
            let mut whole = fraction(name, settings).filter(|_| units.0 > 0.0)?;
            let base = name.strip_suffix(".shared").unwrap_or(name);
            // Under MIG's `single` strategy the plain name is one instance.
            let instance =
                self.product.split_once("-MIG-").and_then(|(_, profile)| mig_fraction(profile));
            whole = instance.filter(|_| !base.starts_with(MIG_PREFIX)).unwrap_or(whole);
            let has_shared_twin =
                allocatable.get(&format!("{name}.shared")).is_some_and(|twin| twin.0 > 0.0);
            let replicas = number(&format!("{base}.replicas"))
                .filter(|_| !has_shared_twin)
                .unwrap_or(1.0)
                .max(1.0);
            let by_profile = || {
                Some(
                    base.strip_prefix(MIG_PREFIX)?
                        .split_once("g.")?
                        .1
                        .split_once("gb")?
                        .0
                        .parse::<f64>()
                        .ok()?
                        * MIG_USABLE
                        * GIB,
                )
            };
            // AMD writes GiB as `192G`.
            let by_amd = || {
                Some(
                    labels.get("amd.com/gpu.vram")?.trim_end_matches('G').parse::<f64>().ok()?
                        * GIB
                        * whole,
                )
            };
            let configured = || Some(number(settings.memory_label.as_ref()?)? * MIB * whole);
            let memory = number(&format!("{base}.memory"))
                .map(|mib| mib * MIB)
                .or_else(by_profile)
                .or_else(configured)
                .or_else(by_amd);
            // MPS gives each share its own part of the memory.
            let is_divided = labels
                .get("nvidia.com/gpu.sharing-strategy")
                .is_some_and(|strategy| strategy == "mps");
            let (memory, shares) = if is_divided {
                (memory.map(|bytes| bytes / replicas), 1.0)
            } else {
                (memory, replicas)
            };
            Some((
                name.clone(),
                Offer {
                    units: units.0,
                    fraction: whole / replicas,
                    memory,
                    shares,
                    per_device: replicas,
                },
            ))
        };
        let offers: Vec<_> = allocatable.iter().filter_map(offer).collect();
        self.offers.retain(|name, _| name == DRA);
        self.offers.extend(offers);
        let marked = |name: &str| {
            json["metadata"]["annotations"][name].as_str().or(labels.get(name).map(String::as_str))
        };
        self.last_tenant = marked(LAST_TENANT).map(str::to_owned);
        self.is_reset = marked(RESET_MARKER).is_some_and(|value| value != "false");
        self.taints = Vec::deserialize(&json["spec"]["taints"]).unwrap_or_default();
        self.is_cordoned = json["spec"]["unschedulable"] == true;
        self.hostname = labels.get(HOSTNAME).cloned().unwrap_or_default();
        (self.labels, self.exists) = (labels, true);
    }

    /// A driver may offer the same GPUs both ways, so they are not added.
    pub fn gpus(&self) -> f64 {
        let sum = |dra: bool| {
            self.offers
                .iter()
                .filter(|(name, _)| (*name == DRA) == dra)
                .map(|(_, offer)| offer.units * offer.fraction)
                .sum::<f64>()
        };
        sum(true).max(sum(false))
    }

    pub fn free_units(&self, resource: &str) -> f64 {
        let used: f64 = self.residents.iter().filter_map(|holder| holder.units.get(resource)).sum();
        self.offers.get(resource).map_or(0.0, |offer| offer.units - used)
    }

    /// Kubernetes does not say which device a pod has. The device plugin gives out the least
    /// shared one, so residents are dealt round them in order of arrival.
    pub fn devices(&self, resource: &str) -> Vec<Device<'_>> {
        let Some(offer) = self.offers.get(resource) else { return Vec::new() };
        let mut devices =
            vec![Device::default(); (offer.units / offer.shares).clamp(1.0, MAX_DEVICES) as usize];
        let count = devices.len();
        let shares = self.residents.iter().flat_map(|holder| {
            std::iter::repeat_n(
                holder,
                holder.units.get(resource).map_or(0, |&units| count.min(units as usize)),
            )
        });
        for (turn, holder) in shares.enumerate() {
            let (device, memory) = (&mut devices[turn % count], offer.memory.unwrap_or(0.0));
            device.used += holder.serving.takes(memory).min(memory);
            device.residents.push(holder);
        }
        // Pods that are still loading have yet to show in a reading, so the larger holds.
        if self.offers.keys().filter(|name| *name != DRA).count() == 1 {
            devices
                .iter_mut()
                .zip(&self.measured)
                .for_each(|(device, measured)| device.used = device.used.max(*measured));
        }
        devices
    }

    /// The most memory that one more pod could have of this resource.
    pub fn headroom(&self, resource: &str) -> Option<f64> {
        let offer = self.offers.get(resource)?;
        let least_used = || {
            self.devices(resource).iter().map(|device| device.used).fold(f64::INFINITY, f64::min)
        };
        offer.memory.map(|memory| match self.free_units(resource) >= 1.0 {
            true if offer.shares > 1.0 => (memory - least_used()).max(0.0),
            true => memory,
            false => 0.0,
        })
    }
}
