//! Calls to a running gateway's admin port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anteroom_config::{BackendUrl, Host, Secret};
use anyhow::{Context, anyhow, bail};
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;

const TOKEN_VARIABLE: &str = "ANTEROOM_ADMIN_TOKEN";
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "The gateway")]
pub struct AdminPort {
    /// Its admin port, whose token is read from ANTEROOM_ADMIN_TOKEN [default: http://127.0.0.1:9090]
    #[arg(long, visible_alias = "admin", value_name = "URL", global = true)]
    url: Option<BackendUrl>,
    /// Take the admin port and its token from this configuration file
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl AdminPort {
    fn find(&self) -> anyhow::Result<(Url, Option<String>)> {
        let config = self.config.as_ref().map(|path| anteroom_config::load(path, &Host));
        let admin = config.transpose()?.map(|config| config.admin).unwrap_or_default();
        let mut address = admin.listen.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, 9090)));
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = self.url.as_ref().map_or(format!("http://{address}"), ToString::to_string);
        let token = admin.token.map(|token| token.expose().to_owned());
        Ok((url.parse()?, token.or_else(|| std::env::var(TOKEN_VARIABLE).ok())))
    }

    /// Returns the reply's text. An error has the gateway's own message.
    #[tokio::main(flavor = "current_thread")]
    pub async fn call(
        &self,
        (method, path): (Method, &[&str]),
        query: &[(&str, &Option<String>)],
        body: Option<Value>,
    ) -> anyhow::Result<String> {
        let (base, token) = self.find()?;
        let mut url = base.clone();
        url.path_segments_mut()
            .map_err(|()| anyhow!("{base} has no path"))?
            .pop_if_empty()
            .extend(path);
        let given = query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        url.query_pairs_mut().extend_pairs(given);
        let mut request = anteroom_loadtest::http_load::http_client()?.request(method, url);
        if let Some(token) = &token {
            request = request.bearer_auth(Secret::within(token));
        }
        if let Some(body) = &body {
            request = request.json(body);
        }
        let reply = request.timeout(TIMEOUT).send().await.map_err(reqwest::Error::without_url);
        let reply = reply
            .with_context(|| format!("no admin port answers at {base}; --url names another"))?;
        let (status, text) = (reply.status(), reply.text().await?);
        let said = || serde_json::from_str::<Value>(&text).unwrap_or_default();
        match status {
            _ if status.is_success() => Ok(text),
            StatusCode::UNAUTHORIZED => {
                bail!("{text}This command reads it from {TOKEN_VARIABLE}, or from --config.")
            }
            _ => match said()["error"]["message"].as_str() {
                Some(message) => bail!("{message}"),
                None => bail!("{base} answered {status}; is it a gateway's admin port?"),
            },
        }
    }
}
