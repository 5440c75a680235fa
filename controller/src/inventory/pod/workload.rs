//! The workload that a pod belongs to.

use serde::{Deserialize, Serialize};

use super::{Owner, Pod};

const TEMPLATE_HASH: &str = "pod-template-hash";
/// Argo Rollouts' label for the same thing.
const ROLLOUT_HASH: &str = "rollouts-pod-template-hash";

/// A pod's place in its workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// As [`workload_key`] gives it.
    pub key: String,
    /// Which template it was made from, in a workload that runs old and new pods side by side.
    pub revision: Option<String>,
}

pub fn workload_key(namespace: &str, kind: &str, name: &str) -> String {
    format!("{namespace}/{kind}/{name}")
}

impl Pod {
    /// The owner that would replace it. A pod with none is bare.
    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    fn owner(&self) -> Option<&Owner> {
        self.controller().or(self.metadata.owner_references.first())
    }

    pub fn owner_kind(&self) -> Option<&str> {
        let kind = self.owner()?.kind.as_str();
        let has_hash = self.metadata.labels.contains_key(TEMPLATE_HASH);
        Some(if kind == "ReplicaSet" && has_hash { "Deployment" } else { kind })
    }

    fn revision(&self) -> Option<&String> {
        let labels = &self.metadata.labels;
        let hash = labels.get(TEMPLATE_HASH).or(labels.get(ROLLOUT_HASH));
        hash.filter(|_| self.owner().is_some_and(|owner| owner.kind == "ReplicaSet"))
    }

    /// The name that all pods of a workload share, through its rollouts.
    pub fn workload(&self) -> &str {
        let meta = &self.metadata;
        match self.owner() {
            Some(owner) => (self.revision())
                .and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'))
                .unwrap_or(&owner.name),
            None if meta.generate_name.is_empty() => &meta.name,
            None => &meta.generate_name,
        }
    }

    /// `None` for a bare pod.
    pub fn membership(&self) -> Option<Membership> {
        let kind = self.controller().and(self.owner_kind())?;
        let key = workload_key(&self.metadata.namespace, kind, self.workload());
        Some(Membership { key, revision: self.revision().cloned() })
    }

    /// Tells a Job from a later one of the same name. Empty for other kinds.
    pub fn job_uid(&self) -> &str {
        self.controller().filter(|owner| owner.kind == "Job").map_or("", |owner| &owner.uid)
    }
}
