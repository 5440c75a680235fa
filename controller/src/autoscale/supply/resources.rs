//! Numbers the nodes' resources and the quotas that a round's pools use, with what is left of each.

use std::collections::BTreeMap;

use anteroom_autoscaler::allocation::{Holding, Need, PodKind, Pool, Resource, Role};
use chrono::{DateTime, TimeDelta, Utc};
use foldhash::{HashMap, HashSet};

use super::{Member, Party};
use crate::autoscale::quota;
use crate::inventory::load::Load;
use crate::inventory::node::DRA;
use crate::inventory::{GpuPod, Node, Pod};
use crate::policy::{PolicyContext, round_gpus};

/// A pod that is still there this long after its grace period is not waited for.
const OVERDUE: TimeDelta = TimeDelta::minutes(1);

#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    /// A node and one of its resources.
    Node(&'a str, String),
    /// An autoscaler, a node and a shared resource: the replicas that may be put on those devices.
    Devices(&'a str, &'a str, String),
    /// A quota's namespace, if it has one, and its description.
    Quota(Option<&'a str>, String),
}

pub struct Resources<'a> {
    pub context: PolicyContext<'a>,
    parties: &'a [Party],
    /// The UIDs of the pods that autoscalers scale. They give way by shrinking, not by preemption.
    scaled: HashSet<&'a str>,
    indices: HashMap<Key<'a>, usize>,
    all: Vec<Resource>,
    /// By ResourceQuota line: what its status counts beyond the pods of the parties so far.
    unexplained: HashMap<usize, f64>,
}

impl<'a> Resources<'a> {
    pub fn new(context: PolicyContext<'a>, parties: &'a [Party]) -> Self {
        let scaled =
            parties.iter().flat_map(Party::pods).map(|pod| pod.metadata.uid.as_str()).collect();
        Self {
            context,
            parties,
            scaled,
            indices: HashMap::default(),
            all: Vec::new(),
            unexplained: HashMap::default(),
        }
    }

    pub fn is_scaled(&self, uid: &str) -> bool {
        self.scaled.contains(uid)
    }

    /// The resources, and a description of each that is a quota, CPU or memory.
    pub fn finish(self) -> (Vec<Resource>, Vec<String>) {
        let mut descriptions = vec![String::new(); self.all.len()];
        for (key, at) in self.indices {
            descriptions[at] = match key {
                Key::Quota(_, description) => description,
                Key::Node(_, name) if name == "cpu" || name == "memory" => {
                    format!("the nodes with free GPUs have too little `{name}` left")
                }
                _ => continue,
            };
        }
        (self.all, descriptions)
    }

    fn index(&mut self, key: Key<'a>, read: impl FnOnce(&Self) -> Resource) -> usize {
        self.indices.get(&key).copied().unwrap_or_else(|| {
            self.all.push(read(self));
            *self.indices.entry(key).or_insert(self.all.len() - 1)
        })
    }

    fn is_overdue(&self, deadline: DateTime<Utc>) -> bool {
        self.context.now - deadline >= OVERDUE
    }

    fn is_leaving(&self, pod: &GpuPod) -> bool {
        pod.deletion.is_some_and(|deadline| !self.is_overdue(deadline))
    }

    /// What those of the node's GPU pods that are `chosen` hold of a resource.
    fn held(&self, node: &Node, resource: &str, chosen: impl Fn(&GpuPod) -> bool) -> f64 {
        let amount = |pod: &GpuPod| {
            let load = || self.context.inventory.loads.of(&pod.uid).amount(resource);
            pod.units.get(resource).copied().or_else(load).unwrap_or(0.0)
        };
        node.pods.iter().filter(|pod| chosen(pod)).map(|pod| amount(pod)).sum()
    }

