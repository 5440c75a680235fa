//! Dynamic Resource Allocation (`resource.k8s.io/v1`): what claims ask for and slices offer.

use anteroom_config::policy::InventorySettings;
use serde_json::Value;

use super::allocatable::Sharing;
use super::pod::resources::mig_fraction;
use super::{Allocatable, Inventory, Quantity};

/// Classes and drivers that are GPUs.
const GPU_CLASSES: [&str; 5] =
    ["gpu.nvidia.com", MIG_CLASS, "vfio.gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"];
const MIG_CLASS: &str = "mig.nvidia.com";
/// NVIDIA's classes for NVLink channels, which are not GPUs, start with this.
const COMPUTE_DOMAIN: &str = "compute-domain";
/// Every class can be asked for as the extended resource of this prefix and its name.
const IMPLICIT_RESOURCE: &str = "deviceclass.resource.kubernetes.io/";
/// What Kubernetes's own quota charges for `All`, used here for unknown modes too.
const ALL_DEVICES: f64 = 32.0;

fn is_gpu(name: &str, settings: &InventorySettings) -> bool {
    GPU_CLASSES.contains(&name) || settings.device_classes.iter().any(|class| class == name)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What some CEL selectors show about the devices that they pick. Whatever is not understood is
/// taken to let a whole GPU through.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Selectors {
    names_gpu_driver: bool,
    /// Whether they pass only the devices of drivers that are no GPUs.
    requires_other_driver: bool,
    /// If they pass only certain MIG profiles, the largest as a fraction of a GPU.
    mig_fraction: Option<f64>,
}

/// The strings in an expression, each with the code before it.
fn strings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut parts = text.split(['\'', '"']);
    std::iter::from_fn(move || Some((parts.next()?.trim_end(), parts.next()?)))
}

/// The string in a condition such as `FIELD == 'text'`.
fn compared<'a>(condition: &'a str, field: &str) -> Option<&'a str> {
    let (left, right) = condition.split_once("==")?;
    let [left, right] = [left, right].map(|side| side.trim_matches([' ', '\n', '\t', '(', ')']));
    let text = |side: &'a str| side.strip_prefix(['\'', '"'])?.strip_suffix(['\'', '"']);
    let is_field = |side: &str| side.trim_end_matches([']', '\'', '"']).ends_with(field);
    text(right).filter(|_| is_field(left)).or(text(left).filter(|_| is_field(right)))
}

/// Whether a condition passes only the devices of drivers that are no GPUs.
fn requires_other_driver(condition: &str, settings: &InventorySettings) -> bool {
    let gpus = GPU_CLASSES.into_iter().chain(settings.device_classes.iter().map(String::as_str));
    let is_other = |part: &str| !gpus.clone().any(|name| name.contains(part));
    let tests = ["driver.startsWith(", "driver.endsWith(", "driver.contains(", "driver in ["];
    match (compared(condition, "driver"), strings(condition).next()) {
        (Some(driver), _) => !is_gpu(driver, settings),
        _ if condition.contains("!=") => false,
        (_, Some((code, _))) if tests.iter().any(|test| code.ends_with(test)) => {
            strings(condition).all(|(_, part)| is_other(part))
        }
        // A driver's attributes and capacities are under its own name, but for Kubernetes's standard ones.
        (_, Some((code, domain))) => {
            code.ends_with('[') && is_other(domain) && !domain.ends_with("kubernetes.io")
        }
        (_, None) => false,
    }
}

