//! Writes on each node which tenant used it last, and takes away a reset marker once it is used.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::inventory::node::{LAST_TENANT, RESET_MARKER};
use crate::state::Controller;

const INTERVAL: Duration = Duration::from_millis(500);
/// For a node that several tenants have used since its last reset. No tenant is called this.
const SEVERAL: &str = "*";

pub async fn keep(controller: Arc<Controller>) {
    let nodes = Api::<Node>::all(controller.client.clone());
    loop {
        tokio::time::sleep(INTERVAL).await;
        for (name, newcomer, tenant) in unrecorded(&controller) {
            if let Some(tenant) = tenant {
                let patch = json!({"metadata": {"labels": {RESET_MARKER: null}, "annotations": {LAST_TENANT: tenant, RESET_MARKER: null}}});
                if let Err(error) =
                    nodes.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await
                {
                    tracing::warn!(node = name, %error, "its last tenant cannot be recorded");
                    tokio::time::sleep(10 * INTERVAL).await;
                    break;
                }
            } else if let Some(node) = controller.view.write().inventory.nodes.get_mut(&name) {
                // Only now that the watch has shown it on the node.
                node.newcomer.take_if(|namespace| *namespace == newcomer);
            }
        }
    }
}

/// Each node with a newcomer, that pod's namespace, and what is still to be written on it.
fn unrecorded(controller: &Controller) -> Vec<(String, String, Option<String>)> {
    let view = controller.view.read();
    let Some(policy) = view.policies.values().find(|policy| policy.tenant_isolation) else {
        return Vec::new();
    };
    let used =
        view.inventory.nodes.iter().filter(|(_, node)| node.exists).filter_map(|(name, node)| {
            let newcomer = node.newcomer.as_ref()?;
            let (tenant, last) = (
                policy.tenant_of(newcomer),
                node.last_tenant.as_deref().filter(|_| !node.is_reset),
            );
            let mut others =
                node.residents.iter().map(|holder| policy.tenant_of(&holder.namespace)).chain(last);
            let tenant = if others.all(|other| other == tenant) { tenant } else { SEVERAL };
            Some((
                name.clone(),
                newcomer.clone(),
                (last != Some(tenant)).then(|| tenant.to_owned()),
            ))
        });
    used.collect()
}
