//! Writes on each node which tenant used it last and which may use it, and removes its reset marker
//! whenever it is in use.

use std::sync::Arc;
use std::time::Duration;

use anteroom_config::policy::Policy;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::Cluster;
use crate::inventory;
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
        nodes.filter_map(|(name, node)| Some((name.clone(), step(policy, node)?))).collect()
    })
}

fn step(policy: &Policy, node: &inventory::Node) -> Option<Step> {
    let tenant = tenant_of_node(policy, node);
    let label = tenant.map(label_value);
    let is_in_use = node.pods.iter().any(|pod| !pod.units.is_empty());
    Some(match &node.unrecorded_namespace {
        Some(_) if node.is_reset || node.last_tenant.as_deref() != tenant => {
            Step::Write(json!({"metadata": {
                "labels": {TENANT_LABEL: label, RESET_MARKER: null}, "annotations": {LAST_TENANT: tenant, RESET_MARKER: null},
            }}))
        }
        Some(namespace) => Step::Recorded(namespace.clone()),
        // GPUs that are in use cannot have been reset.
        None if node.is_reset && is_in_use => Step::Write(json!({"metadata": {
            "labels": {RESET_MARKER: null}, "annotations": {RESET_MARKER: null},
        }})),
        None if node.labels.get(TENANT_LABEL) == label.as_ref() => return None,
        None => Step::Write(json!({"metadata": {"labels": {TENANT_LABEL: label}}})),
    })
}

#[test]
fn a_reset_marker_that_is_set_under_a_running_pod_is_removed() {
    use crate::inventory::{Inventory, Kind};
    use crate::policy::tests::{gpus, pod, policy};
    let (mut inventory, now) = (Inventory::default(), chrono::Utc::now());
    let mut node = json!({"metadata": {"name": "a", "labels": {RESET_MARKER: "true"}, "annotations": {LAST_TENANT: "n"}}});
    inventory.apply(now, Kind::Node, &node).unwrap();
    let policy = policy(json!({"tenantIsolation": true}));
    assert!(step(&policy, &inventory.nodes["a"]).is_none());
    inventory
        .apply(now, Kind::Pod, &pod("p", json!({"nodeName": "a", "containers": [gpus(1)]})))
        .unwrap();
    inventory.nodes.get_mut("a").unwrap().unrecorded_namespace = None;
    let Some(Step::Write(patch)) = step(&policy, &inventory.nodes["a"]) else { panic!("it stays") };
    json_patch::merge(&mut node, &patch);
    assert_eq!(
        node["metadata"],
        json!({"name": "a", "labels": {}, "annotations": {LAST_TENANT: "n"}})
    );
}
