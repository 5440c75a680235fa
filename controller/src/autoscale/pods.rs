//! The pods that a selector matches, kept by a watch.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio_util::task::AbortOnDropHandle;

const FIRST_LIST: Duration = Duration::from_secs(3);

pub struct Pods {
    pub selector: String,
    store: Store<Pod>,
    _watch: AbortOnDropHandle<()>,
}

impl Pods {
    pub fn watch(client: &Client, namespace: &str, selector: &str) -> Self {
        let (store, writer) = reflector::store();
        let selection = watcher::Config::default().labels(selector);
        let events =
            watcher(Api::namespaced(client.clone(), namespace), selection).default_backoff();
        let events =
            events.modify(|pod: &mut Pod| pod.metadata.managed_fields = None).reflect(writer);
        let watch = tokio::spawn(events.for_each(async |event| {
            if let Err(error) = event {
                tracing::warn!(%error, "watching pods failed");
            }
        }));
        Self { selector: selector.to_owned(), store, _watch: AbortOnDropHandle::new(watch) }
    }

    /// Those that have not ended.
    pub async fn all(&self) -> anyhow::Result<Vec<Arc<Pod>>> {
        let listed = tokio::time::timeout(FIRST_LIST, self.store.wait_until_ready()).await;
        listed.map_err(|_| anyhow!("the pods with `{}` cannot be listed", self.selector))??;
        let has_ended = |pod: &Pod| {
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            matches!(phase, Some("Succeeded" | "Failed"))
        };
        Ok(self.store.state().into_iter().filter(|pod| !has_ended(pod)).collect())
    }
}

fn condition(pod: &Pod, kind: &str) -> Option<bool> {
    let mut all = pod.status.as_ref()?.conditions.iter().flatten();
    all.find(|condition| condition.type_ == kind).map(|condition| condition.status == "True")
}

pub fn is_leaving(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready") == Some(true) && !is_leaving(pod)
}

/// The scheduler has found no node for it, and is not making room on one.
pub fn is_unschedulable(pod: &Pod) -> bool {
    let is_nominated =
        pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
    condition(pod, "PodScheduled") == Some(false) && !is_nominated
}

/// Which template of a Deployment or a StatefulSet it was made from.
pub fn revision(pod: &Pod) -> Option<&String> {
    let labels = pod.metadata.labels.as_ref()?;
    labels.get("pod-template-hash").or(labels.get("controller-revision-hash"))
}

pub fn address(pod: &Pod) -> Option<IpAddr> {
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}
