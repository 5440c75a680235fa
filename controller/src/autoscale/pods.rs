//! The pods that match a label selector, kept current by a watch.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1;
use kube::api::ApiResource;
use kube::runtime::reflector::{Store, store::Writer};
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use crate::inventory::Pod;
use crate::kube::{Cluster, Object};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct PodWatch {
    pub selector: String,
    store: Store<Object>,
    _task: AbortOnDropHandle<()>,
}

impl PodWatch {
    pub fn start(cluster: &Cluster, namespace: &str, selector: &str) -> Self {
        let writer = Writer::new(ApiResource::erase::<v1::Pod>(&()));
        let (store, selection) = (writer.as_reader(), watcher::Config::default().labels(selector));
        let events = watcher(cluster.api::<v1::Pod>(Some(namespace)), selection).default_backoff();
        let task = tokio::spawn(events.reflect(writer).for_each(async |event| {
            if let Err(error) = event {
                tracing::warn!(%error, "watching pods failed");
            }
        }));
        Self { selector: selector.to_owned(), store, _task: AbortOnDropHandle::new(task) }
    }

    /// The pods that have not ended, each with the object that it was read from.
    pub async fn all(&self) -> anyhow::Result<Vec<(Pod, Arc<Object>)>> {
        let listed = tokio::time::timeout(FIRST_LIST_TIMEOUT, self.store.wait_until_ready()).await;
        listed.map_err(|_| anyhow!("the pods with `{}` cannot be listed", self.selector))??;
        let read = |object: Arc<Object>| Some((Pod::read(&object.json).ok()?, object));
        let pods = self.store.state().into_iter().filter_map(read);
        Ok(pods.filter(|(pod, _)| !pod.has_ended()).collect())
    }
}
