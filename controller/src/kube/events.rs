//! Writes Events.

use chrono::Utc;
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::PostParams;
use serde_json::{Value, json};

use super::condition::timestamp;

/// `subject` is an ObjectReference, in whose namespace the Event is put.
pub async fn record(
    client: &kube::Client,
    subject: &Value,
    is_warning: bool,
    reason: &str,
    message: &str,
) -> anyhow::Result<()> {
    let [namespace, name] =
        ["namespace", "name"].map(|field| subject[field].as_str().unwrap_or_default());
    let now = timestamp(Utc::now());
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": format!("{name}-")}, "involvedObject": subject,
        "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
        "source": {"component": "anteroom"}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    });
    let events = Api::<Event>::namespaced(client.clone(), namespace);
    events.create(&PostParams::default(), &serde_json::from_value(event)?).await?;
    Ok(())
}
