//! The pod queue behind a real API server, scheduler and controller manager.

use std::time::Duration;

use futures_util::future::join_all;

use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";
const OVERRIDE: &str = "anteroom.dev/budget-override";

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A namespace with a pool of nodes and a policy of its own, so that cases can run side by side.
struct Case<'a> {
    hook: &'a Webhook,
    name: &'a str,
}

impl<'a> Case<'a> {
    async fn new(hook: &'a Webhook, name: &'a str) -> Self {
        hook.cluster
            .api
            .call("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}))
            .await;
        Self { hook, name }
    }

    async fn start(hook: &'a Webhook, name: &'a str, gpus: u32, labels: Value) -> Self {
        hook.node(name, merged(json!({"pool": name}), labels), json!({GPU: gpus})).await;
        Self::new(hook, name).await
    }

    /// Enforces `rules` in this namespace alone, whose settings are `own`.
    async fn policy(&self, rules: Value, own: Value) {
        let own = merged(json!({"mode": "Enforce"}), own);
        self.hook
            .named_policy(self.name, merged(rules, json!({"namespaces": {self.name: own}})))
            .await;
    }

    fn pod(&self, patch: Value) -> Value {
        merged(gpu_pod(1, json!({"spec": {"nodeSelector": {"pool": self.name}}})), patch)
    }

    fn kubectl(&self, words: &str, input: impl ToString) -> Result<String, String> {
        self.hook.cluster.kubectl(&format!("-n {} {words}", self.name), input)
    }

    /// Applies the Deployment `x`, and returns what kubectl said.
    fn deploy(&self, replicas: u32, pod: Value) -> String {
        self.kubectl(
            "apply -f -",
            merged(deployment(self.pod(pod)), json!({"spec": {"replicas": replicas}})),
        )
        .unwrap()
    }

    fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.name)
    }

    async fn pods(&self) -> Vec<Value> {
        let all = self.hook.cluster.api.list(&self.path("pods")).await;
        all.into_iter().filter(|pod| pod["status"]["phase"] != "Failed").collect()
    }

    /// Waits until it has just so many bound pods, and so many held with their reason. Returns both.
    async fn has(&self, bound: usize, held: usize, reason: &str) -> [Vec<Value>; 2] {
        eventually(&format!("{bound} bound and {held} held in {}", self.name), async || {
            let (on_nodes, rest): (Vec<_>, Vec<_>) =
                self.pods().await.into_iter().partition(|pod| pod["spec"]["nodeName"].is_string());
            let says = |pod: &Value| {
                is_held(pod)
                    && text(&pod["metadata"]["annotations"]["anteroom.dev/held"]).contains(reason)
            };
            ([on_nodes.len(), rest.len()] == [bound, held] && rest.iter().all(says))
                .then_some([on_nodes, rest])
        })
        .await
    }

    async fn call(&self, method: &str, pod: &Value, suffix: &str, body: Value) -> Value {
        let path = self.path(&format!("pods/{}{suffix}", text(&pod["metadata"]["name"])));
        self.hook.cluster.api.call(method, &path, &body).await
    }

    async fn delete(&self, pod: &Value) {
        self.call("DELETE", pod, "", json!({"gracePeriodSeconds": 0})).await;
    }

    async fn has_event(&self, kind: &str, reason: &str) {
        let path =
            self.path(&format!("events?fieldSelector=involvedObject.kind={kind},reason={reason}"));
        eventually(reason, async || self.hook.cluster.api.list(&path).await.pop()).await;
    }

    /// Plays the kubelet until every pod of `x` has this image. Returns the most that were released at once.
    async fn rolls_out(&self, replicas: usize, image: &str) -> usize {
        let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        let mut most = 0;
        eventually(&format!("the rollout in {}", self.name), async || {
            let mut pods = self.pods().await;
            pods.retain(|pod| pod["metadata"]["labels"]["app"] == "x");
            most = pods.iter().filter(|pod| !is_held(pod)).count().max(most);
            for pod in pods.iter().filter(|pod| pod["spec"]["nodeName"].is_string()) {
                if pod["status"]["phase"] != "Running" {
                    self.call("PATCH", pod, "/status", ready.clone()).await;
                } else if pod["metadata"]["deletionTimestamp"].is_string() {
                    self.delete(pod).await;
                }
            }
            let is_new = |pod: &Value| {
                pod["status"]["phase"] == "Running"
                    && pod["spec"]["containers"][0]["image"] == image
            };
            (pods.len() == replicas && pods.iter().all(is_new)).then_some(())
        })
        .await;
        most
    }
}

