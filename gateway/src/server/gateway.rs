//! Wires the gateway's parts together, and puts a configuration into effect in all of them.

use std::sync::Arc;

use anteroom_config::{Config, Host, Redis};
use arc_swap::ArcSwapOption;
use tokio_rustls::TlsAcceptor;

use super::limits::{Connections, ProcessLimits};
use super::shutdown::ProcessState;
use super::storage::{Opened, Storage};
use super::tls;
use crate::frontend::{Frontend, Keys, Provider, Tables};
use crate::lifecycle::{Lifecycle, Pool, RoutingTable};
use crate::scheduler::Scheduler;
use crate::telemetry::{Status, Telemetry};
use crate::upstream::{BackendSet, Settings};

pub struct Gateway {
    pub frontend: Arc<Frontend>,
    /// Present if there is a store.
    pub storage: Option<Arc<Storage>>,
    pub scheduler: Arc<Scheduler>,
    pub telemetry: Arc<Telemetry>,
    pub process: ProcessState,
    pub tls: ArcSwapOption<TlsAcceptor>,
    /// Those of clients.
    pub connections: Arc<Connections>,
    /// Tells this process from other gateways and from its own restarts.
    pub instance: String,
    /// The configuration in effect. Whoever changes it holds the lock throughout.
    config: tokio::sync::Mutex<Config>,
    lifecycle: Arc<Lifecycle>,
    limits: ProcessLimits,
}

/// What is read from the files that a configuration names. Only this part of applying it can fail.
struct Loaded {
    tls: Option<Arc<TlsAcceptor>>,
    pools: Vec<Settings>,
}

impl Loaded {
    fn new(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            tls: config.tls.as_ref().map(tls::acceptor).transpose()?.map(Arc::new),
            pools: config.pools.iter().map(Settings::new).collect::<anyhow::Result<_>>()?,
        })
    }
}

/// The part of starting that can fail on the files a configuration names, for `check`.
pub fn verify(config: &Config) -> anyhow::Result<()> {
    Loaded::new(config)?;
    config.jwt.iter().try_for_each(Provider::verify)?;
    Scheduler::verify(config)
}

impl Gateway {
    /// Timers, probes and Redis run on the current runtime.
    pub fn new(mut config: Config, limits: ProcessLimits) -> anyhow::Result<Self> {
        limits.fit(&mut config.http);
        let instance = hex::encode(rand::random::<[u8; 8]>());
        let loaded = Loaded::new(&config)?;
        let scheduler = Arc::new(Scheduler::start(&config, &instance)?);
        let provider = config.jwt.as_ref().map(|jwt| Provider::start(jwt, None)).transpose()?;
        let opened =
            config.store.as_ref().map(|it| Opened::new(it, limits.connections)).transpose()?;
        let telemetry = Arc::new(Telemetry::start(opened.as_ref().map(|it| it.ledger.clone()))?);
        let tables = apply(&mut config, Some(loaded.pools), &[], provider, &scheduler, &telemetry);
        let lifecycle = Arc::new(Lifecycle {
            scheduler: scheduler.clone(),
            body_memory: Arc::default(),
            backend_connections: tokio::sync::Semaphore::new(limits.connections),
            routing: tables.routing.clone().into(),
        });
        let store = opened.as_ref().map(|it| (it.store.clone(), it.runtime.handle().clone()));
        let frontend = Arc::new(Frontend::new(
            tables,
            lifecycle.clone(),
            telemetry.clone(),
            store,
            limits.requests,
        ));
        Ok(Self {
            storage: opened.map(|opened| Storage::start(opened, frontend.clone())),
            frontend,
            scheduler,
            telemetry,
            process: ProcessState::default(),
            tls: loaded.tls.into(),
            connections: Connections::new(limits.connections),
            instance,
            config: config.into(),
            lifecycle,
            limits,
        })
    }

