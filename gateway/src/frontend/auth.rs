//! Finds the caller that a request's key belongs to, and slows down addresses that keep guessing.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admin::bearer;
use anteroom_config::{Config, Digest};
use foldhash::{HashMap, fast::RandomState};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use crate::lifecycle::Caller;

/// Wrong keys that one address may send before their 401 is delayed: a burst, then so many a second.
const FAILURE_BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();
const FAILURES_PER_SECOND: NonZeroU32 = NonZeroU32::new(10).unwrap();
const DELAY: Duration = Duration::from_secs(1);
/// Addresses are hashed into this many counters, which bounds the limiter's memory.
const COUNTERS: u64 = 16_384;

pub struct Keys {
    /// Whether any key is configured, a revoked one included.
    has_any: bool,
    callers: HashMap<Digest, Arc<Caller>>,
    anonymous: Option<Arc<Caller>>,
}

impl Keys {
    pub fn new(config: &Config) -> Self {
        let mut keys = config.tenants.iter().flat_map(|tenant| &tenant.keys);
        let has_any = keys.any(|key| key.sha256.is_some() || key.is_revoked());
        Self { has_any, callers: HashMap::default(), anonymous: None }
    }

    /// With no digest, the caller is the anonymous one.
    pub fn insert(&mut self, digest: Option<Digest>, caller: Caller) {
        match digest {
            Some(digest) => _ = self.callers.insert(digest, Arc::new(caller)),
            None => self.anonymous = Some(Arc::new(caller)),
        }
    }

    /// Both key headers are tried, since some clients fill one with a placeholder. SDKs insist on
    /// sending a key, so where none is configured any key is anonymous. Where some are, an unknown
    /// key is refused.
    pub fn authenticate(&self, headers: &HeaderMap) -> Option<Arc<Caller>> {
        let authorization = headers.get(AUTHORIZATION).and_then(|value| bearer(value.as_bytes()));
        let given = [authorization, headers.get("x-api-key").map(HeaderValue::as_bytes)];
        let known = given.iter().flatten().find_map(|key| self.callers.get(&Digest::of(key)));
        let is_keyless = !self.has_any || given == [None, None];
        known.or(self.anonymous.as_ref().filter(|_| is_keyless)).cloned()
    }
}

/// Only failures are delayed. Behind a load balancer all clients share an address, so a valid key
/// must not suffer for it.
pub struct FailureLimiter {
    limiter: DefaultKeyedRateLimiter<u64>,
    hasher: RandomState,
}

impl Default for FailureLimiter {
    fn default() -> Self {
        let quota = Quota::per_second(FAILURES_PER_SECOND).allow_burst(FAILURE_BURST);
        Self { limiter: RateLimiter::keyed(quota), hasher: RandomState::default() }
    }
}

impl FailureLimiter {
    /// Counts a failure, and waits if the address has had too many.
    pub async fn slow_down(&self, address: IpAddr) {
        // One IPv6 host can use any address of its /64.
        let network = match address.to_canonical() {
            IpAddr::V4(address) => u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits() >> 64 << 64,
        };
        if self.limiter.check_key(&(self.hasher.hash_one(network) % COUNTERS)).is_err() {
            tracing::warn!(%address, "an address keeps sending unknown keys; delaying its 401s");
            tokio::time::sleep(DELAY).await;
        }
    }
}
