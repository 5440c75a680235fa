//! The order of release, with no cluster.

use std::collections::BTreeMap;

use anteroom_config::policy::Policy;
use chrono::{DateTime, TimeDelta, Utc};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::plan::plan;
use super::stranded::overdue;
use crate::inventory::pod::GATE;
use crate::inventory::{HeldPod, Inventory, Kind};
use crate::policy::PolicyContext;
use crate::policy::spend::{Override, Spend};
use crate::policy::tests::{gpus, pod, policy, spent};

struct Rig {
    policies: BTreeMap<String, Policy>,
    inventory: Inventory,
    spend: Spend,
    now: DateTime<Utc>,
    /// By UID.
    pods: BTreeMap<String, Value>,
}

impl Rig {
    fn new(mut spec: Value) -> Self {
        spec["mode"] = "Enforce".into();
        let (policies, now) = (
            BTreeMap::from([("p".to_owned(), policy(spec))]),
            "2026-01-01T00:00:00Z".parse().unwrap(),
        );
        Self {
            policies,
            inventory: Inventory::default(),
            spend: Spend::default(),
            now,
            pods: BTreeMap::new(),
        }
    }

    /// Adds a held pod. One called `web-1` is the Deployment `web`'s, and one called `job-1` a Job's.
    fn add(&mut self, uid: &str, count: u32, priority: i32) -> &mut Self {
        self.add_with(uid, count, json!({"spec": {"priority": priority}}))
    }

    /// Adds a held pod of one GPU, of this revision of `web`.
    fn add_of(&mut self, uid: &str, revision: &str) -> &mut Self {
        self.add_with(uid, 1, of_revision(revision))
    }

    fn add_with(&mut self, uid: &str, count: u32, patch: Value) -> &mut Self {
        let mut pod =
            pod(uid, json!({"containers": [gpus(count)], "schedulingGates": [{"name": GATE}]}));
        let name = uid.split('-').next().unwrap();
        let (kind, name) = if name.starts_with("job") {
            ("Job", name.to_owned())
        } else {
            ("ReplicaSet", format!("{name}-h"))
        };
        pod["metadata"]["ownerReferences"] =
            json!([{"kind": kind, "name": name, "uid": name, "controller": true}]);
        pod["metadata"]["labels"] = json!({"pod-template-hash": "h"});
        self.pods.insert(uid.to_owned(), pod);
        self.patch(uid, &patch)
    }

    fn patch(&mut self, uid: &str, patch: &Value) -> &mut Self {
        let pod = self.pods.get_mut(uid).unwrap();
        json_patch::merge(pod, patch);
        self.inventory.apply(self.now, Kind::Pod, pod).unwrap();
        self
    }

    /// Adds or changes a node with one GPU in 8 shares.
    fn shared_node(&mut self, name: &str, spec: Value) -> &mut Self {
        let labels = json!({"nvidia.com/gpu.memory": "40960", "nvidia.com/gpu.replicas": "8"});
        let node = json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"allocatable": {"nvidia.com/gpu": "8"}}});
        self.inventory.apply(self.now, Kind::Node, &node).unwrap();
        self
    }

    /// Adds a held pod of which two fit a shared GPU.
    fn add_share(&mut self, uid: &str) -> &mut Self {
        let mut container = gpus(1);
        container["args"] = json!(["--gpu-memory-utilization=0.4"]);
        self.add_with(uid, 1, json!({"spec": {"containers": [container]}}))
    }

    fn node_of(&self, uid: &str) -> &Value {
        &self.pods[uid]["metadata"]["annotations"]["anteroom.dev/node"]
    }

    fn spend_all(&mut self) -> &mut Self {
        self.spend = spent(5.0, self.now);
        self
    }

    fn end(&mut self, uid: &str) -> &mut Self {
        self.inventory.remove(self.now, Kind::Pod, uid);
        self
    }

    fn scale(&mut self, name: &str, replicas: u32) -> &mut Self {
        let deployment = json!({"metadata": {"namespace": "n", "name": name, "uid": name}, "spec": {"replicas": replicas}});
        self.inventory.apply(self.now, Kind::Deployment, &deployment).unwrap();
        self
    }

    /// Makes one pass, and returns whom it released.
    fn pass(&mut self) -> Vec<String> {
        let context = PolicyContext {
            spend: &self.spend,
            ..PolicyContext::new(&self.policies, &self.inventory, self.now)
        };
        let releases = plan(context, |_| true, |_| true).0.releases;
        let release = |(held, patch): (std::sync::Arc<HeldPod>, Value)| {
            self.patch(&held.pod.metadata.uid, &patch);
            held.pod.metadata.uid.clone()
        };
        releases.into_iter().map(release).collect()
    }
}

