//! The validating rules. Each is a pure function that returns `None` if it is off or satisfied.
//!
//! A new rule needs a function here, a row in `STATIC`, `DYNAMIC` or `nodes::RULES`, and its field
//! and name in `anteroom_config::policy`. One that counts pods is also listed in `reserving_rule`.

mod counting;
mod declared;
pub mod nodes;

pub use self::counting::reserving_rule;
use super::{ReviewKind, RuleInput};

/// The tolerance in comparing GPU counts, which are sums of fractions such as sevenths.
const EPSILON: f64 = 1e-4;

pub enum Outcome {
    /// What was asked, the limit, and what to ask for instead.
    Violated(String),
    /// Why the rule cannot be judged now.
    Unjudged(String),
    /// A note for the log: the rule is violated, but the user may override it.
    Overridden(String),
}

type Rule = fn(&RuleInput) -> Option<Outcome>;

/// These depend on the pod alone.
const STATIC: [(&str, Rule); 3] = [
    ("gpusPerPod", declared::gpus_per_pod),
    ("priority", declared::priority_class),
    ("deviceClasses", declared::device_classes),
];

/// These also depend on the cluster or the time, and so are not applied to templates.
const DYNAMIC: [(&str, Rule); 7] = [
    ("namespaceQuota", counting::namespace_quota),
    ("clusterCap", counting::cluster_cap),
    ("replicasPerModel", counting::replicas_per_model),
    ("priority", counting::free_for_batch),
    ("priority", declared::batch_window),
    ("scarcity", counting::scarcity),
    ("budget", counting::budget),
];

pub fn judge(input: &RuleInput, kind: ReviewKind) -> Vec<(&'static str, Outcome)> {
    let before = if let ReviewKind::Update(old) = kind { Some(&old.metadata.labels) } else { None };
    let mut outcomes: Vec<_> = declared::required_labels(input, before)
        .map(|outcome| ("requiredLabels", outcome))
        .collect();
    let (dynamic, on_nodes) = match kind {
        ReviewKind::Update(_) => return outcomes,
        ReviewKind::Template => (&[][..], &[nodes::VRAM_FIT][..]),
        ReviewKind::Create => (&DYNAMIC[..], &nodes::RULES[..]),
    };
    outcomes.extend(
        STATIC.iter().chain(dynamic).filter_map(|(name, rule)| Some((*name, rule(input)?))),
    );
    outcomes.extend(nodes::judge(input, on_nodes));
    outcomes
}

/// Runs a rule that needs a current inventory, or reports it as unjudged if there is none.
fn when_live(input: &RuleInput, judge: impl FnOnce() -> Option<String>) -> Option<Outcome> {
    match input.context.is_live {
        true => judge().map(Outcome::Violated),
        false => Some(Outcome::Unjudged("it needs a current view of the cluster".to_owned())),
    }
}
