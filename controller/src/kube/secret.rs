//! Generates a Secret's entry in the cluster, for tools that render the chart without seeing one.

use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use rand::distr::{Alphanumeric, SampleString};

const LENGTH: usize = 40;

/// Gives the Secret a random `entry` unless it has one. Returns whether it did.
pub async fn fill_secret(namespace: &str, name: &str, entry: &str) -> anyhow::Result<bool> {
    let secrets = Api::<Secret>::namespaced(super::client().await?, namespace);
    let mut secret =
        secrets.get(name).await.with_context(|| format!("Secret {namespace}/{name}"))?;
    if secret.data.as_ref().is_some_and(|data| data.contains_key(entry)) {
        return Ok(false);
    }
    secret.string_data =
        Some([(entry.to_owned(), Alphanumeric.sample_string(&mut rand::rng(), LENGTH))].into());
    secrets.replace(name, &PostParams::default(), &secret).await?;
    Ok(true)
}
