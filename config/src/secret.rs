//! Keys and tokens: where they come from, and the digest by which they are compared.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest as _, Sha256};

/// The SHA-256 of a key. The gateway keeps only this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(secret: &[u8]) -> Self {
        Self(Sha256::digest(secret).into())
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    /// The error does not quote the text: it may be a key pasted in the wrong place.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(
            |_| "expected the key's SHA-256 as 64 hex digits, not the key; `anteroom key` prints one",
        )?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Begins every key that Anteroom makes.
pub const KEY_PREFIX: &str = "sk-ar-";

/// An API key, from 192 random bits: too many to guess, so a plain hash is safe to store.
pub fn new_key(random: [u8; 24]) -> String {
    format!("{KEY_PREFIX}{}", hex::encode(random))
}

/// A secret kept outside the configuration file.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`{env: NAME}` or `{file: PATH}`")]
pub struct Secret {
    /// The environment variable that holds it.
    pub env: Option<String>,
    /// The file that holds it.
    pub file: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) value: String,
}

impl Secret {
    /// The secret in a file's text, without a byte order mark or surrounding white space.
    pub fn within(text: &str) -> &str {
        text.trim_start_matches('\u{feff}').trim()
    }

    /// What a bearer token must hash to. Nothing matches a secret that has been revoked.
    pub fn digest(&self) -> Digest {
        if self.value.is_empty() { Digest([0; 32]) } else { Digest::of(self.value.as_bytes()) }
    }

    pub fn expose(&self) -> &str {
        &self.value
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("env", &self.env).field("file", &self.file).finish()
    }
}
