//! The pod queue. The leader takes our scheduling gate off held pods as room appears, and says on
//! the others why they wait. While nothing changes, it writes nothing.

mod plan;
mod stranded;
#[cfg(test)]
mod tests;
mod turns;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use k8s_openapi::api::core::v1;
use kube::api::{ApiResource, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use self::plan::{Plan, plan, release_patch};
use crate::inventory::HeldPod;
use crate::inventory::pod::{GATE, HELD_REASON};
use crate::kube::{Cluster, Object, events, reservations};

const INTERVAL: Duration = Duration::from_millis(100);
/// A pass locks the inventory, so after a long one the queue rests this many times as long.
const REST: u32 = 4;
/// How soon a write is tried again on a pod that has not changed since the last.
const RETRY: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(12);
/// The most reasons and Events that one round writes, so that they do not delay releases.
const MAX_NOTICES: usize = 8;
const LIST_PAGE: u32 = 500;

struct Queue {
    cluster: Arc<Cluster>,
    /// By UID: the version of each pod that was written to lately, and when.
    released: HashMap<String, (String, Instant)>,
    annotated: HashMap<String, (String, Instant)>,
    /// By workload: the reason in its last Event.
    announced: HashMap<String, Arc<str>>,
}

fn is_due(written: &HashMap<String, (String, Instant)>, held: &HeldPod) -> bool {
    let meta = &held.pod.metadata;
    written.get(&meta.uid).is_none_or(|(version, _)| *version != meta.resource_version)
}

/// Returns false if the pod has changed or gone since the patch was made.
async fn patch_pod(
    client: &Client,
    namespace: &str,
    name: &str,
    patch: &Value,
) -> anyhow::Result<bool> {
    let pods = Api::<Object>::namespaced_with(
        client.clone(),
        namespace,
        &ApiResource::erase::<v1::Pod>(&()),
    );
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    match tokio::time::timeout(WRITE_TIMEOUT, pods.patch(name, &params, &patch)).await? {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
        other => Ok(other.map(|_| true)?),
    }
}

pub async fn run(cluster: Arc<Cluster>) {
    tokio::join!(stranded::run(&cluster), release(cluster.clone()));
}

async fn release(cluster: Arc<Cluster>) {
    let (released, annotated, announced) = Default::default();
    let mut queue = Queue { cluster, released, annotated, announced };
    loop {
        let is_idle =
            !queue.cluster.is_leader() || queue.cluster.cache.read().inventory.held.is_empty();
        let rest = match is_idle {
            true => {
                queue.announced.clear();
                INTERVAL
            }
            false => queue.round().await.unwrap_or_else(|error| {
                tracing::warn!(error = format!("{error:#}"), "held pods cannot be released");
                10 * INTERVAL
            }),
        };
        tokio::time::sleep(rest).await;
    }
}

impl Queue {
    /// Returns how long to wait before the next round.
    async fn round(&mut self) -> anyhow::Result<Duration> {
        for written in [&mut self.released, &mut self.annotated] {
            written.retain(|_, (_, at)| at.elapsed() < RETRY);
        }
        let (cluster, mut took) = (&self.cluster, Duration::ZERO);
        let registration = cluster.cache.read().registration.clone();
        let is_judged =
            |namespace: &str| !cluster.is_exempt(namespace) && registration.covers(namespace);
        let planned = reservations::reserve(cluster, false, |context| {
            let began = Instant::now();
            let planned = plan(context, is_judged, |held| is_due(&self.released, held));
            took = began.elapsed();
            planned
        });
        let Plan { releases, waits } = planned.await?;
        for (held, patch) in &releases {
            let meta = &held.pod.metadata;
            self.released.insert(meta.uid.clone(), (meta.resource_version.clone(), Instant::now()));
            let (namespace, pod) = (&meta.namespace, &meta.name);
            match patch_pod(&cluster.client, namespace, pod, patch).await {
                Ok(true) => tracing::debug!(namespace, pod, "released"),
                Ok(false) => {}
                Err(error) => tracing::warn!(namespace, pod, %error, "it cannot be released"),
            }
        }
        if !releases.is_empty() {
            return Ok(took);
        }
        self.announce(&waits).await;
        self.annotate(&waits).await;
        Ok(INTERVAL.max(REST * took))
    }

    /// Writes an Event on each workload whose first held pod has a new reason.
    async fn announce(&mut self, waits: &[(Arc<HeldPod>, Arc<str>)]) {
        let mut firsts = HashMap::default();
        for (held, reason) in waits {
            firsts.entry(held.workload.as_str()).or_insert((held, reason));
        }
        self.announced.retain(|workload, reason| {
            firsts.get(workload.as_str()).is_some_and(|first| first.1 == reason)
        });
        firsts.retain(|workload, _| !self.announced.contains_key(*workload));
        for (workload, (held, reason)) in firsts.into_iter().take(MAX_NOTICES) {
            self.announced.insert(workload.to_owned(), reason.clone());
            let (subject, message) =
                (self.subject(held), format!("pod {} is held: {reason}", held.pod.metadata.name));
            let recorded =
                events::record(&self.cluster.client, &subject, true, "PodsHeld", &message);
            if let Err(error) =
                tokio::time::timeout(WRITE_TIMEOUT, recorded).await.map_err(Into::into).flatten()
            {
                tracing::warn!(workload, %error, "its Event cannot be written");
            }
        }
    }

    /// The object that the user made: a pod's Deployment, or else its controller, or else the pod.
    fn subject(&self, held: &HeldPod) -> Value {
        let (pod, cache) = (&held.pod, self.cluster.cache.read());
        let watched =
            cache.inventory.workloads.get(&held.workload).and_then(|one| one.uid.as_deref());
        let (version, kind, name, uid) = match (watched.zip(pod.owner_kind()), pod.controller()) {
            (Some((uid, kind)), _) => ("apps/v1", kind, pod.workload(), uid),
            (None, Some(owner)) => (&*owner.api_version, &*owner.kind, &*owner.name, &*owner.uid),
            (None, None) => ("v1", "Pod", &*pod.metadata.name, &*pod.metadata.uid),
        };
        json!({"apiVersion": version, "kind": kind, "namespace": pod.metadata.namespace, "name": name, "uid": uid})
    }

    async fn annotate(&mut self, waits: &[(Arc<HeldPod>, Arc<str>)]) {
        let outdated = waits.iter().filter(|(held, reason)| {
            held.reason() != Some(reason) && is_due(&self.annotated, held)
        });
        for (held, reason) in outdated.take(MAX_NOTICES).collect::<Vec<_>>() {
            let (meta, version) = (&held.pod.metadata, &held.pod.metadata.resource_version);
            self.annotated.insert(meta.uid.clone(), (version.clone(), Instant::now()));
            let patch = json!({"metadata": {"resourceVersion": version, "annotations": {HELD_REASON: reason}}});
            if let Err(error) =
                patch_pod(&self.cluster.client, &meta.namespace, &meta.name, &patch).await
            {
                tracing::warn!(namespace = meta.namespace, pod = meta.name, %error, "its reason cannot be written");
            }
        }
    }
}

/// Takes our gate off every pod in the cluster, for when no controller is left to. Returns how many.
pub async fn release_all() -> anyhow::Result<usize> {
    let client = crate::kube::client().await?;
    let pods = Api::<Object>::all_with(client.clone(), &ApiResource::erase::<v1::Pod>(&()));
    let first_page = || ListParams::default().fields("spec.nodeName=").limit(LIST_PAGE);
    let (mut page, mut count, mut has_missed) = (first_page(), 0, false);
    loop {
        let list = pods.list(&page).await?;
        for Object { json: pod, .. } in &list.items {
            let gates = pod["spec"]["schedulingGates"].as_array().into_iter().flatten();
            let (ours, others): (Vec<_>, _) = gates.partition(|gate| gate["name"] == GATE);
            let [namespace, name, version] = ["namespace", "name", "resourceVersion"]
                .map(|field| pod["metadata"][field].as_str().unwrap_or_default());
            if !ours.is_empty() {
                let is_released = patch_pod(
                    &client,
                    namespace,
                    name,
                    &release_patch(&json!({}), version, others),
                )
                .await?;
                (count, has_missed) =
                    (count + usize::from(is_released), has_missed || !is_released);
            }
        }
        page = match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => first_page().continue_token(&token),
            None if std::mem::take(&mut has_missed) => first_page(),
            None => return Ok(count),
        };
    }
}
