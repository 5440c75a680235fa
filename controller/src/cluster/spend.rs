//! The spend ledger. It says up to when it is complete, and whichever replica moves that time
//! forward adds what was held meanwhile, so nothing is counted twice and no leader is needed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::policy::Budget;
use chrono::{DateTime, Datelike, Months, NaiveTime, Utc};
use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::inventory::Inventory;
use crate::state::Controller;

const INTERVAL: Duration = Duration::from_secs(5);
const MONTHS_KEPT: usize = 3;
pub const AWAITED: &str = "spend";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spend {
    accounted_until: Option<DateTime<Utc>>,
    /// By month, as `2026-12`, then by namespace.
    months: BTreeMap<String, BTreeMap<String, f64>>,
}

fn month_of(time: DateTime<Utc>) -> String {
    time.format("%Y-%m").to_string()
}

impl Spend {
    pub fn this_month(&self, now: DateTime<Utc>) -> BTreeMap<String, f64> {
        self.months.get(&month_of(now)).cloned().unwrap_or_default()
    }

    /// Pods that are still running are charged for any time in which no controller was.
    pub fn advance(&mut self, now: DateTime<Utc>, inventory: &Inventory, budget: &Budget) {
        let from = self.accounted_until.unwrap_or(now);
        let running = inventory.holders.values().map(|holder| (now, holder));
        for (until, holder) in
            running.chain(inventory.ended.iter().map(|(ended, holder)| (now.min(*ended), holder)))
        {
            let Some(node) = holder.node.as_ref().map(|name| inventory.nodes.get(name)) else {
                continue;
            };
            let price = node
                .and_then(|node| budget.prices.get(&node.product))
                .copied()
                .or(budget.price_per_gpu_hour)
                .unwrap_or(0.0);
            let parts = holder
                .shared_claims
                .iter()
                .map(|(name, gpus)| gpus / inventory.tally.users_of(name).max(1.0));
            let per_hour = price * (holder.own_gpus + parts.sum::<f64>());
            let mut at = from.max(holder.since);
            while at < until {
                let first_of_next = at
                    .date_naive()
                    .with_day(1)
                    .and_then(|first| first.checked_add_months(Months::new(1)));
                let end = first_of_next
                    .map_or(until, |day| until.min(day.and_time(NaiveTime::MIN).and_utc()));
                *self
                    .months
                    .entry(month_of(at))
                    .or_default()
                    .entry(holder.namespace.clone())
                    .or_default() += per_hour * (end - at).as_seconds_f64() / 3600.0;
                at = end;
            }
        }
        self.accounted_until = Some(from.max(now));
        while self.months.len() > MONTHS_KEPT {
            self.months.pop_first();
        }
    }
}

/// Reading the ledger also shows that the API server is within reach.
pub async fn keep(controller: Arc<Controller>) {
    let mut record =
        Record::<Spend>::new(&controller.client, &controller.namespace, "anteroom-spend");
    loop {
        if let Err(error) = update(&controller, &mut record).await {
            tracing::warn!(error = format!("{error:#}"), "the spend ledger cannot be kept");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn update(controller: &Controller, record: &mut Record<Spend>) -> anyhow::Result<()> {
    tokio::time::timeout(2 * INTERVAL, record.read()).await??;
    *controller.last_contact.lock() = Instant::now();
    let next = controller.with_world(&[], &BTreeMap::new(), |world| {
        let budget = world
            .policies
            .values()
            .map(|policy| &policy.budget)
            .find(|budget| budget.price_per_gpu_hour.is_some());
        let mut next = record.value.clone();
        next.advance(world.now, world.inventory, budget.filter(|_| world.is_live)?);
        Some(next)
    });
    if let Some(next) = next {
        tokio::time::timeout(2 * INTERVAL, record.replace(next)).await??;
    }
    let mut view = controller.view.write();
    view.spend = record.value.this_month(Utc::now());
    view.awaited.remove(AWAITED);
    Ok(())
}
