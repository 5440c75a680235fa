//! Rules about nodes. None is chosen at admission, so each says which candidates qualify: the
//! pod is steered to those, and refused only if there are none.

use std::collections::BTreeMap;

use anteroom_config::policy::{Mode, Model};

use super::Outcome;
use crate::GIB;
use crate::inventory::Node;
use crate::inventory::node::{Device, RESET_MARKER};
use crate::judge::Case;
use crate::pod::demand::{MIG_PREFIX, NVIDIA_GPU};

pub struct NodeRule {
    pub name: &'static str,
    is_on: fn(&Case) -> bool,
    pub qualifies: fn(&Case, &Node) -> bool,
    /// Why none of these nodes does.
    explain: fn(&Case, &[(&str, &Node)]) -> String,
}

pub const RULES: [NodeRule; 3] = [
    NodeRule {
        name: "vramFit",
        is_on: |case| case.policy.vram_fit && case.estimate.is_some(),
        qualifies: fits,
        explain: explain_fit,
    },
    NodeRule {
        name: "sharedHeadroom",
        is_on: guards_headroom,
        qualifies: |case, node| crowding(case, node).is_none(),
        explain: explain_crowding,
    },
    NodeRule {
        name: "tenantIsolation",
        is_on: |case| case.policy.tenant_isolation,
        qualifies: is_clean,
        explain: explain_isolation,
    },
];

impl NodeRule {
    /// Whether it is on and can be judged. Sizes stay true for longer than occupancy does.
    pub fn applies(&self, case: &Case) -> bool {
        (case.world.is_live || self.name == RULES[0].name)
            && (self.is_on)(case)
            && !case.candidates().is_empty()
    }

    pub fn is_enforced(&self, case: &Case) -> bool {
        case.policy.mode_for(case.namespace, self.name) == Mode::Enforce
    }
}

/// Each rule judges the nodes that the enforced ones before it have left.
pub fn judge(case: &Case, rules: &[NodeRule]) -> Vec<(&'static str, Outcome)> {
    let (mut passed, mut outcomes) = (Vec::<&NodeRule>::new(), Vec::new());
    for rule in rules.iter().filter(|rule| (rule.is_on)(case)) {
        if !rule.applies(case) {
            let why = "it needs a current view of the nodes".to_owned();
            outcomes.extend((!case.world.is_live).then_some((rule.name, Outcome::Unjudged(why))));
            continue;
        }
        let left = case
            .candidates()
            .iter()
            .filter(|(_, node)| passed.iter().all(|earlier| (earlier.qualifies)(case, node)));
        if !left.clone().any(|(_, node)| (rule.qualifies)(case, node)) {
            outcomes.push((
                rule.name,
                Outcome::Broken((rule.explain)(case, &left.copied().collect::<Vec<_>>())),
            ));
        } else if rule.is_enforced(case) {
            passed.push(rule);
        }
    }
    outcomes
}

/// The smallest device that the pod would be given there.
fn memory(case: &Case, node: &Node) -> Option<f64> {
    case.ask.units.keys().filter_map(|resource| node.offers.get(resource)?.memory).reduce(f64::min)
}

fn fits(case: &Case, node: &Node) -> bool {
    case.estimate
        .zip(memory(case, node))
        .is_none_or(|(estimate, memory)| estimate.least_device() <= memory)
}

fn explain_fit(case: &Case, nodes: &[(&str, &Node)]) -> String {
    let largest = nodes.iter().filter_map(|(_, node)| memory(case, node)).fold(0.0, f64::max) / GIB;
    let (model, estimate) = (
        case.model.map_or("", |model| model.0),
        case.estimate.map(|estimate| estimate.to_string()).unwrap_or_default(),
    );
    format!(
        "`{model}` needs {estimate}, and the largest that it could land on has {largest:.2} GiB; shorten its context, quantise it, or spread it over more GPUs"
    )
}

/// The smallest MIG resource that could stand in for a pod's one whole GPU. NCCL does not work
/// on MIG, so never for a parallel one.
pub fn smallest_slice(case: &Case) -> Option<String> {
    let is_one_whole = case.ask.units.len() == 1
        && case.ask.units.get(NVIDIA_GPU) == Some(&1.0)
        && case.gpus() >= 1.0;
    let needed =
        case.estimate.filter(|estimate| is_one_whole && estimate.ranks == 1)?.least_device();
    // One name can mean different hardware, so the least memory that it has anywhere counts.
    let mut slices = BTreeMap::<&str, (f64, f64)>::new();
    for (_, node) in case.world.inventory.candidates(case.pod, &BTreeMap::new()) {
        for (name, offer) in node.offers.iter().filter(|(name, offer)| {
            name.starts_with(MIG_PREFIX) && offer.shares == 1.0 && offer.fraction < 1.0
        }) {
            let least = slices.entry(name).or_insert((f64::INFINITY, offer.fraction));
            least.0 = least.0.min(offer.memory.unwrap_or(0.0));
        }
    }
    let fitting = slices.into_iter().filter(|(_, (memory, _))| *memory >= needed);
    fitting
        .min_by(|a, b| a.1.0.total_cmp(&b.1.0).then(a.1.1.total_cmp(&b.1.1)))
        .map(|(name, _)| name.to_owned())
}

