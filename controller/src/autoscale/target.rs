//! The workload that is scaled: its scale subresource, its pods, and what a new one would look like.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_admission::Signals;
use anteroom_config::BackendUrl;
use anteroom_config::autoscaler::{Autoscaler, TargetRef};
use anyhow::{Context, anyhow};
use foldhash::HashMap;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{self, ResourceQuota};
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::GroupVersion;
use kube::{Api, Resource};
use serde_json::{Value, json};

use super::pods::PodWatch;
use crate::inventory::Pod;
use crate::kube::{Cluster, Object};
use crate::policy::json::ensure_path;
use crate::policy::templates::pod_of;

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Lets the workload's controller see the new pod deletion costs before it sees the new count.
const COSTS_SETTLE: Duration = Duration::from_millis(250);
/// How long a [`NextPod`] is cached, to spare the API server while a scale-up is blocked.
const NEXT_POD_TTL: Duration = Duration::from_secs(10);

/// An API error as the server worded it.
pub fn server_message(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}

/// Which template of a Deployment or a StatefulSet a pod was made from.
fn revision(pod: &Pod) -> Option<&String> {
    let labels = &pod.metadata.labels;
    labels.get("pod-template-hash").or(labels.get("controller-revision-hash"))
}

pub struct Target {
    cluster: Arc<Cluster>,
    namespace: String,
    reference: TargetRef,
    api: Api<Object>,
    pods: Option<PodWatch>,
    /// Stands in for a template where the target has none at the usual place.
    last_pod: Option<Arc<Object>>,
    next: Option<(Instant, Arc<NextPod>)>,
}

/// The target at one moment.
pub struct TargetState {
    /// Whether its pods are of more than one template.
    pub is_rolling: bool,
    pub replicas: u32,
    version: Option<String>,
    /// Its pods that are not terminating.
    pub pods: Vec<Pod>,
}

/// What one more pod would be, and what it would be counted against.
pub struct NextPod {
    pub pod: Option<Value>,
    pub quotas: Vec<Value>,
    /// How many pods the target had when `quotas` were read.
    pub existing: u32,
}

impl Target {
    pub async fn find(
        cluster: &Arc<Cluster>,
        namespace: &str,
        reference: &TargetRef,
    ) -> anyhow::Result<Self> {
        let kind = reference.api_version.parse::<GroupVersion>()?.with_kind(&reference.kind);
        let found =
            kube::discovery::pinned_kind(&cluster.client, &kind).await.map_err(server_message);
        let (resource, _) =
            found.with_context(|| format!("{} of {}", kind.kind, reference.api_version))?;
        Ok(Self {
            cluster: cluster.clone(),
            namespace: namespace.to_owned(),
            reference: reference.clone(),
            api: Api::namespaced_with(cluster.client.clone(), namespace, &resource),
            pods: None,
            last_pod: None,
            next: None,
        })
    }

    pub async fn read(&mut self) -> anyhow::Result<TargetState> {
        let scale = self.api.get_scale(&self.reference.name).await.map_err(server_message)?;
        let selector =
            scale.status.and_then(|status| status.selector).filter(|text| !text.is_empty());
        let selector = selector.context("its scale subresource gives no selector for its pods")?;
        self.pods.take_if(|pods| pods.selector != selector);
        let watched = self
            .pods
            .get_or_insert_with(|| PodWatch::start(&self.cluster, &self.namespace, &selector));
        let mut pods = watched.all().await?;
        let is_rolling = pods.iter().any(|(pod, _)| revision(pod) != revision(&pods[0].0));
        pods.retain(|(pod, _)| !pod.is_terminating());
        let newest = pods.iter().max_by_key(|(pod, _)| &pod.metadata.creation_timestamp);
        self.last_pod = newest.map(|(_, object)| object.clone()).or(self.last_pod.take());
        let pods = pods.into_iter().map(|(pod, _)| pod).collect();
        let replicas = scale.spec.and_then(|spec| spec.replicas).unwrap_or(0).max(0) as u32;
        Ok(TargetState { replicas, version: scale.metadata.resource_version, pods, is_rolling })
    }

    /// Returns false if the target has changed since `state` was read.
    pub async fn scale(&mut self, state: &TargetState, replicas: u32) -> anyhow::Result<bool> {
        self.next = None;
        let patch =
            json!({"metadata": {"resourceVersion": state.version}, "spec": {"replicas": replicas}});
        let (name, patch) = (&self.reference.name, Patch::Merge(patch));
        match self.api.patch_scale(name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            other => other.map(|_| true).map_err(server_message),
        }
    }

