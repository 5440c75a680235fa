//! Counters and histograms that requests add to. No label value comes from a client.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::exchange::{Outcome, Record};

/// Tenants with a label of their own: the first that this process was configured with.
const MAX_TENANT_LABELS: usize = 1000;
const OTHER_TENANTS: &str = "(other)";
/// Series start again from nothing once reloads have brought this many pool and class names.
const MAX_NAMES: usize = 2000;

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ByOutcome {
    pool: Arc<str>,
    class: Arc<str>,
    tenant: Arc<str>,
    outcome: &'static str,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ByKind {
    pool: Arc<str>,
    tenant: Arc<str>,
    kind: &'static str,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ByClass {
    pool: Arc<str>,
    class: Arc<str>,
}

type Histograms = Family<ByClass, Histogram, fn() -> Histogram>;

/// The series of a key's latest request that reached a backend, which its next one is likely to
/// share. Looking them up by their labels takes five hashes and five locks.
#[derive(Default)]
pub struct LatestSeries(Mutex<Option<Box<Series>>>);

struct Series {
    labels: ByOutcome,
    requests: Counter,
    /// Prompt and output.
    tokens: [Counter; 2],
    wait: Histogram,
    duration: Histogram,
}

pub struct Metrics {
    pub(super) registry: Registry,
    requests: Family<ByOutcome, Counter>,
    dry_run: Family<ByOutcome, Counter>,
    tokens: Family<ByKind, Counter>,
    waits: Histograms,
    durations: Histograms,
    pub reloads: Family<[(&'static str, &'static str); 1], Counter>,
    pub config_is_current: Gauge,
    labelled: Mutex<HashSet<Arc<str>>>,
    names: Mutex<HashSet<Arc<str>>>,
    none: Arc<str>,
}

impl Default for Metrics {
    fn default() -> Self {
        let histograms = || {
            Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 21)))
        };
        let mut this = Self {
            registry: Registry::with_prefix("anteroom"),
            requests: Family::default(),
            dry_run: Family::default(),
            tokens: Family::default(),
            waits: histograms(),
            durations: histograms(),
            reloads: Family::default(),
            config_is_current: Gauge::default(),
            labelled: Mutex::default(),
            names: Mutex::default(),
            none: "".into(),
        };
        this.config_is_current.set(1);
        let registry = &mut this.registry;
        registry.register("requests", "Requests by how they ended", this.requests.clone());
        registry.register(
            "dry_run_requests",
            "Requests by what enforcing would have done",
            this.dry_run.clone(),
        );
        registry.register("tokens", "Tokens charged", this.tokens.clone());
        registry.register(
            "queue_wait_seconds",
            "Time in the queue of requests that reached a backend",
            this.waits.clone(),
        );
        registry.register(
            "request_duration_seconds",
            "Whole time of requests that reached a backend",
            this.durations.clone(),
        );
        registry.register("config_reloads", "Reloads by result", this.reloads.clone());
        registry.register(
            "config_is_current",
            "0 while the file on disk has been refused",
            this.config_is_current.clone(),
        );
        this
    }
}

impl Metrics {
    pub fn tenant_label(&self, tenant: &Arc<str>) -> Arc<str> {
        let mut labelled = self.labelled.lock();
        if labelled.len() < MAX_TENANT_LABELS {
            labelled.insert(tenant.clone());
        }
        labelled.get(tenant).cloned().unwrap_or_else(|| OTHER_TENANTS.into())
    }

    pub fn count(&self, record: &Record, outcome: Outcome) {
        if let Some(spared) = record.spared {
            self.dry_run.get_or_create(&self.labels(record, Outcome(spared))).inc();
        }
        let Some(caller) = record.caller.as_ref().filter(|_| record.settlement.requests > 0) else {
            self.requests.get_or_create(&self.labels(record, outcome)).inc();
            return;
        };
        let mut latest = caller.series.0.lock();
        latest.take_if(|series| {
            let ByOutcome { pool, class, outcome: ended, .. } = &series.labels;
            (Some(pool), Some(class), *ended)
                != (record.pool.as_ref(), record.class.as_ref(), outcome.0)
        });
        let series = latest.get_or_insert_with(|| self.series(self.labels(record, outcome)));
        series.requests.inc();
        series.tokens[0].inc_by(record.settlement.prompt);
        series.tokens[1].inc_by(record.settlement.output);
        series.wait.observe(record.waited.as_secs_f64());
        series.duration.observe(record.began.elapsed().as_secs_f64());
    }

    fn labels(&self, record: &Record, outcome: Outcome) -> ByOutcome {
        let label = |name: Option<&Arc<str>>| name.unwrap_or(&self.none).clone();
        ByOutcome {
            pool: label(record.pool.as_ref()),
            class: label(record.class.as_ref()),
            tenant: label(record.caller.as_ref().map(|caller| &caller.label)),
            outcome: outcome.0,
        }
    }

    fn series(&self, labels: ByOutcome) -> Box<Series> {
        let ByOutcome { pool, class, tenant, .. } = &labels;
        let by_kind = |kind| ByKind { pool: pool.clone(), tenant: tenant.clone(), kind };
        let by_class = ByClass { pool: pool.clone(), class: class.clone() };
        Box::new(Series {
            requests: self.requests.get_or_create_owned(&labels),
            tokens: ["prompt", "output"]
                .map(|kind| self.tokens.get_or_create_owned(&by_kind(kind))),
            wait: self.waits.get_or_create_owned(&by_class),
            duration: self.durations.get_or_create_owned(&by_class),
            labels,
        })
    }

    /// Notes the pools and classes of a configuration, the only source of new label values.
    pub fn note_names<'a>(&self, names: impl Iterator<Item = &'a Arc<str>>) {
        let mut known = self.names.lock();
        known.extend(names.cloned());
        if known.len() > MAX_NAMES {
            known.clear();
            self.requests.clear();
            self.dry_run.clear();
            self.tokens.clear();
            self.waits.clear();
            self.durations.clear();
        }
    }
}