enum Crowding<'a> {
    Instances(u32),
    Threshold(f64),
    ModelHeadroom(&'a str, f64),
    Reserved(f64),
}

fn guards_headroom(case: &Case) -> bool {
    let (policy, limits) = (case.policy, |model: &Model| {
        model.min_headroom.is_some() || model.max_instances_per_gpu.is_some()
    });
    policy.shared_memory_threshold.is_some()
        || policy.models.values().any(limits)
        || policy.namespaces.values().any(|own| own.reserved_headroom.is_some())
}

/// What the pod would break on the node's shared devices, with the bytes then used of how many.
/// It gets one of the least shared, and cannot choose which.
fn crowding<'a>(case: &'a Case, node: &'a Node) -> Option<(Crowding<'a>, f64, f64)> {
    let (resource, offer) =
        case.ask.units.keys().find_map(|name| {
            Some((name, node.offers.get(name).filter(|offer| offer.shares > 1.0)?))
        })?;
    let (memory, devices) = (offer.memory.unwrap_or(f64::MAX), node.devices(resource));
    let fewest = devices.iter().map(|device| device.residents.len()).min()?;
    let on = |device: &Device| {
        let used = device.used + offer.memory.map_or(0.0, |memory| case.serving.takes(memory));
        Some((crowding_on(case, device, used, memory)?, used, memory))
    };
    devices.iter().filter(|device| device.residents.len() == fewest).find_map(on)
}

fn crowding_on<'a>(
    case: &'a Case,
    device: &Device,
    used: f64,
    memory: f64,
) -> Option<Crowding<'a>> {
    let (policy, free) = (case.policy, memory - used);
    let twins = || {
        device
            .residents
            .iter()
            .filter(|other| other.serving.names.iter().any(|name| case.is_same_model(name)))
            .count()
    };
    if let Some(most) = case
        .model
        .and_then(|(_, model)| model.max_instances_per_gpu)
        .filter(|&most| twins() >= most as usize)
    {
        return Some(Crowding::Instances(most));
    }
    if let Some(threshold) =
        policy.shared_memory_threshold.filter(|threshold| used > threshold * memory)
    {
        return Some(Crowding::Threshold(threshold));
    }
    let neighbours = device
        .residents
        .iter()
        .filter_map(|other| other.serving.names.iter().find_map(|name| policy.model(name)));
    let headrooms = case
        .model
        .into_iter()
        .chain(neighbours)
        .filter_map(|(name, model)| Some((name, model.min_headroom?.0 as f64)));
    if let Some((name, headroom)) = headrooms.into_iter().find(|(_, headroom)| free < *headroom) {
        return Some(Crowding::ModelHeadroom(name, headroom));
    }
    let tenant = policy.tenant_of(case.namespace);
    let set_aside =
        case.reserving.iter().filter(|(owner, _)| *owner != tenant).map(|(owner, bytes)| {
            let theirs = device
                .residents
                .iter()
                .filter(|other| policy.tenant_of(&other.namespace) == *owner);
            (bytes - theirs.map(|other| other.serving.takes(memory)).sum::<f64>()).max(0.0)
        });
    Some(set_aside.sum::<f64>())
        .filter(|&bytes| bytes > 0.0 && free < bytes)
        .map(Crowding::Reserved)
}

fn explain_crowding(case: &Case, nodes: &[(&str, &Node)]) -> String {
    let crowded = nodes.iter().filter_map(|(name, node)| Some((name, crowding(case, node)?)));
    let Some((name, (why, used, memory))) =
        crowded.min_by(|a, b| (a.1.1 / a.1.2).total_cmp(&(b.1.1 / b.1.2)))
    else {
        return String::new();
    };
    let filled = format!("it would fill a GPU to {:.2} of {:.2} GiB", used / GIB, memory / GIB);
    let why = match why {
        Crowding::Instances(most) => {
            format!("each GPU already runs the {most} instance(s) of this model that it may")
        }
        Crowding::Threshold(threshold) => format!("{filled}, over the threshold of {threshold}"),
        Crowding::ModelHeadroom(model, bytes) => {
            format!("{filled}, and `{model}` needs {:.2} GiB left free", bytes / GIB)
        }
        Crowding::Reserved(bytes) => {
            format!("{filled}, and {:.2} GiB is set aside for other tenants", bytes / GIB)
        }
    };
    format!(
        "no shared GPU has room; on `{name}`, the nearest, {why}; lower its --gpu-memory-utilization, or ask for a GPU of its own"
    )
}

fn is_clean(case: &Case, node: &Node) -> bool {
    let tenant = case.policy.tenant_of(case.namespace);
    let present = node.residents.iter().map(|other| &other.namespace).chain(&node.newcomer);
    present.into_iter().all(|namespace| case.policy.tenant_of(namespace) == tenant)
        && (node.is_reset || node.last_tenant.as_ref().is_none_or(|last| last == tenant))
}

fn explain_isolation(_: &Case, nodes: &[(&str, &Node)]) -> String {
    format!(
        "all {} node(s) that it could land on are in use or were last used by another tenant; have one reset and marked `{RESET_MARKER}=true`",
        nodes.len()
    )
}
