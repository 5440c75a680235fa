//! A request between two legs.

use super::Admission;
use crate::priority::POLICY;
use crate::request::{Request, Run};
use crate::{Interruption, Reason, Refusal, Seconds, Ticket, Verdict};

impl Admission {
    /// The request's leg has been closed. Decides on it anew, at the head of its class. `kept` is
    /// the output, over all legs, that the next one carries as prompt.
    ///
    /// From now on only [`finish`](Self::finish) ends the ticket, also after a refusal.
    pub fn resume(
        &mut self,
        now: Seconds,
        ticket: Ticket,
        why: Interruption,
        kept: u64,
    ) -> Verdict {
        self.note_time(now);
        let Some(&Request { run: Some(run), pool, .. }) = self.request(ticket) else {
            return Verdict::Refuse(Refusal::forever(Reason::PoolRemoved));
        };
        let reopened = self.pause(now, ticket, run, why, kept);
        let verdict = self.decide_after_pause(now, ticket);
        self.dispatch_after_release(now, pool, reopened);
        verdict
    }

    /// Takes a request off its backend between two legs. Returns whether that reopened a cap.
    pub(super) fn pause(
        &mut self,
        now: Seconds,
        ticket: Ticket,
        run: Run,
        why: Interruption,
        kept: u64,
    ) -> bool {
        let entry = self.requests[ticket.slot].entry;
        self.end_leg(now, ticket, run, why, kept as f64);
        let is_between_parts = why == Interruption::PartDone;
        let charged = if is_between_parts { entry.cost } else { 0.0 };
        let reopened = self.release(now, ticket, run, charged - entry.cost, true);

        let timeout = self.classes[entry.class].queue_timeout.seconds();
        let least =
            if why == Interruption::BackendFailed { POLICY.least_failover_pause } else { 0.0 };
        self.pauses += 1;
        let request = &mut self.requests[ticket.slot];
        request.legs.paused_at = Some(now);
        request.legs.charged += charged;
        request.entry.pause = Some(self.pauses);
        request.entry.is_between_parts = is_between_parts;
        request.entry.cost = request.leg_cost();
        (request.timeout_at, request.is_cold) = (now + timeout.max(least), false);
        reopened
    }

    pub(super) fn decide_after_pause(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &self.requests[ticket.slot];
        let is_unserved = self.pools[request.pool].eligible(request).next().is_none();
        match self.why_removed(ticket).or(is_unserved.then_some(Reason::NoBackend)) {
            Some(reason) => Verdict::Refuse(self.refuse(now, ticket, reason)),
            None => self.readmit(now, ticket),
        }
    }

    /// Keeps a request that is neither queued nor running. The counts keep a reload from forgetting its pool and
    /// its accounts.
    pub(super) fn set_parked(&mut self, ticket: Ticket, is_parked: bool) {
        let request = &mut self.requests[ticket.slot];
        request.is_parked = is_parked;
        let (pool, change) = (&mut self.pools[request.pool], if is_parked { 1 } else { -1 });
        pool.parked = pool.parked.saturating_add_signed(change.into());
        if request.is_light {
            pool.light = pool.light.saturating_add_signed(change as isize);
        }
        for account in self.accounts.of_mut(request.entry.key) {
            account.waiting = account.waiting.saturating_add_signed(change);
        }
    }

    /// Queues a request that has already run, whatever the queue's bounds and forecasts say.
    pub(super) fn readmit(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &mut self.requests[ticket.slot];
        // Even a class that never waits gets its turn in the dispatch that follows.
        request.timeout_at = request.timeout_at.max(now.next_up());
        self.queue_and_dispatch(now, ticket)
    }

    /// Notes what the leg has done and lost, and where the next one should go.
    fn end_leg(&mut self, now: Seconds, ticket: Ticket, run: Run, why: Interruption, kept: f64) {
        let request = &self.requests[ticket.slot];
        let output =
            if request.streamed { run.seen } else { self.output_by_time(now, request, run) };
        let lost = (run.job.prompt() + output) as u64;
        let request = &mut self.requests[ticket.slot];
        let pool = &mut self.pools[request.pool];
        let (legs, totals) = (&mut request.legs, &mut pool.totals[request.entry.class]);
        let backend = &mut pool.backends[run.backend];
        backend.pacer.advance(now);
        (legs.kept, legs.home, legs.failed_on) = (kept, None, None);
        match why {
            Interruption::PartDone => return backend.pacer.completed(run.in_flight, 0.0),
            Interruption::BackendFailed => {
                legs.continuations += 1;
                totals.continuations += 1;
                legs.failed_on = Some(run.backend);
            }
            Interruption::OverLimit(_) => {}
            Interruption::Revoked => {
                legs.preemptions += 1;
                totals.preemptions += 1;
                backend.occupancy.last_freed = Some(now);
            }
        }
        let was_only_queued = request.streamed && backend.pacer.is_stuck(run.in_flight);
        if !was_only_queued {
            legs.recomputed += lost;
            totals.recomputed_tokens += lost;
        }
        if run.streamed.is_some() && why != Interruption::BackendFailed {
            backend.prefixes.touch(&request.prefix, run.job.fresh + run.seen);
            legs.home = Some((run.backend, backend.prefixes.written()));
        }
    }
}
