//! It counts the pod that will really be made.

use axum::Json;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::site::{GPU, Site, make_ready, object};
use crate::harness::*;

pub async fn admission_adds_tolerations_and_a_runtime_class_s_nodes(webhook: &Webhook) {
    let site = Site::new(webhook, "tainted").await;
    let taints = [GPU, "sandbox"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
    site.node(
        1,
        3,
        json!({"metadata": {"labels": {"runtime": "kata"}}, "spec": {"taints": taints}}),
    )
    .await;
    site.node(2, 8, json!({})).await;
    let scheduling = json!({"nodeSelector": {"runtime": "kata"}, "tolerations": [{"key": "sandbox", "operator": "Exists"}]});
    let class = json!({"handler": "kata", "scheduling": scheduling});
    site.create_global(object("node.k8s.io/v1", "RuntimeClass", "kata", class)).await;
    let _signals = site.model("x", json!({"runtimeClassName": "kata"}), 50.0, json!({})).await;
    site.stops_at("x", 3, "FreeGpus").await;
    site.has_pods("x", 3, 0).await;
    assert!(!site.has_event("FailedScheduling").await);
}

pub async fn defaults_and_sidecars_count_against_a_scoped_quota(webhook: &Webhook) {
    let site = Site::new(webhook, "sidecars").await;
    site.node(1, 8, json!({})).await;
    let inject = async |Json(review): Json<Value>| {
        let patch = json!([{"op": "add", "path": "/spec/containers/-", "value": {"name": "proxy", "image": "proxy"}}]);
        let patch = BASE64_STANDARD.encode(patch.to_string());
        let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        Json(
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
        )
    };
    let (port, authority) = serve_tls(axum::Router::new().fallback(inject)).await;
    let hook = json!({
        "name": "mesh.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://127.0.0.1:{port}"), "caBundle": authority},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": site.namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    });
    let version = "admissionregistration.k8s.io/v1";
    site.create_global(object(
        version,
        "MutatingWebhookConfiguration",
        "mesh",
        json!({"webhooks": [hook]}),
    ))
    .await;
    let limits = json!({"spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": 2}}]}});
    site.create(object("v1", "LimitRange", "defaults", limits)).await;
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["high"]});
    site.resource_quota(
        json!({"hard": {"requests.cpu": 13}, "scopeSelector": {"matchExpressions": [scope]}}),
    )
    .await;
    eventually("the sidecar and its default", async || {
        let pod = webhook.dry_run(site.namespace, gpu_pod(1, json!({}))).await.ok()?;
        (pod["spec"]["containers"][1]["resources"]["requests"]["cpu"] == "2").then_some(())
    })
    .await;
    let _signals = site.model("x", json!({"priorityClassName": "high"}), 50.0, json!({})).await;
    site.stops_at("x", 3, "Quota").await;
    site.has_pods("x", 3, 0).await;
    site.stays_at("x", 3, 3).await;
}

/// The policy gives each pod a memory limit of 10Gi.
pub async fn our_own_mutations_count(webhook: &Webhook) {
    let site = Site::new(webhook, "mutated").await;
    site.node(1, 8, json!({})).await;
    site.resource_quota(json!({"hard": {"limits.memory": "25Gi"}})).await;
    let _signals = site.model("x", json!({}), 50.0, json!({})).await;
    let status = site.stops_at("x", 2, "Quota").await;
    assert!(status["conditions"].to_string().contains("allows 25Gi of"), "{status:#}");
    site.has_pods("x", 2, 0).await;
}

