//! The webhook's certificate: a supplied one, reloaded, or its own, kept in a Secret.
//!
//! Its own comes in three generations: the previous, the one in use, and the next. The caBundle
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

use crate::state::Controller;

pub const AWAITED: &str = "certificate";
const SECRET: &str = "anteroom-webhook-tls";
const INTERVAL: Duration = Duration::from_secs(5);

pub enum Source {
    Files { cert: PathBuf, key: PathBuf },
    Own { names: Vec<String>, configuration: String, rotation: Duration },
}

pub async fn keep(
    controller: Arc<Controller>,
    source: Source,
    serving: Arc<ArcSwapOption<ServerConfig>>,
) {
    loop {
        let pair = match &source {
            Source::Files { cert, key } => read_files(cert, key),
            Source::Own { names, configuration, rotation } => {
                own(&controller, names, configuration, *rotation).await
            }
        };
        match pair.and_then(|(cert, key)| server_config(&cert, &key)) {
            Ok(config) => {
                serving.store(Some(Arc::new(config)));
                controller.view.write().awaited.remove(AWAITED);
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
    let (chain, key) = (
        CertificateDer::pem_slice_iter(cert).collect::<Result<_, _>>()?,
        PrivateKeyDer::from_pem_slice(key)?,
    );
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?)
}

/// It lasts through its three generations and one more.
fn issue(names: &[String], rotation: Duration) -> anyhow::Result<[String; 2]> {
    let (mut params, key) = (rcgen::CertificateParams::new(names)?, rcgen::KeyPair::generate()?);
    let now = std::time::SystemTime::now();
    (params.not_before, params.not_after) = (
        (now - Duration::from_secs(3600)).into(),
        (now + 4 * rotation + Duration::from_secs(3600)).into(),
    );
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, format!("anteroom {}", Utc::now().to_rfc3339()));
    Ok([params.self_signed(&key)?.pem(), key.serialize_pem()])
}

async fn own(
    controller: &Controller,
    names: &[String],
    configuration: &str,
    rotation: Duration,
) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
    let secrets = Api::<Secret>::namespaced(controller.client.clone(), &controller.namespace);
    let stored = secrets.get_opt(SECRET).await?;
    let fields = stored.iter().flat_map(|secret| secret.data.iter().flatten());
    let mut data: BTreeMap<String, String> = fields
        .map(|(name, bytes)| (name.clone(), String::from_utf8_lossy(&bytes.0).into_owned()))
        .collect();
    let field =
        |data: &BTreeMap<String, String>, name: &str| data.get(name).cloned().unwrap_or_default();
    let age = field(&data, "rotated")
        .parse::<DateTime<Utc>>()
        .ok()
        .map(|at| (Utc::now() - at).to_std().unwrap_or_default());
    // After a long absence, or for other names, the next one is no good either.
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
        let values = [
            field(&data, "tls.crt"),
            cert,
            key,
            next_cert,
            next_key,
            names.join(","),
            Utc::now().to_rfc3339(),
        ];
        data = ["previous.crt", "tls.crt", "tls.key", "next.crt", "next.key", "names", "rotated"]
            .map(str::to_owned)
            .into_iter()
            .zip(values)
            .collect();
        let metadata = stored.as_ref().map_or(
            ObjectMeta { name: Some(SECRET.to_owned()), ..ObjectMeta::default() },
            |secret| secret.metadata.clone(),
        );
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
            let api = Api::<$kind>::all(controller.client.clone());
            let found = api.get_opt(configuration).await?;
            if let Some(mut object) = found.filter(|object| {
                object.webhooks.iter().flatten().any(|hook| hook.client_config.ca_bundle != bundle)
            }) {
                object
                    .webhooks
                    .iter_mut()
                    .flatten()
                    .for_each(|hook| hook.client_config.ca_bundle.clone_from(&bundle));
                api.replace(configuration, &PostParams::default(), &object).await?;
            }
        };
    }
    publish!(MutatingWebhookConfiguration);
    publish!(ValidatingWebhookConfiguration);
    Ok((field(&data, "tls.crt").into(), field(&data, "tls.key").into()))
}
