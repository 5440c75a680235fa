//! The webhook's certificate: reloaded from files, or self-signed and kept in a Secret.
//!
//! A self-signed one has three generations: the previous, the one in use, and the next. The caBundle
//! trusts all three, so whichever a replica serves during a rotation is already trusted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use chrono::{DateTime, Utc};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Cluster;

pub const SYNC_NAME: &str = "certificate";
const SECRET: &str = "anteroom-webhook-tls";
const CLOCK_SKEW: Duration = Duration::from_secs(3600);
const INTERVAL: Duration = Duration::from_secs(5);

pub enum Source {
    Files { cert: PathBuf, key: PathBuf },
    SelfSigned { names: Vec<String>, configuration: String, rotation: Duration },
}

pub async fn run(cluster: Arc<Cluster>, source: Source, current: Arc<ArcSwapOption<ServerConfig>>) {
    loop {
        let pair = match &source {
            Source::Files { cert, key } => read_files(cert, key),
            Source::SelfSigned { names, configuration, rotation } => {
                self_signed(&cluster, names, configuration, *rotation).await
            }
        };
        match pair.and_then(|(cert, key)| server_config(&cert, &key)) {
            Ok(config) => {
                current.store(Some(Arc::new(config)));
                cluster.cache.write().unsynced.remove(SYNC_NAME);
                tokio::time::sleep(INTERVAL).await;
            }
            Err(error) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "the webhook's certificate was not renewed"
                );
                tokio::time::sleep(INTERVAL / 5).await;
            }
        }
    }
}

pub fn read_files(cert: &PathBuf, key: &PathBuf) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| path.display().to_string());
    Ok((read(cert)?, read(key)?))
}

pub fn server_config(cert: &[u8], key: &[u8]) -> anyhow::Result<ServerConfig> {
    let chain = CertificateDer::pem_slice_iter(cert).collect::<Result<_, _>>()?;
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(builder.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?)
}

/// Returns a certificate and its key. It is valid for its three generations and one to spare.
fn issue(names: &[String], rotation: Duration) -> anyhow::Result<[String; 2]> {
    let (mut params, key) = (rcgen::CertificateParams::new(names)?, rcgen::KeyPair::generate()?);
    let now = std::time::SystemTime::now();
    params.not_before = (now - CLOCK_SKEW).into();
    params.not_after = (now + 4 * rotation + CLOCK_SKEW).into();
    let name = format!("anteroom {}", Utc::now().to_rfc3339());
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    Ok([params.self_signed(&key)?.pem(), key.serialize_pem()])
}

/// Rotates the certificate if it is due, updates the caBundles, and returns the pair to serve.
async fn self_signed(
    cluster: &Cluster,
    names: &[String],
    configuration: &str,
    rotation: Duration,
) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
    let secrets = Api::<Secret>::namespaced(cluster.client.clone(), &cluster.namespace);
    let stored = secrets.get_opt(SECRET).await?;
    let fields = stored.iter().flat_map(|secret| secret.data.iter().flatten());
    let mut data: BTreeMap<String, String> = fields
        .map(|(name, bytes)| (name.clone(), String::from_utf8_lossy(&bytes.0).into_owned()))
        .collect();
    let field =
        |data: &BTreeMap<String, String>, name: &str| data.get(name).cloned().unwrap_or_default();
    let rotated = field(&data, "rotated").parse::<DateTime<Utc>>().ok();
    let age = rotated.map(|at| (Utc::now() - at).to_std().unwrap_or_default());
    // If the Secret is very old or is for other names, its next certificate is unusable too.
    let age = age.filter(|age| {
        *age < 3 * rotation
            && names.iter().all(|name| field(&data, "names").split(',').any(|known| known == name))
    });
    if age.is_none_or(|age| age > rotation) {
        let [cert, key] = if age.is_some() {
            [field(&data, "next.crt"), field(&data, "next.key")]
        } else {
            issue(names, rotation)?
        };
        let [next_cert, next_key] = issue(names, rotation)?;
        let entries = [
            ("previous.crt", field(&data, "tls.crt")),
            ("tls.crt", cert),
            ("tls.key", key),
            ("next.crt", next_cert),
            ("next.key", next_key),
            ("names", names.join(",")),
            ("rotated", Utc::now().to_rfc3339()),
        ];
        data = entries.map(|(name, value)| (name.to_owned(), value)).into();
        let new = ObjectMeta { name: Some(SECRET.to_owned()), ..ObjectMeta::default() };
        let metadata = stored.as_ref().map_or(new, |secret| secret.metadata.clone());
        let secret = Secret { metadata, string_data: Some(data.clone()), ..Secret::default() };
        // If another replica wrote first this fails, and the next round reads what it wrote.
        match stored {
            Some(_) => secrets.replace(SECRET, &PostParams::default(), &secret).await?,
            None => secrets.create(&PostParams::default(), &secret).await?,
        };
        tracing::info!("the webhook's certificate was rotated");
    }
    let bundle = Some(ByteString(
        ["previous.crt", "tls.crt", "next.crt"].map(|name| field(&data, name)).concat().into(),
    ));
    macro_rules! publish {
        ($kind:ty) => {
            let api = Api::<$kind>::all(cluster.client.clone());
            if let Some(stored) = api.get_opt(configuration).await? {
                let mut object = stored.clone();
                for hook in object.webhooks.iter_mut().flatten() {
                    hook.client_config.ca_bundle.clone_from(&bundle);
                }
                if object != stored {
                    api.replace(configuration, &PostParams::default(), &object).await?;
                }
            }
        };
    }
    publish!(MutatingWebhookConfiguration);
    publish!(ValidatingWebhookConfiguration);
    Ok((field(&data, "tls.crt").into(), field(&data, "tls.key").into()))
}
