//! Where usage, issued keys and batch jobs are kept, and the budgets that are counted there.

use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Amount, ByteSize, Secret};

/// Exactly one of `path` and `url` is given.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`{path: anteroom.db}` or `{url: {env: DATABASE_URL}}`")]
pub struct Store {
    /// A SQLite file on a local disk, for one gateway. It is created if need be. Needs a restart.
    pub path: Option<PathBuf>,
    /// A `postgres://` URL, for any number of gateways. Needs a restart.
    pub url: Option<Secret>,
    /// The most that one tenant's files may hold.
    #[serde(default = "default_max_bytes_per_tenant")]
    pub max_bytes_per_tenant: ByteSize,
    /// The most batch rows that one gateway has under way; one of several tenants may have half. A row counts once for each 16 KiB. Needs a restart.
    #[serde(default = "default_max_running_rows")]
    pub max_running_rows: NonZeroU16,
}

fn default_max_bytes_per_tenant() -> ByteSize {
    ByteSize::mebibytes(10 << 10)
}

fn default_max_running_rows() -> NonZeroU16 {
    const { NonZeroU16::new(2048).unwrap() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a budget such as `{period: month, tokens: 50000000}`")]
pub struct Budget {
    /// `day` or `month`, by the calendar in UTC.
    pub period: Period,
    /// The input and output tokens that it allows.
    pub tokens: Option<u64>,
    /// The cost that it allows, in the unit of the models' prices.
    pub cost: Option<Amount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    Month,
}

impl Period {
    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }
}
