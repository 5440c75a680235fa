//! Finds the caller that a request's key belongs to, and slows down addresses that keep guessing.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admin::bearer;
use anteroom_config::{Budget, Config, Digest, Jwt, KEY_PREFIX};
use anteroom_store::{Time, now};
use foldhash::{HashMap, HashSet, fast::RandomState};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use super::jwt::{Claims, Token};
use super::{Frontend, Tables};
use crate::lifecycle::{Caller, Origin, Rejection, RoutingTable, Tenancy};
use crate::scheduler::KeyHandle;
use crate::telemetry::Telemetry;

/// Wrong keys that one address may send before their 401 is delayed: a burst, then so many a second.
const FAILURE_BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();
const FAILURES_PER_SECOND: NonZeroU32 = NonZeroU32::new(10).unwrap();
const DELAY: Duration = Duration::from_secs(1);
/// Addresses are hashed into this many counters, which bounds the limiter's memory.
const COUNTERS: u64 = 16_384;

/// The tenants and keys of the configuration file.
pub struct Keys {
    /// Whether any key is configured, a revoked one included, or tokens are accepted.
    has_any: bool,
    callers: HashMap<Digest, Arc<Caller>>,
    anonymous: Option<Arc<Caller>>,
    tenants: HashMap<Arc<str>, Listed>,
}

pub struct Listed {
    /// Among the tenants in the file.
    place: usize,
    pub shared: Arc<Tenancy>,
    /// By name.
    pub callers: HashMap<Arc<str>, Arc<Caller>>,
    /// The names of its keys whose files are empty.
    pub revoked: HashSet<String>,
}

impl Keys {
    /// `handles` are by tenant, then key.
    pub fn new(config: &Config, handles: Vec<Vec<KeyHandle>>, telemetry: &Telemetry) -> Self {
        let mut keys = config.tenants.iter().flat_map(|tenant| &tenant.keys);
        let has_any =
            config.jwt.is_some() || keys.any(|key| key.sha256.is_some() || key.is_revoked());
        let (callers, tenants) = Default::default();
        let mut this = Self { has_any, callers, anonymous: None, tenants };
        for (place, (tenant, handles)) in config.tenants.iter().zip(handles).enumerate() {
            let (shared, mut callers) = (Tenancy::new(tenant, config), HashMap::default());
            for (key, handle) in tenant.keys.iter().zip(handles).filter(|it| !it.0.is_revoked()) {
                let caller =
                    Caller::new(&shared, key.clone(), Origin::File, handle, config, telemetry);
                let caller = Arc::new(caller);
                callers.insert(caller.identity.key.clone(), caller.clone());
                match key.sha256 {
                    Some(digest) => _ = this.callers.insert(digest, caller),
                    None => this.anonymous = Some(caller),
                }
            }
            let revoked = tenant.keys.iter().filter(|key| key.is_revoked());
            let revoked = revoked.map(|key| key.name.clone()).collect();
            this.tenants.insert(shared.name.clone(), Listed { place, shared, callers, revoked });
        }
        this
    }

    pub fn tenant(&self, name: &str) -> Option<&Listed> {
        self.tenants.get(name)
    }

    pub fn tenants(&self) -> impl Iterator<Item = &Listed> {
        self.tenants.values()
    }
}

impl Frontend {
    /// Both key headers are tried, since some clients fill one with a placeholder. SDKs insist on
    /// sending a key, so where none is configured or issued any key is anonymous. Where some are, an unknown
    /// key is refused.
    pub(super) async fn authenticate(
        &self,
        tables: &Tables,
        headers: &HeaderMap,
    ) -> Result<Arc<Caller>, Rejection> {
        let authorization = headers.get(AUTHORIZATION).and_then(|value| bearer(value.as_bytes()));
        let given = [authorization, headers.get("x-api-key").map(HeaderValue::as_bytes)];
        let mut keys = given.into_iter().flatten();
        let known = keys.clone().map(Digest::of).find_map(|digest| {
            let listed = tables.keys.callers.get(&digest).cloned();
            listed.or_else(|| self.directory.issued(now(), tables, &digest))
        });
        if let Some(caller) = known {
            return Ok(caller);
        }
        if let Some((config, provider)) =
            tables.routing.config.jwt.as_ref().zip(tables.provider.as_ref())
            && let Some(token) = keys.clone().find_map(Token::parse)
        {
            return self.holder(tables, config, &Box::pin(token.verify(config, provider)).await?);
        }
        let is_unread = self.store.is_some() && !self.directory.is_loaded();
        if is_unread && keys.any(|key| key.starts_with(KEY_PREFIX.as_bytes())) {
            return Err(Rejection::StoreUnavailable);
        }
        let is_keyless =
            given == [None, None] || !(tables.keys.has_any || self.directory.has_issued());
        tables.keys.anonymous.clone().filter(|_| is_keyless).ok_or(Rejection::InvalidKey)
    }

    /// Of the tenants that a token claims, the first in the file is its own.
    fn holder(
        &self,
        tables: &Tables,
        config: &Jwt,
        claims: &Claims,
    ) -> Result<Arc<Caller>, Rejection> {
        let (subject, tenants) = (claims.subject(config)?, claims.tenants(config));
        let tenant = tenants.filter_map(|name| tables.keys.tenant(name)).min_by_key(|it| it.place);
        let caller = tenant.and_then(|tenant| {
            let name = self.directory.name_of_subject(tenant, subject);
            self.directory.named(now(), tables, Origin::Token, (&tenant.shared.name, &name))
        });
        caller.ok_or_else(|| Rejection::NoTenant(config.tenant_claim.clone()))
    }

    /// The caller that has this tenant and name now, and the table to route its requests by.
    pub(super) fn caller_named(
        &self,
        origin: Origin,
        name: (&str, &str),
    ) -> Option<(Arc<Caller>, Arc<RoutingTable>)> {
        let tables = self.tables.load();
        Some((self.directory.named(now(), &tables, origin, name)?, tables.routing.clone()))
    }

    /// Whether the file gives the tenant a key of this name. `None` if it has no such tenant.
    pub fn has_listed_key(&self, tenant: &str, name: &str) -> Option<bool> {
        Some(self.tables.load().keys.tenant(tenant)?.callers.contains_key(name))
    }

    pub fn has_tenant(&self, tenant: &str) -> bool {
        self.tables.load().keys.tenant(tenant).is_some()
    }

    /// Whether a new key of this name could be charged for what a token's subject has used.
    pub fn may_be_subject(&self, tenant: &str, name: &str) -> bool {
        self.tables.load().provider.is_some() && self.directory.may_be_subject(now(), tenant, name)
    }

    pub fn tenant_budgets(&self, tenant: &str) -> Vec<Budget> {
        let tables = self.tables.load();
        tables.keys.tenant(tenant).map_or(Vec::new(), |it| it.shared.config.budgets.clone())
    }

    /// Visits each tenant and each key that has budgets.
    pub fn each_budget(&self, now: Time, visit: impl FnMut((&str, Option<&str>), &[Budget])) {
        self.directory.each_budget(now, &self.tables.load(), visit);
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
