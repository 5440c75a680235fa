//! Writes an autoscaler's status and Events, when they change.

use std::time::Duration;

use anteroom_config::autoscaler::InferenceAutoscaler;
use chrono::Utc;
use k8s_openapi::api::core::v1;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::status::{Event, StatusUpdate};
use super::worker::namespace;
use crate::kube::condition::timestamp;
use crate::kube::{Cluster, Object};

const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct StatusWriter {
    autoscalers: Api<Object>,
    events: Api<v1::Event>,
    object: Value,
    is_written: bool,
}

impl StatusWriter {
    pub fn new(cluster: &Cluster, object: &Value) -> Self {
        Self {
            autoscalers: cluster.api::<InferenceAutoscaler>(Some(namespace(object))),
            events: Api::namespaced(cluster.client.clone(), namespace(object)),
            object: object.clone(),
            is_written: true,
        }
    }

    /// A status that cannot be written is tried again at the next call.
    pub async fn publish(&mut self, update: &StatusUpdate) {
        let generation = &self.object["metadata"]["generation"];
        let next = update.after(&self.object["status"], generation, Utc::now());
        let events = next.map(|(status, events)| {
            (self.object["status"], self.is_written) = (status, false);
            events
        });
        let written =
            tokio::time::timeout(WRITE_TIMEOUT, self.write(events.unwrap_or_default())).await;
        if let Err(error) = written.map_err(Into::into).flatten() {
            let error = format!("{error:#}");
            tracing::warn!(autoscaler = self.name(), error, "its status cannot be written");
        }
    }

    fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    async fn write(&mut self, events: Vec<Event>) -> anyhow::Result<()> {
        let (namespace, autoscaler) = (namespace(&self.object), self.name());
        for Event { reason, message, .. } in &events {
            tracing::info!(namespace, autoscaler, reason, detail = message, "autoscaling");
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