fn of_revision(revision: &str) -> Value {
    let owner =
        json!({"kind": "ReplicaSet", "name": format!("web-{revision}"), "controller": true});
    json!({"metadata": {"ownerReferences": [owner], "labels": {"pod-template-hash": revision}}})
}

fn owned_by(kind: &str, name: &str, uid: &str, labels: Value) -> Value {
    json!({"metadata": {"ownerReferences": [{"kind": kind, "name": name, "uid": uid, "controller": true}], "labels": labels}})
}

fn budget() -> Value {
    json!({"budget": {"pricePerGpuHour": 1, "overrideGroups": ["platform"]}, "namespaces": {"n": {"monthlyBudget": 5}}})
}

fn quota(gpus: u32) -> Value {
    json!({"namespaces": {"n": {"gpuQuota": gpus}}})
}

#[test]
fn pods_of_any_size_all_run_in_the_end_and_never_pass_the_quota() {
    for seed in 0..20 {
        let (mut rig, mut random, mut running) =
            (Rig::new(quota(8)), StdRng::seed_from_u64(seed), Vec::new());
        for step in 0..200 {
            if step < 60 {
                rig.add(
                    &format!("job{step}"),
                    random.random_range(1..=8),
                    random.random_range(0..3),
                );
            }
            running.extend(rig.pass());
            assert!(rig.inventory.usage.in_namespace("n") <= 8.0, "seed {seed}");
            assert!(!running.is_empty() || rig.inventory.held.is_empty(), "seed {seed}");
            if !running.is_empty() && (step >= 60 || random.random_bool(0.5)) {
                rig.end(&running.swap_remove(random.random_range(0..running.len())));
            }
        }
        assert!(rig.inventory.held.is_empty(), "seed {seed}");
    }
}

#[test]
fn room_is_kept_for_a_large_pod_but_not_from_a_replacement() {
    let mut rig = Rig::new(quota(4));
    assert_eq!(rig.add("web-1", 1, 0).add("job-1", 2, 0).pass(), ["web-1", "job-1"]);
    assert_eq!(
        rig.add("joblarge", 3, 0).add("joblow", 1, -1).add("jobpeer", 1, 0).pass(),
        ["jobpeer"]
    );
    assert!(rig.end("jobpeer").pass().is_empty());
    rig.now += TimeDelta::minutes(2);
    assert_eq!(rig.add("joblate", 1, 0).end("web-1").add("web-2", 1, 0).pass(), ["web-2"]);
    assert_eq!(rig.end("job-1").pass(), ["joblarge"]);
}

#[test]
fn a_pod_that_its_own_workload_keeps_out_keeps_out_no_other() {
    let mut rig = Rig::new(quota(5));
    assert_eq!(
        rig.add("web-1", 2, 9).add("web-2", 2, 9).add("web-3", 2, 9).add("job", 1, 0).pass(),
        ["web-1", "web-2", "job"]
    );
}

#[test]
fn with_the_budget_spent_a_workload_keeps_its_size_through_a_restart_and_no_more() {
    let mut rig = Rig::new(budget());
    assert_eq!(rig.scale("web", 2).add("web-1", 1, 0).add("web-2", 1, 0).pass().len(), 2);
    rig.spend = spent(5.0, rig.now);
    rig.spend.record_sizes(&rig.inventory, &rig.policies);
    rig.inventory = Inventory::default();
    rig.inventory.workloads.restore(rig.spend.sizes.clone());
    rig.scale("web", 3).add("web-big", 2, 0).add("job", 1, 0);
    assert_eq!(
        rig.add("web-3", 1, 0).add("web-4", 1, 0).add("web-5", 1, 0).pass(),
        ["web-3", "web-4"]
    );
    assert!(rig.scale("web", 1).end("web-4").scale("web", 3).pass().is_empty());
}

