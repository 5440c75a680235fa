//! Rules about how much is in use.

use anteroom_config::policy::Mode;

use super::{EPSILON, Outcome, nodes, when_live};
use crate::policy::{RuleInput, round_gpus};

const BUDGET_OVERRIDE: &str = "anteroom.dev/budget-override";

fn replica_limit(input: &RuleInput) -> Option<u32> {
    let own = input.policy.namespace(input.namespace);
    own.max_replicas_per_model.or(input.policy.max_replicas_per_model)
}

/// The first enforced rule that counts pods. If there is one, the pod's GPUs must be reserved, or
/// pods that are created together could exceed the limit.
pub fn reserving_rule(input: &RuleInput) -> Option<&'static str> {
    let policy = input.policy;
    let rules = [
        ("namespaceQuota", policy.namespace(input.namespace).gpu_quota.is_some()),
        ("clusterCap", policy.cluster_gpu_cap.is_some()),
        ("replicasPerModel", replica_limit(input).is_some()),
        ("priority", policy.batch.as_ref().is_some_and(|batch| batch.min_free_gpus.is_some())),
    ];
    let is_enforced = |rule| policy.mode_for(input.namespace, rule) == Mode::Enforce;
    rules.into_iter().find(|(rule, is_on)| *is_on && is_enforced(rule)).map(|rule| rule.0)
}

/// The GPUs held or reserved by pods of this priority or higher.
fn held(input: &RuleInput, priority: i32) -> f64 {
    let reserved =
        input.reservations().filter(|other| other.priority >= priority).map(|other| other.gpus);
    input.context.inventory.usage.at_least_priority(priority) + reserved.sum::<f64>()
}

fn over_limit(input: &RuleInput, used: f64, limit: f64, what: &str) -> Option<String> {
    let (asked, left) = (input.added_gpus(), round_gpus((limit - used).max(0.0)));
    (asked > 0.0 && used + asked > limit + EPSILON).then(|| {
        let advice = if left > 0.0 {
            format!("ask for {left} or fewer, or free some")
        } else {
            "free some first".to_owned()
        };
        format!(
            "it asks for {} GPUs, and {} of {what} of {limit} are taken; {advice}",
            round_gpus(asked),
            round_gpus(used)
        )
    })
}

pub fn namespace_quota(input: &RuleInput) -> Option<Outcome> {
    let quota = input.policy.namespace(input.namespace).gpu_quota?;
    when_live(input, || {
        let others = input.reservations().filter(|other| other.namespace == input.namespace);
        let reserved: f64 = others.map(|other| other.gpus).sum();
        let used = input.context.inventory.usage.in_namespace(input.namespace) + reserved;
        over_limit(input, used, quota, &format!("namespace `{}`'s quota", input.namespace))
    })
}

/// GPUs of pods that this one may preempt do not count.
pub fn cluster_cap(input: &RuleInput) -> Option<Outcome> {
    let (cap, spec) = (input.policy.cluster_gpu_cap?, &input.pod.spec);
    let may_preempt = spec.preemption_policy != "Never" && spec.node_name.is_empty();
    let priority = if may_preempt { spec.priority } else { i32::MIN };
    when_live(input, || over_limit(input, held(input, priority), cap, "the cluster's cap"))
}

pub fn replicas_per_model(input: &RuleInput) -> Option<Outcome> {
    let (limit, model) = (replica_limit(input)?, input.engine.names.first()?);
    when_live(input, || {
        let usage = &input.context.inventory.usage;
        let running: u32 =
            input.model_names().map(|name| usage.replicas(input.namespace, name)).sum();
        let reserved = input.reservations().filter(|other| {
            other.namespace == input.namespace
                && other.model.as_ref().is_some_and(|name| input.is_same_model(name))
        });
        let replicas = running + reserved.count() as u32;
        (replicas >= limit).then(|| format!("namespace `{}` has {replicas} pods of `{model}` and may have {limit}; remove one first", input.namespace))
    })
}

pub fn free_for_batch(input: &RuleInput) -> Option<Outcome> {
    let class = &input.pod.spec.priority_class_name;
    let batch = input.policy.batch.as_ref()?;
    let least = batch.min_free_gpus.filter(|_| batch.priority_classes.contains(class))?;
    when_live(input, || {
        let left = input.context.inventory.gpus() - held(input, i32::MIN) - input.added_gpus();
        (left + EPSILON < least).then(|| format!("it would leave {} GPUs free, and pods of class `{class}` must leave {least}; submit it when more are free", round_gpus(left.max(0.0))))
    })
}

pub fn scarcity(input: &RuleInput) -> Option<Outcome> {
    let threshold = input.policy.scarcity_threshold?;
    when_live(input, || {
        let allocated = held(input, i32::MIN) / input.context.inventory.gpus();
        let slice = (allocated > threshold).then(|| nodes::smallest_mig_slice(input))??;
        Some(format!(
            "it asks for a whole GPU while {:.0}% of the cluster's are taken, over the {:.0}% at which they are kept for large models; ask for `{slice}: 1`, which it fits",
            allocated * 100.0,
            threshold * 100.0,
        ))
    })
}

pub fn budget(input: &RuleInput) -> Option<Outcome> {
    let (budget, namespace) =
        (input.policy.namespace(input.namespace).monthly_budget?, input.namespace);
    let spent = input.context.spend.get(namespace).copied().unwrap_or(0.0);
    let groups = &input.policy.budget.override_groups;
    let may_override = input.context.groups.iter().any(|group| groups.contains(group));
    let reason = input.pod.metadata.annotations.get(BUDGET_OVERRIDE);
    if let Some(reason) = reason.filter(|_| may_override && spent >= budget) {
        return Some(Outcome::Overridden(format!(
            "the budget of namespace `{namespace}` was overridden: {reason}"
        )));
    }
    when_live(input, || {
        let or_override = if groups.is_empty() {
            String::new()
        } else {
            format!(
                ", or have a member of {} create it with the annotation `{BUDGET_OVERRIDE}`",
                groups.join(" or ")
            )
        };
        (spent >= budget).then(|| format!("namespace `{namespace}` has spent {spent:.2} of this month's budget of {budget}; wait for next month{or_override}"))
    })
}
