//! Applies a configuration and changes of backends, without disturbing requests under way.

use anteroom_config::{Class, Config, Mode};

use super::Admission;
use crate::account::{Key, Tenant};
use crate::backend::{Backend, ModelId};
use crate::pacing::PeerLoad;
use crate::pool::{Pool, Settings};
use crate::priority::{Occupancy, Role};
use crate::{
    BackendId, Bottleneck, EngineReport, Event, Health, KeyId, PoolId, Reason, Seconds, Sharing,
    Ticket,
};

/// The handles of a configuration's entries, in its order.
#[derive(Clone, Debug)]
pub struct Ids {
    /// By tenant, then key.
    pub keys: Vec<Vec<KeyId>>,
    pub pools: Vec<PoolId>,
}

impl Admission {
    /// Entries are matched by name. They keep their bucket levels, their running requests and
    /// what was learned of them. Waiters keep their order and their timeouts, and tenants their
    /// fair-queuing counters.
    pub fn configure(&mut self, now: Seconds, config: &Config) -> Ids {
        let ids = self.rebuild_queues(now, |this| this.apply(now, config));
        self.accounts.keys.sweep(|key| key.account.in_use());
        self.accounts.tenants.sweep(|tenant| tenant.account.in_use());
        self.pools.sweep(|pool| pool.running + pool.parked > 0);
        ids
    }

    /// Takes all waiters out of the queues, makes a change that the queues' indexes depend on, and
    /// puts them back.
    pub(super) fn rebuild_queues<T>(
        &mut self,
        now: Seconds,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let slots = self.requests.iter().filter(|(_, request)| request.is_waiting());
        let mut waiters: Vec<Ticket> = slots.map(|(slot, _)| self.ticket(slot)).collect();
        waiters.sort();
        waiters.iter().for_each(|&ticket| self.dequeue(now, ticket));
        let result = change(self);
        for ticket in waiters {
            match self.why_removed(ticket) {
                None => self.enqueue(now, ticket),
                Some(reason) => {
                    let refusal = self.refuse(now, ticket, reason);
                    self.events.push_back(Event::Refuse(ticket, refusal));
                }
            }
        }
        self.dispatch_all(now);
        result
    }

    fn apply(&mut self, now: Seconds, config: &Config) -> Ids {
        self.dry_run = config.mode == Mode::DryRun;
        let old_classes = std::mem::replace(&mut self.classes, config.classes.clone());
        let ids = Ids { keys: self.list_accounts(config), pools: self.list_pools(config) };
        self.relist_added_keys();
        let new_index: Vec<usize> =
            old_classes.iter().map(|old| self.class_index(&old.name)).collect();
        let old_index = |class: &Class| old_classes.iter().position(|old| old.name == class.name);
        for pool in self.pools.all_mut() {
            pool.queue.reconfigure(&config.classes, old_index);
            let objectives = pool.settings.objectives;
            let classes = config.classes.iter();
            pool.objectives =
                classes.map(|class| objectives.overridden_by(class.objectives)).collect();
            pool.roles = Role::of_all(&config.classes, &pool.objectives);
            pool.sharing = self.sharing;
            pool.demand.clear();
            let totals = std::mem::take(&mut pool.totals);
            let kept = |class| totals.get(old_index(class)?).cloned();
            pool.totals =
                config.classes.iter().map(|class| kept(class).unwrap_or_default()).collect();
        }
        for (_, request) in &mut self.requests {
            request.entry.class = new_index[request.entry.class];
            request.entry.weight = self.accounts.tenants[request.entry.tenant].weight;
        }
        if new_index.iter().copied().ne(0..config.classes.len()) {
            self.recount_classes(now);
            self.rehearsal = Default::default();
        }
        self.accounts.apply_limits(now, self.sharing);
        ids
    }

    /// Counts anew what each class has on each backend, after their order has changed.
    fn recount_classes(&mut self, now: Seconds) {
        let backends = self.pools.all_mut().flat_map(|pool| pool.backends.all_mut());
        backends.for_each(|backend| backend.occupancy = Occupancy::default());
        for (_, request) in &self.requests {
            let Some(run) = request.run else { continue };
            let occupancy = &mut self.pools[request.pool].backends[run.backend].occupancy;
            occupancy.add(now, request.entry.class, run.job.load(), request.resumable);
        }
    }

    fn list_accounts(&mut self, config: &Config) -> Vec<Vec<KeyId>> {
        let (keys, tenants) = (&mut self.accounts.keys, &mut self.accounts.tenants);
        keys.unlist_all();
        tenants.unlist_all();
        let list = |entry: &anteroom_config::Tenant| {
            let tenant = tenants
                .list(&entry.name, || Tenant { name: entry.name.clone(), ..Tenant::default() });
            tenants[tenant].weight = entry.weight;
            *tenants[tenant].account.limits = entry.limits;
            let list_key = |key: &anteroom_config::Key| {
                // No name holds a control character.
                let id = keys
                    .list(&format!("{}\n{}", entry.name, key.name), || Key::new(tenant, &key.name));
                *keys[id].account.limits = key.limits;
                if key.is_revoked() {
                    keys.unlist(id);
                }
                id
            };
            entry.keys.iter().map(list_key).collect()
        };
        config.tenants.iter().map(list).collect()
    }

