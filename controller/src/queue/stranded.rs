//! Deletes a pod that we sent to a node which it cannot use. A pod's affinity cannot be widened, so
//! only its replacement can go elsewhere.

use std::time::Duration;

use chrono::TimeDelta;
use k8s_openapi::api::core::v1;
use kube::api::{DeleteParams, Preconditions};

use super::WRITE_TIMEOUT;
use crate::inventory::Pod;
use crate::inventory::pod::affinity::Constraints;
use crate::kube::Cluster;
use crate::policy::PolicyContext;

const INTERVAL: Duration = Duration::from_secs(5);
/// How long the scheduler is given, since the node may be about to have room.
const PATIENCE: TimeDelta = TimeDelta::seconds(30);
const MAX_DELETIONS: usize = 16;

/// The pods to delete now.
pub fn overdue(context: PolicyContext) -> Vec<Pod> {
    let inventory = context.inventory;
    // A Job counts a deletion as a failure, so its pod is left if it has nowhere else to go.
    let has_other_node = |pod: &Pod| {
        let (own, avoided) = (pod.only_node(), inventory.avoided_by(pod));
        let (units, constraints) = (inventory.request(pod).units, Constraints::before_pinning(pod));
        inventory.nodes.iter().any(|(name, node)| {
            Some(name) != own.as_ref()
                && avoided.is_none_or(|nodes| !nodes.contains(name))
                && node.offers(&units)
                && constraints.allow(name, node)
        })
    };
    let stranded = inventory.pods.values().filter_map(|pod| pod.stranded());
    let due = stranded.filter(|(since, pod)| {
        context.is_live()
            && context.now - *since > PATIENCE
            && pod.controller().is_some()
            && !pod.is_terminating()
            && (pod.job_uid().is_empty() || has_other_node(pod))
    });
    due.map(|(_, pod)| pod.clone()).take(MAX_DELETIONS).collect()
}

pub async fn run(cluster: &Cluster) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let pods = if cluster.is_leader() { cluster.with_context(overdue) } else { Vec::new() };
        for pod in pods {
            let (meta, node) = (&pod.metadata, pod.only_node());
            // The deletion fails if the pod has been bound meanwhile.
            let unchanged = Preconditions {
                uid: Some(meta.uid.clone()),
                resource_version: Some(meta.resource_version.clone()),
            };
            let params = DeleteParams::default().preconditions(unchanged);
            let api = cluster.api::<v1::Pod>(Some(&meta.namespace));
            let deleted =
                tokio::time::timeout(WRITE_TIMEOUT, api.delete(&meta.name, &params)).await;
            let (namespace, pod) = (&meta.namespace, &meta.name);
            match deleted.map_err(anyhow::Error::from).and_then(|reply| Ok(reply?)) {
                Ok(_) => {
                    tracing::info!(namespace, pod, node, "deleted, since it cannot use its node")
                }
                Err(error) => {
                    tracing::warn!(namespace, pod, node, %error, "it cannot use its node, and cannot be deleted")
                }
            }
        }
    }
}
