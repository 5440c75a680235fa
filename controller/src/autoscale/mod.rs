//! The autoscaler: one worker for each `InferenceAutoscaler`, on the replica that leads.
//!
//! `anteroom_autoscaler` decides how many replicas are needed, and `policy::capacity` how many fit.

mod gateways;
mod pods;
mod status;
mod target;
mod worker;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::autoscaler::InferenceAutoscaler;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

pub use self::gateways::OwnGateways;
use crate::inventory::Kind;
use crate::kube::Cluster;
use crate::kube::watch::{WatchEvent, watch};

const SUPERVISE: Duration = Duration::from_millis(200);

/// Pods that an autoscaler has asked for and that the inventory has not seen yet. Other
/// autoscalers treat their GPUs as taken.
struct ScaleUp {
    pod: Value,
    count: u32,
    until: Instant,
}

/// What the workers share.
struct Shared {
    cluster: Arc<Cluster>,
    gateways: Option<OwnGateways>,
    /// By autoscaler. Lock this before the cluster's cache, where both are needed.
    scale_ups: Mutex<BTreeMap<String, ScaleUp>>,
}

/// Every replica watches the autoscalers, so that any replica can show their status.
pub async fn run(cluster: Arc<Cluster>, gateways: Option<OwnGateways>) {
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
    let shared = Shared { cluster: cluster.clone(), gateways, scale_ups: Mutex::default() };
    tokio::join!(
        watch(&cluster, "InferenceAutoscaler", api, key, on_event),
        supervise(Arc::new(shared))
    );
}

/// A worker lasts for one generation of its resource and one term as leader.
async fn supervise(shared: Arc<Shared>) {
    let mut workers = BTreeMap::<String, AbortOnDropHandle<()>>::new();
    loop {
        tokio::time::sleep(SUPERVISE).await;
        let is_active = shared.cluster.is_leader();
        let cache = shared.cluster.cache.read();
        let mut next = BTreeMap::new();
        for (key, object) in cache.autoscalers.iter().filter(|_| is_active) {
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