fn version(image: &str) -> Value {
    json!({"spec": {"terminationGracePeriodSeconds": 60, "containers": {"image": image}}})
}

async fn a_rollout_at_its_quota_goes_through(hook: &Webhook) {
    let case = Case::start(hook, "four", 8, json!({})).await;
    case.policy(json!({}), json!({"gpuQuota": 4})).await;
    for image in ["v1", "v2"] {
        assert!(!case.deploy(4, version(image)).contains("Warning"));
        assert_eq!(case.rolls_out(4, image).await, 4);
    }
    assert!(!case.kubectl("get events", "").unwrap().contains("FailedCreate"));
}

async fn a_service_keeps_its_room_from_an_older_waiter(hook: &Webhook) {
    let case = Case::start(hook, "waiter", 8, json!({})).await;
    case.policy(json!({}), json!({"gpuQuota": 4})).await;
    case.deploy(4, version("v1"));
    case.rolls_out(4, "v1").await;
    let waiter = hook.create(case.name, owned("job", case.pod(json!({})))).await.unwrap();
    case.deploy(4, version("v2"));
    case.rolls_out(4, "v2").await;
    let [running, _] = case.has(4, 1, "namespaceQuota").await;
    case.delete(&running[0]).await;
    let [_, held] = case.has(4, 1, "namespaceQuota").await;
    assert_eq!(held[0]["metadata"]["uid"], waiter["metadata"]["uid"]);
}

async fn a_rollout_with_no_room_is_warned_of_and_can_borrow(hook: &Webhook) {
    let case = Case::start(hook, "two", 8, json!({})).await;
    case.policy(json!({}), json!({"gpuQuota": 2})).await;
    case.deploy(2, version("v1"));
    case.rolls_out(2, "v1").await;
    let said = case.deploy(2, version("v2"));
    assert!(
        ["can never start", "maxUnavailable", "rolloutGpus"].iter().all(|part| said.contains(part)),
        "{said}"
    );
    case.has(2, 1, "namespaceQuota").await;
    case.has_event("Deployment", "PodsHeld").await;
    case.policy(json!({}), json!({"gpuQuota": 2, "rolloutGpus": 1})).await;
    assert_eq!(case.rolls_out(2, "v2").await, 3);
    case.deploy(3, version("v2"));
    let [_, held] = case.has(2, 1, "namespaceQuota").await;
    let ungated =
        case.call("PATCH", &held[0], "", json!({"spec": {"schedulingGates": null}})).await;
    assert!(text(&ungated["message"]).contains("namespaceQuota"), "{ungated}");
    case.policy(json!({}), json!({"gpuQuota": 2, "mode": "Audit"})).await;
    case.has(3, 0, "").await;
}

