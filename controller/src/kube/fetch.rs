//! Reads pages from pods: gateways' signals and DCGM exporters' metrics.

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};

/// Holds the signals of 10,000 backends.
pub const MAX_PAGE: usize = 4 << 20;

/// It follows no redirect, so that a token goes only where it was meant to.
pub fn client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build()
}

pub async fn page(request: reqwest::RequestBuilder, max_bytes: usize) -> anyhow::Result<Bytes> {
    let reply = request.send().await.map_err(|error| match error.is_timeout() {
        true => anyhow!("it timed out"),
        false => anyhow!("it cannot be reached"),
    })?;
    anyhow::ensure!(reply.status().is_success(), "it answers {}", reply.status());
    let body = Limited::new(reqwest::Body::from(reply), max_bytes).collect().await;
    Ok(body.map_err(|_| anyhow!("its answer is too long or broke off"))?.to_bytes())
}