    /// Of CPU and memory, only what GPU pods hold is counted: other pods might be preempted.
    fn on_node(&mut self, (name, node): (&'a str, &Node), resource: &str) -> usize {
        self.index(Key::Node(name, resource.to_owned()), |this| {
            let offered = node
                .allocatable
                .get(resource)
                .map(|gpu| gpu.units)
                .or(node.capacity.amount(resource));
            Resource {
                free: offered.unwrap_or(0.0) - this.held(node, resource, |_| true),
                releasing: this.held(node, resource, |pod| this.is_leaving(pod)),
            }
        })
    }

    /// More replicas of one model on one shared device would add no throughput.
    fn on_devices(
        &mut self,
        party: &'a Party,
        (name, node): (&'a str, &Node),
        resource: &str,
    ) -> Option<usize> {
        let gpu = node.allocatable.get(resource).filter(|gpu| gpu.per_device > 1.0)?;
        Some(self.index(Key::Devices(&party.key, name, resource.to_owned()), |_| {
            let is_own = |uid: &str| party.pods().any(|pod| pod.metadata.uid == uid);
            let there =
                node.pods.iter().filter(|pod| pod.units.contains_key(resource) && is_own(&pod.uid));
            let most = (gpu.units / gpu.per_device).floor()
                * f64::from(party.request.spec.replicas_per_gpu.get());
            Resource { free: most - there.count() as f64, releasing: 0.0 }
        }))
    }

    /// What these pods hold on their nodes.
    pub fn holding(&mut self, party: &'a Party, pods: &[Pod]) -> Holding {
        let (inventory, mut holding) = (self.context.inventory, Holding::new());
        for pod in pods.iter().filter_map(|pod| inventory.pods.get(&pod.metadata.uid)) {
            let Some((name, node)) =
                pod.node.as_ref().and_then(|name| inventory.nodes.get_key_value(name))
            else {
                continue;
            };
            for (resource, amount) in amounts(&pod.units, inventory.loads.of(&pod.uid)) {
                holding.push((self.on_node((name, node), resource), amount));
                holding.extend(
                    self.on_devices(party, (name, node), resource).map(|index| (index, 1.0)),
                );
            }
        }
        holding
    }

    pub fn release(&mut self, holding: &Holding) {
        holding.iter().for_each(|&(index, amount)| self.all[index].releasing += amount);
    }

    /// Pods below this priority may be preempted for `pod`. The scheduler evicts the lowest
    /// priority first, and so would take another autoscaler's minimum before any pod above it.
    fn preempts_below(&self, pod: &Pod, party: &Party, nodes: &[(&str, &Node)]) -> i32 {
        if pod.spec.preemption_policy == "Never" {
            return i32::MIN;
        }
        let names: HashSet<&str> = nodes.iter().map(|(name, _)| *name).collect();
        let others = self
            .parties
            .iter()
            .filter(|other| other.key != party.key && other.request.spec.min_replicas > 0);
        let protected = others
            .flat_map(Party::pods)
            .filter(|other| names.contains(other.spec.node_name.as_str()));
        protected.map(|other| other.spec.priority).fold(pod.spec.priority, i32::min)
    }

    fn is_preemptible(&self, pod: &GpuPod, below: i32) -> bool {
        pod.priority < below && pod.deletion.is_none() && !self.is_scaled(&pod.uid)
    }

    /// Where `count` such pods could go; `None` if they take no GPU of their own.
    pub fn pod_kind(
        &mut self,
        pod: &Pod,
        count: u32,
        party: Option<&'a Party>,
        may_preempt: bool,
    ) -> Option<PodKind> {
        let mut request = self.context.inventory.request(pod);
        // All pods that name a claim share its devices.
        if !request.shared_claims.is_empty() && request.claimed_gpus == 0.0 {
            request.units.remove(DRA);
        }
        if request.units.is_empty() {
            return None;
        }
        let (allowed, load) = (self.context.allowed_nodes(pod), Load::of(pod));
        let below = party
            .filter(|_| may_preempt)
            .map_or(i32::MIN, |party| self.preempts_below(pod, party, &allowed));
        let needs = |node: (&'a str, &Node)| {
            let mut needs = Vec::new();
            for (name, amount) in amounts(&request.units, load) {
                let preemptible =
                    self.held(node.1, name, |other| self.is_preemptible(other, below));
                needs.push(Need { resource: self.on_node(node, name), amount, preemptible });
                let devices = party.and_then(|party| self.on_devices(party, node, name));
                needs.extend(devices.map(|resource| Need {
                    resource,
                    amount: 1.0,
                    preemptible: 0.0,
                }));
            }
            needs
        };
        Some(PodKind { count, nodes: allowed.into_iter().map(needs).collect() })
    }

    /// What one replica takes of each quota. The allocator charges for the `unplaced` pods itself,
    /// so what the quotas count of them is handed back.
    pub fn quotas(
        &mut self,
        party: &'a Party,
        members: &[Member],
        pool: &Pool,
        unplaced: &[&Pod],
        leaving: &[&Pod],
    ) -> Vec<Need> {
        let (inventory, namespace, mut needs) =
            (self.context.inventory, party.request.namespace.as_str(), Vec::new());
        let gpus = |pods: &[&Pod]| {
            let counted = pods.iter().filter_map(|pod| inventory.pods.get(&pod.metadata.uid));
            counted.filter(|pod| pod.deletion.is_none()).map(|pod| pod.own_gpus).sum::<f64>()
        };
        for limit in self.context.gpu_limits(namespace).into_iter().filter(|_| pool.gpus > 0.0) {
            let counted = || {
                inventory
                    .pods
                    .values()
                    .filter(|pod| limit.namespace.is_none_or(|name| name == pod.namespace))
            };
            let (used, whose) = match limit.namespace {
                Some(name) => (inventory.usage.in_namespace(name), format!("namespace `{name}`")),
                None => (inventory.usage.at_least_priority(i32::MIN), "the cluster".to_owned()),
            };
            let description = format!(
                "GpuPolicy `{}` allows {whose} {} GPUs",
                limit.policy,
                round_gpus(limit.gpus)
            );
            let resource = self.index(Key::Quota(limit.namespace, description), |this| Resource {
                free: limit.gpus - used,
                releasing: counted()
                    .filter(|pod| this.is_leaving(pod))
                    .map(|pod| pod.own_gpus)
                    .sum(),
            });
            self.all[resource].free += gpus(unplaced);
            self.all[resource].releasing += gpus(leaving);
            // Under a cap that is no lower than the GPUs that exist, preempting adds nothing to its count.
            let is_loose = limit.namespace.is_none()
                && pool.role != Role::Fixed
                && limit.gpus >= inventory.gpus();
            let lower = is_loose
                .then(counted)
                .into_iter()
                .flatten()
                .filter(|pod| self.is_preemptible(pod, pool.priority));
            needs.push(Need {
                resource,
                amount: pool.gpus,
                preemptible: lower.map(|pod| pod.own_gpus).sum(),
            });
        }
        let mut lines = BTreeMap::<usize, f64>::new();
        for (quota, member) in party
            .request
            .quotas
            .iter()
            .flat_map(|quota| members.iter().map(move |member| (quota, member)))
        {
            for line in quota::lines(&quota.json, &member.pod, &member.json, inventory) {
                let description = format!(
                    "ResourceQuota `{}` allows {} of `{}`",
                    line.quota, line.stated, line.name
                );
                let left = Resource { free: line.hard - line.used, releasing: 0.0 };
                let resource = self.index(Key::Quota(Some(namespace), description), |_| left);
                self.unexplained.entry(resource).or_insert(line.used);
                *lines.entry(resource).or_default() += line.amount * f64::from(member.count);
            }
        }
        let deadline = |pod: &Pod| pod.metadata.deletion_timestamp.as_ref()?.parse().ok();
        let is_stuck = |pod: &Pod| deadline(pod).is_some_and(|it| self.is_overdue(it));
        let leaving = leaving.iter().filter(|pod| !is_stuck(pod)).count();
        for (resource, amount) in lines {
            let each = amount / f64::from(party.request.template.size());
            // A quota's status may be behind the pods that are known to exist.
            let known =
                if party.role == Role::Advised { 0.0 } else { each * party.pods().count() as f64 };
            let unexplained = self.unexplained.entry(resource).or_default();
            let uncounted = (known - *unexplained).max(0.0);
            *unexplained += uncounted - known;
            self.all[resource].free += each * unplaced.len() as f64 - uncounted;
            self.all[resource].releasing += each * leaving as f64;
            needs.push(Need { resource, amount, preemptible: 0.0 });
        }
        needs
    }
}

/// All that a pod takes on its node.
fn amounts(units: &BTreeMap<String, f64>, load: Load) -> impl Iterator<Item = (&str, f64)> {
    let others =
        ["cpu", "memory"].into_iter().filter_map(move |name| Some((name, load.amount(name)?)));
    units
        .iter()
        .map(|(name, units)| (name.as_str(), *units))
        .chain(others)
        .filter(|(_, amount)| *amount > 0.0)
}
