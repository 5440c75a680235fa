//! Writes on each node which tenant used it last and which may use it, and removes its reset marker
//! at the next use.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::Cluster;
use crate::inventory::node::{LAST_TENANT, RESET_MARKER, TENANT_LABEL};
use crate::policy::isolation::{label_value, tenant_of_node};

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(5);

enum Step {
    Write(Value),
    /// The watch now shows this namespace's use, so the inventory no longer needs its own note.
    Recorded(String),
}

pub async fn run(cluster: Arc<Cluster>) {
    let nodes = cluster.api::<Node>(None);
    loop {
        tokio::time::sleep(INTERVAL).await;
        for (name, step) in steps(&cluster) {
            match step {
                Step::Write(patch) => {
                    if let Err(error) =
                        nodes.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await
                    {
                        tracing::warn!(node = name, %error, "its tenant cannot be recorded");
                        tokio::time::sleep(RETRY).await;
                        break;
                    }
                }
                Step::Recorded(namespace) => {
                    if let Some(node) = cluster.cache.write().inventory.nodes.get_mut(&name) {
                        node.unrecorded_namespace.take_if(|current| *current == namespace);
                    }
                }
            }
        }
    }
}

fn steps(cluster: &Cluster) -> Vec<(String, Step)> {
    cluster.with_context(|context| {
        let policy = context.policies.values().find(|policy| policy.tenant_isolation);
        let Some(policy) = policy.filter(|_| context.is_live()) else { return Vec::new() };
        let nodes = context.inventory.nodes.iter().filter(|(_, node)| node.exists);
        let each = nodes.filter_map(|(name, node)| {
            let tenant = tenant_of_node(policy, node);
            let label = tenant.map(label_value);
            let step = match &node.unrecorded_namespace {
                Some(_) if node.is_reset || node.last_tenant.as_deref() != tenant => Step::Write(json!({"metadata": {
                    "labels": {TENANT_LABEL: label, RESET_MARKER: null}, "annotations": {LAST_TENANT: tenant, RESET_MARKER: null},
                }})),
                Some(namespace) => Step::Recorded(namespace.clone()),
                None if node.labels.get(TENANT_LABEL) == label.as_ref() => return None,
                None => Step::Write(json!({"metadata": {"labels": {TENANT_LABEL: label}}})),
            };
            Some((name.clone(), step))
        });
        each.collect()
    })
}
