//! The `GpuPolicy` resource.

mod config_json;
mod model;
mod validate;

use std::collections::BTreeMap;

use chrono::{NaiveTime, Weekday};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::config_json::bits_of_format;
pub use self::model::{KvCache, Layers, Model, Shape};
use crate::ByteSize;
use crate::resource::Status;

/// Which pods may have a GPU, and which kind. Every rule is off until it is set.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, CustomResource)]
#[allow(clippy::duplicated_attributes, reason = "several columns have the same type")]
#[kube(group = "anteroom.dev", version = "v1alpha1", kind = "GpuPolicy")]
#[kube(doc = "Rules for GPU pods.", status = "Status", crates(kube_core = "kube_core"))]
#[kube(printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"))]
#[kube(printcolumn(
    name = "Valid",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Valid")].status"#
))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Valid")].message"#
))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a mapping of rules")]
pub struct Policy {
    /// `Audit` records, `Warn` also tells kubectl, and `Enforce` refuses and patches.
    pub mode: Mode,
    /// Overrides `mode` for individual rules and mutations, by name.
    pub rule_modes: BTreeMap<String, Mode>,
    /// `Hold` queues a workload's pod that lacks only room, and `Refuse` denies it.
    pub when_full: WhenFull,
    /// Refuses or holds GPU pods that cannot be judged, on an internal error or a stale inventory.
    pub fail_closed: bool,
    /// Namespaces that are neither judged nor patched, beside `kube-system` and the controller's.
    pub exempt_namespaces: Vec<String>,
    /// Labels that GPU pods must carry.
    pub required_labels: Vec<RequiredLabel>,
    /// The most GPUs for one pod.
    pub max_gpus_per_pod: Option<f64>,
    /// Exceptions to `maxGpusPerPod` by the kind of the pod's owner, such as `{Job: 8}`.
    pub max_gpus_per_pod_by_owner: BTreeMap<String, f64>,
    /// The most GPUs for all pods together.
    pub cluster_gpu_cap: Option<f64>,
    /// The most pods of one model in a namespace.
    pub max_replicas_per_model: Option<u32>,
    /// The priority classes for namespaces with no list of their own. `""` stands for no class.
    pub allowed_priority_classes: Option<Vec<String>>,
    /// When batch pods must wait.
    pub batch: Option<Batch>,
    /// The DRA device classes that namespaces may use, unless they have a list of their own.
    pub allowed_device_classes: Option<Vec<String>>,
    /// The catalogue, by the name that a pod's arguments or `model` label give.
    pub models: BTreeMap<String, Model>,
    /// Refuses a model that fits no node, and steers it to those that it fits.
    pub vram_fit: bool,
    /// The fraction of a shared GPU's memory that its pods may take together, such as 0.85.
    pub shared_memory_threshold: Option<f64>,
    /// Once this fraction of all GPUs is in use, a model that fits a MIG slice gets no whole GPU.
    pub scarcity_threshold: Option<f64>,
    /// What GPUs cost, for `monthlyBudget`.
    pub budget: Budget,
    /// Keeps a tenant off a node that another used last, until the node is marked as reset.
    pub tenant_isolation: bool,
    /// Changes made to new pods.
    pub mutations: Mutations,
    /// How GPUs are recognised and measured.
    pub inventory: InventorySettings,
    /// Settings for individual namespaces, by name.
    pub namespaces: BTreeMap<String, Namespace>,
}

