//! An identity provider's signing keys, kept current.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anteroom_config::Jwt;
use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

/// How long a key that the provider has withdrawn may still be accepted, while the provider can be reached.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// Tokens that name unknown keys cause at most one fetch in this time.
const MIN_FETCH_GAP: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub struct SigningKey {
    pub id: Option<String>,
    /// The only algorithm that it is for, if the provider says.
    pub algorithm: Option<String>,
    pub key: DecodingKey,
}

pub struct Provider {
    /// `None` until they have been fetched once. They are kept while the provider is down.
    keys: ArcSwapOption<Vec<SigningKey>>,
    wanted: Arc<Notify>,
    /// When the latest finished fetch began.
    fetched: watch::Sender<Instant>,
    source: Source,
}

/// Where the keys come from. A reload that leaves this alone keeps them.
#[derive(Clone, PartialEq)]
struct Source {
    issuer: String,
    jwks_url: Option<String>,
    authorities: Option<Vec<u8>>,
}

impl Source {
    fn new(config: &Jwt) -> anyhow::Result<Self> {
        let authorities = config.ca_file.as_ref().map(std::fs::read).transpose();
        let (issuer, jwks_url) = (config.issuer.clone(), config.jwks_url.clone());
        Ok(Self { issuer, jwks_url, authorities: authorities.context("jwt.ca_file")? })
    }

    fn client(&self) -> anyhow::Result<reqwest::Client> {
        // No document or redirect may lead from https to plain http.
        let is_secure = self.jwks_url.as_ref().unwrap_or(&self.issuer).starts_with("https:");
        let mut client = reqwest::Client::builder().timeout(FETCH_TIMEOUT).https_only(is_secure);
        if let Some(pem) = &self.authorities {
            let roots = reqwest::Certificate::from_pem_bundle(pem).context("jwt.ca_file")?;
            ensure!(!roots.is_empty(), "jwt.ca_file holds no certificate");
            client = client.tls_certs_only(roots);
        }
        if !is_secure {
            // A proxy could change the keys on their way.
            client = client.no_proxy();
        }
        Ok(client.build()?)
    }

    async fn fetch(&self, http: &reqwest::Client) -> anyhow::Result<Vec<SigningKey>> {
        let url = match &self.jwks_url {
            Some(url) => url.clone(),
            None => {
                let base = self.issuer.trim_end_matches('/');
                let found = get(http, &format!("{base}/.well-known/openid-configuration")).await?;
                let issuer = &found["issuer"];
                ensure!(
                    *issuer == *self.issuer,
                    "the provider calls itself {issuer}; make `jwt.issuer` that"
                );
                found["jwks_uri"].as_str().context("discovery gives no `jwks_uri`")?.to_owned()
            }
        };
        let set = get(http, &url).await?;
        let keys = set["keys"].as_array().with_context(|| format!("{url} lists no `keys`"))?;
        Ok(keys.iter().filter_map(signing_key).collect())
    }
}

async fn get(http: &reqwest::Client, url: &str) -> anyhow::Result<Value> {
    let (mut reply, mut text) = (http.get(url).send().await?.error_for_status()?, Vec::new());
    while let Some(chunk) = reply.chunk().await? {
        text.extend_from_slice(&chunk);
        ensure!(text.len() <= MAX_DOCUMENT_BYTES, "{url} is too large");
    }
    serde_json::from_slice(&text).with_context(|| format!("{url} is not JSON"))
}

/// `None` for a key of an unknown kind, one for encryption, and a shared secret, with which any reader could sign.
fn signing_key(entry: &Value) -> Option<SigningKey> {
    let jwk: Jwk = serde_json::from_value(entry.clone()).ok()?;
    let key = DecodingKey::from_jwk(&jwk).ok().filter(|it| it.family() != AlgorithmFamily::Hmac)?;
    let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
    let algorithm = entry["alg"].as_str().map(str::to_owned);
    signs.then_some(SigningKey { id: jwk.common.key_id, algorithm, key })
}

impl Provider {
    /// Checks what [`start`](Self::start) could fail on.
    pub fn verify(config: &Jwt) -> anyhow::Result<()> {
        Source::new(config)?.client().map(drop)
    }

    /// Fetches on the current runtime for as long as it lives. Returns `old` if that has the same source.
    pub fn start(config: &Jwt, old: Option<&Arc<Self>>) -> anyhow::Result<Arc<Self>> {
        let source = Source::new(config)?;
        if let Some(old) = old.filter(|old| old.source == source) {
            return Ok(old.clone());
        }
        let (http, wanted) = (source.client()?, Arc::<Notify>::default());
        let fetched = watch::Sender::new(Instant::now());
        let this = Arc::new(Self { keys: None.into(), wanted: wanted.clone(), fetched, source });
        tokio::spawn(follow(Arc::downgrade(&this), http, wanted));
        Ok(this)
    }

    pub fn keys(&self) -> Option<Arc<Vec<SigningKey>>> {
        self.keys.load_full()
    }

    /// Returns once a fetch that began after this call has ended, or once `is_enough` holds for the keys.
    pub async fn refresh(&self, is_enough: impl Fn(&[SigningKey]) -> bool) {
        let (asked, mut fetched) = (Instant::now(), self.fetched.subscribe());
        self.wanted.notify_one();
        let is_done =
            |&began: &Instant| began >= asked || self.keys().is_some_and(|it| is_enough(&it));
        let _ = timeout(MIN_FETCH_GAP + FETCH_TIMEOUT, fetched.wait_for(is_done)).await;
    }
}

async fn follow(provider: Weak<Provider>, http: reqwest::Client, wanted: Arc<Notify>) {
    while let Some(provider) = provider.upgrade() {
        let began = Instant::now();
        match provider.source.fetch(&http).await {
            Ok(keys) => provider.keys.store(Some(keys.into())),
            Err(error) => {
                tracing::error!(
                    why = format!("{error:#}"),
                    "cannot fetch the keys that sign tokens"
                );
            }
        }
        provider.fetched.send_replace(began);
        drop(provider);
        sleep(MIN_FETCH_GAP).await;
        let _ = timeout(REFRESH_INTERVAL - MIN_FETCH_GAP, wanted.notified()).await;
    }
}
