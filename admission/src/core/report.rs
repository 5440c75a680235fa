//! Read-only views of the state.

use foldhash::HashMap;

use super::Admission;
use crate::account::{Account, Key};
use crate::backend::Backend;
use crate::pool::Pool;
use crate::request::Request;
use crate::{
    BackendSignals, ClassSignals, DryRun, PoolSignals, Quota, Reason, Refusal, Seconds, Ticket,
};

/// Of one tenant, in a [`TenantState`].
const MAX_KEYS: usize = 8;

fn draining<'a>(backends: impl Iterator<Item = &'a Backend>) -> Vec<BackendSignals> {
    let signals = |backend: &Backend| BackendSignals {
        name: backend.name.clone(),
        in_flight: backend.running.len() as u64,
        ..BackendSignals::default()
    };
    backends.filter(|backend| !backend.running.is_empty()).map(signals).collect()
}

/// One key or tenant at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountState {
    pub name: String,
    pub running: u64,
    pub waiting: u64,
    pub cap: Option<u32>,
    /// With several gateways, that of them all, as this one last heard.
    pub quota: Quota,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TenantState {
    pub account: AccountState,
    pub weight: f64,
    /// Those that have limits of their own and are using them.
    pub keys: Vec<AccountState>,
}

/// In dry-run: a request that is still running, and that enforcing would have refused or may have.
pub struct Prediction {
    pub tenant: String,
    pub key: String,
    pub class: String,
    pub pool: String,
    /// `None` while that cannot be told.
    pub refusal: Option<Refusal>,
}

impl Admission {
    /// Requests that wait or run.
    pub fn outstanding(&self) -> usize {
        self.requests.len()
    }

    /// The tenants that have requests now, and those that `also` picks by name. Takes time in proportion to
    /// the number of keys.
    pub fn tenants(&self, now: Seconds, also: impl Fn(&str) -> bool) -> Vec<TenantState> {
        let state = |name: &str, account: &Account| AccountState {
            name: name.to_owned(),
            running: account.running.into(),
            waiting: account.waiting.into(),
            cap: account.limits.max_concurrency,
            quota: account.whole_quota(now, self.sharing.gateways()),
        };
        let wanted =
            self.accounts.tenants.listed().filter(|(_, it)| it.account.in_use() || also(&it.name));
        let mut tenants: HashMap<_, _> = wanted
            .map(|(id, it)| {
                (
                    id,
                    TenantState {
                        account: state(&it.name, &it.account),
                        weight: it.weight,
                        keys: Vec::new(),
                    },
                )
            })
            .collect();
        for (_, Key { name, tenant, account, .. }) in self.accounts.keys.listed() {
            let Quota { requests, tokens } = account.quota(now);
            let is_drawn = requests.into_iter().chain(tokens).any(|it| it.level < it.rate.burst);
            if (is_drawn || (account.cap.is_some() && account.in_use()))
                && let Some(tenant) = tenants.get_mut(tenant).filter(|it| it.keys.len() < MAX_KEYS)
            {
                tenant.keys.push(state(name, account));
            }
        }
        tenants.into_values().collect()
    }

    pub fn predictions(&self) -> Vec<Prediction> {
        let predict = |request: &Request| {
            let refusal = match request.dry_run.filter(|_| self.dry_run)? {
                DryRun::WouldRefuse(refusal) => Some(refusal),
                DryRun::WouldWait if request.is_rehearsed => return None,
                DryRun::WouldWait | DryRun::CannotTell => None,
            };
            Some(Prediction {
                tenant: self.accounts.tenants[request.entry.tenant].name.clone(),
                key: self.accounts.keys[request.entry.key].name.clone(),
                class: self.classes[request.entry.class].name.clone(),
                pool: self.pools[request.pool].name.clone(),
                refusal,
            })
        };
        self.requests.iter().filter_map(|(_, request)| predict(request)).collect()
    }

    /// Why a waiter waits: `concurrency` for its own cap, `no_backend`, or the backends' bottleneck.
    pub fn why_waiting(&self, ticket: Ticket) -> &'static str {
        let Some(request) = self.request(ticket) else { return "" };
        let pool = &self.pools[request.pool];
        match pool.bottleneck {
            _ if self.accounts.is_at_cap(request.entry.key) => "concurrency",
            Some(bottleneck) if pool.eligible(request).next().is_some() => bottleneck.code(),
            _ => Reason::NoBackend.code(),
        }
    }

    /// The names of removed pools that still run requests, each with the backends that do.
    pub fn draining_pools(&self) -> Vec<(String, Vec<BackendSignals>)> {
        let backends = |pool: &Pool| {
            draining(pool.backends.listed().map(|(_, it)| it).chain(pool.backends.unlisted()))
        };
        self.pools.unlisted().map(|pool| (pool.name.clone(), backends(pool))).collect()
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
        let waiting = self.requests.iter().filter(|(_, request)| request.is_waiting());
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
        let (now, typical) = (self.last_called, pool.typical());
        let backends = pool.backends.listed().map(|(_, backend)| {
            let pacer = Some(&backend.pacer).filter(|pacer| pacer.is_trained());
            let learned = pacer.map(|pacer| pacer.capacity(&typical, None).0);
            BackendSignals {
                name: backend.name.clone(),
                health: backend.health,
                in_flight: backend.running.len() as u64,
                concurrency_limit: pool
                    .settings
                    .cap
                    .map(f64::from)
                    .or(learned)
                    .or(backend.pacer.slot_limit()),
                capacity: pool
                    .capacity_of(backend, &typical)
                    .filter(|_| backend.pacer.is_settled()),
                step_time: pacer.map(|pacer| pacer.step_time()),
                bottleneck: backend.gate(now, pool.own_cap(), &typical, &[]).bottleneck(),
            }
        });
        let classes = self.classes.iter().enumerate().map(|(at, class)| ClassSignals {
            name: class.name.clone(),
            best_effort: class.best_effort,
            ttft_objective: pool.objectives[at].ttft,
            inter_token_objective: pool.objectives[at].inter_token,
            totals: pool.totals[at].clone(),
            ..ClassSignals::default()
        });
        PoolSignals {
            name: pool.name.clone(),
            ttft_objective: pool.settings.objectives.ttft,
            inter_token_objective: pool.settings.objectives.inter_token,
            bottleneck: pool.holding_back(),
            capacity: pool.settled_capacity(),
            classes: classes.collect(),
            backends: backends.collect(),
            draining: draining(pool.backends.unlisted()),
        }
    }
}
