//! The memory that pods leave each other on a time-sliced GPU.

use anteroom_config::policy::Model;

use super::{Outcome, fit, given};
use crate::inventory::engine::memory_use;
use crate::inventory::node::{DRA, Device, Occupant};
use crate::inventory::{Allocatable, GIB, Kind, Node};
use crate::policy::{RuleInput, Wait};

pub const NAME: &str = "sharedHeadroom";
/// Bounds the pods that are tried on one device.
const MAX_SHARES: f64 = 256.0;

enum Crowding<'a> {
    Instances(u32),
    Threshold(f64),
    ModelHeadroom(&'a str, f64),
    Reserved(f64),
}

fn is_on(input: &RuleInput) -> bool {
    let policy = input.policy;
    let limits =
        |model: &Model| model.min_headroom.is_some() || model.max_instances_per_gpu.is_some();
    policy.shared_memory_threshold.is_some()
        || policy.models.values().any(limits)
        || !input.reserved_headroom.is_empty()
}

/// The time-sliced resource that the pod would be given on this node.
pub fn shared_resource<'a>(
    input: &'a RuleInput,
    node: &'a Node,
) -> Option<(&'a String, &'a Allocatable)> {
    let mut asked = input.request.units.keys().filter(|_| node.summary.has_time_slicing);
    asked.find_map(|name| {
        Some((name, node.allocatable.get(name).filter(|gpu| gpu.is_time_sliced())?))
    })
}

/// Whether the pod waits for a pool that has no node yet, and so may turn out to be time-sliced.
fn awaits_new_pool(input: &RuleInput) -> bool {
    let units = &input.request.units;
    units.values().sum::<f64>() == 1.0
        && !units.contains_key(DRA)
        && input.is_steerable()
        && input.later_candidates_with(|node| fit::may_fit(input, node)).next().is_none()
}

fn has_shared_node(input: &RuleInput) -> bool {
    input.later_candidates_with(|node| shared_resource(input, node).is_some()).next().is_some()
}

/// Whether the rule is on and the pod could land on a time-sliced GPU, now or later.
pub fn applies(input: &RuleInput) -> bool {
    is_on(input) && (has_shared_node(input) || awaits_new_pool(input))
}

/// A pod is sent to one particular shared node, so that node must also have space for it, and no
/// sibling may be about to land there uncounted.
pub fn qualifies(input: &RuleInput, name: &str, node: &Node) -> bool {
    let can_be_sent = || {
        !input.avoids(name)
            && input.has_space(name, node)
            && input.unplaced_sibling().is_none_or(|sibling| !sibling.allow(name, node))
    };
    shared_resource(input, node).is_none()
        || ((input.pod.is_pinned() || can_be_sent()) && crowding(input, name, node).is_none())
}

/// With no node open to it, a pod cannot be given one, and would later land anywhere. For a pool
/// at zero one pod of a workload goes ahead, so that a node autoscaler sees it.
fn without_open_node(input: &RuleInput) -> Option<Outcome> {
    let is_second = || {
        let mut reserved = input.reservations().filter(|other| other.workload.is_some());
        input.unplaced_sibling().is_some()
            || reserved.any(|other| other.workload == input.membership)
    };
    let (why, awaited) = match awaits_new_pool(input) {
        true if is_second() => (
            "no node shows yet whether its GPUs are shared, and another pod of its workload waits for the first",
            "the first node of its pool",
        ),
        false if has_shared_node(input) => (
            "every node with a shared GPU for it is cordoned or not ready",
            "a node with a shared GPU to be ready and uncordoned",
        ),
        _ => return None,
    };
    Some(Outcome::Full(why.to_owned(), Wait::until(awaited)))
}

/// How many pods like it the GPUs that it could have would take if they were empty. `None` unless
/// the rule is on and all of them are shared.
pub fn capacity(input: &RuleInput) -> Option<usize> {
    let pod = Occupant {
        namespace: input.namespace,
        models: &input.engine.names,
        utilization: input.engine.share_of_device(),
        units: 1.0,
    };
    let on_node = |(_, node)| {
        let (resource, gpu) = shared_resource(input, node)?;
        let (mut device, shares) = (Device::default(), gpu.per_device.min(MAX_SHARES) as usize);
        while device.pods.len() < shares && on_device(input, &device, gpu).is_none() {
            device.used += gpu.memory.map_or(0.0, |all| memory_use(pod.utilization, all));
            device.pods.push(pod);
        }
        Some(device.pods.len().saturating_mul(node.devices(resource, []).len()))
    };
    let nodes = input.later_candidates_with(|node| fit::may_fit(input, node));
    (is_on(input) && nodes.clone().next().is_some()).then(|| nodes.map(on_node).sum())?
}

