//! A value in a ConfigMap that several replicas change by compare-and-swap.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A release that changes what a record holds must raise this, and read the older formats.
const FORMAT: &str = "1";

pub struct Record<T> {
    api: Api<ConfigMap>,
    name: &'static str,
    /// As last read or written, with its resource version if it exists.
    pub value: T,
    version: Option<String>,
}

impl<T: Default + Serialize + DeserializeOwned> Record<T> {
    pub fn new(client: &kube::Client, namespace: &str, name: &'static str) -> Self {
        Self {
            api: Api::namespaced(client.clone(), namespace),
            name,
            value: T::default(),
            version: None,
        }
    }

    /// A record of another format is an error, and so is never overwritten.
    pub async fn read(&mut self) -> anyhow::Result<()> {
        let Some(map) = self.api.get_opt(self.name).await? else {
            (self.value, self.version) = (T::default(), None);
            return Ok(());
        };
        let data = map.data.unwrap_or_default();
        ensure!(
            data.get("format").is_some_and(|format| format == FORMAT),
            "ConfigMap {} is not of format {FORMAT}",
            self.name
        );
        self.value = serde_json::from_str(data.get("value").map_or("", String::as_str))
            .with_context(|| format!("ConfigMap {}", self.name))?;
        self.version = map.metadata.resource_version;
        Ok(())
    }

    /// Returns false if another replica wrote first; the record has then been read again.
    pub async fn replace(&mut self, value: T) -> anyhow::Result<bool> {
        let map = ConfigMap {
            metadata: ObjectMeta {
                name: Some(self.name.to_owned()),
                resource_version: self.version.clone(),
                ..ObjectMeta::default()
            },
            data: Some(
                [
                    ("format".to_owned(), FORMAT.to_owned()),
                    ("value".to_owned(), serde_json::to_string(&value)?),
                ]
                .into(),
            ),
            ..ConfigMap::default()
        };
        let written = match self.version {
            Some(_) => self.api.replace(self.name, &PostParams::default(), &map).await,
            None => self.api.create(&PostParams::default(), &map).await,
        };
        match written {
            Ok(map) => (self.value, self.version) = (value, map.metadata.resource_version),
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {
                return self.read().await.map(|()| false);
            }
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }
}
