//! Lets a waiter pass others that need different backends, as in a pool whose backends have different models.
//!
//! Waiters that need the same backends form a *lane*. A lane's first waiter may use any backend that no
//! earlier lane is waiting for, so passing never delays those that are passed.

use foldhash::HashSet;

use super::Admission;
use crate::pool::{Placement, Pool};
use crate::request::Request;
use crate::{BackendId, Health, PoolId, Reach, Seconds, Ticket};

impl Admission {
    /// Whether the first waiter may leave a backend to others.
    pub(super) fn may_pass(&self, pool: &Pool) -> bool {
        let is_narrow = |first: Ticket| self.requests[first.slot].reach != Reach::default();
        pool.is_divided() && (pool.is_mixed || pool.queue.next().is_none_or(is_narrow))
    }

    /// The first waiter of each lane, in the queue's order, down to `lowest_class`.
    fn lane_heads(&self, pool: &Pool, lowest_class: usize) -> Vec<Ticket> {
        let may_run = |it: Ticket| !self.accounts.is_at_cap(self.requests[it.slot].entry.key);
        let classes = pool.queue.classes[..=lowest_class].iter();
        let mut seen = HashSet::default();
        let heads = classes.flat_map(|queue| queue.lane_heads(may_run));
        heads.filter(|head| seen.insert(self.requests[head.slot].entry.lane)).collect()
    }

    /// Reserves the backends that a waiter could use. Returns whether any that is not down is left for others.
    fn reserve_for(&self, ticket: Ticket, reserved: &mut Vec<BackendId>) -> bool {
        let request = &self.requests[ticket.slot];
        let pool = &self.pools[request.pool];
        for (id, _) in pool.eligible(request) {
            if !reserved.contains(&id) {
                reserved.push(id);
            }
        }
        pool.backends.listed().filter(|(_, it)| it.health != Health::Down).count() > reserved.len()
    }

    /// Where a newcomer may run although waiters are ahead of it.
    pub(super) fn place_past_waiters(&self, now: Seconds, request: &Request) -> Option<Placement> {
        let (pool, mut reserved) = (&self.pools[request.pool], Vec::new());
        if !self.may_pass(pool) {
            return None;
        }
        let heads = self.lane_heads(pool, request.entry.class);
        if !heads.into_iter().all(|head| self.reserve_for(head, &mut reserved)) {
            return None;
        }
        Some(pool.place(now, request, false, &reserved))
            .filter(|it| matches!(it, Placement::On(..)))
    }

    /// Starts or refuses one waiter from behind `first`, which is blocked. If none can be, returns when to
    /// look again.
    pub(super) fn pass(&mut self, now: Seconds, id: PoolId, first: Ticket) -> Result<(), Seconds> {
        let (mut reserved, mut soonest) = (Vec::new(), f64::INFINITY);
        if !self.reserve_for(first, &mut reserved) {
            return Err(soonest);
        }
        for head in self.lane_heads(&self.pools[id], self.classes.len() - 1) {
            if head == first {
                continue;
            }
            let Err(blocked) = self.offer(now, id, head, &reserved) else { return Ok(()) };
            if blocked.bottleneck.is_some() {
                soonest = soonest.min(blocked.wait);
                self.make_room(now, head);
                if !self.reserve_for(head, &mut reserved) {
                    break;
                }
            }
        }
        Err(soonest)
    }
}
