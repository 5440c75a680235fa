//! The top of the gateway's configuration file.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ByteSize, Jwt, Model, Objectives, Pool, Problem, Redis, Secret, Span, Store, Tenant};

/// An Anteroom gateway.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with at least `pools`")]
pub struct Config {
    /// The IP address and port that clients connect to. Needs a restart.
    #[serde(default = "default_listen")]
    pub listen: SocketAddr,
    /// Serves clients over TLS. Certificates reload; turning it on or off needs a restart.
    pub tls: Option<Tls>,
    /// The port for health, metrics, signals and the dashboard.
    #[serde(default)]
    pub admin: Admin,
    /// In `dry-run`, limits and queueing only record what they would have done.
    #[serde(default)]
    pub mode: Mode,
    /// Writes one JSON line per request to standard output.
    #[serde(default = "yes")]
    pub access_log: bool,
    /// Serves requests that carry no key, as the tenant `anonymous`.
    #[serde(default)]
    pub anonymous: bool,
    /// Worker threads; one per core if omitted. Needs a restart.
    pub threads: Option<NonZeroU16>,
    /// Bounds on what clients may send and how slowly.
    #[serde(default)]
    pub http: Http,
    /// How long new requests are still served after SIGTERM, while load balancers notice.
    #[serde(default)]
    pub drain_delay: Span,
    /// How long requests may run on after SIGTERM.
    #[serde(default = "default_drain_timeout")]
    pub drain_timeout: Span,
    /// The Unix socket over which `serve --upgrade` takes this process's listeners.
    pub upgrade_socket: Option<PathBuf>,
    /// Shares limits, caps and pacing with other gateways. Needs a restart.
    pub redis: Option<Redis>,
    /// Keeps usage, issued keys and batch jobs. Budgets need it.
    pub store: Option<Store>,
    /// Accepts an identity provider's tokens in place of keys.
    pub jwt: Option<Jwt>,
    /// Priority classes, highest first; `interactive`, `standard` and `batch` if omitted.
    #[serde(default = "default_classes")]
    pub classes: Vec<Class>,
    /// Groups of backends that serve the same models.
    pub pools: Vec<Pool>,
    /// Public model names. A model that a pool serves needs no entry.
    #[serde(default)]
    pub models: Vec<Model>,
    /// Who may use the gateway. Required unless `anonymous` is set.
    #[serde(default)]
    pub tenants: Vec<Tenant>,
    /// Every file that this configuration was read from or names.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
    /// Mistakes that a gateway runs with, and that `anteroom check` reports.
    #[serde(skip)]
    pub warnings: Vec<Problem>,
}

impl Config {
    /// The class of a tenant that names none: `standard`, or else the middle one.
    pub fn default_class(&self) -> usize {
        self.class_index("standard").unwrap_or(self.classes.len() / 2)
    }

    pub fn class_index(&self, name: &str) -> Option<usize> {
        self.classes.iter().position(|class| class.name == name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Enforce,
    DryRun,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `cert` and `key`")]
pub struct Tls {
    /// A PEM file with the certificate chain.
    pub cert: PathBuf,
    /// A PEM file with the private key.
    pub key: PathBuf,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{listen: 127.0.0.1:9090}`")]
pub struct Admin {
    /// Its address; 127.0.0.1:9090 if omitted and free. Needs a restart.
    pub listen: Option<SocketAddr>,
    /// The bearer token for everything but health, and but metrics on loopback. Off loopback,
    /// those routes are closed without one.
    pub token: Option<Secret>,
    /// Serves `/metrics`, with tenants' names and usage, to anyone who can reach the port.
    #[serde(default)]
    pub public_metrics: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a mapping of limits")]
pub struct Http {
    /// The largest request body.
    pub max_body_bytes: ByteSize,
    /// The most memory that request bodies may hold together. A running stream keeps its body,
    /// to be continued, while half of this is free.
    pub max_buffered_bytes: ByteSize,
    /// Further client connections are closed at once. The process's own limits may allow fewer.
    pub max_connections: u32,
    /// How long a connection may take to send a request's headers, idle time included.
    pub idle_timeout: Span,
    /// How long a client may take to send a request's body.
    pub body_timeout: Span,
    /// How long a client may leave a reply unread.
    pub write_timeout: Span,
    /// The origins whose pages may call the gateway from a browser, such as `https://app.example`, or `*`.
    pub cors_origins: Vec<String>,
}

impl Default for Http {
    fn default() -> Self {
        Self {
            max_body_bytes: ByteSize::mebibytes(32),
            max_buffered_bytes: ByteSize::mebibytes(1024),
            max_connections: 100_000,
            // Longer than the 60 s for which load balancers usually keep a connection idle.
            idle_timeout: Span::from_secs(75),
            body_timeout: Span::from_secs(30),
            write_timeout: Span::from_secs(30),
            cors_origins: Vec::new(),
        }
    }
}

impl Http {
    /// An entry of `cors_origins` as browsers send it. `None` if it is not an origin.
    pub fn origin(entry: &str) -> Option<String> {
        let origin = entry.trim().trim_end_matches('/').to_ascii_lowercase();
        let (scheme, host) = origin.split_once("://")?;
        let is_host = host.parse::<http::uri::Authority>().is_ok() && !host.contains(['@', '*']);
        let default_port = if scheme == "https" { ":443" } else { ":80" };
        is_host.then(|| origin.trim_end_matches(default_port).to_owned())
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a class with `name` and `queue_timeout`")]
pub struct Class {
    /// The name that tenants, keys and `x-anteroom-class` use.
    pub name: String,
    /// The longest a request waits for a backend; `0s` never waits.
    pub queue_timeout: Span,
    /// The share of dispatched work, from 0 to 1, that higher classes cannot take from it.
    #[serde(default)]
    pub min_share: f64,
    /// Waits its whole timeout, and does not count against the pool's objectives.
    #[serde(default)]
    pub best_effort: bool,
    /// Its running requests give way to higher classes, and go on later. It defaults to `best_effort`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preemptible: Option<bool>,
    /// The class's own objectives. Each field that is set takes the place of the pool's.
    #[serde(default, skip_serializing_if = "Objectives::is_empty")]
    pub objectives: Objectives,
}

impl Class {
    pub fn is_preemptible(&self) -> bool {
        self.preemptible.unwrap_or(self.best_effort)
    }
}

fn default_listen() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 8080).into()
}

fn default_drain_timeout() -> Span {
    Span::from_secs(600)
}

pub(crate) fn yes() -> bool {
    true
}

fn default_classes() -> Vec<Class> {
    let class = |name: &str, seconds| Class {
        name: name.to_owned(),
        queue_timeout: Span::from_secs(seconds),
        min_share: 0.0,
        best_effort: false,
        preemptible: None,
        objectives: Objectives::default(),
    };
    vec![
        class("interactive", 2),
        class("standard", 10),
        Class { min_share: 0.05, best_effort: true, ..class("batch", 120) },
    ]
}
