//! A new request: rate limits, then a backend, a place in the queue, or a refusal.

use super::Admission;
use crate::estimate::{Estimate, cost};
use crate::pool::Placement;
use crate::request::{Claim, Request};
use crate::{
    Arrival, DryRun, Event, Grant, KeyId, Payment, PoolId, Quota, Reason, Refusal, Seconds,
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
        let (key, estimate) = (request.claim.key, request.estimate);
        let limited = self.limited(now, key, payment, estimate.least_prompt, estimate.reserve);
        match limited {
            Some(refusal) if !self.dry_run => return Verdict::Refuse(refusal),
            None if payment == Payment::Local => {
                request.paid = Some(self.accounts.reserve(now, key, estimate.reserve))
            }
            _ => {}
        }
        let pool = &mut self.pools[request.pool];
        pool.advance(now);
        let jobs = pool.usable().map(|(_, backend)| backend.job(&estimate, &request.prefix, true));
        if let Some(job) = jobs.max_by(|a, b| a.cached.total_cmp(&b.cached)) {
            request.claim.cost = job.cost();
            pool.mix.add(&job);
        }
        if self.sharing != Sharing::Standalone && !self.accounts.open(key).contains(&false) {
            *pool.demand.entry((request.claim.class, request.claim.tenant)).or_default() +=
                request.claim.cost;
        }
        let slot = self.requests.insert(request);
        let ticket = self.ticket(slot);
        match self.dry_run {
            true => self.wave_through(now, ticket, limited),
            false => self.admit(now, ticket),
        }
    }

    /// The prompt tokens that a request has at least, and the tokens to reserve for it.
    pub fn token_estimate(&self, arrival: &Arrival) -> Option<(f64, f64)> {
        let is_known =
            self.accounts.keys.is_listed(arrival.key) && self.pools.is_listed(arrival.pool);
        is_known
            .then(|| self.estimate(arrival))
            .map(|estimate| (estimate.least_prompt, estimate.reserve))
    }

    fn estimate(&self, arrival: &Arrival) -> Estimate {
        let usual = self.accounts.keys[arrival.key].usual_output;
        self.pools[arrival.pool].estimator.estimate(arrival.model, arrival.shape, usual)
    }

    /// Why the key's and the tenant's own limits refuse a request outright.
    fn limited(
        &self,
        now: Seconds,
        key: KeyId,
        payment: Payment,
        prompt: f64,
        reserve: f64,
    ) -> Option<Refusal> {
        match payment {
            _ if self.accounts.is_barred(key) => Some(Refusal::forever(Reason::Concurrency)),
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

    /// A refusal that is certain whatever the body says, so that a large one need not be read.
    /// `pools` are those that the request could be for.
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
        if let Some(refusal) = self.limited(now, key, payment, 0.0, 1.0) {
            return Some(refusal);
        }
        // With no cost it has the best chance of displacing another that it could have.
        let claim = self.claim(key, class, 0.0, bytes);
        let shut = |&id: &PoolId| {
            self.pools.is_listed(id) && {
                let pool = &self.pools[id];
                let held = self.accounts.open(key).contains(&false);
                let must_wait = held || pool.queue.next().is_some();
                must_wait && pool.is_overfull_with(bytes) && pool.queue.victim(&claim).is_none()
            }
        };
        let &id = pools.first().filter(|_| pools.iter().all(shut))?;
        Some(self.turn_away_unread(now, id, claim))
    }

    /// When to come back, for a request that the gateway has no memory to read.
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
            Some(&id) => self.turn_away_unread(now, id, self.claim(key, class, 0.0, 0)).retry_after,
            None => Refusal::LONGEST_OBEYED,
        }
    }

    /// Refuses a request of unknown size as if it were a typical one.
    fn turn_away_unread(&mut self, now: Seconds, id: PoolId, claim: Claim) -> Refusal {
        let claim = Claim { cost: self.pools[id].brief().typical.cost(), ..claim };
        self.turn_away(now, id, &claim, false, Reason::QueueFull)
    }

    /// What is left to the key: of its own and its tenant's buckets, whichever has less.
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

    pub(super) fn claim(&self, key: KeyId, class: &str, cost: f64, bytes: u64) -> Claim {
        let tenant = self.accounts.keys[key].tenant;
        let weight = self.accounts.tenants[tenant].weight;
        Claim { key, tenant, weight, portion: 1.0, class: self.class_index(class), cost, bytes }
    }

    fn describe(&mut self, now: Seconds, arrival: Arrival) -> Request {
        let (pool, estimate) = (&self.pools[arrival.pool], self.estimate(&arrival));
        let mut claim = self.claim(
            arrival.key,
            arrival.class,
            cost(estimate.prompt, 0.0, estimate.output),
            arrival.bytes,
        );
        claim.portion = pool.standing.portions.get(&claim.tenant).copied().unwrap_or(1.0);
        let timeout = self.classes[claim.class].queue_timeout.seconds();
        let is_cold = timeout > 0.0 && pool.is_cold();
        let timeout = if is_cold { pool.rules.cold_start_timeout } else { timeout };
        self.next_serial += 1;
        Request {
            serial: self.next_serial,
            pool: arrival.pool,
            claim,
            estimate,
            prefix: arrival.prefix,
            streamed: arrival.streamed,
            is_retry: arrival.is_retry,
            arrived: now,
            gives_up: now + arrival.max_wait.map_or(timeout, |most| most.min(timeout)),
            is_cold,
            paid: None,
            run: None,
        }
    }

    /// Where a request that is in no queue may go without overtaking anyone.
    fn place_newcomer(&self, now: Seconds, request: &Request) -> Placement {
        let pool = &self.pools[request.pool];
        let held = self.accounts.open(request.claim.key).contains(&false);
        match held || pool.queue.next().is_some() {
            true if pool.usable().next().is_none() => Placement::Nowhere,
            true => Placement::Later(0.0),
            false => pool.place(now, request, false),
        }
    }

    /// Decides on a request that is neither queued nor running.
    pub(super) fn admit(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &self.requests[ticket.slot];
        let (pool, claim) = (request.pool, request.claim);
        let refusal = match self.place_newcomer(now, request) {
            Placement::On(backend, job) => {
                return Verdict::Run(self.start(now, ticket, backend, job, false));
            }
            Placement::Nowhere if !request.is_cold => Some(Reason::NoBackend),
            _ => self.objection(now, request),
        };
        if let Some(reason) = refusal {
            return Verdict::Refuse(self.refuse(now, ticket, reason));
        }
        while self.pools[pool].is_overfull_with(claim.bytes) {
            match self.pools[pool].queue.victim(&claim) {
                Some(victim) => self.evict(now, victim, Reason::QueueFull),
                None => return Verdict::Refuse(self.refuse(now, ticket, Reason::QueueFull)),
            }
        }
        self.enqueue(now, ticket);
        self.pump(now, pool);
        // If that decided its fate, the caller need not wait for an event.
        let decided = |event: &Event| <(Ticket, Verdict)>::from(*event);
        let own = self.events.iter().rposition(|event| decided(event).0 == ticket);
        own.and_then(|at| self.events.remove(at))
            .map_or(Verdict::Wait(ticket), |event| decided(&event).1)
    }

    /// Why a request that cannot run now should not wait either.
    fn objection(&self, now: Seconds, request: &Request) -> Option<Reason> {
        let pool = &self.pools[request.pool];
        let never_fits =
            pool.rules.max_queue == 0 || request.claim.bytes > pool.rules.max_queue_bytes;
        let loses = pool.is_overfull_with(request.claim.bytes)
            && pool.queue.victim(&request.claim).is_none();
        // Waiters that cannot run yet must leave room for those that could.
        let is_held = self.accounts.open(request.claim.key).contains(&false);
        let hogs = is_held
            && u64::from(self.accounts.of(request.claim.key)[1].waiting)
                >= pool.rules.max_queue.div_ceil(2);
        if never_fits || loses || hogs {
            Some(Reason::QueueFull)
        } else if request.gives_up <= now {
            Some(Reason::QueueTimeout)
        } else {
            self.would_be_late(now, request).then_some(Reason::Overloaded)
        }
    }

    /// Dry-run: sends the request at once, and notes what would have happened to it.
    pub(super) fn wave_through(
        &mut self,
        now: Seconds,
        ticket: Ticket,
        limited: Option<Refusal>,
    ) -> Verdict {
        let request = &self.requests[ticket.slot];
        let Placement::On(backend, job) = self.pools[request.pool].place(now, request, true) else {
            return self.admit(now, ticket);
        };
        let dry_run = match (limited, self.place_newcomer(now, request)) {
            (Some(refusal), _) => Some(DryRun::WouldRefuse(refusal.reason)),
            (None, Placement::On(..)) => None,
            (None, _) => Some(self.objection(now, request).map_or(DryRun::WouldWait, |reason| {
                DryRun::WouldRefuse(self.blame(request.claim.key, reason))
            })),
        };
        Verdict::Run(Grant { dry_run, ..self.start(now, ticket, backend, job, false) })
    }
}
