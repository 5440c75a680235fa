//! Follows the webhook's own configuration. Pods that would no longer be sent to the webhook must
//! not stay held.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use serde_json::Value;

use super::Cluster;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub enum Registration {
    /// No configuration of the given name has been seen, so it is registered under another.
    #[default]
    Unknown,
    /// With the namespaces that it leaves out by name.
    Present(Vec<String>),
    Deleted,
}

impl Registration {
    fn read(configuration: &Value) -> Self {
        let selectors =
            configuration["webhooks"][0]["namespaceSelector"]["matchExpressions"].as_array();
        let is_by_name = |one: &&Value| {
            one["key"] == "kubernetes.io/metadata.name" && one["operator"] == "NotIn"
        };
        let lists = selectors
            .into_iter()
            .flatten()
            .filter(is_by_name)
            .filter_map(|one| one["values"].as_array());
        Self::Present(lists.flatten().filter_map(Value::as_str).map(str::to_owned).collect())
    }

    pub fn covers(&self, namespace: &str) -> bool {
        match self {
            Self::Unknown => true,
            Self::Present(exempt) => !exempt.iter().any(|name| name == namespace),
            Self::Deleted => false,
        }
    }
}

pub async fn run(cluster: Arc<Cluster>, name: String) {
    let api = cluster.api::<MutatingWebhookConfiguration>(None);
    loop {
        // After an error, what was last read still holds.
        if let Ok(found) = api.get_opt(&name).await {
            let known = &mut cluster.cache.write().registration;
            match found {
                Some(object) => *known = Registration::read(&object.json),
                None if matches!(known, Registration::Unknown) => {}
                None => *known = Registration::Deleted,
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
