//! The workload that is scaled: its scale subresource, its pods, and what a new one would look like.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::autoscaler::{Autoscaler, TargetRef};
use anyhow::Context;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{self, ResourceQuota};
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::GroupVersion;
use serde_json::{Value, json};

use super::replicas::{Replicas, with_workers};
use super::server_message;
use super::template::{self, Member, Template};
use super::watched::Watched;
use crate::inventory::Pod;
use crate::kube::{Cluster, Object};

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Lets the workload's controller see the new pod deletion costs before it sees the new count.
const COSTS_SETTLE: Duration = Duration::from_millis(250);
/// How often a [`Template`] is asked for again while the target lacks replicas, and otherwise. It
/// also is whenever the target changes.
const TEMPLATE_TTL_WHEN_SHORT: Duration = Duration::from_secs(30);
const TEMPLATE_TTL: Duration = Duration::from_secs(600);

pub struct Target {
    cluster: Arc<Cluster>,
    namespace: String,
    reference: TargetRef,
    api: Api<Object>,
    pods: Option<Watched>,
    quotas: Watched,
    /// The pods that it last had, newest first. They stand in for a template or a dry run.
    last_pods: Vec<Arc<Object>>,
    /// The pods that it declares, and the version of the target that they were read from.
    declared: (Vec<Member>, Option<String>),
    template: Option<(Instant, Arc<Template>)>,
}

/// The target at one moment.
pub struct TargetState {
    pub replicas: u32,
    version: Option<String>,
    pub pods: Vec<Pod>,
    /// Its namespace's ResourceQuotas.
    pub quotas: Vec<Arc<Object>>,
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
            quotas: Watched::start::<ResourceQuota>(cluster, namespace, ""),
            last_pods: Vec::new(),
            declared: (Vec::new(), None),
            template: None,
        })
    }

    pub async fn read(&mut self) -> anyhow::Result<TargetState> {
        let scale = self.api.get_scale(&self.reference.name).await.map_err(server_message)?;
        let selector =
            scale.status.and_then(|status| status.selector).filter(|text| !text.is_empty());
        let selector = with_workers(
            &selector.context("its scale subresource gives no selector for its pods")?,
        );
        self.pods.take_if(|pods| pods.selector != selector);
        let start = || Watched::start::<v1::Pod>(&self.cluster, &self.namespace, &selector);
        let mut pods = self.pods.get_or_insert_with(start).pods().await?;
        pods.sort_by(|a, b| b.0.metadata.creation_timestamp.cmp(&a.0.metadata.creation_timestamp));
        if !pods.is_empty() {
            self.last_pods = pods.iter().map(|(_, object)| object.clone()).collect();
        }
        Ok(TargetState {
            replicas: scale.spec.and_then(|spec| spec.replicas).unwrap_or(0).max(0) as u32,
            version: scale.metadata.resource_version,
            pods: pods.into_iter().map(|(pod, _)| pod).collect(),
            quotas: self.quotas.all().await?,
        })
    }

    pub async fn template(
        &mut self,
        state: &TargetState,
        is_short: bool,
    ) -> anyhow::Result<Arc<Template>> {
        if self.declared.1 != state.version {
            let workload = self.api.get(&self.reference.name).await.map_err(server_message)?.json;
            let declared = template::declared(&workload, &self.namespace);
            self.template.take_if(|_| declared != self.declared.0);
            self.declared = (declared, state.version.clone());
        }
        if self.declared.0.is_empty() {
            return Ok(Template::like(self.last_pods.first().map(|pod| &pod.json)).into());
        }
        let ttl = if is_short { TEMPLATE_TTL_WHEN_SHORT } else { TEMPLATE_TTL };
        if let Some((_, kept)) = self.template.as_ref().filter(|(at, _)| at.elapsed() < ttl) {
            return Ok(kept.clone());
        }
        let earlier = self.template.as_ref().map(|(_, template)| &**template);
        let template =
            Template::admit(&self.cluster, &self.declared.0, earlier, &self.last_pods).await?;
        if let Some(error) = template.fault() {
            let (namespace, target) = (&self.namespace, &self.reference.name);
            tracing::warn!(
                namespace,
                target,
                error,
                "a dry run of its pod failed, so the pod is estimated"
            );
        }
        Ok(self.template.insert((Instant::now(), template.into())).1.clone())
    }

    /// Returns false if the target has changed since `state` was read.
    pub async fn scale(&self, state: &TargetState, replicas: u32) -> anyhow::Result<bool> {
        let patch =
            json!({"metadata": {"resourceVersion": state.version}, "spec": {"replicas": replicas}});
        let (name, patch) = (&self.reference.name, Patch::Merge(patch));
        match self.api.patch_scale(name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            other => other.map(|_| true).map_err(server_message),
        }
    }

    /// Has a ReplicaSet remove the `chosen` replicas first, and then those with the fewest requests.
    pub async fn set_deletion_costs(&self, replicas: &Replicas, chosen: &[usize]) {
        let api = self.cluster.api::<v1::Pod>(Some(&self.namespace));
        for (at, replica) in replicas.all.iter().enumerate() {
            let cost =
                if chosen.contains(&at) { "-1".to_owned() } else { replica.in_flight.to_string() };
            for meta in replica.pods.iter().map(|pod| &pod.metadata) {
                if meta.annotations.get(DELETION_COST).map_or("0", String::as_str) != cost {
                    let patch =
                        Patch::Merge(json!({"metadata": {"annotations": {DELETION_COST: cost}}}));
                    if let Err(error) = api.patch(&meta.name, &PatchParams::default(), &patch).await
                    {
                        tracing::warn!(pod = meta.name, %error, "its deletion cost cannot be set");
                    }
                }
            }
        }
        tokio::time::sleep(COSTS_SETTLE).await;
    }

    /// The name of an HPA that scales the same thing.
    pub async fn conflicting_hpa(&self) -> anyhow::Result<Option<String>> {
        let api = self.cluster.api::<HorizontalPodAutoscaler>(Some(&self.namespace));
        let all = api.list(&ListParams::default()).await.map_err(server_message)?;
        let found =
            all.iter().find(|hpa| is_same(&hpa.json["spec"]["scaleTargetRef"], &self.reference));
        Ok(found.and_then(|hpa| name_of(&hpa.json)))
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
