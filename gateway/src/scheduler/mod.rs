//! Admission in real time. A request gets a [`Permit`] here, whether its limits are kept in this
//! process or shared with other gateways in Redis.

mod driver;
mod permit;
mod redis;

use std::collections::BTreeSet;
use std::sync::Arc;

use anteroom_admission::{
    Arrival, BackendId, BackendSignals, EngineReport, Health, KeyId, PoolId, PoolSignals,
    Prediction, Quota, Refusal, Seconds, TenantState,
};
use anteroom_config::{Config, Key, Tenant};

use self::driver::Driver;
pub use self::permit::{Permit, Resumption};
use self::redis::{Account, Address, SharedLimits};
use crate::telemetry::{Record, RedisStatus};

pub struct Scheduler {
    driver: Arc<Driver>,
    shared: Option<Arc<SharedLimits>>,
}

/// Why a request gets no permit.
#[derive(Clone, Copy, Debug)]
pub enum Denial {
    Refused(Refusal),
    /// Redis is lost, and the gateway is set to refuse.
    LimitsUnavailable,
}

/// A key, as the scheduler knows it.
pub struct KeyHandle {
    id: KeyId,
    /// The key's and its tenant's, if limits are shared.
    accounts: Option<Box<[Account; 2]>>,
}

impl KeyHandle {
    pub fn id(&self) -> KeyId {
        self.id
    }
}

/// The handles of a configuration's entries, in its order.
pub struct Handles {
    /// By tenant, then key.
    pub keys: Vec<Vec<KeyHandle>>,
    pub pools: Vec<PoolId>,
}

impl Scheduler {
    /// Spawns its timer and its Redis tasks on the current runtime. `instance` names this process
    /// to other gateways.
    pub fn start(config: &Config, instance: &str) -> anyhow::Result<Self> {
        let driver = Arc::<Driver>::default();
        let start_shared = |redis| SharedLimits::start(redis, instance, driver.clone());
        let shared = config.redis.as_ref().map(start_shared).transpose()?;
        let timer = driver.clone();
        tokio::spawn(async move { timer.run_timer().await });
        Ok(Self { driver, shared })
    }

    /// Checks what [`start`](Self::start) could fail on.
    pub fn verify(config: &Config) -> anyhow::Result<()> {
        config.redis.iter().try_for_each(|redis| Address::new(redis).map(drop))
    }

    pub fn configure(&self, config: &Config) -> Handles {
        let ids = self.driver.configure(config);
        let shared = self.shared.as_ref();
        shared.inspect(|shared| shared.configure(config, &ids.pools));
        let keys = config.tenants.iter().zip(ids.keys).map(|(tenant, ids)| {
            tenant.keys.iter().zip(ids).map(|(key, id)| self.handle(tenant, key, id)).collect()
        });
        Handles { keys: keys.collect(), pools: ids.pools }
    }

    fn handle(&self, tenant: &Tenant, key: &Key, id: KeyId) -> KeyHandle {
        let accounts = self.shared.as_ref().map(|shared| Box::new(shared.accounts(tenant, key)));
        KeyHandle { id, accounts }
    }

    /// Adds a key that the configuration does not list, until it is removed. `None` if its tenant has gone.
    pub fn add_key(&self, origin: &str, tenant: &Tenant, key: &Key) -> Option<KeyHandle> {
        let id = self.driver.add_key(origin, (&tenant.name, &key.name), key.limits)?;
        Some(self.handle(tenant, key, id))
    }

    /// Each is named by its tenant and itself.
    pub fn remove_keys(&self, origin: &str, names: &[(&str, &str)]) {
        self.driver.remove_keys(origin, names);
    }

    /// Counts requests that wait outside the queue, and should have started by now, as unmet demand.
    pub fn note_backlog(&self, key: KeyId, requests: u64) {
        self.driver.note_backlog(key, requests);
    }

    /// Resolves once the gateway knows its share of each limit.
    pub async fn warmed_up(&self) {
        if let Some(shared) = &self.shared {
            shared.warmed_up().await;
        }
    }

