//! Wires the gateway's parts together, and puts a configuration into effect in all of them.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anteroom_config::{Config, Redis};
use arc_swap::ArcSwapOption;
use tokio_rustls::TlsAcceptor;

use super::shutdown::ProcessState;
use super::tls;
use crate::frontend::{Frontend, Keys, Tables};
use crate::lifecycle::{BodyMemory, Caller, Lifecycle, Pool, RoutingTable};
use crate::scheduler::Scheduler;
use crate::telemetry::{Status, Telemetry};
use crate::upstream::{BackendSet, Settings};

pub struct Gateway {
    pub frontend: Frontend,
    pub scheduler: Arc<Scheduler>,
    pub telemetry: Arc<Telemetry>,
    pub process: ProcessState,
    pub tls: ArcSwapOption<TlsAcceptor>,
    /// Open client connections.
    pub connections: AtomicUsize,
    /// Tells this process from other gateways and from its own restarts.
    pub instance: String,
    body_memory: Arc<BodyMemory>,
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
    Scheduler::verify(config)
}

impl Gateway {
    /// Timers, probes and Redis run on the current runtime.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let instance = hex::encode(rand::random::<[u8; 8]>());
        let loaded = Loaded::new(&config)?;
        let scheduler = Arc::new(Scheduler::start(&config, &instance)?);
        let (telemetry, body_memory) = (Arc::<Telemetry>::default(), Arc::<BodyMemory>::default());
        let tables = apply(config, loaded.pools, &[], &scheduler, &telemetry);
        let lifecycle =
            Lifecycle { scheduler: scheduler.clone(), body_memory: body_memory.clone() };
        Ok(Self {
            frontend: Frontend::new(tables, Arc::new(lifecycle), telemetry.clone()),
            scheduler,
            telemetry,
            process: ProcessState::default(),
            tls: loaded.tls.into(),
            connections: 0.into(),
            instance,
            body_memory,
        })
    }

    /// On an error nothing has changed.
    pub fn reconfigure(&self, config: Config) -> anyhow::Result<()> {
        let old = self.frontend.routing();
        let fixed = |config: &Config| {
            // `redis.replicas` is only a guess to start from, and changes as gateways are added.
            let redis =
                config.redis.clone().map(|redis| Redis { replicas: NonZeroU16::MIN, ..redis });
            (config.listen, config.admin.listen, config.threads, config.tls.is_some(), redis)
        };
        anyhow::ensure!(
            fixed(&config) == fixed(&old.config),
            "changing `listen`, `admin.listen`, `threads` or `redis`, or turning `tls` on or off, needs a restart"
        );
        let loaded = Loaded::new(&config)?;
        let tables = apply(config, loaded.pools, &old.pools, &self.scheduler, &self.telemetry);
        self.frontend.reconfigure(tables);
        self.tls.store(loaded.tls);
        Ok(())
    }

    /// Resolves when every backend has been probed once, and Redis tried once.
    pub async fn warmed_up(&self) {
        for pool in &self.frontend.routing().pools {
            pool.backends.probed().await;
        }
        self.scheduler.warmed_up().await;
    }

    pub fn status(&self) -> Status {
        Status {
            pools: self.scheduler.signals(),
            connections: self.connections.load(SeqCst),
            buffered_bytes: self.body_memory.bytes(),
            redis: self.scheduler.redis_status(),
        }
    }
}

/// Configures the scheduler, telemetry and backends, and returns the tables for the frontend.
fn apply(
    mut config: Config,
    settings: Vec<Settings>,
    old_pools: &[Pool],
    scheduler: &Arc<Scheduler>,
    telemetry: &Telemetry,
) -> Tables {
    let handles = scheduler.configure(&config);
    telemetry.configure(&config);
    for removed in old_pools.iter().filter(|pool| !handles.pools.contains(&pool.id)) {
        removed.backends.clear();
    }
    let backends = handles.pools.iter().zip(settings).map(|(&id, settings)| {
        match old_pools.iter().find(|pool| pool.id == id) {
            Some(pool) => (id, pool.backends.clone().reconfigured(settings)),
            None => (id, BackendSet::start(id, scheduler.clone(), settings)),
        }
    });
    let (tenants, mut keys) = (std::mem::take(&mut config.tenants), Keys::default());
    let routing = RoutingTable::new(config, tenants.len(), backends.collect());
    for (tenant, handles) in tenants.into_iter().zip(handles.keys) {
        for (digest, caller) in Caller::all_of(tenant, handles, &routing.config, telemetry) {
            keys.insert(digest, caller);
        }
    }
    Tables { keys, routing: Arc::new(routing) }
}
