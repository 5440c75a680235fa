//! The admission webhook behind a real API server and scheduler, and `anteroom review`.

use futures_util::future::join_all;

use crate::commands::run;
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

fn models() -> Value {
    let model = |billions: u32| json!({"parameters": billions, "layers": 32, "kvHeads": 8, "headSize": 128, "contextLength": 4096});
    json!({"models": {"1b": model(1), "8b": model(8), "70b": model(70)}})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn rules_about_the_pod_itself() {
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

    // K1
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
    // K4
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
    hook.refuses("deviceClasses", "a", claiming.clone()).await;
    hook.create("b", claiming).await.unwrap();

    let rotations = || {
        hook.controllers[0].stderr.all().iter().filter(|line| line.contains("was rotated")).count()
    };
    eventually("two rotations", async || {
        hook.trial("b", one()).await.map(|_| rotations() >= 3).unwrap().then_some(())
    })
    .await;
    hook.trial("b", one()).await.unwrap();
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
    for over in [of(3), set(2), job(5)] {
        assert!(apply(over).unwrap_err().contains("gpusPerPod"));
    }
    for within in [merged(of(2), json!({"spec": {"replicas": 3}})), set(1), job(4)] {
        apply(within).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn rules_that_count() {
    let hook = Webhook::start(2, &[]).await;
    hook.cluster.node("n", json!({}), json!({GPU: 2})).await;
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

    let budget = json!({"budget": {"pricePerGpuHour": 3600, "overrideGroups": ["system:masters"]}, "namespaces": {"a": {"monthlyBudget": 1}}});
    hook.policy(merged(budget.clone(), json!({"namespaces": {"a": {"monthlyBudget": 1000}}})))
        .await;
    hook.trial("a", one()).await.unwrap();
    hook.policy(budget).await;
    eventually("the budget to run out", async || hook.trial("a", one()).await.err()).await;
    pause(5500).await;
    hook.refuses("budget", "a", one()).await;
    hook.trial(
        "a",
        gpu_pod(
            1,
            json!({"metadata": {"annotations": {"anteroom.dev/budget-override": "launch"}}}),
        ),
    )
    .await
    .unwrap();
    assert!(
        hook.controllers.iter().any(|controller| controller
            .stdout
            .all()
            .concat()
            .contains("was overridden: launch"))
    );

    hook.delete_pods().await;
    hook.policy(json!({"maxReplicasPerModel": 1})).await;
    hook.create("a", serving("--model 8b")).await.unwrap();
    hook.refuses("replicasPerModel", "a", serving("--model 8b")).await;
    hook.create("a", serving("--model 1b")).await.unwrap();

    // K2, with K3's change of policy in its midst
    hook.delete_pods().await;
    let quotas = |extra: u32| json!({"failClosed": true, "maxGpusPerPod": extra, "namespaces": {"a": {"gpuQuota": 10}, "b": {"gpuQuota": 10}}});
    hook.policy(quotas(1)).await;
    assert!(join_all((0..20).map(|_| hook.trial("a", one()))).await.iter().all(Result::is_ok));
    let burst = async |namespace| {
        join_all((0..200).map(|_| hook.create(namespace, one()))).await.iter().flatten().count()
    };
    let meanwhile = async {
        pause(200).await;
        hook.policy(quotas(2)).await
    };
    assert_eq!(tokio::join!(burst("a"), meanwhile).0, 10);
    assert!(
        hook.controllers.iter().all(|controller| controller
            .stdout
            .all()
            .concat()
            .contains("namespaceQuota"))
    );
    hook.refuses("namespaceQuota", "a", one()).await;
    let kill = async {
        eventually("the burst to begin", async || {
            hook.get("/inventory").await["heldByNamespace"].get("b").map(drop)
        })
        .await;
        hook.controllers[0].signal("KILL");
    };
    assert!((1..=10).contains(&tokio::join!(burst("b"), kill).0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn rules_and_mutations_about_nodes() {
    let hook = Webhook::start(1, &[]).await;
    let labels = |class: &str, mib: &str| json!({"gpu-class": class, "nvidia.com/gpu.memory": mib, "nvidia.com/gpu.product": class});
    hook.cluster.node("small", labels("t4", "15360"), json!({GPU: 8})).await;
    hook.cluster.node("large", labels("h100", "81920"), json!({GPU: 4})).await;
    hook.cluster
        .node(
            "mig",
            json!({}),
            json!({SLICE: 3, "nvidia.com/mig-1g.5gb": 1, "nvidia.com/mig-7g.80gb": 1}),
        )
        .await;
    hook.cluster.node("cpu", json!({}), json!({"cpu": "1"})).await;
    let on = |class: &str| json!({"spec": {"nodeSelector": {"gpu-class": class}}});

    hook.policy(merged(models(), json!({"vramFit": true, "scarcityThreshold": 0.2}))).await;
    assert!(
        hook.refuses("vramFit", "a", serving("--model 70b"))
            .await
            .contains("weights 130.39 + KV cache 0.50")
    );
    hook.trial("a", serving("--model 1b")).await.unwrap();
    for _ in 0..3 {
        assert_eq!(hook.lands_on("a", serving("--model 8b --max-model-len 32k")).await, "large");
    }
    assert!(hook.refuses("scarcity", "a", serving("--model 1b")).await.contains(SLICE));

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
    pause(1500).await;
    hook.refuses("tenantIsolation", "b", one()).await;
    hook.cluster.kubectl("annotate node large anteroom.dev/gpu-reset=true", "").unwrap();
    pause(300).await;
    assert_eq!(hook.lands_on("b", one()).await, "large");
    hook.refuses("tenantIsolation", "a", merged(one(), on("h100"))).await;

    for name in ["shared-1", "shared-2"] {
        hook.cluster
            .node(
                name,
                merged(labels("shared", "40960"), json!({"nvidia.com/gpu.replicas": "4"})),
                json!({GPU: 4}),
            )
            .await;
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
    hook.trial("b", sharing("0.2")).await.unwrap();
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
    eventually("the reading", async || {
        hook.get("/inventory")
            .await
            .to_string()
            .contains(r#""headroomBytes":1073741824.0"#)
            .then_some(())
    })
    .await;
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
        &hook.cluster,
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
        trusting(&cert).build().unwrap().post(&url).body(vec![b' '; 8 << 20]).send().await;
    assert!(oversized.map_or(true, |reply| reply.status() == 413));

    // K5, asked directly, since this API server would drop the fields itself.
    let future = gpu_pod(1, json!({"spec": {"future": 1, "containers": {"future": [2]}}}));
    let review =
        json!({"request": {"uid": "u", "operation": "CREATE", "namespace": "b", "object": future}});
    let reply: Value = http
        .post(url.replace("validate", "mutate"))
        .json(&review)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    let patch: k8s_openapi::ByteString =
        serde_json::from_value(reply["response"]["patch"].clone()).unwrap();
    let only = json!([{"op": "add", "path": "/spec/containers/0/resources/limits/memory", "value": "1024"}]);
    assert_eq!(serde_json::from_slice::<Value>(&patch.0).unwrap(), only);

    hook.cluster.api_server.signal("KILL");
    let allowed = async |namespace: &str| {
        let review = json!({"request": {"uid": "u", "operation": "CREATE", "namespace": namespace, "object": one()}});
        http.post(&url).json(&review).send().await.unwrap().json::<Value>().await.unwrap()["response"]["allowed"].take()
    };
    supplied.stderr.containing("a watch failed").await;
    assert_eq!([allowed("a").await, allowed("b").await], [false, true]);
}

#[test]
fn review_judges_manifests_as_people_write_them() {
    let (policy, file) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../config/examples/gpu-policy.yaml"),
        tempfile::NamedTempFile::new().unwrap(),
    );
    assert!(run(&["check", policy]).0);
    let review = |text: String| {
        std::fs::write(&file, text).unwrap();
        run(&["review", "--policy", policy, file.path().to_str().unwrap()])
    };
    let list =
        json!({"kind": "List", "items": [{"kind": "Service"}, deployment(gpu_pod(2, json!({})))]});
    let (ok, said) = review(format!("---\n# Source: chart/empty.yaml\n---\n{list}\n"));
    assert!(
        !ok && said.contains("violates requiredLabels") && said.contains("violates gpusPerPod"),
        "{said}"
    );
    let piped = finish(&mut anteroom(&["review", "--policy", policy]), &list).unwrap_err();
    assert!(piped.contains("violates gpusPerPod"), "{piped}");
    let (ok, said) = review(
        merged(
            serving("--model llama-3.1-8b"),
            json!({"metadata": {"labels": {"model-version": "v1.3.2"}}}),
        )
        .to_string(),
    );
    assert!(
        ok && said.contains("not judged: clusterCap")
            && said.contains("weights 14.96 + KV cache 16.00"),
        "{said}"
    );
}