    /// Resolves when the refunds of requests that have ended are in the buckets, or Redis is slow to take them.
    pub async fn settled(&self) {
        if let Some(shared) = &self.shared {
            shared.settled().await;
        }
    }

    /// Sends Redis what is still unsettled, and stops counting as one of the gateways.
    pub async fn leave(&self) {
        if let Some(shared) = &self.shared {
            shared.leave().await;
        }
    }

    /// Reserves from the key's and the tenant's limits, and waits for a backend. The permit keeps
    /// `record` up to date with the wait, the backend and the charge.
    pub async fn admit<'a>(
        &'a self,
        key: &KeyHandle,
        arrival: Arrival<'_>,
        record: &'a mut Record,
    ) -> Result<Permit<'a>, Denial> {
        let shared = self.shared.as_ref().zip(key.accounts.as_deref());
        let reservation = shared.map(|(shared, accounts)| shared.reservation(key.id, accounts));
        Permit::acquire(&self.driver, reservation, arrival, record).await
    }

    /// A refusal that is certain whatever the body says. `pools` are those that it could be for.
    pub fn precheck(
        &self,
        key: KeyId,
        class: &str,
        pools: &[PoolId],
        bytes: u64,
    ) -> Option<Refusal> {
        self.driver.precheck(key, class, pools, bytes)
    }

    /// When to come back, for a request that the gateway has no memory to read.
    pub fn retry_after_unread(&self, key: KeyId, class: &str, pools: &[PoolId]) -> Seconds {
        self.driver.retry_after_unread(key, class, pools)
    }

    /// What is left in the key's buckets, unless they are in Redis and only a request can read them.
    pub fn local_quota(&self, key: KeyId) -> Option<Quota> {
        let is_shared = self.shared.as_ref().is_some_and(|shared| shared.is_connected());
        (!is_shared).then(|| self.driver.quota(key))
    }

    /// Makes these the pool's backends, and returns their ids in order.
    pub fn set_backends(&self, pool: PoolId, names: &[Arc<str>]) -> Vec<BackendId> {
        self.driver.set_backends(pool, names)
    }

    /// Says which models each of these backends has. `None` means any.
    pub fn set_models(&self, pool: PoolId, changes: &[(BackendId, Option<BTreeSet<Arc<str>>>)]) {
        self.driver.set_models(pool, changes);
    }

    pub fn set_health(&self, pool: PoolId, backend: BackendId, health: Health) {
        self.driver.set_health(pool, backend, health);
    }

    /// Passes on a reading of the backend's own metrics.
    pub fn report(&self, pool: PoolId, backend: BackendId, report: EngineReport) {
        self.driver.report(pool, backend, report);
    }

    /// Resolves when requests are waiting for the pool's backends to show in their metrics that they have room.
    pub async fn reports_wanted(&self, pool: PoolId) {
        loop {
            let wanted = self.driver.reports_wanted.notified();
            if self.driver.wants_reports(pool) {
                return;
            }
            wanted.await;
        }
    }

    pub fn uptime(&self) -> Seconds {
        self.driver.uptime()
    }

    pub fn signals(&self) -> Vec<PoolSignals> {
        self.driver.signals()
    }

    /// The removed pools that still run requests, each with the backends that do.
    pub fn draining_pools(&self) -> Vec<(String, Vec<BackendSignals>)> {
        self.driver.draining_pools()
    }

    /// A forecast of how long the running requests will take.
    pub fn time_to_finish(&self) -> Seconds {
        self.driver.time_to_finish()
    }

    /// The tenants with requests running or waiting, and those that `also` picks.
    pub fn tenants(&self, also: &dyn Fn(&str) -> bool) -> Vec<TenantState> {
        self.driver.tenants(also)
    }

    /// In dry-run, what is known of the requests that are still running.
    pub fn predictions(&self) -> Vec<Prediction> {
        self.driver.predictions()
    }

    pub fn redis_status(&self) -> Option<RedisStatus> {
        self.shared.as_ref().map(|shared| shared.status())
    }
}
