//! Read-only views of the state.

use foldhash::HashMap;

use super::Admission;
use crate::pool::Pool;
use crate::{BackendSignals, ClassSignals, PoolSignals, Quota, Seconds, Ticket};

/// One tenant at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct TenantState<'a> {
    pub name: &'a str,
    pub weight: f64,
    pub running: u64,
    pub waiting: u64,
    pub quota: Quota,
}

impl Admission {
    /// Requests that wait or run.
    pub fn outstanding(&self) -> usize {
        self.requests.len()
    }

    pub fn tenants(&self, now: Seconds) -> impl Iterator<Item = TenantState<'_>> {
        self.accounts.tenants.listed().map(move |(_, tenant)| TenantState {
            name: &tenant.name,
            weight: tenant.weight,
            running: tenant.account.running.into(),
            waiting: tenant.account.waiting.into(),
            quota: tenant.account.quota(now),
        })
    }

    /// Takes time in proportion to the number of waiters.
    pub fn signals(&self) -> Vec<PoolSignals> {
        let mut pools: Vec<_> =
            self.pools.listed().map(|(id, pool)| (id, self.pool_signals(pool))).collect();
        let index: HashMap<_, _> =
            pools.iter().enumerate().map(|(at, pool)| (pool.0, at)).collect();
        for (ticket, is_held) in self.waiters() {
            let request = &self.requests[ticket.slot];
            let class = &mut pools[index[&request.pool]].1.classes[request.entry.class];
            if is_held {
                class.held += 1;
            } else {
                class.queue_depth += 1;
                class.waiting_tokens += request.estimate.prompt;
                class.waiting_work += request.entry.cost;
                class.waiting_retry_work += if request.is_retry { request.entry.cost } else { 0.0 };
            }
        }
        pools.into_iter().map(|(_, signals)| signals).collect()
    }

    /// Each waiter, and whether its own caps would hold it back even if backends were free.
    pub(super) fn waiters(&self) -> impl Iterator<Item = (Ticket, bool)> {
        let (mut by_key, mut by_tenant) = (HashMap::default(), HashMap::default());
        let waiting = self.requests.iter().filter(|(_, request)| request.run.is_none());
        waiting.map(move |(slot, request)| {
            let [key, tenant] = self.accounts.of(request.entry.key);
            let key_slots = by_key.entry(request.entry.key).or_insert(key.free_slots());
            let tenant_slots = by_tenant.entry(request.entry.tenant).or_insert(tenant.free_slots());
            let is_held = *key_slots == 0 || *tenant_slots == 0;
            if !is_held {
                *key_slots -= 1;
                *tenant_slots -= 1;
            }
            (self.ticket(slot), is_held)
        })
    }

    fn pool_signals(&self, pool: &Pool) -> PoolSignals {
        let brief = pool.brief();
        let backends = pool.backends.listed().map(|(_, backend)| {
            let pacer = Some(&backend.pacer).filter(|pacer| pacer.is_trained());
            let learned = pacer.map(|pacer| pacer.capacity(&brief, None).0);
            BackendSignals {
                name: backend.name.clone(),
                health: backend.health,
                in_flight: backend.running.len() as u64,
                concurrency_limit: pool.settings.cap.map(f64::from).or(learned),
                capacity: pool.capacity_of(backend, &brief).filter(|_| backend.pacer.is_settled()),
                step_time: pacer.map(|pacer| pacer.step_time()),
            }
        });
        let classes = self.classes.iter().zip(&pool.totals).map(|(class, totals)| ClassSignals {
            name: class.name.clone(),
            best_effort: class.best_effort,
            totals: totals.clone(),
            ..ClassSignals::default()
        });
        let measured = pool.usable().filter(|(_, backend)| backend.pacer.is_trained());
        let derived = measured.map(|(_, backend)| backend.pacer.objective(&brief)).reduce(f64::max);
        PoolSignals {
            name: pool.name.clone(),
            ttft_objective: pool.settings.ttft,
            inter_token_objective: pool
                .settings
                .inter_token
                .or(derived.filter(|_| pool.settings.cap.is_none())),
            capacity: pool.settled_capacity(),
            classes: classes.collect(),
            backends: backends.collect(),
        }
    }
}
