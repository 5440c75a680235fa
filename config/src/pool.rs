//! Pools and their backends.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ByteSize, Secret, Span};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a pool with `name` and `backends`")]
pub struct Pool {
    /// The name in logs, metrics and signals.
    pub name: String,
    /// The models it serves; learned from the backends' `/v1/models` if omitted.
    pub models: Option<Vec<String>>,
    /// Backends by URL, such as `http://127.0.0.1:8000`.
    #[serde(default)]
    pub backends: Vec<BackendUrl>,
    /// Backends by DNS: a URL whose every address is one, looked up every 2 s.
    pub dns: Option<BackendUrl>,
    /// Backends among Kubernetes pods: those that are ready.
    pub kubernetes: Option<Kubernetes>,
    /// Backends, by URL, that get no new requests and finish those that they have.
    #[serde(default)]
    pub drain: Vec<BackendUrl>,
    /// How long requests wait while discovery finds no backend at all.
    #[serde(default = "default_cold_start_timeout")]
    pub cold_start_timeout: Span,
    /// The time over which a newly discovered backend rises to a fixed cap. Pacing eases one in by itself.
    #[serde(default = "default_ease_in")]
    pub ease_in: Span,
    /// The latency that admitted requests should see.
    #[serde(default, skip_serializing_if = "Objectives::is_empty")]
    pub objectives: Objectives,
    /// A fixed cap on each backend's requests. If omitted, dispatch is paced to the objectives.
    pub max_concurrency_per_backend: Option<u32>,
    /// The most requests that may wait.
    #[serde(default = "default_max_queue")]
    pub max_queue: u32,
    /// The most bytes of request bodies that may wait.
    #[serde(default = "default_max_queue_bytes")]
    pub max_queue_bytes: ByteSize,
    /// The key that the backends expect, sent as a bearer token.
    pub api_key: Option<Secret>,
    /// A PEM file of the authorities to trust for `https` backends, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Gives every tenant its own `cache_salt`, so that none can time another's cached prompts. If omitted,
    /// it is on when there are several tenants.
    pub isolate_prefix_cache: Option<bool>,
    /// Reads the backends' `/metrics` to help pacing.
    #[serde(default = "crate::gateway::yes")]
    pub engine_metrics: bool,
    /// Continues a stream on another backend if its own dies, hangs or aborts it.
    #[serde(default = "crate::gateway::yes")]
    pub continue_streams: bool,
    /// How backends are probed.
    #[serde(default)]
    pub health: Health,
    /// How long a backend may take.
    #[serde(default)]
    pub timeouts: Timeouts,
}

impl Pool {
    pub fn is_discovered(&self) -> bool {
        self.dns.is_some() || self.kubernetes.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `selector` and `port`")]
pub struct Kubernetes {
    /// The pods' namespace; the gateway's own if omitted.
    pub namespace: Option<String>,
    /// Their labels, as `app=llama` or `{app: llama}`.
    pub selector: Selector,
    /// The port on which they serve HTTP.
    pub port: NonZeroU16,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected labels, as `app=llama` or `{app: llama}`")]
pub enum Selector {
    Text(String),
    Labels(BTreeMap<String, String>),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Labels(labels) => f.write_str(
                &labels
                    .iter()
                    .map(|(name, value)| format!("{name}={value}"))
                    .collect::<Vec<_>>()
                    .join(","),
            ),
        }
    }
}

/// Loading a model takes minutes, and the official SDKs wait for ten minutes.
fn default_cold_start_timeout() -> Span {
    Span::from_secs(300)
}

fn default_ease_in() -> Span {
    Span::from_secs(10)
}

fn default_max_queue() -> u32 {
    1000
}

/// Holds a full default queue of 256 KiB prompts. It is a quarter of the default `max_buffered_bytes`.
fn default_max_queue_bytes() -> ByteSize {
    ByteSize::mebibytes(256)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{ttft: 3s, inter_token: 50ms}`")]
pub struct Objectives {
    /// Time to the first token, counting the wait in the gateway.
    pub ttft: Option<Span>,
    /// A request's mean time between tokens.
    pub inter_token: Option<Span>,
}

impl Objectives {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a mapping such as `{path: /health}`")]
pub struct Health {
    /// Any status under 500 passes. For SGLang use `/ready`: its `/health` runs the model.
    pub path: String,
    /// The time between probes.
    pub interval: Span,
    /// How long a probe may take.
    pub timeout: Span,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            path: "/health".to_owned(),
            interval: Span::from_secs(1),
            timeout: Span::from_secs(5),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a mapping of durations")]
pub struct Timeouts {
    /// To open a connection, TLS included.
    pub connect: Span,
    /// Until a reply starts. A reply that is not streamed starts only when it is complete.
    pub response: Span,
    /// How long a reply and its whole backend may both be silent.
    pub silence: Span,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Span::from_secs(2),
            // The official SDKs give up after the same time.
            response: Span::from_secs(600),
            silence: Span::from_secs(120),
        }
    }
}

/// Where a backend listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackendUrl {
    pub tls: bool,
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    /// Put before every route; empty, or starts with a slash and does not end with one.
    pub prefix: String,
}

impl BackendUrl {
    pub fn authority(&self) -> String {
        match self.host.contains(':') {
            true => format!("[{}]:{}", self.host, self.port),
            false => format!("{}:{}", self.host, self.port),
        }
    }
}

impl FromStr for BackendUrl {
    type Err = &'static str;

    /// A final `/v1` is dropped: SDK base URLs carry it, and the routes add it again.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = "expected a URL such as http://127.0.0.1:8000";
        let uri: Uri = text.parse().map_err(|_| SHAPE)?;
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(SHAPE),
        };
        let authority = uri.authority().filter(|found| !found.host().is_empty()).ok_or(SHAPE)?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err("a backend URL takes no user or query; give a key with `api_key`");
        }
        let port = match authority.port_u16() {
            Some(port) => port,
            None if authority.as_str() != authority.host() => {
                return Err("the port must be a number up to 65535");
            }
            None if tls => 443,
            None => 80,
        };
        let path = uri.path().trim_end_matches('/');
        Ok(Self {
            tls,
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port,
            prefix: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
        })
    }
}

impl fmt::Display for BackendUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority(), self.prefix)
    }
}
