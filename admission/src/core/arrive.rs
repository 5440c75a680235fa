//! A new request: rate limits, then a backend, a place in the queue, or a refusal.

use super::Admission;
use crate::backend::ModelId;
use crate::estimate::Estimate;
use crate::pool::Placement;
use crate::priority::POLICY;
use crate::queue::LaneId;
use crate::request::{Legs, QueueEntry, Request};
use crate::{
    Arrival, Bottleneck, DryRun, Event, KeyId, Payment, PoolId, Quota, Reason, Refusal, Seconds,
    Sharing, Ticket, Verdict,
};

impl Admission {
    pub fn arrive(&mut self, now: Seconds, arrival: Arrival) -> Verdict {
        if !self.accounts.keys.is_listed(arrival.key) {
            return Verdict::Refuse(Refusal::forever(Reason::KeyRemoved));
        }
        if !self.pools.is_listed(arrival.pool) {
            return Verdict::Refuse(Refusal::forever(Reason::PoolRemoved));
        }
        self.tick(now);
        let payment = arrival.payment;
        let mut request = self.describe(now, arrival);
        let (key, estimate) = (request.entry.key, request.estimate);
        let limit_refusal =
            self.limit_refusal(now, key, payment, estimate.min_prompt, estimate.reserve);
        match limit_refusal {
            Some(refusal) if !self.dry_run => return Verdict::Refuse(refusal),
            None if payment == Payment::Local => {
                request.paid = Some(self.accounts.reserve(now, key, estimate.reserve))
            }
            _ => {}
        }
        let pool = &mut self.pools[request.pool];
        pool.advance(now);
        let costs = pool.usable().map(|(id, _)| pool.job(id, &request).cost());
        request.entry.cost = costs.reduce(f64::min).unwrap_or(request.entry.cost);
        if self.sharing != Sharing::Standalone && !self.accounts.is_at_cap(key) {
            *pool.demand.entry((request.entry.class, request.entry.tenant)).or_default() +=
                request.entry.cost * request.parts;
        }
        let is_light = request.is_light;
        (request.dry_run, request.is_rehearsed) =
            (limit_refusal.map(DryRun::WouldRefuse), limit_refusal.is_some());
        let slot = self.requests.insert(request);
        let ticket = self.ticket(slot);
        match self.dry_run {
            _ if is_light => self.admit_light(now, ticket),
            true => self.admit_dry_run(now, ticket),
            false => self.admit(now, ticket),
        }
    }

    /// A lower bound on a request's prompt tokens, and the tokens to reserve for it.
    pub fn token_estimate(&self, arrival: &Arrival) -> Option<(f64, f64)> {
        let is_known =
            self.accounts.keys.is_listed(arrival.key) && self.pools.is_listed(arrival.pool);
        is_known
            .then(|| self.estimate(arrival))
            .map(|estimate| (estimate.min_prompt, estimate.reserve))
    }

    fn estimate(&self, arrival: &Arrival) -> Estimate {
        let mean_output = self.accounts.keys[arrival.key].mean_output;
        let burst = self.accounts.smallest_burst(arrival.key);
        self.pools[arrival.pool].estimator.estimate(
            arrival.model,
            arrival.shape,
            mean_output,
            burst,
        )
    }

    /// The refusal, if the key's or the tenant's own limits do not allow the request.
    fn limit_refusal(
        &self,
        now: Seconds,
        key: KeyId,
        payment: Payment,
        prompt: f64,
        reserve: f64,
    ) -> Option<Refusal> {
        match payment {
            _ if self.accounts.has_zero_cap(key) => Some(Refusal {
                limit: self.accounts.full_cap(key),
                ..Refusal::forever(Reason::Concurrency)
            }),
            Payment::Shared => None,
            Payment::Refused(refusal) => Some(refusal),
            // A prompt that fits the whole bucket may overdraw this gateway's share of it.
            Payment::Local => Quota::refusal(
                &self.accounts.quotas(now, key),
                prompt / f64::from(self.sharing.gateways()),
                reserve,
            ),
        }
    }

