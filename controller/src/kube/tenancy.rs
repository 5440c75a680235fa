//! Writes on each node which tenant used it last, and removes its reset marker at the next use.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::Cluster;
use crate::inventory::node::{LAST_TENANT, RESET_MARKER};

const INTERVAL: Duration = Duration::from_millis(500);
/// For a node that several tenants have used since its last reset. No tenant is called this.
const MIXED_TENANTS: &str = "*";

pub async fn run(cluster: Arc<Cluster>) {
    let nodes = cluster.api::<Node>(None);
    loop {
        tokio::time::sleep(INTERVAL).await;
        for (name, namespace, tenant) in unrecorded(&cluster) {
            if let Some(tenant) = tenant {
                let patch = json!({"metadata": {"labels": {RESET_MARKER: null}, "annotations": {LAST_TENANT: tenant, RESET_MARKER: null}}});
                if let Err(error) =
                    nodes.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await
                {
                    tracing::warn!(node = name, %error, "its last tenant cannot be recorded");
                    tokio::time::sleep(10 * INTERVAL).await;
                    break;
                }
            } else if let Some(node) = cluster.cache.write().inventory.nodes.get_mut(&name) {
                // The watch now shows the annotation, so the inventory no longer needs this note.
                node.unrecorded_namespace.take_if(|current| *current == namespace);
            }
        }
    }
}

/// Each node with an unrecorded namespace: its name, that namespace, and the tenant to write, if any.
fn unrecorded(cluster: &Cluster) -> Vec<(String, String, Option<String>)> {
    let cache = cluster.cache.read();
    let Some(policy) = cache.policies.values().find(|policy| policy.tenant_isolation) else {
        return Vec::new();
    };
    let nodes = cache.inventory.nodes.iter().filter(|(_, node)| node.exists);
    let used = nodes.filter_map(|(name, node)| {
        let namespace = node.unrecorded_namespace.as_ref()?;
        let tenant = policy.tenant_of(namespace);
        let last = node.last_tenant.as_deref().filter(|_| !node.is_reset);
        let present = node.pods.iter().map(|pod| policy.tenant_of(&pod.namespace));
        let is_alone = present.chain(last).all(|other| other == tenant);
        let tenant = if is_alone { tenant } else { MIXED_TENANTS };
        Some((name.clone(), namespace.clone(), (last != Some(tenant)).then(|| tenant.to_owned())))
    });
    used.collect()
}
