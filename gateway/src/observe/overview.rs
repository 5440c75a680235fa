//! All that the dashboard shows, as one document. Only the dashboard may rely on its shape.

use std::cmp::Reverse;
use std::sync::Arc;

use anteroom_admission::{BucketLevel, PoolSignals, Quota, Sharing};
use anteroom_config::Mode;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::activity::Group;
use super::timeline::Timeline;
use crate::state::Gateway;

const MAX_TENANTS: usize = 50;
const MAX_CAUSES: usize = 20;

#[derive(Default)]
struct Use {
    requests: u64,
    refused: u64,
    tokens: u64,
    /// As its latest request was told, which is the only reading of buckets in Redis.
    quota: Quota,
}

fn tenant(group: &Group) -> Option<&str> {
    group.caller.as_ref().map(|caller| &*caller.tenant)
}

fn describe(group: &Group, requests: u64) -> Value {
    let fate = &group.fate;
    json!({
        "tenant": tenant(group), "key": group.caller.as_ref().map(|caller| &caller.key), "pool": fate.pool,
        "class": fate.class, "code": fate.outcome.0, "dry_run": fate.is_dry_run, "requests": requests,
        "id": group.id.as_str(), "retry_after": group.retry_after,
    })
}

/// Who has been turned away and why, the most first.
fn causes<'a>(groups: impl Iterator<Item = &'a Group>) -> Value {
    let mut causes = HashMap::<_, (&Group, u64)>::default();
    for group in groups.filter(|group| group.is_trouble()) {
        let cause = causes.entry((
            tenant(group),
            &group.fate.class,
            group.fate.outcome,
            group.fate.is_dry_run,
        ));
        let (example, requests) = cause.or_insert((group, 0));
        // A request that is refused by its headers alone has no pool.
        *example = if group.fate.pool.is_some() { group } else { example };
        *requests += group.requests;
    }
    let mut causes: Vec<_> = causes.into_values().collect();
    causes
        .sort_by_key(|&(group, requests)| (Reverse(requests), tenant(group), group.fate.outcome.0));
    causes.into_iter().take(MAX_CAUSES).map(|(group, requests)| describe(group, requests)).collect()
}

/// The busiest tenants, and the tokens of all.
fn tenants<'a>(gateway: &Gateway, groups: impl Iterator<Item = &'a Group>) -> (Value, f64) {
    let (mut uses, mut tokens) = (HashMap::<&str, Use>::default(), 0.0);
    for group in groups {
        tokens += group.tokens as f64;
        let Some(name) = tenant(group) else { continue };
        let own = uses.entry(name).or_default();
        own.requests += group.requests;
        own.refused += if group.fate.outcome.is_refusal() { group.requests } else { 0 };
        own.tokens = own.tokens.saturating_add(group.tokens);
        own.quota = group.quota;
    }
    // The lock is held only to copy.
    let mut active: Vec<_> = gateway.desk.decide(|admission, now| {
        let all = admission
            .tenants(now)
            .filter(|one| one.running + one.waiting > 0 || uses.contains_key(one.name));
        all.map(|one| (one.name.to_owned(), one.weight, one.running, one.waiting)).collect()
    });
    let unused = Use::default();
    let use_of = |name: &str| uses.get(name).unwrap_or(&unused);
    active.sort_by_cached_key(|(name, _, running, waiting)| {
        Reverse(use_of(name).requests + running + waiting)
    });
    let meter = |meter: Option<BucketLevel>| {
        meter.map(|meter| json!({"left": meter.level.floor(), "of": meter.rate.burst}))
    };
    let rows = active.iter().take(MAX_TENANTS).map(|(name, weight, running, waiting)| {
        let own = use_of(name);
        json!({
            "name": name, "weight": weight, "running": running, "waiting": waiting, "requests": own.requests,
            "refused": own.refused, "tokens": own.tokens,
            "request_bucket": meter(own.quota.requests), "token_bucket": meter(own.quota.tokens),
        })
    });
    (rows.collect(), tokens)
}

fn pool(gateway: &Gateway, pool: &PoolSignals, timeline: &Timeline) -> Value {
    // Misses are not counted against an objective that pacing has only derived.
    let plan = gateway.plan.load();
    let own = plan.pools.iter().find(|own| *own.name == pool.name).map(|own| own.config.objectives);
    let sets_objective = own.is_some_and(|own| own.ttft.or(own.inter_token).is_some());
    let classes = pool.classes.iter().filter_map(|class| {
        let history = timeline.lanes.get(&(pool.name.clone(), class.name.clone()))?;
        Some(json!({"name": class.name, "best_effort": class.best_effort, "history": history, "missed": history.missed()}))
    });
    json!({
        "name": pool.name, "ttft_objective": pool.ttft_objective, "inter_token_objective": pool.inter_token_objective,
        "sets_objective": sets_objective, "backends": pool.backends, "classes": classes.collect::<Value>(),
    })
}

/// It has the details of the pool named `chosen`, or else of the first.
pub fn overview(gateway: &Gateway, chosen: &str) -> Value {
    let (pools, sharing) =
        gateway.desk.decide(|admission, _| (admission.signals(), admission.sharing()));
    let chosen = pools.iter().find(|pool| pool.name == chosen).or(pools.first());
    let timeline = gateway.timeline.lock();
    let recent = timeline.troubles.iter().rev().map(|(time, group)| {
        let mut row = describe(group, group.requests);
        row["time"] = json!(time);
        row
    });
    let mut overview = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "dry_run": gateway.plan.load().config.mode != Mode::Enforce,
        "config_is_current": gateway.metrics.config_is_current.get() == 1,
        "redis_fallback": gateway.store.is_some() && !matches!(sharing, Sharing::Connected(_)),
        "replicas": sharing.gateways(),
        "traffic": timeline.traffic,
        "pools": pools.iter().map(|pool| pool.name.as_str()).collect::<Value>(),
        "pool": chosen.map(|chosen| pool(gateway, chosen, &timeline)),
        "recent": recent.collect::<Value>(),
    });
    let seconds: Vec<Arc<[Group]>> = timeline.seconds.iter().cloned().collect();
    drop(timeline);
    let groups = seconds.iter().flat_map(|second| second.iter());
    let (tenants, tokens) = tenants(gateway, groups.clone());
    (overview["causes"], overview["tenants"], overview["tokens"]) =
        (causes(groups), tenants, tokens.into());
    overview
}
