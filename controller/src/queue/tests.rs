//! The order of release, with no cluster.

use std::collections::BTreeMap;

use anteroom_config::policy::Policy;
use chrono::{DateTime, TimeDelta, Utc};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::plan::plan;
use crate::inventory::pod::GATE;
use crate::inventory::{Inventory, Kind};
use crate::policy::PolicyContext;
use crate::policy::spend::Spend;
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
        let mut pod = pod(
            uid,
            json!({"containers": [gpus(count)], "priority": priority, "schedulingGates": [{"name": GATE}]}),
        );
        let name = uid.split('-').next().unwrap();
        let (kind, name) = if name.starts_with("job") {
            ("Job", name.to_owned())
        } else {
            ("ReplicaSet", format!("{name}-h"))
        };
        pod["metadata"]["ownerReferences"] =
            json!([{"kind": kind, "name": name, "uid": name, "controller": true}]);
        pod["metadata"]["labels"] = json!({"pod-template-hash": "h"});
        self.inventory.apply(self.now, Kind::Pod, &pod).unwrap();
        self.pods.insert(uid.to_owned(), pod);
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
        let uids: Vec<String> =
            releases.iter().map(|(held, _)| held.pod.metadata.uid.clone()).collect();
        for uid in &uids {
            let pod = self.pods.get_mut(uid).unwrap();
            pod["spec"]["schedulingGates"] = json!([]);
            self.inventory.apply(self.now, Kind::Pod, pod).unwrap();
        }
        uids
    }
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
    let mut rig = Rig::new(
        json!({"budget": {"pricePerGpuHour": 1}, "namespaces": {"n": {"monthlyBudget": 5}}}),
    );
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
