//! Finds an autoscaler's gateways and reads their `/signals`.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use anteroom_admission::Signals;
use anteroom_config::autoscaler::{self, MAX_GATEWAYS, SecretRef};
use anyhow::{Context, bail, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{self, Secret};
use kube::Api;

use super::Shared;
use super::watched::Watched;
use crate::kube::{TokenFile, fetch};

/// A gateway that is slower than this does not hold up the decision.
const TIMEOUT: Duration = Duration::from_millis(900);
const TOKEN_TTL: Duration = Duration::from_secs(30);
const DEFAULT_PORT: u16 = 9090;
/// The most bytes in one round's answers together, and in a gateway's instance name.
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
    Pods(Watched, u16),
}

pub struct Gateways {
    source: Source,
    /// Whether they are the [`OwnGateways`], which the operator chose and need not list.
    is_own: bool,
    file: Option<TokenFile>,
    secret: Option<(Api<Secret>, SecretRef)>,
    token: Option<String>,
    token_read: Option<Instant>,
}

/// One round's signals, with `None` for each gateway that failed to answer, and the first failure.
#[derive(Default)]
pub struct Scrape {
    pub reports: Vec<Option<Signals>>,
    pub failure: Option<String>,
}

impl Gateways {
    pub fn new(
        shared: &Shared,
        namespace: &str,
        spec: Option<&autoscaler::Gateways>,
    ) -> anyhow::Result<Self> {
        let cluster = &shared.cluster;
        let (source, file) = match (spec, &shared.gateways) {
            (None, None) => bail!("set `spec.gateways`: the controller has no --gateway-selector"),
            (None, Some(own)) => {
                let pods = Watched::start::<v1::Pod>(cluster, &cluster.namespace, &own.selector);
                (Source::Pods(pods, own.port), own.token.clone())
            }
            (Some(spec @ autoscaler::Gateways { selector: Some(selector), .. }), _) => {
                let namespace = spec.namespace.as_deref().unwrap_or(namespace);
                let port = spec.port.map_or(DEFAULT_PORT, NonZeroU16::get);
                (Source::Pods(Watched::start::<v1::Pod>(cluster, namespace, selector), port), None)
            }
            (Some(spec), _) => {
                (Source::Urls(spec.urls.iter().flatten().map(ToString::to_string).collect()), None)
            }
        };
        let secrets = Api::namespaced(cluster.client.clone(), namespace);
        let secret = spec.and_then(|spec| Some((secrets, spec.token_secret_ref.clone()?)));
        Ok(Self { source, is_own: spec.is_none(), file, secret, token: None, token_read: None })
    }

    pub async fn read(&mut self, shared: &Shared) -> Scrape {
        let fetcher = if self.is_own { &shared.cluster.http } else { &shared.fetcher };
        let found = async { self.renew_token().await.and(self.addresses().await) };
        let addresses = match found.await {
            Ok(addresses) => addresses,
            Err(error) => {
                return Scrape { failure: Some(format!("{error:#}")), ..Scrape::default() };
            }
        };
        let max_bytes = fetch::MAX_PAGE.min(MAX_ALL_PAGES / addresses.len().max(1));
        let read = async |url: &String| {
            let url = format!("{url}/signals");
            let page = fetcher.page(&url, self.token.as_deref(), TIMEOUT, max_bytes).await?;
            // Drop the parser's error: it could quote a private server's reply into the status.
            let signals = serde_json::from_slice::<Signals>(&page).ok();
            signals
                .filter(|signals| signals.instance.len() <= MAX_INSTANCE)
                .context("its answer is not a gateway's signals")
        };
        let (answers, mut scrape) =
            (join_all(addresses.iter().map(|one| read(&one.0))).await, Scrape::default());
        for ((url, is_serving), answer) in addresses.into_iter().zip(answers) {
            match answer {
                Ok(signals) => scrape.reports.push(Some(signals)),
                Err(error) if is_serving => {
                    scrape.reports.push(None);
                    scrape.failure.get_or_insert(format!("{url}: {error}"));
                }
                Err(_) => {}
            }
        }
        scrape
    }

    /// Each gateway's URL, and whether it is ready. One that is not ready need not answer.
    async fn addresses(&self) -> anyhow::Result<Vec<(String, bool)>> {
        match &self.source {
            Source::Urls(urls) => Ok(urls.iter().map(|url| (url.clone(), true)).collect()),
            Source::Pods(watched, port) => {
                let (pods, selector) = (watched.pods().await?, &watched.selector);
                let found = Vec::from_iter(pods.iter().filter_map(|(pod, _)| {
                    let address = SocketAddr::new(pod.status.pod_ip.parse().ok()?, *port);
                    Some((format!("http://{address}"), pod.is_ready()))
                }));
                ensure!(!found.is_empty(), "no running pod has the labels `{selector}`");
                ensure!(
                    found.len() <= MAX_GATEWAYS,
                    "over {MAX_GATEWAYS} pods have the labels `{selector}`"
                );
                Ok(found)
            }
        }
    }

    async fn renew_token(&mut self) -> anyhow::Result<()> {
        if let Some(file) = &self.file {
            self.token = Some(file.read()?);
        }
        let is_old = self.token_read.is_none_or(|at| at.elapsed() > TOKEN_TTL);
        let Some((api, SecretRef { name, key })) = self.secret.as_ref().filter(|_| is_old) else {
            return Ok(());
        };
        let secret = api.get(name).await.map_err(super::server_message);
        let mut data = secret.with_context(|| format!("Secret `{name}`"))?.data.unwrap_or_default();
        let token = data.remove(key).with_context(|| format!("Secret `{name}` has no `{key}`"))?;
        self.token =
            Some(anteroom_config::Secret::within(&String::from_utf8_lossy(&token.0)).to_owned());
        self.token_read = Some(Instant::now());
        Ok(())
    }
}
