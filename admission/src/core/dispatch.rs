//! Moves requests between the queue and the backends.

use super::Admission;
use crate::account::Account;
use crate::pacing::Job;
use crate::pool::Placement;
use crate::request::{QueueEntry, Request, Run};
use crate::{
    BackendId, Bottleneck, Event, Grant, Health, KeyId, PoolId, Reach, Reason, Refusal, Seconds,
    Ticket,
};

/// The most that a class is owed under its minimum share, in requests like its first.
const MOST_OWED: f64 = 4.0;

/// A long queue that found every backend closed rests this long for each backend beyond the first few.
const REST_PER_BACKEND: Seconds = 50e-6;
const FEW_BACKENDS: usize = 16;

/// Why a waiter cannot start, unless there is no backend at all, and when to look again.
pub(super) struct Blocked {
    pub bottleneck: Option<Bottleneck>,
    pub wait: Seconds,
}

/// How early a refused client is told to return, as a part of the time that it may then wait
/// beyond its own turn.
const EARLY_RETURN: f64 = 0.4;

impl Admission {
    /// Refuses waiters whose deadline has passed, dispatches where a gate has opened with time,
    /// and cuts lower work that has come to be in the way.
    pub fn tick(&mut self, now: Seconds) {
        self.note_time(now);
        if self.review_at.is_some_and(|at| at <= now) {
            self.review(now);
        }
        if self.next_decision().is_none_or(|wake| wake > now) {
            return;
        }
        self.expire(now);
        let due = self.pools.listed().filter(|(_, pool)| pool.wake_at.is_some_and(|at| at <= now));
        for id in due.map(|(id, _)| id).collect::<Vec<_>>() {
            self.dispatch(now, id);
        }
    }

    fn expire(&mut self, now: Seconds) {
        while let Some((deadline, slot)) = self.deadlines.first().filter(|first| first.0 <= now) {
            let timed_out = self.requests[slot].timeout_at <= deadline;
            let reason = if timed_out { Reason::QueueTimeout } else { Reason::Overloaded };
            self.evict(now, self.ticket(slot), reason);
        }
    }

    /// Dispatching looks at every backend, and a larger pool has more events that call for it. A rest keeps that to a
    /// fixed part of the time. It lasts only while the same waiter is first, with a waiter of its class for every
    /// backend: room that is freed meanwhile is then spoken for, so nobody is refused in its stead.
    fn rests_until(&self, id: PoolId) -> Option<Seconds> {
        let pool = &self.pools[id];
        let (backends, (first, since)) = (pool.backends.len(), pool.blocked?);
        let rests = backends > FEW_BACKENDS
            && pool.queue.next() == Some(first)
            && pool.queue.classes[self.requests[first.slot].entry.class].count >= backends as u64;
        rests.then(|| since + REST_PER_BACKEND * (backends - FEW_BACKENDS) as f64)
    }

    /// Dispatches from the pool's queue until it is empty or no backend is open.
    pub(super) fn dispatch(&mut self, now: Seconds, id: PoolId) {
        self.pools[id].wake_at = self.rests_until(id).filter(|&rested| now < rested);
        if self.pools[id].wake_at.is_some() {
            return;
        }
        if self.pools[id].queue.next().is_some() {
            self.expire(now);
            self.pools[id].advance(now);
        }
        while let Some(ticket) = self.pools[id].queue.next() {
            let Err(Blocked { bottleneck, wait }) = self.dispatch_next(now, id, ticket) else {
                continue;
            };
            let pool = &mut self.pools[id];
            let set_aside = pool.backend_to_set_aside(now, &self.requests[ticket.slot]);
            if std::mem::replace(&mut pool.set_aside, set_aside) != set_aside && set_aside.is_some()
            {
                // It may be clear of higher classes already.
                continue;
            }
            let wait = match self.passer(now, ticket).map(|passer| self.offer(now, id, passer, &[]))
            {
                Some(Ok(())) => continue,
                Some(Err(blocked)) => wait.min(blocked.wait),
                None => wait,
            };
            let wait = match self.may_pass(&self.pools[id]).then(|| self.pass(now, id, ticket)) {
                Some(Ok(())) => continue,
                Some(Err(sooner)) => wait.min(sooner),
                None => wait,
            };
            let pool = &mut self.pools[id];
            pool.blocked = Some((ticket, now));
            pool.wake_at = wait.is_finite().then_some(now + wait);
            // With no backend at all, one may recover in time; the deadline decides.
            if bottleneck.is_some() {
                pool.bottleneck = bottleneck;
                self.make_room(now, ticket);
            }
            return;
        }
        self.pools[id].set_aside = None;
    }

    /// The waiter of its class that may go before `first`, while that is held for its long prompt.
    fn passer(&self, now: Seconds, first: Ticket) -> Option<Ticket> {
        let Request { pool, entry, .. } = self.requests[first.slot];
        let pool = &self.pools[pool];
        let is_held = |ticket: Ticket| pool.is_held_for_length(now, &self.requests[ticket.slot]);
        is_held(first).then(|| pool.queue.classes[entry.class].next_where(|it| !is_held(it)))?
    }

