//! What a pod takes of Kubernetes's own ResourceQuotas.

use serde_json::Value;

use crate::inventory::{Inventory, Pod, Quantity};

const DEVICES: &str = ".deviceclass.resource.k8s.io/devices";
const CLAIMS: &str = "count/resourceclaims.resource.k8s.io";

/// One line of a quota.
pub struct Line<'a> {
    pub quota: &'a str,
    pub name: &'a str,
    pub hard: f64,
    /// `hard` as the quota writes it, such as `25Gi`.
    pub stated: String,
    pub used: f64,
    /// What the pod would add.
    pub amount: f64,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn names_other_namespaces(affinity: &Value) -> bool {
    let rules =
        ["podAffinity", "podAntiAffinity"].iter().filter_map(|kind| affinity[kind].as_object());
    let terms = rules.flat_map(|rule| rule.values()).flat_map(items);
    let mut terms = terms.map(|term| term.get("podAffinityTerm").unwrap_or(term));
    terms.any(|term| {
        items(&term["namespaces"]).next().is_some() || term["namespaceSelector"].is_object()
    })
}

/// `selector` is the scope's entry in a `scopeSelector`, or null.
fn is_in_scope(scope: &Value, selector: &Value, pod: &Pod, json: &Value) -> bool {
    let has_deadline = json["spec"]["activeDeadlineSeconds"].is_number();
    let is_best_effort = || ["cpu", "memory"].iter().all(|name| pod.effective_request(name) == 0.0);
    let class = &pod.spec.priority_class_name;
    let is_listed = || items(&selector["values"]).any(|value| value == class);
    match (scope.as_str().unwrap_or_default(), selector["operator"].as_str()) {
        ("Terminating", _) => has_deadline,
        ("NotTerminating", _) => !has_deadline,
        ("BestEffort", _) => is_best_effort(),
        ("NotBestEffort", _) => !is_best_effort(),
        ("CrossNamespacePodAffinity", _) => names_other_namespaces(&pod.spec.affinity),
        ("PriorityClass", Some("In")) => is_listed(),
        ("PriorityClass", Some("NotIn")) => !is_listed(),
        ("PriorityClass", Some("DoesNotExist")) => class.is_empty(),
        ("PriorityClass", _) => !class.is_empty(),
        _ => false,
    }
}

/// Like [`Pod::effective_request`], of limits.
fn effective_limit(pod: &Pod, resource: &str) -> f64 {
    let mut pod = pod.clone();
    let containers = pod.spec.containers.iter_mut().chain(&mut pod.spec.init_containers);
    for resources in containers.map(|one| &mut one.resources).chain([&mut pod.spec.resources]) {
        resources.requests = resources.limits.clone();
    }
    pod.effective_request(resource)
}

/// A quota with a scope counts only pods, and not the claims that are made for them.
fn amount(name: &str, pod: &Pod, inventory: &Inventory, is_scoped: bool) -> f64 {
    match (name, name.split_once('.')) {
        ("pods" | "count/pods", _) => 1.0,
        (_, Some(("requests", resource))) => pod.effective_request(resource),
        (_, Some(("limits", resource))) if !resource.contains('/') => {
            effective_limit(pod, resource)
        }
        (_, None) => pod.effective_request(name),
        _ if is_scoped => 0.0,
        (CLAIMS, _) => {
            let claims = pod.spec.resource_claims.iter();
            claims.filter(|claim| claim.resource_claim_template_name.is_some()).count() as f64
        }
        _ => {
            name.strip_suffix(DEVICES).map_or(0.0, |class| inventory.templated_devices(pod, class))
        }
    }
}

/// The lines of a quota that one more such pod would count against. `json` is the same pod.
pub fn lines<'a>(
    quota: &'a Value,
    pod: &Pod,
    json: &Value,
    inventory: &Inventory,
) -> Vec<Line<'a>> {
    let spec = &quota["spec"];
    let selectors =
        items(&spec["scopeSelector"]["matchExpressions"]).map(|one| (&one["scopeName"], one));
    let scopes: Vec<_> =
        items(&spec["scopes"]).map(|scope| (scope, &Value::Null)).chain(selectors).collect();
    let applies = scopes.iter().all(|(scope, selector)| is_in_scope(scope, selector, pod, json));
    let line = |(name, hard): (&'a String, &Value)| {
        Some(Line {
            quota: quota["metadata"]["name"].as_str()?,
            name,
            hard: Quantity::of(hard)?,
            stated: hard.as_str().map_or_else(|| hard.to_string(), str::to_owned),
            used: Quantity::of(&quota["status"]["used"][name]).unwrap_or(0.0),
            amount: Some(amount(name, pod, inventory, !scopes.is_empty()))
                .filter(|amount| *amount > 0.0)?,
        })
    };
    spec["hard"].as_object().filter(|_| applies).into_iter().flatten().filter_map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn amounts(mut spec: Value) -> Vec<(String, f64)> {
        let resources =
            json!({"requests": {"cpu": "500m"}, "limits": {"cpu": "2", "nvidia.com/gpu": 2}});
        let pod = json!({"spec": {"priorityClassName": "high", "overhead": {"cpu": "1"}, "containers": [{"resources": resources}]}});
        spec["hard"] = spec.get("hard").cloned().unwrap_or(json!({"pods": "9"}));
        let quota = json!({"metadata": {"name": "q"}, "spec": spec});
        let found = lines(&quota, &Pod::read(&pod).unwrap(), &pod, &Inventory::default());
        found.into_iter().map(|line| (line.name.to_owned(), line.amount)).collect()
    }

    #[test]
    fn only_the_lines_that_kubernetes_enforces_count() {
        let names = "cpu limits.cpu requests.nvidia.com/gpu limits.nvidia.com/gpu nvidia.com/gpu memory services";
        let hard: Value = names.split(' ').map(|name| (name, "9")).collect();
        let mut found = amounts(json!({"hard": hard}));
        found.sort_by(|a, b| a.0.cmp(&b.0));
        let expected = [("cpu", 1.5), ("limits.cpu", 3.0), ("requests.nvidia.com/gpu", 2.0)];
        assert_eq!(found, expected.map(|(name, amount)| (name.to_owned(), amount)));
    }

    #[test]
    fn a_scoped_quota_counts_the_pods_in_all_its_scopes() {
        let by_class = |operator, class| json!({"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": [class]}]}});
        let cases = [
            (by_class("In", "high"), 1),
            (by_class("In", "low"), 0),
            (by_class("NotIn", "low"), 1),
            (by_class("DoesNotExist", ""), 0),
            (json!({"scopes": ["NotTerminating", "NotBestEffort", "PriorityClass"]}), 1),
            (json!({"scopes": ["NotTerminating", "BestEffort"]}), 0),
            (json!({"scopes": ["CrossNamespacePodAffinity"]}), 0),
        ];
        for (spec, expected) in cases {
            assert_eq!(amounts(spec.clone()).len(), expected, "{spec}");
        }
    }
}