impl Selectors {
    fn read(selectors: &Value, settings: &InventorySettings) -> Self {
        let mut found = Self::default();
        for text in items(selectors).filter_map(|one| one["cel"]["expression"].as_str()) {
            found.names_gpu_driver |=
                strings(text).any(|(code, name)| !code.ends_with("!=") && is_gpu(name, settings));
            if text.replace("!=", "").contains(['!', '?']) {
                continue;
            }
            // A limit holds only if every alternative has it.
            let alternatives = || text.split("||").map(|alternative| alternative.split("&&"));
            found.requires_other_driver |= alternatives()
                .all(|mut conditions| conditions.any(|one| requires_other_driver(one, settings)));
            let largest = alternatives().try_fold(0.0, |largest, mut conditions| {
                let own = conditions.find_map(|one| mig_fraction(compared(one, "profile")?))?;
                Some(own.max(largest))
            });
            found.mig_fraction = found.mig_fraction.or(largest);
        }
        found
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceClass {
    selectors: Selectors,
    extended_resource: Option<String>,
}

impl DeviceClass {
    pub fn read(json: &Value, settings: &InventorySettings) -> Self {
        Self {
            selectors: Selectors::read(&json["spec"]["selectors"], settings),
            extended_resource: json["spec"]["extendedResourceName"].as_str().map(str::to_owned),
        }
    }
}

/// So many devices of one class.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceRequest {
    pub class: String,
    pub count: f64,
    selectors: Selectors,
}

/// Its requests, each a list of alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim(pub Vec<Vec<DeviceRequest>>);

impl Claim {
    /// From a ResourceClaim, or a ResourceClaimTemplate, whose spec is one level further in.
    pub fn read(json: &Value, settings: &InventorySettings) -> Self {
        let spec = json["spec"].get("spec").unwrap_or(&json["spec"]);
        let read = |choice: &Value| DeviceRequest {
            class: choice["deviceClassName"].as_str().unwrap_or_default().to_owned(),
            count: match choice["allocationMode"].as_str() {
                None | Some("ExactCount") => choice["count"].as_f64().unwrap_or(1.0).max(0.0),
                Some(_) => ALL_DEVICES,
            },
            selectors: Selectors::read(&choice["selectors"], settings),
        };
        let alternatives = |request: &Value| {
            // In v1beta1, which manifests may still use, a request is its own only alternative.
            let own = request.get("deviceClassName").map(|_| request);
            let only = request.get("exactly").or(own);
            only.into_iter().chain(items(&request["firstAvailable"])).map(read).collect()
        };
        Self(items(&spec["devices"]["requests"]).map(alternatives).collect())
    }
}

impl Inventory {
    /// The request that an extended resource stands for, if a device class provides it.
    pub(super) fn device_request(&self, resource: &str, count: f64) -> Option<DeviceRequest> {
        let provides = |class: &DeviceClass| class.extended_resource.as_deref() == Some(resource);
        let named =
            || Some(self.device_classes.iter().find(|(_, class)| provides(class))?.0.as_str());
        let class = resource.strip_prefix(IMPLICIT_RESOURCE).or_else(named)?.to_owned();
        Some(DeviceRequest { class, count, selectors: Selectors::default() })
    }

    /// The physical GPUs in each device that a request may get: 0 if it gets no GPU, and `None` if
    /// that depends on a class that does not exist yet.
    pub(super) fn gpus_per_device(&self, request: &DeviceRequest) -> Option<f64> {
        let own = request.selectors;
        let class = self.device_classes.get(&request.class).map(|class| class.selectors);
        let is_gpu = match class {
            _ if is_gpu(&request.class, &self.settings) || own.names_gpu_driver => true,
            _ if request.class.starts_with(COMPUTE_DOMAIN) => false,
            // Selectors that do not require another driver let GPUs through.
            Some(class) => {
                class.names_gpu_driver
                    || !(class.requires_other_driver || own.requires_other_driver)
            }
            None => return None,
        };
        // A MIG request that names no profile could be a whole GPU.
        let profile = class.and_then(|class| class.mig_fraction).or(own.mig_fraction);
        let may_be_mig =
            request.class == MIG_CLASS || !GPU_CLASSES.contains(&request.class.as_str());
        Some(if is_gpu { profile.filter(|_| may_be_mig).unwrap_or(1.0) } else { 0.0 })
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
        let memory = devices.filter_map(|device| device.1).reduce(f64::max);
        (units > 0.0).then_some(Allocatable {
            units,
            fraction,
            memory,
            device_memory: memory,
            sharing: Sharing::None,
            per_device: 1.0,
        })
    }
}
