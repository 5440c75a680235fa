//! Some objects of one namespace, kept current by a watch.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::StreamExt;
use kube::Resource;
use kube::api::ApiResource;
use kube::runtime::reflector::{Store, store::Writer};
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use crate::inventory::Pod;
use crate::kube::{Cluster, Object};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Watched {
    /// Of labels. An empty one selects all.
    pub selector: String,
    plural: String,
    store: Store<Object>,
    _task: AbortOnDropHandle<()>,
}

impl Watched {
    pub fn start<K: Resource<DynamicType = ()>>(
        cluster: &Cluster,
        namespace: &str,
        selector: &str,
    ) -> Self {
        let (writer, plural) = (Writer::new(ApiResource::erase::<K>(&())), K::plural(&()));
        let (store, selection) = (writer.as_reader(), watcher::Config::default().labels(selector));
        let events = watcher(cluster.api::<K>(Some(namespace)), selection).default_backoff();
        let task = tokio::spawn(events.reflect(writer).for_each(async |event| {
            if let Err(error) = event {
                tracing::warn!(%error, "an autoscaler's watch failed");
            }
        }));
        Self {
            selector: selector.to_owned(),
            plural: plural.into(),
            store,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub async fn all(&self) -> anyhow::Result<Vec<Arc<Object>>> {
        let listed = tokio::time::timeout(FIRST_LIST_TIMEOUT, self.store.wait_until_ready()).await;
        listed.map_err(|_| match self.selector.as_str() {
            "" => anyhow!("the {} cannot be listed", self.plural),
            selector => anyhow!("the {} with `{selector}` cannot be listed", self.plural),
        })??;
        Ok(self.store.state())
    }

    /// The pods that have not ended, each with the object that it was read from.
    pub async fn pods(&self) -> anyhow::Result<Vec<(Pod, Arc<Object>)>> {
        let read = |object: Arc<Object>| Some((Pod::read(&object.json).ok()?, object));
        Ok(self
            .all()
            .await?
            .into_iter()
            .filter_map(read)
            .filter(|(pod, _)| !pod.has_ended())
            .collect())
    }
}
