//! What each namespace has spent on GPUs.
//!
//! The ledger records up to when it is complete. Whichever replica moves that time forward adds
//! the GPUs held meanwhile, so nothing is counted twice and no leader is needed.

use std::collections::BTreeMap;

use anteroom_config::policy::Budget;
use chrono::{DateTime, Datelike, Months, NaiveTime, Utc};
use serde::{Deserialize, Serialize};

use crate::inventory::Inventory;

const MONTHS_KEPT: usize = 3;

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

fn start_of_next_month(time: DateTime<Utc>) -> Option<DateTime<Utc>> {
    let day = time.date_naive().with_day(1)?.checked_add_months(Months::new(1))?;
    Some(day.and_time(NaiveTime::MIN).and_utc())
}

impl Spend {
    pub fn this_month(&self, now: DateTime<Utc>) -> BTreeMap<String, f64> {
        self.months.get(&month_of(now)).cloned().unwrap_or_default()
    }

    /// Pods that are still running are charged for any time in which no controller ran.
    pub fn advance(&mut self, now: DateTime<Utc>, inventory: &Inventory, budget: &Budget) {
        let from = self.accounted_until.unwrap_or(now);
        let running = inventory.pods.values().map(|gpu_pod| (now, gpu_pod));
        let ended = inventory.ended.iter().map(|(at, gpu_pod)| (now.min(*at), gpu_pod));
        for (until, gpu_pod) in running.chain(ended) {
            let Some(node) = &gpu_pod.node else { continue };
            let price = inventory.nodes.get(node).and_then(|node| budget.prices.get(&node.product));
            let price = price.copied().or(budget.price_per_gpu_hour).unwrap_or(0.0);
            // A shared claim's cost is split between the pods that use it.
            let split =
                |(name, gpus): &(String, f64)| gpus / inventory.usage.users_of(name).max(1.0);
            let gpus = gpu_pod.own_gpus + gpu_pod.shared_claims.iter().map(split).sum::<f64>();
            let mut at = from.max(gpu_pod.since);
            while at < until {
                let end = start_of_next_month(at).map_or(until, |next| until.min(next));
                let month = self.months.entry(month_of(at)).or_default();
                *month.entry(gpu_pod.namespace.clone()).or_default() +=
                    price * gpus * (end - at).as_seconds_f64() / 3600.0;
                at = end;
            }
        }
        self.accounted_until = Some(from.max(now));
        while self.months.len() > MONTHS_KEPT {
            self.months.pop_first();
        }
    }
}
