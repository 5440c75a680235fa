//! Where gateways keep the state that they share.

use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Secret, Span};

/// Exactly one of `url`, `sentinel` and `cluster` is given.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{url: redis://127.0.0.1:6379}`")]
pub struct Redis {
    /// A single server, as `redis://[user@]host:port[/db]`, or `rediss://` for TLS.
    pub url: Option<String>,
    /// A master found through Sentinel.
    pub sentinel: Option<Sentinel>,
    /// The URLs of some nodes of a cluster.
    pub cluster: Option<Vec<String>>,
    /// The password of the servers that hold the data.
    pub password: Option<Secret>,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Starts every key. Gateways with the same prefix act as one.
    #[serde(default = "default_key_prefix")]
    pub key_prefix: String,
    /// How long a request waits for Redis before the gateway does without it.
    #[serde(default = "default_timeout")]
    pub timeout: Span,
    /// Without Redis: enforce this gateway's `share` of each limit, or `refuse` limited requests.
    #[serde(default)]
    pub on_failure: OnFailure,
    /// How many gateways to assume until Redis has been reached once. If omitted, the gateway is not ready
    /// until then.
    pub replicas: Option<NonZeroU16>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `master` and `urls`")]
pub struct Sentinel {
    /// The master's name.
    pub master: String,
    /// The sentinels. With `rediss://` the master is reached over TLS too.
    pub urls: Vec<String>,
    /// The sentinels' own password.
    pub password: Option<Secret>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum OnFailure {
    #[default]
    Share,
    Refuse,
}

/// Leaves out the URLs, which may hold a password.
impl std::fmt::Debug for Redis {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Redis").field("key_prefix", &self.key_prefix).finish_non_exhaustive()
    }
}

fn default_key_prefix() -> String {
    "anteroom".to_owned()
}

fn default_timeout() -> Span {
    Span::from_millis(100)
}
