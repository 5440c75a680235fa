//! Narrows where a pod may land, by adding to its required node affinity.

use serde_json::{Value, json};

use crate::inventory::Node;
use crate::inventory::node::HOSTNAME;
use crate::judge::Case;
use crate::mutate::{append, place};
use crate::pod::REQUIRED_TERMS;
use crate::pod::affinity::Requirement;
use crate::rules::nodes::RULES;

/// Nodes named in one requirement, which keeps a pod small.
const MOST_NODES: usize = 200;

/// Terms are alternatives, so the requirement goes into each. `list` is `matchExpressions` for
/// labels, or `matchFields`.
pub fn require(pod: &mut Value, list: &str, requirement: &Requirement) {
    let terms = place(place(pod, &["spec"]), &REQUIRED_TERMS);
    if terms.as_array().is_none_or(Vec::is_empty) {
        *terms = json!([{}]);
    }
    terms
        .as_array_mut()
        .into_iter()
        .flatten()
        .for_each(|term| append(place(term, &[list]), json!(requirement)));
}

/// Keeps a pod off these nodes, as many as can be named.
pub fn avoid<'a>(pod: &mut Value, nodes: impl Iterator<Item = &'a str>) {
    // A field selector takes one value.
    nodes.take(MOST_NODES).for_each(|name| {
        require(pod, "matchFields", &Requirement::new("metadata.name", "NotIn", [name.to_owned()]))
    });
}

/// Steers a pod if one of [`RULES`] rules out some of its candidates, to those that the enforced
/// rules all allow too. Nodes with room come first, and each pod of a burst gets other ones.
pub fn by_rule<const RULE: usize>(case: &Case, pod: &mut Value) -> Option<String> {
    let own = &RULES[RULE];
    if !own.applies(case) || case.candidates().iter().all(|(_, node)| (own.qualifies)(case, node)) {
        return None;
    }
    let rules: Vec<_> = RULES
        .iter()
        .filter(|rule| rule.name == own.name || (rule.applies(case) && rule.is_enforced(case)))
        .collect();
    let qualifies = |node: &Node| rules.iter().all(|rule| (rule.qualifies)(case, node));
    let has_room = |node: &Node| {
        case.ask.units.iter().all(|(resource, units)| node.free_units(resource) >= *units)
    };
    let all = case.candidates();
    let (before, after) =
        all.split_at(case.world.now.timestamp_subsec_nanos() as usize % all.len());
    let (mut roomy, mut full) = (Vec::new(), Vec::new());
    for &(_, node) in after.iter().chain(before).filter(|(_, node)| qualifies(node)) {
        if has_room(node) { &mut roomy } else { &mut full }.push(node.hostname.as_str());
        if roomy.len() == MOST_NODES {
            break;
        }
    }
    let mut hosts: Vec<String> =
        roomy.into_iter().chain(full).take(MOST_NODES).map(str::to_owned).collect();
    hosts.sort();
    if hosts.first()?.is_empty() {
        avoid(pod, all.iter().filter(|(_, node)| !qualifies(node)).map(|(name, _)| *name));
    } else {
        require(pod, "matchExpressions", &Requirement::new(HOSTNAME, "In", hosts));
    }
    Some("steered to nodes that qualify".to_owned())
}
