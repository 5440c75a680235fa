//! One view of the cluster's GPUs and who holds them. It does no I/O: it is given objects.

pub mod allocatable;
mod command;
mod departures;
mod dra;
mod ended;
pub mod engine;
mod gpu_pod;
mod held;
mod kind;
pub mod load;
pub mod node;
pub mod pod;
mod quantity;
mod request;
mod usage;
pub mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_config::policy::{InventorySettings, Policy};
use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};
use serde_json::Value;

pub use self::allocatable::Allocatable;
pub use self::command::Setting;
use self::departures::Departures;
use self::dra::{Claim, DeviceClass, ResourceSlice};
use self::ended::EndedPods;
pub use self::engine::EngineArgs;
pub use self::gpu_pod::GpuPod;
pub use self::held::HeldPod;
pub use self::kind::Kind;
use self::load::Loads;
use self::node::DRA;
pub use self::node::Node;
pub use self::pod::Pod;
pub use self::quantity::Quantity;
pub use self::request::GpuRequest;
use self::usage::Usage;
use self::workloads::Workloads;

pub const MIB: f64 = (1u64 << 20) as f64;
pub const GIB: f64 = 1024.0 * MIB;

#[derive(Default)]
pub struct Inventory {
    pub settings: InventorySettings,
    pub nodes: BTreeMap<String, Node>,
    pub usage: Usage,
    /// By UID, as is `held`.
    pub pods: HashMap<String, Arc<GpuPod>>,
    pub held: HashMap<String, Arc<HeldPod>>,
    /// Counts the events of held pods, to order them.
    arrivals: u64,
    pub ended: EndedPods,
    pub workloads: Workloads,
    departures: Departures,
    pub loads: Loads,
    /// The PriorityClass that the API server gives to pods that name none.
    pub default_priority_class: Option<String>,
    device_classes: BTreeMap<String, DeviceClass>,
    claims: HashMap<(Kind, String), Claim>,
    /// By node, then name.
    slices: HashMap<String, HashMap<String, ResourceSlice>>,
    /// By namespace, since the controller started.
    pub oom_kills: BTreeMap<String, u64>,
    needs_recount: bool,
}

impl Inventory {
    /// The inventory settings of the first policy that has any.
    pub fn settings_of(policies: &BTreeMap<String, Policy>) -> InventorySettings {
        let mut all = policies.values().map(|policy| &policy.inventory);
        all.find(|own| **own != InventorySettings::default()).cloned().unwrap_or_default()
    }

