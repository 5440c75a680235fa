//! The workload that a pod belongs to.

use serde::{Deserialize, Serialize};

use super::{Owner, Pod};

const TEMPLATE_HASH: &str = "pod-template-hash";
/// Argo Rollouts' label for the same thing.
const ROLLOUT_HASH: &str = "rollouts-pod-template-hash";

const JOB_SET_ATTEMPT: &str = "jobset.sigs.k8s.io/restart-attempt";
/// Kinds that make other workloads, each with the label that names it on their pods.
const PARENT_LABELS: [(&str, &str); 3] = [
    ("LeaderWorkerSet", "leaderworkerset.sigs.k8s.io/name"),
    ("JobSet", "jobset.sigs.k8s.io/jobset-name"),
    ("InferenceService", "serving.kserve.io/inferenceservice"),
];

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

    /// The keys of the objects that may have made its workload.
    pub fn parents(&self) -> Vec<String> {
        let labels = &self.metadata.labels;
        let labelled =
            PARENT_LABELS.iter().filter_map(|(kind, label)| Some((*kind, &**labels.get(*label)?)));
        // These name what they make after themselves, with a suffix.
        let by_name = match (self.owner_kind(), self.workload().rsplit_once('-')) {
            (Some("Job"), Some((name, minute))) if minute.parse::<u64>().is_ok() => {
                vec![("CronJob", name)]
            }
            (Some("RayCluster"), Some((name, _))) => {
                let name = name.trim_end_matches("-raycluster");
                vec![("RayJob", name), ("RayService", name)]
            }
            _ => Vec::new(),
        };
        let all = labelled.chain(by_name);
        all.map(|(kind, name)| workload_key(&self.metadata.namespace, kind, name)).collect()
    }

    /// What it has in common with the pod that would replace it. A StatefulSet's pods each have
    /// their own, as they have their own volumes.
    pub fn lineage(&self) -> Option<String> {
        let key = self.membership()?.key;
        Some(match self.owner_kind() {
            Some("StatefulSet") => format!("{key}/{}", self.metadata.name),
            _ => key,
        })
    }

    /// Whether it will end by itself, as a Job's pod does.
    pub fn runs_to_completion(&self) -> bool {
        !self.job_uid().is_empty() || matches!(&*self.spec.restart_policy, "Never" | "OnFailure")
    }

    /// Whether a JobSet made its Job again, in place of one of the same name.
    pub fn is_restart(&self) -> bool {
        self.metadata.labels.get(JOB_SET_ATTEMPT).is_some_and(|attempt| attempt != "0")
    }

    /// Tells a Job from a later one of the same name. Empty for other kinds.
    pub fn job_uid(&self) -> &str {
        self.controller().filter(|owner| owner.kind == "Job").map_or("", |owner| &owner.uid)
    }
}
