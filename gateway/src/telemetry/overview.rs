//! All that the dashboard shows, as one document. Only the dashboard may rely on its shape.

use std::cmp::Reverse;
use std::sync::Arc;

use anteroom_admission::{BucketLevel, PoolSignals, Quota};
use anteroom_config::{Config, Mode};
use foldhash::HashMap;
use serde_json::{Value, json};

use super::activity::Group;
use super::timeline::Timeline;
use super::{Status, Telemetry};

const MAX_TENANTS: usize = 50;
const MAX_CAUSES: usize = 20;

/// One tenant's requests at one moment.
pub struct TenantLoad {
    pub name: String,
    pub weight: f64,
    pub running: u64,
    pub waiting: u64,
}

/// Lists the tenants that have requests now, and those that its argument picks by name.
type Loads<'a> = &'a dyn Fn(&dyn Fn(&str) -> bool) -> Vec<TenantLoad>;

#[derive(Default)]
struct TenantUsage {
    requests: u64,
    refused: u64,
    tokens: u64,
    /// From its latest request, since only a request reads buckets that are in Redis.
    quota: Quota,
}

fn tenant(group: &Group) -> Option<&str> {
    group.caller.as_ref().map(|caller| &*caller.tenant)
}

fn describe(group: &Group, requests: u64) -> Value {
    let result = &group.result;
    json!({
        "tenant": tenant(group), "key": group.caller.as_ref().map(|caller| &caller.key), "pool": result.pool,
        "class": result.class, "code": result.outcome.0, "dry_run": result.is_dry_run, "requests": requests,
        "id": group.id.as_str(), "retry_after": group.retry_after,
    })
}

/// Who has been turned away and why, the most first.
fn causes<'a>(groups: impl Iterator<Item = &'a Group>) -> Value {
    let mut causes = HashMap::<_, (&Group, u64)>::default();
    for group in groups.filter(|group| group.is_failure()) {
        let cause = causes.entry((
            tenant(group),
            &group.result.class,
            group.result.outcome,
            group.result.is_dry_run,
        ));
        let (example, requests) = cause.or_insert((group, 0));
        // A request that is refused by its headers alone has no pool.
        *example = if group.result.pool.is_some() { group } else { example };
        *requests += group.requests;
    }
    let mut causes: Vec<_> = causes.into_values().collect();
    causes.sort_by_key(|&(group, requests)| {
        (Reverse(requests), tenant(group), group.result.outcome.0)
    });
    causes.into_iter().take(MAX_CAUSES).map(|(group, requests)| describe(group, requests)).collect()
}

/// The busiest tenants, and the tokens of all.
fn tenants<'a>(loads: Loads, groups: impl Iterator<Item = &'a Group>) -> (Value, f64) {
    let (mut uses, mut tokens) = (HashMap::<&str, TenantUsage>::default(), 0.0);
    for group in groups {
        tokens += group.tokens as f64;
        let Some(name) = tenant(group) else { continue };
        let own = uses.entry(name).or_default();
        own.requests += group.requests;
        own.refused += if group.result.outcome.is_refusal() { group.requests } else { 0 };
        own.tokens = own.tokens.saturating_add(group.tokens);
        own.quota = group.quota;
    }
    let mut active = loads(&|name| uses.contains_key(name));
    let unused = TenantUsage::default();
    let use_of = |name: &str| uses.get(name).unwrap_or(&unused);
    active.sort_by_cached_key(|TenantLoad { name, running, waiting, .. }| {
        Reverse(use_of(name).requests + running + waiting)
    });
    let meter = |meter: Option<BucketLevel>| {
        meter.map(|meter| json!({"left": meter.level.floor(), "of": meter.rate.burst}))
    };
    let rows = active.iter().take(MAX_TENANTS).map(|TenantLoad { name, weight, running, waiting }| {
        let own = use_of(name);
        json!({
            "name": name, "weight": weight, "running": running, "waiting": waiting, "requests": own.requests,
            "refused": own.refused, "tokens": own.tokens,
            "request_bucket": meter(own.quota.requests), "token_bucket": meter(own.quota.tokens),
        })
    });
    (rows.collect(), tokens)
}

fn pool(config: &Config, pool: &PoolSignals, timeline: &Timeline) -> Value {
    // Misses are not counted against an objective that pacing has only derived.
    let own = config.pools.iter().find(|own| own.name == pool.name).map(|own| own.objectives);
    let sets_objective = own.is_some_and(|own| own.ttft.or(own.inter_token).is_some());
    let classes = pool.classes.iter().filter_map(|class| {
        let history = timeline.classes.get(&(pool.name.clone(), class.name.clone()))?;
        Some(json!({"name": class.name, "best_effort": class.best_effort, "history": history, "missed": history.missed()}))
    });
    json!({
        "name": pool.name, "ttft_objective": pool.ttft_objective, "inter_token_objective": pool.inter_token_objective,
        "sets_objective": sets_objective, "backends": pool.backends, "classes": classes.collect::<Value>(),
    })
}

impl Telemetry {
    /// It has the details of the pool named `chosen`, or else of the first.
    pub fn overview(&self, config: &Config, status: &Status, loads: Loads, chosen: &str) -> Value {
        let chosen = status.pools.iter().find(|pool| pool.name == chosen).or(status.pools.first());
        let timeline = self.timeline.lock();
        let recent = timeline.failures.iter().rev().map(|(time, group)| {
            let mut row = describe(group, group.requests);
            row["time"] = json!(time);
            row
        });
        let mut overview = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "dry_run": config.mode != Mode::Enforce,
            "config_is_current": self.metrics.config_is_current.get() == 1,
            "redis_fallback": status.redis.is_some_and(|redis| redis.is_fallback),
            "replicas": status.redis.map_or(1, |redis| redis.gateways),
            "traffic": timeline.traffic,
            "pools": status.pools.iter().map(|pool| pool.name.as_str()).collect::<Value>(),
            "pool": chosen.map(|chosen| pool(config, chosen, &timeline)),
            "recent": recent.collect::<Value>(),
        });
        let seconds: Vec<Arc<[Group]>> = timeline.seconds.iter().cloned().collect();
        drop(timeline);
        let groups = seconds.iter().flat_map(|second| second.iter());
        let (tenants, tokens) = tenants(loads, groups.clone());
        (overview["causes"], overview["tenants"], overview["tokens"]) =
            (causes(groups), tenants, tokens.into());
        overview
    }
}
