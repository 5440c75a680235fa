//! What every request shares, and how a configuration is put into effect.

use std::sync::Arc;

use anteroom_config::Config;
use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::desk::Desk;
use crate::exchange::{Outcome, Record};
use crate::inbound::body::Buffered;
use crate::observe::{AccessLog, Activity, Metrics, Timeline};
use crate::plan::Plan;
use crate::process::Lifecycle;
use crate::sharing::{Address, Store};
use crate::tls;
use crate::upstream::{Fleet, Settings};

pub struct Gateway {
    pub plan: ArcSwap<Plan>,
    pub desk: Arc<Desk>,
    pub store: Option<Arc<Store>>,
    pub buffered: Arc<Buffered>,
    pub lifecycle: Lifecycle,
    pub metrics: Metrics,
    pub access_log: AccessLog,
    pub activity: Activity,
    pub timeline: Mutex<Timeline>,
    /// Tells this process from its replicas and from its own restarts.
    pub instance: String,
}

impl Gateway {
    /// Must run on the runtime that is to probe the backends.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let (desk, metrics) = (Arc::<Desk>::default(), Metrics::default());
        let instance = hex::encode(rand::random::<[u8; 8]>());
        Ok(Self {
            store: config
                .redis
                .as_ref()
                .map(|redis| Store::start(redis, &instance, desk.clone()))
                .transpose()?,
            plan: ArcSwap::from_pointee(enact(config, None, &desk, &metrics)?),
            desk,
            buffered: Arc::default(),
            lifecycle: Lifecycle::default(),
            metrics,
            access_log: AccessLog::default(),
            activity: Activity::default(),
            timeline: Mutex::default(),
            instance,
        })
    }

    /// On an error nothing has changed.
    pub fn reconfigure(&self, config: Config) -> anyhow::Result<()> {
        let old = self.plan.load_full();
        let fixed = |config: &Config| {
            (config.listen, config.admin.listen, config.threads, config.tls.is_some())
        };
        // Its `replicas` is only a guess to start from, and changes as gateways are added.
        let redis = |config: &Config| {
            config.redis.clone().map(|redis| anteroom_config::Redis {
                replicas: std::num::NonZeroU16::MIN,
                ..redis
            })
        };
        anyhow::ensure!(
            fixed(&config) == fixed(&old.config) && redis(&config) == redis(&old.config),
            "changing `listen`, `admin.listen`, `threads` or `redis`, or turning `tls` on or off, needs a restart"
        );
        self.plan.store(Arc::new(enact(config, Some(&old), &self.desk, &self.metrics)?));
        Ok(())
    }

    /// Resolves when every backend has been probed once, and Redis tried once.
    pub async fn warmed_up(&self) {
        for pool in &self.plan.load_full().pools {
            pool.fleet.probed().await;
        }
        if let Some(store) = &self.store {
            store.attempted().await;
        }
    }

    pub fn observe(&self, record: &Record, outcome: Outcome) {
        self.metrics.count(record, outcome);
        self.activity.count(record, outcome);
        if self.plan.load().config.access_log {
            self.access_log.write(record, outcome);
        }
    }
}

/// Everything that can fail comes before the first change.
fn enact(
    config: Config,
    old: Option<&Plan>,
    desk: &Arc<Desk>,
    metrics: &Metrics,
) -> anyhow::Result<Plan> {
    let tls = config.tls.as_ref().map(tls::acceptor).transpose()?;
    let settings: Vec<Settings> =
        config.pools.iter().map(Settings::new).collect::<anyhow::Result<_>>()?;

    let ids = desk.decide(|admission, now| admission.configure(now, &config));
    let old_pools = old.map_or(&[][..], |old| &old.pools);
    for removed in old_pools.iter().filter(|pool| !ids.pools.contains(&pool.id)) {
        removed.fleet.disband();
    }
    let fleets = ids.pools.iter().zip(settings).map(|(&id, settings)| {
        match old_pools.iter().find(|pool| pool.id == id) {
            Some(pool) => pool.fleet.clone().reconfigured(settings),
            None => Fleet::start(id, desk.clone(), settings),
        }
    });
    let fleets = fleets.collect();
    let plan = Plan::new(config, ids, fleets, tls, metrics);
    metrics.note_names(plan.classes.iter().chain(plan.pools.iter().map(|pool| &pool.name)));
    Ok(plan)
}

/// The part of starting that can fail on the files a configuration names, for `check`.
pub fn verify(config: &Config) -> anyhow::Result<()> {
    config.tls.as_ref().map(tls::acceptor).transpose()?;
    config.redis.as_ref().map(Address::new).transpose()?;
    config.pools.iter().try_for_each(|pool| Settings::new(pool).map(drop))
}
