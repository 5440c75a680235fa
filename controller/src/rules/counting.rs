//! Rules about how much is in use.

use anteroom_config::policy::Mode;

use super::{Outcome, SLACK, live, nodes};
use crate::count;
use crate::judge::{BUDGET_OVERRIDE, Case};

fn replica_limit(case: &Case) -> Option<u32> {
    case.policy
        .namespace(case.namespace)
        .max_replicas_per_model
        .or(case.policy.max_replicas_per_model)
}

/// An enforced rule that a burst could slip past unless this pod is reserved for.
pub fn counting_rule(case: &Case) -> Option<&'static str> {
    let policy = case.policy;
    let rules = [
        ("namespaceQuota", policy.namespace(case.namespace).gpu_quota.is_some()),
        ("clusterCap", policy.cluster_gpu_cap.is_some()),
        ("replicasPerModel", replica_limit(case).is_some()),
        ("priority", policy.batch.as_ref().is_some_and(|batch| batch.min_free_gpus.is_some())),
    ];
    rules
        .into_iter()
        .find(|(rule, is_on)| *is_on && policy.mode_for(case.namespace, rule) == Mode::Enforce)
        .map(|rule| rule.0)
}

/// Held or reserved by pods of this priority or higher.
fn held(case: &Case, priority: i32) -> f64 {
    let reserved =
        case.reservations().filter(|other| other.priority >= priority).map(|other| other.gpus);
    case.world.inventory.tally.at_least_priority(priority) + reserved.sum::<f64>()
}

fn over(case: &Case, used: f64, limit: f64, what: &str) -> Option<String> {
    let (asked, left) = (case.added_gpus(), count((limit - used).max(0.0)));
    (asked > 0.0 && used + asked > limit + SLACK).then(|| {
        let advice = if left > 0.0 {
            format!("ask for {left} or fewer, or free some")
        } else {
            "free some first".to_owned()
        };
        format!(
            "it asks for {} GPUs, and {} of {what} of {limit} are taken; {advice}",
            count(asked),
            count(used)
        )
    })
}

pub fn namespace_quota(case: &Case) -> Option<Outcome> {
    let quota = case.policy.namespace(case.namespace).gpu_quota?;
    live(case, || {
        let reserved: f64 = case
            .reservations()
            .filter(|other| other.namespace == case.namespace)
            .map(|other| other.gpus)
            .sum();
        let used = case.world.inventory.tally.in_namespace(case.namespace) + reserved;
        over(case, used, quota, &format!("namespace `{}`'s quota", case.namespace))
    })
}

/// GPUs of pods that this one may preempt do not count.
pub fn cluster_cap(case: &Case) -> Option<Outcome> {
    let (cap, spec) = (case.policy.cluster_gpu_cap?, &case.pod.spec);
    let may_preempt = spec.preemption_policy != "Never" && spec.node_name.is_empty();
    live(case, || {
        over(
            case,
            held(case, if may_preempt { spec.priority } else { i32::MIN }),
            cap,
            "the cluster's cap",
        )
    })
}

pub fn replicas_per_model(case: &Case) -> Option<Outcome> {
    let (limit, model) = (replica_limit(case)?, case.serving.names.first()?);
    live(case, || {
        let running: u32 = case
            .model_names()
            .map(|name| case.world.inventory.tally.replicas(case.namespace, name))
            .sum();
        let reserved = case.reservations().filter(|other| {
            other.namespace == case.namespace
                && other.model.as_ref().is_some_and(|name| case.is_same_model(name))
        });
        let replicas = running + reserved.count() as u32;
        (replicas >= limit).then(|| format!("namespace `{}` has {replicas} pods of `{model}` and may have {limit}; remove one first", case.namespace))
    })
}

pub fn free_for_batch(case: &Case) -> Option<Outcome> {
    let class = &case.pod.spec.priority_class_name;
    let least = case
        .policy
        .batch
        .as_ref()
        .filter(|batch| batch.priority_classes.contains(class))?
        .min_free_gpus?;
    live(case, || {
        let left = case.world.inventory.gpus() - held(case, i32::MIN) - case.added_gpus();
        (left + SLACK < least).then(|| format!("it would leave {} GPUs free, and pods of class `{class}` must leave {least}; submit it when more are free", count(left.max(0.0))))
    })
}

pub fn scarcity(case: &Case) -> Option<Outcome> {
    let threshold = case.policy.scarcity_threshold?;
    live(case, || {
        let allocated = held(case, i32::MIN) / case.world.inventory.gpus();
        let slice = (allocated > threshold).then(|| nodes::smallest_slice(case))??;
        Some(format!(
            "it asks for a whole GPU while {:.0}% of the cluster's are taken, over the {:.0}% at which they are kept for large models; ask for `{slice}: 1`, which it fits",
            allocated * 100.0,
            threshold * 100.0,
        ))
    })
}

pub fn budget(case: &Case) -> Option<Outcome> {
    let (budget, namespace) =
        (case.policy.namespace(case.namespace).monthly_budget?, case.namespace);
    let spent = case.world.spend.get(namespace).copied().unwrap_or(0.0);
    let groups = &case.policy.budget.override_groups;
    let reason = case
        .pod
        .metadata
        .annotations
        .get(BUDGET_OVERRIDE)
        .filter(|_| case.world.groups.iter().any(|group| groups.contains(group)));
    if let Some(reason) = reason.filter(|_| spent >= budget) {
        return Some(Outcome::Excused(format!(
            "the budget of namespace `{namespace}` was overridden: {reason}"
        )));
    }
    live(case, || {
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
