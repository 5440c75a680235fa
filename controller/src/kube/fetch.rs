//! Reads pages from pods: gateways' signals and DCGM exporters' metrics.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::address::{AddressRule, Refused};

/// Holds the signals of 10,000 backends.
pub const MAX_PAGE: usize = 4 << 20;

/// An HTTP client that connects only where its rule allows. It follows no redirect, so that neither
/// a request nor its token can be sent on to another address.
pub struct Fetcher {
    client: reqwest::Client,
    rule: Arc<AddressRule>,
}

/// Judges the addresses that will be connected to, so a name cannot change its answer afterwards.
struct Resolver(Arc<AddressRule>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let rule = self.0.clone();
        Box::pin(async move {
            let found: Vec<SocketAddr> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            Ok(Box::new(rule.filter(found)?.into_iter()) as Addrs)
        })
    }
}

fn explain(error: reqwest::Error) -> anyhow::Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<Refused>()) {
        Some(refused) => (*refused).into(),
        None if error.is_timeout() => anyhow!("it timed out"),
        None => anyhow!("it cannot be reached"),
    }
}

impl Fetcher {
    pub fn new(rule: AddressRule) -> reqwest::Result<Self> {
        let rule = Arc::new(rule);
        let builder =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        Ok(Self { client: builder.dns_resolver(Resolver(rule.clone())).build()?, rule })
    }

    pub async fn page(
        &self,
        url: &str,
        token: Option<&str>,
        timeout: Duration,
        max_bytes: usize,
    ) -> anyhow::Result<Bytes> {
        let url: Url = url.parse()?;
        self.rule.check_url(&url)?;
        let request =
            token.into_iter().fold(self.client.get(url), reqwest::RequestBuilder::bearer_auth);
        let reply = request.timeout(timeout).send().await.map_err(explain)?;
        anyhow::ensure!(reply.status().is_success(), "it answers {}", reply.status());
        let body = Limited::new(reqwest::Body::from(reply), max_bytes).collect().await;
        Ok(body.map_err(|_| anyhow!("its answer is too long or broke off"))?.to_bytes())
    }
}
