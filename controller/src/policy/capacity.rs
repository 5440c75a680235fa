//! How many replicas of a pod would be admitted and would fit on the cluster's GPUs.

use std::collections::BTreeMap;

use chrono::TimeDelta;
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::placement::NodeRules;
use super::{PolicyContext, Reservation, ReviewKind};
use crate::inventory::{GpuPod, Inventory, Node, Pod, Quantity};

pub struct CapacityQuery<'a> {
    /// As the API server would show it to a webhook, with its namespace and priority.
    pub pod: &'a Value,
    /// The UIDs of the target's pods that are not terminating.
    pub own: &'a HashSet<String>,
    pub wanted: u32,
    pub replicas_per_gpu: u32,
    pub max_pending: u32,
    /// Pods that other autoscalers have asked for and that the inventory has yet to see.
    pub scale_ups: &'a [(&'a Value, u32)],
    /// The namespace's ResourceQuotas, and the pods that the target had when they were read.
    pub quotas: (&'a [Value], u32),
}

/// The most replicas, those that exist included, and what stops one more.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplicaLimit {
    pub replicas: u32,
    pub reason: &'static str,
    pub message: String,
}

type Units = BTreeMap<String, f64>;

/// The GPUs free for one pod, after those reserved for pods that will be scheduled before it.
struct FreeCapacity<'a> {
    inventory: &'a Inventory,
    /// Pods of a lower priority than this would be preempted.
    priority: i32,
    own: &'a HashSet<String>,
    taken: HashMap<(&'a str, String), f64>,
}

impl<'a> FreeCapacity<'a> {
    fn is_not_preempted(&self, gpu_pod: &GpuPod) -> bool {
        gpu_pod.priority >= self.priority || self.own.contains(&gpu_pod.uid)
    }

    /// How many more pods that ask for `units` fit on the node.
    fn pods_that_fit(&self, (name, node): (&'a str, &Node), units: &Units) -> u32 {
        let each = units.iter().map(|(resource, asked)| {
            let staying = node.pods.iter().filter(|gpu_pod| self.is_not_preempted(gpu_pod));
            let used: f64 = staying.filter_map(|gpu_pod| gpu_pod.units.get(resource)).sum();
            let taken = self.taken.get(&(name, resource.clone())).unwrap_or(&0.0);
            let offered = node.allocatable.get(resource).map_or(0.0, |gpu| gpu.units);
            ((offered - used - taken) / asked) as u32
        });
        each.min().unwrap_or(0)
    }

    fn reserve(&mut self, pod: &Pod, mut count: u32) {
        let units = self.inventory.request(pod).units;
        for candidate in self.inventory.candidates(pod, &units) {
            let placed = count.min(self.pods_that_fit(candidate, &units));
            for (resource, asked) in units.iter().filter(|_| placed > 0) {
                *self.taken.entry((candidate.0, resource.clone())).or_default() +=
                    asked * f64::from(placed);
            }
            count -= placed;
        }
    }

    /// How many more pods the node takes at `per_device` for each shared device. More replicas on
    /// one device would add no throughput.
    fn pods_by_device(&self, node: &Node, units: &Units, per_device: u32) -> u32 {
        let own = node.pods.iter().filter(|gpu_pod| self.own.contains(&gpu_pod.uid));
        let each = units.keys().filter_map(|resource| {
            let gpu = node.allocatable.get(resource).filter(|gpu| gpu.per_device > 1.0)?;
            let there = own.clone().filter(|gpu_pod| gpu_pod.units.contains_key(resource)).count();
            let devices = (gpu.units / gpu.per_device) as u32;
            Some(devices.saturating_mul(per_device).saturating_sub(there as u32))
        });
        each.min().unwrap_or(u32::MAX)
    }
}

impl PolicyContext<'_> {
    /// The lowest limit under `wanted`, if there is one.
    pub fn replica_limit(&self, query: &CapacityQuery) -> Result<Option<ReplicaLimit>, String> {
        let mutated = |json: &Value| {
            let mut json = json.clone();
            // It is judged as it will be once no gate holds it.
            json["spec"]["schedulingGates"] = Value::Array(Vec::new());
            self.mutate(&mut json).and_then(|_| Pod::read(&json))
        };
        let pod = mutated(query.pod)?;
        let scale_ups: Vec<(Pod, u32)> = (query.scale_ups.iter())
            .filter_map(|&(json, count)| Some((mutated(json).ok()?, count)))
            .collect();
        let units = self.inventory.request(&pod).units;
        let on_gpus = (!units.is_empty()).then(|| {
            let fit = self.limit_by_free_gpus(query, &pod, &units, &scale_ups);
            let most = fit.replicas.min(query.wanted);
            self.limit_by_policy(query, &pod, most, &scale_ups).unwrap_or(fit)
        });
        let all = on_gpus.into_iter().chain(by_resource_quotas(query, &units));
        Ok(all.filter(|one| one.replicas < query.wanted).min_by_key(|one| one.replicas))
    }

