//! The validating rules. Each is a pure function that returns `None` if it is off or satisfied.
//!
//! A new rule needs a function here, a row in one of the tables below, and its field and name in
//! `anteroom_config::policy`. One that counts pods is also listed in [`reserving_rules`].

pub mod budget;
mod counting;
mod declared;
pub mod fit;
pub mod headroom;
pub mod isolation;
pub mod rollout;
mod visible_devices;

use super::{ReviewKind, RuleInput, Wait};
use crate::inventory::Kind;

/// The tolerance in comparing GPU counts, which are sums of fractions such as sevenths.
const EPSILON: f64 = 1e-4;

pub enum Outcome {
    /// What was asked, the limit, and what to ask for instead.
    Violated(String),
    /// A violation for want of room, which waiting can mend.
    Full(String, Wait),
    /// The rule needs this, which the controller lacks for now.
    Unavailable(String),
    /// What the pod's spec and the nodes' labels do not tell. It never refuses a pod.
    Unknown(String),
    /// A note for the log: the rule is violated, but the user may override it.
    Overridden(String),
}

type Rule = (&'static str, fn(&RuleInput) -> Option<Outcome>);

/// These depend on the pod alone, and on the sizes of the nodes' GPUs.
const STATIC: [Rule; 2] = [("priority", declared::priority_class), ("vramFit", fit::vram_fit)];
/// These depend on the pod and its claims, which may not exist until it is released.
const CLAIMS: [Rule; 2] =
    [("gpusPerPod", declared::gpus_per_pod), ("deviceClasses", declared::device_classes)];
/// These depend on what is in use, or on the time.
const ROOM: [Rule; 6] = [
    ("namespaceQuota", counting::namespace_quota),
    ("clusterCap", counting::cluster_cap),
    ("replicasPerModel", counting::replicas_per_model),
    ("priority", counting::free_for_batch),
    ("priority", declared::batch_window),
    ("budget", budget::budget),
];
/// These depend on what each node is used for.
const NODES: [Rule; 2] = [(headroom::NAME, headroom::judge), (isolation::NAME, isolation::judge)];

pub fn judge(input: &RuleInput, kind: ReviewKind) -> Vec<(&'static str, Outcome)> {
    let (request, mut outcomes) = (&input.request, Vec::new());
    let run = |outcomes: &mut Vec<_>, rules: &[Rule]| {
        outcomes.extend(rules.iter().filter_map(|(name, rule)| Some((*name, rule(input)?))));
    };
    let (is_new, is_pod) = match kind {
        ReviewKind::Template => (true, false),
        ReviewKind::Create => (true, true),
        ReviewKind::Release => (false, true),
        ReviewKind::Update(_) => (false, false),
    };
    let visible = match kind {
        // Ephemeral containers are only ever appended.
        ReviewKind::Update(old) => {
            let all = input.pod.spec.ephemeral_containers.iter();
            visible_devices::judge(input, all.skip(old.spec.ephemeral_containers.len()))
        }
        // A claim that was missing at first may have turned out to be for no GPU.
        ReviewKind::Release if request.classes.is_empty() => None,
        _ => visible_devices::judge(input, input.pod.containers()),
    };
    outcomes.extend(visible.map(|outcome| ("visibleDevices", outcome)));
    if is_pod {
        outcomes.extend(missing_claims(input));
    }
    // A claim that does not exist yet is taken to be for a GPU.
    if !input.wants_gpu() && request.missing_claims.is_empty() && request.missing_classes.is_empty()
    {
        return outcomes;
    }
    let may_want_gpu = input.wants_gpu() || !request.missing_claims.is_empty();
    if may_want_gpu && !matches!(kind, ReviewKind::Release) {
        let before =
            if let ReviewKind::Update(old) = kind { Some(&old.metadata.labels) } else { None };
        outcomes
            .extend(declared::required_labels(input, before).map(|one| ("requiredLabels", one)));
    }
    if is_new || (is_pod && !request.classes.is_empty()) {
        run(&mut outcomes, &CLAIMS);
    }
    if is_new && may_want_gpu {
        run(&mut outcomes, &STATIC);
    }
    if is_pod && input.wants_gpu() {
        run(&mut outcomes, &ROOM);
        if is_new {
            run(&mut outcomes, &[("scarcity", counting::scarcity)]);
        }
        // Nodes are costly to go through, so a pod in the queue is tried on them last.
        let is_full = |(rule, one): &(&str, Outcome)| {
            matches!(one, Outcome::Full(..)) && input.is_enforced(rule)
        };
        if is_new || !outcomes.iter().any(is_full) {
            run(&mut outcomes, &NODES);
        }
    }
    outcomes
}

/// The rules that are on and depend on how many GPUs a pod has.
pub fn sizing_rules(input: &RuleInput) -> impl Iterator<Item = &'static str> {
    let (policy, own) = (input.policy, input.policy.namespace(input.namespace));
    let per_pod = own.max_gpus_per_pod.or(policy.max_gpus_per_pod);
    let rules = [
        ("gpusPerPod", per_pod.is_some() || !policy.max_gpus_per_pod_by_owner.is_empty()),
        ("namespaceQuota", own.gpu_quota.is_some()),
        ("clusterCap", policy.cluster_gpu_cap.is_some()),
        ("budget", own.monthly_budget.is_some()),
        (
            "deviceClasses",
            own.allowed_device_classes.is_some() || policy.allowed_device_classes.is_some(),
        ),
        (isolation::NAME, policy.tenant_isolation),
    ];
    rules.into_iter().filter(|rule| rule.1).map(|rule| rule.0)
}

