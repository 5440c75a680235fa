//! What each namespace has spent on GPUs.
//!
//! The ledger records up to when it is complete. Whichever replica moves that time forward adds
//! the GPUs held meanwhile, so nothing is counted twice and no leader is needed.

use std::collections::BTreeMap;

use anteroom_config::policy::{Budget, Policy};
use chrono::{DateTime, Datelike, Months, NaiveTime, Utc};
use serde::{Deserialize, Serialize};

use crate::inventory::pod::workload::workload_key;
use crate::inventory::workloads::Size;
use crate::inventory::{Inventory, Pod};

/// The annotation that lifts the budget for a workload or a bare pod. Its value is the reason.
pub const OVERRIDE: &str = "anteroom.dev/budget-override";
const MONTHS_KEPT: usize = 3;
/// These keep the ledger within a ConfigMap's 1 MiB.
const MAX_SIZES: usize = 2000;
const MAX_OVERRIDES: usize = 200;
const MAX_REASON: usize = 256;

/// An override, recorded when a member of `overrideGroups` sets it on a workload. The pods of that
/// workload are created by a controller, and so cannot show who that was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    pub reason: String,
    /// Those of the user's groups that some policy lists.
    pub groups: Vec<String>,
    /// It lasts for this month.
    month: String,
}

impl Override {
    pub fn new(reason: &str, groups: Vec<String>, now: DateTime<Utc>) -> Self {
        Self {
            reason: reason[..reason.floor_char_boundary(MAX_REASON)].to_owned(),
            groups,
            month: month_of(now),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spend {
    accounted_until: Option<DateTime<Utc>>,
    /// By month, as `2026-12`, then by namespace.
    months: BTreeMap<String, BTreeMap<String, f64>>,
    /// By workload, in namespaces with a budget, so that a restart does not take a replacement for growth.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sizes: BTreeMap<String, Size>,
    /// By workload.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    overrides: BTreeMap<String, Override>,
}

/// Where the override of this pod's workload is recorded. A bare pod has its own, by its UID.
pub fn override_key(pod: &Pod) -> String {
    let meta = &pod.metadata;
    pod.membership().map_or_else(|| workload_key(&meta.namespace, "Pod", &meta.uid), |own| own.key)
}

pub fn month_of(time: DateTime<Utc>) -> String {
    time.format("%Y-%m").to_string()
}

fn start_of_next_month(time: DateTime<Utc>) -> Option<DateTime<Utc>> {
    let day = time.date_naive().with_day(1)?.checked_add_months(Months::new(1))?;
    Some(day.and_time(NaiveTime::MIN).and_utc())
}

impl Spend {
    pub const EMPTY: Self = Self {
        accounted_until: None,
        months: BTreeMap::new(),
        sizes: BTreeMap::new(),
        overrides: BTreeMap::new(),
    };

    /// What a namespace has spent this month.
    pub fn of(&self, namespace: &str, now: DateTime<Utc>) -> f64 {
        self.months.get(&month_of(now)).and_then(|all| all.get(namespace)).copied().unwrap_or(0.0)
    }

    pub fn override_of(&self, key: &str, now: DateTime<Utc>) -> Option<&Override> {
        self.overrides.get(key).filter(|found| found.month == month_of(now))
    }

    /// The override on a pod's workload, on what made that workload, or on a bare pod.
    pub fn override_for(&self, pod: &Pod, now: DateTime<Utc>) -> Option<&Override> {
        let mut keys = [override_key(pod)].into_iter().chain(pod.parents());
        keys.find_map(|key| self.override_of(&key, now))
    }

    /// Sets or ends a workload's override.
    pub fn set_override(&mut self, key: &str, new: Option<Override>) -> anyhow::Result<()> {
        self.overrides.remove(key);
        if let Some(new) = new {
            self.overrides.retain(|_, other| other.month == new.month);
            anyhow::ensure!(
                self.overrides.len() < MAX_OVERRIDES,
                "{MAX_OVERRIDES} workloads have an override this month"
            );
            self.overrides.insert(key.to_owned(), new);
        }
        Ok(())
    }

    /// A bare pod needs its override only until it is released.
    pub fn forget_used_overrides(&mut self, inventory: &Inventory) {
        let is_used =
            |key: &str| key.split_once("/Pod/").is_some_and(|(_, uid)| inventory.has_seen(uid));
        self.overrides.retain(|key, _| !is_used(key));
    }

    pub fn record_sizes(&mut self, inventory: &Inventory, policies: &BTreeMap<String, Policy>) {
        let listed = policies.values().flat_map(|policy| &policy.namespaces);
        let budgeted = listed.filter(|(_, own)| own.monthly_budget.is_some());
        let all = budgeted.flat_map(|(name, _)| inventory.workloads.in_namespace(name));
        let sized = all.filter(|(_, workload)| workload.size.pods > 0).take(MAX_SIZES);
        self.sizes = sized.map(|(key, workload)| (key.clone(), workload.size.clone())).collect();
    }

    /// Whether it needs writing in place of `stored`. Time in which nothing was spent does not.
    pub fn differs_from(&self, stored: &Self) -> bool {
        stored.accounted_until.is_none()
            || self.months != stored.months
            || self.sizes != stored.sizes
    }

    pub fn this_month(&self, now: DateTime<Utc>) -> BTreeMap<String, f64> {
        self.months.get(&month_of(now)).cloned().unwrap_or_default()
    }

    /// Time in which no controller ran is charged too, for the pods whose objects still exist.
    pub fn advance(&mut self, now: DateTime<Utc>, inventory: &Inventory, budget: &Budget) {
        let from = self.accounted_until.unwrap_or(now);
        let running = inventory.pods.values().map(|gpu_pod| (now, gpu_pod.as_ref()));
        let ended = inventory.ended.runs().map(|(at, gpu_pod)| (now.min(*at), gpu_pod));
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