async fn a_spent_budget_stops_growth_alone(hook: &Webhook) {
    let case = Case::start(hook, "spent", 16, json!({})).await;
    let rules = json!({"budget": {"pricePerGpuHour": 3600, "overrideGroups": ["platform"]}});
    case.policy(rules.clone(), json!({"monthlyBudget": 1e6})).await;
    case.deploy(3, json!({}));
    let [drained, _] = case.has(3, 0, "").await;
    case.policy(rules, json!({"monthlyBudget": 0.001})).await;
    case.has_event("Namespace", "BudgetSpent").await;
    join_all(drained.iter().map(|pod| case.delete(pod))).await;
    let [replaced, _] = case.has(3, 0, "").await;
    case.call("PATCH", &replaced[0], "/status", json!({"status": {"phase": "Failed"}})).await;
    case.has(3, 0, "").await;
    case.deploy(4, json!({}));
    hook.create(case.name, owned("new", case.pod(json!({})))).await.unwrap();
    case.has(3, 2, "budget").await;

    case.kubectl("create rolebinding all --clusterrole cluster-admin --user dana", "").unwrap();
    let annotate = |flags: &str| {
        case.kubectl(&format!("annotate deployment x --overwrite --as dana {flags}"), "").unwrap()
    };
    assert!(annotate(&format!("{OVERRIDE}=please")).contains("not honoured"));
    throughout(1, async || _ = case.has(3, 2, "budget").await).await;
    assert!(!annotate(&format!("{OVERRIDE}=launch --as-group platform")).contains("Warning"));
    case.has(4, 1, "budget").await;
}

async fn a_spent_budget_is_not_escaped_by_rollouts(hook: &Webhook) {
    let case = Case::start(hook, "rolled", 16, json!({})).await;
    let rules = json!({"budget": {"pricePerGpuHour": 3600}});
    case.policy(rules.clone(), json!({"monthlyBudget": 1e6})).await;
    case.deploy(2, version("v1"));
    case.rolls_out(2, "v1").await;
    case.policy(rules, json!({"monthlyBudget": 0.001})).await;
    case.has_event("Namespace", "BudgetSpent").await;
    case.deploy(2, version("v2"));
    case.rolls_out(2, "v2").await;
    for image in ["v3", "v4"] {
        case.deploy(10, version(image));
        let is_new = |pod: &Value| pod["spec"]["containers"][0]["image"] == image;
        eventually("a new pod", async || case.pods().await.into_iter().find(is_new)).await;
        throughout(1, async || {
            assert_eq!(case.pods().await.iter().filter(|pod| !is_held(pod)).count(), 2);
        })
        .await;
    }
}

async fn a_budget_warns_at_80_percent(hook: &Webhook) {
    let case = Case::start(hook, "nearly", 1, json!({})).await;
    let rules = json!({"budget": {"pricePerGpuHour": 3600}});
    case.policy(rules.clone(), json!({"monthlyBudget": 1e6})).await;
    let pod = hook.bound(case.name, case.pod(json!({}))).await;
    let spent = async || hook.get("/inventory").await["spendByNamespace"][case.name].as_f64();
    eventually("some spend", spent).await;
    case.delete(&pod).await;
    // The budget follows the spend until the last of it has been charged.
    let path = case.path("events?fieldSelector=reason=BudgetNearlySpent");
    eventually("the warning", async || {
        case.policy(rules.clone(), json!({"monthlyBudget": spent().await? / 0.9})).await;
        hook.cluster.api.list(&path).await.pop()
    })
    .await;
}

async fn tenants_that_race_never_share_a_node(hook: &Webhook) {
    let (red, blue) = (Case::start(hook, "red", 8, json!({})).await, Case::new(hook, "blue").await);
    red.policy(
        json!({"tenantIsolation": true, "namespaces": {"blue": {"mode": "Enforce"}}}),
        json!({}),
    )
    .await;
    let create = |at: usize| hook.create(["red", "blue"][at % 2], owned("job", red.pod(json!({}))));
    join_all((0..6).map(create)).await.into_iter().for_each(|pod| _ = pod.unwrap());
    let has_won =
        async |case: &Case| case.pods().await.iter().any(|pod| pod["spec"]["nodeName"].is_string());
    let (winner, loser) = eventually("a tenant to have the node", async || {
        has_won(&red)
            .await
            .then_some((&red, &blue))
            .or(has_won(&blue).await.then_some((&blue, &red)))
    })
    .await;
    winner.has(3, 0, "").await;
    loser.has(0, 3, "tenantIsolation").await;
    hook.node("red-2", json!({"pool": "red"}), json!({GPU: 8})).await;
    assert!(loser.has(3, 0, "").await[0].iter().all(|pod| pod["spec"]["nodeName"] == "red-2"));

    // Bare pods are not queued, and the scheduler itself keeps them apart.
    hook.node("bare", json!({"pool": "bare"}), json!({GPU: 8})).await;
    let bare = gpu_pod(1, json!({"spec": {"nodeSelector": {"pool": "bare"}}}));
    let admitted =
        join_all(["red", "blue"].map(|namespace| hook.create(namespace, bare.clone()))).await;
    assert_eq!(admitted.iter().flatten().count(), 1, "{admitted:?}");

    hook.create("kube-system", gpu_pod(1, json!({"spec": {"nodeName": "red"}}))).await.unwrap();
    let metrics = async || hook.admin("/metrics").await.text().await.unwrap();
    let is_alarm =
        |line: &str| line.starts_with("anteroom_tenant_breaches") && line.ends_with(" 1.0");
    eventually("the breach", async || metrics().await.lines().any(is_alarm).then_some(())).await;
}

