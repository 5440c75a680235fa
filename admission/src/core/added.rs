//! Keys that come and go between reloads, and demand that waits outside the queue.

use anteroom_config::Limits;

use super::Admission;
use crate::account::Key;
use crate::{KeyId, Seconds};

/// No name in the configuration holds a control character, so this differs from every listed key's.
fn full_name(origin: &str, tenant: &str, key: &str) -> String {
    format!("{tenant}\n{key}\n{origin}")
}

impl Admission {
    /// Adds a key that the configuration does not list, or sets its limits. It lasts through reloads, for as
    /// long as its tenant does. Keys of different `origin` may share a name.
    pub fn add_key(
        &mut self,
        now: Seconds,
        origin: &str,
        (tenant, name): (&str, &str),
        limits: Limits,
    ) -> Option<KeyId> {
        let (full, tenants) = (full_name(origin, tenant, name), &self.accounts.tenants);
        let tenant = tenants.find(tenant).filter(|&id| tenants.is_listed(id))?;
        let id = self.accounts.keys.list(&full, || Key::new(tenant, name));
        self.accounts.added.insert(full, id);
        let account = &self.accounts.keys[id].account;
        let apply = |this: &mut Self| {
            let account = &mut this.accounts.keys[id].account;
            *account.limits = limits;
            account.apply(now, this.sharing);
        };
        match (*account.limits == limits, account.waiting) {
            (true, _) => {}
            (false, 0) => apply(self),
            (false, _) => self.rebuild_queues(now, apply),
        }
        Some(id)
    }

    /// Removes added keys, each named by its tenant and itself. Their waiters are refused.
    pub fn remove_keys(&mut self, now: Seconds, origin: &str, names: &[(&str, &str)]) {
        let added = &mut self.accounts.added;
        let remove =
            |&(tenant, name): &(&str, &str)| added.remove(&full_name(origin, tenant, name));
        let ids: Vec<KeyId> = names.iter().filter_map(remove).collect();
        let unlist = |this: &mut Self| ids.iter().for_each(|&id| this.accounts.keys.unlist(id));
        match ids.iter().any(|&id| self.accounts.keys[id].account.waiting > 0) {
            true => self.rebuild_queues(now, unlist),
            false => unlist(self),
        }
        if !ids.is_empty() {
            self.accounts.keys.sweep(|key| key.account.in_use());
        }
    }

    /// During a reload, once the tenants are listed: keeps the added keys of those that remain.
    pub(super) fn relist_added_keys(&mut self) {
        let crate::account::Accounts { keys, tenants, added } = &mut self.accounts;
        added.retain(|name, id| {
            let tenant = keys[*id].tenant;
            tenants.is_listed(tenant) && keys.list(name, || Key::new(tenant, name)) == *id
        });
    }

    /// The key had this many more requests that should have started by now, like those it has waiting in the
    /// lowest class. They count as refused for lack of capacity. If it has no such waiter, capacity is not what
    /// holds it back, and nothing is counted.
    pub fn note_backlog(&mut self, key: KeyId, requests: u64) {
        let lowest = self.classes.len().saturating_sub(1);
        let waiters = self.waiters().filter(|(_, is_held)| !is_held);
        let own: Vec<_> = (waiters.map(|(ticket, _)| &self.requests[ticket.slot]))
            .filter(|request| request.entry.key == key && request.entry.class == lowest)
            .map(|request| (request.pool, request.entry.cost * request.parts))
            .collect();
        for (at, &(pool, cost)) in own.iter().enumerate() {
            let part = (requests + at as u64) / own.len() as u64;
            let totals = &mut self.pools[pool].totals[lowest];
            totals.offered_requests += part;
            totals.refused_requests += part;
            totals.offered_work += part as f64 * cost;
            totals.refused_work += part as f64 * cost;
        }
    }
}
