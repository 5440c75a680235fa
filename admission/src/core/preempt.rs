//! Revokes the permits of preemptible classes when a higher class needs their room.
//!
//! Room is short when a waiter finds every gate closed ([`Admission::make_room`]), or when a
//! backend has grown too full for the higher requests that are on it ([`Admission::review`]).

use super::Admission;
use super::victims::Victims;
use crate::backend::Backend;
use crate::pacing::InFlightId;
use crate::pool::Pool;
use crate::priority::POLICY;
use crate::request::Request;
use crate::{BackendId, Event, PoolId, Seconds, Ticket};

impl Admission {
    /// The client has seen part of a reply that cannot be continued, so it must run to its end.
    /// In answer to an [`Event::Revoke`], another victim is chosen.
    pub fn pin(&mut self, now: Seconds, ticket: Ticket) {
        self.note_time(now);
        let Some(pool) = self.request(ticket).map(|request| request.pool) else { return };
        let request = &mut self.requests[ticket.slot];
        request.is_pinned = true;
        if request.run.as_mut().and_then(|run| run.revoked_at.take()).is_some() {
            self.dispatch(now, pool);
        }
    }

    /// Its backend has turned out unable to continue it. It can then be cut only before its first
    /// token, and any further leg leaves room as such work must.
    pub fn cannot_continue(&mut self, now: Seconds, ticket: Ticket) {
        let Some(&Request { run: Some(run), pool, entry, resumable, .. }) = self.request(ticket)
        else {
            return;
        };
        let occupancy = &mut self.pools[pool].backends[run.backend].occupancy;
        occupancy.remove(now, entry.class, run.job.load(), resumable);
        occupancy.add(now, entry.class, run.job.load(), false);
        self.requests[ticket.slot].resumable = false;
    }

    /// Cuts what it takes for this waiter to start soon, on the backend where that costs least.
    pub(super) fn make_room(&mut self, now: Seconds, ticket: Ticket) {
        let request = &self.requests[ticket.slot];
        let (pool, class) = (&self.pools[request.pool], request.entry.class);
        let (part, most) = POLICY.patience;
        let is_urgent = request.is_urgent(now) && pool.roles[class].yields;
        let (from_class, patience) = match is_urgent {
            true => (class, most),
            false => {
                let since = request.waiting_since();
                (class + 1, since + (part * (self.deadline(request) - since)).min(most) - now)
            }
        };
        let mut best: Option<((Seconds, f64), BackendId, Vec<Ticket>)> = None;
        for (id, backend) in pool.eligible(request) {
            let (victims, job) =
                (self.victims(now, pool, id, from_class, !is_urgent), pool.job(id, request));
            let wait =
                |without: &[InFlightId]| backend.gate(now, pool.own_cap(), &job, without).wait();
            let last_freed =
                backend.occupancy.last_freed.filter(|_| backend.shared_slots.is_some());
            let own_wait = match wait(victims.leaving()) {
                // On a large engine, some request is about to end anyway.
                f64::INFINITY if !is_urgent => {
                    pool.time_between_ends(&backend.running).unwrap_or(f64::INFINITY)
                }
                wait => wait,
            };
            if own_wait <= patience.max(0.0)
                || last_freed.is_some_and(|at| now < at + POLICY.announcement_time)
            {
                return;
            }
            let accepted = patience.max(POLICY.near_least_wait * wait(victims.all()));
            if accepted.is_finite() {
                let (chosen, loss) = victims.fewest(|without| wait(without) <= accepted);
                if best.as_ref().is_none_or(|best| (accepted, loss) < best.0) {
                    best = Some(((accepted, loss), id, chosen));
                }
            }
        }
        if let Some((_, backend, chosen)) = best {
            self.revoke(now, request.pool, backend, chosen);
        }
    }

    /// Checks every backend that runs preemptible work beside a higher class.
    pub(super) fn review(&mut self, now: Seconds) {
        let mut mixed = Vec::new();
        for (id, pool) in self.pools.listed() {
            for (backend, _) in pool.backends.listed() {
                mixed.extend(
                    pool.classes_in_the_way(now, backend).map(|class| (id, backend, class)),
                );
            }
        }
        self.review_at = (!mixed.is_empty()).then_some(now + POLICY.review_interval);
        for (id, backend, class) in mixed {
            self.pools[id].backend_at(now, backend);
            let pool = &self.pools[id];
            let victims = self.victims(now, pool, backend, class, true);
            let mut chosen = self.stalling(now, pool, &pool.backends[backend], class, &victims);
            if chosen.is_empty() {
                chosen = self.crowding(now, pool, &pool.backends[backend], class, &victims);
                let is_stuck =
                    (0..class).any(|higher| self.is_stuck(&pool.backends[backend], higher));
                if is_stuck && pool.settings.cap.is_none() {
                    self.pools[id].backends[backend].pacer.note_stuck();
                }
            }
            self.revoke(now, id, backend, chosen);
        }
    }

