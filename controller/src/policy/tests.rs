//! The decision and its arithmetic, with no cluster.

use std::collections::BTreeMap;

use anteroom_config::policy::{GpuPolicy, Policy};
use anteroom_config::resource::Validated;
use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::spend::{Spend, month_of};
use super::vram::VramEstimate;
use super::{Gaps, PolicyContext, ReviewKind, round_gpus};
use crate::inventory::{EngineArgs, GIB, Inventory, Kind, Pod};

pub fn policy(spec: Value) -> Policy {
    GpuPolicy::read_spec(&spec).unwrap()
}

/// A ledger in which the namespace `n` has spent this much.
pub fn spent(amount: f64, now: DateTime<Utc>) -> Spend {
    serde_json::from_value(json!({"months": {month_of(now): {"n": amount}}})).unwrap()
}

fn time(text: &str) -> DateTime<Utc> {
    text.parse().unwrap()
}

pub fn gpus(count: u32) -> Value {
    json!({"resources": {"limits": {"nvidia.com/gpu": count}}})
}

pub fn pod(uid: &str, spec: Value) -> Value {
    json!({"metadata": {"uid": uid, "namespace": "n", "creationTimestamp": "2026-01-01T00:00:00Z"}, "spec": spec})
}

fn add_pod(inventory: &mut Inventory, uid: &str, spec: Value) {
    inventory.apply(Utc::now(), Kind::Pod, &pod(uid, spec)).unwrap();
}

/// The rules that a pod breaks at this time, once mutated.
fn violated(spec: Value, now: &str, pod: &mut Value) -> Vec<&'static str> {
    let (policies, inventory) =
        (BTreeMap::from([("p".to_owned(), policy(spec))]), Inventory::default());
    let verdict = PolicyContext::new(&policies, &inventory, time(now))
        .mutate_and_validate(pod, ReviewKind::Create);
    verdict.unwrap().violations.iter().map(|finding| finding.rule).collect()
}

#[test]
fn a_pod_s_gpus_are_its_effective_request() {
    let sidecar =
        json!({"restartPolicy": "Always", "resources": {"requests": {"nvidia.com/gpu": "1000m"}}});
    let cases = [
        (json!([gpus(4)]), json!([gpus(1), gpus(1)]), 4.0),
        (json!([sidecar, gpus(2)]), json!([gpus(1)]), 3.0),
        (json!([gpus(2), sidecar]), json!([gpus(1)]), 2.0),
        (json!([sidecar]), json!([gpus(2)]), 3.0),
        (
            json!([]),
            json!([{"resources": {"limits": {"nvidia.com/gpumem": 9, "gpu.intel.com/monitoring": 1, "amd.com/cpx_nps4": 2}}}]),
            0.25,
        ),
        (
            json!([]),
            json!([{"resources": {"limits": {"nvidia.com/mig-1g.10gb.me": 7, "gpu.intel.com/xe": 1}}}]),
            2.0,
        ),
    ];
    for (init, containers, expected) in cases {
        let mut inventory = Inventory::default();
        add_pod(&mut inventory, "p", json!({"initContainers": init, "containers": containers}));
        assert_eq!(inventory.usage.in_namespace("n"), expected, "{init} {containers}");
    }
}

#[test]
fn an_extreme_quantity_hides_neither_a_pod_nor_a_node() {
    for amount in ["1Ei", "1E", "1e400", "100n", "5u"] {
        let (mut inventory, all) =
            (Inventory::default(), json!({"nvidia.com/gpu": "8", "x": amount}));
        let node = json!({"metadata": {"name": "a"}, "status": {"allocatable": all}});
        inventory.apply(Utc::now(), Kind::Node, &node).unwrap();
        let spec =
            json!({"containers": [{"resources": {"limits": all}}], "overhead": {"x": amount}});
        add_pod(&mut inventory, "p", spec.clone());
        assert_eq!((inventory.gpus(), inventory.usage.in_namespace("n")), (8.0, 8.0), "{amount}");
        let quota = json!({"namespaces": {"n": {"gpuQuota": 0}}});
        assert_eq!(
            violated(quota, "2026-01-01T00:00:00Z", &mut pod("p", spec)),
            ["namespaceQuota"]
        );
    }
}