/// Ordered from the mildest to the strictest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
pub enum Mode {
    #[default]
    Audit,
    Warn,
    Enforce,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum WhenFull {
    #[default]
    Hold,
    Refuse,
}

/// The names that `ruleModes` takes.
pub const RULES: [&str; 18] = [
    "requiredLabels",
    "gpusPerPod",
    "visibleDevices",
    "namespaceQuota",
    "clusterCap",
    "replicasPerModel",
    "priority",
    "vramFit",
    "sharedHeadroom",
    "scarcity",
    "budget",
    "deviceClasses",
    "tenantIsolation",
    "placement",
    "keepOffGpuNodes",
    "migRightSizing",
    "modelVersion",
    "memoryLimit",
];

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{key: model-version}`")]
pub struct RequiredLabel {
    /// The label.
    pub key: String,
    /// Its permitted values; any if omitted.
    pub allowed: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a mapping such as `{gpuQuota: 4}`")]
pub struct Namespace {
    /// Overrides the policy's `mode`.
    pub mode: Option<Mode>,
    /// The most GPUs for its pods together.
    pub gpu_quota: Option<f64>,
    /// GPUs lent beyond `gpuQuota` and `maxReplicasPerModel` while old and new pods run side by side.
    pub rollout_gpus: Option<f64>,
    /// Overrides the policy's `maxGpusPerPod`.
    pub max_gpus_per_pod: Option<f64>,
    /// Overrides the policy's `maxReplicasPerModel`.
    pub max_replicas_per_model: Option<u32>,
    /// Overrides the policy's `allowedPriorityClasses`.
    pub allowed_priority_classes: Option<Vec<String>>,
    /// Overrides the policy's `allowedDeviceClasses`.
    pub allowed_device_classes: Option<Vec<String>>,
    /// What it may spend in a calendar month (UTC), in the unit of the prices.
    pub monthly_budget: Option<f64>,
    /// The tenant that it belongs to; its own name if omitted.
    pub tenant: Option<String>,
    /// Memory on every shared GPU that other tenants must leave for it.
    #[schemars(with = "Option<IntOrString>")]
    pub reserved_headroom: Option<ByteSize>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[serde(expecting = "a mapping with `priorityClasses`")]
pub struct Batch {
    /// The priority classes that count as batch.
    pub priority_classes: Vec<String>,
    /// Batch pods must leave this many GPUs free.
    pub min_free_gpus: Option<f64>,
    /// Times at which no batch pod starts.
    #[serde(default)]
    pub blocked_windows: Vec<Window>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[serde(expecting = "a mapping with `start`, `end` and `timeZone`")]
pub struct Window {
    /// The days on which it starts, such as `[Mon, Tue]`; all if omitted.
    #[schemars(with = "Option<Vec<String>>")]
    pub days: Option<Vec<Weekday>>,
    /// A time such as `"09:00"`.
    #[schemars(with = "String")]
    #[serde(deserialize_with = "time_of_day")]
    pub start: NaiveTime,
    /// The time at which it ends; on the next day if it is not after `start`.
    #[schemars(with = "String")]
    #[serde(deserialize_with = "window_end")]
    pub end: NaiveTime,
    /// An IANA name such as `Europe/Berlin`.
    #[schemars(with = "String")]
    pub time_zone: chrono_tz::Tz,
}

fn parse_time<E: Error>(text: &str) -> Result<NaiveTime, E> {
    text.parse().map_err(|_| E::custom(format!("`{text}` is not a time from 00:00 to 23:59")))
}

fn time_of_day<'de, D: Deserializer<'de>>(input: D) -> Result<NaiveTime, D::Error> {
    parse_time(&String::deserialize(input)?)
}

fn window_end<'de, D: Deserializer<'de>>(input: D) -> Result<NaiveTime, D::Error> {
    match String::deserialize(input)?.trim() {
        "24:00" | "24:00:00" => Ok(NaiveTime::MIN),
        text => parse_time(text),
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a mapping with `pricePerGpuHour`")]
pub struct Budget {
    /// The price of one physical GPU for an hour.
    pub price_per_gpu_hour: Option<f64>,
    /// Other prices, by the node's GPU product.
    pub prices: BTreeMap<String, f64>,
    /// Groups whose `anteroom.dev/budget-override` annotation is honoured, on a workload or a bare pod.
    pub override_groups: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a mapping of mutations")]
pub struct Mutations {
    /// Sends GPU pods to their class of node.
    pub placement: Option<Placement>,
    /// Keeps pods that ask for no GPU off GPU nodes.
    pub keep_off_gpu_nodes: bool,
    /// The percentage of workloads whose whole GPU is replaced by the smallest MIG slice that fits.
    pub mig_right_sizing_percent: Option<u32>,
    /// Sets a missing `model-version` label from the image's tag.
    pub model_version_from_image: bool,
    /// The memory limit for GPU containers that have none, such as `32Gi`.
    #[schemars(with = "Option<IntOrString>")]
    pub default_memory_limit: Option<ByteSize>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a mapping such as `{defaultClass: a100}`")]
pub struct Placement {
    /// The label that names the class, on pods and on nodes.
    pub class_label: String,
    /// The class of a pod that names none; any node if omitted.
    pub default_class: Option<String>,
    /// The keys of the taints on GPU nodes, which GPU pods are made to tolerate.
    pub taints: Vec<String>,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            class_label: "gpu-class".to_owned(),
            default_class: None,
            taints: vec!["nvidia.com/gpu".to_owned()],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a mapping of settings")]
pub struct InventorySettings {
    /// Further resource names that are GPUs, each with the physical GPUs in one unit.
    pub resources: BTreeMap<String, f64>,
    /// Further DRA device classes and drivers that are GPUs.
    pub device_classes: Vec<String>,
    /// A node label with each GPU's memory in MiB, where Feature Discovery does not run.
    pub memory_label: Option<String>,
    /// A node label with the GPU's product name, where Feature Discovery does not run.
    pub product_label: Option<String>,
    /// DCGM exporters, for the memory really in use on shared GPUs.
    pub dcgm: Option<Dcgm>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `namespace` and `selector`")]
pub struct Dcgm {
    /// The exporter pods' namespace.
    pub namespace: String,
    /// Their labels, as `app=nvidia-dcgm-exporter`.
    pub selector: String,
    /// Their port; 9400 if omitted.
    pub port: Option<u16>,
}

impl Policy {
    pub fn namespace(&self, name: &str) -> &Namespace {
        static UNLISTED: std::sync::LazyLock<Namespace> =
            std::sync::LazyLock::new(Namespace::default);
        self.namespaces.get(name).unwrap_or(&UNLISTED)
    }

    pub fn tenant_of<'a>(&'a self, namespace: &'a str) -> &'a str {
        self.namespace(namespace).tenant.as_deref().unwrap_or(namespace)
    }

    /// A namespace's mode or a rule's replaces the policy's. Where both are set, the milder holds.
    pub fn mode_for(&self, namespace: &str, rule: &str) -> Mode {
        self.namespace(namespace)
            .mode
            .into_iter()
            .chain(self.rule_modes.get(rule).copied())
            .min()
            .unwrap_or(self.mode)
    }

    /// The catalogue's name for a model, and its entry.
    pub fn model(&self, name: &str) -> Option<(&str, &Model)> {
        let by_alias = || {
            self.models.iter().find(|(_, model)| model.aliases.iter().any(|alias| alias == name))
        };
        self.models
            .get_key_value(name)
            .or_else(by_alias)
            .map(|(name, model)| (name.as_str(), model))
    }
}
