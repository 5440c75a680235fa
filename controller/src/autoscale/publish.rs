//! Writes an autoscaler's status and Events, when there is news.

use std::time::Duration;

use anteroom_config::autoscaler::Autoscaler;
use chrono::Utc;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::status::{Event, Findings};
use super::worker::namespace;
use crate::cluster::condition::timestamp;
use crate::cluster::watch::own_api;
use crate::state::Controller;

const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Publisher {
    autoscalers: Api<DynamicObject>,
    events: Api<DynamicObject>,
    object: Value,
    is_written: bool,
}

impl Publisher {
    pub fn new(controller: &Controller, object: &Value) -> Self {
        let events = ApiResource::erase::<k8s_openapi::api::core::v1::Event>(&());
        Self {
            autoscalers: own_api::<Autoscaler>(controller, Some(namespace(object))),
            events: Api::namespaced_with(controller.client.clone(), namespace(object), &events),
            object: object.clone(),
            is_written: true,
        }
    }

    /// A status that cannot be written is tried again at the next call.
    pub async fn publish(&mut self, findings: &Findings) {
        let next = findings.after(
            &self.object["status"],
            &self.object["metadata"]["generation"],
            Utc::now(),
        );
        let events = next.map(|(status, events)| {
            (self.object["status"], self.is_written) = (status, false);
            events
        });
        let written =
            tokio::time::timeout(WRITE_TIMEOUT, self.write(events.unwrap_or_default())).await;
        if let Err(error) = written.map_err(Into::into).flatten() {
            tracing::warn!(
                autoscaler = self.name(),
                error = format!("{error:#}"),
                "its status cannot be written"
            );
        }
    }

    fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    async fn write(&mut self, events: Vec<Event>) -> anyhow::Result<()> {
        let namespace = namespace(&self.object);
        for Event { reason, message, .. } in &events {
            tracing::info!(
                namespace,
                autoscaler = self.name(),
                reason,
                detail = message,
                "autoscaling"
            );
        }
        if !self.is_written {
            let patch = Patch::Merge(json!({"status": self.object["status"]}));
            self.autoscalers.patch_status(self.name(), &PatchParams::default(), &patch).await?;
            self.is_written = true;
        }
        for Event { is_warning, reason, message } in events {
            let (object, now) = (&self.object, timestamp(Utc::now()));
            let event = json!({
                "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": format!("{}-", self.name())},
                "involvedObject": {
                    "apiVersion": object["apiVersion"], "kind": object["kind"], "namespace": namespace,
                    "name": self.name(), "uid": object["metadata"]["uid"],
                },
                "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
                "source": {"component": "anteroom"}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
            });
            self.events.create(&PostParams::default(), &serde_json::from_value(event)?).await?;
        }
        Ok(())
    }
}
