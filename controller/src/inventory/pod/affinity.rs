//! Whether a pod's selector, affinity and tolerations let it land on a node.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{Labels, Pod};
use crate::inventory::node::HOSTNAME;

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
    /// The only hosts that the terms allow, if each of them lists some.
    hosts: Option<HashSet<String>>,
}

impl<'a> Constraints<'a> {
    pub fn of(pod: &'a Pod) -> Self {
        let terms = pod.required_terms();
        let listed = |term: &Term| {
            let mut all = term.match_expressions.iter();
            Some(
                all.find(|wanted| wanted.key == HOSTNAME && wanted.operator == "In")?
                    .values
                    .clone(),
            )
        };
        let lists: Option<Vec<_>> = terms.iter().map(listed).collect();
        let hosts = lists
            .filter(|lists| !lists.is_empty() && pod.spec.node_name.is_empty())
            .map(|lists| lists.into_iter().flatten().collect());
        Self { pod, terms, hosts }
    }

    /// A quick first test, which rules out most nodes for a pod that has been steered.
    pub fn may_allow(&self, hostname: &str) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.contains(hostname))
    }

    pub fn allow(&self, name: &str, labels: &Labels, taints: &[Taint]) -> bool {
        let spec = &self.pod.spec;
        if !spec.node_name.is_empty() {
            return spec.node_name == name;
        }
        let matches = |term: &Term| {
            term.match_expressions
                .iter()
                .all(|wanted| wanted.accepts(labels.get(&wanted.key).map(String::as_str)))
                && term.match_fields.iter().all(|wanted| wanted.accepts(Some(name)))
        };
        let is_tolerated = |taint: &Taint| {
            taint.effect == "PreferNoSchedule"
                || spec.tolerations.iter().any(|own| own.tolerates(taint))
        };
        spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && (self.terms.is_empty() || self.terms.iter().any(matches))
            && taints.iter().all(is_tolerated)
    }
}
