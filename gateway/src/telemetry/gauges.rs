//! Metrics that are read from the gateway's state at each scrape.

use std::fmt;

use anteroom_admin::STDERR;
use anteroom_admission::{BackendSignals, ClassSignals, Health, Histogram, PoolSignals};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::{BudgetUse, Status, StoreStatus, Telemetry};

/// A metric's name, help and type, and how to read it from a row.
type Column<T> = (&'static str, &'static str, MetricType, fn(&T) -> Option<f64>);

const BY_POOL: [Column<PoolSignals>; 3] = [
    ("capacity_work_per_second", "Estimated capacity of the usable backends", Gauge, |p| {
        p.capacity
    }),
    ("ttft_objective_seconds", "The objective for the first token", Gauge, |p| p.ttft_objective),
    ("inter_token_objective_seconds", "The objective between tokens", Gauge, |p| {
        p.inter_token_objective
    }),
];

const BY_CLASS: [Column<ClassSignals>; 14] = [
    ("queue_depth", "Requests waiting for a backend", Gauge, |c| Some(c.queue_depth as f64)),
    ("queue_tokens", "Prompt tokens waiting for a backend", Gauge, |c| Some(c.waiting_tokens)),
    ("queue_held", "Requests waiting for their own concurrency cap", Gauge, |c| {
        Some(c.held as f64)
    }),
    ("offered_requests", "First attempts within their own limits", Counter, |c| {
        Some(c.totals.offered_requests as f64)
    }),
    ("offered_work", "The work of those attempts", Counter, |c| Some(c.totals.offered_work)),
    ("refused_requests", "First attempts refused for lack of capacity", Counter, |c| {
        Some(c.totals.refused_requests as f64)
    }),
    ("refused_work", "The work of those refusals", Counter, |c| Some(c.totals.refused_work)),
    ("dispatched_work", "Work sent to backends", Counter, |c| Some(c.totals.dispatched_work)),
    ("ttft_misses", "Streams whose first token came after the objective", Counter, |c| {
        Some(c.totals.ttft_misses as f64)
    }),
    (
        "inter_token_misses",
        "Streams whose mean time between tokens was over the objective",
        Counter,
        |c| Some(c.totals.inter_token_misses as f64),
    ),
    ("preemptions", "Legs cut for a higher class", Counter, |c| Some(c.totals.preemptions as f64)),
    ("continuations", "Legs begun because a backend failed", Counter, |c| {
        Some(c.totals.continuations as f64)
    }),
    ("recomputed_tokens", "Tokens that later legs had to send again", Counter, |c| {
        Some(c.totals.recomputed_tokens as f64)
    }),
    ("class_best_effort", "1 for a class that the objectives do not apply to", Gauge, |c| {
        Some(u8::from(c.best_effort).into())
    }),
];

const IN_FLIGHT: Column<BackendSignals> =
    ("in_flight", "Requests running", Gauge, |b| Some(b.in_flight as f64));
const DRAINING: Column<BackendSignals> =
    ("backend_draining", "1 while a drained or removed backend still runs requests", Gauge, |_| {
        Some(1.0)
    });

const BY_BACKEND: [Column<BackendSignals>; 4] = [
    ("backend_up", "1 while the backend is in rotation", Gauge, |b| {
        Some(f64::from(u8::from(b.health == Health::Up)))
    }),
    (
        "backend_concurrency_limit",
        "The fixed cap, or the typical requests it runs when full",
        Gauge,
        |b| b.concurrency_limit,
    ),
    ("backend_capacity_work_per_second", "Estimated capacity", Gauge, |b| b.capacity),
    ("backend_step_seconds", "Learned time of a step at the present load", Gauge, |b| b.step_time),
];

const BOTTLENECK: Column<()> =
    ("backend_bottleneck", "1, with the reason, while the backend takes no more", Gauge, |()| {
        Some(1.0)
    });

const BUDGET_USED: Column<BudgetUse> =
    ("budget_used_ratio", "The part of a budget that is used", Gauge, |it| Some(it.fraction));

#[derive(Debug)]
struct Snapshot {
    budgets: Vec<BudgetUse>,
    pools: Vec<PoolSignals>,
    draining_pools: Vec<(String, Vec<BackendSignals>)>,
    process: Vec<(&'static str, &'static str, MetricType, f64)>,
}

