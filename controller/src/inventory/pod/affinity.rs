//! Whether a pod's selector, affinity and tolerations let it land on a node.

use std::collections::BTreeMap;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::Pod;
use crate::inventory::node::{HOSTNAME, Node, NodeLabels, TENANT_LABEL};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Taint {
    key: String,
    value: String,
    effect: String,
}

impl Requirement {
    pub fn new(key: &str, operator: &str, values: impl IntoIterator<Item = String>) -> Self {
        let values = values.into_iter().collect();
        Self { key: key.to_owned(), operator: operator.to_owned(), values }
    }

    fn accepts(&self, value: Option<&str>) -> bool {
        let is_listed =
            || value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator.as_str() {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

impl Term {
    pub(super) fn only_node(&self) -> Option<&str> {
        let named = self.match_fields.iter().find(|wanted| wanted.operator == "In")?;
        named.values.first().map(String::as_str)
    }

    fn matches(&self, name: &str, labels: &NodeLabels) -> bool {
        let has =
            |wanted: &Requirement| wanted.accepts(labels.get(&wanted.key).map(String::as_str));
        self.match_fields.iter().all(|wanted| wanted.accepts(Some(name)))
            && self.match_expressions.iter().all(has)
    }
}

impl Taint {
    /// Whether it marks a passing state, such as a node that is not ready or is being drained.
    fn is_passing(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/")
            || self.key.starts_with("karpenter.sh/")
            || self.key.ends_with("ClusterAutoscaler")
    }
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

/// A pod's constraints, ready to be tried on many nodes.
pub struct Constraints<'a> {
    pod: &'a Pod,
    terms: Vec<Term>,
}

impl<'a> Constraints<'a> {
    /// Our own requirement of a clean node is left out, so that `tenantIsolation` sees the nodes
    /// that it has to judge.
    pub fn of(pod: &'a Pod) -> Self {
        let mut terms = pod.required_terms();
        for term in &mut terms {
            term.match_expressions.retain(|wanted| wanted.key != TENANT_LABEL);
        }
        Self { pod, terms }
    }

    /// Those of a pod that we tied to one node, without that tie.
    pub fn before_pinning(pod: &'a Pod) -> Self {
        let mut all = Self::of(pod);
        for term in &mut all.terms {
            term.match_fields.retain(|wanted| wanted.operator != "In");
        }
        all
    }

    /// Whether the scheduler could put the pod on this node now.
    pub fn allow(&self, name: &str, node: &Node) -> bool {
        let is_open = !self.pod.spec.node_name.is_empty() || !node.is_cordoned;
        is_open && self.allow_despite(name, node, |_| false)
    }

    /// Whether it could once the node is ready and uncordoned.
    pub fn allow_later(&self, name: &str, node: &Node) -> bool {
        self.allow_despite(name, node, Taint::is_passing)
    }

    fn allow_despite(&self, name: &str, node: &Node, is_ignored: fn(&Taint) -> bool) -> bool {
        let (spec, labels) = (&self.pod.spec, &node.labels);
        if !spec.node_name.is_empty() {
            return spec.node_name == name;
        }
        let is_tolerated = |taint: &Taint| {
            taint.effect == "PreferNoSchedule"
                || is_ignored(taint)
                || spec.tolerations.iter().any(|own| own.tolerates(taint))
        };
        spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && (self.terms.is_empty() || self.terms.iter().any(|term| term.matches(name, labels)))
            && node.taints.iter().all(is_tolerated)
    }

    /// Whether the pod's affinity names a group of nodes, such as a pool at zero, that has none of
    /// `nodes` in it.
    pub fn name_an_empty_pool(&self, nodes: &BTreeMap<String, Node>) -> bool {
        let is_empty = |term: &Term| {
            let matching = nodes.iter().filter(|(name, node)| term.matches(name, &node.labels));
            let matching: Vec<&NodeLabels> = matching.map(|(_, node)| &node.labels).collect();
            let has_unused_value = |wanted: &Requirement| {
                let used: HashSet<_> =
                    matching.iter().filter_map(|all| all.get(&wanted.key)).collect();
                wanted.values.iter().any(|value| !used.contains(value))
            };
            let lists = term.match_expressions.iter();
            let mut lists =
                lists.filter(|wanted| wanted.operator == "In" && wanted.key != HOSTNAME);
            matching.is_empty() || lists.any(has_unused_value)
        };
        self.pod.spec.node_name.is_empty() && self.terms.iter().any(is_empty)
    }
}
