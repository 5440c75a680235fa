//! Deadlines, and predictions of how long things will take.

use super::Admission;
use crate::backend::Backend;
use crate::pacing::Job;
use crate::pool::Pool;
use crate::request::{QueueEntry, Request};
use crate::tickets::TicketSet;
use crate::{BackendId, PoolId, Reason, Seconds};

/// Room left for error in the predicted time to a first token.
const FIRST_TOKEN_MARGIN: f64 = 1.15;
/// While a class is shedding, only requests predicted to wait this fraction of their time are
/// queued. A longer queue serves no more, and those at its edge would wait only to be refused.
const STANDING_QUEUE: f64 = 0.5;
/// Until a paced class has really run out of time, a predicted wait may be this many times too long.
const WAIT_DOUBT: f64 = 2.0;
/// The part of `ttft` that may be spent queueing. The rest is for the prefill itself.
const QUEUE_PART_OF_TTFT: f64 = 0.75;
/// After a refusal, predicted waits are taken at face value for this long.
const OVERLOAD_LASTS: Seconds = 10.0;
/// A class counts as shedding for this long after a refusal.
const SHEDDING_LASTS: Seconds = 1.0;
/// Among more running requests than this, the next to end is told by their rate, not one by one.
const MAX_EXAMINED: usize = 16;
/// No client is told to return sooner: its request would cross with the refusal.
const SHORTEST_WAIT: Seconds = 0.01;
/// While a pool has no backend, clients return at least this often.
const LONGEST_OUTAGE_WAIT: Seconds = 30.0;

impl Pool {
    /// The mean time between the ends of these requests, if they are many enough to go by it.
    pub(super) fn time_between_ends(&self, running: &TicketSet) -> Option<Seconds> {
        let held = self.traffic.run_time.get().filter(|_| running.len() > MAX_EXAMINED)?;
        Some(held / running.len() as f64)
    }
}

impl Admission {
    /// Its class's `ttft`, if this request should be held to it.
    fn ttft_of(&self, request: &Request) -> Option<Seconds> {
        let applies = !request.is_cold
            && request.entry.pause.is_none()
            && !self.classes[request.entry.class].best_effort;
        self.pools[request.pool].objectives[request.entry.class].ttft.filter(|_| applies)
    }

    /// The same, if this backend could also meet it.
    pub(super) fn ttft_for(
        &self,
        request: &Request,
        backend: &Backend,
        job: &Job,
    ) -> Option<Seconds> {
        let pacer = &backend.pacer;
        self.ttft_of(request).filter(|&ttft| {
            pacer.is_trained() && pacer.best_first_token_time(job) * FIRST_TOKEN_MARGIN < ttft
        })
    }

    /// The last moment at which any backend could still be given the request. Whether the
    /// chosen one is quick enough is checked at dispatch.
    pub(super) fn deadline(&self, request: &Request) -> Seconds {
        let pool = &self.pools[request.pool];
        if self.ttft_of(request).is_none() {
            return request.timeout_at;
        }
        let latest = pool.usable().map(|(id, backend)| {
            let job = pool.job(id, request);
            self.ttft_for(request, backend, &job).map_or(f64::INFINITY, |ttft| {
                request.arrived + ttft - backend.pacer.best_first_token_time(&job)
            })
        });
        latest.reduce(f64::max).map_or(request.timeout_at, |latest| latest.min(request.timeout_at))
    }

    /// Whether a request that has waited would get its first token too late on this backend.
    pub(super) fn is_too_late(
        &self,
        now: Seconds,
        request: &Request,
        id: BackendId,
        job: &Job,
    ) -> bool {
        let backend = &self.pools[request.pool].backends[id];
        let enforced = !self.dry_run && !backend.running.is_empty();
        enforced
            && self.ttft_for(request, backend, job).is_some_and(|ttft| {
                now + backend.pacer.first_token_time(job) * FIRST_TOKEN_MARGIN
                    > request.arrived + ttft
            })
            && !self.can_displace(&self.pools[request.pool], request.entry.class)
    }

    /// Whether a newcomer that has to wait is predicted to miss its deadline.
    pub(super) fn would_be_late(&self, now: Seconds, request: &Request) -> bool {
        let (pool, entry) = (&self.pools[request.pool], &request.entry);
        if request.is_cold || self.accounts.is_at_cap(entry.key) {
            // The wait is then for a start-up or for the client's own requests.
            return false;
        }
        if pool.is_mixed {
            // The forecast is for the whole pool, of which the request can use only a part.
            return false;
        }
        if pool.queue.next().is_some() && !pool.queue.has_waiter_before(entry.class) {
            // Were it refused on a wrong forecast, a lower class would start in its place.
            return false;
        }
        let Some((wait, _)) = self.wait_for_turn(now, pool, entry) else { return false };
        let wait = self.first_free(now, pool) + wait;
        let queue = &pool.queue.classes[entry.class];
        let shed_within = |time| queue.drain.last_shed.is_some_and(|at| now - at < time);
        let standing = self.standing_wait(pool, entry.class);
        let crowded =
            shed_within(SHEDDING_LASTS) && wait > standing && queue.work_ahead(entry) > 0.0;
        let doubt = match (
            shed_within(OVERLOAD_LASTS) || pool.settings.cap.is_some(),
            pool.settled_capacity(),
        ) {
            (true, _) => 1.0,
            (false, Some(_)) => WAIT_DOUBT,
            (false, None) => return false,
        };
        crowded || now + wait / doubt > self.deadline(request)
    }

