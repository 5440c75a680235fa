//! Watches the policies, and says in each one's status whether it is in force.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::policy::{GpuPolicy, Policy};
use anteroom_config::resource::Validated;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Cluster;
use super::condition::Condition;
use super::watch::{WatchEvent, watch};
use crate::inventory::Kind;

pub const SYNC_NAME: &str = "GpuPolicy";
const WRITE_INTERVAL: Duration = Duration::from_millis(250);

/// The policy that is in force for an object, and its status if that needs writing. The status
/// keeps the last good spec, so that a restart does not lose it.
fn assess(object: &Value) -> (Option<Policy>, Option<Value>) {
    let (old, generation) = (&object["status"], &object["metadata"]["generation"]);
    let (policy, last_good, reason, message) = match GpuPolicy::read_spec(&object["spec"]) {
        Ok(policy) => {
            let warnings: String =
                policy.warnings().iter().map(|warning| format!("; but {warning}")).collect();
            let message = format!("in force{warnings}");
            (Some(policy), object["spec"].to_string().into(), "Accepted", message)
        }
        Err(mistakes) => {
            let stored = old["lastGoodSpec"].as_str().and_then(|text| text.parse().ok());
            let kept = stored.and_then(|spec| GpuPolicy::read_spec(&spec).ok());
            let what = if kept.is_some() { "the last good version" } else { "nothing of it" };
            (
                kept,
                old["lastGoodSpec"].clone(),
                "Invalid",
                format!("{mistakes}; {what} is in force"),
            )
        }
    };
    let before = &old["conditions"][0];
    let condition = Condition { kind: "Valid", holds: reason == "Accepted", reason, message };
    let condition = condition.after(before, generation, chrono::Utc::now());
    let status = (*before != condition || old["lastGoodSpec"] != last_good)
        .then(|| json!({"conditions": [condition], "lastGoodSpec": last_good}));
    (policy, status)
}

pub async fn run(cluster: Arc<Cluster>) {
    let api = cluster.api::<GpuPolicy>(None);
    let unwritten = Mutex::new(BTreeMap::<String, Value>::new());
    let name_of = |object: &Value| Kind::Node.key(object);
    let on_event = |event| match event {
        WatchEvent::Applied(object) => {
            let (name, (policy, status)) = (name_of(&object), assess(&object));
            // One swap, so that there is no moment without a policy.
            cluster.cache.write().policies.extend(policy.map(|policy| (name.clone(), policy)));
            let version = &object["metadata"]["resourceVersion"];
            unwritten.lock().extend(status.map(|status| {
                (name, json!({"metadata": {"resourceVersion": version}, "status": status}))
            }));
        }
        WatchEvent::Deleted(object) => _ = cluster.cache.write().policies.remove(&name_of(&object)),
        WatchEvent::Failed => {}
        WatchEvent::Listed(names) => {
            let mut cache = cluster.cache.write();
            cache.policies.retain(|name, _| names.contains(name));
            cache.unsynced.remove(SYNC_NAME);
        }
    };
    let write = async {
        loop {
            tokio::time::sleep(WRITE_INTERVAL).await;
            let Some((name, patch)) = unwritten.lock().pop_first() else { continue };
            match api.patch_status(&name, &PatchParams::default(), &Patch::Merge(&patch)).await {
                Ok(_) => tracing::info!(
                    policy = name,
                    state = patch["status"]["conditions"][0]["message"].as_str(),
                    "policy read"
                ),
                // It has changed or gone since, and the watch will say so.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                Err(error) => {
                    tracing::warn!(policy = name, %error, "its status cannot be written");
                    unwritten.lock().entry(name).or_insert(patch);
                    tokio::time::sleep(20 * WRITE_INTERVAL).await;
                }
            }
        }
    };
    tokio::join!(watch(&cluster, SYNC_NAME, api.clone(), name_of, on_event), write);
}
