//! The validating rules. Each is a pure function of a case, and says nothing until it is configured.

mod counting;
mod declared;
pub mod nodes;

pub use self::counting::counting_rule;
use crate::judge::{Case, Occasion};

/// Covers the rounding in sums of sevenths.
const SLACK: f64 = 1e-4;

pub enum Outcome {
    /// What was asked, the limit, and what to ask for instead.
    Broken(String),
    Unjudged(String),
    Excused(String),
}

type Rule = fn(&Case) -> Option<Outcome>;

/// These depend on the pod alone.
const STATIC: [(&str, Rule); 3] = [
    ("gpusPerPod", declared::gpus_per_pod),
    ("priority", declared::priority_class),
    ("deviceClasses", declared::device_classes),
];

const DYNAMIC: [(&str, Rule); 7] = [
    ("namespaceQuota", counting::namespace_quota),
    ("clusterCap", counting::cluster_cap),
    ("replicasPerModel", counting::replicas_per_model),
    ("priority", counting::free_for_batch),
    ("priority", declared::batch_window),
    ("scarcity", counting::scarcity),
    ("budget", counting::budget),
];

pub fn judge(case: &Case, occasion: Occasion) -> Vec<(&'static str, Outcome)> {
    let before =
        if let Occasion::Update(old) = occasion { Some(&old.metadata.labels) } else { None };
    let mut outcomes: Vec<_> = declared::required_labels(case, before)
        .map(|outcome| ("requiredLabels", outcome))
        .collect();
    let (dynamic, on_nodes) = match occasion {
        Occasion::Update(_) => return outcomes,
        Occasion::Template => (&[][..], &nodes::RULES[..1]),
        Occasion::Create => (&DYNAMIC[..], &nodes::RULES[..]),
    };
    outcomes
        .extend(STATIC.iter().chain(dynamic).filter_map(|(name, rule)| Some((*name, rule(case)?))));
    outcomes.extend(nodes::judge(case, on_nodes));
    outcomes
}

/// For a rule that is on: its outcome, or that it needs a cluster.
fn live(case: &Case, judge: impl FnOnce() -> Option<String>) -> Option<Outcome> {
    match case.world.is_live {
        true => judge().map(Outcome::Broken),
        false => Some(Outcome::Unjudged("it needs a current view of the cluster".to_owned())),
    }
}
