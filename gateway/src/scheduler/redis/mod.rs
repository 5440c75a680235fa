//! Limits that several gateways share through Redis.
//!
//! A request waits for Redis only to reserve and to lease slots (`reservation`). Settling and
//! renewing leases (`writer`), and connecting and exchanging load (`summaries`), run in the background.

mod accounts;
mod connection;
mod reservation;
mod summaries;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use anteroom_admission::{CapScope, KeyId, PoolId, Quota, Sharing, Summary};
use anteroom_config::{Config, Key, Mode, OnFailure, Redis, Tenant};
use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{FromRedisValue, ScriptInvocation};
use tokio::sync::watch;

pub use self::accounts::Account;
use self::accounts::{KeyNames, Update, UpdateResult};
pub use self::connection::Address;
use self::connection::Connection;
pub use self::reservation::Reservation;
use self::writer::Writer;
use super::driver::Driver;
use crate::telemetry::RedisStatus;

pub struct SharedLimits {
    names: KeyNames,
    config: Redis,
    instance: String,
    driver: Arc<Driver>,
    /// False in dry-run, where nothing is leased or refused.
    enforces: AtomicBool,
    /// The name and the per-backend cap of each pool that has a fixed one.
    capped_pools: ArcSwap<HashMap<PoolId, (String, u32)>>,
    /// `None` while the gateway does without Redis.
    connection: ArcSwapOption<Connection>,
    /// Held to tell admission that Redis is lost or back, so that it hears those in their order.
    membership: Mutex<()>,
    writer: Writer,
    /// The caps that were found full, by the name under which Redis announces a freed slot.
    full_caps: Mutex<HashMap<Arc<str>, CapScope>>,
    /// How many such announcements have come.
    announcements: AtomicU64,
    next_lease: AtomicU64,
    /// Set once Redis has answered, or has been tried if `replicas` says what to assume without it.
    is_warm: watch::Sender<bool>,
    calls: AtomicU64,
    failures: AtomicU64,
}

impl SharedLimits {
    /// Returns at once. Until Redis answers, the gateway keeps to its own share of each limit.
    pub fn start(config: &Redis, instance: &str, driver: Arc<Driver>) -> anyhow::Result<Arc<Self>> {
        let address = Address::new(config)?;
        driver.set_sharing(Sharing::Disconnected(config.replicas.map_or(1, |it| it.get().into())));
        let (writer, updates) = Writer::new();
        let shared = Arc::new(Self {
            names: KeyNames::new(&config.key_prefix),
            config: config.clone(),
            instance: instance.to_owned(),
            driver,
            enforces: true.into(),
            capped_pools: ArcSwap::default(),
            connection: ArcSwapOption::empty(),
            membership: Mutex::default(),
            writer,
            full_caps: Mutex::default(),
            announcements: 0.into(),
            next_lease: 0.into(),
            is_warm: watch::Sender::new(false),
            calls: 0.into(),
            failures: 0.into(),
        });
        tokio::spawn(summaries::run(shared.clone(), address));
        tokio::spawn(writer::run(shared.clone(), updates));
        Ok(shared)
    }

    /// `pools` are the ids of the configuration's pools, in order.
    pub fn configure(&self, config: &Config, pools: &[PoolId]) {
        self.enforces.store(config.mode == Mode::Enforce, Relaxed);
        let capped = pools.iter().zip(&config.pools).filter_map(|(&id, pool)| {
            Some((id, (pool.name.clone(), pool.max_concurrency_per_backend?)))
        });
        self.capped_pools.store(Arc::new(capped.collect()));
    }

    /// The key's account and its tenant's.
    pub fn accounts(&self, tenant: &Tenant, key: &Key) -> [Account; 2] {
        self.names.caller(&tenant.name, &key.name, [&key.limits, &tenant.limits])
    }

    /// An empty reservation for one request of this key.
    pub fn reservation(self: &Arc<Self>, key: KeyId, accounts: &[Account; 2]) -> Box<Reservation> {
        Box::new(Reservation::new(self.clone(), key, accounts.clone(), self.enforces.load(Relaxed)))
    }

