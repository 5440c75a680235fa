//! All that the dashboard shows, as one document. Only the dashboard may rely on its shape.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_admission::{
    AccountState, BucketLevel, ClassSignals, Health, PoolSignals, Prediction, TenantState,
};
use anteroom_config::{Config, Mode};
use chrono::{DateTime, Utc};
use foldhash::HashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::activity::Group;
use super::causes::{causes, describe};
use super::timeline::Timeline;
use super::{Outcome, Status, Telemetry};

const MAX_TENANTS: usize = 50;
const MAX_WARNINGS: usize = 20;
/// The outcomes that count against a pool. The rest are the client's own doing.
const SHORTFALLS: [&str; 7] = [
    "overloaded",
    "queue_full",
    "queue_timeout",
    "no_backend",
    "backend_error",
    "backend_timeout",
    "backend_overloaded",
];

/// A change in a backend's health or membership.
#[derive(Clone, Serialize)]
pub struct BackendEvent {
    pub time: DateTime<Utc>,
    pub backend: Arc<str>,
    /// `None` if it has left the pool.
    pub health: Option<Health>,
    pub why: String,
}

type NameFilter<'a> = &'a dyn Fn(&str) -> bool;

/// What the dashboard needs beyond a [`Status`].
pub struct Live<'a> {
    pub is_draining: bool,
    /// Lists the tenants that have requests now, and those that its argument picks by name.
    pub tenants: &'a dyn Fn(NameFilter) -> Vec<TenantState>,
    pub predictions: Vec<Prediction>,
    /// A pool's latest events, oldest first.
    pub events: &'a dyn Fn(&str) -> Vec<BackendEvent>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    requests: u64,
    served: u64,
    /// Refused or failed, of which `shortfalls` were not the client's own doing.
    unserved: u64,
    shortfalls: u64,
    would_refuse: u64,
    tokens: u64,
}

impl Tally {
    fn with(mut self, Group { result, requests, tokens, .. }: &Group) -> Self {
        let count = |holds: bool| if holds { *requests } else { 0 };
        self.requests += requests;
        self.served += count(result.outcome == Outcome::OK || result.is_dry_run);
        self.unserved += count(result.outcome.is_failure() && !result.is_dry_run);
        let is_missing = result.status == Some(404);
        self.shortfalls +=
            count(!result.is_dry_run && (SHORTFALLS.contains(&result.outcome.0) || is_missing));
        self.would_refuse += count(result.is_dry_run && result.outcome != Outcome::CANNOT_TELL);
        self.tokens = self.tokens.saturating_add(*tokens);
        self
    }
}

/// The busiest tenants, then those last seen.
fn tenants<'a>(
    live: &Live,
    groups: impl Iterator<Item = &'a Group>,
    last_seen: &BTreeMap<Arc<str>, DateTime<Utc>>,
) -> Value {
    let mut tallies = HashMap::<&str, Tally>::default();
    for (name, group) in groups.filter_map(|group| Some((group.tenant()?, group))) {
        let tally = tallies.entry(name).or_default();
        *tally = tally.with(group);
    }
    let tally = |name: &str| tallies.get(name).copied().unwrap_or_default();
    let mut tenants = (live.tenants)(&|name| last_seen.contains_key(name));
    tenants.sort_by_cached_key(|TenantState { account: it, .. }| {
        (
            Reverse((tally(&it.name).requests + it.running + it.waiting, last_seen.get(&*it.name))),
            it.name.clone(),
        )
    });
    let bucket = |bucket: Option<BucketLevel>| {
        bucket.map(|it| json!({"left": it.level.floor(), "of": it.rate.burst, "refilled_in": it.rate.wait(it.level, 0.0)}))
    };
    let limits = |it: &AccountState| json!({"name": it.name, "running": it.running, "cap": it.cap, "requests": bucket(it.quota.requests), "tokens": bucket(it.quota.tokens)});
    let rows = tenants.iter().take(MAX_TENANTS).map(|TenantState { account, weight, keys }| {
        json!({
            "name": account.name, "weight": weight, "running": account.running, "waiting": account.waiting,
            "tally": tally(&account.name), "last_seen": last_seen.get(&*account.name),
            "limits": limits(account), "keys": keys.iter().map(limits).collect::<Value>(),
        })
    });
    rows.collect()
}

fn cap(config: &Config, pool: &PoolSignals) -> Option<u32> {
    config.pools.iter().find(|own| own.name == pool.name)?.max_concurrency_per_backend
}

