//! What one unit of a node's GPU resource is, read from the labels of Feature Discovery, GKE, EKS,
//! AMD and HAMi.

use anteroom_config::policy::InventorySettings;
use serde_json::Value;

use super::node::NodeLabels;
use super::pod::resources::{MIG_PREFIX, NVIDIA_GPU, Share, fraction, mig_fraction};
use super::{GIB, MIB, Quantity};

const PRODUCT: &str = "nvidia.com/gpu.product";
const STRATEGY: &str = "nvidia.com/gpu.sharing-strategy";
const GKE_PRODUCT: &str = "cloud.google.com/gke-accelerator";
const GKE_PARTITION: &str = "cloud.google.com/gke-gpu-partition-size";
const GKE_STRATEGY: &str = "cloud.google.com/gke-gpu-sharing-strategy";
const GKE_SHARES: &str = "cloud.google.com/gke-max-shared-clients-per-gpu";
const AMD_MEMORY: &str = "amd.com/gpu.vram";
/// In MiB, from Karpenter and from EKS Auto Mode.
const AWS_MEMORY: [&str; 2] =
    ["karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory"];
const HAMI_DEVICES: &str = "hami.io/node-nvidia-register";

pub const PRODUCT_LABELS: [&str; 3] = [PRODUCT, "amd.com/gpu.product-name", GKE_PRODUCT];
/// The labels that tell one size of GPU from another.
pub const SIZE_LABELS: [&str; 9] = [
    "nvidia.com/gpu.memory",
    GKE_PRODUCT,
    GKE_PARTITION,
    AWS_MEMORY[0],
    AWS_MEMORY[1],
    AMD_MEMORY,
    PRODUCT,
    GKE_SHARES,
    "node.kubernetes.io/instance-type",
];
/// The labels that tell a shared GPU from an exclusive one.
pub const SHARING_LABELS: [&str; 3] = [STRATEGY, GKE_STRATEGY, "nvidia.com/gpu.replicas"];

/// MiB, by GKE's name for the accelerator.
const GKE_MEMORY: [(&str, f64); 13] = [
    ("nvidia-tesla-p4", 8192.0),
    ("nvidia-tesla-t4", 15_360.0),
    ("nvidia-tesla-p100", 16_384.0),
    ("nvidia-tesla-v100", 16_384.0),
    ("nvidia-l4", 23_034.0),
    ("nvidia-tesla-a100", 40_960.0),
    ("nvidia-a100-80gb", 81_920.0),
    ("nvidia-h100-80gb", 81_559.0),
    ("nvidia-h100-mega-80gb", 81_559.0),
    ("nvidia-rtx-pro-6000", 97_887.0),
    ("nvidia-h200-141gb", 143_771.0),
    ("nvidia-b200", 183_359.0),
    ("nvidia-gb200", 189_471.0),
];
/// At least this fraction of the gigabytes in a MIG profile's name is usable.
const MIG_USABLE: f64 = 0.88;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    None,
    /// Pods share the device's memory with no isolation.
    TimeSlicing,
    /// Each unit has an equal part of the memory.
    Mps,
    /// Each pod has the part that it asks for, or else the whole device.
    Hami,
}

/// One GPU resource of a node, such as `nvidia.com/gpu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allocatable {
    pub units: f64,
    /// Physical GPUs in one unit.
    pub fraction: f64,
    /// Bytes that a pod with one unit can count on.
    pub memory: Option<f64>,
    /// The most bytes that the GPU or MIG instance behind a unit can have.
    pub device_memory: Option<f64>,
    pub sharing: Sharing,
    /// The units that one GPU or MIG instance is offered as.
    pub per_device: f64,
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_normal() && *number > 0.0)
}

/// The units and the MiB of the first GPU that HAMi has registered. Its older releases write
/// `UUID,UNITS,MIB,...`, and newer ones JSON.
fn hami_device(node: &Value) -> Option<(f64, f64)> {
    let text = node["metadata"]["annotations"][HAMI_DEVICES].as_str()?;
    if let Ok(all) = text.parse::<Value>() {
        return all[0]["count"].as_f64().zip(all[0]["devmem"].as_f64());
    }
    let mut fields = text.split(',').skip(1).map(number);
    fields.next()?.zip(fields.next()?)
}

