//! The autoscaler on a real control plane, with scripted signals and pods that never start.

mod outside;
mod real_pod;
mod sharing;
mod site;

use futures_util::FutureExt;

use crate::harness::*;

struct Rig(Webhook);

impl Rig {
    async fn replicas(&self, namespace: &str) -> u64 {
        let deployment =
            self.0.get(&format!("/apis/apps/v1/namespaces/{namespace}/deployments/x")).await;
        deployment["spec"]["replicas"].as_u64().unwrap()
    }

    async fn reaches(&self, namespace: &str, count: u64) {
        eventually(&format!("{count} replicas"), async || {
            (self.replicas(namespace).await == count).then_some(())
        })
        .await;
    }

    /// A pool with no ready pod keeps one until that has loaded.
    async fn reaches_zero(&self, namespace: &str) {
        let (api, path) = (&self.0.cluster.api, format!("/api/v1/namespaces/{namespace}/pods"));
        eventually("no replicas", async || {
            let replicas = self.replicas(namespace).await;
            for pod in api.list(&path).await.iter().filter(|_| replicas == 1) {
                site::make_ready(api, &format!("{path}/{}", pod["metadata"]["name"].as_str()?))
                    .await;
            }
            (replicas == 0).then_some(())
        })
        .await;
    }

    /// The status, once it has a condition with this status and reason.
    async fn says(&self, namespace: &str, kind: &str, status: &str, reason: &str) -> Value {
        let path =
            format!("/apis/anteroom.dev/v1alpha1/namespaces/{namespace}/inferenceautoscalers/x");
        let found = eventually(reason, async || {
            let object = self.0.get(&path).await;
            let is_current =
                object["status"]["observedGeneration"] == object["metadata"]["generation"];
            (is_current && condition(&object, kind, status) == Some(reason)).then_some(object)
        });
        found.await["status"].take()
    }