impl Telemetry {
    /// The `/metrics` page.
    pub fn render(&self, status: Status, store: Option<StoreStatus>) -> Result<String, fmt::Error> {
        let (active, dropped) = (self.active_requests() as f64, self.access_log.dropped() as f64);
        let mut process = vec![
            ("connections", "Open client connections", Gauge, status.connections as f64),
            ("active_requests", "Requests being read, waiting or running", Gauge, active),
            ("buffered_bytes", "Request bodies in memory", Gauge, status.buffered_bytes as f64),
            ("access_log_dropped_lines", "Lines lost to a slow or full output", Counter, dropped),
            (
                "log_dropped_lines",
                "The same of the process's own log",
                Counter,
                STDERR.dropped_lines() as f64,
            ),
        ];
        if let Some(redis) = status.redis {
            let fallback = u8::from(redis.is_fallback).into();
            process.extend([
                ("redis_fallback", "1 while the gateway does without Redis", Gauge, fallback),
                ("replicas", "Gateways last known to share limits", Gauge, redis.gateways.into()),
                ("leases", "Shared slots that this gateway holds", Gauge, redis.leases as f64),
                ("redis_calls", "Scripts sent to Redis", Counter, redis.calls as f64),
                (
                    "redis_failures",
                    "Those that failed or timed out",
                    Counter,
                    redis.failures as f64,
                ),
            ]);
        }
        if let Some(StoreStatus { is_up, unwritten, dropped, rows_left, late_batches, .. }) = store
        {
            process.extend([
                ("store_up", "1 while the store answers", Gauge, u8::from(is_up).into()),
                ("usage_unwritten", "Entries that wait for the store", Gauge, unwritten as f64),
                ("usage_dropped_requests", "Charges that were lost", Counter, dropped as f64),
                (
                    "batch_rows_left",
                    "Rows with no result, on all gateways",
                    Gauge,
                    rows_left as f64,
                ),
                (
                    "batches_late",
                    "Batches that would miss their window",
                    Gauge,
                    late_batches as f64,
                ),
            ]);
        }
        let mut live = Registry::with_prefix("anteroom");
        live.register_collector(Box::new(Snapshot {
            budgets: store.map_or(Vec::new(), |store| store.budgets),
            pools: status.pools,
            draining_pools: status.draining_pools,
            process,
        }));
        let mut page = String::new();
        encode_registry(&mut page, &self.metrics.registry)?;
        encode(&mut page, &live)?;
        Ok(page)
    }
}

fn put(mut encoder: MetricEncoder, kind: MetricType, value: f64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
        _ => encoder.encode_gauge(&value),
    }
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

fn table<T>(
    encoder: &mut DescriptorEncoder,
    columns: &[Column<T>],
    rows: &[(Labels, &T)],
) -> fmt::Result {
    for &(name, help, kind, read) in columns {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (labels, row) in rows {
            if let Some(value) = read(row) {
                put(family.encode_family(labels)?, kind, value)?;
            }
        }
    }
    Ok(())
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for &(name, help, kind, value) in &self.process {
            put(encoder.encode_descriptor(name, help, None, kind)?, kind, value)?;
        }
        let (mut pools, mut classes, mut backends) = (Vec::new(), Vec::new(), Vec::new());
        for pool in &self.pools {
            let own = ("pool", pool.name.as_str());
            pools.push((vec![own], pool));
            classes.extend(
                pool.classes.iter().map(|class| (vec![own, ("class", &class.name)], class)),
            );
            backends.extend(
                pool.backends
                    .iter()
                    .map(|backend| (vec![own, ("backend", &backend.name)], backend)),
            );
        }
        let budgets = self.budgets.iter().map(|it| {
            let values = [&*it.tenant, &it.key, it.period, it.unit];
            (["tenant", "key", "period", "unit"].into_iter().zip(values).collect(), it)
        });
        table(&mut encoder, &[BUDGET_USED], &Vec::from_iter(budgets))?;
        table(&mut encoder, &BY_POOL, &pools)?;
        table(&mut encoder, &BY_CLASS, &classes)?;
        let removed = self.draining_pools.iter().map(|(name, backends)| (name, backends));
        let mut draining = Vec::new();
        for (pool, of_pool) in
            self.pools.iter().map(|pool| (&pool.name, &pool.draining)).chain(removed)
        {
            draining.extend(
                of_pool.iter().map(|it| (vec![("pool", pool.as_str()), ("backend", &it.name)], it)),
            );
        }
        table(&mut encoder, &[IN_FLIGHT], &[&backends[..], &draining].concat())?;
        table(&mut encoder, &[DRAINING], &draining)?;
        table(&mut encoder, &BY_BACKEND, &backends)?;
        let closed: Vec<_> = (backends.iter())
            .filter_map(|(labels, backend)| {
                Some(([&labels[..], &[("reason", backend.bottleneck?.code())]].concat(), &()))
            })
            .collect();
        table(&mut encoder, &[BOTTLENECK], &closed)?;

        type Pick = fn(&ClassSignals) -> &Histogram;
        let histograms: [(&str, &str, Pick); 2] = [
            ("ttft_seconds", "Time to a stream's first token, queue included", |c| &c.totals.ttft),
            ("inter_token_seconds", "A stream's mean time between tokens", |c| {
                &c.totals.inter_token
            }),
        ];
        for (name, help, pick) in histograms {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
            for (labels, class) in &classes {
                let histogram = pick(class);
                let mut buckets = histogram.coarse();
                buckets.push((f64::INFINITY, 0));
                family.encode_family(labels)?.encode_histogram::<NoLabelSet>(
                    histogram.sum,
                    histogram.count(),
                    &buckets,
                    None,
                )?;
            }
        }
        Ok(())
    }
}
