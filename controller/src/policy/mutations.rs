//! The mutations. Each edits a pod's raw JSON, so that fields unknown here survive, and changes
//! nothing when given its own output.

use anteroom_config::Digest;
use serde_json::{Map, Value, json};

use super::json::{append, ensure_path, is_label_value};
use super::rules::fit::smallest_mig_slice;
use super::{RuleInput, steer};
use crate::inventory::allocatable::PRODUCT_LABELS;
use crate::inventory::pod::affinity::{Constraints, Requirement};
use crate::inventory::pod::resources::NVIDIA_GPU;
use crate::inventory::{GIB, Quantity};

const MODEL_VERSION: &str = "model-version";
/// Feature Discovery puts this on GPU nodes, beside their product.
const GPU_COUNT: &str = "nvidia.com/gpu.count";

/// Edits the pod and describes the change, or returns `None` if it does not apply.
type Mutation = fn(&RuleInput, &mut Value) -> Option<String>;

/// Applied in this order. Steering is last, since requests and tolerations decide the candidates.
pub const MUTATIONS: [(&str, Mutation); 7] = [
    ("modelVersion", model_version),
    ("memoryLimit", memory_limit),
    ("keepOffGpuNodes", keep_off_gpu_nodes),
    ("placement", placement),
    ("migRightSizing", right_size),
    ("vramFit", steer::by_memory),
    ("tenantIsolation", steer::by_tenant),
];

/// Edits the `resources` of each container that uses a GPU.
fn edit_gpu_containers(input: &RuleInput, pod: &mut Value, edit: impl Fn(&mut Value)) {
    let (spec, inventory) = (&input.pod.spec, input.context.inventory);
    for (list, all) in [("containers", &spec.containers), ("initContainers", &spec.init_containers)]
    {
        for at in (0..all.len()).filter(|&at| all[at].uses_gpu(input.pod, inventory)) {
            pod.pointer_mut(&format!("/spec/{list}/{at}/resources")).into_iter().for_each(&edit);
        }
    }
}

fn model_version(input: &RuleInput, pod: &mut Value) -> Option<String> {
    let is_wanted = input.policy.mutations.model_version_from_image
        && input.wants_gpu()
        && !input.pod.metadata.labels.contains_key(MODEL_VERSION);
    let image = &input.pod.gpu_container(input.context.inventory).filter(|_| is_wanted)?.image;
    // A registry's port and a digest have colons too.
    let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    (is_label_value(tag) && tag != "latest").then(|| {
        *ensure_path(pod, &["metadata", "labels", MODEL_VERSION]) = tag.into();
        format!("set the label `{MODEL_VERSION}` to `{tag}`")
    })
}

fn memory_limit(input: &RuleInput, pod: &mut Value) -> Option<String> {
    // A limit on the whole pod covers its containers, and none of theirs may be above it.
    let whole = &input.pod.spec.resources;
    let is_wanted = input.wants_gpu() && !whole.limits.contains_key("memory");
    let bytes = input.policy.mutations.default_memory_limit.filter(|_| is_wanted)?.0;
    let bytes = bytes.max(whole.requests.get("memory").map_or(0, |amount| amount.0.ceil() as u64));
    edit_gpu_containers(input, pod, |resources| {
        // A limit below the request would make the pod invalid.
        let requested = resources["requests"]["memory"].clone();
        let is_larger = Quantity::of(&requested) > Some(bytes as f64);
        let limit = if is_larger { requested } else { bytes.to_string().into() };
        if resources["limits"]["memory"].is_null() {
            *ensure_path(resources, &["limits", "memory"]) = limit;
        }
    });
    Some(format!("set a memory limit of {:.1} GiB", bytes as f64 / GIB))
}

fn keep_off_gpu_nodes(input: &RuleInput, pod: &mut Value) -> Option<String> {
    let is_wanted = input.policy.mutations.keep_off_gpu_nodes
        && !input.wants_gpu()
        && !input.request.is_incomplete()
        && !input.pod.is_pinned();
    let (inventory, constraints) =
        (is_wanted.then_some(input.context.inventory)?, Constraints::of(input.pod));
    let configured = [
        input.policy.mutations.placement.as_ref().map(|placement| &placement.class_label),
        inventory.settings.product_label.as_ref(),
    ];
    let labels: Vec<&str> = configured
        .into_iter()
        .flatten()
        .map(String::as_str)
        .chain(PRODUCT_LABELS)
        .chain([GPU_COUNT])
        .collect();
    labels.iter().for_each(|label| {
        steer::require(pod, "matchExpressions", &Requirement::new(label, "DoesNotExist", []))
    });
    let unlabelled = inventory.nodes.iter().filter(|(name, node)| {
        !node.allocatable.is_empty()
            && !labels.iter().any(|label| node.labels.contains_key(*label))
            && constraints.allow_later(name, node)
    });
    steer::avoid(pod, unlabelled.map(|(name, _)| name.as_str()));
    Some("kept off GPU nodes".to_owned())
}

fn placement(input: &RuleInput, pod: &mut Value) -> Option<String> {
    let placement = input.policy.mutations.placement.as_ref().filter(|_| input.is_steerable())?;
    for taint in &placement.taints {
        append(
            ensure_path(pod, &["spec", "tolerations"]),
            json!({"key": taint, "operator": "Exists"}),
        );
    }
    let Some(class) =
        input.pod.metadata.labels.get(&placement.class_label).or(placement.default_class.as_ref())
    else {
        return Some("made to tolerate GPU nodes".to_owned());
    };
    let requirement = Requirement::new(&placement.class_label, "In", [class.clone()]);
    steer::require(pod, "matchExpressions", &requirement);
    Some(format!("sent to GPU nodes of class `{class}`"))
}

fn right_size(input: &RuleInput, pod: &mut Value) -> Option<String> {
    let percent =
        input.policy.mutations.mig_right_sizing_percent.filter(|_| input.is_steerable())?;
    // Hash the workload's name, so that its pods are all treated alike as the percentage rises.
    let [high, low, ..] =
        Digest::of(format!("{}/{}", input.namespace, input.pod.workload()).as_bytes()).0;
    let slice = (u32::from(u16::from_be_bytes([high, low])) % 100 < percent)
        .then(|| smallest_mig_slice(input))??;
    edit_gpu_containers(input, pod, |resources| {
        let lists = resources.as_object_mut().into_iter().flat_map(Map::values_mut);
        for amounts in lists.filter_map(Value::as_object_mut) {
            let amount = amounts.remove(NVIDIA_GPU);
            amounts.extend(amount.map(|amount| (slice.clone(), amount)));
        }
    });
    Some(format!("given `{slice}` in place of a whole GPU"))
}
