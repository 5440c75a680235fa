//! Why a request was not served, and when to try again.

use serde::Serialize;

use crate::{Bottleneck, Seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    RateRequests,
    RateTokens,
    /// Held back by its own key's or tenant's cap.
    Concurrency,
    /// The prompt alone is more than a token bucket holds.
    ExceedsLimit,
    /// Admission keeps no budgets. It is told of this one in dry-run, so that the request takes no one's room.
    Budget,
    QueueFull,
    QueueTimeout,
    /// Predicted to miss its deadline.
    Overloaded,
    NoBackend,
    /// A reload removed its key.
    KeyRemoved,
    /// A reload removed its pool.
    PoolRemoved,
}

impl Reason {
    /// The error code that clients see.
    pub fn code(self) -> &'static str {
        match self {
            Self::RateRequests => "rate_limit_requests",
            Self::RateTokens => "rate_limit_tokens",
            Self::Concurrency => "rate_limit_concurrency",
            Self::ExceedsLimit => "request_exceeds_limit",
            Self::Budget => "budget_exhausted",
            Self::QueueFull => "queue_full",
            Self::QueueTimeout => "queue_timeout",
            Self::Overloaded => "overloaded",
            Self::NoBackend => "no_backend",
            Self::KeyRemoved => "invalid_api_key",
            Self::PoolRemoved => "model_not_found",
        }
    }

    /// Whether more backends would have helped.
    pub fn is_lack_of_capacity(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueTimeout | Self::Overloaded | Self::NoBackend)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refusal {
    pub reason: Reason,
    /// Infinite when waiting cannot help.
    pub retry_after: Seconds,
    /// For a lack of capacity: why the backends took no more.
    pub bottleneck: Option<Bottleneck>,
    /// For a key's or a tenant's own limit: which.
    pub limit: Option<Limit>,
}

/// One of the `limits` of a key or of its tenant, or their `budgets`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Limit {
    /// `key` or `tenant`.
    pub of: &'static str,
    /// Its field in the configuration.
    pub field: &'static str,
    /// 0 for `budgets`.
    pub value: u64,
}

impl Limit {
    /// `account` is 0 for a key, and 1 for its tenant.
    pub(crate) fn new(account: usize, field: &'static str, value: f64) -> Option<Self> {
        Some(Self { of: ["key", "tenant"].get(account)?, field, value: value as u64 })
    }
}

impl Refusal {
    /// The longest `Retry-After` that every official SDK obeys.
    pub const LONGEST_OBEYED: Seconds = 60.0;

    pub fn forever(reason: Reason) -> Self {
        Self { reason, retry_after: f64::INFINITY, bottleneck: None, limit: None }
    }
}
