//! Rules about nodes. A pod has no node at admission, so each rule says which candidate nodes
//! qualify. The pod is steered to those, and refused only if there are none.

use std::collections::BTreeMap;

use anteroom_config::policy::{Mode, Model};

use super::Outcome;
use crate::inventory::node::{Device, RESET_MARKER};
use crate::inventory::pod::resources::{MIG_PREFIX, NVIDIA_GPU};
use crate::inventory::{GIB, Node};
use crate::policy::RuleInput;

pub struct NodeRule {
    pub name: &'static str,
    is_on: fn(&RuleInput) -> bool,
    pub qualifies: fn(&RuleInput, &Node) -> bool,
    /// The message for when none of these nodes qualifies.
    explain: fn(&RuleInput, &[(&str, &Node)]) -> String,
}

pub const RULES: [NodeRule; 3] = [VRAM_FIT, SHARED_HEADROOM, TENANT_ISOLATION];
pub const VRAM_FIT: NodeRule = NodeRule {
    name: "vramFit",
    is_on: |input| input.policy.vram_fit && input.estimate.is_some(),
    qualifies: fits,
    explain: explain_fit,
};
pub const SHARED_HEADROOM: NodeRule = NodeRule {
    name: "sharedHeadroom",
    is_on: guards_headroom,
    qualifies: |input, node| headroom_violation(input, node).is_none(),
    explain: explain_headroom,
};
pub const TENANT_ISOLATION: NodeRule = NodeRule {
    name: "tenantIsolation",
    is_on: |input| input.policy.tenant_isolation,
    qualifies: is_clean,
    explain: explain_isolation,
};

impl NodeRule {
    /// Whether it is on and can be judged. `vramFit` needs only device sizes, so a stale
    /// inventory will do for it.
    pub fn applies(&self, input: &RuleInput) -> bool {
        (input.context.is_live || self.name == VRAM_FIT.name)
            && (self.is_on)(input)
            && !input.candidates().is_empty()
    }

    pub fn is_enforced(&self, input: &RuleInput) -> bool {
        input.policy.mode_for(input.namespace, self.name) == Mode::Enforce
    }
}

/// Each rule judges the nodes that the enforced ones before it have left.
pub fn judge(input: &RuleInput, rules: &[NodeRule]) -> Vec<(&'static str, Outcome)> {
    let (mut passed, mut outcomes) = (Vec::<&NodeRule>::new(), Vec::new());
    for rule in rules.iter().filter(|rule| (rule.is_on)(input)) {
        if !rule.applies(input) {
            let why = "it needs a current view of the nodes".to_owned();
            outcomes
                .extend((!input.context.is_live).then_some((rule.name, Outcome::Unjudged(why))));
            continue;
        }
        let has_passed = |node| passed.iter().all(|earlier| (earlier.qualifies)(input, node));
        let left = input.candidates().iter().filter(|(_, node)| has_passed(node));
        if !left.clone().any(|(_, node)| (rule.qualifies)(input, node)) {
            let why = (rule.explain)(input, &left.copied().collect::<Vec<_>>());
            outcomes.push((rule.name, Outcome::Violated(why)));
        } else if rule.is_enforced(input) {
            passed.push(rule);
        }
    }
    outcomes
}

/// The memory of the smallest device that the pod would be given on this node.
fn memory(input: &RuleInput, node: &Node) -> Option<f64> {
    input
        .request
        .units
        .keys()
        .filter_map(|resource| node.allocatable.get(resource)?.memory)
        .reduce(f64::min)
}

fn fits(input: &RuleInput, node: &Node) -> bool {
    input
        .estimate
        .zip(memory(input, node))
        .is_none_or(|(estimate, memory)| estimate.min_device_memory() <= memory)
}

fn explain_fit(input: &RuleInput, nodes: &[(&str, &Node)]) -> String {
    let largest =
        nodes.iter().filter_map(|(_, node)| memory(input, node)).fold(0.0, f64::max) / GIB;
    let model = input.model.map_or("", |model| model.0);
    let estimate = input.estimate.map(|estimate| estimate.to_string()).unwrap_or_default();
    format!(
        "`{model}` needs {estimate}, and the largest that it could land on has {largest:.2} GiB; shorten its context, quantise it, or spread it over more GPUs"
    )
}

/// The smallest MIG resource that could stand in for a pod's one whole GPU. NCCL does not work
/// on MIG, so a model that is spread over several GPUs gets none.
pub fn smallest_mig_slice(input: &RuleInput) -> Option<String> {
    let is_one_whole = input.request.units.len() == 1
        && input.request.units.get(NVIDIA_GPU) == Some(&1.0)
        && input.gpus() >= 1.0;
    let needed =
        input.estimate.filter(|estimate| is_one_whole && estimate.ranks == 1)?.min_device_memory();
    // One name can mean different hardware, so the least memory that it has anywhere counts.
    let mut slices = BTreeMap::<&str, (f64, f64)>::new();
    for (_, node) in input.context.inventory.candidates(input.pod, &BTreeMap::new()) {
        for (name, gpu) in node.allocatable.iter().filter(|(name, gpu)| {
            name.starts_with(MIG_PREFIX) && gpu.shares == 1.0 && gpu.fraction < 1.0
        }) {
            let least = slices.entry(name).or_insert((f64::INFINITY, gpu.fraction));
            least.0 = least.0.min(gpu.memory.unwrap_or(0.0));
        }
    }
    let fitting = slices.into_iter().filter(|(_, (memory, _))| *memory >= needed);
    fitting
        .min_by(|a, b| a.1.0.total_cmp(&b.1.0).then(a.1.1.total_cmp(&b.1.1)))
        .map(|(name, _)| name.to_owned())
}