    /// The backend's account, if its pool has a fixed cap.
    fn backend_account(&self, pool: PoolId, backend: &str) -> Option<Account> {
        let pools = self.capped_pools.load();
        pools.get(&pool).map(|(name, cap)| self.names.backend(name, backend, *cap))
    }

    pub fn is_connected(&self) -> bool {
        self.connection.load().is_some()
    }

    pub fn status(&self) -> RedisStatus {
        let sharing = self.driver.sharing();
        RedisStatus {
            is_fallback: !matches!(sharing, Sharing::Connected(_)),
            gateways: sharing.gateways(),
            leases: self.writer.leases_held(),
            calls: self.calls.load(Relaxed),
            failures: self.failures.load(Relaxed),
        }
    }

    pub async fn warmed_up(&self) {
        let _ = self.is_warm.subscribe().wait_for(|&is_warm| is_warm).await;
    }

    /// Whether a limited request must be refused while Redis does not answer.
    fn refuses_alone(&self) -> bool {
        let knows_its_share = self.config.replicas.is_some() || *self.is_warm.borrow();
        self.config.on_failure == OnFailure::Refuse || !knows_its_share
    }

    pub async fn settled(&self) {
        let _ = tokio::time::timeout(self.config.timeout.0, self.writer.flushed(self)).await;
    }

    /// Sends what is still unsettled, and withdraws this gateway's summary.
    pub async fn leave(&self) {
        self.writer.flushed(self).await;
        let _: Option<Vec<String>> = self.run(&summaries::publish(self, "", 0)).await;
    }

    /// Runs a script within the timeout. A failure starts the fallback.
    async fn run<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> Option<T> {
        let used = self.connection.load_full()?;
        self.calls.fetch_add(1, Relaxed);
        let why = match tokio::time::timeout(self.config.timeout.0, used.run(call)).await {
            Ok(Ok(result)) => return Some(result),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {}", self.config.timeout),
        };
        self.failures.fetch_add(1, Relaxed);
        let _membership = self.membership.lock();
        // A late failure of an old connection must not end its successor.
        if self.connection.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, &used)) {
            self.connection.store(None);
            let replicas = self.driver.sharing().gateways();
            self.driver.set_sharing(Sharing::Disconnected(replicas));
            tracing::warn!(why, replicas, on_failure = ?self.config.on_failure, "Redis is lost; falling back");
        }
        None
    }

    /// Passes the other gateways' load to admission, unless Redis was lost since it was read.
    fn apply_summaries(&self, own: &Summary, others: &[Summary]) {
        let _membership = self.membership.lock();
        if self.is_connected() {
            self.driver.apply_summaries(own, others);
        }
    }

    /// Copies the key's and the tenant's levels to the buckets here, and returns them.
    fn sync_buckets(&self, key: KeyId, update: &Update, result: &UpdateResult) -> [Quota; 2] {
        let quotas = [0, 1].map(|at| update.accounts[at].0.quota(Some(result.levels(at))));
        self.driver.sync_buckets(key, quotas);
        quotas
    }

    /// Tells admission whether Redis found a cap full. `announced` is the number of freed slots
    /// announced when Redis was asked. If there are more now, one may have been for this cap and
    /// have overtaken the reply, so one more request may try.
    fn note_cap(&self, account: &Account, scope: CapScope, is_full: bool, announced: u64) {
        if account.cap.is_none() {
            return;
        }
        let mut full_caps = self.full_caps.lock();
        match is_full {
            true => full_caps.insert(account.leases.clone(), scope),
            false => full_caps.remove(&account.leases),
        };
        let may_have_room = self.announcements.load(Relaxed) != announced;
        self.driver.set_free_slots(scope, is_full.then_some(may_have_room.into()));
    }

    /// Redis has announced that a slot of this cap was freed.
    fn slot_freed(&self, leases: &str) {
        self.announcements.fetch_add(1, Relaxed);
        if let Some(&scope) = self.full_caps.lock().get(leases) {
            self.driver.set_free_slots(scope, Some(1));
        }
    }

    /// Nobody announces a lease that expires, so every full cap is tried again now and then.
    fn forget_full_caps(&self) {
        let mut full_caps = self.full_caps.lock();
        full_caps.drain().for_each(|(_, scope)| self.driver.set_free_slots(scope, None));
    }
}
