//! Several gateways in front of the same backends.
//!
//! Each publishes a [`Summary`] a few times a second: what it has running on each backend, and
//! what each tenant asks of it. From the same summaries all work out the same division of the
//! pool, and each paces itself to its part.

mod division;

use serde::{Deserialize, Serialize};

pub(crate) use self::division::divide;
use crate::PeerClass;

/// Whether this gateway shares its backends with others, and with how many in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    Standalone,
    /// One of this many. Redis enforces the buckets and caps.
    Connected(u32),
    /// One of this many, without Redis. It keeps to its share of every limit, rounded up, and
    /// assumes that the others are as busy as itself.
    Disconnected(u32),
}

impl Sharing {
    pub fn gateways(self) -> u32 {
        match self {
            Self::Standalone => 1,
            Self::Connected(gateways) | Self::Disconnected(gateways) => gateways.max(1),
        }
    }

    pub(crate) fn cap(self, cap: u32) -> u32 {
        if let Self::Disconnected(_) = self { cap.div_ceil(self.gateways()) } else { cap }
    }
}

/// What a concurrency cap belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CapScope {
    Key(crate::KeyId),
    /// The tenant of this key.
    TenantOf(crate::KeyId),
    Backend(crate::PoolId, crate::BackendId),
}

/// Stored in Redis as JSON, so fields may be added and never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub pools: Vec<PoolSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolSummary {
    pub name: String,
    /// This gateway's estimate for the whole pool, in work a second.
    pub capacity: Option<f32>,
    /// The part of its work that is prefill.
    pub prefill_part: f32,
    /// Whether it has requests waiting or has just refused some.
    #[serde(rename = "is_pressed")]
    pub is_saturated: bool,
    /// The highest class for which that holds.
    pub saturated_class: Option<String>,
    /// For each backend in use, by name: the sequences and context tokens in flight, the same two
    /// for those that are decoding, and the fresh and cached prompt tokens sent per second.
    pub backends: Vec<(String, [f32; 6])>,
    /// Class, tenant, the tenant's weight, and the work a second that it asks for. Tenants
    /// beyond the largest are lumped together under the empty name.
    pub demand: Vec<(String, String, f32, f32)>,
    /// For each backend in use, what each class has on it. Empty unless some class yields.
    pub classes: Vec<(String, Vec<(String, PeerClass)>)>,
    /// The backends that it keeps higher classes off, for the sake of a long prefill.
    pub avoided: Vec<String>,
}
