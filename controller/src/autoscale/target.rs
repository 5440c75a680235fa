//! The thing that is scaled: its scale subresource, its pods, and what a new one would look like.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_admission::Signals;
use anteroom_config::BackendUrl;
use anteroom_config::autoscaler::{Autoscaler, TargetRef};
use anyhow::{Context, anyhow};
use foldhash::HashMap;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::{DynamicObject, ListParams, Patch, PatchParams};
use kube::core::GroupVersion;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::pods::{self, Pods};
use crate::judge::pod_of;
use crate::mutate::place;

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Lets the workload's controller see the new costs before it sees the new count.
const COSTS_SETTLE: Duration = Duration::from_millis(250);
/// How long what is read only in order to grow is kept, while that is blocked.
const PROSPECT_LIFE: Duration = Duration::from_secs(10);

/// An API error as the server worded it.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}

pub struct Target {
    client: Client,
    namespace: String,
    reference: TargetRef,
    api: Api<DynamicObject>,
    pods: Option<Pods>,
    /// Stands in for a template where the target has none at the usual place.
    last_pod: Option<Arc<Pod>>,
    prospect: Option<(Instant, Arc<Prospect>)>,
}

/// The target at one moment.
pub struct State {
    /// Whether its pods are of more than one template.
    pub is_rolling: bool,
    pub replicas: u32,
    version: Option<String>,
    /// Those that are not on their way out.
    pub pods: Vec<Arc<Pod>>,
}

/// What one more pod would be, and what it would be counted against.
pub struct Prospect {
    pub pod: Option<Value>,
    pub quotas: Vec<Value>,
    /// The pods that the target had by then.
    pub existing: u32,
}

impl Target {
    pub async fn find(
        client: &Client,
        namespace: &str,
        reference: &TargetRef,
    ) -> anyhow::Result<Self> {
        let kind = reference.api_version.parse::<GroupVersion>()?.with_kind(&reference.kind);
        let found = kube::discovery::pinned_kind(client, &kind).await.map_err(plain);
        let (resource, _) =
            found.with_context(|| format!("{} of {}", kind.kind, reference.api_version))?;
        Ok(Self {
            client: client.clone(),
            namespace: namespace.to_owned(),
            reference: reference.clone(),
            api: Api::namespaced_with(client.clone(), namespace, &resource),
            pods: None,
            last_pod: None,
            prospect: None,
        })
    }

    pub async fn read(&mut self) -> anyhow::Result<State> {
        let scale = self.api.get_scale(&self.reference.name).await.map_err(plain)?;
        let selector =
            scale.status.and_then(|status| status.selector).filter(|text| !text.is_empty());
        let selector = selector.context("its scale subresource gives no selector for its pods")?;
        self.pods.take_if(|pods| pods.selector != selector);
        let watched =
            self.pods.get_or_insert_with(|| Pods::watch(&self.client, &self.namespace, &selector));
        let mut pods = watched.all().await?;
        let is_rolling = pods.iter().any(|pod| pods::revision(pod) != pods::revision(&pods[0]));
        pods.retain(|pod| !pods::is_leaving(pod));
        let newest = pods.iter().max_by_key(|pod| &pod.metadata.creation_timestamp);
        self.last_pod = newest.cloned().or(self.last_pod.take());
        let replicas = scale.spec.and_then(|spec| spec.replicas).unwrap_or(0).max(0) as u32;
        Ok(State { replicas, version: scale.metadata.resource_version, pods, is_rolling })
    }

