//! Dynamic Resource Allocation (`resource.k8s.io/v1`): what claims ask for and slices offer.

use anteroom_config::policy::InventorySettings;
use serde_json::Value;

use super::pod::resources::mig_fraction;
use super::{Allocatable, Quantity};

/// Classes and drivers that are GPUs. NVIDIA's compute-domain classes are not.
const GPU_CLASSES: [&str; 5] =
    ["gpu.nvidia.com", MIG_CLASS, "vfio.gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"];
const MIG_CLASS: &str = "mig.nvidia.com";
/// What Kubernetes's own quota charges for `All`, used here for unknown modes too.
const ALL_DEVICES: f64 = 32.0;

fn is_gpu(name: &str, settings: &InventorySettings) -> bool {
    GPU_CLASSES.contains(&name) || settings.device_classes.iter().any(|class| class == name)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    /// Every class that it could be given.
    pub classes: Vec<String>,
    pub devices: f64,
    pub gpus: f64,
}

impl Claim {
    /// From a ResourceClaim, or a ResourceClaimTemplate, whose spec is one level further in.
    pub fn read(json: &Value, settings: &InventorySettings) -> Self {
        let spec = json["spec"].get("spec").unwrap_or(&json["spec"]);
        let mut claim = Self::default();
        for request in items(&spec["devices"]["requests"]) {
            let (mut devices, mut gpus) = (0.0, 0.0);
            for choice in
                request.get("exactly").into_iter().chain(items(&request["firstAvailable"]))
            {
                let class = choice["deviceClassName"].as_str().unwrap_or_default();
                claim.classes.push(class.to_owned());
                let count = match choice["allocationMode"].as_str() {
                    _ if !is_gpu(class, settings) => 0.0,
                    None | Some("ExactCount") => choice["count"].as_f64().unwrap_or(1.0).max(0.0),
                    Some(_) => ALL_DEVICES,
                };
                // A MIG request whose selector names no profile could be a whole GPU.
                let expressions = items(&choice["selectors"])
                    .filter_map(|selector| selector["cel"]["expression"].as_str());
                let profiles =
                    expressions.flat_map(|text| text.split(['\'', '"'])).filter_map(mig_fraction);
                let each = profiles.reduce(f64::max).filter(|_| class == MIG_CLASS).unwrap_or(1.0);
                (devices, gpus) = (f64::max(devices, count), f64::max(gpus, count * each));
            }
            claim.devices += devices;
            claim.gpus += gpus;
        }
        claim
    }
}

pub struct ResourceSlice {
    pub node: String,
    /// The driver and its pool, of which only the highest generation counts.
    pool: (String, String),
    generation: i64,
    /// Each device's fraction of a GPU, and its memory.
    devices: Vec<(f64, Option<f64>)>,
}

impl ResourceSlice {
    /// `None` unless it offers one node's GPUs.
    pub fn read(json: &Value, settings: &InventorySettings) -> Option<Self> {
        let spec = &json["spec"];
        let driver = spec["driver"].as_str().filter(|driver| is_gpu(driver, settings))?;
        let device = |device: &Value| {
            let profile = device["attributes"]["profile"]["string"].as_str();
            let memory = Quantity::of(&device["capacity"]["memory"]["value"]);
            (profile.and_then(mig_fraction).unwrap_or(1.0), memory)
        };
        Some(Self {
            node: spec["nodeName"].as_str()?.to_owned(),
            pool: (driver.to_owned(), spec["pool"]["name"].as_str()?.to_owned()),
            generation: spec["pool"]["generation"].as_i64()?,
            devices: items(&spec["devices"]).map(device).collect(),
        })
    }

    /// Sums one node's ResourceSlices into one resource, with the memory of its largest device.
    pub fn combine(slices: &[&Self]) -> Option<Allocatable> {
        let is_current = |slice: &&&Self| {
            let mut same_pool = slices.iter().filter(|other| other.pool == slice.pool);
            same_pool.all(|other| other.generation <= slice.generation)
        };
        let devices = slices.iter().filter(is_current).flat_map(|slice| &slice.devices);
        let units = devices.clone().count() as f64;
        let fraction = devices.clone().map(|device| device.0).sum::<f64>() / units;
        (units > 0.0).then(|| Allocatable {
            units,
            fraction,
            memory: devices.filter_map(|device| device.1).reduce(f64::max),
            shares: 1.0,
            per_device: 1.0,
        })
    }
}
