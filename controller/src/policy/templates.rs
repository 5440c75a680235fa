//! Finds the pods that a workload of any kind would create.

use serde_json::{Map, Value, json};

use super::json::ensure_path;

/// The fields of a pod's spec that operators also accept beside a container of their own shape.
const POD_FIELDS: [&str; 6] = [
    "nodeSelector",
    "affinity",
    "tolerations",
    "priorityClassName",
    "runtimeClassName",
    "resourceClaims",
];

/// The kind that will own the pods of a workload of this kind.
fn owner_kind(kind: &str) -> &str {
    match kind {
        "CronJob" | "JobSet" | "TrainJob" => "Job",
        "LeaderWorkerSet" => "StatefulSet",
        "InferenceService" | "NIMService" => "Deployment",
        "RayJob" | "RayService" => "RayCluster",
        other => other,
    }
}

fn is_pod_spec(value: &Value) -> bool {
    value["containers"].as_array().is_some_and(|all| all.iter().any(Value::is_object))
}

/// A container made of whatever asks for an extended resource as one does, such as KServe's
/// `model` or a TrainJob's `trainer`. Fields of another shape than a container's are left out.
fn as_container(value: &Value) -> Option<Value> {
    let resources = value.get("resources").or(value.get("resourcesPerNode"))?;
    let lists = ["limits", "requests"].map(|list| resources[list].as_object());
    lists.into_iter().flatten().flat_map(Map::keys).find(|name| name.contains('/'))?;
    let mut container = json!({"resources": resources});
    let texts = ["name", "image"].into_iter().filter(|field| value[field].is_string());
    let lists =
        ["command", "args", "env", "envFrom"].into_iter().filter(|field| value[field].is_array());
    texts.chain(lists).for_each(|field| container[field] = value[field].clone());
    if let Some(repository) = value["image"]["repository"].as_str() {
        let tag = value["image"]["tag"].as_str().unwrap_or("latest");
        container["image"] = format!("{repository}:{tag}").into();
    }
    Some(container)
}

/// The labels and annotations of `levels`, of which later ones win.
fn metadata(levels: [&Value; 3]) -> Value {
    let merged = |field: &str| {
        let all = levels.iter().filter_map(|level| level[field].as_object());
        all.flat_map(Map::clone).collect::<Map<_, _>>()
    };
    json!({"labels": merged("labels"), "annotations": merged("annotations")})
}

/// `own` is the workload's metadata. Operators that take no template copy it to their pods.
fn search(
    value: &Value,
    parent: &Value,
    own: &Value,
    path: &str,
    found: &mut Vec<(String, Value)>,
) {
    if is_pod_spec(value) {
        let is_template = path.ends_with(".spec");
        let metadata =
            if is_template { parent["metadata"].clone() } else { metadata([own, parent, value]) };
        found.push((path.to_owned(), json!({"metadata": metadata, "spec": value})));
    } else if let Some(container) = as_container(value) {
        let mut pod = json!({"metadata": metadata([own, parent, value]), "spec": {"containers": [container]}});
        for field in POD_FIELDS {
            value
                .get(field)
                .or(parent.get(field))
                .into_iter()
                .for_each(|set| pod["spec"][field] = set.clone());
        }
        if let Some(model) = value["storageUri"].as_str().filter(|uri| uri.starts_with("hf://")) {
            pod["metadata"]["annotations"]["anteroom.dev/model"] = model.into();
        }
        found.push((path.to_owned(), pod));
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        if !(is_pod_spec(value) && name.to_ascii_lowercase().ends_with("containers")) {
            search(field, value, own, &format!("{path}.{name}"), found);
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        search(item, parent, own, &format!("{path}[{index}]"), found);
    }
}

/// Each pod that `object` would create, with the path of its spec.
pub fn pods_of(object: &Value, namespace: &str) -> Vec<(String, Value)> {
    let (mut found, own) = (Vec::new(), &object["metadata"]);
    for part in ["spec", "template"] {
        search(&object[part], &Value::Null, own, part, &mut found);
    }
    let kind = owner_kind(object["kind"].as_str().unwrap_or_default());
    let owner =
        json!({"kind": kind, "name": own["name"].as_str().unwrap_or_default(), "controller": true});
    for (_, pod) in &mut found {
        *ensure_path(pod, &["metadata", "ownerReferences"]) = json!([owner]);
        *ensure_path(pod, &["metadata", "namespace"]) = namespace.into();
    }
    found
}

/// The pod of a workload that has one template.
pub fn pod_of(object: &Value, namespace: &str) -> Option<Value> {
    let [(_, pod)] = pods_of(object, namespace).try_into().ok()?;
    Some(pod)
}