#[test]
fn shares_count_as_their_fraction_and_a_shared_claim_counts_once() {
    let (mut inventory, now) = (Inventory::default(), Utc::now());
    let sliced = json!({"metadata": {"name": "a", "labels": {"nvidia.com/gpu.replicas": "4"}}, "status": {"allocatable": {"nvidia.com/gpu": "8"}}});
    add_pod(&mut inventory, "share", json!({"nodeName": "a", "containers": [gpus(1)]}));
    inventory.apply(now, Kind::Node, &sliced).unwrap();
    assert_eq!((inventory.gpus(), inventory.usage.in_namespace("n")), (2.0, 0.25));
    for uid in ["one", "two"] {
        add_pod(&mut inventory, uid, json!({"resourceClaims": [{"resourceClaimName": "c"}]}));
    }
    let choices = json!([{"deviceClassName": "gpu.nvidia.com", "count": 2}, {"deviceClassName": "mig.nvidia.com"}]);
    let requests = json!([{"firstAvailable": choices}, {"exactly": {"deviceClassName": "compute-domain-daemon.nvidia.com"}}]);
    inventory.apply(now, Kind::Claim, &json!({"metadata": {"namespace": "n", "name": "c"}, "spec": {"devices": {"requests": requests}}})).unwrap();
    inventory.recount_pods(now);
    let left = ["one", "two", "share"].map(|uid| {
        let before = inventory.usage.in_namespace("n");
        inventory.remove(now, Kind::Pod, uid);
        before
    });
    assert_eq!((left, inventory.usage.namespaces().count()), ([2.25, 2.25, 0.25], 0));
}

/// Start-up logs of vLLM 0.19 on an H100, from llm-d-incubation/llm-d-planner pull request 205.
#[test]
fn estimates_match_measured_weights_and_kv_sizes() {
    let gqa = |billions: f64, [layers, heads, kv_heads, hidden, vocabulary]: [u32; 5]| json!({"parameters": billions, "layers": layers, "heads": heads, "kvHeads": kv_heads, "headSize": 128, "hiddenSize": hidden, "vocabulary": vocabulary});
    let config = |billions: f64, config: Value| json!({"parameters": billions, "configJson": config.to_string()});
    let latent = json!({"num_hidden_layers": 27, "kv_lora_rank": 512, "qk_rope_head_dim": 64});
    let gemma = json!({"num_hidden_layers": 62, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024, "sliding_window_pattern": 6});
    let llama = gqa(8.03, [32, 32, 8, 4096, 128_256]);
    let rows = [
        (llama.clone(), "", 14.99, 131_072),
        (llama.clone(), "--kv-cache-dtype fp8", 14.99, 65_536),
        (llama.clone(), "--tensor-parallel-size=2", 7.51, 65_536),
        (llama, "--quantization gptq", 5.38, 131_072),
        (gqa(7.62, [28, 28, 4, 3584, 152_064]), "", 14.25, 57_344),
        (gqa(6.74, [32, 32, 32, 4096, 32_016]), "", 12.56, 524_288),
        (gqa(70.6, [80, 64, 8, 8192, 128_256]), "--num-shard 2 --quantize fp8", 33.88, 163_840),
        (gqa(72.7, [80, 64, 8, 8192, 152_064]), "-tp 2", 67.80, 163_840),
        (gqa(30.5, [48, 32, 4, 2048, 151_936]), "", 56.88, 98_304),
        (config(15.7, latent.clone()), "", 29.43, 31_104),
        (config(16.4, json!({"text_config": latent})), "--tensor_parallel_size 2", 15.53, 31_104),
        (config(27.4, json!({"text_config": gemma})), "", 51.45, 573_440),
    ];
    for (model, flags, weights, per_token) in rows {
        let mut container = gpus(1);
        container["command"] = json!(["sh", "-c", format!("vllm serve m {flags}")]);
        let pod = Pod::read(&pod("p", json!({"containers": [container]}))).unwrap();
        let engine = EngineArgs::of(&pod, &Default::default());
        let models = policy(json!({"models": {"m": model}})).models;
        let estimate =
            VramEstimate::new(models[&engine.names[0]].shape().unwrap(), &engine, 1).unwrap();
        let row = format!("{model} {flags}: {estimate}");
        assert!((estimate.weights / GIB / weights - 1.0).abs() < 0.05, "{row}");
        assert!((estimate.kv_per_token / f64::from(per_token) - 1.0).abs() < 0.01, "{row}");
    }
}