async fn a_shared_gpu_takes_only_the_replicas_that_fit(hook: &Webhook) {
    let labels = json!({"nvidia.com/gpu.memory": "40960", "nvidia.com/gpu.replicas": "8"});
    let case = Case::start(hook, "sliced", 8, labels.clone()).await;
    case.policy(json!({"sharedMemoryThreshold": 0.85}), json!({})).await;
    case.kubectl("cordon sliced", "").unwrap();
    let sharing = json!({"spec": {"containers": {"args": ["--gpu-memory-utilization=0.4"]}}});
    let bare = case.pod(sharing.clone());
    eventually("the cordon", async || hook.dry_run(case.name, bare.clone()).await.err()).await;
    case.deploy(8, sharing);
    case.has(0, 8, "uncordoned").await;
    case.kubectl("uncordon sliced", "").unwrap();
    case.has(2, 6, "room on a shared GPU").await;
    hook.node("sliced-2", merged(labels, json!({"pool": "sliced"})), json!({GPU: 8})).await;
    case.has(4, 4, "sharedHeadroom").await;
    case.policy(json!({"sharedMemoryThreshold": 0.85, "exemptNamespaces": ["sliced"]}), json!({}))
        .await;
    case.has(8, 0, "").await;
}

async fn a_replacement_whose_node_is_gone_takes_the_next_that_fits(hook: &Webhook) {
    let of = |mib: &str| json!({"pool": "fit", "nvidia.com/gpu.memory": mib});
    let case = Case::start(hook, "fit", 4, of("23034")).await;
    hook.node("old-h100", of("81559"), json!({GPU: 1})).await;
    let model = json!({"parameters": 32, "layers": 64, "kvHeads": 8, "headSize": 128, "contextLength": 4096});
    case.policy(json!({"vramFit": true, "models": {"32b": model}}), json!({})).await;
    case.deploy(1, json!({"spec": {"containers": {"args": ["32b"]}}}));
    let [lost, _] = case.has(1, 0, "").await;
    case.kubectl("delete node old-h100", "").unwrap();
    hook.inventory_shows("the node to go", |all| node_in(all, "old-h100").is_none()).await;
    case.delete(&lost[0]).await;
    case.has_event("Pod", "FailedScheduling").await;
    hook.node("new-h200", of("143771"), json!({GPU: 1})).await;
    assert_eq!(case.has(1, 0, "").await[0][0]["spec"]["nodeName"], "new-h200");
}