#[test]
fn a_pod_that_is_stuck_on_a_dead_node_stops_keeping_its_replacement_out() {
    let mut rig = Rig::new(quota(1));
    rig.add("web-1", 1, 0).pass();
    rig.pods.get_mut("web-1").unwrap()["metadata"]["deletionTimestamp"] =
        json!(rig.now + TimeDelta::seconds(30));
    rig.inventory.apply(rig.now, Kind::Pod, &rig.pods["web-1"]).unwrap();
    assert!(rig.add("web-2", 1, 0).pass().is_empty());
    rig.inventory.expire(rig.now + TimeDelta::minutes(2));
    assert_eq!(rig.pass(), ["web-2"]);
}

#[test]
fn with_the_budget_spent_a_rollout_goes_through_and_never_adds_to_a_workload() {
    let mut rig = Rig::new(budget());
    rig.scale("web", 2).add_of("a1", "a").add_of("a2", "a").pass();
    assert_eq!(rig.spend_all().add_of("b1", "b").pass(), ["b1"]);
    // Scaled up in mid-rollout, it would stop no more old pods.
    assert!(rig.scale("web", 10).add_of("b2", "b").add_of("c1", "c").pass().is_empty());
    assert!(rig.end("a1").pass().is_empty());
    assert_eq!(rig.end("a2").pass(), ["b2"]);
    assert_eq!(rig.scale("web", 2).add_of("c2", "c").add_of("c3", "c").pass(), ["c1", "c2"]);
}

#[test]
fn with_the_budget_spent_pods_do_not_go_back_to_a_size_that_they_once_had() {
    let mut rig = Rig::new(budget());
    rig.scale("web", 1).add("web-large", 8, 0).pass();
    rig.scale("web", 10).end("web-large");
    (0..10).for_each(|number| _ = rig.add_of(&format!("small{number}"), "b"));
    assert_eq!(rig.pass().len(), 10);
    rig.spend_all().add_with("large", 8, of_revision("c")).add_of("small", "d");
    assert_eq!(rig.pass(), ["small"]);
}

#[test]
fn with_the_budget_spent_what_an_operator_makes_again_is_no_growth() {
    let attempt = |number: &str| {
        owned_by("Job", "set-0", number, json!({"jobset.sigs.k8s.io/restart-attempt": number}))
    };
    let worker = owned_by("StatefulSet", "group", "", json!({}));
    for (owners, expected) in
        [(json!([{"controller": true}]), &["worker2", "job2"][..]), (json!([]), &["job2"])]
    {
        let mut rig = Rig::new(budget());
        let set = json!({"metadata": {"namespace": "n", "name": "group", "uid": "u", "ownerReferences": owners}});
        rig.inventory.apply(rig.now, Kind::StatefulSet, &set).unwrap();
        rig.add_with("worker1", 1, worker.clone()).add_with("job1", 1, attempt("0")).pass();
        rig.inventory.remove(rig.now, Kind::StatefulSet, "n/StatefulSet/group");
        rig.spend_all().end("worker1").end("job1");
        rig.inventory.apply(rig.now, Kind::StatefulSet, &set).unwrap();
        rig.add_with("worker2", 1, worker.clone()).add_with("job2", 1, attempt("1"));
        assert_eq!(rig.add_with("job3", 1, attempt("1")).pass(), expected);
    }
}

