//! Whether a model fits the GPUs that its pod could land on.

use std::collections::BTreeMap;

use super::Outcome;
use crate::inventory::allocatable::Sharing;
use crate::inventory::engine::Engine;
use crate::inventory::pod::affinity::Constraints;
use crate::inventory::pod::resources::{MIG_PREFIX, NVIDIA_GPU};
use crate::inventory::{GIB, Kind, Node};
use crate::policy::RuleInput;
use crate::policy::vram::{DeviceMemory, VramEstimate};

/// The smallest device that the pod would be given on this node, if that is known. With no node,
/// the most that its own spec lets it have.
fn device(input: &RuleInput, node: Option<&Node>) -> Option<DeviceMemory> {
    let is_a100 = node.is_none_or(|node| node.summary.is_a100);
    let each = input.request.units.iter().filter_map(|(resource, units)| {
        let gpu = node.and_then(|node| node.allocatable.get(resource));
        let whole = gpu.and_then(|gpu| gpu.device_memory);
        let total = input.request.share.map_or(whole, |share| share.memory_on(whole))?;
        let mps = gpu.filter(|gpu| gpu.sharing == Sharing::Mps);
        let usable = total * mps.map_or(1.0, |gpu| (units / gpu.per_device).min(1.0));
        Some(DeviceMemory { total, usable, is_a100 })
    });
    each.min_by(|a, b| a.usable.total_cmp(&b.usable))
}

/// The estimate, if the rule is on and there is one.
pub fn estimate(input: &RuleInput) -> Option<VramEstimate> {
    input.estimate?.ok().filter(|_| input.policy.vram_fit)
}

/// False only if the model is certain not to start on this node.
pub fn may_fit(input: &RuleInput, node: &Node) -> bool {
    estimate(input)
        .is_none_or(|estimate| device(input, Some(node)).is_none_or(|one| estimate.may_fit(one)))
}

/// Whether the pod could go to a node that is no candidate now: one that is cordoned or not ready
/// and that it may fit, one of a pool that has none yet, or one like the node that the pod which it
/// replaces ran on.
pub fn has_other_places(input: &RuleInput) -> bool {
    let (constraints, nodes) = (Constraints::of(input.pod), &input.context.inventory.nodes);
    input.is_replacement()
        || input.later_candidates_with(|node| may_fit(input, node)).next().is_some()
        || constraints.name_an_empty_pool(nodes)
}

fn too_large(input: &RuleInput, estimate: VramEstimate, largest: DeviceMemory) -> Outcome {
    Outcome::Violated(format!(
        "`{}` needs {}, and the most that it could have is {:.2} GiB; shorten its context, quantise it, or spread it over more GPUs with tensor parallelism",
        input.model.map_or("", |model| model.0),
        estimate.on(largest),
        largest.usable / GIB,
    ))
}

pub fn vram_fit(input: &RuleInput) -> Option<Outcome> {
    let unknown = |why: &str| Some(Outcome::Unknown(why.to_owned()));
    let estimate = match (input.estimate, input.engine.names.first()) {
        _ if !input.policy.vram_fit => return None,
        (Some(Ok(estimate)), _) => estimate,
        (Some(Err(why)), _) => return unknown(why),
        (None, Some(name)) => return unknown(&format!("the catalogue gives no size for `{name}`")),
        (None, None) if input.engine.engine == Engine::Unknown => return None,
        (None, None) => {
            return unknown("its spec does not name its model; give it the label `model`");
        }
    };
    if let Some(cap) = device(input, None).filter(|cap| !estimate.may_fit(*cap)) {
        return Some(too_large(input, estimate, cap));
    }
    if input.context.gaps.lacks(Kind::Node) {
        return unknown("it needs a current view of the cluster's Nodes");
    }
    let is_unlabelled =
        |node: &Node| node.summary.has_unknown_memory && device(input, Some(node)).is_none();
    if let Some((name, _)) = input.candidates_with(is_unlabelled).next() {
        return unknown(&format!(
            "no label gives the GPU memory of node `{name}`; set `inventory.memoryLabel`"
        ));
    }
    let devices = input.candidates_with(|_| true).filter_map(|(_, node)| device(input, Some(node)));
    let likely = estimate.likely_to_start().unwrap_or(0.0);
    if devices.clone().any(|one| estimate.may_fit(one) && likely <= one.total) {
        return unknown(estimate.omitted?);
    }
    match devices.clone().max_by(|a, b| a.usable.total_cmp(&b.usable)) {
        None => unknown("there is no node that it could land on now, so it waits for another"),
        Some(largest) if devices.clone().any(|one| estimate.may_fit(one)) => unknown(&format!(
            "it is not certain to fit: with the usual overhead it takes a device of {:.2} GiB, and the largest has {:.2}",
            likely / GIB,
            largest.total / GIB,
        )),
        _ if has_other_places(input) => {
            unknown("it fits no node that it could land on now, and waits for another")
        }
        Some(largest) => Some(too_large(input, estimate, largest)),
    }
}

/// The smallest MIG resource that could stand in for a pod's one whole GPU. NCCL does not work
/// on MIG, so a model that is spread over several GPUs gets none.
pub fn smallest_mig_slice(input: &RuleInput) -> Option<String> {
    let is_one_whole = input.request.units.len() == 1
        && input.request.units.get(NVIDIA_GPU) == Some(&1.0)
        && input.gpus() >= 1.0;
    let needed =
        input.estimate?.ok().filter(|estimate| is_one_whole && estimate.ranks == 1)?.likely?;
    // One name can mean different hardware, so the least memory that it has anywhere counts.
    let mut slices = BTreeMap::<&str, (f64, f64)>::new();
    for (_, node) in input.context.inventory.candidates(input.pod, &BTreeMap::new()) {
        for (name, gpu) in node.allocatable.iter().filter(|(name, gpu)| {
            name.starts_with(MIG_PREFIX) && !gpu.is_time_sliced() && gpu.fraction < 1.0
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
