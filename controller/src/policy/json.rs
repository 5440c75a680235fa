//! Edits and reads of Kubernetes objects as raw JSON.

use serde_json::{Map, Value, json};

/// The value at `path`, made along with the objects above it if it is not there.
pub fn ensure_path<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(value, |value, name| {
        if !value.is_object() {
            *value = Map::new().into();
        }
        &mut value[name]
    })
}

/// Adds an item to a list that does not have it.
pub fn append(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) if items.contains(&item) => {}
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// The pod that a workload would create; `None` if `object` has no pod template.
pub fn pod_of(object: &Value, namespace: &str) -> Option<Value> {
    let templates =
        [&object["spec"]["template"], &object["spec"]["jobTemplate"]["spec"]["template"]];
    let mut pod = templates.into_iter().find(|pod| pod["spec"]["containers"].is_array())?.clone();
    let (kind, name) = (object["kind"].as_str()?, object["metadata"]["name"].as_str());
    let kind = if kind == "CronJob" { "Job" } else { kind };
    let owner = json!({"kind": kind, "name": name.unwrap_or_default()});
    *ensure_path(&mut pod, &["metadata", "ownerReferences"]) = json!([owner]);
    *ensure_path(&mut pod, &["metadata", "namespace"]) = namespace.into();
    Some(pod)
}
