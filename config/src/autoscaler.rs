//! The `InferenceAutoscaler` resource.

use std::num::{NonZeroU16, NonZeroU32};

use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Status, Validated};
use crate::{BackendUrl, Problem, Span};

/// The most gateways that one autoscaler reads.
pub const MAX_GATEWAYS: usize = 256;
/// Bounds the search for how many pods would be admitted.
const MAX_REPLICAS: u32 = 10_000;

/// How many replicas of a model server should run, given the load and the GPUs that exist.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema, CustomResource)]
#[allow(clippy::duplicated_attributes, reason = "several columns have the same type")]
#[kube(group = "anteroom.dev", version = "v1alpha1", kind = "InferenceAutoscaler")]
#[kube(doc = "Scales a model server.", status = "Status", crates(kube_core = "kube_core"))]
#[kube(namespaced, shortname = "ias")]
#[kube(printcolumn(name = "Target", type_ = "string", json_path = ".spec.targetRef.name"))]
#[kube(printcolumn(name = "Min", type_ = "integer", json_path = ".spec.minReplicas"))]
#[kube(printcolumn(name = "Max", type_ = "integer", json_path = ".spec.maxReplicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(
    name = "Recommended",
    type_ = "integer",
    json_path = ".status.recommendedReplicas"
))]
#[kube(printcolumn(
    name = "State",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Active")].reason"#
))]
#[kube(printcolumn(
    name = "Limit",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Limited")].reason"#
))]
#[kube(printcolumn(
    name = "Last-Decision",
    type_ = "string",
    json_path = ".status.decisions[0].reason"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping with `targetRef`")]
pub struct Autoscaler {
    /// What to scale: anything in this namespace that has a scale subresource.
    pub target_ref: TargetRef,
    /// The gateways' pool that its pods serve; the target's name if omitted.
    pub pool: Option<String>,
    /// Where signals are read; the gateways that were installed with the controller if omitted.
    pub gateways: Option<Gateways>,
    /// The fewest replicas. With 0, a request wakes the pool.
    pub min_replicas: u32,
    /// The most replicas.
    pub max_replicas: u32,
    /// Reports the replica count in the status, and does not scale.
    #[serde(default)]
    pub recommend_only: bool,
    /// The load and latency that the pool is sized for.
    #[serde(default)]
    pub targets: Targets,
    /// How long a change in load must last before it is acted on.
    #[serde(default)]
    pub windows: Windows,
    /// Pods that it may ask for beyond the GPUs that exist, for a node autoscaler to see.
    #[serde(default)]
    pub max_pending_pods: u32,
    /// The most replicas to put on one shared GPU or MIG instance.
    #[serde(default = "one")]
    pub replicas_per_gpu: NonZeroU32,
}

