//! One request's right to run on a backend.

use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{
    Arrival, DryRun, Ending, Grant, Interruption, Reason, Refusal, Settlement, Ticket,
};
use futures_util::future::OptionFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::Denial;
use super::driver::{Decision, Driver};
use super::redis::Reservation;
use crate::telemetry::Record;

/// Reporting a stream's tokens takes the lock that all threads share, so they are reported in batches:
/// the first token at once, and then after this long or this many, whichever comes first.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const PROGRESS_TOKENS: u64 = 64;

/// What a request takes with it to its next leg.
pub struct Resumption {
    pub why: Interruption,
    /// The output tokens that the next leg will have as prompt.
    pub kept: u64,
    /// How it settles if it ends before then.
    pub ending: Ending,
}

/// Holds a request's place in the queue or on a backend, and what it has reserved from its limits.
/// Dropping it frees the place, settles the charge, and writes that to the request's record.
pub struct Permit<'a> {
    driver: &'a Driver,
    record: &'a mut Record,
    /// Present if limits are shared in Redis.
    reservation: Option<Box<Reservation>>,
    /// Absent until admission has taken the request.
    ticket: Option<Ticket>,
    backend: Option<Arc<str>>,
    /// How it settles if it is dropped now.
    ending: Ending,
    /// How it settles with no backend, which depends on what earlier legs have delivered.
    ending_between_legs: Ending,
    revocation: Option<oneshot::Receiver<()>>,
    is_pinned: bool,
    /// It takes no slot.
    is_light: bool,
    over_limit: Option<Refusal>,
    queued_at: Option<Instant>,
    unreported_tokens: u64,
    reported_at: Option<Instant>,
}

impl<'a> Permit<'a> {
    pub(super) async fn acquire(
        driver: &'a Driver,
        reservation: Option<Box<Reservation>>,
        mut arrival: Arrival<'_>,
        record: &'a mut Record,
    ) -> Result<Self, Denial> {
        let mut permit = Self {
            driver,
            record,
            reservation,
            ticket: None,
            backend: None,
            ending: Ending::Unsent,
            ending_between_legs: Ending::Unsent,
            revocation: None,
            is_pinned: false,
            is_light: arrival.is_light,
            over_limit: None,
            queued_at: None,
            unreported_tokens: 0,
            reported_at: None,
        };
        let shared_quota = match &mut permit.reservation {
            // Boxed here and below, so that requests that use no Redis do not carry its futures.
            Some(reservation) => Box::pin(reservation.reserve(&mut arrival)).await?,
            None => None,
        };
        let (decision, local_quota) = driver.arrive(arrival);
        permit.record.quota = shared_quota.unwrap_or(local_quota);
        permit.wait_for_backend(decision).await?;
        Ok(permit)
    }

    /// The name of the backend that the request may run on.
    pub fn backend(&self) -> &str {
        self.backend.as_deref().unwrap_or_default()
    }

    pub fn record(&mut self) -> &mut Record {
        self.record
    }

    /// Sets how the request is charged if it ends now.
    pub fn settle_as(&mut self, ending: Ending) {
        self.ending = ending;
    }

    /// Charges no tokens, for a request that failed through no fault of its own.
    pub fn waive_tokens(&mut self) {
        if matches!(self.ending, Ending::Interrupted(_)) {
            self.ending = Ending::Rejected;
        }
    }

    /// The backend has streamed `tokens` more output tokens, the last of them at `now`.
    pub fn progress(&mut self, tokens: u64, now: Instant) {
        self.unreported_tokens += tokens;
        let is_due = self.unreported_tokens >= PROGRESS_TOKENS
            || self.reported_at.is_none_or(|at| now >= at + PROGRESS_INTERVAL);
        if tokens > 0 && is_due {
            self.reported_at = Some(now);
            self.report();
        }
    }

    fn report(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let metering = self.driver.progress(ticket, std::mem::take(&mut self.unreported_tokens));
        self.reservation.iter_mut().for_each(|reservation| reservation.top_up(metering.tokens));
        self.over_limit = metering.over_limit;
    }

    /// Resolves when the request must leave its backend.
    pub async fn interrupted(&mut self) -> Interruption {
        loop {
            if let Some(refusal) = self.over_limit.take() {
                return Interruption::OverLimit(refusal);
            }
            // Until tokens are seen, output under a token limit is estimated from elapsed time.
            let is_metered = self.record.quota.tokens.is_some() && self.reported_at.is_none();
            let metering =
                OptionFuture::from(is_metered.then(|| Box::pin(sleep(PROGRESS_INTERVAL))));
            tokio::select! {
                biased;
                Some(revoked) = OptionFuture::from(self.revocation.as_mut()) => {
                    self.revocation = None;
                    if revoked.is_ok() {
                        return Interruption::Revoked;
                    }
                }
                Some(()) = metering => self.report(),
                else => std::future::pending().await,
            }
        }
    }

