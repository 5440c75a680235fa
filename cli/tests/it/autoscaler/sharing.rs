//! Several models on one pool of GPUs.

use super::site::{GPU, Site};
use crate::harness::*;

/// `giver` fills 3 of 4 GPUs, and then a surge comes to `taker`, of a higher priority. Each has a
/// minimum of 1.
async fn production_takes_all_but_the_minimum(giver: &Site<'_>, taker: &Site<'_>, limit: &str) {
    let least = || json!({"minReplicas": 1});
    let production =
        taker.model("production", json!({"priorityClassName": "high"}), 0.0, least()).await;
    taker.has_pods("production", 1, 0).await;
    let _trial =
        giver.model("trial", json!({"terminationGracePeriodSeconds": 300}), 50.0, least()).await;
    giver.stops_at("trial", 3, limit).await;
    giver.has_pods("trial", 3, 0).await;

    production.set(Some(500.0));
    let status = giver.stops_at("trial", 1, "GaveWay").await;
    let name = format!("{}/production", taker.namespace);
    assert_eq!(status["gaveWayTo"], json!([{"autoscaler": name, "from": 3}]));
    assert_eq!(status["decisions"][0]["reason"], "GaveWay");
    taker.stops_at("production", 1, "Draining").await;
    taker.stays_at("production", 1, 4).await;
    for pod in giver.has_pods("trial", 3, 0).await {
        if pod["metadata"]["deletionGracePeriodSeconds"] == 300 {
            giver
                .api()
                .call("DELETE", &giver.pod_path(&pod), &json!({"gracePeriodSeconds": 0}))
                .await;
        }
    }
    taker.has_pods("production", 3, 0).await;
    taker.stops_at("production", 3, limit).await;
    tokio::join!(taker.stays_at("production", 3, 6), giver.stays_at("trial", 1, 6));
    giver.has_pods("trial", 1, 0).await;
    assert!(!giver.has_event("Preempted").await && giver.has_event("GaveWay").await);

    production.set(Some(0.0));
    let status = giver.stops_at("trial", 3, limit).await;
    assert_eq!(status["gaveWayTo"], json!([]));
}

/// The namespace has a quota of 4.
pub async fn within_a_policy_s_quota(webhook: &Webhook) {
    let site = Site::new(webhook, "policy-quota").await;
    site.node(1, 16, json!({})).await;
    production_takes_all_but_the_minimum(&site, &site, "Quota").await;
}

pub async fn within_a_resource_quota(webhook: &Webhook) {
    let site = Site::new(webhook, "resource-quota").await;
    site.node(1, 16, json!({})).await;
    site.resource_quota(json!({"hard": {format!("requests.{GPU}"): 4}})).await;
    production_takes_all_but_the_minimum(&site, &site, "Quota").await;
}

pub async fn across_namespaces(webhook: &Webhook) {
    let site = Site::new(webhook, "research").await;
    site.node(1, 4, json!({})).await;
    production_takes_all_but_the_minimum(&site, &site.neighbour("serving").await, "FreeGpus").await;
}

pub async fn among_equals_gpus_go_where_requests_are_refused(webhook: &Webhook) {
    let site = Site::new(webhook, "equals").await;
    site.node(1, 4, json!({})).await;
    site.deploy("quiet", 4, site.pod_spec(1, json!({}))).await;
    site.has_pods("quiet", 4, 0).await;
    let _quiet = site.autoscale("quiet", 0.1, json!({"windows": {"scaleDown": "1h"}})).await;
    let _busy = site.model("busy", json!({}), 50.0, json!({})).await;
    site.has_pods("busy", 3, 0).await;
    site.has_pods("quiet", 1, 0).await;
    site.stays_at("busy", 3, 6).await;
}

pub async fn best_effort_work_gets_only_what_nobody_else_wants(webhook: &Webhook) {
    let site = Site::new(webhook, "best-effort").await;
    site.node(1, 4, json!({})).await;
    let chat = site
        .model("chat", json!({"priorityClassName": "low"}), 0.0, json!({"minReplicas": 1}))
        .await;
    site.has_pods("chat", 1, 0).await;
    let batch = site.model("batch", json!({"priorityClassName": "high"}), 0.0, json!({})).await;
    batch.set_backlog(1e6);
    site.has_pods("batch", 3, 0).await;
    chat.set(Some(50.0));
    site.has_pods("chat", 3, 0).await;
    site.stops_at("batch", 1, "GaveWay").await;
    site.stays_at("batch", 1, 6).await;
    assert!(!site.has_event("Preempted").await);
}

pub async fn a_wake_does_not_evict_a_minimum(webhook: &Webhook) {
    let site = Site::new(webhook, "minimums").await;
    site.node(1, 2, json!({})).await;
    let _least = site.model("least", json!({}), 0.0, json!({"minReplicas": 2})).await;
    site.has_pods("least", 2, 0).await;
    let (pod, pending) = (json!({"priorityClassName": "high"}), json!({"maxPendingPods": 2}));
    let _waking = site.model("waking", pod, 50.0, pending).await;
    let status = site.stops_at("waking", 0, "FreeGpus").await;
    assert!(status["conditions"].to_string().contains("could evict"), "{status:#}");
    site.stays_at("waking", 0, 10).await;
    assert!(!site.has_event("Preempted").await);
}

/// A host port lets only one of the taker's pods onto the node.
pub async fn gpus_go_back_when_the_taker_s_pods_cannot_be_scheduled(webhook: &Webhook) {
    let site = Site::new(webhook, "host-port").await;
    site.node(1, 4, json!({})).await;
    let mut pod = site.pod_spec(1, json!({"priorityClassName": "high"}));
    pod["containers"][0]["ports"] = json!([{"containerPort": 8000, "hostPort": 8000}]);
    site.deploy("taker", 1, pod).await;
    site.has_pods("taker", 1, 0).await;
    let _giver = site.model("giver", json!({}), 50.0, json!({})).await;
    site.has_pods("giver", 3, 0).await;
    let _taker = site.autoscale("taker", 50.0, json!({})).await;
    site.waits_until("taker", "a move", |it| it["status"]["replicas"].as_u64() > Some(1)).await;
    site.stops_at("taker", 1, "Unschedulable").await;
    site.has_pods("giver", 3, 0).await;
    site.stays_at("giver", 3, 6).await;
}
