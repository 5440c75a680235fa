//! `NVIDIA_VISIBLE_DEVICES`, with which a container gets GPUs that nothing counts.

use super::{Outcome, counting, sizing_rules};
use crate::inventory::Pod;
use crate::inventory::pod::Container;
use crate::policy::RuleInput;

const VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// The namespaces that NVIDIA's instructions install into.
const OPERATOR_NAMESPACES: [&str; 5] = [
    "gpu-operator",
    "nvidia-gpu-operator",
    "gpu-operator-resources",
    "nvidia-device-plugin",
    "nvidia-dra-driver-gpu",
];
/// Parts of the names of the images that manage or watch a node's GPUs.
const NODE_AGENTS: [&str; 7] = [
    "dcgm",
    "device-plugin",
    "gpu-feature-discovery",
    "gpu-operator",
    "container-toolkit",
    "mig-manager",
    "dra-driver",
];

fn is_node_agent(pod: &Pod, container: &Container) -> bool {
    let image = container.image.rsplit('/').next().unwrap_or_default();
    OPERATOR_NAMESPACES.contains(&pod.metadata.namespace.as_str())
        || (pod.owner_kind() == Some("DaemonSet")
            && NODE_AGENTS.iter().any(|name| image.contains(name)))
}

/// It is on wherever a rule limits or counts GPUs.
pub fn judge<'a>(
    input: &RuleInput,
    containers: impl Iterator<Item = &'a Container>,
) -> Option<Outcome> {
    if sizing_rules(input).next().is_none() && counting::replica_limit(input).is_none() {
        return None;
    }
    let is_judged = |one: &&Container| {
        !one.uses_gpu(input.pod, input.context.inventory) && !is_node_agent(input.pod, one)
    };
    let outcomes = containers.filter(is_judged).filter_map(|container| {
        let name = &container.name;
        let Some(variable) = container.env.iter().rfind(|variable| variable.name == VARIABLE) else {
            let mut prefixes = container.env_from.iter().map(|source| source["prefix"].as_str());
            return prefixes.any(|prefix| VARIABLE.starts_with(prefix.unwrap_or_default())).then(|| {
                Outcome::Unknown(format!(
                    "container `{name}` asks for no GPU, and its `envFrom` may set {VARIABLE}; set that to `void`"
                ))
            });
        };
        match variable.value.as_str() {
            _ if variable.value_from.is_some() => Some(Outcome::Unknown(format!(
                "container `{name}` asks for no GPU, and its {VARIABLE} is not in its spec"
            ))),
            "" | "void" | "none" => None,
            _ => Some(Outcome::Violated(format!(
                "container `{name}` asks for no GPU but sets {VARIABLE}, which gives it GPUs past every limit; ask for them in its `resources`, or set it to `void`"
            ))),
        }
    });
    outcomes.min_by_key(|outcome| matches!(outcome, Outcome::Unknown(_)))
}
