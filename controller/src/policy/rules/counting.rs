//! Rules about how much is in use.

use super::{EPSILON, Outcome, fit, given, rollout};
use crate::inventory::workloads::Workload;
use crate::inventory::{Kind, Node};
use crate::policy::{RuleInput, Wait, round_gpus};

pub(super) fn replica_limit(input: &RuleInput) -> Option<u32> {
    let own = input.policy.namespace(input.namespace);
    own.max_replicas_per_model.or(input.policy.max_replicas_per_model)
}

/// The GPUs used or reserved by pods of this priority or higher.
fn in_use(input: &RuleInput, priority: i32) -> f64 {
    let reserved =
        input.reservations().filter(|other| other.priority >= priority).map(|other| other.gpus);
    input.context.inventory.usage.at_least_priority(priority) + reserved.sum::<f64>()
}

/// `limit` is that of a namespace, or with `None` the cluster's. `lent` GPUs may be used beyond it.
fn over_limit(
    input: &RuleInput,
    namespace: Option<&str>,
    used: f64,
    limit: f64,
    lent: f64,
) -> Option<Outcome> {
    let (asked, left) = (input.added_gpus(), round_gpus((limit - used).max(0.0)));
    if asked == 0.0 || used + asked <= limit + lent + EPSILON {
        return None;
    }
    let shown = round_gpus(asked);
    let what = namespace
        .map_or("the cluster's cap".to_owned(), |name| format!("namespace `{name}`'s quota"));
    if asked > limit + EPSILON {
        return Some(Outcome::Violated(format!(
            "it asks for {shown} GPUs, which is more than all of {what} of {limit}"
        )));
    }
    let advice = if left > 0.0 {
        format!("ask for {left} or fewer, or free some")
    } else {
        "free some first".to_owned()
    };
    let message = format!(
        "it asks for {shown} GPUs, and {} of {what} of {limit} are taken; {advice}",
        round_gpus(used)
    );
    // No wait helps a pod that its own workload, or the services that run, leave no room for.
    let siblings = input
        .reservations()
        .filter(|other| other.workload.is_some() && other.workload == input.membership);
    let own = input.workload().map_or(0.0, Workload::gpus)
        + siblings.map(|other| other.gpus).sum::<f64>();
    let lasting = input.context.inventory.usage.lasting(namespace);
    let keeps_room = own.max(lasting) + asked <= limit + lent + EPSILON;
    Some(Outcome::Full(
        message,
        Wait { awaited: format!("room in {what} of {limit} GPUs"), keeps_room },
    ))
}

pub fn namespace_quota(input: &RuleInput) -> Option<Outcome> {
    let quota = input.policy.namespace(input.namespace).gpu_quota?;
    given(input, &[Kind::Pod], || {
        let others = input.reservations().filter(|other| other.namespace == input.namespace);
        let reserved: f64 = others.map(|other| other.gpus).sum();
        let used = input.context.inventory.usage.in_namespace(input.namespace) + reserved;
        over_limit(input, Some(input.namespace), used, quota, rollout::lent_gpus(input))
    })
}

/// If the pod can start only by preempting others: the most GPUs that are free on a node where it
/// could. No more than those are added to what is in use.
fn growth_by_preempting(input: &RuleInput) -> Option<f64> {
    let (spec, units) = (&input.pod.spec, &input.request.units);
    let (resource, asked) = units.first_key_value().filter(|_| units.len() == 1)?;
    if spec.preemption_policy == "Never" || !spec.node_name.is_empty() {
        return None;
    }
    let preemptible = |node: &Node| {
        let lower = node.pods.iter().filter(|other| other.priority < spec.priority);
        lower.filter_map(|other| other.units.get(resource)).sum::<f64>()
    };
    let nodes = input
        .candidates_with(|_| true)
        .map(|(_, node)| (node.free_units(resource), preemptible(node)));
    let most_free = nodes
        .filter(|(free, lower)| free + lower >= *asked)
        .map(|(free, _)| free)
        .reduce(f64::max)?;
    (most_free < *asked).then(|| input.added_gpus() * most_free.max(0.0) / asked)
}

pub fn cluster_cap(input: &RuleInput) -> Option<Outcome> {
    let cap = input.policy.cluster_gpu_cap?;
    given(input, &[Kind::Pod], || {
        let used = in_use(input, i32::MIN);
        let takes_others_place = || {
            in_use(input, input.pod.spec.priority) + input.added_gpus() <= cap + EPSILON
                && growth_by_preempting(input).is_some_and(|growth| used + growth <= cap + EPSILON)
        };
        over_limit(input, None, used, cap, 0.0).filter(|_| !takes_others_place())
    })
}

pub(super) fn replicas_in_use(input: &RuleInput) -> u32 {
    let usage = &input.context.inventory.usage;
    let running: u32 = input.model_names().map(|name| usage.replicas(input.namespace, name)).sum();
    let reserved = input.reservations().filter(|other| {
        other.namespace == input.namespace
            && other.model.as_ref().is_some_and(|name| input.is_same_model(name))
    });
    running + reserved.count() as u32
}

pub fn replicas_per_model(input: &RuleInput) -> Option<Outcome> {
    let (limit, model, namespace) =
        (replica_limit(input)?, input.engine.names.first()?, input.namespace);
    given(input, &[Kind::Pod], || {
        let replicas = replicas_in_use(input);
        let lent = (rollout::lent_gpus(input) / input.gpus() + EPSILON) as u32;
        let message = format!(
            "namespace `{namespace}` has {replicas} pods of `{model}` and may have {limit}; remove one first"
        );
        let wait = Wait::until(format!(
            "namespace `{namespace}` to have fewer than {limit} pods of `{model}`"
        ));
        (replicas >= limit.saturating_add(lent)).then_some(if limit == 0 {
            Outcome::Violated(message)
        } else {
            Outcome::Full(message, wait)
        })
    })
}

pub fn free_for_batch(input: &RuleInput) -> Option<Outcome> {
    let class = &input.pod.spec.priority_class_name;
    let batch = input.policy.batch.as_ref()?;
    let least = batch.min_free_gpus.filter(|_| batch.priority_classes.contains(class))?;
    given(input, &[Kind::Pod, Kind::Node], || {
        let left = input.context.inventory.gpus() - in_use(input, i32::MIN) - input.added_gpus();
        (left + EPSILON < least).then(|| {
            let left = round_gpus(left.max(0.0));
            let message = format!("it would leave {left} GPUs free, and pods of class `{class}` must leave {least}; submit it when more are free");
            Outcome::Full(message, Wait::until(format!("GPUs beyond the {least} that batch pods must leave free")))
        })
    })
}

pub fn scarcity(input: &RuleInput) -> Option<Outcome> {
    let threshold = input.policy.scarcity_threshold?;
    given(input, &[Kind::Pod, Kind::Node], || {
        let allocated = in_use(input, i32::MIN) / input.context.inventory.gpus();
        let applies = allocated > threshold && !input.is_replacement();
        let slice = applies.then(|| fit::smallest_mig_slice(input))??;
        Some(Outcome::Violated(format!(
            "it asks for a whole GPU while {:.0}% of the cluster's are taken, over the {:.0}% at which they are kept for large models; ask for `{slice}: 1`, which it fits",
            allocated * 100.0,
            threshold * 100.0,
        )))
    })
}