#[test]
fn a_window_follows_its_time_zone_past_midnight() {
    let window =
        json!({"days": ["Fri"], "start": "22:00", "end": "06:00", "timeZone": "America/New_York"});
    let spec = json!({"batch": {"priorityClasses": ["low"], "blockedWindows": [window]}});
    let low = pod("p", json!({"priorityClassName": "low", "containers": [gpus(1)]}));
    let blocked = |now| !violated(spec.clone(), now, &mut low.clone()).is_empty();
    let times = [
        "2026-07-04T01:59:00Z",
        "2026-07-04T02:00:00Z",
        "2026-07-04T09:59:00Z",
        "2026-07-04T10:00:00Z",
        "2026-07-05T03:00:00Z",
    ];
    assert_eq!(times.map(blocked), [false, true, true, false, false]);
}

#[test]
fn mutations_keep_unknown_fields_and_change_nothing_twice() {
    let mutations = json!({"placement": {"defaultClass": "a100"}, "modelVersionFromImage": true, "defaultMemoryLimit": "1Gi"});
    let mut container = gpus(1);
    (container["image"], container["futureField"]) =
        ("registry:5000/vllm:v1.2@sha256:ab".into(), json!({"x": 1}));
    let original = pod("p", json!({"containers": [container], "alsoNew": [1]}));
    let mutated = |mode: &str, mut pod: Value| {
        violated(json!({"mode": mode, "mutations": mutations}), "2026-01-01T00:00:00Z", &mut pod);
        pod
    };
    let once = mutated("Enforce", original.clone());
    let patch = json!(json_patch::diff(&original, &once));
    assert!(
        patch.as_array().unwrap().iter().all(|step| step["op"] == "add")
            && once["metadata"]["labels"]["model-version"] == "v1.2",
        "{patch}"
    );
    assert_eq!(
        (mutated("Enforce", once.clone()), mutated("Warn", original.clone())),
        (once, original)
    );
}

#[test]
fn spend_is_the_same_however_it_is_split_between_replicas_and_months() {
    let (mut inventory, start) = (Inventory::default(), time("2026-01-31T22:00:00Z"));
    for uid in ["stays", "ends"] {
        add_pod(&mut inventory, uid, json!({"nodeName": "a", "containers": [gpus(2)]}));
    }
    add_pod(&mut inventory, "pending", json!({"containers": [gpus(2)]}));
    let budget = policy(json!({"budget": {"pricePerGpuHour": 1.5}})).budget;
    inventory.remove(start + TimeDelta::hours(1), Kind::Pod, "ends");
    for minutes in [&[0, 300][..], &[0, 30, 90, 80, 90, 121, 300]] {
        let mut spend = Spend::default();
        for &minute in minutes {
            spend.advance(start + TimeDelta::minutes(minute), &inventory, &budget);
            spend = serde_json::from_str(&serde_json::to_string(&spend).unwrap()).unwrap();
        }
        let spent = |hours| round_gpus(spend.this_month(start + TimeDelta::hours(hours))["n"]);
        assert_eq!([0, 5].map(spent), [9.0, 9.0]);
    }
}

