//! One view of the cluster's GPUs and who holds them. It does no I/O: it is given objects.

mod dra;
pub mod node;
mod tally;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anteroom_config::policy::{InventorySettings, Policy};
use chrono::{DateTime, TimeDelta, Utc};
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use self::dra::{Claim, Slice};
use self::node::DRA;
pub use self::node::Node;
pub use self::tally::Tally;
use crate::pod::affinity::Constraints;
use crate::pod::{Pod, Spec};
use crate::vram::Serving;

/// How long, and how many, ended pods are remembered: for the spend ledger, and so that their
/// reservations are not counted again.
const ENDED_MEMORY: TimeDelta = TimeDelta::minutes(10);
const MAX_ENDED: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Node,
    Claim,
    Template,
    Slice,
    Pod,
}

impl Kind {
    /// In the order in which they must first be read.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Node, "Node"),
        (Self::Claim, "ResourceClaim"),
        (Self::Template, "ResourceClaimTemplate"),
        (Self::Slice, "ResourceSlice"),
        (Self::Pod, "Pod"),
    ];

    /// Pods go by UID, since a name can be used again at once.
    pub fn key(self, json: &Value) -> String {
        let field = |name: &str| json["metadata"][name].as_str().unwrap_or_default();
        match self {
            Self::Pod => field("uid").to_owned(),
            Self::Node | Self::Slice => field("name").to_owned(),
            Self::Claim | Self::Template => format!("{}/{}", field("namespace"), field("name")),
        }
    }
}

/// What a pod asks for.
#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub units: BTreeMap<String, f64>,
    /// Physical GPUs in claims made from templates.
    pub claimed_gpus: f64,
    /// Named claims, which count once however many pods use them.
    pub shared_claims: Vec<(String, f64)>,
    pub classes: Vec<String>,
    /// Claims and templates that do not exist yet.
    pub missing: Vec<String>,
}

/// A pod that holds GPUs, or is waiting for them.
#[derive(Clone, Debug)]
pub struct Holder {
    pub uid: String,
    pub namespace: String,
    pub node: Option<String>,
    pub priority: i32,
    pub serving: Serving,
    pub units: BTreeMap<String, f64>,
    pub own_gpus: f64,
    pub shared_claims: Vec<(String, f64)>,
    pub is_terminating: bool,
    /// When it was bound to its node.
    pub since: DateTime<Utc>,
    oom_kill: Option<u64>,
    /// The scheduler has passed it over, and is not making room for it.
    is_stuck: bool,
    /// Kept only where its count can change without the pod changing: while it is unbound, or
    /// if it has claims.
    unsettled: Option<Arc<Pod>>,
}

impl Holder {
    /// The pod, if it is about to be given a node.
    pub fn awaiting_node(&self) -> Option<&Pod> {
        self.unsettled
            .as_deref()
            .filter(|_| self.node.is_none() && !self.is_stuck && !self.is_terminating)
    }
}

#[derive(Default)]
pub struct Inventory {
    pub settings: InventorySettings,
    pub nodes: BTreeMap<String, Node>,
    pub tally: Tally,
    pub holders: HashMap<String, Arc<Holder>>,
    /// Oldest first, each with the time that it ended.
    pub ended: VecDeque<(DateTime<Utc>, Arc<Holder>)>,
    ended_uids: HashSet<String>,
    claims: HashMap<(Kind, String), Claim>,
    /// By node, then name.
    slices: HashMap<String, HashMap<String, Slice>>,
    /// By namespace, since the controller started.
    pub oom_kills: BTreeMap<String, u64>,
    has_changed_under_pods: bool,
}

impl Inventory {
    /// Those of the first policy that has any.
    pub fn settings_of(policies: &BTreeMap<String, Policy>) -> InventorySettings {
        let mut all = policies.values().map(|policy| &policy.inventory);
        all.find(|own| **own != InventorySettings::default()).cloned().unwrap_or_default()
    }