pub async fn claims_count_against_devices_and_their_quota(webhook: &Webhook) {
    let (site, version, driver) =
        (Site::new(webhook, "claims").await, "resource.k8s.io/v1", "gpu.nvidia.com");
    let node = site.node(1, 0, json!({})).await;
    let devices: Value = (0..7).map(|at| json!({"name": format!("gpu-{at}")})).collect();
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let slice =
        json!({"spec": {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}});
    site.create_global(object(version, "ResourceSlice", "gpus", slice)).await;
    site.create_global(object(version, "DeviceClass", driver, json!({"spec": {}}))).await;
    let request = json!({"name": "gpus", "exactly": {"deviceClassName": driver, "count": 2}});
    let claim = json!({"spec": {"spec": {"devices": {"requests": [request]}}}});
    site.create(object(version, "ResourceClaimTemplate", "two", claim)).await;
    site.resource_quota(
        json!({"hard": {format!("{driver}.deviceclass.resource.k8s.io/devices"): 5}}),
    )
    .await;
    let pod = json!({"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "two"}]});
    site.deploy("x", 0, site.pod_spec(0, pod)).await;
    let _signals = site.autoscale("x", 50.0, json!({})).await;
    site.stops_at("x", 2, "Quota").await;
    site.has_pods("x", 2, 0).await;
    site.api().call("DELETE", "/api/v1/namespaces/claims/resourcequotas/q", &json!({})).await;
    site.stops_at("x", 3, "FreeGpus").await;
    site.has_pods("x", 3, 0).await;
}

/// The kind is a stand-in for LeaderWorkerSet, with its fields and labels. The test makes its pods.
pub async fn only_whole_groups_are_kept(webhook: &Webhook) {
    const GROUP: &str = "leaderworkerset.x-k8s.io";
    let site = Site::new(webhook, "groups").await;
    let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.hpaPodSelector"});
    let subresources = json!({"spec": {"versions": {"subresources": {"scale": scale}}}});
    site.create_global(merged(definition(GROUP, "v1", "LeaderWorkerSet"), subresources)).await;
    let mut nodes = Vec::new();
    for number in 0..4 {
        nodes.push(site.node(number, 8, json!({})).await);
    }
    let label = |name: &str| format!("leaderworkerset.sigs.k8s.io/{name}");
    let pod = |group: usize, worker: usize, node: &str| {
        let labels = json!({"app": "x", label("name"): "x", label("group-index"): group.to_string(), label("worker-index"): worker.to_string()});
        let fields = json!({"metadata": {"labels": labels}, "spec": site.pod_spec(8, json!({"nodeName": node}))});
        object("v1", "Pod", &format!("x-{group}-{worker}"), fields)
    };
    for (at, (group, worker)) in
        [(0, 0), (0, 1), (1, 0), (2, 0), (1, 1), (2, 1)].into_iter().enumerate()
    {
        site.create(pod(group, worker, nodes.get(at).map_or("", String::as_str))).await;
    }
    let template = json!({"size": 2, "workerTemplate": {"spec": site.pod_spec(8, json!({}))}});
    let selector = format!("{}=x,{}=0", label("name"), label("worker-index"));
    let set = json!({"spec": {"replicas": 3, "leaderWorkerTemplate": template}, "status": {"hpaPodSelector": selector}});
    let version = format!("{GROUP}/v1");
    site.create(object(&version, "LeaderWorkerSet", "x", set)).await;
    let target = json!({"targetRef": {"apiVersion": version, "kind": "LeaderWorkerSet"}});
    let _signals = site.autoscale("x", 50.0, target).await;
    site.stops_at("x", 2, "FreeGpus").await;
    for worker in [1, 0] {
        site.api().call("DELETE", &site.pod_path(&pod(2, worker, "")), &json!({})).await;
    }
    for pod in site.has_pods("x", 4, 0).await.iter().take(3) {
        make_ready(site.api(), &site.pod_path(pod)).await;
    }
    site.waits_until("x", "one ready group", |it| it["status"]["readyReplicas"] == 1).await;
    site.node(4, 8, json!({})).await;
    site.stays_at("x", 2, 4).await;
    site.node(5, 8, json!({})).await;
    site.stops_at("x", 3, "FreeGpus").await;
}

pub async fn with_no_node_it_asks_for_its_minimum_and_for_a_first_replica(webhook: &Webhook) {
    let site = Site::new(webhook, "no-nodes").await;
    let _idle = site.model("least", json!({}), 0.0, json!({"minReplicas": 2})).await;
    let _busy = site.model("waking", json!({}), 50.0, json!({})).await;
    site.has_pods("least", 0, 2).await;
    site.has_pods("waking", 0, 1).await;
    tokio::join!(site.stays_at("least", 2, 5), site.stays_at("waking", 1, 5));
    site.node(1, 6, json!({})).await;
    site.has_pods("waking", 4, 0).await;
}

pub async fn a_loading_pod_outlasts_the_client_that_woke_it(webhook: &Webhook) {
    let site = Site::new(webhook, "loading").await;
    site.node(1, 1, json!({})).await;
    let signals = site.model("x", json!({}), 0.1, json!({})).await;
    let pods = site.has_pods("x", 1, 0).await;
    signals.set(Some(0.0));
    site.waits_until("x", "one replica", |it| it["status"]["replicas"] == 1).await;
    site.stays_at("x", 1, 12).await;
    make_ready(site.api(), &site.pod_path(&pods[0])).await;
    site.has_pods("x", 0, 0).await;
}

/// The namespace has a quota of 2.
pub async fn held_pods_count_as_asked_for(webhook: &Webhook) {
    let site = Site::new(webhook, "held").await;
    site.node(1, 8, json!({})).await;
    site.deploy("x", 4, site.pod_spec(1, json!({}))).await;
    let _signals = site.autoscale("x", 50.0, json!({})).await;
    site.stops_at("x", 4, "Quota").await;
    site.stays_at("x", 4, 5).await;
    assert_eq!(site.has_pods("x", 2, 2).await.iter().filter(|pod| is_held(pod)).count(), 2);
}

pub async fn pods_that_admission_refuses_are_reported_and_hold_no_room(webhook: &Webhook) {
    let site = Site::new(webhook, "refused").await;
    site.node(1, 2, json!({})).await;
    let _broken =
        site.model("broken", json!({"runtimeClassName": "absent"}), 50.0, json!({})).await;
    let status = site.stops_at("broken", 1, "PodsRefused").await;
    assert!(status["conditions"].to_string().contains("absent"), "{status:#}");
    let _sound = site.model("sound", json!({}), 50.0, json!({})).await;
    site.has_pods("sound", 2, 0).await;
}