enum HeadroomViolation<'a> {
    Instances(u32),
    Threshold(f64),
    ModelHeadroom(&'a str, f64),
    Reserved(f64),
}

fn guards_headroom(input: &RuleInput) -> bool {
    let policy = input.policy;
    let limits =
        |model: &Model| model.min_headroom.is_some() || model.max_instances_per_gpu.is_some();
    policy.shared_memory_threshold.is_some()
        || policy.models.values().any(limits)
        || policy.namespaces.values().any(|own| own.reserved_headroom.is_some())
}

/// The limit that the pod would violate on this node's shared devices, with that device's used and
/// total bytes. The pod may get any of the least shared devices, so each of those must pass.
fn headroom_violation<'a>(
    input: &'a RuleInput,
    node: &'a Node,
) -> Option<(HeadroomViolation<'a>, f64, f64)> {
    let (resource, gpu) = input.request.units.keys().find_map(|name| {
        Some((name, node.allocatable.get(name).filter(|gpu| gpu.shares > 1.0)?))
    })?;
    let (memory, devices) = (gpu.memory.unwrap_or(f64::MAX), node.devices(resource));
    let fewest = devices.iter().map(|device| device.pods.len()).min()?;
    let on = |device: &Device| {
        let used = device.used + gpu.memory.map_or(0.0, |memory| input.engine.memory_use(memory));
        Some((device_violation(input, device, used, memory)?, used, memory))
    };
    devices.iter().filter(|device| device.pods.len() == fewest).find_map(on)
}

fn device_violation<'a>(
    input: &'a RuleInput,
    device: &Device,
    used: f64,
    memory: f64,
) -> Option<HeadroomViolation<'a>> {
    let (policy, free) = (input.policy, memory - used);
    let names = || device.pods.iter().map(|other| &other.engine.names);
    let instances =
        || names().filter(|all| all.iter().any(|name| input.is_same_model(name))).count();
    if let Some(most) = input.model.and_then(|(_, model)| model.max_instances_per_gpu)
        && instances() >= most as usize
    {
        return Some(HeadroomViolation::Instances(most));
    }
    if let Some(threshold) =
        policy.shared_memory_threshold.filter(|threshold| used > threshold * memory)
    {
        return Some(HeadroomViolation::Threshold(threshold));
    }
    let neighbours = names().filter_map(|all| all.iter().find_map(|name| policy.model(name)));
    let models = input.model.into_iter().chain(neighbours);
    let headrooms = models.filter_map(|(name, model)| Some((name, model.min_headroom?.0 as f64)));
    if let Some((name, headroom)) = headrooms.into_iter().find(|(_, headroom)| free < *headroom) {
        return Some(HeadroomViolation::ModelHeadroom(name, headroom));
    }
    let tenant = policy.tenant_of(input.namespace);
    let mut reserved = 0.0;
    for (owner, bytes) in input.reserved_headroom.iter().filter(|(owner, _)| *owner != tenant) {
        let theirs = device.pods.iter().filter(|pod| policy.tenant_of(&pod.namespace) == *owner);
        reserved += (bytes - theirs.map(|pod| pod.engine.memory_use(memory)).sum::<f64>()).max(0.0);
    }
    (reserved > 0.0 && free < reserved).then_some(HeadroomViolation::Reserved(reserved))
}

fn explain_headroom(input: &RuleInput, nodes: &[(&str, &Node)]) -> String {
    let crowded =
        nodes.iter().filter_map(|(name, node)| Some((name, headroom_violation(input, node)?)));
    let Some((name, (why, used, memory))) =
        crowded.min_by(|a, b| (a.1.1 / a.1.2).total_cmp(&(b.1.1 / b.1.2)))
    else {
        return String::new();
    };
    let filled = format!("it would fill a GPU to {:.2} of {:.2} GiB", used / GIB, memory / GIB);
    let why = match why {
        HeadroomViolation::Instances(most) => {
            format!("each GPU already runs the {most} instance(s) of this model that it may")
        }
        HeadroomViolation::Threshold(threshold) => {
            format!("{filled}, over the threshold of {threshold}")
        }
        HeadroomViolation::ModelHeadroom(model, bytes) => {
            format!("{filled}, and `{model}` needs {:.2} GiB left free", bytes / GIB)
        }
        HeadroomViolation::Reserved(bytes) => {
            format!("{filled}, and {:.2} GiB is set aside for other tenants", bytes / GIB)
        }
    };
    format!(
        "no shared GPU has room; on `{name}`, the nearest, {why}; lower its --gpu-memory-utilization, or ask for a GPU of its own"
    )
}

fn is_clean(input: &RuleInput, node: &Node) -> bool {
    let tenant = input.policy.tenant_of(input.namespace);
    let present = node.pods.iter().map(|other| &other.namespace).chain(&node.unrecorded_namespace);
    present.into_iter().all(|namespace| input.policy.tenant_of(namespace) == tenant)
        && (node.is_reset || node.last_tenant.as_ref().is_none_or(|last| last == tenant))
}

fn explain_isolation(_: &RuleInput, nodes: &[(&str, &Node)]) -> String {
    format!(
        "all {} node(s) that it could land on are in use or were last used by another tenant; have one reset and marked `{RESET_MARKER}=true`",
        nodes.len()
    )
}
