//! The autoscaler: one worker for each `InferenceAutoscaler`, on the replica that leads.
//!
//! What to scale to is decided by `anteroom_autoscaler`, and how far it can go by `room`.

mod gateways;
mod pods;
mod publish;
mod status;
mod target;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::autoscaler::Autoscaler;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

pub use self::gateways::OwnGateways;
use crate::cluster::watch::{Change, follow, own_api};
use crate::inventory::Kind;
use crate::state::Controller;

const SUPERVISE: Duration = Duration::from_millis(200);

/// Pods that an autoscaler has asked for and that the inventory has yet to see.
pub struct Promise {
    pod: Value,
    count: u32,
    until: Instant,
}

/// Every replica follows the resources, so that any can show their status.
pub async fn keep(controller: Arc<Controller>) {
    let key = |object: &Value| Kind::Claim.key(object);
    let hear = |change| {
        let all = &mut controller.view.write().autoscalers;
        match change {
            Change::Applied(mut object) => {
                object["metadata"]["managedFields"].take();
                all.insert(key(&object), object);
            }
            Change::Deleted(object) => _ = all.remove(&key(&object)),
            Change::Listed(keys) => all.retain(|key, _| keys.contains(key)),
        }
    };
    let api = own_api::<Autoscaler>(&controller, None);
    tokio::join!(follow(&controller, api, key, hear), supervise(&controller));
}

/// A worker lasts for one generation of its resource and one term as leader.
async fn supervise(controller: &Arc<Controller>) {
    let mut workers = BTreeMap::<String, AbortOnDropHandle<()>>::new();
    loop {
        tokio::time::sleep(SUPERVISE).await;
        let is_active = controller.is_leader();
        let view = controller.view.read();
        let mut next = BTreeMap::new();
        for (key, object) in view.autoscalers.iter().filter(|_| is_active) {
            let meta = &object["metadata"];
            let id = format!("{} {}", meta["uid"], meta["generation"]);
            let start = || {
                let work = worker::run(controller.clone(), key.clone(), object.clone());
                AbortOnDropHandle::new(tokio::spawn(work))
            };
            let worker = workers.remove(&id).unwrap_or_else(start);
            next.insert(id, worker);
        }
        workers = next;
    }
}