/// How a pool has done in the last minute.
fn summary<'a>(
    config: &Config,
    pool: &PoolSignals,
    timeline: &Timeline,
    groups: impl Iterator<Item = &'a Group> + Clone,
    live: &Live,
) -> Value {
    let own = groups.filter(|group| group.result.pool.as_deref() == Some(&pool.name));
    let history =
        |class: &ClassSignals| timeline.classes.get(&(pool.name.clone(), class.name.clone()));
    // Of a class's requests, the part that was served and in time.
    let attainment = |class: &ClassSignals| {
        let tally = own
            .clone()
            .filter(|it| it.result.class.as_deref() == Some(&class.name))
            .fold(Tally::default(), Tally::with);
        let late = history(class)
            .into_iter()
            .flat_map(|history| history.missed())
            .flatten()
            .fold(0.0, f64::max);
        let judged = tally.served + tally.shortfalls;
        (judged > 0 && !class.best_effort)
            .then(|| (1.0 - late) * tally.served as f64 / judged as f64)
    };
    let events = (live.events)(&pool.name);
    json!({
        "name": pool.name, "backends": pool.backends.len(), "bottleneck": pool.bottleneck,
        "up": pool.backends.iter().filter(|backend| backend.health == Health::Up).count(),
        "loss": events.iter().rfind(|event| event.health != Some(Health::Up)),
        "is_capped": cap(config, pool).is_some(), "is_timed": pool.capacity.is_some(),
        "tally": own.clone().fold(Tally::default(), Tally::with),
        "waiting": pool.classes.iter().map(|class| class.queue_depth).sum::<u64>(),
        "attainment": pool.classes.iter().filter_map(attainment).reduce(f64::min),
        "preemptions": pool.classes.iter().filter_map(history).map(|history| history.preemptions()).sum::<u64>(),
        "best_effort": pool.classes.iter().filter(|it| it.best_effort).map(|it| it.name.as_str()).collect::<Value>(),
    })
}

fn details(config: &Config, pool: &PoolSignals, timeline: &Timeline, live: &Live) -> Value {
    let classes = pool.classes.iter().filter_map(|class| {
        let history = timeline.classes.get(&(pool.name.clone(), class.name.clone()))?;
        Some(json!({"name": class.name, "best_effort": class.best_effort, "history": history}))
    });
    json!({
        "name": pool.name, "ttft_objective": pool.ttft_objective, "inter_token_objective": pool.inter_token_objective,
        "cap": cap(config, pool), "backends": pool.backends, "draining": pool.draining, "events": (live.events)(&pool.name),
        "classes": classes.collect::<Value>(),
    })
}

impl Telemetry {
    /// It has the details of the pool named `chosen`, or else of the first.
    pub fn overview(&self, config: &Config, status: &Status, live: &Live, chosen: &str) -> Value {
        let chosen = status.pools.iter().find(|pool| pool.name == chosen).or(status.pools.first());
        let (timeline, gateways) =
            (self.timeline.lock(), status.redis.map_or(1, |redis| redis.gateways));
        let recent = timeline.failures.iter().rev().map(|(time, group)| {
            let mut row = describe(group);
            row["time"] = json!(time);
            row
        });
        let (seconds, last_seen): (Vec<Arc<[Group]>>, _) =
            (timeline.seconds.iter().cloned().collect(), timeline.last_seen.clone());
        let groups = seconds.iter().flat_map(|second| second.iter());
        let mut overview = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "dry_run": config.mode != Mode::Enforce,
            "draining": live.is_draining,
            "config_is_current": self.metrics.config_is_current.get() == 1,
            "warnings": config.warnings.iter().take(MAX_WARNINGS).map(ToString::to_string).collect::<Value>(),
            "redis_fallback": status.redis.is_some_and(|redis| redis.is_fallback),
            "replicas": gateways,
            "traffic": timeline.traffic,
            "pools": status.pools.iter().map(|pool| summary(config, pool, &timeline, groups.clone(), live)).collect::<Value>(),
            "pool": chosen.map(|chosen| details(config, chosen, &timeline, live)),
            "recent": recent.collect::<Value>(),
        });
        drop(timeline);
        overview["causes"] = causes(groups.clone(), &live.predictions, false);
        overview["predictions"] = causes(groups.clone(), &live.predictions, true);
        overview["tokens"] = groups.clone().map(|group| group.tokens as f64).sum::<f64>().into();
        overview["tenants"] = tenants(live, groups, &last_seen);
        overview
    }
}