    /// The longest wait that is accepted while the class is shedding. It is the same for long and short prompts,
    /// or the long would never get in.
    pub(super) fn standing_wait(&self, pool: &Pool, class: usize) -> Seconds {
        let timeout = self.classes[class].queue_timeout.seconds();
        let ttft = pool.objectives[class].ttft.filter(|_| !self.classes[class].best_effort);
        let allowances = pool.usable().map(|(_, backend)| backend.pacer.first_token_allowance());
        let allowance = allowances.reduce(f64::min).unwrap_or(0.0);
        let spare = |ttft: Seconds| (ttft * QUEUE_PART_OF_TTFT - allowance).max(0.0);
        STANDING_QUEUE * ttft.map_or(timeout, |ttft| timeout.min(spare(ttft)))
    }

    /// How long `entry` would wait after a backend is first free, and the work its class drains a second.
    /// `None` until the pool has been measured.
    fn wait_for_turn(
        &self,
        now: Seconds,
        pool: &Pool,
        entry: &QueueEntry,
    ) -> Option<(Seconds, f64)> {
        let capacity = pool.capacity()? * pool.share.work;
        let rate = pool.queue.classes[entry.class].drain.rate(now, capacity);
        // A queue moves slowly at first, while the pacer looks for the backends' limits.
        let is_starting = pool.settings.cap.is_none() && pool.settled_capacity().is_none();
        let rate = if is_starting { rate.max(capacity) } else { rate };
        Some((pool.queue.work_ahead(entry) / rate, rate))
    }

    /// When a refused request could first be served, and how much of the class's time it takes.
    pub(super) fn next_opening(
        &self,
        now: Seconds,
        id: PoolId,
        entry: &QueueEntry,
        has_waited: bool,
        reason: Reason,
    ) -> (Seconds, Seconds) {
        let pool = &self.pools[id];
        let by_turns = |first: Seconds, waiting: f64, slots: f64| {
            let takes = pool.traffic.run_time.or(first) / slots.max(1.0);
            (first + waiting * takes, takes)
        };
        let (first, takes) = match reason {
            Reason::NoBackend => {
                // An outage is as likely to be before its midpoint as past it.
                let lasted = now - pool.unserved_since.unwrap_or(now);
                let least = 2.0 * pool.settings.probe_interval;
                (lasted.max(least).min(LONGEST_OUTAGE_WAIT), SHORTEST_WAIT)
            }
            Reason::Concurrency => {
                let full = self
                    .accounts
                    .of(entry.key)
                    .into_iter()
                    .filter(|account| account.free_slots() == 0);
                full.map(|account| {
                    let first = self.next_end(now, &account.capped, pool);
                    by_turns(first, account.waiting.into(), account.running.into())
                })
                .fold((0.0, 0.0), |a, b| if b.0 > a.0 { b } else { a })
            }
            _ => {
                let free = self.first_free(now, pool);
                let (first, takes) = match self.wait_for_turn(now, pool, entry) {
                    Some((wait, rate)) => (free + wait, entry.cost / rate),
                    None => {
                        let waiting = pool.queue.work_ahead(entry) / entry.cost;
                        by_turns(free, waiting, pool.running as f64)
                    }
                };
                // The queue lasts no longer than its timeout. And when one waiter has run out of
                // time the rest may be about to, which would leave the backends with nothing.
                let timeout = self.classes[entry.class].queue_timeout.seconds();
                (first.min(if has_waited { free } else { free + timeout }), takes)
            }
        };
        (first.max(SHORTEST_WAIT), takes)
    }

    /// How long until some backend takes a typical request.
    fn first_free(&self, now: Seconds, pool: &Pool) -> Seconds {
        let typical = pool.typical();
        let waits = pool.usable().map(|(_, backend)| {
            let wait = backend.gate(now, pool.own_cap(), &typical, &[]).wait();
            if wait.is_finite() { wait } else { self.next_end(now, &backend.running, pool) }
        });
        waits.reduce(f64::min).unwrap_or(0.0)
    }

    /// How long until the first of these requests ends.
    fn next_end(&self, now: Seconds, running: &TicketSet, pool: &Pool) -> Seconds {
        if let Some(interval) = pool.time_between_ends(running) {
            return interval;
        }
        let oldest = running.iter().take(MAX_EXAMINED);
        let left = oldest.map(|ticket| self.time_left(now, &self.requests[ticket.slot]));
        left.reduce(f64::min).unwrap_or(0.0)
    }

    /// How long until every request that runs now has ended.
    pub fn time_to_finish(&self, now: Seconds) -> Seconds {
        self.requests.iter().map(|(_, request)| self.time_left(now, request)).fold(0.0, f64::max)
    }

    fn time_left(&self, now: Seconds, request: &Request) -> Seconds {
        let Some(run) = request.run else { return 0.0 };
        let (age, traffic) = (now - run.sent, &self.pools[request.pool].traffic);
        let sequences = request.estimate.shape.sequences.max(1) as f64;
        let left = match (run.streamed, traffic.run_time.get()) {
            (Some((first, last)), _) if last > first && run.seen > sequences => {
                let pace = (last - first) / (run.seen - sequences);
                (run.job.output - run.seen) * pace - (now - last)
            }
            (_, Some(held)) => {
                held * (request.estimate.output / sequences).max(1.0) / traffic.run_tokens.or(1.0)
                    - age
            }
            // With nothing to go by, it is as likely to be before its midpoint as past it.
            (_, None) => age,
        };
        // One that has outlasted its estimate will not end at once either.
        if left > 0.0 { left } else { age / 4.0 }
    }
}
