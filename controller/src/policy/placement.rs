//! Chooses the node of a pod that is about to be scheduled, where a rule depends on what the node
//! is used for. The choice is reserved, so the next pod is judged with this one in its place.

use serde_json::{Value, json};

use super::json::{append, ensure_path};
use super::rules::{fit, headroom, isolation};
use super::{PolicyContext, RuleInput, steer};
use crate::inventory::allocatable::SHARING_LABELS;
use crate::inventory::node::TENANT_LABEL;
use crate::inventory::pod::EXPECTED_NODE;
use crate::inventory::pod::affinity::Requirement;
use crate::inventory::{Node, Pod};

const PREFERRED_TERMS: [&str; 4] =
    ["spec", "affinity", "nodeAffinity", "preferredDuringSchedulingIgnoredDuringExecution"];
/// The most that Kubernetes allows.
const PREFERENCE: u32 = 100;
/// The choice varies among this many nodes, so that pods admitted side by side get different ones.
const CHOICES: usize = 8;

/// One pod's enforced rules about nodes, as the inputs of the policies that have each.
pub(super) struct NodeRules<'a> {
    fit: Vec<&'a RuleInput<'a>>,
    headroom: Vec<&'a RuleInput<'a>>,
    isolation: Vec<&'a RuleInput<'a>>,
}

impl<'a> NodeRules<'a> {
    pub(super) fn of(inputs: &'a [RuleInput<'a>]) -> Self {
        let with = |rule: &str, applies: fn(&RuleInput) -> bool| {
            inputs.iter().filter(|input| input.is_enforced(rule) && applies(input)).collect()
        };
        Self {
            fit: with("vramFit", |input| input.policy.vram_fit),
            headroom: with(headroom::NAME, headroom::applies),
            isolation: with(isolation::NAME, |input| input.policy.tenant_isolation),
        }
    }

    pub(super) fn allow(&self, name: &str, node: &Node) -> bool {
        self.fit.iter().all(|input| fit::may_fit(input, node))
            && self.isolation.iter().all(|input| isolation::qualifies(input, name, node))
            && self.headroom.iter().all(|input| headroom::qualifies(input, name, node))
    }

    fn is_shared(&self, node: &Node) -> bool {
        self.headroom.iter().any(|input| headroom::shared_resource(input, node).is_some())
    }

    /// A node with space for the pod: an exclusive GPU before a shared one, and a node that the
    /// tenant has before a clean one.
    fn choose(&self, input: &'a RuleInput) -> Option<(&'a str, &'a Node)> {
        let is_clean = |name, node| {
            self.isolation.iter().any(|one| isolation::claimant(one, name, node).is_none())
        };
        let ranks = [(false, false), (false, true), (true, false), (true, true)];
        let mut ranks = ranks.into_iter().filter(|&(shared, clean)| {
            (!shared || !self.headroom.is_empty()) && (!clean || !self.isolation.is_empty())
        });
        ranks.find_map(|(shared, clean)| {
            let nodes = input.candidates_with(|node| self.is_shared(node) == shared);
            let suitable = nodes.filter(|&(name, node)| {
                is_clean(name, node) == clean
                    && !input.avoids(name)
                    && self.allow(name, node)
                    && input.has_space(name, node)
            });
            let first: Vec<_> = suitable.take(CHOICES).collect();
            // A second call for the same pod repeats its first choice.
            let earlier = input.pod.metadata.annotations.get(EXPECTED_NODE);
            let earlier =
                earlier.and_then(|chosen| first.iter().position(|(name, _)| name == chosen));
            let varying =
                (input.context.now.timestamp_subsec_micros() as usize).checked_rem(first.len());
            Some(first[earlier.or(varying)?])
        })
    }

    /// Keeps a pod that is not pinned off shared GPUs, and off other tenants' nodes that are not
    /// labelled so yet.
    fn exclude(&self, input: &RuleInput, pod: &mut Value) {
        // A pod with nowhere else to go is left as it is, so that the rule itself says why.
        let has_place = |may_share: bool| {
            let mut nodes = input.candidates_with(|node| may_share || !self.is_shared(node));
            nodes.any(|(name, node)| self.allow(name, node))
        };
        if !self.headroom.is_empty() && has_place(false) {
            let shared = input.later_candidates_with(|node| self.is_shared(node)).collect();
            let nodes = input.context.inventory.nodes.values();
            let exclusive =
                nodes.filter(|node| !self.is_shared(node) && node.offers(&input.request.units));
            steer::exclude(pod, shared, exclusive, SHARING_LABELS);
        }
        for input in self.isolation.iter().filter(|_| has_place(true)) {
            let own = input.policy.tenant_of(input.namespace);
            let label = isolation::label_value(own);
            let is_steered = input.pod.metadata.labels.contains_key(TENANT_LABEL);
            let unlabelled = input.candidates_with(|node| {
                (!is_steered || node.labels.get(TENANT_LABEL).is_none_or(|value| *value == label))
                    && isolation::tenant_of_node(input.policy, node)
                        .is_some_and(|tenant| tenant != own)
            });
            steer::avoid(pod, unlabelled.map(|(name, _)| name));
        }
    }
}

impl PolicyContext<'_> {
    /// Writes the choice into `json`, which need hold only the pod's affinity, and returns the node.
    /// It makes only changes that the API server allows of a gated pod.
    pub fn place(&self, pod: &Pod, json: &mut Value) -> Option<String> {
        let inputs = self.inputs(pod);
        let input = inputs.first().filter(|input| input.is_steerable() && self.is_live())?;
        let rules = NodeRules::of(&inputs);
        if (rules.headroom.is_empty() && rules.isolation.is_empty()) || pod.only_node().is_some() {
            return None;
        }
        let Some((name, node)) = rules.choose(input) else {
            rules.exclude(input, json);
            return None;
        };
        *ensure_path(json, &["metadata", "annotations", EXPECTED_NODE]) = name.into();
        let only = Requirement::new("metadata.name", "In", [name.to_owned()]);
        // A pod that was created before isolation was enforced has no anti-affinity to rely on.
        let is_unguarded =
            !rules.isolation.is_empty() && !pod.metadata.labels.contains_key(TENANT_LABEL);
        if rules.is_shared(node) || is_unguarded {
            steer::require(json, "matchFields", &only);
        } else {
            let preferred = json!({"weight": PREFERENCE, "preference": {"matchFields": [only]}});
            append(ensure_path(json, &PREFERRED_TERMS), preferred);
            rules.exclude(input, json);
        }
        Some(name.to_owned())
    }
}
