//! What a review costs in a large cluster, and what the webhook adds to creating a pod.

use std::collections::BTreeMap;
use std::time::Instant;

use anteroom_config::policy::GpuPolicy;
use anteroom_config::resource::Validated;
use anteroom_controller::{Inventory, Kind, Pod, PolicyContext, ReviewKind};
use anteroom_loadtest::score::{quantile, sorted};
use futures_util::{StreamExt, stream};

use crate::harness::*;
use crate::print_table;

const NODES: usize = 5000;
const PODS: usize = 50_000;
const HELD: usize = 5000;
const RELEASES: usize = 50;

fn rules() -> Value {
    let model = json!({"parameters": 8, "layers": 32, "kvHeads": 8, "headSize": 128, "contextLength": 8192, "maxInstancesPerGpu": 2});
    json!({
        "mode": "Enforce", "maxGpusPerPod": 8, "vramFit": true, "sharedMemoryThreshold": 0.85, "scarcityThreshold": 0.7,
        "models": {"8b": model}, "mutations": {"placement": {}, "modelVersionFromImage": true, "defaultMemoryLimit": "1Gi"},
    })
}

fn pod(number: usize) -> Value {
    let metadata =
        json!({"uid": format!("{number:036}"), "namespace": format!("team-{}", number % 100)});
    gpu_pod(
        1,
        json!({"metadata": metadata, "spec": {"containers": {"args": ["--model", "8b", "--gpu-memory-utilization", "0.3"]}}}),
    )
}

fn row(name: &str, millis: Vec<f64>) -> [String; 3] {
    let millis = sorted(millis.into_iter());
    [
        name.to_owned(),
        format!("{:.2}", quantile(&millis, 0.5)),
        format!("{:.2}", quantile(&millis, 0.99)),
    ]
}

/// Every pod holds a GPU; a fifth of the nodes are time-sliced, and a fifth too small for the model.
pub fn reviews() {
    let (mut inventory, now) = (Inventory::default(), chrono::Utc::now());
    for number in 0..NODES {
        let (memory, replicas) =
            [("81920", 4), ("15360", 1), ("81920", 1), ("81920", 1), ("81920", 1)]
                [number / 100 % 5];
        let labels = json!({"kubernetes.io/hostname": format!("node-{number}"), "anteroom.dev/tenant": format!("team-{}", number % 100), "nvidia.com/gpu.memory": memory, "nvidia.com/gpu.replicas": replicas.to_string()});
        let labels = (0..40).fold(labels, |labels, n| {
            merged(labels, json!({format!("feature.node.kubernetes.io/some-feature-{n}"): "true"}))
        });
        let node = json!({"metadata": {"name": format!("node-{number}"), "labels": labels}, "status": {"allocatable": {"nvidia.com/gpu": 16 * replicas}}});
        inventory.apply(now, Kind::Node, &node).unwrap();
    }
    (0..PODS).for_each(|number| {
        let node = json!({"spec": {"nodeName": format!("node-{}", number % NODES)}});
        inventory.apply(now, Kind::Pod, &merged(pod(number), node)).unwrap();
    });
    let spec = merged(rules(), json!({"clusterGpuCap": 1e6, "maxReplicasPerModel": PODS}));
    let mut rows = Vec::new();
    for (name, is_bare, isolation) in [
        ("a workload's pod", false, false),
        ("a bare pod", true, false),
        ("a bare pod, with tenant isolation", true, true),
    ] {
        let spec = merged(spec.clone(), json!({"tenantIsolation": isolation}));
        let policies = BTreeMap::from([("p".to_owned(), GpuPolicy::read_spec(&spec).unwrap())]);
        let context = PolicyContext::new(&policies, &inventory, now);
        let (mut mutating, mut validating) = (Vec::new(), Vec::new());
        for number in PODS..PODS + 1000 {
            let mut json = if is_bare { pod(number) } else { owned("job", pod(number)) };
            let start = Instant::now();
            context.mutate(&mut json).unwrap();
            context.gate_or_place(&mut json).unwrap();
            mutating.push(start.elapsed().as_secs_f64() * 1e3);
            let start = Instant::now();
            let verdict = context.validate(&Pod::read(&json).unwrap(), ReviewKind::Create);
            assert!(verdict.violations.is_empty());
            validating.push(start.elapsed().as_secs_f64() * 1e3);
        }
        rows.extend([
            row(&format!("mutating {name}"), mutating),
            row(&format!("validating {name}"), validating),
        ]);
    }
    print_table(["Review", "Median ms", "p99 ms"], rows);
    println!("Peak memory: {} MB", memory_of(std::process::id(), "VmHWM") / 1_000_000);
}

/// Creates go in turn to an exempt namespace, to a plain one, and to one with a quota.
pub async fn creates() {
    let hook = Webhook::start(1, &[]).await;
    // The quota is the one rule that counts pods, so only its namespace takes reservations.
    hook.policy(json!({"maxGpusPerPod": 8, "namespaces": {"b": {"gpuQuota": 1000}}})).await;
    let (mut times, before) = ([Vec::new(), Vec::new(), Vec::new()], hook.writes(&["configmaps"]));
    for (turn, namespace) in ["anteroom", "a", "b"].iter().enumerate().cycle().take(600) {
        let start = Instant::now();
        hook.create(namespace, gpu_pod(1, json!({}))).await.unwrap();
        times[turn].push(start.elapsed().as_secs_f64() * 1e3);
    }
    assert_eq!(hook.writes(&["configmaps"]) - before, 200.0, "one reservation for each pod in b");
    let names = ["without the webhook", "with it", "with it and a reservation"];
    print_table(
        ["Pod create", "Median ms", "p99 ms"],
        names.into_iter().zip(times).map(|(name, times)| row(name, times)),
    );
}

/// What 5,000 held pods cost while nothing changes, and how soon the first of them takes new room.
pub async fn held() {
    let hook = Webhook::start(1, &[]).await;
    hook.policy(json!({"namespaces": {"a": {"gpuQuota": 1}}})).await;
    let mut names =
        vec![hook.create("a", gpu_pod(1, json!({}))).await.unwrap()["metadata"]["name"].take()];
    let create = |number: usize| {
        hook.create("a", owned(&format!("job-{}", number % 50), gpu_pod(1, json!({}))))
    };
    for number in 0..RELEASES {
        names.push(create(number).await.unwrap()["metadata"]["name"].take());
    }
    stream::iter(RELEASES..HELD)
        .map(create)
        .buffer_unordered(8)
        .for_each(async |pod| _ = pod.unwrap())
        .await;
    let (writes, mut before) = (|| hook.writes(&["pods", "events", "configmaps", "nodes"]), 0.0);
    eventually("the writes to stop", async || {
        pause(2000).await;
        (std::mem::replace(&mut before, writes()) == before).then_some(())
    })
    .await;
    pause(15_000).await;
    println!("Writes in 15 s with {HELD} held pods: {}", writes() - before);
    let (path, mut times) = (
        |name: &Value| format!("/api/v1/namespaces/a/pods/{}", name.as_str().unwrap()),
        Vec::new(),
    );
    for pair in names.windows(2) {
        hook.cluster.api.call("DELETE", &path(&pair[0]), &json!({})).await;
        let start = Instant::now();
        eventually("a release", async || {
            (!is_held(&hook.get(&path(&pair[1])).await)).then_some(())
        })
        .await;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    print_table(["Held pod", "Median ms", "p99 ms"], [row("from room to release", times)]);
}