    /// Has a ReplicaSet remove the pods with the fewest requests first.
    pub async fn set_deletion_costs(
        &self,
        state: &TargetState,
        pool: &str,
        reports: &[Option<Signals>],
    ) {
        let pools = reports.iter().flatten().flat_map(|signals| &signals.pools);
        let mut in_flight = HashMap::<String, u64>::default();
        for backend in pools.filter(|one| one.name == pool).flat_map(|pool| &pool.backends) {
            if let Ok(url) = backend.name.parse::<BackendUrl>() {
                let total = in_flight.entry(url.host).or_default();
                *total = total.saturating_add(backend.in_flight).min(i32::MAX as u64);
            }
        }
        let api = self.cluster.api::<v1::Pod>(Some(&self.namespace));
        for pod in &state.pods {
            let (meta, cost) =
                (&pod.metadata, in_flight.get(&pod.status.pod_ip).unwrap_or(&0).to_string());
            if meta.annotations.get(DELETION_COST).map_or("0", String::as_str) != cost {
                let patch =
                    Patch::Merge(json!({"metadata": {"annotations": {DELETION_COST: cost}}}));
                if let Err(error) = api.patch(&meta.name, &PatchParams::default(), &patch).await {
                    tracing::warn!(pod = meta.name, %error, "its deletion cost cannot be set");
                }
            }
        }
        tokio::time::sleep(COSTS_SETTLE).await;
    }

    pub async fn next_pod(&mut self, state: &TargetState) -> anyhow::Result<Arc<NextPod>> {
        if let Some((_, kept)) = self.next.as_ref().filter(|(at, _)| at.elapsed() < NEXT_POD_TTL) {
            return Ok(kept.clone());
        }
        let quotas = self.list::<ResourceQuota>(Some(&self.namespace)).await?;
        let next = Arc::new(NextPod {
            pod: self.pod_template().await?,
            quotas,
            existing: state.pods.len() as u32,
        });
        Ok(self.next.insert((Instant::now(), next)).1.clone())
    }

    async fn pod_template(&self) -> anyhow::Result<Option<Value>> {
        let object = self.api.get(&self.reference.name).await.map_err(server_message)?.json;
        let Some(mut pod) = pod_of(&object, &self.namespace) else {
            return Ok(self.last_pod.as_ref().map(|pod| {
                let mut pod = pod.json.clone();
                (pod["spec"]["nodeName"], pod["metadata"]["uid"]) = ("".into(), "".into());
                pod
            }));
        };
        // The API server fills these in before any webhook or the scheduler sees the pod.
        let classes = self.list::<PriorityClass>(None).await?;
        let class = classes.iter().find(|class| match pod["spec"]["priorityClassName"].as_str() {
            Some(name) if !name.is_empty() => class["metadata"]["name"] == name,
            _ => class["globalDefault"] == true,
        });
        if let Some(class) = class {
            let spec = ensure_path(&mut pod, &["spec"]);
            spec["priorityClassName"] = class["metadata"]["name"].clone();
            spec["priority"] = class["value"].as_i64().unwrap_or(0).into();
            spec["preemptionPolicy"] =
                class["preemptionPolicy"].as_str().unwrap_or_default().into();
        }
        Ok(Some(pod))
    }

    /// The name of an HPA that scales the same thing.
    pub async fn conflicting_hpa(&self) -> anyhow::Result<Option<String>> {
        let all = self.list::<HorizontalPodAutoscaler>(Some(&self.namespace)).await?;
        let found = all.iter().find(|hpa| is_same(&hpa["spec"]["scaleTargetRef"], &self.reference));
        Ok(found.and_then(name_of))
    }

    async fn list<K: Resource<DynamicType = ()>>(
        &self,
        namespace: Option<&str>,
    ) -> anyhow::Result<Vec<Value>> {
        let all = self.cluster.api::<K>(namespace).list(&ListParams::default()).await;
        Ok(all.map_err(server_message)?.into_iter().map(|object| object.json).collect())
    }
}

fn is_same(reference: &Value, target: &TargetRef) -> bool {
    reference["kind"] == target.kind && reference["name"] == target.name
}

fn name_of(object: &Value) -> Option<String> {
    object["metadata"]["name"].as_str().map(str::to_owned)
}

/// The name of an older autoscaler with the same target as `own`. Only the oldest may scale it.
pub fn older_duplicate<'a>(
    mut all: impl Iterator<Item = &'a Value>,
    own: &Value,
    spec: &Autoscaler,
) -> Option<String> {
    let age = |object: &Value| {
        ["creationTimestamp", "name"].map(|field| object["metadata"][field].to_string())
    };
    let is_older = |other: &&Value| {
        other["metadata"]["namespace"] == own["metadata"]["namespace"]
            && is_same(&other["spec"]["targetRef"], &spec.target_ref)
            && other["spec"]["recommendOnly"] != true
            && age(other) < age(own)
    };
    all.find(is_older).filter(|_| !spec.recommend_only).and_then(name_of)
}
