//! Follows the policies, and says in each one's status whether it is in force.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::policy::{GpuPolicy, Policy};
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::condition::Condition;
use super::watch::{Change, follow, own_api};
use crate::inventory::Kind;
use crate::state::Controller;

pub const AWAITED: &str = "policies";
const WRITE_INTERVAL: Duration = Duration::from_millis(250);

/// The policy that is in force for an object, and its status if that needs writing. The status
/// keeps the last good spec, so that a restart does not lose it.
fn assess(object: &Value) -> (Option<Policy>, Option<Value>) {
    let (old, generation) = (&object["status"], &object["metadata"]["generation"]);
    let (policy, last_good, valid, reason, message) = match GpuPolicy::read_spec(&object["spec"]) {
        Ok(policy) => (
            Some(policy),
            object["spec"].to_string().into(),
            true,
            "Accepted",
            "in force".to_owned(),
        ),
        Err(mistakes) => {
            let kept = old["lastGoodSpec"]
                .as_str()
                .and_then(|text| GpuPolicy::read_spec(&serde_json::from_str(text).ok()?).ok());
            let outcome = if kept.is_some() {
                "the last good version is in force"
            } else {
                "nothing of it is in force"
            };
            (kept, old["lastGoodSpec"].clone(), false, "Invalid", format!("{mistakes}; {outcome}"))
        }
    };
    let before = &old["conditions"][0];
    let condition = Condition { kind: "Valid", holds: valid, reason, message };
    let condition = condition.after(before, generation, chrono::Utc::now());
    let status = (*before != condition || old["lastGoodSpec"] != last_good)
        .then(|| json!({"conditions": [condition], "lastGoodSpec": last_good}));
    (policy, status)
}

pub async fn keep(controller: Arc<Controller>) {
    let (api, unwritten) =
        (own_api::<Policy>(&controller, None), Mutex::new(BTreeMap::<String, Value>::new()));
    let name_of = |object: &Value| Kind::Node.key(object);
    let hear = |change| match change {
        Change::Applied(object) => {
            let (name, (policy, status)) = (name_of(&object), assess(&object));
            // One swap, so that there is no moment without a policy.
            controller.view.write().policies.extend(policy.map(|policy| (name.clone(), policy)));
            let version = &object["metadata"]["resourceVersion"];
            unwritten.lock().extend(status.map(|status| {
                (name, json!({"metadata": {"resourceVersion": version}, "status": status}))
            }));
        }
        Change::Deleted(object) => _ = controller.view.write().policies.remove(&name_of(&object)),
        Change::Listed(names) => {
            let mut view = controller.view.write();
            view.policies.retain(|name, _| names.contains(name));
            view.awaited.remove(AWAITED);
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
    tokio::join!(follow(&controller, api.clone(), name_of, hear), write);
}
