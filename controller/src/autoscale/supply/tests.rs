use anteroom_autoscaler::{Decision, Forecast, ScaleReason};
use anteroom_config::autoscaler::{Autoscaler, TargetRef};
use chrono::Utc;
use serde_json::json;

use super::*;
use crate::autoscale::replicas::Replicas;
use crate::autoscale::template::{self, Template};
use crate::inventory::Kind;
use crate::policy::tests::{gpus, pod, policy};

/// Two nodes of 4 GPUs, and a target that wants 240 replicas of one GPU each.
struct Rig {
    inventory: Inventory,
    policy: Value,
    pod: Value,
    spec: Autoscaler,
    own: Vec<Pod>,
    quotas: Vec<Value>,
    /// The pods of a second autoscaler, all of which are its minimum.
    protected: Vec<Pod>,
}

fn party(
    key: &str,
    spec: &Autoscaler,
    spec_of_pod: &Value,
    pods: &[Pod],
    quotas: &[Value],
) -> Party {
    let decision = Decision {
        replicas: spec.max_replicas,
        needed: spec.max_replicas,
        reason: ScaleReason::Shedding,
        forecast: Forecast { interactive: spec.max_replicas, ..Forecast::default() },
        demand: None,
        queue_depth: 0.0,
        refused_fraction: 0.0,
        ttft_p95: None,
    };
    let members = vec![template::Member { pod: pod("", spec_of_pod.clone()), count: 1 }];
    let request = Request {
        namespace: "n".into(),
        spec: spec.clone(),
        asked: pods.iter().filter(|pod| !pod.is_terminating()).count() as u32,
        decision,
        replicas: Replicas::new(pods.to_vec(), 1, &Default::default()),
        template: Template { members, refusal: None }.into(),
        is_overdue: false,
        quotas: quotas
            .iter()
            .map(|quota| Arc::new(serde_json::from_str(&quota.to_string()).unwrap()))
            .collect(),
    };
    Party {
        key: key.into(),
        role: Role::Scaled,
        asked: request.asked,
        is_absent: false,
        request: request.into(),
    }
}

impl Rig {
    fn new(shares: u32) -> Self {
        let mut inventory = Inventory::default();
        for name in ["a", "b"] {
            let labels = json!({"nvidia.com/gpu.replicas": shares.to_string()});
            let status = json!({"allocatable": {"nvidia.com/gpu": 4 * shares, "cpu": 8}});
            let node = json!({"metadata": {"name": name, "labels": labels}, "status": status});
            inventory.apply(Utc::now(), Kind::Node, &node).unwrap();
        }
        let target = TargetRef { api_version: "v1".into(), kind: "K".into(), name: "p".into() };
        let (pod, spec) = (json!({"containers": [gpus(1)]}), Autoscaler::new(target, 0, 240));
        Self {
            inventory,
            policy: json!({}),
            pod,
            spec,
            own: vec![],
            quotas: vec![],
            protected: vec![],
        }
    }

    fn add(&mut self, uid: &str, count: u32, node: &str, priority: i32) -> &mut Self {
        let mut pod =
            pod(uid, json!({"containers": [gpus(count)], "nodeName": node, "priority": priority}));
        if uid.starts_with("stuck") {
            pod["status"] = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
        }
        self.inventory.apply(Utc::now(), Kind::Pod, &pod).unwrap();
        self.own.extend(uid.starts_with("own").then(|| Pod::read(&pod).unwrap()));
        self.protected.extend(uid.starts_with("protected").then(|| Pod::read(&pod).unwrap()));
        self
    }

    fn limit(&self) -> (u32, &'static str) {
        let mut spec = self.policy.clone();
        spec["mode"] = spec.get("mode").cloned().unwrap_or("Enforce".into());
        let policies = BTreeMap::from([("p".to_owned(), policy(spec))]);
        let context = PolicyContext::new(&policies, &self.inventory, Utc::now());
        let least = self.protected.len() as u32;
        let fixed = Autoscaler { min_replicas: least, max_replicas: least, ..self.spec.clone() };
        let parties = [
            party("own", &self.spec, &self.pod, &self.own, &self.quotas),
            party("other", &fixed, &json!({"containers": [gpus(1)]}), &self.protected, &[]),
        ];
        let mut allocator = Allocator::default();
        let grant =
            survey(context, &parties, &allocator, true).decide(0.0, &mut allocator).remove(0);
        (grant.replicas, grant.obstacle.map_or("", |obstacle| obstacle.reason))
    }
}

#[test]
fn it_counts_its_own_pods_and_what_is_free_on_each_node() {
    let mut rig = Rig::new(1);
    assert_eq!(rig.add("own-1", 1, "a", 0).add("own-2", 1, "", 0).limit(), (8, "FreeGpus"));
    assert_eq!(rig.add("other", 1, "b", 0).limit().0, 7);
    rig.pod = json!({"containers": [gpus(2)]});
    assert_eq!(rig.limit().0, 3);
    rig.spec.max_pending_pods = 2;
    assert_eq!(rig.limit().0, 5);
    rig.pod = json!({"containers": [gpus(0)]});
    assert_eq!(rig.limit(), (240, ""));
}

