//! The room that a rollout needs for its old and new pods together.

use std::collections::BTreeMap;

use anteroom_config::policy::Mode;
use serde_json::Value;

use super::{EPSILON, Outcome, counting, headroom};
use crate::inventory::workloads::{Workload, rolling_pods};
use crate::policy::{RuleInput, round_gpus};

/// The part of `rolloutGpus` that the namespace may use with this pod. No more is lent than the
/// old pods will give back, so a rollout ends within the quota.
pub fn lent_gpus(input: &RuleInput) -> f64 {
    let most = input.policy.namespace(input.namespace).rollout_gpus;
    let Some((most, own)) = most.zip(input.membership.as_ref()) else { return 0.0 };
    let overlap = |key: &str, workload: &Workload| {
        let mut gpus: BTreeMap<_, f64> = workload.gpus_by_revision().collect();
        let reserved =
            input.reservations().filter_map(|one| Some((one.workload.as_ref()?, one.gpus)));
        for (member, more) in
            reserved.chain([(own, input.added_gpus())]).filter(|one| one.0.key == key)
        {
            *gpus.entry(&member.revision).or_default() += more;
        }
        gpus.values().sum::<f64>() - gpus.values().copied().fold(0.0, f64::max)
    };
    // Other workloads' rollouts must not keep a replacement out, nor make room for growth.
    let is_replacement = input.is_replacement();
    let all = input.context.inventory.workloads.in_namespace(input.namespace);
    let counted = all.filter(|(key, _)| is_replacement || **key == own.key);
    counted.map(|(key, workload)| overlap(key, workload)).sum::<f64>().min(most)
}

/// A warning if no pod of this workload can start, or if it is a Deployment that at its full size
/// may stop no old pod and has no room for a new one.
pub fn warning(input: &RuleInput, deployment: &Value) -> Option<String> {
    let (spec, policy, namespace) = (&deployment["spec"], input.policy, input.namespace);
    let is_told = |rule: &str| policy.mode_for(namespace, rule) > Mode::Audit;
    let shared = headroom::capacity(input).filter(|_| is_told(headroom::NAME));
    if shared == Some(0) {
        return Some(format!(
            "{} leaves no room for its pod even on an empty shared GPU; lower its --gpu-memory-utilization from {}, or ask for a GPU of its own",
            headroom::NAME,
            input.engine.share_of_device(),
        ));
    }
    let replicas = spec["replicas"].as_f64().unwrap_or(1.0);
    let needs_surge = deployment["kind"] == "Deployment"
        && spec["strategy"]["type"] != "Recreate"
        && rolling_pods(deployment, "maxUnavailable") < 1.0
        && rolling_pods(deployment, "maxSurge") > 0.0;
    if !needs_surge || replicas < 1.0 || !input.wants_gpu() {
        return None;
    }
    let (own, usage, each) =
        (policy.namespace(namespace), &input.context.inventory.usage, input.gpus());
    let lent = own.rollout_gpus.unwrap_or(0.0).min(each);
    let growth = (replicas + 1.0) * each - input.workload().map_or(0.0, Workload::gpus);
    let running = input.workload().map_or(0, Workload::live_pods);
    let pods = f64::from(counting::replicas_in_use(input).saturating_sub(running)) + replicas + 1.0;
    let replica_limit = counting::replica_limit(input).filter(|_| !input.engine.names.is_empty());
    let lend = format!("lend room with `namespaces.{namespace}.rolloutGpus: {}`", round_gpus(each));
    let limits = [
        (
            "namespaceQuota",
            own.gpu_quota,
            usage.in_namespace(namespace) + growth - lent,
            lend.as_str(),
        ),
        (
            "replicasPerModel",
            replica_limit.map(f64::from),
            pods - (lent / each + EPSILON).floor(),
            &lend,
        ),
        (
            "clusterCap",
            policy.cluster_gpu_cap,
            usage.at_least_priority(i32::MIN) + growth,
            "raise the cap",
        ),
    ];
    let by_count = limits.into_iter().find_map(|(rule, limit, needed, remedy)| {
        let limit = limit.filter(|limit| needed > limit + EPSILON && is_told(rule))?;
        Some((format!("{rule} ({limit})"), remedy))
    });
    let is_crowded = |most: &usize| {
        *most as f64 <= replicas
            || (f64::from(running) >= replicas
                && matches!(headroom::judge(input), Some(Outcome::Full(..))))
    };
    let by_memory = || shared.filter(is_crowded).map(|_| (headroom::NAME.to_owned(), "add a GPU"));
    let (limit, remedy) = by_count.or_else(by_memory)?;
    Some(format!(
        "a rollout of this Deployment can never start: it may stop no old pod first, and {limit} leaves no room for a new one; set `maxUnavailable: 1` or the strategy `Recreate`, or {remedy}"
    ))
}
