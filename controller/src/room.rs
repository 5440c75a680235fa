//! How many replicas of a pod would be admitted and would fit. Pure, like `judge`.

use std::collections::BTreeMap;

use chrono::TimeDelta;
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use crate::inventory::{Holder, Inventory, Node};
use crate::judge::{Occasion, Reservation, World};
use crate::pod::Pod;
use crate::pod::quantity::Quantity;

pub struct Question<'a> {
    /// As the API server would show it to a webhook, with its namespace and priority.
    pub pod: &'a Value,
    /// The UIDs of the target's pods that are not on their way out.
    pub own: &'a HashSet<String>,
    pub wanted: u32,
    pub replicas_per_gpu: u32,
    pub max_pending: u32,
    /// Pods that other autoscalers have asked for and that the inventory has yet to see.
    pub promised: &'a [(&'a Value, u32)],
    /// The namespace's ResourceQuotas, and the pods that the target had when they were read.
    pub quotas: (&'a [Value], u32),
}

/// The most replicas, those that exist included, and what stops one more.
#[derive(Clone, Debug, PartialEq)]
pub struct Ceiling {
    pub replicas: u32,
    pub reason: &'static str,
    pub message: String,
}

type Units = BTreeMap<String, f64>;

/// The nodes as one pod sees them, less what has been set aside for pods that are ahead of it.
struct Floor<'a> {
    inventory: &'a Inventory,
    /// Pods of a lower priority than this give way.
    priority: i32,
    own: &'a HashSet<String>,
    taken: HashMap<(&'a str, String), f64>,
}

impl<'a> Floor<'a> {
    fn stays(&self, holder: &Holder) -> bool {
        holder.priority >= self.priority || self.own.contains(&holder.uid)
    }

    /// How many pods that ask for `units` the node has room for.
    fn places(&self, (name, node): (&'a str, &Node), units: &Units) -> u32 {
        let each = units.iter().map(|(resource, asked)| {
            let staying = node.residents.iter().filter(|holder| self.stays(holder));
            let used: f64 = staying.filter_map(|holder| holder.units.get(resource)).sum();
            let taken = self.taken.get(&(name, resource.clone())).unwrap_or(&0.0);
            let offered = node.offers.get(resource).map_or(0.0, |offer| offer.units);
            ((offered - used - taken) / asked) as u32
        });
        each.min().unwrap_or(0)
    }

    fn set_aside(&mut self, pod: &Pod, mut count: u32) {
        let units = self.inventory.ask(pod).units;
        for candidate in self.inventory.candidates(pod, &units) {
            let placed = count.min(self.places(candidate, &units));
            for (resource, asked) in units.iter().filter(|_| placed > 0) {
                *self.taken.entry((candidate.0, resource.clone())).or_default() +=
                    asked * f64::from(placed);
            }
            count -= placed;
        }
    }

    /// Shares of one device give no more speed than the device has, so it counts for only so many.
    fn places_by_device(&self, node: &Node, units: &Units, per_device: u32) -> u32 {
        let own = node.residents.iter().filter(|holder| self.own.contains(&holder.uid));
        let each = units.keys().filter_map(|resource| {
            let offer = node.offers.get(resource).filter(|offer| offer.per_device > 1.0)?;
            let there = own.clone().filter(|holder| holder.units.contains_key(resource)).count();
            let devices = (offer.units / offer.per_device) as u32;
            Some(devices.saturating_mul(per_device).saturating_sub(there as u32))
        });
        each.min().unwrap_or(u32::MAX)
    }
}

impl World<'_> {
    /// The lowest ceiling under `wanted`, if there is one.
    pub fn ceiling(&self, question: &Question) -> Result<Option<Ceiling>, String> {
        let mutated = |json: &Value| {
            let mut json = json.clone();
            self.mutate(&mut json).and_then(|_| Pod::read(&json))
        };
        let pod = mutated(question.pod)?;
        let promised: Vec<(Pod, u32)> = (question.promised.iter())
            .filter_map(|&(json, count)| Some((mutated(json).ok()?, count)))
            .collect();
        let units = self.inventory.ask(&pod).units;
        let on_gpus = (!units.is_empty()).then(|| {
            let fit = self.by_fit(question, &pod, &units, &promised);
            let most = fit.replicas.min(question.wanted);
            self.by_policy(question, &pod, most, &promised).unwrap_or(fit)
        });
        let all = on_gpus.into_iter().chain(by_resource_quotas(question, &units));
        Ok(all.filter(|one| one.replicas < question.wanted).min_by_key(|one| one.replicas))
    }