    /// The refusal, if one is certain whatever the body says, so that a large body need not be
    /// read. `pools` are those that the request could be for.
    pub fn precheck(
        &mut self,
        now: Seconds,
        key: KeyId,
        class: &str,
        pools: &[PoolId],
        bytes: u64,
    ) -> Option<Refusal> {
        if self.dry_run || !self.accounts.keys.is_listed(key) {
            return None;
        }
        self.tick(now);
        let payment =
            if let Sharing::Connected(_) = self.sharing { Payment::Shared } else { Payment::Local };
        if let Some(refusal) = self.limit_refusal(now, key, payment, 0.0, 1.0) {
            return Some(refusal);
        }
        // A cost of zero gives it the best possible chance of displacing a waiter.
        let entry = self.queue_entry(key, class, 0.0, bytes);
        let shut = |&id: &PoolId| {
            self.pools.is_listed(id) && {
                let pool = &self.pools[id];
                let held = self.accounts.is_at_cap(key);
                let must_wait = held
                    || (pool.queue.has_waiter_before(entry.class)
                        && !pool.is_divided()
                        && !self.can_displace(pool, entry.class));
                must_wait && pool.is_overfull_with(bytes) && pool.queue.victim(&entry).is_none()
            }
        };
        let &id = pools.first().filter(|_| pools.iter().all(shut))?;
        Some(self.refuse_unread(now, id, entry))
    }

    /// The `Retry-After` for a request that the gateway has no memory to read.
    pub fn retry_after_unread(
        &mut self,
        now: Seconds,
        key: KeyId,
        class: &str,
        pools: &[PoolId],
    ) -> Seconds {
        let listed = pools.iter().filter(|&&id| self.pools.is_listed(id));
        let fullest = listed.max_by_key(|&&id| self.pools[id].queue.size().1);
        match fullest.filter(|_| self.accounts.keys.is_listed(key)) {
            Some(&id) => {
                self.refuse_unread(now, id, self.queue_entry(key, class, 0.0, 0)).retry_after
            }
            None => Refusal::LONGEST_OBEYED,
        }
    }

    /// Refuses a request of unknown size as if it were a typical one.
    fn refuse_unread(&mut self, now: Seconds, id: PoolId, entry: QueueEntry) -> Refusal {
        let entry = QueueEntry { cost: self.pools[id].typical().cost(), ..entry };
        self.record_refusal(now, id, &entry, false, false, Reason::QueueFull)
    }

    /// What the key may still use: for each kind, the lower of its own bucket and its tenant's.
    pub fn quota(&self, now: Seconds, key: KeyId) -> Quota {
        match self.accounts.keys.is_listed(key) {
            true => self
                .accounts
                .quotas(now, key)
                .into_iter()
                .reduce(Quota::tighter)
                .unwrap_or_default(),
            false => Quota::default(),
        }
    }

    pub(super) fn queue_entry(&self, key: KeyId, class: &str, cost: f64, bytes: u64) -> QueueEntry {
        let tenant = self.accounts.keys[key].tenant;
        let weight = self.accounts.tenants[tenant].weight;
        QueueEntry {
            key,
            tenant,
            weight,
            portion: 1.0,
            class: self.class_index(class),
            lane: LaneId::default(),
            cost,
            bytes,
            pause: None,
            is_between_parts: false,
        }
    }

    fn describe(&mut self, now: Seconds, arrival: Arrival) -> Request {
        let (pool, estimate) = (&self.pools[arrival.pool], self.estimate(&arrival));
        let mut entry = self.queue_entry(arrival.key, arrival.class, 0.0, arrival.bytes);
        entry.portion = pool.share.portions.get(&entry.tenant).copied().unwrap_or(1.0);
        let model = (!arrival.model.is_empty()).then(|| ModelId::of(arrival.model));
        entry.lane = LaneId::of(model, &arrival.reach);
        let timeout = self.classes[entry.class].queue_timeout.seconds();
        let is_cold = timeout > 0.0 && pool.is_cold();
        let timeout = if is_cold { pool.settings.cold_start_timeout } else { timeout };
        self.next_serial += 1;
        let mut request = Request {
            serial: self.next_serial,
            pool: arrival.pool,
            entry,
            estimate,
            prefix: arrival.prefix,
            model,
            reach: arrival.reach,
            is_light: arrival.is_light,
            streamed: arrival.streamed,
            resumable: arrival.resumable,
            parts: arrival.parts.max(1).into(),
            is_retry: arrival.is_retry,
            arrived: now,
            timeout_at: now + arrival.max_wait.map_or(timeout, |most| most.min(timeout)),
            is_cold,
            paid: None,
            run: None,
            legs: Legs::default(),
            is_pinned: false,
            dry_run: None,
            is_rehearsed: false,
            is_owed: false,
            is_parked: false,
        };
        request.entry.cost = request.leg_cost();
        request
    }

