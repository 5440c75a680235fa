//! The `InferenceAutoscaler` resource.

use std::num::{NonZeroU16, NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Resource, Spec};
use crate::{BackendUrl, Problem, Span};

/// The most gateways that one autoscaler reads.
pub const MAX_GATEWAYS: usize = 256;
/// Bounds the search for how many pods would be admitted.
const MAX_REPLICAS: u32 = 10_000;

pub type InferenceAutoscaler = Resource<Autoscaler>;

/// How many replicas of a model server should run, given the load and the GPUs that exist.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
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
    /// Only says in the status what it would do.
    #[serde(default)]
    pub recommend_only: bool,
    /// What the pool is held to.
    #[serde(default)]
    pub targets: Targets,
    /// How long it looks before it acts.
    #[serde(default)]
    pub windows: Windows,
    /// Pods that it may ask for beyond the GPUs that exist, for a node autoscaler to see.
    #[serde(default)]
    pub max_pending_pods: u32,
    /// The replicas that one shared GPU or MIG instance counts as room for.
    #[serde(default = "one")]
    pub replicas_per_gpu: NonZeroU32,
}

fn one() -> NonZeroU32 {
    NonZeroU32::MIN
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "`apiVersion`, `kind`, `name`")]
pub struct TargetRef {
    /// Such as `apps/v1`.
    pub api_version: String,
    /// Such as `Deployment`.
    pub kind: String,
    /// Its name.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "`urls` or `selector`")]
pub struct Gateways {
    /// Each gateway's own admin port, such as `http://10.0.0.7:9090`; not a balancer before them.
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

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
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
    /// The part of its capacity that the pool is sized to use.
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

impl Spec for Autoscaler {
    const KIND: &'static str = "InferenceAutoscaler";
    const PLURAL: &'static str = "inferenceautoscalers";

    fn check(&mut self) -> Vec<Problem> {
        const NAME: &str = "is not a Kubernetes name";
        let (target, targets) = (&self.target_ref, &self.targets);
        let gateways = self.gateways.clone().unwrap_or_default();
        let checks = [
            (is_name(&target.name), "targetRef.name", NAME),
            (
                target.api_version.splitn(2, '/').all(is_name),
                "targetRef.apiVersion",
                "must be a group and version such as apps/v1",
            ),
            (
                (self.min_replicas.max(1)..=MAX_REPLICAS).contains(&self.max_replicas),
                "maxReplicas",
                "must be from `minReplicas`, and 1, to 10000",
            ),
            (
                (0.1..=1.0).contains(&targets.utilization),
                "targets.utilization",
                "must be a fraction from 0.1 to 1",
            ),
            (
                targets.queue_depth.is_none_or(|depth| depth > 0.0),
                "targets.queueDepth",
                "must be above 0",
            ),
            (
                (2.0..=60.0).contains(&self.windows.surge.seconds()),
                "windows.surge",
                "must be from 2s to 1m",
            ),
            (
                self.gateways.is_none() || gateways.urls.is_some() != gateways.selector.is_some(),
                "gateways",
                "give exactly one of `urls` and `selector`",
            ),
            (
                gateways.urls.is_none_or(|urls| (1..=MAX_GATEWAYS).contains(&urls.len())),
                "gateways.urls",
                "must list 1 to 256 gateways",
            ),
            (
                gateways.selector.is_none_or(|selector| !selector.trim().is_empty()),
                "gateways.selector",
                "is empty, which would match every pod",
            ),
            (gateways.namespace.as_deref().is_none_or(is_name), "gateways.namespace", NAME),
            (
                gateways.token_secret_ref.is_none_or(|secret| is_name(&secret.name)),
                "gateways.tokenSecretRef.name",
                NAME,
            ),
        ];
        let failed = checks.into_iter().filter(|(holds, ..)| !holds);
        failed.map(|(_, field, message)| Problem::new(format!("spec.{field}"), message)).collect()
    }
}
