//! Lets a waiter pass others that need different backends, as in a pool whose backends have different models.
//!
//! Waiters that need the same backends form a *lane*. A lane's first waiter may use any backend that no
//! earlier lane is waiting for, so passing never delays those that are passed.

use foldhash::HashMap;

use super::Admission;
use crate::pool::{Placement, Pool};
use crate::request::Request;
use crate::{BackendId, PoolId, Reach, Seconds, Ticket};

impl Admission {
    /// Whether the first waiter may leave a backend to others. Asking this first spares a walk over the queue.
    pub(super) fn may_pass(&self, pool: &Pool) -> bool {
        let is_narrow = |first: Ticket| self.requests[first.slot].reach != Reach::default();
        pool.is_divided() && (pool.is_mixed || pool.queue.next().is_none_or(is_narrow))
    }

    /// The first waiter of each lane, in the queue's order, down to `lowest_class`. Takes time in proportion to
    /// the number of waiters.
    fn lane_heads(&self, pool: &Pool, lowest_class: usize) -> Vec<Ticket> {
        let mut heads = HashMap::default();
        for (class, queue) in pool.queue.classes[..=lowest_class].iter().enumerate() {
            for (rank, ticket) in queue.ranked() {
                let (request, own) = (&self.requests[ticket.slot], ((class, rank), ticket));
                if !self.accounts.is_at_cap(request.entry.key) {
                    let head = heads.entry((request.model, &request.reach)).or_insert(own);
                    *head = if own.0 < head.0 { own } else { *head };
                }
            }
        }
        let mut heads: Vec<_> = heads.into_values().collect();
        heads.sort_by(|((a, first), _), ((b, second), _)| {
            a.cmp(b).then(first.0.total_cmp(&second.0)).then(first.1.cmp(&second.1))
        });
        heads.into_iter().map(|(_, ticket)| ticket).collect()
    }

    /// Reserves the backends that a waiter could use.
    fn reserve_for(&self, ticket: Ticket, reserved: &mut Vec<BackendId>) {
        let request = &self.requests[ticket.slot];
        for (id, _) in self.pools[request.pool].eligible(request) {
            if !reserved.contains(&id) {
                reserved.push(id);
            }
        }
    }

    /// Where a newcomer may run although waiters are ahead of it.
    pub(super) fn place_past_waiters(&self, now: Seconds, request: &Request) -> Option<Placement> {
        let (pool, mut reserved) = (&self.pools[request.pool], Vec::new());
        if !self.may_pass(pool) {
            return None;
        }
        for head in self.lane_heads(pool, request.entry.class) {
            self.reserve_for(head, &mut reserved);
        }
        Some(pool.place(now, request, false, &reserved))
            .filter(|it| matches!(it, Placement::On(..)))
    }

    /// Starts or refuses one waiter from behind `first`, which is blocked. If none can be, returns when to
    /// look again.
    pub(super) fn pass(&mut self, now: Seconds, id: PoolId, first: Ticket) -> Result<(), Seconds> {
        let (mut reserved, mut soonest) = (Vec::new(), f64::INFINITY);
        self.reserve_for(first, &mut reserved);
        for head in self.lane_heads(&self.pools[id], self.classes.len() - 1) {
            if head == first {
                continue;
            }
            let Err(blocked) = self.offer(now, id, head, &reserved) else { return Ok(()) };
            if blocked.bottleneck.is_some() {
                soonest = soonest.min(blocked.wait);
                self.make_room(now, head);
                self.reserve_for(head, &mut reserved);
            }
        }
        Err(soonest)
    }
}