    /// On an error nothing has changed.
    pub async fn reconfigure(&self, mut config: Config) -> anyhow::Result<()> {
        let mut current = self.config.lock().await;
        let fixed = |config: &Config| {
            // `redis.replicas` is only a guess to start from, and changes as gateways are added.
            let redis = config.redis.clone().map(|redis| Redis { replicas: None, ..redis });
            let store = config.store.clone().map(|it| (it.path, it.url, it.max_running_rows));
            (config.listen, config.admin.listen, config.threads, config.tls.is_some(), redis, store)
        };
        anyhow::ensure!(
            fixed(&config) == fixed(&current),
            "changing `listen`, `admin.listen`, `threads`, `redis` or `store`, or turning `tls` on or off, needs a restart"
        );
        self.limits.fit(&mut config.http);
        let loaded = Loaded::new(&config)?;
        let old = self.frontend.provider();
        let provider =
            config.jwt.as_ref().map(|it| Provider::start(it, old.as_ref())).transpose()?;
        self.put_into_effect(&mut config, Some(loaded.pools), provider).await;
        self.tls.store(loaded.tls);
        *current = config;
        Ok(())
    }

    /// Takes up changes to the keys that are kept in files, and nothing else.
    pub async fn reread_credentials(&self) {
        let mut config = self.config.lock().await;
        if config.reread_credentials(&Host) {
            self.put_into_effect(&mut config, None, self.frontend.provider()).await;
        }
    }

    async fn put_into_effect(
        &self,
        config: &mut Config,
        pools: Option<Vec<Settings>>,
        provider: Option<Arc<Provider>>,
    ) {
        let mut routing = self.lifecycle.routing.write().await;
        let tables =
            apply(config, pools, &routing.pools, provider, &self.scheduler, &self.telemetry);
        *routing = tables.routing.clone();
        self.frontend.reconfigure(tables);
    }

    /// Resolves when every backend has been probed and the store tried once, and the gateway knows its share of each limit.
    pub async fn warmed_up(&self) {
        self.frontend.routing().probed().await;
        self.scheduler.warmed_up().await;
        if let Some(storage) = &self.storage {
            storage.warmed_up().await;
        }
    }

    pub fn status(&self) -> Status {
        Status {
            pools: self.scheduler.signals(),
            draining_pools: self.scheduler.draining_pools(),
            connections: self.connections.open(),
            buffered_bytes: self.lifecycle.body_memory.bytes(),
            redis: self.scheduler.redis_status(),
        }
    }
}

/// Configures the scheduler, telemetry and backends, and returns the tables for the frontend. With no
/// `settings`, the pools are the old ones. `config` is left as it was.
fn apply(
    config: &mut Config,
    settings: Option<Vec<Settings>>,
    old_pools: &[Pool],
    provider: Option<Arc<Provider>>,
    scheduler: &Arc<Scheduler>,
    telemetry: &Telemetry,
) -> Tables {
    for warning in &config.warnings {
        tracing::warn!(field = warning.field, "{}", warning.message);
    }
    let handles = scheduler.configure(config);
    telemetry.configure(config);
    for removed in old_pools.iter().filter(|pool| !handles.pools.contains(&pool.id)) {
        removed.backends.clear();
    }
    let set_of = |(&id, settings)| match old_pools.iter().find(|pool| pool.id == id) {
        Some(pool) => (id, pool.backends.clone().reconfigured(settings)),
        None => (id, BackendSet::start(id, scheduler.clone(), settings)),
    };
    let backends = match settings {
        Some(settings) => handles.pools.iter().zip(settings).map(set_of).collect(),
        None => old_pools.iter().map(|pool| (pool.id, pool.backends.clone())).collect(),
    };
    let keys = Keys::new(config, handles.keys, telemetry);
    let tenants = std::mem::take(&mut config.tenants);
    let routing = RoutingTable::new(config.clone(), tenants.len(), backends);
    config.tenants = tenants;
    Tables::new(keys, Arc::new(routing), provider)
}