    pub fn new(settings: InventorySettings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn apply(&mut self, now: DateTime<Utc>, kind: Kind, json: &Value) {
        let key = kind.key(json);
        match kind {
            Kind::Node => {
                let node = self.nodes.entry(key.clone()).or_default();
                let before = node.offers.clone();
                node.describe(json, &self.settings);
                if node.offers != before {
                    self.has_changed_under_pods = true;
                    node.residents.clone().into_iter().for_each(|holder| self.recount(holder));
                }
            }
            Kind::Claim | Kind::Template => {
                let claim = Claim::read(json, &self.settings);
                self.has_changed_under_pods |=
                    self.claims.insert((kind, key), claim.clone()) != Some(claim);
            }
            Kind::Slice => {
                if let Some(slice) = Slice::read(json, &self.settings) {
                    let node = slice.node.clone();
                    self.slices.entry(node.clone()).or_default().insert(key, slice);
                    self.offer_slices(&node);
                }
            }
            Kind::Pod => {
                if let Ok(pod) = Pod::read(json) {
                    self.apply_pod(now, pod, json);
                }
            }
        }
    }

    pub fn remove(&mut self, now: DateTime<Utc>, kind: Kind, key: &str) {
        match kind {
            Kind::Node => {
                if let Some(node) = self.nodes.remove(key).filter(|node| !node.residents.is_empty())
                {
                    self.nodes.insert(
                        key.to_owned(),
                        Node { residents: node.residents, ..Node::default() },
                    );
                }
            }
            Kind::Claim | Kind::Template => _ = self.claims.remove(&(kind, key.to_owned())),
            Kind::Slice => {
                if let Some(node) = self
                    .slices
                    .iter_mut()
                    .find_map(|(node, slices)| slices.remove(key).map(|_| node.clone()))
                {
                    self.offer_slices(&node);
                }
            }
            Kind::Pod => {
                if let Some(holder) = self.take_holder(key) {
                    self.ended_uids.insert(holder.uid.clone());
                    self.ended.push_back((now, holder));
                }
                while let Some((_, old)) = self
                    .ended
                    .front()
                    .filter(|(at, _)| now - *at > ENDED_MEMORY || self.ended.len() > MAX_ENDED)
                {
                    self.ended_uids.remove(&old.uid);
                    self.ended.pop_front();
                }
            }
        }
    }

    /// After a fresh listing, drops what it did not include.
    pub fn retain(&mut self, now: DateTime<Utc>, kind: Kind, listed: &HashSet<String>) {
        let known: Vec<&String> = match kind {
            Kind::Node => self.nodes.keys().collect(),
            Kind::Pod => self.holders.keys().collect(),
            Kind::Slice => self.slices.values().flat_map(HashMap::keys).collect(),
            Kind::Claim | Kind::Template => {
                self.claims.keys().filter(|key| key.0 == kind).map(|key| &key.1).collect()
            }
        };
        let gone: Vec<String> =
            known.into_iter().filter(|key| !listed.contains(*key)).cloned().collect();
        gone.iter().for_each(|key| self.remove(now, kind, key));
    }

    /// Counts again the pods that a change of nodes or claims may affect. Call now and then.
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.has_changed_under_pods) {
            let unsettled: Vec<_> = self
                .holders
                .values()
                .filter(|holder| holder.unsettled.is_some())
                .cloned()
                .collect();
            unsettled.into_iter().for_each(|holder| self.recount(holder));
        }
    }

    /// Whether the pod is counted here, or was until lately.
    pub fn has_seen(&self, uid: &str) -> bool {
        self.holders.contains_key(uid) || self.ended_uids.contains(uid)
    }

    pub fn gpus(&self) -> f64 {
        self.nodes.values().filter(|node| !node.is_cordoned).map(Node::gpus).sum()
    }

    /// The nodes that a pod could be given if they were empty.
    pub fn candidates<'a>(
        &'a self,
        pod: &Pod,
        units: &BTreeMap<String, f64>,
    ) -> Vec<(&'a str, &'a Node)> {
        let (constraints, is_bound) = (Constraints::of(pod), !pod.spec.node_name.is_empty());
        let suits = |(name, node): &(&String, &Node)| {
            let has = |(resource, units): (&String, &f64)| {
                node.offers.get(resource).is_some_and(|offer| offer.units >= *units)
            };
            constraints.may_allow(&node.hostname)
                && node.exists
                && (is_bound || !node.is_cordoned)
                && units.iter().all(has)
                && constraints.allow(name, &node.labels, &node.taints)
        };
        match self.nodes.get_key_value(&pod.spec.node_name) {
            Some(bound) => Some(bound)
                .filter(suits)
                .map(|(name, node)| (name.as_str(), node))
                .into_iter()
                .collect(),
            None => {
                self.nodes.iter().filter(suits).map(|(name, node)| (name.as_str(), node)).collect()
            }
        }
    }

    pub fn ask(&self, pod: &Pod) -> Ask {
        let mut ask = Ask { units: pod.gpu_units(&self.settings), ..Ask::default() };
        self.add_claims(&mut ask, &pod.metadata.namespace, &pod.spec);
        ask
    }

    /// The physical GPUs in so many units. A unit is a different part of a GPU on different nodes,
    /// and counts as the most that it is on any of `nodes`.
    pub fn physical<'a>(
        &self,
        units: &BTreeMap<String, f64>,
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> f64 {
        let each = |resource: &String| {
            let whole = crate::pod::demand::fraction(resource, &self.settings)?;
            let mut offered = nodes
                .clone()
                .filter_map(|node| node.offers.get(resource))
                .map(|offer| offer.fraction);
            let most = offered.try_fold(None, |most: Option<f64>, part| {
                (part < whole).then_some(Some(most.map_or(part, |most| most.max(part))))
            });
            Some(most.flatten().unwrap_or(whole))
        };
        units.iter().filter_map(|(resource, units)| Some(units * each(resource)?)).sum()
    }

    /// What a pod holds apart from named claims.
    fn own_gpus(&self, pod: &Pod, ask: &Ask) -> f64 {
        let candidates = self.candidates(pod, &ask.units);
        self.physical(&ask.units, candidates.iter().map(|candidate| candidate.1)) + ask.claimed_gpus
    }

    fn add_claims(&self, ask: &mut Ask, namespace: &str, spec: &Spec) {
        for reference in &spec.resource_claims {
            let named = reference.resource_claim_name.as_ref().map(|name| (Kind::Claim, name));
            let Some((kind, name)) = named.or(reference
                .resource_claim_template_name
                .as_ref()
                .map(|name| (Kind::Template, name)))
            else {
                continue;
            };
            let key = (kind, format!("{namespace}/{name}"));
            let Some(claim) = self.claims.get(&key) else {
                ask.missing.push(name.clone());
                continue;
            };
            ask.classes.extend(claim.classes.iter().cloned());
            if claim.devices > 0.0 {
                *ask.units.entry(DRA.to_owned()).or_default() += claim.devices;
                match kind {
                    Kind::Claim => ask.shared_claims.push((key.1, claim.gpus)),
                    _ => ask.claimed_gpus += claim.gpus,
                }
            }
        }
    }

    fn apply_pod(&mut self, now: DateTime<Utc>, pod: Pod, json: &Value) {
        let (meta, ask) = (&pod.metadata, self.ask(&pod));
        if ask.units.is_empty() && ask.missing.is_empty() {
            return;
        }
        let (oom_kill, before) = (pod.latest_oom_kill(), self.holders.get(&meta.uid));
        if before.is_some_and(|before| oom_kill > before.oom_kill) {
            *self.oom_kills.entry(meta.namespace.clone()).or_default() += 1;
        }
        if pod.has_ended() {
            return self.remove(now, Kind::Pod, &meta.uid);
        }
        let scheduled = json["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|condition| condition["type"] == "PodScheduled");
        let since = scheduled
            .and_then(|condition| condition["lastTransitionTime"].as_str())
            .or(json["metadata"]["creationTimestamp"].as_str());
        let node = Some(pod.spec.node_name.clone()).filter(|name| !name.is_empty());
        if let Some(name) =
            node.as_ref().filter(|_| before.is_none_or(|before| before.node.is_none()))
        {
            self.nodes.entry(name.clone()).or_default().newcomer = Some(meta.namespace.clone());
        }
        let holder = Holder {
            uid: meta.uid.clone(),
            namespace: meta.namespace.clone(),
            priority: pod.spec.priority,
            serving: Serving::of(&pod, &self.settings),
            own_gpus: self.own_gpus(&pod, &ask),
            units: ask.units,
            shared_claims: ask.shared_claims,
            is_terminating: meta.deletion_timestamp.is_some(),
            since: since.and_then(|time| time.parse().ok()).unwrap_or(now),
            oom_kill,
            is_stuck: scheduled.is_some_and(|condition| condition["status"] == "False")
                && json["status"]["nominatedNodeName"].is_null(),
            unsettled: (node.is_none() || !pod.spec.resource_claims.is_empty())
                .then(|| Arc::new(pod)),
            node,
        };
        self.put_holder(holder);
    }

    fn recount(&mut self, holder: Arc<Holder>) {
        let mut holder = Arc::unwrap_or_clone(holder);
        match holder.unsettled.as_ref().map(|pod| (pod, self.ask(pod))) {
            Some((pod, ask)) => {
                holder.own_gpus = self.own_gpus(pod, &ask);
                (holder.units, holder.shared_claims) = (ask.units, ask.shared_claims);
            }
            None => {
                holder.own_gpus = self.physical(
                    &holder.units,
                    holder.node.iter().filter_map(|name| self.nodes.get(name)),
                )
            }
        }
        self.put_holder(holder);
    }

    fn put_holder(&mut self, holder: Holder) {
        self.take_holder(&holder.uid);
        let holder = Arc::new(holder);
        self.tally.add(&holder);
        if let Some(name) = &holder.node {
            let residents = &mut self.nodes.entry(name.clone()).or_default().residents;
            residents.insert(
                residents.partition_point(|other| {
                    (other.since, &other.uid) < (holder.since, &holder.uid)
                }),
                holder.clone(),
            );
        }
        self.holders.insert(holder.uid.clone(), holder);
    }

    fn take_holder(&mut self, uid: &str) -> Option<Arc<Holder>> {
        let holder = self.holders.remove(uid)?;
        self.tally.subtract(&holder);
        if let Some((name, node)) =
            holder.node.as_ref().and_then(|name| Some((name, self.nodes.get_mut(name)?)))
        {
            node.residents.retain(|other| other.uid != uid);
            if !node.exists && node.residents.is_empty() && node.offers.is_empty() {
                self.nodes.remove(name);
            }
        }
        Some(holder)
    }

    fn offer_slices(&mut self, name: &str) {
        let slices: Vec<&Slice> =
            self.slices.get(name).into_iter().flat_map(HashMap::values).collect();
        let offers = &mut self.nodes.entry(name.to_owned()).or_default().offers;
        offers.remove(DRA);
        offers.extend(Slice::offer(&slices).map(|offer| (DRA.to_owned(), offer)));
        self.slices.retain(|_, slices| !slices.is_empty());
    }
}