    /// The client has part of a reply that could not be continued, so the permit must not be revoked.
    pub fn pin(&mut self) {
        self.revocation = None;
        if let Some(ticket) = self.ticket.filter(|_| !std::mem::replace(&mut self.is_pinned, true))
        {
            self.driver.pin(ticket);
        }
    }

    /// Its backend has turned out unable to continue a reply.
    pub fn cannot_continue(&self) {
        self.ticket.inspect(|&ticket| self.driver.cannot_continue(ticket));
    }

    /// The backend said that it is overloaded.
    pub fn overloaded(&self) {
        self.ticket.inspect(|&ticket| self.driver.overloaded(ticket));
    }

    /// Gives back a backend that declined, and waits for another. The request keeps its turn.
    pub async fn requeue(&mut self, reason: Reason) -> Result<(), Denial> {
        self.note_decline(reason);
        let ticket = self.end_leg(self.ending_between_legs)?;
        self.wait_for_backend(self.driver.retry(ticket)).await
    }

    /// Gives the backend back after a leg that ended early, and waits for another, at the head of its class.
    /// One that is over its token limit first waits until the bucket is out of debt.
    pub async fn resume(&mut self, resumption: Resumption) -> Result<(), Denial> {
        let Resumption { why, kept, ending } = resumption;
        let ticket = self.end_leg(ending)?;
        let decision = match why {
            Interruption::OverLimit(refusal) if !self.driver.suspend(ticket, kept, refusal) => {
                Decision::Refuse(refusal)
            }
            Interruption::OverLimit(refusal) => {
                sleep(Duration::try_from_secs_f64(refusal.retry_after).unwrap_or_default()).await;
                self.driver.unsuspend(ticket)
            }
            _ => self.driver.resume(ticket, why, kept),
        };
        self.wait_for_backend(decision).await
    }

    fn note_decline(&self, reason: Reason) {
        if reason == Reason::Overloaded {
            self.overloaded();
        }
    }

    fn end_leg(&mut self, ending: Ending) -> Result<Ticket, Denial> {
        self.report();
        self.reservation.iter_mut().for_each(|reservation| reservation.release_slots());
        (self.ending, self.ending_between_legs) = (ending, ending);
        (self.reported_at, self.over_limit) = (None, None);
        self.ticket.ok_or(Denial::Refused(lost()))
    }

    /// Refuses a request that no backend would take. The leg costs nothing.
    pub fn give_up(&mut self, reason: Reason) -> Denial {
        self.note_decline(reason);
        self.ending = self.ending_between_legs;
        Denial::Refused(self.ticket.map_or_else(lost, |ticket| self.driver.give_up(ticket, reason)))
    }

    async fn wait_for_backend(&mut self, mut decision: Decision) -> Result<(), Denial> {
        loop {
            decision = match decision {
                Decision::Refuse(refusal) => return Err(Denial::Refused(refusal)),
                Decision::Wait(ticket, why, next) => {
                    self.record.begin_wait(why);
                    (self.ticket, self.queued_at) = (Some(ticket), Some(Instant::now()));
                    self.reservation.iter_mut().for_each(|reservation| reservation.release_slots());
                    let next = next.await.unwrap_or_else(|_| Decision::Refuse(lost()));
                    self.stop_waiting();
                    self.record.end_step(if matches!(next, Decision::Refuse(_)) {
                        "refused"
                    } else {
                        "granted"
                    });
                    next
                }
                Decision::Run(grant, backend, revocation) => {
                    self.ticket = Some(grant.ticket);
                    if self.lease_slots(&grant, &backend).await? {
                        self.record.predict(grant.dry_run);
                        self.record.backend = Some(backend.clone());
                        self.backend = Some(backend);
                        self.revocation = (!self.is_pinned).then_some(revocation);
                        return Ok(());
                    }
                    self.driver.retry(grant.ticket)
                }
            };
        }
    }

    /// Returns false if other gateways have filled a cap that the request counts against.
    async fn lease_slots(&mut self, grant: &Grant, backend: &str) -> Result<bool, Denial> {
        match self.reservation.as_mut().filter(|_| !self.is_light) {
            Some(reservation) => Box::pin(reservation.lease_slots(grant, backend)).await,
            None => Ok(true),
        }
    }

    fn stop_waiting(&mut self) {
        self.record.waited += self.queued_at.take().map_or(Duration::ZERO, |at| at.elapsed());
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
        if let Some(ticket) = self.ticket {
            self.record.settlement =
                self.driver.finish(ticket, self.unreported_tokens, self.ending);
            self.record.predict(self.record.settlement.dry_run);
        }
        if let Some(reservation) = self.reservation.take() {
            // In dry-run, what enforcing would have refused takes nothing from the buckets.
            let settlement = self.record.settlement;
            let is_excused = matches!(settlement.dry_run, Some(DryRun::WouldRefuse(_)));
            reservation.settle(&if is_excused { Settlement::default() } else { settlement });
        }
    }
}

/// For a request that admission no longer knows.
fn lost() -> Refusal {
    Refusal::forever(Reason::NoBackend)
}
