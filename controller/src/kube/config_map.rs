//! A value in a ConfigMap that several replicas change by compare-and-swap.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A release that changes what a ConfigMap holds must raise this, and read the older formats.
const FORMAT: &str = "1";

pub struct SharedConfigMap<T> {
    api: Api<ConfigMap>,
    name: &'static str,
    /// As last read or written, with its resource version if it exists.
    pub value: T,
    version: Option<String>,
}

fn decode<T: DeserializeOwned>(map: &ConfigMap) -> anyhow::Result<T> {
    let entry = |name| map.data.as_ref().and_then(|data| data.get(name)).map_or("", String::as_str);
    ensure!(entry("format") == FORMAT, "it is not of format {FORMAT}");
    Ok(serde_json::from_str(entry("value"))?)
}

fn encode(value: &impl Serialize) -> anyhow::Result<BTreeMap<String, String>> {
    let value = serde_json::to_string(value)?;
    Ok([("format".to_owned(), FORMAT.to_owned()), ("value".to_owned(), value)].into())
}

impl<T: Default + Serialize + DeserializeOwned> SharedConfigMap<T> {
    pub fn new(client: &kube::Client, namespace: &str, name: &'static str) -> Self {
        let api = Api::namespaced(client.clone(), namespace);
        Self { api, name, value: T::default(), version: None }
    }

    /// A ConfigMap of another format is an error, and so is never overwritten.
    pub async fn read(&mut self) -> anyhow::Result<()> {
        let Some(map) = self.api.get_opt(self.name).await? else {
            (self.value, self.version) = (T::default(), None);
            return Ok(());
        };
        self.value = decode(&map).with_context(|| format!("ConfigMap {}", self.name))?;
        self.version = map.metadata.resource_version;
        Ok(())
    }

    /// Returns false if another replica wrote first; `value` has then been read again.
    pub async fn replace(&mut self, value: T) -> anyhow::Result<bool> {
        let (name, resource_version) = (Some(self.name.to_owned()), self.version.clone());
        let metadata = ObjectMeta { name, resource_version, ..ObjectMeta::default() };
        let map = ConfigMap { metadata, data: Some(encode(&value)?), ..ConfigMap::default() };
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

#[test]
fn the_config_maps_of_release_0_1_0_open_whole() {
    use crate::policy::{Reservation, spend::Spend};

    fn assert_round_trip<T: Serialize + DeserializeOwned>(yaml: &str) {
        let json = anteroom_config::yaml::documents(yaml).unwrap()[0].to_json();
        let map: ConfigMap = serde_json::from_value(json).unwrap();
        let rewritten = encode(&decode::<T>(&map).unwrap()).unwrap();
        let [old, new] = [map.data.unwrap(), rewritten]
            .map(|data| data["value"].parse::<serde_json::Value>().unwrap());
        assert_eq!(old, new);
    }
    assert_round_trip::<Spend>(include_str!("../../fixtures/0.1.0/spend.yaml"));
    let reservations = include_str!("../../fixtures/0.1.0/reservations.yaml");
    assert_round_trip::<BTreeMap<String, Reservation>>(reservations);
}
