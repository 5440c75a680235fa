//! Narrows where a pod may land, by adding to its required node affinity.

use serde_json::{Value, json};

use super::RuleInput;
use super::json::{append, ensure_path};
use super::rules::nodes::{NodeRule, RULES};
use crate::inventory::Node;
use crate::inventory::node::HOSTNAME;
use crate::inventory::pod::REQUIRED_TERMS;
use crate::inventory::pod::affinity::Requirement;

/// The most nodes that are named in a pod's affinity, to keep the pod small.
const MAX_NODES: usize = 200;

/// Adds a requirement to every term of the pod's affinity, since terms are alternatives. `list` is
/// `matchExpressions` for labels, or `matchFields`.
pub fn require(pod: &mut Value, list: &str, requirement: &Requirement) {
    let terms = ensure_path(ensure_path(pod, &["spec"]), &REQUIRED_TERMS);
    if terms.as_array().is_none_or(Vec::is_empty) {
        *terms = json!([{}]);
    }
    for term in terms.as_array_mut().into_iter().flatten() {
        append(ensure_path(term, &[list]), json!(requirement));
    }
}

/// Keeps a pod off the first [`MAX_NODES`] of these nodes.
pub fn avoid<'a>(pod: &mut Value, nodes: impl Iterator<Item = &'a str>) {
    // A field selector takes one value.
    nodes.take(MAX_NODES).for_each(|name| {
        require(pod, "matchFields", &Requirement::new("metadata.name", "NotIn", [name.to_owned()]))
    });
}

/// If the rule `own` excludes some candidate nodes, restricts the pod to those that it and every
/// enforced node rule allow. Nodes with free GPUs are listed first. The list starts at a varying
/// offset, so that the pods of a burst do not all get the same nodes.
pub fn by_rule(own: &NodeRule, input: &RuleInput, pod: &mut Value) -> Option<String> {
    let excludes_some = || input.candidates().iter().any(|(_, node)| !(own.qualifies)(input, node));
    if !(input.is_steerable() && own.applies(input) && excludes_some()) {
        return None;
    }
    let rules: Vec<_> = RULES
        .iter()
        .filter(|rule| rule.name == own.name || (rule.applies(input) && rule.is_enforced(input)))
        .collect();
    let qualifies = |node: &Node| rules.iter().all(|rule| (rule.qualifies)(input, node));
    let has_free_units = |node: &Node| {
        input.request.units.iter().all(|(resource, units)| node.free_units(resource) >= *units)
    };
    let all = input.candidates();
    let (before, after) =
        all.split_at(input.context.now.timestamp_subsec_nanos() as usize % all.len());
    let (mut free, mut full) = (Vec::new(), Vec::new());
    for &(_, node) in after.iter().chain(before).filter(|(_, node)| qualifies(node)) {
        if has_free_units(node) { &mut free } else { &mut full }.push(node.hostname.as_str());
        if free.len() == MAX_NODES {
            break;
        }
    }
    let mut hosts: Vec<String> =
        free.into_iter().chain(full).take(MAX_NODES).map(str::to_owned).collect();
    hosts.sort();
    if hosts.first()?.is_empty() {
        avoid(pod, all.iter().filter(|(_, node)| !qualifies(node)).map(|(name, _)| *name));
    } else {
        require(pod, "matchExpressions", &Requirement::new(HOSTNAME, "In", hosts));
    }
    Some("steered to nodes that qualify".to_owned())
}