    fn own_pods<'s>(&'s self, query: &'s CapacityQuery) -> impl Iterator<Item = &'s GpuPod> {
        query.own.iter().filter_map(|uid| Some(self.inventory.pods.get(uid)?.as_ref()))
    }

    fn limit_by_free_gpus(
        &self,
        query: &CapacityQuery,
        pod: &Pod,
        units: &Units,
        scale_ups: &[(Pod, u32)],
    ) -> ReplicaLimit {
        let priority =
            if pod.spec.preemption_policy == "Never" { i32::MIN } else { pod.spec.priority };
        let (inventory, own) = (self.inventory, query.own);
        let mut free = FreeCapacity { inventory, priority, own, taken: HashMap::default() };
        let others = inventory.pods.values().filter(|gpu_pod| !own.contains(&gpu_pod.uid));
        let waiting = others.filter_map(|gpu_pod| Some((gpu_pod.awaiting_node()?, 1)));
        for (other, count) in waiting.chain(scale_ups.iter().map(|(pod, count)| (pod, *count))) {
            if other.spec.priority >= priority {
                free.reserve(other, count);
            }
        }
        let inputs = self.inputs(pod);
        let (rules, candidates) = (NodeRules::of(&inputs), inventory.candidates(pod, units));
        let allowed = candidates.into_iter().filter(|(name, node)| rules.allow(name, node));
        let on_each = allowed.map(|candidate| {
            let by_device = free.pods_by_device(candidate.1, units, query.replicas_per_gpu);
            free.pods_that_fit(candidate, units).min(by_device)
        });
        let bound = self.own_pods(query).filter(|gpu_pod| gpu_pod.node.is_some()).count();
        let fitting = on_each.fold(bound as u32, u32::saturating_add);
        let pending = match query.max_pending {
            0 => String::new(),
            most => format!(", and {most} more may be Pending"),
        };
        ReplicaLimit {
            replicas: fitting.saturating_add(query.max_pending),
            reason: "FreeGpus",
            message: format!(
                "the GPUs that its pods could land on have room for {fitting}{pending}"
            ),
        }
    }

    /// Finds by bisection how many more pods the webhook's own rules would admit, up to `most`.
    fn limit_by_policy(
        &self,
        query: &CapacityQuery,
        pod: &Pod,
        most: u32,
        scale_ups: &[(Pod, u32)],
    ) -> Option<ReplicaLimit> {
        let reservation = |pod: &Pod| {
            let own = self.validate(pod, ReviewKind::Create).reservation?;
            Some(Reservation { expires: self.now + TimeDelta::hours(1), ..own })
        };
        let copies = |pod: &Pod, count: u32| {
            reservation(pod)
                .into_iter()
                .flat_map(move |one| std::iter::repeat_n(one, count as usize))
        };
        let ahead: Vec<_> = scale_ups.iter().flat_map(|(pod, count)| copies(pod, *count)).collect();
        let denial = |admitted: u32| {
            let all = ahead.iter().cloned().chain(copies(pod, admitted));
            let reservations = all.enumerate().map(|(at, one)| (at.to_string(), one)).collect();
            let context = PolicyContext { reservations: &reservations, ..*self };
            context.validate(pod, ReviewKind::Create).denials().next().cloned()
        };
        let existing = self.own_pods(query).count() as u32;
        let counts: Vec<u32> = (0..most.saturating_sub(existing)).collect();
        let admitted = *counts.get(counts.partition_point(|&count| denial(count).is_none()))?;
        let finding = denial(admitted)?;
        let reason = match finding.rule {
            "namespaceQuota" | "clusterCap" => "Quota",
            "budget" => "Budget",
            _ => "Policy",
        };
        let message = format!(
            "GpuPolicy `{}` has no room for one more by `{}`: {}",
            finding.policy, finding.rule, finding.message
        );
        Some(ReplicaLimit { replicas: existing + admitted, reason, message })
    }
}