    /// Where a new request may run without overtaking a waiter.
    pub(super) fn place_newcomer(&self, now: Seconds, request: &Request) -> Placement {
        let pool = &self.pools[request.pool];
        let held = self.accounts.is_at_cap(request.entry.key);
        match held || pool.queue.has_waiter_before(request.entry.class) {
            true if pool.eligible(request).next().is_none() => Placement::Nowhere,
            true => (!held)
                .then(|| self.place_past_waiters(now, request))
                .flatten()
                .unwrap_or(Placement::Later(pool.bottleneck.unwrap_or(Bottleneck::Slots), 0.0)),
            false => pool.place(now, request, false, &[]),
        }
    }

    /// Decides on a request that is neither queued nor running.
    pub(super) fn admit(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &self.requests[ticket.slot];
        let (pool, entry) = (request.pool, request.entry);
        let is_held = self.accounts.is_at_cap(entry.key);
        let refusal = match self.place_newcomer(now, request) {
            Placement::On(backend, job) => {
                return Verdict::Run(self.start(now, ticket, backend, job, false));
            }
            Placement::Nowhere if !request.is_cold => Some(Reason::NoBackend),
            Placement::Nowhere => self.reason_not_to_queue(now, request),
            Placement::Later(bottleneck, _) => {
                self.pools[pool].bottleneck = Some(bottleneck);
                if !is_held && self.can_displace(&self.pools[pool], entry.class) {
                    // It is about to be given room, so neither bounds nor forecasts turn it away.
                    let timeout_at = &mut self.requests[ticket.slot].timeout_at;
                    *timeout_at = timeout_at.max(now + POLICY.answer_time);
                    self.shed_for(now, pool, &entry);
                    return self.queue_and_dispatch(now, ticket);
                }
                self.reason_not_to_queue(now, &self.requests[ticket.slot])
            }
        };
        if let Some(reason) = refusal {
            return Verdict::Refuse(self.refuse(now, ticket, reason));
        }
        match self.shed_for(now, pool, &entry) {
            true => self.queue_and_dispatch(now, ticket),
            false => Verdict::Refuse(self.refuse(now, ticket, Reason::QueueFull)),
        }
    }

    /// Drops the waiters that `entry` outranks until it fits in the queue. Returns whether it does.
    fn shed_for(&mut self, now: Seconds, pool: PoolId, entry: &QueueEntry) -> bool {
        if self.pools[pool].never_fits(entry.bytes) {
            return false;
        }
        while self.pools[pool].is_overfull_with(entry.bytes) {
            let Some(victim) = self.pools[pool].queue.victim(entry) else { return false };
            self.evict(now, victim, Reason::QueueFull);
        }
        true
    }

    /// Queues the request. If that dispatches or refuses it, returns the decision and not an event.
    pub(super) fn queue_and_dispatch(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        self.enqueue(now, ticket);
        self.dispatch(now, self.requests[ticket.slot].pool);
        let own = self.events.iter().enumerate().rev().find_map(|(at, &event)| match event {
            Event::Run(grant) if grant.ticket == ticket => Some((at, Verdict::Run(grant))),
            Event::Refuse(of, refusal) if of == ticket => Some((at, Verdict::Refuse(refusal))),
            _ => None,
        });
        own.map_or(Verdict::Wait(ticket), |(at, verdict)| {
            self.events.remove(at);
            verdict
        })
    }

    /// Why a request that cannot run now should not wait either.
    fn reason_not_to_queue(&self, now: Seconds, request: &Request) -> Option<Reason> {
        let pool = &self.pools[request.pool];
        let loses = pool.is_overfull_with(request.entry.bytes)
            && pool.queue.victim(&request.entry).is_none();
        // Requests held by their own cap may fill only half the queue.
        let is_held = self.accounts.is_at_cap(request.entry.key);
        let hogs = is_held
            && u64::from(self.accounts.of(request.entry.key)[1].waiting)
                >= pool.settings.max_queue.div_ceil(2);
        if pool.never_fits(request.entry.bytes) || loses || hogs {
            Some(Reason::QueueFull)
        } else if request.timeout_at <= now {
            Some(Reason::QueueTimeout)
        } else {
            self.would_be_late(now, request).then_some(Reason::Overloaded)
        }
    }
}
