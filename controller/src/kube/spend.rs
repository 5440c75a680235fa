//! Keeps the spend ledger up to date in its ConfigMap, and warns as budgets run out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use serde_json::json;

use super::{Cluster, events};
use crate::inventory::Kind;
use crate::policy::spend::{Override, month_of};

const INTERVAL: Duration = Duration::from_secs(5);
/// After a failure. It is short enough that the ledger counts as failing until it is read again.
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(8);
/// Ended pods are remembered for this long after they have been charged for.
const ENDED_RETENTION: TimeDelta = TimeDelta::minutes(10);
/// The fractions of a budget at which a namespace gets an Event, highest first.
const WARNINGS: [(f64, &str); 2] = [(1.0, "BudgetSpent"), (0.8, "BudgetNearlySpent")];
pub const SYNC_NAME: &str = "spend";

pub async fn run(cluster: Arc<Cluster>) {
    let (mut is_restored, mut warned) = (false, BTreeSet::new());
    loop {
        let updated = tokio::time::timeout(TIMEOUT, update(&cluster, &mut is_restored)).await;
        if let Err(error) = updated.map_err(Into::into).flatten() {
            tracing::warn!(error = format!("{error:#}"), "the spend ledger cannot be kept");
            cluster.cache.write().fail(SYNC_NAME);
            tokio::time::sleep(RETRY).await;
            continue;
        }
        if cluster.is_leader() {
            let _ = tokio::time::timeout(INTERVAL, warn(&cluster, &mut warned)).await;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn update(cluster: &Cluster, is_restored: &mut bool) -> anyhow::Result<()> {
    let mut stored = cluster.ledger.lock().await;
    let read = stored.read().await;
    // Any answer, a refusal too, shows that the API server is within reach.
    let failure = read.as_ref().err().and_then(|error| error.downcast_ref::<kube::Error>());
    if failure.is_none_or(|error| matches!(error, kube::Error::Api(status) if status.code < 500)) {
        *cluster.last_contact.lock() = Instant::now();
    }
    read?;
    if !std::mem::replace(is_restored, true) {
        cluster.cache.write().inventory.workloads.restore(stored.value.sizes.clone());
    }
    let next = cluster.with_context(|context| {
        let mut next = stored.value.clone();
        let mut budgets = context.policies.values().map(|policy| &policy.budget);
        if context.gaps.lacks(Kind::Pod) {
            return None;
        } else if let Some(budget) = budgets.find(|budget| budget.price_per_gpu_hour.is_some()) {
            next.advance(context.now, context.inventory, budget);
            next.forget_used_overrides(context.inventory);
            next.record_sizes(context.inventory, context.policies);
        }
        Some(next)
    });
    let is_charged = match next {
        Some(next) if next != stored.value && next.differs_from(&stored.value) => {
            stored.replace(next).await?
        }
        other => other.is_some(),
    };
    let mut cache = cluster.cache.write();
    if is_charged {
        cache.inventory.ended.forget_before(Utc::now() - ENDED_RETENTION);
    }
    cache.spend = stored.value.clone();
    cache.unsynced.remove(SYNC_NAME);
    Ok(())
}

/// Records that a workload has this override, or none.
pub async fn set_override(
    cluster: &Cluster,
    workload: &str,
    new: Option<Override>,
) -> anyhow::Result<()> {
    let write = async {
        let mut stored = cluster.ledger.lock().await;
        stored.read().await?;
        loop {
            let mut next = stored.value.clone();
            next.set_override(workload, new.clone())?;
            if next == stored.value || stored.replace(next).await? {
                cluster.cache.write().spend = stored.value.clone();
                return Ok(());
            }
        }
    };
    tokio::time::timeout(TIMEOUT, write).await?
}

/// Writes an Event for each namespace that has passed a mark of its budget. `warned` has the marks
/// that are passed and have had theirs.
async fn warn(cluster: &Cluster, warned: &mut BTreeSet<String>) {
    let passed: Vec<_> = cluster.with_context(|context| {
        let listed = context.policies.values().flat_map(|policy| &policy.namespaces);
        let each = listed.filter_map(|(namespace, own)| {
            let (budget, spent) = (own.monthly_budget?, context.spend.of(namespace, context.now));
            let (part, reason) = WARNINGS.into_iter().find(|(part, _)| spent >= part * budget)?;
            let message = format!(
                "{:.0}% of the GPU budget of {budget} for {} is spent; at 100%, workloads may replace pods but not grow",
                part * 100.0,
                month_of(context.now),
            );
            Some((format!("{namespace} {message}"), namespace.clone(), reason, message))
        });
        each.collect()
    });
    warned.retain(|mark| passed.iter().any(|one| one.0 == *mark));
    for (mark, namespace, reason, message) in passed {
        let subject = json!({"apiVersion": "v1", "kind": "Namespace", "namespace": namespace, "name": namespace});
        if warned.insert(mark)
            && let Err(error) =
                events::record(&cluster.client, &subject, true, reason, &message).await
        {
            tracing::warn!(namespace, %error, "its budget's Event cannot be written");
        }
    }
}
