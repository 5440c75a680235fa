//! Feeds the inventory from watches.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::resource::{GROUP, Spec, VERSION};
use chrono::Utc;
use foldhash::HashSet;
use futures_util::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::task::JoinSet;

use super::policies;
use crate::inventory::{Inventory, Kind};
use crate::state::Controller;

const RETRY: Duration = Duration::from_secs(2);
/// How soon a kind that the cluster does not serve is looked for again.
const UNSERVED_RETRY: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(50);

pub enum Change {
    Applied(Value),
    Deleted(Value),
    /// A listing is complete, and held the objects with these keys.
    Listed(HashSet<String>),
}

/// One of our own resources, in a namespace or in all.
pub fn own_api<S: Spec>(controller: &Controller, namespace: Option<&str>) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk(GROUP, VERSION, S::KIND);
    let (client, resource) =
        (controller.client.clone(), ApiResource::from_gvk_with_plural(&kind, S::PLURAL));
    match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    }
}

/// Lists, then watches, for ever. A kind that is not served counts as having no objects.
pub async fn follow(
    controller: &Controller,
    api: Api<DynamicObject>,
    key: impl Fn(&Value) -> String,
    mut hear: impl FnMut(Change),
) {
    let (mut events, mut listed) =
        (pin!(watcher::watcher(api, watcher::Config::default())), HashSet::default());
    let json = |object| serde_json::to_value(object).unwrap_or_default();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                let object = json(object);
                listed.insert(key(&object));
                hear(Change::Applied(object));
            }
            Ok(Event::InitDone) => hear(Change::Listed(std::mem::take(&mut listed))),
            Ok(Event::Apply(object)) => hear(Change::Applied(json(object))),
            Ok(Event::Delete(object)) => hear(Change::Deleted(json(object))),
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                if status.code == 404 =>
            {
                hear(Change::Listed(HashSet::default()));
                tokio::time::sleep(UNSERVED_RETRY).await;
            }
            // Its place in history has expired, and it lists afresh.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => {
                tracing::warn!(%error, "a watch failed");
                *controller.last_watch_error.lock() = Some(Instant::now());
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

/// What counts as a GPU is set by the policies, so the inventory is read anew when that changes.
pub async fn keep_inventory(controller: Arc<Controller>) {
    let settings = || {
        let view = controller.view.read();
        (!view.awaited.contains(policies::AWAITED)).then(|| Inventory::settings_of(&view.policies))
    };
    let (mut current, mut watches) = (None, JoinSet::new());
    loop {
        tokio::time::sleep(TICK).await;
        let Some(wanted) = settings().filter(|wanted| Some(wanted) != current.as_ref()) else {
            controller.view.write().inventory.settle();
            continue;
        };
        watches.shutdown().await;
        {
            let mut view = controller.view.write();
            view.inventory = Inventory::new(wanted.clone());
            view.awaited.extend(Kind::ALL.map(|(_, name)| name));
        }
        current = Some(wanted);
        for (kind, name) in Kind::ALL {
            watches.spawn(feed(controller.clone(), kind, name));
            while controller.view.read().awaited.contains(name) {
                tokio::time::sleep(TICK).await;
            }
        }
    }
}

async fn feed(controller: Arc<Controller>, kind: Kind, name: &'static str) {
    let group = if matches!(kind, Kind::Node | Kind::Pod) { "" } else { "resource.k8s.io" };
    let hear = |change| {
        let (mut view, now) = (controller.view.write(), Utc::now());
        match change {
            Change::Applied(object) => view.inventory.apply(now, kind, &object),
            Change::Deleted(object) => view.inventory.remove(now, kind, &kind.key(&object)),
            Change::Listed(keys) => {
                view.inventory.retain(now, kind, &keys);
                view.awaited.remove(name);
            }
        }
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", name));
    follow(
        &controller,
        Api::all_with(controller.client.clone(), &resource),
        |object| kind.key(object),
        hear,
    )
    .await;
}