async fn a_pod_counts_once_its_other_gate_is_gone_and_its_claim_exists(hook: &Webhook) {
    let case = Case::start(hook, "kueue", 8, json!({})).await;
    case.policy(json!({}), json!({"gpuQuota": 1})).await;
    let gated =
        case.pod(json!({"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}));
    let gated = hook.create(case.name, owned("job", gated)).await.unwrap();
    let bare = hook.bound(case.name, case.pod(json!({}))).await;
    hook.refuses("namespaceQuota", case.name, case.pod(json!({}))).await;
    hook.refuses("namespaceQuota", case.name, owned("job", gpu_pod(2, json!({})))).await;
    case.call(
        "PATCH",
        &gated,
        "",
        json!({"spec": {"schedulingGates": [{"name": "anteroom.dev/gpu"}]}}),
    )
    .await;
    case.has(1, 1, "namespaceQuota").await;
    case.delete(&bare).await;
    case.has(1, 0, "").await;

    let claiming =
        json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}});
    hook.create(case.name, gpu_pod(0, claiming)).await.unwrap();
    case.has(1, 1, "resource claim `t`").await;
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": "own"}}]);
    let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]);
    for (kind, name, spec) in [
        ("ResourceClaimTemplate", "t", json!({"spec": {"devices": {"requests": requests}}})),
        ("DeviceClass", "own", json!({"selectors": selectors})),
    ] {
        case.kubectl("apply -f -", json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})).unwrap();
    }
    case.has(1, 1, "room in namespace").await;
    case.policy(json!({"whenFull": "Refuse"}), json!({"gpuQuota": 1})).await;
    hook.refuses("namespaceQuota", case.name, owned("job", case.pod(json!({})))).await;

    // The chart's `webhook.exemptNamespaces` reaches the controller only through this selector.
    let path = "/webhooks/0/namespaceSelector/matchExpressions/0/values/-";
    let patch = json!([{"op": "add", "path": path, "value": case.name}]);
    for kind in ["validating", "mutating"] {
        case.kubectl(
            &format!("patch {kind}webhookconfiguration anteroom --type json -p {patch}"),
            "",
        )
        .unwrap();
    }
    eventually("the exemption", async || (!case.pods().await.iter().any(is_held)).then_some(()))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn pods_wait_their_turn_and_replacements_are_never_refused() {
    let hook = Webhook::start(1, &[]).await;
    let _manager = hook.cluster.controller_manager();
    tokio::join!(
        a_rollout_at_its_quota_goes_through(&hook),
        a_rollout_with_no_room_is_warned_of_and_can_borrow(&hook),
        a_spent_budget_stops_growth_alone(&hook),
        a_service_keeps_its_room_from_an_older_waiter(&hook),
        a_spent_budget_is_not_escaped_by_rollouts(&hook),
        a_budget_warns_at_80_percent(&hook),
        tenants_that_race_never_share_a_node(&hook),
        a_shared_gpu_takes_only_the_replicas_that_fit(&hook),
        a_replacement_whose_node_is_gone_takes_the_next_that_fits(&hook),
        a_pod_counts_once_its_other_gate_is_gone_and_its_claim_exists(&hook),
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn two_hundred_pods_go_in_order_within_their_quota_though_the_leader_dies() {
    let mut hook = Webhook::start(2, &[]).await;
    let api = hook.cluster.api.clone();
    let quotas = json!({"a": {"gpuQuota": 10}, "b": {"gpuQuota": 1, "monthlyBudget": 1e9}});
    hook.node("n", json!({}), json!({GPU: 64})).await;
    hook.policy(json!({"namespaces": quotas, "budget": {"pricePerGpuHour": 3600}})).await;
    let blocker = hook.bound("a", gpu_pod(10, json!({}))).await;
    let mut expected = Vec::new();
    for number in 0..200 {
        let class = json!({"spec": {"priorityClassName": (["low", "", "high"][number % 3])}});
        let mut pod = hook.create("a", owned("job", gpu_pod(1, class))).await.unwrap();
        expected.push((
            -pod["spec"]["priority"].as_i64().unwrap(),
            number,
            pod["metadata"]["name"].take(),
        ));
    }
    expected.sort_by_key(|pod| (pod.0, pod.1));
    let case = Case { hook: &hook, name: "a" };
    case.has(1, 200, "namespaceQuota").await;
    case.has_event("Job", "PodsHeld").await;
    let before = hook.writes(&["pods", "events"]);
    throughout(2, async || assert_eq!(hook.writes(&["pods", "events"]), before)).await;
    case.delete(&blocker).await;

    for (round, next) in expected.chunks(10).enumerate() {
        let mut names: Vec<_> = next.iter().map(|pod| text(&pod.2)).collect();
        names.sort();
        within(Duration::from_secs(60), "the next ten", async || {
            let pods = api.list("/api/v1/namespaces/a/pods").await;
            let released: Vec<_> = pods
                .iter()
                .filter(|pod| !is_held(pod))
                .map(|pod| text(&pod["metadata"]["name"]))
                .collect();
            assert!(
                released.iter().all(|name| names.contains(name)),
                "{released:?} are not among {names:?}"
            );
            (released.len() == 10).then_some(())
        })
        .await;
        for name in names {
            api.call("DELETE", &format!("/api/v1/namespaces/a/pods/{name}"), &json!({})).await;
        }
        if round == 10 {
            hook.kill_leader();
        }
    }

    // A pod that finishes while no controller runs is charged until its end.
    let mut job = hook.bound("b", gpu_pod(1, json!({}))).await;
    hook.kill_leader();
    let ledger = api.get("/api/v1/namespaces/anteroom/configmaps/anteroom-spend").await;
    let mut spend: Value = text(&ledger["data"]["value"]).parse().unwrap();
    let ago = |minutes| {
        json!(
            (chrono::Utc::now() - chrono::TimeDelta::minutes(minutes)).format("%FT%TZ").to_string()
        )
    };
    (spend["accountedUntil"], spend["months"]) = (ago(30), json!({}));
    hook.cluster.patch(
        "configmap anteroom-spend -n anteroom",
        json!({"data": {"value": spend.to_string()}}),
    );
    let state = json!({"terminated": {"exitCode": 0, "finishedAt": ago(10)}});
    let container = json!({"name": "engine", "image": "x", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    let scheduled =
        json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": ago(20)});
    let status =
        json!({"phase": "Succeeded", "conditions": [scheduled], "containerStatuses": [container]});
    hook.cluster.set_status(&format!("-n b pod {}", text(&job["metadata"]["name"].take())), status);

    // The next controller may not watch DRA objects or nodes. Quotas need neither.
    let groups = json!([
        "anteroom.dev",
        "apps",
        "admissionregistration.k8s.io",
        "coordination.k8s.io",
        "scheduling.k8s.io"
    ]);
    let rules = json!([
        {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["pods", "configmaps", "secrets", "events"], "verbs": ["*"]},
    ]);
    hook.cluster.apply(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "less"}, "rules": rules}));
    hook.cluster
        .kubectl("create clusterrolebinding less --clusterrole less --user less", "")
        .unwrap();
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let access = merged(
        api.kubeconfig("sesame").parse().unwrap(),
        json!({"users": {"user": {"as": "less"}}}),
    );
    std::fs::write(&kubeconfig, access.to_string()).unwrap();
    hook.add_controller(kubeconfig.path(), &[]).await;
    eventually("the outage's spend", async || {
        let ledger = api.get("/api/v1/namespaces/anteroom/configmaps/anteroom-spend").await;
        let spend: Value = text(&ledger["data"]["value"]).parse().unwrap();
        let charged: f64 =
            spend["months"].as_object()?.values().filter_map(|month| month["b"].as_f64()).sum();
        (599.0..=601.0).contains(&charged).then_some(())
    })
    .await;
    hook.policy(
        json!({"namespaces": quotas, "budget": {"pricePerGpuHour": 1}, "tenantIsolation": true}),
    )
    .await;
    let said = hook
        .cluster
        .kubectl("create -n b -f -", gpu_pod(1, json!({"metadata": {"name": "first"}})))
        .unwrap();
    assert!(said.contains("did not judge (tenantIsolation)"), "{said}");
    hook.refuses("namespaceQuota", "b", gpu_pod(1, json!({}))).await;
    let metrics = hook.admin("/metrics").await.text().await.unwrap();
    assert!(metrics.contains(r#"anteroom_watch_failing{kind="ResourceClaim"} 1"#), "{metrics}");
}