/// A pod cannot be sized until its claims and their classes exist. One that is held waits for them.
fn missing_claims(input: &RuleInput) -> Vec<(&'static str, Outcome)> {
    let request = &input.request;
    let awaited = match (request.missing_claims.first(), request.missing_classes.first()) {
        (Some(claim), _) => format!("its resource claim `{claim}`"),
        (None, Some(class)) => format!("the device class `{class}`"),
        (None, None) => return Vec::new(),
    };
    let outcome = || match input.pod.is_held() && !input.context.gaps.lacks_claims() {
        true => {
            Outcome::Full(format!("{awaited} does not exist yet"), Wait::until(awaited.clone()))
        }
        false => Outcome::Unavailable(awaited.clone()),
    };
    sizing_rules(input).map(|rule| (rule, outcome())).collect()
}

/// The enforced rules that count pods. If there is one, the pod's GPUs must be reserved, or pods
/// that start together could exceed the limit.
pub fn reserving_rules(input: &RuleInput) -> impl Iterator<Item = &'static str> {
    let policy = input.policy;
    let rules = [
        ("namespaceQuota", policy.namespace(input.namespace).gpu_quota.is_some()),
        ("clusterCap", policy.cluster_gpu_cap.is_some()),
        ("replicasPerModel", counting::replica_limit(input).is_some()),
        ("priority", policy.batch.as_ref().is_some_and(|batch| batch.min_free_gpus.is_some())),
        ("budget", budget::is_spent(input)),
        (headroom::NAME, headroom::applies(input)),
        (isolation::NAME, policy.tenant_isolation),
    ];
    let enforced = rules
        .into_iter()
        .filter(|(rule, is_on)| *is_on && input.wants_gpu() && input.is_enforced(rule));
    enforced.map(|rule| rule.0)
}

/// Whether a rule may hold the pod back, now or once the pods that are created with it are counted.
pub fn may_lack_room(input: &RuleInput) -> bool {
    let is_in_window = || input.is_enforced("priority") && declared::batch_window(input).is_some();
    input.wants_gpu() && (reserving_rules(input).next().is_some() || is_in_window())
}

/// Runs a rule that needs a current view of these kinds, or reports that there is none.
fn given(
    input: &RuleInput,
    kinds: &[Kind],
    judge: impl FnOnce() -> Option<Outcome>,
) -> Option<Outcome> {
    match kinds.iter().find(|kind| input.context.gaps.lacks(**kind)) {
        Some(kind) => {
            Some(Outcome::Unavailable(format!("a current view of the cluster's {}s", kind.name())))
        }
        None => judge(),
    }
}
