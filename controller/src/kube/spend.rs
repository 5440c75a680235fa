//! Keeps the spend ledger up to date in its ConfigMap.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::{Cluster, SharedConfigMap};
use crate::policy::spend::Spend;

const INTERVAL: Duration = Duration::from_secs(5);
pub const SYNC_NAME: &str = "spend";

/// Reading the ledger also shows that the API server is within reach.
pub async fn run(cluster: Arc<Cluster>) {
    let mut stored =
        SharedConfigMap::<Spend>::new(&cluster.client, &cluster.namespace, "anteroom-spend");
    loop {
        if let Err(error) = update(&cluster, &mut stored).await {
            tracing::warn!(error = format!("{error:#}"), "the spend ledger cannot be kept");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn update(cluster: &Cluster, stored: &mut SharedConfigMap<Spend>) -> anyhow::Result<()> {
    tokio::time::timeout(2 * INTERVAL, stored.read()).await??;
    *cluster.last_contact.lock() = Instant::now();
    let next = cluster.with_context(|context| {
        let mut budgets = context.policies.values().map(|policy| &policy.budget);
        let budget = budgets.find(|budget| budget.price_per_gpu_hour.is_some());
        let mut next = stored.value.clone();
        next.advance(context.now, context.inventory, budget.filter(|_| context.is_live)?);
        Some(next)
    });
    if let Some(next) = next {
        tokio::time::timeout(2 * INTERVAL, stored.replace(next)).await??;
    }
    let mut cache = cluster.cache.write();
    cache.spend = stored.value.this_month(Utc::now());
    cache.unsynced.remove(SYNC_NAME);
    Ok(())
}