    /// Starts or refuses one waiter: the first of a lower class that is owed its minimum share,
    /// or else the `first` of the whole queue.
    fn dispatch_next(&mut self, now: Seconds, id: PoolId, first: Ticket) -> Result<(), Blocked> {
        let mut soonest = f64::INFINITY;
        for class in self.requests[first.slot].entry.class..self.classes.len() {
            let queue = &mut self.pools[id].queue.classes[class];
            let Some(ticket) = queue.next().filter(|_| queue.min_share > 0.0) else { continue };
            let request = &mut self.requests[ticket.slot];
            // A class that could not use its share for a while does not get it all at once.
            queue.owed = queue.owed.min(MOST_OWED * request.entry.cost);
            if queue.owed >= (1.0 - queue.min_share) * request.entry.cost {
                request.is_owed = true;
                let Err(Blocked { wait, .. }) = self.offer(now, id, ticket, &[]) else {
                    return Ok(());
                };
                self.requests[ticket.slot].is_owed = false;
                soonest = soonest.min(wait);
            }
        }
        self.offer(now, id, first, &[])
            .map_err(|blocked| Blocked { wait: blocked.wait.min(soonest), ..blocked })
    }

    /// Starts or refuses a waiter if some backend that is not `reserved` is open to it.
    pub(super) fn offer(
        &mut self,
        now: Seconds,
        id: PoolId,
        ticket: Ticket,
        reserved: &[BackendId],
    ) -> Result<(), Blocked> {
        let request = &self.requests[ticket.slot];
        match self.pools[id].place(now, request, self.dry_run, reserved) {
            Placement::On(backend, job) if self.is_too_late(now, request, backend, &job) => {
                self.evict(now, ticket, Reason::Overloaded);
            }
            Placement::On(backend, job) => {
                self.dequeue(now, ticket);
                let grant = self.start(now, ticket, backend, job, true);
                self.events.push_back(Event::Run(grant));
            }
            Placement::Later(bottleneck, wait) => {
                return Err(Blocked { bottleneck: Some(bottleneck), wait });
            }
            Placement::Nowhere if self.pools[id].lacks_backend_for(request) => {
                self.evict(now, ticket, Reason::NoBackend);
            }
            Placement::Nowhere => return Err(Blocked { bottleneck: None, wait: f64::INFINITY }),
        }
        Ok(())
    }

    /// Dispatches in every pool, starting with the one that has the oldest waiter, because pools
    /// may compete for a slot freed under a key's cap.
    pub(super) fn dispatch_all(&mut self, now: Seconds) {
        let heads = self.pools.listed().filter_map(|(id, pool)| Some((pool.queue.next()?, id)));
        let mut heads: Vec<_> = heads.collect();
        heads.sort_by_key(|head| head.0);
        for (_, id) in heads {
            self.dispatch(now, id);
        }
    }

    pub(super) fn enqueue(&mut self, now: Seconds, ticket: Ticket) {
        let request = &self.requests[ticket.slot];
        let entry = request.entry;
        self.deadlines.set(ticket.slot, Some(self.deadline(request)));
        let open = self.accounts.open(entry.key).map(|open| open || self.dry_run);
        self.pools[request.pool].narrow_waiters += u64::from(request.reach != Reach::default());
        self.pools[request.pool].queue.classes[entry.class].push(now, ticket, &entry, open);
        self.accounts.of_mut(entry.key).into_iter().for_each(|account| account.waiting += 1);
    }

    pub(super) fn dequeue(&mut self, now: Seconds, ticket: Ticket) {
        let request = &self.requests[ticket.slot];
        let entry = request.entry;
        // Both accounts are probably out of the CPU cache. Indexing each directly lets the two
        // misses overlap.
        self.accounts.keys[entry.key].account.waiting -= 1;
        self.accounts.tenants[entry.tenant].account.waiting -= 1;
        self.pools[request.pool].narrow_waiters -= u64::from(request.reach != Reach::default());
        self.pools[request.pool].queue.classes[entry.class].remove(now, ticket, &entry);
        self.deadlines.set(ticket.slot, None);
    }