    pub fn new(settings: InventorySettings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Empties it, to be filled again under other settings. What no listing would restore is kept.
    pub fn restart(&mut self, settings: InventorySettings) {
        let old = std::mem::replace(self, Self::new(settings));
        (self.ended, self.oom_kills) = (old.ended, old.oom_kills);
        self.workloads.restore(old.workloads.into_sizes());
    }

    /// Adds or updates an object. The error names the field that could not be read.
    pub fn apply(&mut self, now: DateTime<Utc>, kind: Kind, json: &Value) -> Result<(), String> {
        let key = kind.key(json);
        match kind {
            Kind::Node => {
                let node = self.nodes.entry(key.clone()).or_default();
                let before = node.allocatable.clone();
                node.update(json, &self.settings);
                if node.allocatable != before {
                    self.needs_recount = true;
                    node.pods.clone().into_iter().for_each(|gpu_pod| self.recount(now, gpu_pod));
                }
            }
            Kind::Claim | Kind::Template => {
                let claim = Claim::read(json, &self.settings);
                self.needs_recount |= self.claims.insert((kind, key), claim.clone()) != Some(claim);
            }
            Kind::ResourceSlice => {
                if let Some(slice) = ResourceSlice::read(json, &self.settings) {
                    let node = slice.node.clone();
                    self.slices.entry(node.clone()).or_default().insert(key, slice);
                    self.update_dra_devices(&node);
                }
            }
            Kind::DeviceClass => {
                let class = DeviceClass::read(json, &self.settings);
                self.needs_recount |= self.device_classes.insert(key, class.clone()) != Some(class);
            }
            Kind::PriorityClass if json["globalDefault"] == true => {
                self.default_priority_class = Some(key)
            }
            Kind::PriorityClass => self.remove(now, kind, &key),
            Kind::Deployment | Kind::StatefulSet => self.workloads.apply(key, Some(json)),
            Kind::Pod => self.apply_pod(now, Pod::read(json)?),
        }
        Ok(())
    }

    pub fn remove(&mut self, now: DateTime<Utc>, kind: Kind, key: &str) {
        match kind {
            Kind::Node => {
                // Pods that are still bound to it stay counted.
                let pods = self.nodes.remove(key).map(|node| node.pods).unwrap_or_default();
                if !pods.is_empty() {
                    self.nodes.insert(key.to_owned(), Node { pods, ..Node::default() });
                }
            }
            Kind::Claim | Kind::Template => _ = self.claims.remove(&(kind, key.to_owned())),
            Kind::ResourceSlice => {
                let mut all = self.slices.iter_mut();
                if let Some(node) =
                    all.find_map(|(node, own)| own.remove(key).map(|_| node.clone()))
                {
                    self.update_dra_devices(&node);
                }
            }
            // Devices that were given out through it stay counted.
            Kind::DeviceClass if self.pods.values().any(|pod| pod.units.contains_key(DRA)) => {}
            Kind::DeviceClass => _ = self.device_classes.remove(key),
            Kind::PriorityClass => _ = self.default_priority_class.take_if(|name| name == key),
            Kind::Deployment | Kind::StatefulSet => self.workloads.apply(key.to_owned(), None),
            Kind::Pod => {
                self.loads.remove(key);
                if let Some(gpu_pod) = self.take_pod(key) {
                    self.note_departure(now, &gpu_pod);
                    self.ended.insert(now, key, Some((now, &gpu_pod)));
                } else if self.held.remove(key).is_some() {
                    self.ended.insert(now, key, None);
                }
            }
        }
    }

    /// Removes the objects of this kind that a complete listing did not include. `last_seen` is the
    /// latest time at which they are known to have existed.
    pub fn retain(&mut self, last_seen: DateTime<Utc>, kind: Kind, listed: &HashSet<String>) {
        let known: Vec<&String> = match kind {
            Kind::Node => self.nodes.keys().collect(),
            Kind::Pod => {
                self.pods.keys().chain(self.held.keys()).chain(self.loads.by_pod.keys()).collect()
            }
            Kind::DeviceClass => self.device_classes.keys().collect(),
            Kind::PriorityClass => self.default_priority_class.iter().collect(),
            Kind::Deployment | Kind::StatefulSet => self.workloads.listed(kind.name()).collect(),
            Kind::ResourceSlice => self.slices.values().flat_map(HashMap::keys).collect(),
            Kind::Claim | Kind::Template => {
                self.claims.keys().filter(|key| key.0 == kind).map(|key| &key.1).collect()
            }
        };
        let gone: Vec<String> =
            known.into_iter().filter(|key| !listed.contains(*key)).cloned().collect();
        gone.iter().for_each(|key| self.remove(last_seen, kind, key));
    }

    /// Counts again the pods that a change of nodes or claims may affect. Call it often.
    pub fn recount_pods(&mut self, now: DateTime<Utc>) {
        if std::mem::take(&mut self.needs_recount) {
            let affected = self.pods.values().filter(|gpu_pod| gpu_pod.recountable.is_some());
            affected
                .cloned()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|pod| self.recount(now, pod));
        }
    }

    /// Applies what changes with time alone. Call it every few seconds.
    pub fn expire(&mut self, now: DateTime<Utc>) {
        self.newly_stuck(now).into_iter().for_each(|pod| self.recount(now, pod));
        self.workloads.forget_idle(now);
        self.forget_departures(now);
    }

    /// Whether the pod is counted here, or was until lately.
    pub fn has_seen(&self, uid: &str) -> bool {
        self.pods.contains_key(uid) || self.ended.contains(uid)
    }

    pub fn gpus(&self) -> f64 {
        self.nodes.values().filter(|node| !node.is_cordoned).map(|node| node.summary.gpus).sum()
    }

    fn update_dra_devices(&mut self, name: &str) {
        let slices: Vec<&ResourceSlice> =
            self.slices.get(name).into_iter().flat_map(HashMap::values).collect();
        let allocatable = &mut self.nodes.entry(name.to_owned()).or_default().allocatable;
        allocatable.remove(DRA);
        allocatable.extend(ResourceSlice::combine(&slices).map(|gpu| (DRA.to_owned(), gpu)));
        self.nodes.get_mut(name).into_iter().for_each(Node::summarize);
        self.slices.retain(|_, slices| !slices.is_empty());
    }
}