/// Kubernetes's own quotas on GPUs and on pods. Those with a scope are ignored.
fn by_resource_quotas<'a>(
    query: &'a CapacityQuery,
    units: &Units,
) -> impl Iterator<Item = ReplicaLimit> + 'a {
    let (quotas, existing) = query.quotas;
    let requested = units.iter().map(|(resource, asked)| (format!("requests.{resource}"), *asked));
    let requested: Vec<_> =
        requested.chain(["pods", "count/pods"].map(|name| (name.to_owned(), 1.0))).collect();
    let is_unscoped =
        |quota: &&Value| ["scopes", "scopeSelector"].iter().all(|at| quota["spec"][at].is_null());
    quotas.iter().filter(is_unscoped).flat_map(move |quota| {
        requested.clone().into_iter().filter_map(move |(name, asked)| {
            let amount = |list: &Value| Quantity::of(&list[&name]);
            let hard = amount(&quota["spec"]["hard"])?;
            let left = hard - amount(&quota["status"]["used"]).unwrap_or(0.0);
            let quota = quota["metadata"]["name"].as_str()?;
            Some(ReplicaLimit {
                replicas: existing.saturating_add((left / asked) as u32),
                reason: "Quota",
                message: format!("ResourceQuota `{quota}` allows {hard} of `{name}`"),
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use chrono::Utc;
    use serde_json::json;

    use super::*;
    use crate::inventory::Kind;
    use crate::policy::tests::{gpus, pod, policy, spent};

    /// Two nodes of 4 GPUs, and a target that wants 240 replicas of one GPU each.
    #[derive(Default)]
    struct Rig {
        inventory: Inventory,
        policy: Value,
        spec: Value,
        own: HashSet<String>,
        scale_ups: u32,
        replicas_per_gpu: u32,
        max_pending: u32,
        quotas: Vec<Value>,
    }

    impl Rig {
        fn new(shares: u32) -> Self {
            let mut inventory = Inventory::default();
            for name in ["a", "b"] {
                let labels = json!({"nvidia.com/gpu.replicas": shares.to_string()});
                let status = json!({"allocatable": {"nvidia.com/gpu": 4 * shares}});
                let node = json!({"metadata": {"name": name, "labels": labels}, "status": status});
                inventory.apply(Utc::now(), Kind::Node, &node).unwrap();
            }
            let spec = json!({"containers": [gpus(1)]});
            Self { inventory, policy: json!({}), spec, replicas_per_gpu: 1, ..Self::default() }
        }

        fn add(&mut self, uid: &str, count: u32, node: &str, priority: i32) -> &mut Self {
            let spec = json!({"containers": [gpus(count)], "nodeName": node, "priority": priority});
            let mut pod = pod(uid, spec);
            if uid.starts_with("stuck") {
                pod["status"] =
                    json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
            }
            self.inventory.apply(Utc::now(), Kind::Pod, &pod).unwrap();
            self.own.extend(uid.starts_with("own").then(|| uid.to_owned()));
            self
        }

        fn limit(&self) -> (u32, &'static str) {
            let mut spec = self.policy.clone();
            spec["mode"] = spec.get("mode").cloned().unwrap_or("Enforce".into());
            let policies = BTreeMap::from([("p".to_owned(), policy(spec))]);
            let spend = spent(50.0, Utc::now());
            let context = PolicyContext {
                spend: &spend,
                ..PolicyContext::new(&policies, &self.inventory, Utc::now())
            };
            let (own, other) =
                (pod("", self.spec.clone()), pod("", json!({"containers": [gpus(1)]})));
            let query = CapacityQuery {
                pod: &own,
                own: &self.own,
                wanted: 240,
                replicas_per_gpu: self.replicas_per_gpu,
                max_pending: self.max_pending,
                scale_ups: &[(&other, self.scale_ups)],
                quotas: (&self.quotas, self.own.len() as u32),
            };
            let limit = context.replica_limit(&query).unwrap();
            limit.map_or((240, ""), |found| (found.replicas, found.reason))
        }
    }

    #[test]
    fn it_counts_its_own_pods_and_what_is_free_on_each_node() {
        let mut rig = Rig::new(1);
        assert_eq!(rig.add("own-1", 1, "a", 0).add("own-2", 1, "", 0).limit(), (8, "FreeGpus"));
        assert_eq!(rig.add("other", 1, "b", 0).limit().0, 7);
        rig.spec = json!({"containers": [gpus(2)]});
        assert_eq!(rig.limit().0, 3);
        rig.max_pending = 2;
        assert_eq!(rig.limit().0, 5);
        rig.spec = json!({"containers": [gpus(0)]});
        assert_eq!(rig.limit().0, 240);
    }

    #[test]
    fn what_it_may_preempt_is_free_and_what_others_await_is_not() {
        let mut rig = Rig::new(1);
        assert_eq!(rig.add("batch", 4, "a", -1).add("production", 1, "b", 10).limit().0, 7);
        assert_eq!(rig.add("arriving", 2, "", 0).add("stuck", 1, "", 0).limit().0, 5);
        rig.scale_ups = 2;
        assert_eq!(rig.limit().0, 3);
        (rig.scale_ups, rig.spec["preemptionPolicy"]) = (0, "Never".into());
        assert_eq!(rig.limit().0, 1);
    }

    #[test]
    fn a_time_sliced_gpu_holds_one_replica() {
        let mut rig = Rig::new(4);
        assert_eq!(rig.add("own", 1, "a", 0).add("other", 1, "b", 0).limit().0, 8);
        rig.replicas_per_gpu = 2;
        assert_eq!(rig.limit().0, 16);
        assert_eq!(rig.add("hog", 13, "b", 0).limit().0, 10);
    }

    #[test]
    fn the_limit_that_binds_is_named() {
        let mut rig = Rig::new(1);
        rig.add("own", 1, "a", 0).add("other", 1, "a", 0).scale_ups = 1;
        let budget =
            json!({"budget": {"pricePerGpuHour": 1}, "namespaces": {"n": {"monthlyBudget": 50}}});
        let cases = [
            (json!({"namespaces": {"n": {"gpuQuota": 5}}}), (3, "Quota")),
            (json!({"namespaces": {"n": {"gpuQuota": 5}}, "mode": "Audit"}), (6, "FreeGpus")),
            (json!({"clusterGpuCap": 6}), (4, "Quota")),
            (json!({"clusterGpuCap": 60}), (6, "FreeGpus")),
            (json!({"requiredLabels": [{"key": "team"}]}), (1, "Policy")),
            (budget, (1, "Budget")),
        ];
        for (policy, expected) in cases {
            rig.policy = policy;
            assert_eq!(rig.limit(), expected, "{}", rig.policy);
        }
        let [hard, used] = ["4", "2"].map(|count| json!({"requests.nvidia.com/gpu": count}));
        rig.quotas = vec![
            json!({"metadata": {"name": "q"}, "spec": {"hard": hard}, "status": {"used": used}}),
        ];
        rig.policy = json!({});
        assert_eq!(rig.limit(), (3, "Quota"));
    }
}
