//! Feeds the inventory from watches.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use foldhash::HashSet;
use futures_util::StreamExt;
use kube::Api;
use kube::api::{ApiResource, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::task::JoinSet;

use super::{Cluster, Object, policies};
use crate::inventory::{Inventory, Kind};

const RETRY: Duration = Duration::from_secs(2);
/// How soon a kind that the cluster does not serve is looked for again.
const UNSERVED_RETRY: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(50);
/// The ticks between two calls of [`Inventory::expire`].
const EXPIRY_TICKS: u64 = 100;

pub enum WatchEvent {
    Applied(Value),
    Deleted(Value),
    /// A listing is complete, and held the objects with these keys.
    Listed(HashSet<String>),
    Failed,
}

/// Lists, then watches, for ever. A kind that is not served counts as having no objects.
pub async fn watch(
    cluster: &Cluster,
    name: &'static str,
    api: Api<Object>,
    key: impl Fn(&Value) -> String,
    mut on_event: impl FnMut(WatchEvent),
) {
    let (mut events, mut listed) =
        (pin!(watcher::watcher(api, watcher::Config::default())), HashSet::default());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                listed.insert(key(&object.json));
                on_event(WatchEvent::Applied(object.json));
            }
            Ok(Event::InitDone) => on_event(WatchEvent::Listed(std::mem::take(&mut listed))),
            Ok(Event::Apply(object)) => on_event(WatchEvent::Applied(object.json)),
            Ok(Event::Delete(object)) => on_event(WatchEvent::Deleted(object.json)),
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                if status.code == 404 =>
            {
                on_event(WatchEvent::Listed(HashSet::default()));
                tokio::time::sleep(UNSERVED_RETRY).await;
            }
            // The resource version has expired. The watcher lists again by itself.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => {
                cluster.cache.write().fail(name);
                tracing::warn!(kind = name, %error, "a watch failed");
                on_event(WatchEvent::Failed);
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

/// What counts as a GPU is set by the policies, so the inventory is read anew when that changes.
pub async fn sync_inventory(cluster: Arc<Cluster>) {
    let settings = || {
        let cache = cluster.cache.read();
        (!cache.unsynced.contains(policies::SYNC_NAME))
            .then(|| Inventory::settings_of(&cache.policies))
    };
    let (mut current, mut watches) = (None, JoinSet::new());
    for tick in 0u64.. {
        tokio::time::sleep(TICK).await;
        let Some(wanted) = settings().filter(|wanted| Some(wanted) != current.as_ref()) else {
            let inventory = &mut cluster.cache.write().inventory;
            inventory.recount_pods(Utc::now());
            if tick.is_multiple_of(EXPIRY_TICKS) {
                inventory.expire(Utc::now());
            }
            continue;
        };
        watches.shutdown().await;
        {
            let mut cache = cluster.cache.write();
            cache.inventory.restart(wanted.clone());
            cache.unsynced.extend(Kind::ALL.map(Kind::name));
        }
        current = Some(wanted);
        for kind in Kind::ALL {
            watches.spawn(feed(cluster.clone(), kind));
            while cluster.cache.read().unsynced.contains(kind.name()) {
                tokio::time::sleep(TICK).await;
            }
        }
    }
}

async fn feed(cluster: Arc<Cluster>, kind: Kind) {
    // A pod that is deleted while its watch fails is charged only until the failure began.
    let (name, mut failing_since) = (kind.name(), None::<DateTime<Utc>>);
    let on_event = |event| {
        let (mut cache, now) = (cluster.cache.write(), Utc::now());
        match event {
            WatchEvent::Applied(object) => {
                if let Err(error) = cache.inventory.apply(now, kind, &object) {
                    tracing::warn!(
                        kind = name,
                        key = kind.key(&object),
                        error,
                        "it cannot be counted"
                    );
                }
            }
            WatchEvent::Deleted(object) => {
                // Deletions come only from a watch that has resumed.
                failing_since = None;
                cache.inventory.remove(now, kind, &kind.key(&object));
            }
            WatchEvent::Failed => _ = failing_since.get_or_insert(now),
            WatchEvent::Listed(keys) => {
                cache.inventory.retain(failing_since.take().unwrap_or(now), kind, &keys);
                cache.unsynced.remove(name);
            }
        }
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group(), "v1", name));
    let api = Api::all_with(cluster.client.clone(), &resource);
    watch(&cluster, name, api, |object| kind.key(object), on_event).await;
}