    /// Returns false if the target has changed since `state` was read.
    pub async fn scale(&mut self, state: &State, replicas: u32) -> anyhow::Result<bool> {
        self.prospect = None;
        let patch =
            json!({"metadata": {"resourceVersion": state.version}, "spec": {"replicas": replicas}});
        match self
            .api
            .patch_scale(&self.reference.name, &PatchParams::default(), &Patch::Merge(patch))
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            other => other.map(|_| true).map_err(plain),
        }
    }

    /// Has a ReplicaSet remove the pods with the fewest requests first.
    pub async fn rank_for_removal(&self, state: &State, pool: &str, reports: &[Option<Signals>]) {
        let pools = reports.iter().flatten().flat_map(|signals| &signals.pools);
        let mut in_flight = HashMap::<String, u64>::default();
        for backend in pools.filter(|one| one.name == pool).flat_map(|pool| &pool.backends) {
            if let Ok(url) = backend.name.parse::<BackendUrl>() {
                let total = in_flight.entry(url.host).or_default();
                *total = total.saturating_add(backend.in_flight).min(i32::MAX as u64);
            }
        }
        let api = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        for pod in &state.pods {
            let busy = pods::address(pod).and_then(|address| in_flight.get(&address.to_string()));
            let cost = busy.unwrap_or(&0).to_string();
            if pod.annotations().get(DELETION_COST).map_or("0", String::as_str) != cost {
                let patch =
                    Patch::Merge(json!({"metadata": {"annotations": {DELETION_COST: cost}}}));
                if let Err(error) =
                    api.patch(&pod.name_any(), &PatchParams::default(), &patch).await
                {
                    tracing::warn!(pod = pod.name_any(), %error, "its deletion cost cannot be set");
                }
            }
        }
        tokio::time::sleep(COSTS_SETTLE).await;
    }

    pub async fn prospect(&mut self, state: &State) -> anyhow::Result<Arc<Prospect>> {
        if let Some((_, kept)) =
            self.prospect.as_ref().filter(|(at, _)| at.elapsed() < PROSPECT_LIFE)
        {
            return Ok(kept.clone());
        }
        let quotas = Api::<ResourceQuota>::namespaced(self.client.clone(), &self.namespace);
        let quotas = quotas.list(&ListParams::default()).await.map_err(plain)?;
        let prospect = Arc::new(Prospect {
            pod: self.next_pod().await?,
            quotas: quotas.iter().map(|quota| json!(quota)).collect(),
            existing: state.pods.len() as u32,
        });
        Ok(self.prospect.insert((Instant::now(), prospect)).1.clone())
    }

    async fn next_pod(&self) -> anyhow::Result<Option<Value>> {
        let object = json!(self.api.get(&self.reference.name).await.map_err(plain)?);
        let Some(mut pod) = pod_of(&object, &self.namespace) else {
            return Ok(self.last_pod.as_ref().map(|pod| {
                let mut pod = json!(pod);
                (pod["spec"]["nodeName"], pod["metadata"]["uid"]) = ("".into(), "".into());
                pod
            }));
        };
        // The API server fills these in before any webhook or the scheduler sees the pod.
        let classes = Api::<PriorityClass>::all(self.client.clone())
            .list(&ListParams::default())
            .await
            .map_err(plain)?;
        let class = classes.iter().find(|class| match pod["spec"]["priorityClassName"].as_str() {
            Some(name) if !name.is_empty() => class.name_any() == name,
            _ => class.global_default == Some(true),
        });
        if let Some(class) = class {
            let spec = place(&mut pod, &["spec"]);
            spec["priorityClassName"] = class.name_any().into();
            spec["priority"] = class.value.into();
            spec["preemptionPolicy"] = class.preemption_policy.clone().unwrap_or_default().into();
        }
        Ok(Some(pod))
    }

    /// The name of an HPA that scales the same thing.
    pub async fn rival_hpa(&self) -> anyhow::Result<Option<String>> {
        let api = Api::<HorizontalPodAutoscaler>::namespaced(self.client.clone(), &self.namespace);
        let all = api.list(&ListParams::default()).await.map_err(plain)?;
        let is_rival = |hpa: &&HorizontalPodAutoscaler| {
            let target = &json!(hpa)["spec"]["scaleTargetRef"];
            target["kind"] == self.reference.kind && target["name"] == self.reference.name
        };
        Ok(all.iter().find(is_rival).map(ResourceExt::name_any))
    }
}

/// The name of an older autoscaler that scales the same thing as `own`, which then must not.
pub fn elder<'a>(
    mut all: impl Iterator<Item = &'a Value>,
    own: &Value,
    spec: &Autoscaler,
) -> Option<String> {
    let age = |object: &Value| {
        ["creationTimestamp", "name"].map(|field| object["metadata"][field].to_string())
    };
    let is_elder = |other: &&Value| {
        let target = &other["spec"]["targetRef"];
        other["metadata"]["namespace"] == own["metadata"]["namespace"]
            && target["kind"] == spec.target_ref.kind
            && target["name"] == spec.target_ref.name
            && other["spec"]["recommendOnly"] != true
            && age(other) < age(own)
    };
    all.find(is_elder).filter(|_| !spec.recommend_only)?["metadata"]["name"]
        .as_str()
        .map(str::to_owned)
}
