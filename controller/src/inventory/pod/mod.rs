//! The parts of a pod that matter here. Patches are made on the raw JSON, never on these.

pub mod affinity;
pub mod resources;
pub mod workload;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use self::affinity::{Term, Toleration};
use super::Quantity;

pub type Labels = BTreeMap<String, String>;

/// The scheduling gate behind which pods wait for room.
pub const GATE: &str = "anteroom.dev/gpu";
/// The annotation that says why a pod is held.
pub const HELD_REASON: &str = "anteroom.dev/held";
/// The annotation that names the node on which a pod is expected to land.
pub const EXPECTED_NODE: &str = "anteroom.dev/node";

/// The annotation on the dry run by which the autoscaler learns what admission makes of a pod.
pub const PROBE: &str = "anteroom.dev/probe";

/// For a field that manifests and servers may give as null.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "or_default")]
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub owner_references: Vec<Owner>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    controller: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub ephemeral_containers: Vec<Container>,
    pub restart_policy: String,
    pub overhead: BTreeMap<String, Quantity>,
    pub node_name: String,
    pub node_selector: Labels,
    pub affinity: Value,
    pub tolerations: Vec<Toleration>,
    pub priority: i32,
    pub priority_class_name: String,
    pub preemption_policy: String,
    pub resource_claims: Vec<ClaimReference>,
    pub resources: Resources,
    pub scheduling_gates: Vec<Gate>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Gate {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub env_from: Vec<Value>,
    pub restart_policy: String,
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: String,
    pub value_from: Option<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: BTreeMap<String, Quantity>,
    pub requests: BTreeMap<String, Quantity>,
    pub claims: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimReference {
    pub name: String,
    pub resource_claim_name: Option<String>,
    pub resource_claim_template_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    conditions: Vec<Value>,
    nominated_node_name: Option<String>,
    container_statuses: Vec<Value>,
    init_container_statuses: Vec<Value>,
    /// The claims that were made from the pod's templates.
    pub resource_claim_statuses: Vec<ClaimReference>,
}

/// Where a pod's spec keeps its required node affinity.
pub const REQUIRED_TERMS: [&str; 4] = [
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
];

impl Pod {
    /// The error names the field that could not be read.
    pub fn read(json: &Value) -> Result<Self, String> {
        serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.spec.containers.iter().chain(&self.spec.init_containers)
    }

    /// Whether it waits behind our gate.
    pub fn is_held(&self) -> bool {
        self.spec.scheduling_gates.iter().any(|gate| gate.name == GATE)
    }

    /// Whether it waits behind any gate.
    pub fn is_gated(&self) -> bool {
        !self.spec.scheduling_gates.is_empty()
    }

    /// A gate of someone else's, such as Kueue's.
    pub fn foreign_gate(&self) -> Option<&str> {
        self.spec.scheduling_gates.iter().map(|gate| gate.name.as_str()).find(|name| *name != GATE)
    }

    /// The one node that it can run on, by `nodeName` or by its affinity.
    pub fn only_node(&self) -> Option<String> {
        if !self.spec.node_name.is_empty() {
            return Some(self.spec.node_name.clone());
        }
        let terms = self.required_terms();
        let name = terms.first()?.only_node()?;
        terms.iter().all(|term| term.only_node() == Some(name)).then(|| name.to_owned())
    }

    /// The node that it is on, must go to, or was sent towards and has not failed to reach.
    pub fn expected_node(&self) -> Option<String> {
        let preferred = self.metadata.annotations.get(EXPECTED_NODE);
        self.only_node().or(preferred.filter(|_| !self.is_unschedulable()).cloned())
    }

    /// Whether we tied it to one node, and the scheduler cannot put it there.
    pub fn is_stranded(&self) -> bool {
        let chosen = self.metadata.annotations.get(EXPECTED_NODE);
        self.spec.node_name.is_empty()
            && self.is_unschedulable()
            && chosen.is_some()
            && chosen == self.only_node().as_ref()
    }

    /// Whether it must run on one particular node.
    pub fn is_pinned(&self) -> bool {
        !self.spec.node_name.is_empty()
            || self.owner_kind() == Some("DaemonSet")
            || self.metadata.annotations.contains_key("kubernetes.io/config.mirror")
    }

    pub fn required_terms(&self) -> Vec<Term> {
        let terms =
            REQUIRED_TERMS[1..].iter().fold(&self.spec.affinity, |value, name| &value[name]);
        Vec::deserialize(terms).unwrap_or_default()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn condition(&self, kind: &str) -> &Value {
        let found = self.status.conditions.iter().find(|condition| condition["type"] == kind);
        found.unwrap_or(&Value::Null)
    }

    /// When it was bound to its node, or failing that, created.
    pub fn scheduled_at(&self) -> Option<DateTime<Utc>> {
        let scheduled = self.condition("PodScheduled")["lastTransitionTime"].as_str();
        scheduled.or(self.metadata.creation_timestamp.as_deref())?.parse().ok()
    }

    /// The scheduler has found no node for it, and is not preempting other pods to free one.
    pub fn is_unschedulable(&self) -> bool {
        self.condition("PodScheduled")["status"] == "False"
            && self.condition("PodScheduled")["reason"] != "SchedulingGated"
            && self.status.nominated_node_name.is_none()
    }

    /// When its last container stopped, by its status.
    pub fn finished_at(&self) -> Option<DateTime<Utc>> {
        let all = self.status.container_statuses.iter().chain(&self.status.init_container_statuses);
        let times = all.filter_map(|one| one["state"]["terminated"]["finishedAt"].as_str());
        times.filter_map(|time| time.parse().ok()).max()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready")["status"] == "True" && !self.is_terminating()
    }

    /// A number that grows whenever one of its containers is killed for memory.
    pub fn latest_oom_kill(&self) -> Option<u64> {
        let of = |status: &Value| {
            let killed = |state: &str| status[state]["terminated"]["reason"] == "OOMKilled";
            let restarts = status["restartCount"].as_u64().unwrap_or(0);
            if killed("state") {
                Some(restarts + 1)
            } else {
                killed("lastState").then_some(restarts)
            }
        };
        self.status.container_statuses.iter().filter_map(of).reduce(|a, b| a + b)
    }
}