    fn list_pools(&mut self, config: &Config) -> Vec<PoolId> {
        self.pools.unlist_all();
        let list = |entry: &anteroom_config::Pool| {
            let id = self
                .pools
                .list(&entry.name, || Pool { name: entry.name.clone(), ..Pool::default() });
            self.pools[id].settings = Settings::new(entry);
            id
        };
        config.pools.iter().map(list).collect()
    }

    pub(super) fn why_removed(&self, ticket: Ticket) -> Option<Reason> {
        let request = &self.requests[ticket.slot];
        if !self.accounts.keys.is_listed(request.entry.key) {
            return Some(Reason::KeyRemoved);
        }
        (!self.pools.is_listed(request.pool)).then_some(Reason::PoolRemoved)
    }

    /// Sets a pool's backends and returns their handles in order. One that is left out gets no
    /// new work and keeps what it runs.
    pub fn set_backends(&mut self, now: Seconds, id: PoolId, names: &[String]) -> Vec<BackendId> {
        let Some(pool) = self.pools.listed_mut(id) else { return Vec::new() };
        // Ease a new backend in only if others can carry the load meanwhile.
        let ease_in = if pool.usable().next().is_some() { pool.settings.ease_in } else { 0.0 };
        let peers = PeerLoad::assumed(if let Sharing::Disconnected(gateways) = pool.sharing {
            gateways
        } else {
            1
        });
        let before: foldhash::HashSet<BackendId> =
            pool.backends.listed().map(|(id, _)| id).collect();
        pool.backends.unlist_all();
        let list = |name: &String| {
            pool.backends.list(name, || Backend::new(name, now..now + ease_in, peers))
        };
        let ids: Vec<BackendId> = names.iter().map(list).collect();
        // A backend that is listed again while it still runs requests starts as healthy.
        ids.iter()
            .filter(|id| !before.contains(id))
            .for_each(|&id| pool.backends[id].health = Health::Up);
        pool.backends.sweep(|backend| !backend.running.is_empty());
        pool.compare_models();
        self.dispatch(now, id);
        ids
    }

    /// Says which models each of these backends has. `None` means any.
    pub fn set_models<'a, Names: Iterator<Item = &'a str>>(
        &mut self,
        now: Seconds,
        id: PoolId,
        changes: impl IntoIterator<Item = (BackendId, Option<Names>)>,
    ) {
        let Some(pool) = self.pools.listed_mut(id) else { return };
        for (backend, names) in changes {
            if let Some(backend) = pool.backends.listed_mut(backend) {
                backend.models = names.map(|names| names.map(ModelId::of).collect());
            }
        }
        pool.compare_models();
        self.dispatch(now, id);
    }

    pub fn set_health(&mut self, now: Seconds, pool: PoolId, id: BackendId, health: Health) {
        self.update_backend(now, pool, id, |backend| backend.health = health);
    }

    /// Whether requests are waiting only for a backend to prove its room, which the next reading of
    /// its metrics can do, or a higher class may be in a backend's queue behind work that yields.
    /// The pool's backends should then be read every few tens of milliseconds.
    pub fn wants_reports(&self, pool: PoolId) -> bool {
        if !self.pools.is_listed(pool) {
            return false;
        }
        let pool = &self.pools[pool];
        let may_hide_a_waiter = |(_, backend): (_, &Backend)| {
            let has = |class: usize| {
                pool.roles[class].yields && backend.occupancy.own_sequences(class) > 0.0
            };
            (0..pool.roles.len()).rfind(|&class| has(class)).is_some_and(|class| {
                backend.pacer.is_past_proven_slots() && self.has_unstarted_above(backend, class)
            })
        };
        pool.holding_back() == Some(Bottleneck::Unproven)
            || (pool.settings.cap.is_none() && pool.usable().any(may_hide_a_waiter))
    }

    /// Passes on a reading of the backend's own metrics.
    pub fn report(&mut self, now: Seconds, pool: PoolId, id: BackendId, report: EngineReport) {
        self.note_time(now);
        self.update_backend(now, pool, id, |backend| backend.pacer.report(report));
    }

    pub(super) fn update_backend(
        &mut self,
        now: Seconds,
        id: PoolId,
        backend: BackendId,
        update: impl FnOnce(&mut Backend),
    ) {
        if let Some(pool) =
            self.pools.listed_mut(id).filter(|pool| pool.backends.is_listed(backend))
        {
            update(pool.backend_at(now, backend));
            self.dispatch(now, id);
        }
    }
}