#[test]
fn an_override_covers_the_pods_of_what_it_is_set_on_and_no_others() {
    let cases = [
        (
            "LeaderWorkerSet/x",
            owned_by("StatefulSet", "x-0", "", json!({"leaderworkerset.sigs.k8s.io/name": "x"})),
        ),
        (
            "InferenceService/x",
            json!({"metadata": {"labels": {"serving.kserve.io/inferenceservice": "x"}}}),
        ),
        ("RayCluster/x", owned_by("RayCluster", "x", "", json!({}))),
        ("RayService/x", owned_by("RayCluster", "x-raycluster-b7k2p", "", json!({}))),
        ("CronJob/x", owned_by("Job", "x-29000000", "u", json!({}))),
        ("Pod/own", json!({"metadata": {"ownerReferences": null}})),
    ];
    for (key, pod) in cases {
        let mut rig = Rig::new(budget());
        rig.spend_all().add_with("bare", 1, json!({"metadata": {"ownerReferences": null}}));
        assert!(rig.add("other", 1, 0).add_with("own", 1, pod).pass().is_empty(), "{key}");
        let granted = Override::new("launch", vec!["platform".to_owned()], rig.now);
        rig.spend.set_override(&format!("n/{key}"), Some(granted)).unwrap();
        assert_eq!(rig.pass(), ["own"], "{key}");
    }
}

#[test]
fn a_service_s_room_goes_to_its_replacement_and_not_to_an_older_pod() {
    for limit in [quota(2), json!({"clusterGpuCap": 2})] {
        let mut rig = Rig::new(limit);
        rig.scale("web", 2).add_of("a1", "a").add_of("a2", "a").pass();
        assert!(rig.add("job", 1, 0).add("other", 1, 0).end("a1").pass().is_empty());
        assert_eq!(rig.add_of("b1", "b").add_of("b2", "b").pass(), ["b1"]);
        assert_eq!(rig.end("a2").pass(), ["b2"]);
        // No room is kept for a pod that is not wanted, nor for long for one that does not come.
        assert_eq!(rig.scale("web", 1).end("b2").pass(), ["job"]);
        assert!(rig.end("b1").pass().is_empty());
        rig.now += TimeDelta::minutes(2);
        assert_eq!(rig.pass(), ["other"]);
    }
}

#[test]
fn no_room_is_kept_for_a_pod_that_services_keep_out() {
    let mut rig = Rig::new(json!({"clusterGpuCap": 10}));
    assert_eq!(rig.add("web-1", 4, 0).add("joblarge", 8, 0).pass(), ["web-1"]);
    rig.now += TimeDelta::minutes(2);
    assert_eq!(rig.add("job-1", 1, 0).pass(), ["job-1"]);
    rig.patch("web-1", &json!({"metadata": {"deletionTimestamp": rig.now}}));
    assert!(rig.add("job-2", 1, 0).pass().is_empty());
}

#[test]
fn pods_never_crowd_a_shared_gpu_that_was_closed_or_absent() {
    let not_ready =
        json!({"taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]});
    let rig = || {
        let mut rig = Rig::new(json!({"sharedMemoryThreshold": 0.85}));
        (0..8).for_each(|number| _ = rig.add_share(&format!("web-{number}")));
        rig
    };
    for closed in [json!({"unschedulable": true}), not_ready] {
        let mut rig = rig();
        assert!(rig.shared_node("a", closed).pass().is_empty());
        assert_eq!(rig.shared_node("a", json!({})).pass().len(), 2);
    }
    let mut rig = rig();
    assert_eq!(rig.add_share("other").pass(), ["web-0", "other"]);
    assert!(rig.end("other").pass().is_empty());
    assert!(rig.shared_node("a", json!({})).pass().is_empty());
    assert_eq!(rig.patch("web-0", &json!({"spec": {"nodeName": "a"}})).pass(), ["web-1"]);
}

#[test]
fn a_pod_that_cannot_use_its_node_is_deleted_and_its_replacement_goes_elsewhere() {
    let mut rig = Rig::new(json!({"sharedMemoryThreshold": 0.85}));
    rig.shared_node("a", json!({})).shared_node("b", json!({})).add_share("web-1").pass();
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let overdue_after = |rig: &mut Rig, seconds| {
        rig.now += TimeDelta::seconds(seconds);
        rig.patch("web-1", &json!({"status": {"conditions": [condition]}}));
        overdue(PolicyContext::new(&rig.policies, &rig.inventory, rig.now)).len()
    };
    assert_eq!([600, 20, 20].map(|seconds| overdue_after(&mut rig, seconds)), [0, 0, 1]);
    assert_eq!(rig.end("web-1").add_share("web-2").pass(), ["web-2"]);
    assert_ne!(rig.node_of("web-1"), rig.node_of("web-2"));
}
