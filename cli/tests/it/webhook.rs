//! The admission webhook behind a real API server and scheduler.

use futures_util::future::join_all;

use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";
const SLICE: &str = "nvidia.com/mig-2g.20gb";

fn one() -> Value {
    gpu_pod(1, json!({}))
}

fn of_class(gpus: u32, class: &str) -> Value {
    gpu_pod(gpus, json!({"spec": {"priorityClassName": class}}))
}

fn serving(arguments: &str) -> Value {
    gpu_pod(1, json!({"spec": {"containers": {"args": arguments.split(' ').collect::<Vec<_>>()}}}))
}

/// The AdmissionReview that the API server sends for a new pod.
fn creation(namespace: &str, pod: Value) -> Value {
    let request = json!({
        "uid": "u", "operation": "CREATE", "namespace": namespace, "userInfo": {}, "object": pod,
        "kind": {"group": "", "version": "v1", "kind": "Pod"}, "resource": {"group": "", "version": "v1", "resource": "pods"},
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}

fn models() -> Value {
    let model = |billions: u32| json!({"parameters": billions, "layers": 32, "kvHeads": 8, "headSize": 128, "contextLength": 4096});
    json!({"models": {"1b": model(1), "8b": model(8), "70b": model(70)}})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn a_pod_is_refused_for_its_labels_size_and_classes_as_each_mode_says() {
    let hook = Webhook::start(1, &["--certificate-rotation", "5s"]).await;
    let kubectl = |words: &str, input: Value| hook.cluster.kubectl(words, input);
    let versioned = |gpus| gpu_pod(gpus, json!({"metadata": {"labels": {"model-version": "v1"}}}));
    let stuck = json!({"metadata": {"name": "stuck", "finalizers": ["test.dev/hold"]}});
    hook.create("a", gpu_pod(4, stuck)).await.unwrap();
    let rules = json!({"requiredLabels": [{"key": "model-version", "allowed": ["v1"]}], "maxGpusPerPod": 1, "namespaces": {"b": {"maxGpusPerPod": 2}}});
    hook.policy(rules.clone()).await;

    let both = kubectl("apply -f -", deployment(gpu_pod(2, json!({})))).unwrap_err();
    assert!(
        both.contains("`model-version` is missing")
            && both.contains("asks for 2 GPUs and the limit for one pod is 1"),
        "{both}"
    );
    kubectl("apply -f -", deployment(versioned(1))).unwrap();
    hook.refuses("requiredLabels", "a", one()).await;
    hook.create("b", merged(versioned(2), json!({"metadata": {"name": "fine"}}))).await.unwrap();
    assert!(
        kubectl("label -n b pod fine --overwrite model-version=v2", json!(0))
            .unwrap_err()
            .contains("is `v2`")
    );
    hook.create("a", gpu_pod(0, json!({}))).await.unwrap();

    // Init containers, sidecars and later containers all count.
    let two = json!({"name": "other", "image": "x", "resources": {"limits": {GPU: 2}}});
    let (plain, sidecar) = (
        json!({"name": "plain", "image": "x"}),
        merged(two.clone(), json!({"restartPolicy": "Always"})),
    );
    for spec in [
        json!({"initContainers": [two]}),
        json!({"initContainers": [sidecar]}),
        json!({"containers": [plain, two]}),
    ] {
        hook.refuses("gpusPerPod", "a", merged(versioned(0), json!({"spec": spec}))).await;
    }
    // A pod that breaks the policy can still be deleted.
    kubectl("delete -n a pod stuck --wait=false", json!(0)).unwrap();
    kubectl(
        "patch -n a pod stuck --type merge --patch-file /dev/stdin",
        json!({"metadata": {"finalizers": null}}),
    )
    .unwrap();

    assert!(
        hook.policy(json!({"scarcityThreshold": 70}))
            .await
            .contains("the last good version is in force")
    );
    hook.refuses("gpusPerPod", "a", versioned(2)).await;
    hook.policy(merged(
        rules,
        json!({"ruleModes": {"gpusPerPod": "Warn"}, "namespaces": {"a": {"mode": "Audit"}}}),
    ))
    .await;
    hook.create("a", gpu_pod(2, json!({}))).await.unwrap();
    assert!(
        kubectl("apply -f -", deployment(versioned(2)))
            .unwrap()
            .contains("Warning: anteroom would refuse (gpusPerPod)")
    );
    assert_eq!(hook.get("/denials").await[0]["violations"][0]["rule"], "gpusPerPod");

    let all_day = json!({"priorityClasses": ["low"], "blockedWindows": [{"start": "00:00", "end": "00:00", "timeZone": "Asia/Tokyo"}]});
    let classes = json!({"a": {"allowedPriorityClasses": ["low"], "allowedDeviceClasses": ["mig.nvidia.com"]}});
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}});
    let template = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": {"spec": {"devices": {"requests": [request]}}}});
    ["a", "b"].iter().for_each(|namespace| {
        _ = kubectl(&format!("apply -n {namespace} -f -"), template.clone()).unwrap()
    });
    hook.policy(json!({"batch": all_day, "namespaces": classes})).await;
    hook.refuses("priority", "a", of_class(1, "high")).await;
    assert!(hook.refuses("priority", "a", of_class(1, "low")).await.contains("Asia/Tokyo"));
    hook.create("b", of_class(1, "high")).await.unwrap();
    let claiming = gpu_pod(
        0,
        json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}}),
    );
    hook.refuses("priority", "a", one()).await;
    hook.policy(json!({"namespaces": {"a": {"allowedDeviceClasses": ["mig.nvidia.com"]}}})).await;
    hook.refuses("deviceClasses", "a", claiming.clone()).await;
    hook.create("b", claiming).await.unwrap();

    let rotations = || {
        hook.controllers[0].stderr.all().iter().filter(|line| line.contains("was rotated")).count()
    };
    eventually("two rotations", async || {
        hook.dry_run("b", one()).await.map(|_| rotations() >= 3).unwrap().then_some(())
    })
    .await;
    hook.dry_run("b", one()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn workloads_are_judged_by_their_kind_and_only_when_their_template_changes() {
    let hook = Webhook::start(1, &[]).await;
    let apply = |object: Value| hook.cluster.kubectl("apply -f -", object);
    let of = |gpus: u32| deployment(gpu_pod(gpus, json!({})));
    let set = |gpus| merged(of(gpus), json!({"kind": "StatefulSet"}));
    let job = |gpus| {
        let pod = gpu_pod(gpus, json!({"spec": {"restartPolicy": "Never"}}));
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "x"}, "spec": {"template": {"spec": pod["spec"]}}})
    };
    apply(of(2)).unwrap();
    hook.policy(json!({"maxGpusPerPod": 1, "maxGpusPerPodByOwner": {"Job": 4}})).await;
    let cron_job = |gpus| json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "x"}, "spec": {"schedule": "@daily", "jobTemplate": {"spec": job(gpus)["spec"]}}});
    hook.cluster.apply(definition("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"));
    hook.cluster.kubectl("wait --for condition=established crd --all", "").unwrap();
    let group = json!({"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "metadata": {"name": "x"}, "spec": {"leaderWorkerTemplate": {"workerTemplate": of(2)["spec"]["template"]}}});
    let visible = json!({"spec": {"containers": {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}}});
    hook.refuses("visibleDevices", "a", gpu_pod(0, visible)).await;
    hook.create("a", gpu_pod(0, json!({"metadata": {"name": "plain"}}))).await.unwrap();
    let debug = |value: &str| {
        let words = format!("debug -n a plain --image x --env NVIDIA_VISIBLE_DEVICES={value}");
        hook.cluster.kubectl(&words, "")
    };
    assert!(debug("all").unwrap_err().contains("visibleDevices"));
    debug("void").unwrap();
    for over in [of(3), set(2), job(5), cron_job(5), group] {
        assert!(apply(over).unwrap_err().contains("gpusPerPod"));
    }
    for within in [merged(of(2), json!({"spec": {"replicas": 3}})), set(1), job(4), cron_job(4)] {
        apply(within).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn caps_budgets_and_quotas_hold_across_replicas_and_bursts() {
    let hook = Webhook::start(2, &[]).await;
    hook.node("n", json!({}), json!({GPU: 2})).await;
    hook.policy(
        json!({"clusterGpuCap": 2, "batch": {"priorityClasses": ["low"], "minFreeGpus": 1}}),
    )
    .await;
    hook.refuses("priority", "a", of_class(2, "low")).await;
    hook.bound("a", of_class(1, "low")).await;
    hook.bound("a", of_class(1, "high")).await;
    hook.policy(json!({"clusterGpuCap": 2})).await;
    hook.refuses("clusterCap", "b", of_class(1, "low")).await;
    assert_eq!(hook.lands_on("b", of_class(1, "high")).await, "n");
    assert_eq!(hook.get("/api/v1/namespaces/a/pods").await["items"].as_array().unwrap().len(), 1);
    // With GPUs to spare it would preempt nobody, so its priority does not take it past the cap.
    hook.cluster.kubectl("create priorityclass top --value 200", "").unwrap();
    hook.node("spare", json!({}), json!({GPU: 2})).await;
    hook.refuses("clusterCap", "b", of_class(1, "top")).await;

    let budget = json!({"budget": {"pricePerGpuHour": 3600, "overrideGroups": ["system:masters"]}, "namespaces": {"a": {"monthlyBudget": 1}}});
    hook.policy(merged(budget.clone(), json!({"namespaces": {"a": {"monthlyBudget": 1000}}})))
        .await;
    hook.dry_run("a", one()).await.unwrap();
    hook.policy(budget).await;
    hook.inventory_shows("the spend", |all| all["spendByNamespace"]["a"].as_f64() >= Some(1.0))
        .await;
    hook.refuses("budget", "a", one()).await;
    let annotations = json!({"anteroom.dev/budget-override": "launch"});
    hook.dry_run("a", gpu_pod(1, json!({"metadata": {"annotations": annotations}}))).await.unwrap();
    let logs = || hook.controllers.iter().map(|controller| controller.stdout.all().concat());
    assert!(logs().any(|log| log.contains("was overridden: launch")));

    hook.delete_pods().await;
    hook.policy(json!({"maxReplicasPerModel": 1})).await;
    hook.create("a", serving("--model 8b")).await.unwrap();
    hook.refuses("replicasPerModel", "a", serving("--model 8b")).await;
    hook.create("a", serving("--model 1b")).await.unwrap();

    // A burst cannot exceed a quota, even if the policy changes or a controller dies meanwhile.
    hook.delete_pods().await;
    let quotas = |extra: u32| json!({"failClosed": true, "maxGpusPerPod": extra, "namespaces": {"a": {"gpuQuota": 10}, "b": {"gpuQuota": 10}}});
    hook.policy(quotas(1)).await;
    assert!(join_all((0..20).map(|_| hook.dry_run("a", one()))).await.iter().all(Result::is_ok));
    let burst = async |namespace| {
        join_all((0..200).map(|_| hook.create(namespace, one()))).await.iter().flatten().count()
    };
    let begun = async |namespace: &str| {
        let holds = |all: &Value| all["heldByNamespace"][namespace].is_number();
        hook.inventory_shows("the burst", holds).await
    };
    let meanwhile = async {
        begun("a").await;
        hook.policy(quotas(2)).await
    };
    assert_eq!(tokio::join!(burst("a"), meanwhile).0, 10);
    assert!(logs().all(|log| log.contains("namespaceQuota")));
    hook.refuses("namespaceQuota", "a", one()).await;
    let kill = async {
        begun("b").await;
        hook.controllers[0].signal("KILL");
    };
    assert!((1..=10).contains(&tokio::join!(burst("b"), kill).0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn pods_are_steered_to_nodes_that_qualify_and_refused_if_none_does() {
    let hook = Webhook::start(1, &[]).await;
    let labels = |class: &str, mib: &str| json!({"gpu-class": class, "nvidia.com/gpu.memory": mib, "nvidia.com/gpu.product": class});
    hook.node("small", labels("t4", "15360"), json!({GPU: 8})).await;
    hook.node("large", labels("h100", "81920"), json!({GPU: 4})).await;
    let slices = json!({SLICE: 3, "nvidia.com/mig-1g.5gb": 1, "nvidia.com/mig-7g.80gb": 1});
    hook.node("mig", json!({}), slices).await;
    hook.cluster.node("cpu", json!({}), json!({"cpu": "1"}));
    let on = |class: &str| json!({"spec": {"nodeSelector": {"gpu-class": class}}});

    hook.policy(merged(models(), json!({"vramFit": true, "scarcityThreshold": 0.2}))).await;
    assert!(
        hook.refuses("vramFit", "a", serving("--model 70b"))
            .await
            .contains("weights 130.39 + KV cache 0.50")
    );
    hook.dry_run("a", serving("--model 1b")).await.unwrap();
    for _ in 0..3 {
        assert_eq!(hook.lands_on("a", serving("--model 8b --max-model-len 32k")).await, "large");
    }
    assert!(hook.refuses("scarcity", "a", serving("--model 1b")).await.contains(SLICE));

    let fitting = hook.dry_run("a", serving("--model 8b --max-model-len 32k")).await.unwrap();
    assert!(
        fitting["spec"]["affinity"]
            .to_string()
            .contains(r#""key":"nvidia.com/gpu.memory","operator":"Gt""#)
    );

    hook.cluster.kubectl("taint node small large nvidia.com/gpu=present:NoSchedule", "").unwrap();
    let mutations = json!({"placement": {}, "keepOffGpuNodes": true, "migRightSizingPercent": 100, "modelVersionFromImage": true, "defaultMemoryLimit": "1Gi"});
    hook.policy(merged(models(), json!({"mutations": mutations}))).await;
    let placed =
        hook.bound("a", gpu_pod(1, json!({"metadata": {"labels": {"gpu-class": "h100"}}}))).await;
    assert_eq!(
        [&placed["spec"]["nodeName"], &placed["metadata"]["labels"]["model-version"]],
        ["large", "v1"]
    );
    assert_eq!(placed["spec"]["containers"][0]["resources"]["limits"]["memory"], "1073741824");
    let greedy = json!({"spec": {"tolerations": [{"operator": "Exists"}], "containers": {"resources": {"requests": {"cpu": "900m"}}}}});
    assert_eq!(hook.lands_on("a", gpu_pod(0, greedy.clone())).await, "cpu");
    assert!(
        hook.create("kube-system", gpu_pod(0, greedy)).await.unwrap()["spec"]["affinity"].is_null()
    );
    let sliced = hook.bound("a", serving("--model 1b")).await;
    assert_eq!(
        [
            &sliced["spec"]["nodeName"],
            &sliced["spec"]["containers"][0]["resources"]["limits"][SLICE]
        ],
        ["mig", "1"]
    );
    assert_eq!(hook.lands_on("a", serving("--model 1b -tp 2")).await, "small");
    hook.cluster.kubectl("taint node small large nvidia.com/gpu-", "").unwrap();

    hook.delete_pods().await;
    hook.policy(json!({"tenantIsolation": true})).await;
    eventually("the last tenant to be recorded", async || {
        hook.get("/api/v1/nodes/large").await["metadata"]["annotations"]
            .get("anteroom.dev/last-tenant")
            .map(drop)
    })
    .await;
    hook.refuses("tenantIsolation", "b", one()).await;
    // Until its next round has seen its own write, the controller would remove a new reset marker.
    throughout(2, async || _ = hook.dry_run("b", one()).await.unwrap_err()).await;
    hook.cluster.kubectl("annotate node large anteroom.dev/gpu-reset=true", "").unwrap();
    eventually("the reset to be seen", async || hook.dry_run("b", one()).await.ok()).await;
    assert_eq!(hook.lands_on("b", one()).await, "large");
    hook.refuses("tenantIsolation", "a", merged(one(), on("h100"))).await;

    for name in ["shared-1", "shared-2"] {
        let sliced = merged(labels("shared", "40960"), json!({"nvidia.com/gpu.replicas": "4"}));
        hook.node(name, sliced, json!({GPU: 4})).await;
    }
    let sharing = |part: &str| {
        merged(serving(&format!("--model 1b --gpu-memory-utilization {part}")), on("shared"))
    };
    hook.policy(json!({"sharedMemoryThreshold": 0.85})).await;
    assert_ne!(hook.lands_on("a", sharing("0.5")).await, hook.lands_on("a", sharing("0.5")).await);
    assert!(
        hook.refuses("sharedHeadroom", "a", sharing("0.5")).await.contains("over the threshold")
    );
    let limits = [
        (json!({"models": {"1b": {"maxInstancesPerGpu": 1}}}), "instance"),
        (json!({"models": {"1b": {"minHeadroom": "12Gi"}}}), "left free"),
        (json!({"namespaces": {"b": {"reservedHeadroom": "12Gi"}}}), "set aside"),
    ];
    for (spec, why) in limits {
        hook.policy(spec).await;
        assert!(hook.refuses("sharedHeadroom", "a", sharing("0.2")).await.contains(why));
    }
    hook.dry_run("b", sharing("0.2")).await.unwrap();
    let metrics = hook.admin("/metrics").await.text().await.unwrap();
    assert!(
        metrics.contains("anteroom_node_headroom_bytes{node=\"shared-1\"} 20937965568"),
        "{metrics}"
    );

    let exporter = Backend::start().await;
    *exporter.metrics.lock().unwrap() = "DCGM_FI_DEV_FB_USED{gpu=\"0\"} 39936\n".into();
    hook.create("b", gpu_pod(0, json!({"metadata": {"name": "dcgm", "labels": {"app": "dcgm"}}, "spec": {"nodeName": "shared-1"}}))).await.unwrap();
    hook.cluster.set_status("-n b pod dcgm", json!({"podIP": "127.0.0.1"}));
    let port: u16 = exporter.url.rsplit(':').next().unwrap().parse().unwrap();
    hook.policy(
        json!({"inventory": {"dcgm": {"namespace": "b", "selector": "app=dcgm", "port": port}}}),
    )
    .await;
    let has_reading = |all: &Value| all.to_string().contains(r#""headroomBytes":1073741824.0"#);
    hook.inventory_shows("the reading", has_reading).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn bad_reviews_get_an_error_and_a_stale_inventory_fails_as_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let (hook, (cert, key)) = (Webhook::start(1, &[]).await, certificate(folder.path()));
    let quota = |namespace: &str, closed: bool| json!({"failClosed": closed, "namespaces": {namespace: {"gpuQuota": 5}}});
    hook.policy(quota("a", true)).await;
    let open = json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": "q"}, "spec": merged(quota("b", false), json!({"mode": "Enforce", "mutations": {"defaultMemoryLimit": 1024}}))});
    hook.cluster.kubectl("apply -f -", open).unwrap();
    let supplied = controller(
        &hook.cluster.kubeconfig,
        &["--tls-cert", cert.to_str().unwrap(), "--tls-key", key.to_str().unwrap()],
    );
    let url = format!(
        "https://{}/validate?timeout=10s",
        supplied.ready().await["listen"].as_str().unwrap()
    );
    certificate(folder.path());
    let http = trusting(&cert).build().unwrap();
    let status =
        eventually("the new certificate", async || http.post(&url).body("{").send().await.ok())
            .await
            .status();
    assert_eq!(status, 400);
    // The connection may be closed before the client has sent it all and can read the answer.
    let oversized =
        trusting(&cert).build().unwrap().post(&url).body(vec![b' '; 40 << 20]).send().await;
    assert!(oversized.map_or(true, |reply| reply.status() == 413));

    // Unknown fields survive a patch. This API server would drop them, so it is bypassed.
    let future = gpu_pod(1, json!({"spec": {"future": 1, "containers": {"future": [2]}}}));
    let request = http.post(url.replace("validate", "mutate")).json(&creation("b", future));
    let reply: Value = request.send().await.unwrap().json().await.unwrap();
    let patch: k8s_openapi::ByteString =
        serde_json::from_value(reply["response"]["patch"].clone()).unwrap();
    let only = json!([{"op": "add", "path": "/spec/containers/0/resources/limits/memory", "value": "1024"}]);
    assert_eq!(serde_json::from_slice::<Value>(&patch.0).unwrap(), only);

    hook.cluster.api_server.signal("KILL");
    let allowed = async |namespace: &str| {
        let reply = http.post(&url).json(&creation(namespace, one())).send().await.unwrap();
        reply.json::<Value>().await.unwrap()["response"]["allowed"].take()
    };
    supplied.stderr.containing("a watch failed").await;
    assert_eq!([allowed("a").await, allowed("b").await], [false, true]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn whatever_the_api_server_accepts_is_judged_and_counted() {
    let hook = Webhook::start(1, &[]).await;
    let create =
        |at: &str, object: &Value| hook.cluster.kubectl(&format!("create -n {at} -f -"), object);
    hook.node("n", json!({}), json!({GPU: 8, "ephemeral-storage": "1Ei"})).await;
    hook.policy(json!({"namespaces": {"a": {"gpuQuota": 0}, "b": {"gpuQuota": 100}}})).await;
    let deep = (0..200).fold(json!({}), |inner, _| json!({"f:x": inner}));
    let config = json!([{"opaque": {"driver": "gpu.nvidia.com", "parameters": deep}}]);
    let requests =
        json!([{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 8}}]);
    let spec = json!({"spec": {"devices": {"requests": requests, "config": config}}});
    let template = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": spec});
    create("a", &template).and(create("b", &template)).unwrap();

    let container = |patch: Value| gpu_pod(8, json!({"spec": {"containers": patch}}));
    let limit =
        |name: &str, amount: &str| container(json!({"resources": {"limits": {name: amount}}}));
    let managed = |time: &str, fields: Value| {
        let entry = json!({"manager": "m", "operation": "Update", "apiVersion": "v1", "time": time, "fieldsType": "FieldsV1", "fieldsV1": fields});
        gpu_pod(8, json!({"metadata": {"managedFields": [entry]}}))
    };
    let pods = [
        limit("ephemeral-storage", "1Ei"),
        limit("memory", "1E"),
        limit("memory", "1e400"),
        limit("cpu", "5u"),
        managed("9999-12-31T23:59:59Z", json!({"f:x": {}})),
        managed("2026-01-01T00:00:00Z", deep),
        container(json!({"env": [{"name": "X", "value": "<".repeat(1_300_000)}]})),
        gpu_pod(
            0,
            json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}}),
        ),
    ];
    for (index, pod) in pods.into_iter().enumerate() {
        let pod = merged(pod, json!({"metadata": {"name": format!("p{index}")}}));
        // kubectl would escape each `<`, and so pass the API server's limit on a request.
        let create = async |at| match pod["spec"]["containers"][0].get("env") {
            Some(_) => hook.create(at, pod.clone()).await.map(drop),
            None => create(at, &pod).map(drop),
        };
        let why = create("a").await.unwrap_err();
        assert!(why.contains("namespaceQuota: it asks for 8 GPUs"), "{index}: {why}");
        create("b").await.unwrap();
        let held = json!({"b": 8.0 * (index + 1) as f64});
        hook.inventory_shows("the pod", |all| all["heldByNamespace"] == held).await;
    }
}
