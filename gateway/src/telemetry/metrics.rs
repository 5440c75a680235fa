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

use super::{Outcome, Record};

/// Tenants with a label of their own: the first that this process was configured with.
const MAX_TENANT_LABELS: usize = 1000;
const OTHER_TENANTS: &str = "(other)";
/// All series are cleared once reloads have brought this many pool and class names in total.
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

pub struct Metrics {
    pub(super) registry: Registry,
    requests: Family<ByOutcome, Counter>,
    dry_run: Family<ByOutcome, Counter>,
    tokens: Family<ByKind, Counter>,
    waits: Histograms,
    durations: Histograms,
    reloads: Family<[(&'static str, &'static str); 1], Counter>,
    pub config_is_current: Gauge,
    labelled: Mutex<HashSet<Arc<str>>>,
    names: Mutex<HashSet<String>>,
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
        if let Some(predicted) = record.dry_run {
            self.dry_run.get_or_create(&self.labels(record, predicted)).inc();
        }
        let labels = self.labels(record, outcome);
        self.requests.get_or_create(&labels).inc();
        let (ByOutcome { pool, class, tenant, .. }, charge) = (labels, record.settlement);
        if charge.requests == 0 {
            return;
        }
        let mut by_kind = ByKind { pool: pool.clone(), tenant, kind: "prompt" };
        self.tokens.get_or_create(&by_kind).inc_by(charge.prompt);
        by_kind.kind = "output";
        self.tokens.get_or_create(&by_kind).inc_by(charge.output);
        let by_class = ByClass { pool, class };
        self.waits.get_or_create(&by_class).observe(record.waited.as_secs_f64());
        self.durations.get_or_create(&by_class).observe(record.began.elapsed().as_secs_f64());
    }

    pub fn count_reload(&self, succeeded: bool) {
        self.reloads.get_or_create(&[("result", if succeeded { "ok" } else { "refused" })]).inc();
        self.config_is_current.set(succeeded.into());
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

    /// Notes the pools and classes of a configuration, the only source of new label values.
    pub fn note_names<'a>(&self, names: impl Iterator<Item = &'a String>) {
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
