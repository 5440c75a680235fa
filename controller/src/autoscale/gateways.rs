//! Finds an autoscaler's gateways and reads their `/signals`.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use anteroom_admission::Signals;
use anteroom_config::autoscaler::{self, MAX_GATEWAYS, SecretRef};
use anyhow::{Context, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use super::pods::{self, Pods};
use crate::fetch;
use crate::state::Controller;
use crate::token::TokenFile;

/// A gateway that is slower than this does not hold up the decision.
const TIMEOUT: Duration = Duration::from_millis(900);
const TOKEN_LIFE: Duration = Duration::from_secs(30);
const DEFAULT_PORT: u16 = 9090;
/// In bytes: one round's answers together, and the name by which a gateway is remembered.
const MAX_ALL_PAGES: usize = 64 << 20;
const MAX_INSTANCE: usize = 64;

/// The gateways in the controller's namespace, for autoscalers that name none. Only these are
/// sent the controller's own token.
#[derive(Clone)]
pub struct OwnGateways {
    pub selector: String,
    pub port: u16,
    pub token: Option<TokenFile>,
}

enum Source {
    Urls(Vec<String>),
    Pods(Pods, u16),
}

pub struct Gateways {
    source: Source,
    file: Option<TokenFile>,
    secret: Option<(Api<Secret>, SecretRef)>,
    token: Option<String>,
    token_read: Option<Instant>,
}

/// An entry for each gateway that should have answered, and why the first that did not, did not.
#[derive(Default)]
pub struct Reading {
    pub reports: Vec<Option<Signals>>,
    pub failure: Option<String>,
}

impl Gateways {
    pub fn new(
        controller: &Controller,
        namespace: &str,
        spec: Option<&autoscaler::Gateways>,
    ) -> anyhow::Result<Self> {
        let client = &controller.client;
        let Some(spec) = spec else {
            let own = controller.gateways.as_ref();
            let own =
                own.context("set `spec.gateways`: the controller has no --gateway-selector")?;
            let source =
                Source::Pods(Pods::watch(client, &controller.namespace, &own.selector), own.port);
            return Ok(Self {
                source,
                file: own.token.clone(),
                secret: None,
                token: None,
                token_read: None,
            });
        };
        let source = match &spec.selector {
            Some(selector) => Source::Pods(
                Pods::watch(client, spec.namespace.as_deref().unwrap_or(namespace), selector),
                spec.port.map_or(DEFAULT_PORT, NonZeroU16::get),
            ),
            None => Source::Urls(spec.urls.iter().flatten().map(ToString::to_string).collect()),
        };
        let secret = spec.token_secret_ref.clone();
        let secret = secret.map(|secret| (Api::namespaced(client.clone(), namespace), secret));
        Ok(Self { source, file: None, secret, token: None, token_read: None })
    }

    pub async fn read(&mut self, http: &reqwest::Client) -> Reading {
        let found = async { self.renew_token().await.and(self.addresses().await) };
        let addresses = match found.await {
            Ok(addresses) => addresses,
            Err(error) => {
                return Reading { failure: Some(format!("{error:#}")), ..Reading::default() };
            }
        };
        let most_bytes = fetch::MAX_PAGE.min(MAX_ALL_PAGES / addresses.len().max(1));
        let read = async |url: &String| {
            let request = http.get(format!("{url}/signals")).timeout(TIMEOUT);
            let request = self.token.iter().fold(request, reqwest::RequestBuilder::bearer_auth);
            // The parser's message would quote whatever answered.
            let page = fetch::page(request, most_bytes).await?;
            let signals = serde_json::from_slice::<Signals>(&page).ok();
            signals
                .filter(|signals| signals.instance.len() <= MAX_INSTANCE)
                .context("its answer is not a gateway's signals")
        };
        let (answers, mut reading) =
            (join_all(addresses.iter().map(|one| read(&one.0))).await, Reading::default());
        for ((url, is_serving), answer) in addresses.into_iter().zip(answers) {
            match answer {
                Ok(signals) => reading.reports.push(Some(signals)),
                Err(error) if is_serving => {
                    reading.reports.push(None);
                    reading.failure.get_or_insert(format!("{url}: {error}"));
                }
                Err(_) => {}
            }
        }
        reading
    }

    /// Each with whether it takes requests. One that is starting or draining may be silent.
    async fn addresses(&self) -> anyhow::Result<Vec<(String, bool)>> {
        match &self.source {
            Source::Urls(urls) => Ok(urls.iter().map(|url| (url.clone(), true)).collect()),
            Source::Pods(watched, port) => {
                let pods = watched.all().await?;
                let found = pods.iter().filter_map(|pod| {
                    Some((
                        format!("http://{}", SocketAddr::new(pods::address(pod)?, *port)),
                        pods::is_ready(pod),
                    ))
                });
                let found: Vec<_> = found.collect();
                ensure!(!found.is_empty(), "no running pod has the labels `{}`", watched.selector);
                ensure!(
                    found.len() <= MAX_GATEWAYS,
                    "over {MAX_GATEWAYS} pods have the labels `{}`",
                    watched.selector
                );
                Ok(found)
            }
        }
    }

    async fn renew_token(&mut self) -> anyhow::Result<()> {
        if let Some(file) = &self.file {
            self.token = Some(file.read()?);
        }
        let is_old = self.token_read.is_none_or(|at| at.elapsed() > TOKEN_LIFE);
        let Some((api, SecretRef { name, key })) = self.secret.as_ref().filter(|_| is_old) else {
            return Ok(());
        };
        let secret = api
            .get(name)
            .await
            .map_err(super::target::plain)
            .with_context(|| format!("Secret `{name}`"))?;
        let token = secret
            .data
            .unwrap_or_default()
            .remove(key)
            .with_context(|| format!("Secret `{name}` has no `{key}`"))?;
        self.token =
            Some(anteroom_config::Secret::within(&String::from_utf8_lossy(&token.0)).to_owned());
        self.token_read = Some(Instant::now());
        Ok(())
    }
}
