//! The parts of a pod that matter here. Patches are made on the raw JSON, never on these.

pub mod affinity;
pub mod resources;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use self::affinity::{Term, Toleration};
use super::Quantity;

pub type Labels = BTreeMap<String, String>;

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
    pub labels: Labels,
    pub annotations: Labels,
    pub owner_references: Vec<Owner>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub overhead: BTreeMap<String, Quantity>,
    pub node_name: String,
    pub node_selector: Labels,
    affinity: Value,
    pub tolerations: Vec<Toleration>,
    pub priority: i32,
    pub priority_class_name: String,
    pub preemption_policy: String,
    pub resource_claims: Vec<ClaimReference>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub image: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub restart_policy: String,
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: String,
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

    pub fn owner_kind(&self) -> Option<&str> {
        let kind = self.metadata.owner_references.first()?.kind.as_str();
        let has_hash = self.metadata.labels.contains_key("pod-template-hash");
        Some(if kind == "ReplicaSet" && has_hash { "Deployment" } else { kind })
    }

    /// The name that all pods of a workload share, through its rollouts.
    pub fn workload(&self) -> &str {
        let meta = &self.metadata;
        match meta.owner_references.first() {
            Some(owner) => {
                let hash = meta.labels.get("pod-template-hash");
                hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'))
                    .unwrap_or(&owner.name)
            }
            None if meta.generate_name.is_empty() => &meta.name,
            None => &meta.generate_name,
        }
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
            && self.status.nominated_node_name.is_none()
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