fn one() -> NonZeroU32 {
    NonZeroU32::MIN
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "`apiVersion`, `kind`, `name`")]
pub struct TargetRef {
    /// Such as `apps/v1`.
    pub api_version: String,
    /// Such as `Deployment`.
    pub kind: String,
    /// Its name.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "`urls` or `selector`")]
pub struct Gateways {
    /// Each gateway's own admin port, such as `http://10.0.0.7:9090`; not a load balancer.
    pub urls: Option<Vec<BackendUrl>>,
    /// Or the labels of the gateways' pods, as `app=anteroom`.
    pub selector: Option<String>,
    /// Those pods' namespace; this one if omitted.
    pub namespace: Option<String>,
    /// Their admin port; 9090 if omitted.
    pub port: Option<NonZeroU16>,
    /// The Secret in this namespace that holds the gateways' admin token.
    pub token_secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{name: anteroom-admin}`")]
pub struct SecretRef {
    /// The Secret's name.
    pub name: String,
    /// The entry with the token.
    #[serde(default = "token")]
    pub key: String,
}

fn token() -> String {
    "token".to_owned()
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a mapping of targets")]
pub struct Targets {
    /// The fraction of its capacity that the pool is sized to use.
    pub utilization: f64,
    /// The 95th percentile of the time to a first token; the pool's objective if omitted.
    pub ttft: Option<Span>,
    /// The most waiting requests for each replica. If omitted, a flat queue may be of any depth.
    pub queue_depth: Option<f64>,
}

impl Default for Targets {
    fn default() -> Self {
        Self { utilization: 0.9, ttft: None, queue_depth: None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default, expecting = "a mapping of times")]
pub struct Windows {
    /// How long a surge must last to be scaled for, from 2s to 1m.
    pub surge: Span,
    /// How long a replica must have been unneeded to be removed. If omitted, three times a pod's
    /// start-up, from 2 to 15 minutes.
    pub scale_down: Option<Span>,
}

impl Default for Windows {
    fn default() -> Self {
        Self { surge: Span::from_secs(5), scale_down: None }
    }
}

impl Autoscaler {
    /// With every optional field left out.
    pub fn new(target_ref: TargetRef, min_replicas: u32, max_replicas: u32) -> Self {
        Self {
            target_ref,
            pool: None,
            gateways: None,
            min_replicas,
            max_replicas,
            recommend_only: false,
            targets: Targets::default(),
            windows: Windows::default(),
            max_pending_pods: 0,
            replicas_per_gpu: one(),
        }
    }

    pub fn pool(&self) -> &str {
        self.pool.as_ref().unwrap_or(&self.target_ref.name)
    }
}

/// Whether it is a name that Kubernetes could have given. These go into the paths of API calls.
fn is_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.bytes().all(is_allowed)
}

impl Validated for InferenceAutoscaler {
    fn check(spec: &mut Autoscaler) -> Vec<Problem> {
        const NAME: &str = "is not a Kubernetes name";
        let (target, targets) = (&spec.target_ref, &spec.targets);
        let mut problems = Vec::new();
        let mut require = |holds: bool, field: &str, message: &str| {
            problems.extend((!holds).then(|| Problem::new(format!("spec.{field}"), message)));
        };
        require(is_name(&target.name), "targetRef.name", NAME);
        let is_valid = target.api_version.splitn(2, '/').all(is_name);
        require(is_valid, "targetRef.apiVersion", "must be a group and version such as apps/v1");
        let is_valid = (spec.min_replicas.max(1)..=MAX_REPLICAS).contains(&spec.max_replicas);
        require(is_valid, "maxReplicas", "must be from `minReplicas`, and 1, to 10000");
        let is_valid = (0.1..=1.0).contains(&targets.utilization);
        require(is_valid, "targets.utilization", "must be a fraction from 0.1 to 1");
        let is_valid = targets.queue_depth.is_none_or(|depth| depth > 0.0);
        require(is_valid, "targets.queueDepth", "must be above 0");
        let is_valid = (2.0..=60.0).contains(&spec.windows.surge.seconds());
        require(is_valid, "windows.surge", "must be from 2s to 1m");
        if let Some(Gateways { urls, selector, namespace, token_secret_ref, .. }) = &spec.gateways {
            let is_valid = urls.is_some() != selector.is_some();
            require(is_valid, "gateways", "give exactly one of `urls` and `selector`");
            let is_valid = urls.iter().all(|urls| (1..=MAX_GATEWAYS).contains(&urls.len()));
            require(is_valid, "gateways.urls", "must list 1 to 256 gateways");
            let is_valid = selector.iter().all(|selector| !selector.trim().is_empty());
            require(is_valid, "gateways.selector", "is empty, which would match every pod");
            require(namespace.as_deref().is_none_or(is_name), "gateways.namespace", NAME);
            let is_valid = token_secret_ref.iter().all(|secret| is_name(&secret.name));
            require(is_valid, "gateways.tokenSecretRef.name", NAME);
        }
        problems
    }
}
