//! One view of the cluster's GPUs and who holds them. It does no I/O: it is given objects.

mod dra;
pub mod engine;
mod gpu_pod;
pub mod node;
pub mod pod;
mod quantity;
mod request;
mod usage;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anteroom_config::policy::{InventorySettings, Policy};
use chrono::{DateTime, TimeDelta, Utc};
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use self::dra::{Claim, ResourceSlice};
pub use self::engine::EngineArgs;
pub use self::gpu_pod::GpuPod;
use self::node::DRA;
pub use self::node::{Allocatable, Node};
pub use self::pod::Pod;
pub use self::quantity::Quantity;
pub use self::request::GpuRequest;
use self::usage::Usage;

pub const GIB: f64 = (1u64 << 30) as f64;

/// How long, and how many, ended pods are remembered: for the spend ledger, and so that their
/// reservations are not counted again.
const ENDED_RETENTION: TimeDelta = TimeDelta::minutes(10);
const MAX_ENDED: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Node,
    Claim,
    Template,
    ResourceSlice,
    Pod,
}

impl Kind {
    /// In the order in which they must first be listed: counting a pod needs the others.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Node, "Node"),
        (Self::Claim, "ResourceClaim"),
        (Self::Template, "ResourceClaimTemplate"),
        (Self::ResourceSlice, "ResourceSlice"),
        (Self::Pod, "Pod"),
    ];

    /// An object's identity. For a pod that is its UID, since a name can be reused at once.
    pub fn key(self, json: &Value) -> String {
        let field = |name: &str| json["metadata"][name].as_str().unwrap_or_default();
        match self {
            Self::Pod => field("uid").to_owned(),
            Self::Node | Self::ResourceSlice => field("name").to_owned(),
            Self::Claim | Self::Template => format!("{}/{}", field("namespace"), field("name")),
        }
    }
}

#[derive(Default)]
pub struct Inventory {
    pub settings: InventorySettings,
    pub nodes: BTreeMap<String, Node>,
    pub usage: Usage,
    pub pods: HashMap<String, Arc<GpuPod>>,
    /// Oldest first, each with the time that it ended.
    pub ended: VecDeque<(DateTime<Utc>, Arc<GpuPod>)>,
    ended_uids: HashSet<String>,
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
                    node.pods.clone().into_iter().for_each(|gpu_pod| self.recount(gpu_pod));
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
            Kind::Pod => {
                if let Some(gpu_pod) = self.take_pod(key) {
                    self.ended_uids.insert(gpu_pod.uid.clone());
                    self.ended.push_back((now, gpu_pod));
                }
                while let Some((at, old)) = self.ended.front()
                    && (now - *at > ENDED_RETENTION || self.ended.len() > MAX_ENDED)
                {
                    self.ended_uids.remove(&old.uid);
                    self.ended.pop_front();
                }
            }
        }
    }

    /// Removes the objects of this kind that a complete listing did not include.
    pub fn retain(&mut self, now: DateTime<Utc>, kind: Kind, listed: &HashSet<String>) {
        let known: Vec<&String> = match kind {
            Kind::Node => self.nodes.keys().collect(),
            Kind::Pod => self.pods.keys().collect(),
            Kind::ResourceSlice => self.slices.values().flat_map(HashMap::keys).collect(),
            Kind::Claim | Kind::Template => {
                self.claims.keys().filter(|key| key.0 == kind).map(|key| &key.1).collect()
            }
        };
        let gone: Vec<String> =
            known.into_iter().filter(|key| !listed.contains(*key)).cloned().collect();
        gone.iter().for_each(|key| self.remove(now, kind, key));
    }

    /// Counts again the pods that a change of nodes or claims may affect. Call it periodically.
    pub fn recount_pods(&mut self) {
        if std::mem::take(&mut self.needs_recount) {
            let affected = self.pods.values().filter(|gpu_pod| gpu_pod.recountable.is_some());
            affected.cloned().collect::<Vec<_>>().into_iter().for_each(|pod| self.recount(pod));
        }
    }

    /// Whether the pod is counted here, or was until lately.
    pub fn has_seen(&self, uid: &str) -> bool {
        self.pods.contains_key(uid) || self.ended_uids.contains(uid)
    }

    pub fn gpus(&self) -> f64 {
        self.nodes.values().filter(|node| !node.is_cordoned).map(Node::gpus).sum()
    }

    fn update_dra_devices(&mut self, name: &str) {
        let slices: Vec<&ResourceSlice> =
            self.slices.get(name).into_iter().flat_map(HashMap::values).collect();
        let allocatable = &mut self.nodes.entry(name.to_owned()).or_default().allocatable;
        allocatable.remove(DRA);
        allocatable.extend(ResourceSlice::combine(&slices).map(|gpu| (DRA.to_owned(), gpu)));
        self.slices.retain(|_, slices| !slices.is_empty());
    }
}