/// The limit that the pod would violate on this node's shared devices, with that device's used and
/// total bytes. The pod may get any of the least shared devices, so each of those must pass.
fn crowding<'a>(
    input: &'a RuleInput,
    name: &str,
    node: &'a Node,
) -> Option<(Crowding<'a>, f64, f64)> {
    let (resource, gpu) = shared_resource(input, node)?;
    let reserved = input.reservations_on(name).iter().map(|(one, place)| Occupant {
        namespace: &one.namespace,
        models: one.model.as_slice(),
        utilization: place.utilization,
        units: place.units,
    });
    let devices = node.devices(resource, reserved);
    let fewest = devices.iter().map(|device| device.pods.len()).min()?;
    devices
        .iter()
        .filter(|device| device.pods.len() == fewest)
        .find_map(|device| on_device(input, device, gpu))
}

fn on_device<'a>(
    input: &'a RuleInput,
    device: &Device,
    gpu: &Allocatable,
) -> Option<(Crowding<'a>, f64, f64)> {
    let (policy, memory) = (input.policy, gpu.memory.unwrap_or(f64::MAX));
    let used =
        device.used + gpu.memory.map_or(0.0, |all| memory_use(input.engine.share_of_device(), all));
    let (names, free) = (|| device.pods.iter().map(|other| other.models), memory - used);
    let instances =
        || names().filter(|all| all.iter().any(|name| input.is_same_model(name))).count();
    if let Some(most) = input.model.and_then(|(_, model)| model.max_instances_per_gpu)
        && instances() >= most as usize
    {
        return Some((Crowding::Instances(most), used, memory));
    }
    if let Some(threshold) =
        policy.shared_memory_threshold.filter(|threshold| used > threshold * memory)
    {
        return Some((Crowding::Threshold(threshold), used, memory));
    }
    let neighbours = names().filter_map(|all| all.iter().find_map(|name| policy.model(name)));
    let models = input.model.into_iter().chain(neighbours);
    let mut headrooms =
        models.filter_map(|(name, model)| Some((name, model.min_headroom?.0 as f64)));
    if let Some((name, headroom)) = headrooms.find(|(_, headroom)| free < *headroom) {
        return Some((Crowding::ModelHeadroom(name, headroom), used, memory));
    }
    let (tenant, mut reserved) = (policy.tenant_of(input.namespace), 0.0);
    for (owner, bytes) in input.reserved_headroom.iter().filter(|(owner, _)| *owner != tenant) {
        let theirs = device.pods.iter().filter(|pod| policy.tenant_of(pod.namespace) == *owner);
        reserved +=
            (bytes - theirs.map(|pod| memory_use(pod.utilization, memory)).sum::<f64>()).max(0.0);
    }
    (reserved > 0.0 && free < reserved).then_some((Crowding::Reserved(reserved), used, memory))
}

pub fn judge(input: &RuleInput) -> Option<Outcome> {
    if !is_on(input) {
        return None;
    }
    given(input, &[Kind::Pod, Kind::Node], || {
        let nodes = input.candidates_with(|node| fit::may_fit(input, node));
        if nodes.clone().next().is_none() {
            return without_open_node(input);
        } else if nodes.clone().any(|(name, node)| qualifies(input, name, node)) {
            return None;
        }
        let crowded =
            nodes.clone().filter_map(|(name, node)| Some((name, crowding(input, name, node)?)));
        let why = match crowded.min_by(|a, b| (a.1.1 / a.1.2).total_cmp(&(b.1.1 / b.1.2))) {
            Some((name, (why, used, memory))) => format!(
                "on `{name}`, the nearest, {}; lower its --gpu-memory-utilization, or ask for a GPU of its own",
                explain(&why, used, memory)
            ),
            None => "their nodes have no share, CPU or memory left for it".to_owned(),
        };
        let message = format!("no shared GPU has room; {why}");
        let mut shared = nodes.filter_map(|(_, node)| shared_resource(input, node));
        Some(match shared.any(|(_, gpu)| on_device(input, &Device::default(), gpu).is_none()) {
            true => Outcome::Full(message, Wait::until("room on a shared GPU")),
            false => Outcome::Violated(message),
        })
    })
}

fn explain(why: &Crowding, used: f64, memory: f64) -> String {
    let filled = format!("it would fill a GPU to {:.2} of {:.2} GiB", used / GIB, memory / GIB);
    match why {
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
    }
}
