//! Tenants, their keys and their limits.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Budget, Digest};

/// The name of the tenant, and of its key, under which requests with no key run.
pub const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a tenant with `name` and `keys`")]
pub struct Tenant {
    /// The name in logs and metrics. A tenant called `anonymous` governs requests with no key.
    pub name: String,
    /// Its share within a class when tenants compete.
    #[serde(default = "default_weight")]
    pub weight: f64,
    /// The class of its keys; `standard` if omitted, or the middle class if none has that name.
    pub class: Option<String>,
    /// Limits on all its keys together.
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// Budgets for all its keys together.
    #[serde(default)]
    pub budgets: Vec<Budget>,
    /// The only models that its keys may use; all if omitted.
    pub models: Option<Vec<String>>,
    /// Its API keys.
    #[serde(default)]
    pub keys: Vec<Key>,
}

impl Tenant {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            weight: default_weight(),
            class: None,
            limits: Limits::default(),
            budgets: Vec::new(),
            models: None,
            keys: Vec::new(),
        }
    }
}

pub(crate) fn default_weight() -> f64 {
    1.0
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a key with `name` and one of `sha256`, `env`, `file`")]
pub struct Key {
    /// The name in logs. Bucket levels follow the name, so a rotated key keeps them.
    pub name: String,
    /// The key's SHA-256 in hex, as `anteroom key` prints it.
    // Loading fills this in from `env` or `file`; only the anonymous key and revoked ones have none.
    pub sha256: Option<Digest>,
    /// The environment variable that holds the key.
    pub env: Option<String>,
    /// The file that holds the key. Deleting or emptying it revokes the key.
    pub file: Option<PathBuf>,
    /// Its class, in place of the tenant's.
    pub class: Option<String>,
    /// Limits on this key; the tenant's apply too.
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// Budgets for this key; the tenant's apply too.
    #[serde(default)]
    pub budgets: Vec<Budget>,
    /// The only models it may use, within its tenant's; all if omitted.
    pub models: Option<Vec<String>>,
    /// The pool for requests that name no model.
    pub pool: Option<String>,
}

impl Key {
    /// Its file no longer holds a key.
    pub fn is_revoked(&self) -> bool {
        self.sha256.is_none() && self.file.is_some()
    }
}

/// An absent limit is no limit; 0 allows nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping such as `{requests_per_minute: 600}`")]
pub struct Limits {
    /// How fast the request bucket refills.
    pub requests_per_minute: Option<u64>,
    /// How fast the token bucket refills. Prompt and output tokens both count.
    pub tokens_per_minute: Option<u64>,
    /// The size of the request bucket; one minute's worth if omitted.
    pub burst_requests: Option<u64>,
    /// The size of the token bucket; one minute's worth if omitted.
    pub burst_tokens: Option<u64>,
    /// The most requests running at once. Further ones wait in the queue.
    pub max_concurrency: Option<u32>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