#[test]
fn a_sidecar_s_cpu_can_run_out_before_the_gpus() {
    let mut rig = Rig::new(1);
    rig.pod =
        json!({"containers": [gpus(1), {"name": "proxy", "resources": {"requests": {"cpu": 3}}}]});
    assert_eq!(rig.limit(), (4, "NodeResources"));
}

#[test]
fn a_pod_that_is_stuck_terminating_frees_no_quota() {
    for (minutes, expected) in [(1, "Draining"), (-5, "Quota")] {
        let mut rig = Rig::new(1);
        let deadline = Utc::now() + chrono::TimeDelta::minutes(minutes);
        rig.add("own-1", 1, "a", 0).add("own-2", 1, "a", 0);
        rig.own[1].metadata.deletion_timestamp = Some(deadline.to_rfc3339());
        let full = json!({"pods": "2"});
        rig.quotas = vec![
            json!({"metadata": {"name": "q"}, "spec": {"hard": full}, "status": {"used": full}}),
        ];
        assert_eq!(rig.limit(), (1, expected));
    }
}

#[test]
fn what_it_may_preempt_is_free_and_what_others_await_is_not() {
    let mut rig = Rig::new(1);
    assert_eq!(rig.add("batch", 4, "a", -1).add("production", 1, "b", 10).limit().0, 7);
    assert_eq!(rig.add("arriving", 2, "", 0).add("stuck", 1, "", 0).limit().0, 5);
    rig.pod["preemptionPolicy"] = "Never".into();
    assert_eq!(rig.limit().0, 1);
}

#[test]
fn it_preempts_nothing_where_the_scheduler_might_take_another_autoscaler_s_minimum() {
    for (priority, expected) in [(-1, 7), (-5, 3)] {
        let mut rig = Rig::new(1);
        assert_eq!(
            rig.add("batch", 4, "a", -3).add("protected", 1, "b", priority).limit().0,
            expected
        );
    }
}

#[test]
fn a_time_sliced_gpu_holds_one_replica() {
    let mut rig = Rig::new(4);
    assert_eq!(rig.add("own", 1, "a", 0).add("other", 1, "b", 0).limit().0, 8);
    rig.spec.replicas_per_gpu = 2.try_into().unwrap();
    assert_eq!(rig.limit().0, 16);
    assert_eq!(rig.add("hog", 13, "b", 0).limit().0, 10);
}

#[test]
fn the_limit_that_binds_is_named() {
    let mut rig = Rig::new(1);
    rig.add("own", 1, "a", 0).add("other", 1, "a", 0).add("protected", 1, "a", 0);
    let cases = [
        (json!({"namespaces": {"n": {"gpuQuota": 5}}}), (3, "Quota")),
        (json!({"namespaces": {"n": {"gpuQuota": 5}}, "mode": "Audit"}), (6, "FreeGpus")),
        (json!({"clusterGpuCap": 6}), (4, "Quota")),
        (json!({"clusterGpuCap": 60}), (6, "FreeGpus")),
        (json!({"requiredLabels": [{"key": "team"}]}), (1, "Policy")),
        (
            json!({"budget": {"pricePerGpuHour": 1}, "namespaces": {"n": {"monthlyBudget": 0}}}),
            (1, "Budget"),
        ),
    ];
    for (policy, expected) in cases {
        rig.policy = policy;
        assert_eq!(rig.limit(), expected, "{}", rig.policy);
    }
    let [hard, used] = ["4", "2"].map(|count| json!({"requests.nvidia.com/gpu": count}));
    rig.quotas =
        vec![json!({"metadata": {"name": "q"}, "spec": {"hard": hard}, "status": {"used": used}})];
    rig.policy = json!({});
    assert_eq!(rig.limit(), (3, "Quota"));
    rig.quotas[0]["status"] = Value::Null;
    assert_eq!(rig.limit(), (4, "Quota"));
}

#[test]
fn an_autoscaler_whose_target_is_gone_sets_no_room_aside() {
    let (mut rig, policies) = (Rig::new(1), BTreeMap::new());
    rig.add("own", 1, "a", 0).inventory.remove(Utc::now(), Kind::Pod, "own");
    let gone = party("gone", &rig.spec, &rig.pod, &rig.own, &[]);
    let parties = [
        party("other", &rig.spec, &rig.pod, &[], &[]),
        Party { role: Role::Fixed, is_absent: true, ..gone },
    ];
    let (context, mut allocator) =
        (PolicyContext::new(&policies, &rig.inventory, Utc::now()), Allocator::default());
    assert_eq!(
        survey(context, &parties, &allocator, true).decide(0.0, &mut allocator)[0].replicas,
        8
    );
}
