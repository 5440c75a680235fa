//! What operators see: metrics, the access log, traces, and the dashboard's figures.

mod access_log;
mod activity;
mod causes;
mod gauges;
mod history;
mod metrics;
mod otlp;
mod overview;
mod record;
mod timeline;
mod trace;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use anteroom_admission::{BackendSignals, PoolSignals, Seconds};
use anteroom_config::Config;
use anteroom_store::Ledger;
use parking_lot::Mutex;

use self::access_log::AccessLog;
use self::activity::Activity;
use self::history::History;
use self::metrics::Metrics;
pub use self::overview::{BackendEvent, Live};
pub use self::record::{Identity, Outcome, Record, RequestId, Step, Watcher};
use self::timeline::Timeline;
use self::trace::Tracer;

#[derive(Default)]
pub struct Telemetry {
    metrics: Metrics,
    access_log: AccessLog,
    logs_requests: AtomicBool,
    activity: Activity,
    /// Present if there is a store.
    ledger: Option<Arc<Ledger>>,
    timeline: Mutex<Timeline>,
    history: History,
    tracer: Option<Tracer>,
    /// How many [`Record`]s exist.
    active_requests: AtomicUsize,
}

/// The state of the rest of the gateway at one moment, for `/metrics` and the dashboard.
pub struct Status {
    pub pools: Vec<PoolSignals>,
    /// Removed pools, each with its backends that still run requests.
    pub draining_pools: Vec<(String, Vec<BackendSignals>)>,
    pub connections: usize,
    pub buffered_bytes: u64,
    pub redis: Option<RedisStatus>,
}

pub struct StoreStatus {
    pub is_up: bool,
    /// Entries of usage that wait to be written, and charges that there was no room for.
    pub unwritten: usize,
    pub dropped: u64,
    pub budgets: Vec<BudgetUse>,
    /// Of all gateways' batches.
    pub rows_left: i64,
    pub late_batches: usize,
}

#[derive(Debug)]
pub struct BudgetUse {
    pub tenant: String,
    /// Empty for a budget of the whole tenant.
    pub key: String,
    pub period: &'static str,
    pub unit: &'static str,
    pub fraction: f64,
}

#[derive(Clone, Copy)]
pub struct RedisStatus {
    /// The gateway is doing without Redis.
    pub is_fallback: bool,
    /// How many were last known to share the limits.
    pub gateways: u32,
    pub leases: usize,
    pub calls: u64,
    pub failures: u64,
}

impl Telemetry {
    /// With the traces that the environment asks for.
    pub fn start(ledger: Option<Arc<Ledger>>) -> anyhow::Result<Self> {
        Ok(Self { ledger, tracer: Tracer::from_environment()?, ..Self::default() })
    }

    /// What became of a request that has lately ended.
    pub fn find_request(&self, id: &str) -> Option<serde_json::Value> {
        self.history.find(id)
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_deref()
    }

    pub fn configure(&self, config: &Config) {
        self.logs_requests.store(config.access_log, Relaxed);
        let classes = config.classes.iter().map(|class| &class.name);
        self.metrics.note_names(classes.chain(config.pools.iter().map(|pool| &pool.name)));
    }

    /// How a key appears in logs and metrics.
    pub fn identity(&self, tenant: &Arc<str>, key: Arc<str>) -> Arc<Identity> {
        Arc::new(Identity { tenant: tenant.clone(), label: self.metrics.tenant_label(tenant), key })
    }

    /// Requests that have begun and have no outcome yet.
    pub fn active_requests(&self) -> usize {
        self.active_requests.load(SeqCst)
    }

    pub fn count_reload(&self, succeeded: bool) {
        self.metrics.count_reload(succeeded);
    }

    /// Adds a point to the dashboard's charts. Call once a second.
    pub fn sample(&self, now: Seconds, pools: Vec<PoolSignals>) {
        let (ended, active) = (self.activity.take(), self.active_requests() as u64);
        self.timeline.lock().sample(now, chrono::Utc::now(), pools, ended, active);
    }

    /// Writes out the buffered lines of the access log, and spans. Later ones are lost.
    pub fn close(&self) {
        self.tracer.iter().for_each(Tracer::close);
        self.access_log.close();
    }

    /// The outcome and the tokens of each request that has ended since the last call.
    #[cfg(test)]
    pub fn take_ended(&self) -> Vec<(Outcome, u64)> {
        let groups = self.activity.take().into_iter();
        groups
            .flat_map(|group| vec![(group.result.outcome, group.tokens); group.requests as usize])
            .collect()
    }

    fn emit(&self, record: &Record, outcome: Outcome) {
        match (&record.watcher, &self.ledger) {
            (Some(watcher), _) => watcher.ended(record, outcome, record.charge()),
            (None, Some(ledger)) => record.charge().into_iter().for_each(|it| ledger.charge(it)),
            (None, None) => {}
        }
        self.metrics.count(record, outcome);
        self.activity.count(record, outcome);
        if self.logs_requests.load(Relaxed) {
            self.access_log.write(record, outcome);
        }
    }
}