impl Allocatable {
    /// Reads one entry of a Node's `status.allocatable`. Returns `None` unless it is a GPU resource.
    pub fn read(
        name: &str,
        node: &Value,
        labels: &NodeLabels,
        settings: &InventorySettings,
    ) -> Option<Self> {
        let amounts = &node["status"]["allocatable"];
        let units_of = |name: &str| Quantity::of(&amounts[name]).filter(|units| *units > 0.0);
        let label = |key: &str| labels.get(key).map(String::as_str);
        let (whole, units) = (fraction(name, settings)?, units_of(name)?);
        let base = name.strip_suffix(".shared").unwrap_or(name);
        let own = |suffix: &str| number(label(&format!("{base}.{suffix}"))?);
        let hami = hami_device(node).filter(|_| name == NVIDIA_GPU);

        // On GKE and under MIG's `single` strategy, one `nvidia.com/gpu` is one MIG instance.
        let single = label(PRODUCT).and_then(|product| Some(product.split_once("-MIG-")?.1));
        let partition = label(GKE_PARTITION).filter(|_| base == NVIDIA_GPU);
        let profile = base.strip_prefix(MIG_PREFIX).or(single).or(partition);
        let whole = match base {
            NVIDIA_GPU => profile.and_then(mig_fraction).unwrap_or(whole),
            _ => whole,
        };

        // Where shares are renamed to `NAME.shared`, the plain name means unshared devices.
        let is_shared = units_of(&format!("{name}.shared")).is_none();
        let strategy = label(GKE_STRATEGY).or(label(STRATEGY)).filter(|name| *name != "none");
        let by_count = strategy.and(own("count")).map(|devices| units / devices);
        let stated = [
            hami.map(|hami| hami.0),
            label(GKE_SHARES).and_then(number),
            own("replicas"),
            by_count,
        ];
        let per_device = stated.into_iter().flatten().find(|shares| is_shared && *shares > 1.0);
        let sharing = match (per_device, strategy) {
            (None, _) => Sharing::None,
            _ if hami.is_some() => Sharing::Hami,
            (_, Some("mps")) => Sharing::Mps,
            _ => Sharing::TimeSlicing,
        };
        let per_device = per_device.unwrap_or(1.0);

        // Feature Discovery does not know of GKE's partitions, and gives the whole GPU's memory.
        let discovered = own("memory").filter(|_| partition.is_none() || single.is_some());
        let by_profile =
            profile.and_then(|name| number(name.split_once("g.")?.1.split_once("gb")?.0));
        let of_whole_gpu = || {
            let mut keys = settings.memory_label.as_deref().into_iter().chain(AWS_MEMORY);
            let on_gke = GKE_MEMORY.iter().find(|known| Some(known.0) == label(GKE_PRODUCT));
            // AMD writes GiB as `192G`.
            let by_amd = || Some(number(label(AMD_MEMORY)?.trim_end_matches('G'))? * 1024.0);
            let stated = keys.find_map(|key| number(label(key)?)).or(hami.map(|hami| hami.1));
            stated.or(on_gke.map(|known| known.1)).or_else(by_amd)
        };
        let (device_memory, usable) = match (discovered, by_profile) {
            (Some(mib), _) => (Some(mib * MIB), 1.0),
            (None, Some(gib)) => (Some(gib * GIB), MIG_USABLE),
            (None, None) => (of_whole_gpu().map(|mib| mib * MIB * whole), 1.0),
        };
        let parts = if sharing == Sharing::Mps { per_device } else { 1.0 };
        let memory = device_memory.map(|bytes| bytes * usable / parts);
        Some(Self {
            units,
            fraction: whole / per_device,
            memory,
            device_memory,
            sharing,
            per_device,
        })
    }

    pub fn is_time_sliced(&self) -> bool {
        self.sharing == Sharing::TimeSlicing
    }

    /// The physical GPUs that a pod holds with each unit.
    pub fn gpus_per_unit(&self, share: Option<Share>) -> f64 {
        match share {
            Some(share) => share.fraction_of(self.device_memory),
            None if self.sharing == Sharing::Hami => self.fraction * self.per_device,
            None => self.fraction,
        }
    }
}