    fn own_holders<'s>(&'s self, question: &'s Question) -> impl Iterator<Item = &'s Holder> {
        question.own.iter().filter_map(|uid| Some(self.inventory.holders.get(uid)?.as_ref()))
    }

    fn by_fit(
        &self,
        question: &Question,
        pod: &Pod,
        units: &Units,
        promised: &[(Pod, u32)],
    ) -> Ceiling {
        let priority =
            if pod.spec.preemption_policy == "Never" { i32::MIN } else { pod.spec.priority };
        let (inventory, own) = (self.inventory, question.own);
        let mut floor = Floor { inventory, priority, own, taken: HashMap::default() };
        let others = inventory.holders.values().filter(|holder| !own.contains(&holder.uid));
        let waiting = others.filter_map(|holder| Some((holder.awaiting_node()?, 1)));
        for (other, count) in waiting.chain(promised.iter().map(|(pod, count)| (pod, *count))) {
            if other.spec.priority >= priority {
                floor.set_aside(other, count);
            }
        }
        let places = inventory.candidates(pod, units).into_iter().map(|candidate| {
            let by_device = floor.places_by_device(candidate.1, units, question.replicas_per_gpu);
            floor.places(candidate, units).min(by_device)
        });
        let bound = self.own_holders(question).filter(|holder| holder.node.is_some()).count();
        let fitting = places.fold(bound as u32, u32::saturating_add);
        let pending = match question.max_pending {
            0 => String::new(),
            most => format!(", and {most} more may be Pending"),
        };
        Ceiling {
            replicas: fitting.saturating_add(question.max_pending),
            reason: "FreeGpus",
            message: format!(
                "the GPUs that its pods could land on have room for {fitting}{pending}"
            ),
        }
    }

    /// Asks the webhook's own rules about one more pod, as if so many had been admitted before it.
    fn by_policy(
        &self,
        question: &Question,
        pod: &Pod,
        most: u32,
        promised: &[(Pod, u32)],
    ) -> Option<Ceiling> {
        let reservation = |pod: &Pod| {
            let own = self.validate(pod, Occasion::Create).reservation?;
            Some(Reservation { expires: self.now + TimeDelta::hours(1), ..own })
        };
        let copies = |pod: &Pod, count: u32| {
            reservation(pod)
                .into_iter()
                .flat_map(move |one| std::iter::repeat_n(one, count as usize))
        };
        let ahead: Vec<_> = promised.iter().flat_map(|(pod, count)| copies(pod, *count)).collect();
        let denial = |admitted: u32| {
            let all = ahead.iter().cloned().chain(copies(pod, admitted));
            let reservations = all.enumerate().map(|(at, one)| (at.to_string(), one)).collect();
            let world = World { reservations: &reservations, ..*self };
            world.validate(pod, Occasion::Create).denials().next().cloned()
        };
        let existing = self.own_holders(question).count() as u32;
        let counts: Vec<u32> = (0..most.saturating_sub(existing)).collect();
        let admitted = *counts.get(counts.partition_point(|&count| denial(count).is_none()))?;
        let finding = denial(admitted)?;
        let reason = match finding.rule {
            "namespaceQuota" | "clusterCap" => "Quota",
            "budget" => "Budget",
            _ => "Policy",
        };
        let message = format!(
            "GpuPolicy `{}` would refuse one more by `{}`: {}",
            finding.policy, finding.rule, finding.message
        );
        Some(Ceiling { replicas: existing + admitted, reason, message })
    }
}

