//! `store.max_running_rows`, shared so that rows which cannot end never keep another tenant's from starting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct Capacity {
    total: u32,
    taken: Mutex<Taken>,
    freed: Notify,
}

#[derive(Default)]
struct Taken {
    all: u32,
    /// Only tenants that hold some.
    by_tenant: HashMap<Arc<str>, u32>,
    /// A lane has had to wait since the last row ended.
    is_short: bool,
}

/// One lane's use of the capacity.
pub struct Holder {
    capacity: Arc<Capacity>,
    tenant: Arc<str>,
    rows: AtomicU32,
}

/// One row's part, given back on drop.
pub struct Share {
    holder: Arc<Holder>,
    weight: u32,
}

impl Capacity {
    pub fn new(total: u32) -> Arc<Self> {
        Arc::new(Self { total, taken: Mutex::default(), freed: Notify::new() })
    }

    pub fn holder(self: &Arc<Self>, tenant: &str) -> Arc<Holder> {
        Arc::new(Holder { capacity: self.clone(), tenant: tenant.into(), rows: 0.into() })
    }

    /// Whether a lane is waiting for it.
    pub fn is_short(&self) -> bool {
        self.taken.lock().is_short
    }
}

impl Holder {
    /// Where there are several tenants, each must leave as much free as it holds. So one gets at most half, and
    /// busy ones settle at equal parts. A lane that has no row always gets one, whose weight is cut to fit.
    fn try_take(self: &Arc<Self>, weight: u32, is_only_tenant: bool) -> Option<Share> {
        let taken = &mut *self.capacity.taken.lock();
        let free = self.capacity.total.saturating_sub(taken.all);
        let own = taken.by_tenant.get(&self.tenant).copied().unwrap_or(0);
        let room = if is_only_tenant { free } else { free.saturating_sub(own) / 2 };
        if weight > room && self.rows.load(Relaxed) > 0 {
            taken.is_short = true;
            return None;
        }
        let weight = weight.min(room).max(1);
        taken.all += weight;
        taken.by_tenant.insert(self.tenant.clone(), own + weight);
        self.rows.fetch_add(1, Relaxed);
        Some(Share { holder: self.clone(), weight })
    }

    pub async fn take(self: &Arc<Self>, weight: u32, is_only_tenant: bool) -> Share {
        loop {
            let freed = self.capacity.freed.notified();
            match self.try_take(weight, is_only_tenant) {
                Some(share) => return share,
                None => freed.await,
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let Holder { capacity, tenant, rows } = &*self.holder;
        let taken = &mut *capacity.taken.lock();
        taken.all -= self.weight;
        let own = taken.by_tenant.remove(tenant).unwrap_or(0).saturating_sub(self.weight);
        taken.by_tenant.extend((own > 0).then(|| (tenant.clone(), own)));
        rows.fetch_sub(1, Relaxed);
        if std::mem::take(&mut taken.is_short) {
            capacity.freed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_whose_rows_never_end_leave_room_for_the_next() {
        let capacity = Capacity::new(64);
        let fill = |tenant, weight, is_only_tenant| {
            let holder = capacity.holder(tenant);
            Vec::from_iter(std::iter::from_fn(|| holder.try_take(weight, is_only_tenant)))
        };
        let weights = |shares: &[Share]| shares.iter().map(|it| it.weight).sum::<u32>();
        let held = [("a", 9999), ("a", 9999), ("b", 1), ("c", 2)].map(|it| fill(it.0, it.1, false));
        assert_eq!(
            held.each_ref().map(|it| (it.len(), weights(it))),
            [(1, 32), (1, 1), (15, 15), (4, 8)]
        );
        drop(held);
        assert!(capacity.taken.lock().by_tenant.is_empty());
        assert_eq!(fill("a", 1, true).len(), 64);
    }
}
