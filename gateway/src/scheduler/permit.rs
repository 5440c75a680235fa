//! One request's right to run on a backend.

use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{Arrival, DryRun, Ending, Grant, Reason, Refusal, Ticket};
use tokio::time::Instant;

use super::Denial;
use super::driver::{Decision, Driver};
use super::redis::Reservation;
use crate::telemetry::{Outcome, Record};

/// Reporting a stream's tokens takes the lock that all threads share, so they are reported in batches:
/// the first token at once, and then after this long or this many, whichever comes first.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const PROGRESS_TOKENS: u64 = 64;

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

    /// The backend has streamed `tokens` more output tokens, the last of them at `now`.
    pub fn progress(&mut self, tokens: u64, now: Instant) {
        self.unreported_tokens += tokens;
        let is_due = self.unreported_tokens >= PROGRESS_TOKENS
            || self.reported_at.is_none_or(|at| now >= at + PROGRESS_INTERVAL);
        if let Some(ticket) = self.ticket.filter(|_| tokens > 0 && is_due) {
            let tokens = std::mem::take(&mut self.unreported_tokens);
            self.reported_at = Some(now);
            self.driver.progress(ticket, tokens);
            self.reservation.iter_mut().for_each(|reservation| reservation.progress(tokens));
        }
    }

    /// The backend said that it is overloaded.
    pub fn overloaded(&self) {
        self.ticket.inspect(|&ticket| self.driver.overloaded(ticket));
    }

    /// Gives the backend back unused, and waits for another. The request keeps its turn.
    pub async fn requeue(&mut self) -> Result<(), Denial> {
        self.ending = Ending::Unsent;
        let Some(ticket) = self.ticket else { return Err(Denial::Refused(lost())) };
        self.wait_for_backend(self.driver.retry(ticket)).await
    }

    /// Ends a request that no backend would take. It costs nothing.
    pub fn give_up(self, reason: Reason) -> Denial {
        Denial::Refused(self.ticket.map_or_else(lost, |ticket| self.driver.give_up(ticket, reason)))
    }

    async fn wait_for_backend(&mut self, mut decision: Decision) -> Result<(), Denial> {
        loop {
            decision = match decision {
                Decision::Refuse(refusal) => return Err(Denial::Refused(refusal)),
                Decision::Wait(ticket, next) => {
                    (self.ticket, self.queued_at) = (Some(ticket), Some(Instant::now()));
                    self.reservation.iter_mut().for_each(|reservation| reservation.release_slots());
                    let next = next.await.unwrap_or_else(|_| Decision::Refuse(lost()));
                    self.stop_waiting();
                    next
                }
                Decision::Run(grant, backend) => {
                    self.ticket = Some(grant.ticket);
                    if self.lease_slots(&grant, &backend).await? {
                        self.record.dry_run = self.record.dry_run.or(grant.dry_run.map(outcome_of));
                        self.record.backend = Some(backend.clone());
                        self.backend = Some(backend);
                        return Ok(());
                    }
                    self.driver.retry(grant.ticket)
                }
            };
        }
    }

    /// Returns false if other gateways have filled a cap that the request counts against.
    async fn lease_slots(&mut self, grant: &Grant, backend: &str) -> Result<bool, Denial> {
        match &mut self.reservation {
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
        }
        if let Some(reservation) = self.reservation.take() {
            reservation.settle(&self.record.settlement);
        }
    }
}

/// For a request that admission no longer knows.
fn lost() -> Refusal {
    Refusal::forever(Reason::NoBackend)
}

fn outcome_of(dry_run: DryRun) -> Outcome {
    match dry_run {
        DryRun::WouldWait => Outcome::WOULD_QUEUE,
        DryRun::WouldRefuse(reason) => Outcome(reason.code()),
    }
}
