//! The mutations. Each edits a pod's raw JSON, so that fields unknown here survive, and changes
//! nothing when given its own output.

use anteroom_config::Digest;
use serde_json::{Map, Value, json};

use crate::judge::Case;
use crate::pod::affinity::{Constraints, Requirement};
use crate::pod::demand::NVIDIA_GPU;
use crate::rules::nodes::smallest_slice;
use crate::steer;

const MODEL_VERSION: &str = "model-version";
/// Labels that Feature Discovery puts on GPU nodes.
const GPU_NODE_LABELS: [&str; 3] =
    ["nvidia.com/gpu.product", "nvidia.com/gpu.count", "amd.com/gpu.product-name"];

/// Returns what it did, in words.
type Mutation = fn(&Case, &mut Value) -> Option<String>;

/// In order: what a pod asks for and tolerates decides the nodes that it is steered among.
pub const MUTATIONS: [(&str, Mutation); 8] = [
    ("modelVersion", model_version),
    ("memoryLimit", memory_limit),
    ("keepOffGpuNodes", keep_off_gpu_nodes),
    ("placement", placement),
    ("migRightSizing", right_size),
    ("vramFit", |case, pod| schedulable(case).and_then(|()| steer::by_rule::<0>(case, pod))),
    ("sharedHeadroom", |case, pod| schedulable(case).and_then(|()| steer::by_rule::<1>(case, pod))),
    ("tenantIsolation", |case, pod| {
        schedulable(case).and_then(|()| steer::by_rule::<2>(case, pod))
    }),
];

/// The value at `path`, made along with the objects above it if it is not there.
pub fn place<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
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

fn schedulable(case: &Case) -> Option<()> {
    (case.wants_gpu() && !case.pod.is_pinned()).then_some(())
}

/// Edits the `resources` of each container that uses a GPU.
fn edit_gpu_containers(case: &Case, pod: &mut Value, edit: impl Fn(&mut Value)) {
    for (list, containers) in [
        ("containers", &case.pod.spec.containers),
        ("initContainers", &case.pod.spec.init_containers),
    ] {
        for at in (0..containers.len())
            .filter(|&at| containers[at].uses_gpu(&case.world.inventory.settings))
        {
            pod.pointer_mut(&format!("/spec/{list}/{at}/resources")).into_iter().for_each(&edit);
        }
    }
}

fn model_version(case: &Case, pod: &mut Value) -> Option<String> {
    let is_wanted = case.policy.mutations.model_version_from_image
        && case.wants_gpu()
        && !case.pod.metadata.labels.contains_key(MODEL_VERSION);
    let image =
        &case.pod.gpu_container(&case.world.inventory.settings).filter(|_| is_wanted)?.image;
    // A registry's port and a digest have colons too.
    let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    let is_end = |end: Option<char>| end.is_some_and(|end| end.is_ascii_alphanumeric());
    let is_label = tag.len() <= 63
        && is_end(tag.chars().next())
        && is_end(tag.chars().last())
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_label && tag != "latest").then(|| {
        *place(pod, &["metadata", "labels", MODEL_VERSION]) = tag.into();
        format!("set the label `{MODEL_VERSION}` to `{tag}`")
    })
}

fn memory_limit(case: &Case, pod: &mut Value) -> Option<String> {
    let bytes = case.policy.mutations.default_memory_limit.filter(|_| case.wants_gpu())?.0;
    edit_gpu_containers(case, pod, |resources| {
        // A limit below the request would make the pod invalid.
        let request = serde_json::from_value::<crate::pod::quantity::Quantity>(
            resources["requests"]["memory"].clone(),
        )
        .ok();
        let limit = if request.is_some_and(|request| request.0 > bytes as f64) {
            resources["requests"]["memory"].clone()
        } else {
            bytes.to_string().into()
        };
        if resources["limits"]["memory"].is_null() {
            *place(resources, &["limits", "memory"]) = limit;
        }
    });
    Some(format!("set a memory limit of {:.1} GiB", bytes as f64 / crate::GIB))
}

fn keep_off_gpu_nodes(case: &Case, pod: &mut Value) -> Option<String> {
    let is_wanted = case.policy.mutations.keep_off_gpu_nodes
        && !case.wants_gpu()
        && case.ask.missing.is_empty()
        && !case.pod.is_pinned();
    let (inventory, constraints) =
        (is_wanted.then_some(case.world.inventory)?, Constraints::of(case.pod));
    let configured = [
        case.policy.mutations.placement.as_ref().map(|placement| &placement.class_label),
        inventory.settings.product_label.as_ref(),
    ];
    let labels: Vec<&str> =
        configured.into_iter().flatten().map(String::as_str).chain(GPU_NODE_LABELS).collect();
    labels.iter().for_each(|label| {
        steer::require(pod, "matchExpressions", &Requirement::new(label, "DoesNotExist", []))
    });
    let unlabelled = inventory.nodes.iter().filter(|(name, node)| {
        !node.offers.is_empty()
            && !labels.iter().any(|label| node.labels.contains_key(*label))
            && constraints.allow(name, &node.labels, &node.taints)
    });
    steer::avoid(pod, unlabelled.map(|(name, _)| name.as_str()));
    Some("kept off GPU nodes".to_owned())
}

fn placement(case: &Case, pod: &mut Value) -> Option<String> {
    let placement = schedulable(case).and(case.policy.mutations.placement.as_ref())?;
    for taint in &placement.taints {
        append(place(pod, &["spec", "tolerations"]), json!({"key": taint, "operator": "Exists"}));
    }
    let Some(class) =
        case.pod.metadata.labels.get(&placement.class_label).or(placement.default_class.as_ref())
    else {
        return Some("made to tolerate GPU nodes".to_owned());
    };
    steer::require(
        pod,
        "matchExpressions",
        &Requirement::new(&placement.class_label, "In", [class.clone()]),
    );
    Some(format!("sent to GPU nodes of class `{class}`"))
}

fn right_size(case: &Case, pod: &mut Value) -> Option<String> {
    let percent = schedulable(case).and(case.policy.mutations.mig_right_sizing_percent)?;
    // By workload, so that its pods are all alike and stay so as the percentage rises.
    let [high, low, ..] =
        Digest::of(format!("{}/{}", case.namespace, case.pod.workload()).as_bytes()).0;
    let slice = (u32::from(u16::from_be_bytes([high, low])) % 100 < percent)
        .then(|| smallest_slice(case))??;
    edit_gpu_containers(case, pod, |resources| {
        for amounts in resources
            .as_object_mut()
            .into_iter()
            .flat_map(Map::values_mut)
            .filter_map(Value::as_object_mut)
        {
            let amount = amounts.remove(NVIDIA_GPU);
            amounts.extend(amount.map(|amount| (slice.clone(), amount)));
        }
    });
    Some(format!("given `{slice}` in place of a whole GPU"))
}
