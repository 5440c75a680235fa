//! Writes an autoscaler's status and Events, when they change.

use std::time::Duration;

use anteroom_config::autoscaler::InferenceAutoscaler;
use chrono::Utc;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::status::{Event, StatusUpdate};
use super::worker::namespace;
use crate::kube::{Cluster, Object, events};

const WRITE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct StatusWriter {
    autoscalers: Api<Object>,
    client: kube::Client,
    object: Value,
    is_written: bool,
}

impl StatusWriter {
    pub fn new(cluster: &Cluster, object: &Value) -> Self {
        Self {
            autoscalers: cluster.api::<InferenceAutoscaler>(Some(namespace(object))),
            client: cluster.client.clone(),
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
            let object = &self.object;
            let subject = json!({
                "apiVersion": object["apiVersion"], "kind": object["kind"], "namespace": namespace,
                "name": self.name(), "uid": object["metadata"]["uid"],
            });
            events::record(&self.client, &subject, is_warning, reason, &message).await?;
        }
        Ok(())
    }
}
