//! Keeps token limits true while requests run.
//!
//! A reservation is only a guess, so output is charged as it is generated, and a bucket may go into debt.
//! Past a bound on that debt, the requests that have outrun their reservations must stop.

use super::Admission;
use crate::{BucketLevel, Interruption, Limit, Quota, Reason, Refusal, Seconds, Ticket, Verdict};

/// The debt at which requests stop, as a part of the burst. The true debt must stay within one burst, though
/// reports come late, and a stream with several tokens to an event is undercounted until its end.
const MAX_DEBT: f64 = 0.25;

/// How a running request stands with its token limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Metering {
    /// Its prompt and its output so far.
    pub tokens: f64,
    /// Set if it must stop. `retry_after` is when the debt will have been paid.
    pub over_limit: Option<Refusal>,
}

impl Admission {
    /// Charges a running request for its output so far. Output that cannot be seen is estimated from the time
    /// taken, and corrected at the end. Call it several times a second for a key that has a token limit.
    pub fn meter(&mut self, now: Seconds, ticket: Ticket) -> Metering {
        let Some((request, run)) =
            self.request(ticket).and_then(|request| Some((request, request.run?)))
        else {
            return Metering::default();
        };
        // Before a backend has been timed the estimate is rough, and is worth that only for many sequences.
        let is_timed = self.pools[request.pool].backends[run.backend].pacer.is_trained();
        let is_estimated =
            run.streamed.is_none() && (is_timed || request.estimate.shape.sequences > 1);
        let prefill =
            self.pools[request.pool].backends[run.backend].pacer.best_first_token_time(&run.job);
        let output = if is_estimated {
            self.output_by_time((now - prefill).max(run.sent), request, run)
        } else {
            run.seen
        };
        let tokens = request.estimate.prompt + request.legs.kept + output;
        let (key, has_outrun) = (request.entry.key, tokens > request.estimate.reserve);
        if let Some(paid) = &mut self.requests[ticket.slot].paid {
            self.accounts.top_up(now, key, paid, tokens);
        }

        let refusal = |(account, quota): (usize, Quota)| {
            let BucketLevel { rate, level } =
                quota.tokens.filter(|it| it.level < -MAX_DEBT * it.rate.burst)?;
            let limit = Limit::new(
                account,
                "tokens_per_minute",
                rate.per_minute * f64::from(self.sharing.gateways()),
            );
            Some(Refusal {
                retry_after: rate.wait(level, 0.0),
                limit,
                ..Refusal::forever(Reason::RateTokens)
            })
        };
        let refusals = self.accounts.quotas(now, key).into_iter().enumerate().filter_map(refusal);
        let longest = refusals.max_by(|a, b| a.retry_after.total_cmp(&b.retry_after));
        // Stopping a request that generates nothing would save nothing.
        Metering {
            tokens,
            over_limit: longest.filter(|_| has_outrun && output > 0.0 && !self.dry_run),
        }
    }

    /// Takes a request that is over its limit off its backend, to wait outside the queue as `refusal` says. Returns
    /// false, and does nothing, if its class may not pause for so long.
    pub fn suspend(&mut self, now: Seconds, ticket: Ticket, kept: u64, refusal: Refusal) -> bool {
        let Some(request) = self.request(ticket) else { return false };
        let (pool, timeout) =
            (request.pool, self.classes[request.entry.class].queue_timeout.seconds());
        let Some(run) = request.run.filter(|_| refusal.retry_after <= timeout) else {
            return false;
        };
        let reopened = self.pause(now, ticket, run, Interruption::OverLimit(refusal), kept);
        self.set_parked(ticket, true);
        self.dispatch_after_release(now, pool, reopened);
        true
    }

    /// Returns a suspended request to the head of its class.
    pub fn unsuspend(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let Some(request) = self.request(ticket).filter(|request| request.is_parked) else {
            return Verdict::Refuse(Refusal::forever(Reason::PoolRemoved));
        };
        let timeout = self.classes[request.entry.class].queue_timeout.seconds();
        self.set_parked(ticket, false);
        let request = &mut self.requests[ticket.slot];
        (request.legs.paused_at, request.timeout_at) = (Some(now), now + timeout);
        self.decide_after_pause(now, ticket)
    }
}
