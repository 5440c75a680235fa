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

/// Steers a pod to the nodes that qualify under one of [`RULES`], if some do and some do not.
pub fn by_rule<const RULE: usize>(case: &Case, pod: &mut Value) -> Option<String> {
    let mut good = RULES[RULE]
        .sift(case, &case.candidates)
        .filter(|good| !good.is_empty() && good.len() < case.candidates.len())?;
    let message =
        format!("steered to the {} of {} nodes that qualify", good.len(), case.candidates.len());
    if good.iter().all(|(_, node)| node.labels.contains_key(HOSTNAME)) {
        let has_room = |node: &Node| {
            case.ask.units.iter().all(|(resource, units)| node.free_units(resource) >= *units)
        };
        if good.len() > MOST_NODES {
            // Those with room first, and a different choice of them for each pod of a burst.
            let turn = case.world.now.timestamp_subsec_nanos() as usize % good.len();
            good.rotate_left(turn);
            good.sort_by_cached_key(|(_, node)| !has_room(node));
        }
        let hosts =
            good.iter().take(MOST_NODES).filter_map(|(_, node)| node.labels.get(HOSTNAME).cloned());
        require(pod, "matchExpressions", &Requirement::new(HOSTNAME, "In", hosts));
    } else {
        avoid(
            pod,
            case.candidates
                .iter()
                .map(|(name, _)| *name)
                .filter(|name| good.binary_search_by_key(name, |good| good.0).is_err()),
        );
    }
    Some(message)
}
