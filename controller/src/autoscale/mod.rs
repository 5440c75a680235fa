//! The autoscaler, on the replica that leads.
//!
//! Each `InferenceAutoscaler` has a worker, which once a second reads its gateways and its target,
//! and requests the replicas that it needs. The arbiter answers all requests together, from the
//! GPUs and quotas that exist, and each worker then scales its own target.

mod arbiter;
mod gateways;
mod limited;
mod quota;
mod replicas;
mod status;
mod supply;
mod target;
mod template;
mod watched;
mod worker;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::autoscaler::InferenceAutoscaler;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use self::arbiter::Arbiter;
pub use self::gateways::OwnGateways;
use crate::inventory::Kind;
use crate::kube::Cluster;
use crate::kube::fetch::Fetcher;
use crate::kube::watch::{WatchEvent, watch};

const SUPERVISE: Duration = Duration::from_millis(200);

/// What the workers share.
struct Shared {
    cluster: Arc<Cluster>,
    gateways: Option<OwnGateways>,
    /// For the gateways that an autoscaler names.
    fetcher: Fetcher,
    arbiter: Arbiter,
}

/// An API error as the server worded it.
fn server_message(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => other.into(),
    }
}

/// Every replica watches the autoscalers, so that any replica can show their status.
pub async fn run(cluster: Arc<Cluster>, gateways: Option<OwnGateways>, fetcher: Fetcher) {
    let key = |object: &Value| Kind::Claim.key(object);
    let on_event = |event| {
        let all = &mut cluster.cache.write().autoscalers;
        match event {
            WatchEvent::Applied(object) => _ = all.insert(key(&object), object),
            WatchEvent::Deleted(object) => _ = all.remove(&key(&object)),
            WatchEvent::Failed => {}
            WatchEvent::Listed(keys) => all.retain(|key, _| keys.contains(key)),
        }
    };
    let api = cluster.api::<InferenceAutoscaler>(None);
    let shared =
        Arc::new(Shared { cluster: cluster.clone(), gateways, fetcher, arbiter: Arbiter::new() });
    tokio::join!(
        watch(&cluster, "InferenceAutoscaler", api, key, on_event),
        supervise(shared.clone()),
        shared.arbiter.run(&cluster),
    );
}

/// A worker lasts for one generation of its resource and one term as leader.
async fn supervise(shared: Arc<Shared>) {
    let mut workers = BTreeMap::<String, AbortOnDropHandle<()>>::new();
    loop {
        tokio::time::sleep(SUPERVISE).await;
        let is_active = shared.cluster.is_leader();
        let cache = shared.cluster.cache.read();
        let active = cache.autoscalers.iter().filter(|_| is_active);
        shared.arbiter.expect(active.clone().map(|(key, _)| key));
        let mut next = BTreeMap::new();
        for (key, object) in active {
            let meta = &object["metadata"];
            let id = format!("{} {}", meta["uid"], meta["generation"]);
            let start = || {
                let work = worker::run(shared.clone(), key.clone(), object.clone());
                AbortOnDropHandle::new(tokio::spawn(work))
            };
            let worker = workers.remove(&id).unwrap_or_else(start);
            next.insert(id, worker);
        }
        workers = next;
    }
}
