//! Single sign-on: whose tokens are accepted in place of keys, and which tenant each belongs to.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Budget, Limits};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping with `issuer`, `audience` and `tenant_claim`")]
pub struct Jwt {
    /// The `iss` that tokens must have. Its signing keys are found by OpenID Connect discovery.
    pub issuer: String,
    /// The `aud` that tokens must have.
    pub audience: String,
    /// Where the signing keys are, for a provider with no discovery.
    pub jwks_url: Option<String>,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The claim that names the tenant: a string or a list. `realm_access.roles` names a nested one.
    pub tenant_claim: String,
    /// From values of that claim to tenants. If omitted, a value is a tenant's own name.
    pub tenants: Option<BTreeMap<String, String>>,
    /// The claim that becomes the key's name.
    #[serde(default = "default_subject_claim")]
    pub subject_claim: String,
    /// Limits on each subject; its tenant's apply too.
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// Budgets for each subject; its tenant's apply too.
    #[serde(default)]
    pub budgets: Vec<Budget>,
    /// The most subjects of one tenant that a gateway tracks at one time. Further ones share the name `(other)`.
    #[serde(default = "default_max_subjects")]
    pub max_subjects: u32,
}

impl Jwt {
    /// The name that subjects share beyond `max_subjects`.
    pub const OTHER: &str = "(other)";
    /// Goes before a subject whose name is a key's.
    pub const PREFIX: &str = "jwt:";

    /// Whether no key may have this name.
    pub fn reserves(name: &str) -> bool {
        name == Self::OTHER || name.starts_with(Self::PREFIX)
    }
}

fn default_subject_claim() -> String {
    "sub".to_owned()
}

fn default_max_subjects() -> u32 {
    10_000
}