#[test]
fn a_pod_that_finished_while_no_controller_ran_is_charged_once_until_its_end() {
    let (mut inventory, mut spend) = (Inventory::default(), Spend::default());
    let budget = policy(json!({"budget": {"pricePerGpuHour": 1}})).budget;
    spend.advance(time("2026-01-01T01:00:00Z"), &inventory, &budget);
    let mut done = pod("p", json!({"nodeName": "a", "containers": [gpus(2)]}));
    let state = json!({"terminated": {"finishedAt": "2026-01-01T04:00:00Z"}});
    done["status"] = json!({"phase": "Succeeded", "containerStatuses": [{"state": state}]});
    for now in ["2026-01-01T09:00:00Z", "2026-01-01T10:00:00Z"].map(time) {
        inventory.apply(now, Kind::Pod, &done).unwrap();
        spend.advance(now, &inventory, &budget);
        inventory.ended.forget_before(now + TimeDelta::minutes(1));
        assert_eq!(spend.of("n", now), 6.0);
    }
}

#[test]
fn each_oom_kill_is_counted_once() {
    let mut inventory = Inventory::default();
    for (state, restarts) in
        [("none", 0), ("state", 0), ("state", 0), ("lastState", 1), ("state", 1)]
    {
        let mut object = pod("p", json!({"containers": [gpus(1)]}));
        object["status"] = json!({"containerStatuses": [{state: {"terminated": {"reason": "OOMKilled"}}, "restartCount": restarts}]});
        inventory.apply(Utc::now(), Kind::Pod, &object).unwrap();
    }
    assert_eq!(inventory.oom_kills["n"], 2);
}

#[test]
fn pods_that_belong_on_a_node_are_not_kept_off_it_and_audit_patches_nothing() {
    let is_changed = |mode: &str, pod: &Value| {
        let (spec, mut own) =
            (json!({"mode": mode, "mutations": {"keepOffGpuNodes": true}}), pod.clone());
        violated(spec, "2026-01-01T00:00:00Z", &mut own);
        own != *pod
    };
    let plain = pod("p", json!({"containers": [gpus(0)], "tolerations": [{"operator": "Exists"}]}));
    assert_eq!(["Enforce", "Audit"].map(|mode| is_changed(mode, &plain)), [true, false]);
    for (part, field, value) in [
        ("metadata", "ownerReferences", json!([{"kind": "DaemonSet", "name": "d"}])),
        ("metadata", "annotations", json!({"kubernetes.io/config.mirror": "hash"})),
        ("spec", "nodeName", json!("a")),
    ] {
        let mut pinned = plain.clone();
        pinned[part][field] = value;
        assert!(!is_changed("Enforce", &pinned), "{field}");
    }
}

#[test]
fn a_window_may_end_at_24_00() {
    let window = json!({"start": "18:00", "end": "24:00", "timeZone": "UTC"});
    let spec = json!({"batch": {"priorityClasses": ["low"], "blockedWindows": [window]}});
    let low = pod("p", json!({"priorityClassName": "low", "containers": [gpus(1)]}));
    let blocked = |now| !violated(spec.clone(), now, &mut low.clone()).is_empty();
    assert_eq!(["2026-07-04T23:59:59Z", "2026-07-05T00:00:00Z"].map(blocked), [true, false]);
}

#[test]
fn no_model_is_denied_on_an_outdated_view_of_the_nodes() {
    let model = json!({"parameters": 70, "layers": 80, "kvHeads": 8, "headSize": 128});
    let policies = BTreeMap::from([(
        "p".to_owned(),
        policy(json!({"vramFit": true, "models": {"m": model}})),
    )]);
    let (mut inventory, mut container) = (Inventory::default(), gpus(1));
    let node = json!({"metadata": {"name": "a", "labels": {"nvidia.com/gpu.memory": "23034"}}, "status": {"allocatable": {"nvidia.com/gpu": 1}}});
    inventory.apply(Utc::now(), Kind::Node, &node).unwrap();
    container["command"] = json!(["vllm", "serve", "m"]);
    let pod = Pod::read(&pod("p", json!({"containers": [container]}))).unwrap();
    let judge = |gaps| {
        let context =
            PolicyContext { gaps, ..PolicyContext::new(&policies, &inventory, Utc::now()) };
        let verdict = context.validate(&pod, ReviewKind::Create);
        (verdict.violations.len(), verdict.unjudged.len())
    };
    assert_eq!([Gaps::default(), Gaps::of([Kind::Node], false)].map(judge), [(1, 0), (0, 1)]);
}