    async fn pending(&self) -> usize {
        self.0.cluster.api.list("/api/v1/pods?fieldSelector=spec.nodeName=").await.len()
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn autoscalers_stop_at_what_would_be_admitted_and_would_fit() {
    let rig = Rig(Webhook::start(2, &[]).await);
    let (cluster, gateway) = (&rig.0.cluster, FakeSignals::start(Some(50.0)).await);
    let _manager = cluster.controller_manager();
    rig.0.node("n", json!({}), json!({"nvidia.com/gpu": 8})).await;
    for namespace in ["a", "b"] {
        cluster.apply(merged(
            deployment(gpu_pod(1, json!({}))),
            json!({"metadata": {"namespace": namespace}}),
        ));
    }

    // Two that surge at once do not claim the same GPUs, nor ask for more while no pod starts.
    let both = ["a", "b"].map(|namespace| gateway.autoscaler(namespace, json!({})));
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": both}));
    for namespace in ["a", "b"] {
        rig.says(namespace, "Limited", "True", "FreeGpus").await;
    }
    let total = async || rig.replicas("a").await + rig.replicas("b").await;
    let bound = async || cluster.api.list("/api/v1/pods?fieldSelector=spec.nodeName=n").await.len();
    eventually("8 bound pods", async || (bound().await == 8).then_some(())).await;
    throughout(3, async || assert_eq!((total().await, rig.pending().await), (8, 0))).await;
    assert!(!cluster.kubectl("get events -A", "").unwrap().contains("FailedScheduling"));

    // With no signals it holds.
    let before = rig.replicas("a").await;
    gateway.set(None);
    rig.says("a", "Active", "False", "NoSignals").await;
    throughout(5, async || assert_eq!(rig.replicas("a").await, before)).await;

    // A rollout whose new pods find no node is no reason to shrink.
    let (larger, before) = if before >= 4 { ("a", before) } else { ("b", 8 - before) };
    gateway.set(Some(50.0));
    rig.says(larger, "Active", "True", "Signals").await;
    let select = |selector: Value| {
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}});
        cluster.patch(&format!("deployment x -n {larger}"), patch);
    };
    select(json!({"misspelt": "label"}));
    eventually("a new pod to wait", async || (rig.pending().await > 0).then_some(())).await;
    throughout(3, async || assert_eq!(rig.replicas(larger).await, before)).await;
    select(Value::Null);
    gateway.set(Some(0.0));
    rig.reaches_zero("a").await;
    rig.reaches_zero("b").await;
    cluster.kubectl("delete ias x -n b", "").unwrap();

    // With one gateway silent it still grows, up to the quota.
    rig.0.policy(json!({"namespaces": {"a": {"gpuQuota": 3}}})).await;
    let silent = FakeSignals::start(None).await;
    cluster
        .apply(gateway.autoscaler("a", json!({"gateways": {"urls": [silent.url, gateway.url]}})));
    gateway.set(Some(50.0));
    rig.says("a", "Active", "True", "PartialSignals").await;
    assert_eq!(rig.says("a", "Limited", "True", "Quota").await["replicas"], 3);

    // Pods that never start do not stop it from shrinking.
    rig.0.policy(json!({})).await;
    cluster.apply(gateway.autoscaler("a", json!({"maxPendingPods": 2})));
    rig.reaches("a", 10).await;
    eventually("two pods to wait", async || (rig.pending().await == 2).then_some(())).await;
    gateway.set(Some(0.0));
    rig.reaches_zero("a").await;

    cluster.kubectl("autoscale deployment x -n a --max 5", "").unwrap();
    cluster.apply(gateway.autoscaler("a", json!({})));
    rig.says("a", "Conflict", "True", "HorizontalPodAutoscaler").await;
    cluster.apply(gateway.autoscaler("a", json!({"recommendOnly": true})));
    rig.says("a", "Conflict", "False", "NoConflict").await;
    gateway.set(Some(50.0));
    eventually("a recommendation", async || {
        (rig.0.get("/autoscalers/a/x").await["recommendedReplicas"] == 8).then_some(())
    })
    .await;
    let metrics = rig.0.admin("/metrics").await.text().await.unwrap();
    assert!(
        metrics.contains(
            r#"anteroom_autoscaler_recommended_replicas{namespace="a",autoscaler="x"} 8"#
        ),
        "{metrics}"
    );
    assert_eq!(
        (rig.replicas("a").await, rig.0.admin("/autoscalers/a/y").await.status().as_u16()),
        (0, 404)
    );

    cluster.apply(gateway.autoscaler("a", json!({"minReplicas": 300})));
    rig.says("a", "Active", "False", "Invalid").await;
    cluster.apply(gateway.autoscaler("a", json!({"targetRef": {"name": "absent"}})));
    rig.says("a", "Active", "False", "TargetUnavailable").await;

    // Anything with a scale subresource will do.
    let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.selector"});
    cluster.apply(merged(
        definition("example.com", "v1", "Fleet"),
        json!({"spec": {"versions": {"subresources": {"scale": scale}}}}),
    ));
    cluster.kubectl("wait --for condition=established crd/fleets.example.com", "").unwrap();
    let fleet = json!({
        "apiVersion": "example.com/v1", "kind": "Fleet", "metadata": {"name": "x", "namespace": "b"},
        "spec": {"replicas": 1, "template": {"spec": gpu_pod(2, json!({}))["spec"]}}, "status": {"selector": "app=fleet"},
    });
    eventually("the kind to be served", async || cluster.kubectl("apply -f -", &fleet).ok()).await;
    cluster.apply(
        gateway.autoscaler(
            "b",
            json!({"targetRef": {"apiVersion": "example.com/v1", "kind": "Fleet"}}),
        ),
    );
    assert_eq!(rig.says("b", "Limited", "True", "FreeGpus").await["replicas"], 4);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn autoscalers_count_the_real_pod_and_share_scarce_gpus() {
    let it = &Webhook::start(1, &["--gateway-networks", "127.0.0.1/32"]).await;
    let _managers = [it.cluster.controller_manager(), it.cluster.claim_and_hpa_manager()];
    let quotas = json!({"held": {"gpuQuota": 2}, "policy-quota": {"gpuQuota": 4}});
    it.policy(json!({"mutations": {"defaultMemoryLimit": "10Gi"}, "namespaces": quotas})).await;
    futures_util::future::join_all([
        real_pod::admission_adds_tolerations_and_a_runtime_class_s_nodes(it).boxed_local(),
        real_pod::defaults_and_sidecars_count_against_a_scoped_quota(it).boxed_local(),
        real_pod::our_own_mutations_count(it).boxed_local(),
        real_pod::claims_count_against_devices_and_their_quota(it).boxed_local(),
        real_pod::only_whole_groups_are_kept(it).boxed_local(),
        real_pod::with_no_node_it_asks_for_its_minimum_and_for_a_first_replica(it).boxed_local(),
        real_pod::a_loading_pod_outlasts_the_client_that_woke_it(it).boxed_local(),
        real_pod::held_pods_count_as_asked_for(it).boxed_local(),
        real_pod::pods_that_admission_refuses_are_reported_and_hold_no_room(it).boxed_local(),
        sharing::within_a_policy_s_quota(it).boxed_local(),
        sharing::within_a_resource_quota(it).boxed_local(),
        sharing::across_namespaces(it).boxed_local(),
        sharing::a_wake_does_not_evict_a_minimum(it).boxed_local(),
        sharing::gpus_go_back_when_the_taker_s_pods_cannot_be_scheduled(it).boxed_local(),
        sharing::among_equals_gpus_go_where_requests_are_refused(it).boxed_local(),
        sharing::best_effort_work_gets_only_what_nobody_else_wants(it).boxed_local(),
        outside::it_follows_no_redirect_and_fetches_only_from_listed_networks(it).boxed_local(),
        outside::the_examples_follow_the_recommendation(it).boxed_local(),
    ])
    .await;
    assert_eq!(it.get("/denials").await, json!([]), "the autoscaler's dry runs were recorded");
}