    pub(super) fn start(
        &mut self,
        now: Seconds,
        ticket: Ticket,
        id: BackendId,
        job: Job,
        waited: bool,
    ) -> Grant {
        let request = &mut self.requests[ticket.slot];
        request.entry.cost = job.cost();
        let (entry, pool_id) = (request.entry, request.pool);
        let pool = &mut self.pools[pool_id];
        let guaranteed = pool.occupy(now, id, ticket, request, &job);
        pool.running += 1;
        pool.unserved_since.take_if(|_| pool.backends[id].health == Health::Up);
        pool.queue.served(now, &entry, waited);
        if entry.pause.is_none() {
            pool.totals[entry.class].dispatched(entry.cost * request.parts, request.is_retry);
        }
        // If a backend sends it back, it must not count as new demand again.
        request.is_retry = true;
        let backend = &mut pool.backends[id];
        backend.running.insert(ticket);
        backend.shared_slots = backend.shared_slots.map(|slots| slots.saturating_sub(1));
        backend.prefixes.touch(&request.prefix, 0.0);
        let in_flight = backend.pacer.send(job);
        request.run = Some(Run {
            backend: id,
            in_flight,
            sent: now,
            job,
            seen: 0.0,
            streamed: None,
            guaranteed,
            revoked_at: None,
        });
        self.change_accounts(now, &entry, |accounts| {
            accounts.into_iter().for_each(|account| account.start(ticket))
        });
        self.plan_review(now, pool_id, id);
        Grant { ticket, pool: pool_id, backend: id, dry_run: None }
    }

    /// Changes the entry's key's and tenant's accounts. Returns whether that opened or closed a cap
    /// for any waiter.
    pub(super) fn change_accounts(
        &mut self,
        now: Seconds,
        entry: &QueueEntry,
        change: impl FnOnce([&mut Account; 2]),
    ) -> bool {
        let before = self.accounts.open(entry.key);
        change(self.accounts.of_mut(entry.key));
        let open = self.accounts.open(entry.key);
        let matters = open != before && self.accounts.of(entry.key)[1].waiting > 0 && !self.dry_run;
        if matters {
            let classes = self.pools.all_mut().flat_map(|pool| &mut pool.queue.classes);
            classes.for_each(|queue| queue.set_open(now, entry, open));
        }
        matters
    }

    /// Refuses a waiting request.
    pub(super) fn evict(&mut self, now: Seconds, ticket: Ticket, reason: Reason) {
        self.dequeue(now, ticket);
        let refusal = self.refuse(now, ticket, reason);
        self.events.push_back(Event::Refuse(ticket, refusal));
    }

    /// Ends a request that is neither queued nor running, and refunds it. One that has already
    /// run is kept for [`finish`](Self::finish) to bill.
    pub(super) fn refuse(&mut self, now: Seconds, ticket: Ticket, reason: Reason) -> Refusal {
        let Request { pool, entry, is_retry, paid, arrived, .. } = self.requests[ticket.slot];
        if entry.pause.is_some() {
            self.set_parked(ticket, true);
        } else {
            self.requests.remove(ticket.slot);
            paid.inspect(|&paid| self.accounts.settle(now, entry.key, paid, 0.0, 0.0));
        }
        match reason {
            Reason::KeyRemoved | Reason::PoolRemoved => Refusal::forever(reason),
            _ => self.record_refusal(now, pool, &entry, is_retry, arrived < now, reason),
        }
    }

    /// The reason to report: a request that its own cap holds back was not refused for lack of
    /// capacity.
    pub(super) fn attribute(&self, key: KeyId, reason: Reason) -> Reason {
        let held = reason != Reason::NoBackend && self.accounts.is_at_cap(key);
        if held { Reason::Concurrency } else { reason }
    }

    /// Counts a refusal and schedules its `Retry-After`.
    pub(super) fn record_refusal(
        &mut self,
        now: Seconds,
        id: PoolId,
        entry: &QueueEntry,
        is_retry: bool,
        has_waited: bool,
        reason: Reason,
    ) -> Refusal {
        let unserved = self.pools[id].usable().next().is_none();
        let reason = if unserved { Reason::NoBackend } else { self.attribute(entry.key, reason) };
        if reason == Reason::NoBackend {
            self.pools[id].unserved_since.get_or_insert(now);
        }
        let (first, takes) = self.next_opening(now, id, entry, has_waited, reason);
        let pool = &mut self.pools[id];
        let queue = &mut pool.queue.classes[entry.class];
        if reason.is_lack_of_capacity() {
            queue.drain.last_shed = Some(now);
            pool.totals[entry.class].refused(entry.cost, is_retry);
            if pool.roles[entry.class + 1..].iter().any(|role| role.yields) {
                pool.backends.all_mut().for_each(|backend| backend.occupancy.note_shortage(now));
            }
        }
        let mut retry_after = queue.schedule_retry(now, entry, first, takes);
        let is_gated = reason.is_lack_of_capacity() && reason != Reason::NoBackend;
        if is_gated && pool.settings.cap.is_none() && pool.settings.max_queue > 0 {
            // A paced pool's rate is an estimate. Clients come back a little early and wait here,
            // so that the backends do not idle if it is too low.
            let patience = pool.objectives[entry.class].ttft.unwrap_or(f64::INFINITY);
            let patience = patience.min(self.classes[entry.class].queue_timeout.seconds());
            retry_after -= EARLY_RETURN * (patience - takes).clamp(0.0, retry_after);
        }
        let limit = self.accounts.full_cap(entry.key).filter(|_| reason == Reason::Concurrency);
        Refusal { reason, retry_after, bottleneck: pool.bottleneck.filter(|_| is_gated), limit }
    }
}