    /// Makes sure that a review is coming if the backend needs one.
    pub(super) fn plan_review(&mut self, now: Seconds, pool: PoolId, backend: BackendId) {
        if self.review_at.is_none() && self.pools[pool].classes_in_the_way(now, backend).count() > 0
        {
            self.review_at = Some(now);
        }
    }

    /// The victims whose prefill holds up the classes above `class`.
    fn stalling(
        &self,
        now: Seconds,
        pool: &Pool,
        backend: &Backend,
        class: usize,
        victims: &Victims,
    ) -> Vec<Ticket> {
        let (pacer, occupancy, late) = (&backend.pacer, &backend.occupancy, POLICY.patience.1);
        let own = self.running_on(backend).filter(|(_, request, run)| {
            request.entry.class < class && pacer.is_held_up(run.in_flight, late)
        });
        let peers = (0..class).any(|higher| occupancy.peers(higher).is_stuck).then_some(now - late);
        let newest_held_up = own.map(|(_, _, run)| run.sent).chain(peers).reduce(f64::max);
        // Engines start requests in order, so what has shown nothing holds up all that came later.
        let is_ahead = |ticket, id| {
            let is_long = occupancy.long_prefill.is_some_and(|(it, end)| it == ticket && now < end);
            newest_held_up.is_some_and(|sent| is_long || pacer.is_unstarted_stream(id, sent))
        };
        let stall: Seconds = victims.each().map(|(_, id)| pacer.prefill_left(id)).sum();
        let is_too_long = stall > pool.roles[class].longest_stall;
        let stalling = victims.each().filter(|&(ticket, id)| {
            is_ahead(ticket, id) || (is_too_long && pacer.prefill_left(id) > 0.0)
        });
        stalling.map(|(ticket, _)| ticket).collect()
    }

    /// The victims that must go for the classes above `class` to have slots, KV cache and short steps.
    fn crowding(
        &self,
        now: Seconds,
        pool: &Pool,
        backend: &Backend,
        class: usize,
        victims: &Victims,
    ) -> Vec<Ticket> {
        let (pacer, occupancy) = (&backend.pacer, &backend.occupancy);
        let is_stuck = (0..class)
            .any(|higher| occupancy.peers(higher).is_stuck || self.is_stuck(backend, higher));
        let waiting = occupancy.waiting_above(class);
        // A fixed cap is trusted until the engine has shown that it runs fewer.
        let is_short = is_stuck && (pool.settings.cap.is_none() || pacer.slot_limit().is_some());
        let cap = pool.settings.cap.filter(|_| waiting.sequences > 0.0).map(f64::from);
        // Past a known limit a higher request need not be seen to wait, unless some request is
        // about to end anyway.
        let known = pacer.slot_limit().filter(|_| {
            pool.settings.cap.is_none()
                && pool.time_between_ends(&backend.running).is_none_or(|it| it > POLICY.patience.1)
                && self.has_unstarted_above(backend, class)
        });
        let slots = [cap, known, is_short.then(|| pacer.proven_slots())];
        let slots = slots.into_iter().flatten().reduce(f64::min);
        // Other gateways see the same excess, and each cuts in proportion to what it runs. Until
        // they have been heard again, what is left of it may be theirs.
        let lower = || (class..pool.roles.len()).filter(|&at| pool.roles[at].is_preemptible);
        let theirs: f64 = lower().map(|at| f64::from(occupancy.peers(at).resumable)).sum();
        let own: f64 = lower().map(|at| occupancy.own_sequences(at)).sum();
        if theirs > 0.0 && occupancy.last_freed.is_some_and(|at| now < at + POLICY.exchange_time) {
            return Vec::new();
        }
        let present = pacer.load_without(&[]);
        let decoding = 1.0 - occupancy.running_above(now, class).prefill;
        let step =
            pool.protected_step(backend, class).map(|step| POLICY.cut_level * step * decoding);
        let fits = |without: &[InFlightId]| {
            let left = pacer.load_without(without);
            let load = left - (present - left) * (theirs / own.max(1.0)) + waiting;
            slots.is_none_or(|slots| load.sequences <= slots)
                && pacer.kv_full(is_stuck).is_none_or(|most| load.tokens <= most)
                && step.is_none_or(|step| pacer.step_time_at(load) <= step)
        };
        victims.fewest(fits).0
    }

    fn revoke(&mut self, now: Seconds, pool: PoolId, backend: BackendId, victims: Vec<Ticket>) {
        for ticket in victims {
            self.pools[pool].backends[backend].occupancy.note_shortage(now);
            self.requests[ticket.slot].run.iter_mut().for_each(|run| run.revoked_at = Some(now));
            self.events.push_back(Event::Revoke(ticket));
        }
    }
}