/// Kubernetes's own quotas on GPUs and on pods. Those with a scope are not followed.
fn by_resource_quotas<'a>(
    question: &'a Question,
    units: &Units,
) -> impl Iterator<Item = Ceiling> + 'a {
    let (quotas, existing) = question.quotas;
    let asks = units.iter().map(|(resource, asked)| (format!("requests.{resource}"), *asked));
    let asks: Vec<_> =
        asks.chain(["pods", "count/pods"].map(|name| (name.to_owned(), 1.0))).collect();
    let is_unscoped =
        |quota: &&Value| ["scopes", "scopeSelector"].iter().all(|at| quota["spec"][at].is_null());
    quotas.iter().filter(is_unscoped).flat_map(move |quota| {
        asks.clone().into_iter().filter_map(move |(name, asked)| {
            let amount = |list: &Value| Some(Quantity::parse(list[&name].as_str()?)?.0);
            let hard = amount(&quota["spec"]["hard"])?;
            let left = hard - amount(&quota["status"]["used"]).unwrap_or(0.0);
            let quota = quota["metadata"]["name"].as_str()?;
            Some(Ceiling {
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
    use crate::tests::{gpus, pod, policy};

    /// Two nodes of 4 GPUs, and a target that wants 240 replicas of one GPU each.
    struct Rig {
        inventory: Inventory,
        policy: Value,
        spec: Value,
        own: HashSet<String>,
        promised: u32,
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
                inventory.apply(Utc::now(), Kind::Node, &node);
            }
            let (spec, own) = (json!({"containers": [gpus(1)]}), HashSet::default());
            Self {
                inventory,
                policy: json!({}),
                spec,
                own,
                promised: 0,
                replicas_per_gpu: 1,
                max_pending: 0,
                quotas: vec![],
            }
        }

        fn add(&mut self, uid: &str, count: u32, node: &str, priority: i32) -> &mut Self {
            let mut pod = pod(
                uid,
                json!({"containers": [gpus(count)], "nodeName": node, "priority": priority}),
            );
            if uid.starts_with("stuck") {
                pod["status"] =
                    json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
            }
            self.inventory.apply(Utc::now(), Kind::Pod, &pod);
            self.own.extend(uid.starts_with("own").then(|| uid.to_owned()));
            self
        }

        fn ceiling(&self) -> (u32, &'static str) {
            let mut spec = self.policy.clone();
            spec["mode"] = spec.get("mode").cloned().unwrap_or("Enforce".into());
            let policies = BTreeMap::from([("p".to_owned(), policy(spec))]);
            let (reservations, spend) = (BTreeMap::new(), BTreeMap::from([("n".to_owned(), 50.0)]));
            let world = World {
                policies: &policies,
                inventory: &self.inventory,
                reservations: &reservations,
                spend: &spend,
                now: Utc::now(),
                groups: &[],
                is_live: true,
            };
            let (own, other) =
                (pod("", self.spec.clone()), pod("", json!({"containers": [gpus(1)]})));
            let question = Question {
                pod: &own,
                own: &self.own,
                wanted: 240,
                replicas_per_gpu: self.replicas_per_gpu,
                max_pending: self.max_pending,
                promised: &[(&other, self.promised)],
                quotas: (&self.quotas, self.own.len() as u32),
            };
            world
                .ceiling(&question)
                .unwrap()
                .map_or((240, ""), |found| (found.replicas, found.reason))
        }
    }

    #[test]
    fn it_counts_its_own_pods_and_what_is_free_on_each_node() {
        let mut rig = Rig::new(1);
        assert_eq!(rig.add("own-1", 1, "a", 0).add("own-2", 1, "", 0).ceiling(), (8, "FreeGpus"));
        assert_eq!(rig.add("other", 1, "b", 0).ceiling().0, 7);
        rig.spec = json!({"containers": [gpus(2)]});
        assert_eq!(rig.ceiling().0, 3);
        rig.max_pending = 2;
        assert_eq!(rig.ceiling().0, 5);
        rig.spec = json!({"containers": [gpus(0)]});
        assert_eq!(rig.ceiling().0, 240);
    }

    #[test]
    fn what_it_may_preempt_is_free_and_what_others_await_is_not() {
        let mut rig = Rig::new(1);
        assert_eq!(rig.add("batch", 4, "a", -1).add("production", 1, "b", 10).ceiling().0, 7);
        assert_eq!(rig.add("arriving", 2, "", 0).add("stuck", 1, "", 0).ceiling().0, 5);
        rig.promised = 2;
        assert_eq!(rig.ceiling().0, 3);
        (rig.promised, rig.spec["preemptionPolicy"]) = (0, "Never".into());
        assert_eq!(rig.ceiling().0, 1);
    }

    #[test]
    fn a_time_sliced_gpu_is_room_for_one_replica() {
        let mut rig = Rig::new(4);
        assert_eq!(rig.add("own", 1, "a", 0).add("other", 1, "b", 0).ceiling().0, 8);
        rig.replicas_per_gpu = 2;
        assert_eq!(rig.ceiling().0, 16);
        assert_eq!(rig.add("hog", 13, "b", 0).ceiling().0, 10);
    }

    #[test]
    fn the_limit_that_binds_is_named() {
        let mut rig = Rig::new(1);
        rig.add("own", 1, "a", 0).add("other", 1, "a", 0).promised = 1;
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
            assert_eq!(rig.ceiling(), expected, "{}", rig.policy);
        }
        let [hard, used] = ["4", "2"].map(|count| json!({"requests.nvidia.com/gpu": count}));
        rig.quotas = vec![
            json!({"metadata": {"name": "q"}, "spec": {"hard": hard}, "status": {"used": used}}),
        ];
        rig.policy = json!({});
        assert_eq!(rig.ceiling(), (3, "Quota"));
    }
}
