//! Narrows where a pod may land, by adding to its affinity. Labels are used wherever they will do,
//! so that a node that does not exist yet can match.

use std::collections::BTreeSet;

use foldhash::HashSet;
use serde_json::{Value, json};

use super::RuleInput;
use super::json::{append, ensure_path};
use super::rules::{fit, isolation};
use crate::inventory::allocatable::SIZE_LABELS;
use crate::inventory::node::{HOSTNAME, TENANT_LABEL};
use crate::inventory::pod::REQUIRED_TERMS;
use crate::inventory::pod::affinity::Requirement;
use crate::inventory::{MIB, Node};

/// The most nodes that are named in a pod's affinity, to keep the pod small.
const MAX_NODES: usize = 200;

fn terms(pod: &mut Value) -> &mut Value {
    let terms = ensure_path(ensure_path(pod, &["spec"]), &REQUIRED_TERMS);
    if terms.as_array().is_none_or(Vec::is_empty) {
        *terms = json!([{}]);
    }
    terms
}

/// Adds a requirement to every term of the pod's affinity, since terms are alternatives. `list` is
/// `matchExpressions` for labels, or `matchFields`.
pub fn require(pod: &mut Value, list: &str, requirement: &Requirement) {
    for term in terms(pod).as_array_mut().into_iter().flatten() {
        append(ensure_path(term, &[list]), json!(requirement));
    }
}

/// Requires it of the nodes that have its label. That doubles the terms, which the API server
/// allows only of a new pod.
fn require_if_labelled(pod: &mut Value, requirement: &Requirement) {
    let choices =
        [json!(requirement), json!(Requirement::new(&requirement.key, "DoesNotExist", []))];
    let (terms, mut doubled) = (terms(pod), Vec::new());
    for term in terms.as_array().into_iter().flatten() {
        let own = term["matchExpressions"].as_array();
        if own.is_some_and(|own| choices.iter().any(|choice| own.contains(choice))) {
            doubled.push(term.clone());
            continue;
        }
        for choice in &choices {
            let mut term = term.clone();
            append(ensure_path(&mut term, &["matchExpressions"]), choice.clone());
            doubled.push(term);
        }
    }
    *terms = doubled.into();
}

/// Keeps a pod off the first [`MAX_NODES`] of these nodes.
pub fn avoid<'a>(pod: &mut Value, nodes: impl Iterator<Item = &'a str>) {
    // A field selector takes one value.
    nodes.take(MAX_NODES).for_each(|name| {
        require(pod, "matchFields", &Requirement::new("metadata.name", "NotIn", [name.to_owned()]))
    });
}

/// Keeps a pod off the `bad` nodes: by those values of `keys` that no `good` node has, and
/// failing that by name.
pub fn exclude<'a>(
    pod: &mut Value,
    mut bad: Vec<(&str, &Node)>,
    good: impl Iterator<Item = &'a Node> + Clone,
    keys: impl IntoIterator<Item = &'a str>,
) {
    for key in keys {
        let mut values: BTreeSet<&String> =
            bad.iter().filter_map(|(_, node)| node.labels.get(key)).collect();
        if !values.is_empty() {
            let kept: HashSet<_> = good.clone().filter_map(|node| node.labels.get(key)).collect();
            values.retain(|value| !kept.contains(value));
        }
        if !values.is_empty() {
            require(
                pod,
                "matchExpressions",
                &Requirement::new(key, "NotIn", values.iter().copied().cloned()),
            );
            bad.retain(|(_, node)| {
                node.labels.get(key).is_none_or(|value| !values.contains(value))
            });
        }
    }
    avoid(pod, bad.into_iter().map(|(name, _)| name));
}

/// Keeps a model off the GPUs that are certain to be too small, if it has anywhere else to go.
pub fn by_memory(input: &RuleInput, pod: &mut Value) -> Option<String> {
    let estimate = fit::estimate(input).filter(|_| input.is_steerable())?;
    let mut bad: Vec<_> = input.candidates_with(|node| !fit::may_fit(input, node)).collect();
    let good = input.candidates_with(|node| fit::may_fit(input, node));
    if bad.is_empty() || (good.clone().next().is_none() && !fit::has_other_places(input)) {
        return None;
    }
    let too_small = (estimate.min_device_memory() / MIB).ceil() - 1.0;
    let resource = input.request.units.keys().next()?;
    let key = format!("{}.memory", resource.trim_end_matches(".shared"));
    let is_caught = |(_, node): &(&str, &Node)| {
        node.labels
            .get(&key)
            .and_then(|mib| mib.parse::<f64>().ok())
            .is_some_and(|mib| mib <= too_small)
    };
    if bad.iter().any(is_caught) {
        require_if_labelled(pod, &Requirement::new(&key, "Gt", [too_small.to_string()]));
        bad.retain(|node| !is_caught(node));
    }
    let settings = &input.context.inventory.settings;
    let configured = [&settings.memory_label, &settings.product_label].into_iter().flatten();
    exclude(
        pod,
        bad,
        good.map(|(_, node)| node),
        configured.map(String::as_str).chain(SIZE_LABELS),
    );
    Some("kept off GPUs that are too small".to_owned())
}

/// Has the scheduler itself keep tenants apart, which holds however many pods arrive at once: the
/// pod takes no node that is labelled as another tenant's, or that has another tenant's pod.
pub fn by_tenant(input: &RuleInput, pod: &mut Value) -> Option<String> {
    if !(input.policy.tenant_isolation && input.wants_gpu()) {
        return None;
    }
    let tenant = isolation::label_value(input.policy.tenant_of(input.namespace));
    *ensure_path(pod, &["metadata", "labels", TENANT_LABEL]) = tenant.as_str().into();
    if input.is_steerable() {
        require_if_labelled(pod, &Requirement::new(TENANT_LABEL, "In", [tenant.clone()]));
        let others = [
            Requirement::new(TENANT_LABEL, "Exists", []),
            Requirement::new(TENANT_LABEL, "NotIn", [tenant]),
        ];
        let term = json!({"labelSelector": {"matchExpressions": others}, "namespaceSelector": {}, "topologyKey": HOSTNAME});
        append(ensure_path(pod, &["spec", "affinity", "podAntiAffinity", REQUIRED_TERMS[2]]), term);
    }
    Some("kept off other tenants' nodes".to_owned())
}
