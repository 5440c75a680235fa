//! Drives [`Admission`] in real time: one lock, one timer, and a channel to each waiting request.
//! Only this file touches the lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{
    Admission, Arrival, BackendId, BackendSignals, CapScope, Ending, EngineReport, Event, Grant,
    Health, Ids, Interruption, KeyId, Metering, PoolId, PoolSignals, Prediction, Quota, Reason,
    Refusal, Seconds, Settlement, Sharing, Summary, TenantState, Ticket, Verdict,
};
use anteroom_config::{Config, Limits};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

/// Admission's answer to a request.
pub enum Decision {
    /// With the name of the backend, and where to hear if the grant is revoked.
    Run(Grant, Arc<str>, oneshot::Receiver<()>),
    /// With the reason for the wait.
    Wait(Ticket, &'static str, oneshot::Receiver<Decision>),
    Refuse(Refusal),
}

pub struct Driver {
    state: Mutex<State>,
    origin: Instant,
    /// Tells the timer that it must fire sooner than it was set to.
    timer_moved: Notify,
    /// Tells those who read engines' metrics that a request has begun to wait for them.
    pub reports_wanted: Notify,
}

#[derive(Default)]
struct State {
    admission: Admission,
    /// One for each queued request.
    waiters: HashMap<Ticket, oneshot::Sender<Decision>>,
    /// One for each running request that has not been revoked.
    running: HashMap<Ticket, oneshot::Sender<()>>,
    /// The names of the backends that admission may grant.
    backends: HashMap<(PoolId, BackendId), Arc<str>>,
    timer: Option<Seconds>,
}

impl State {
    fn decision(&mut self, verdict: Verdict) -> Decision {
        match verdict {
            Verdict::Run(grant) => match self.backends.get(&(grant.pool, grant.backend)) {
                Some(name) => {
                    let (sender, revocation) = oneshot::channel();
                    self.running.insert(grant.ticket, sender);
                    Decision::Run(grant, name.clone(), revocation)
                }
                None => Decision::Refuse(Refusal::forever(Reason::PoolRemoved)),
            },
            Verdict::Refuse(refusal) => Decision::Refuse(refusal),
            Verdict::Wait(ticket) => {
                let (sender, receiver) = oneshot::channel();
                self.waiters.insert(ticket, sender);
                Decision::Wait(ticket, self.admission.why_waiting(ticket), receiver)
            }
        }
    }
}

impl Default for Driver {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            origin: Instant::now(),
            timer_moved: Notify::new(),
            reports_wanted: Notify::new(),
        }
    }
}

impl Driver {
    /// Runs `change` under the lock, then wakes the requests that it decided on and sets the timer.
    fn with<T>(&self, change: impl FnOnce(&mut State, Seconds) -> T) -> T {
        let mut state = self.state.lock();
        // Read under the lock, so that time never goes backwards for admission.
        let result = change(&mut state, self.uptime());
        while let Some(event) = state.admission.poll_event() {
            let (ticket, verdict) = match event {
                Event::Run(grant) => (grant.ticket, Verdict::Run(grant)),
                Event::Refuse(ticket, refusal) => (ticket, Verdict::Refuse(refusal)),
                Event::Revoke(ticket) => {
                    let _ = state.running.remove(&ticket).map(|permit| permit.send(()));
                    continue;
                }
            };
            if let Some(waiter) = state.waiters.remove(&ticket) {
                // This fails if the client has just left. Its permit then finishes the ticket.
                let _ = waiter.send(state.decision(verdict));
            }
        }
        let wake = state.admission.next_wake();
        if wake.is_some_and(|wake| state.timer.is_none_or(|timer| wake < timer)) {
            state.timer = wake;
            self.timer_moved.notify_one();
        }
        result
    }

    /// Fires admission's timers, for as long as the process lives.
    pub async fn run_timer(&self) {
        loop {
            let wake = self.with(|state, now| {
                state.admission.tick(now);
                state.timer = state.admission.next_wake();
                state.timer
            });
            let wake = wake.and_then(|wake| Duration::try_from_secs_f64(wake).ok());
            // Rounded up, so that the time is not read back as just before the wake.
            match wake.and_then(|wake| {
                self.origin.checked_add(wake.checked_add(Duration::from_micros(1))?)
            }) {
                Some(at) => _ = tokio::time::timeout_at(at, self.timer_moved.notified()).await,
                None => self.timer_moved.notified().await,
            }
        }
    }

    pub fn uptime(&self) -> Seconds {
        self.origin.elapsed().as_secs_f64()
    }
}

/// Requests.
impl Driver {
    pub fn precheck(
        &self,
        key: KeyId,
        class: &str,
        pools: &[PoolId],
        bytes: u64,
    ) -> Option<Refusal> {
        self.with(|state, now| state.admission.precheck(now, key, class, pools, bytes))
    }

    pub fn retry_after_unread(&self, key: KeyId, class: &str, pools: &[PoolId]) -> Seconds {
        self.with(|state, now| state.admission.retry_after_unread(now, key, class, pools))
    }

    pub fn token_estimate(&self, arrival: &Arrival) -> Option<(f64, f64)> {
        self.with(|state, _| state.admission.token_estimate(arrival))
    }

    pub fn quota(&self, key: KeyId) -> Quota {
        self.with(|state, now| state.admission.quota(now, key))
    }

    /// Also returns what is left in the key's buckets.
    pub fn arrive(&self, arrival: Arrival) -> (Decision, Quota) {
        self.with(|state, now| {
            let (key, pool) = (arrival.key, arrival.pool);
            let verdict = state.admission.arrive(now, arrival);
            if !matches!(verdict, Verdict::Refuse(_)) && state.admission.wants_reports(pool) {
                self.reports_wanted.notify_waiters();
            }
            (state.decision(verdict), state.admission.quota(now, key))
        })
    }

    /// Reports a stream's new tokens, if any, and charges for all so far.
    pub fn progress(&self, ticket: Ticket, tokens: u64) -> Metering {
        self.with(|state, now| {
            if tokens > 0 {
                state.admission.progress(now, ticket, tokens);
            }
            state.admission.meter(now, ticket)
        })
    }

    pub fn pin(&self, ticket: Ticket) {
        self.with(|state, now| state.admission.pin(now, ticket));
    }

    pub fn cannot_continue(&self, ticket: Ticket) {
        self.with(|state, now| state.admission.cannot_continue(now, ticket));
    }

    pub fn resume(&self, ticket: Ticket, why: Interruption, kept: u64) -> Decision {
        self.with(|state, now| {
            let verdict = state.admission.resume(now, ticket, why, kept);
            state.decision(verdict)
        })
    }

    pub fn suspend(&self, ticket: Ticket, kept: u64, refusal: Refusal) -> bool {
        self.with(|state, now| state.admission.suspend(now, ticket, kept, refusal))
    }

    pub fn unsuspend(&self, ticket: Ticket) -> Decision {
        self.with(|state, now| {
            let verdict = state.admission.unsuspend(now, ticket);
            state.decision(verdict)
        })
    }

    pub fn overloaded(&self, ticket: Ticket) {
        self.with(|state, now| state.admission.overloaded(now, ticket));
    }

    pub fn retry(&self, ticket: Ticket) -> Decision {
        self.with(|state, now| {
            let verdict = state.admission.retry(now, ticket);
            state.decision(verdict)
        })
    }

    pub fn give_up(&self, ticket: Ticket, reason: Reason) -> Refusal {
        self.with(|state, now| state.admission.give_up(now, ticket, reason))
    }

    /// Reports the last `tokens` of a stream, and ends the request.
    pub fn finish(&self, ticket: Ticket, tokens: u64, ending: Ending) -> Settlement {
        self.with(|state, now| {
            state.waiters.remove(&ticket);
            state.running.remove(&ticket);
            if tokens > 0 {
                state.admission.progress(now, ticket, tokens);
            }
            state.admission.finish(now, ticket, ending)
        })
    }
}

/// Configuration, backends and reports.
impl Driver {
    pub fn configure(&self, config: &Config) -> Ids {
        self.with(|state, now| state.admission.configure(now, config))
    }

    pub fn add_key(&self, origin: &str, name: (&str, &str), limits: Limits) -> Option<KeyId> {
        self.with(|state, now| state.admission.add_key(now, origin, name, limits))
    }

    pub fn remove_keys(&self, origin: &str, names: &[(&str, &str)]) {
        self.with(|state, now| state.admission.remove_keys(now, origin, names));
    }

    pub fn note_backlog(&self, key: KeyId, requests: u64) {
        self.with(|state, _| state.admission.note_backlog(key, requests));
    }

    /// Names are stored under the same lock, so no grant can be for a backend with no name.
    pub fn set_backends(&self, pool: PoolId, names: &[Arc<str>]) -> Vec<BackendId> {
        let owned: Vec<String> = names.iter().map(Arc::to_string).collect();
        self.with(|state, now| {
            let ids = state.admission.set_backends(now, pool, &owned);
            state.backends.retain(|(owner, _), _| *owner != pool);
            state.backends.extend(ids.iter().map(|&id| (pool, id)).zip(names.iter().cloned()));
            ids
        })
    }

    pub fn set_models(&self, pool: PoolId, changes: &[(BackendId, Option<BTreeSet<Arc<str>>>)]) {
        let changes = changes
            .iter()
            .map(|(id, models)| (*id, models.as_ref().map(|it| it.iter().map(|name| &**name))));
        self.with(|state, now| state.admission.set_models(now, pool, changes));
    }

    pub fn time_to_finish(&self) -> Seconds {
        self.with(|state, now| state.admission.time_to_finish(now))
    }

    pub fn draining_pools(&self) -> Vec<(String, Vec<BackendSignals>)> {
        self.with(|state, _| state.admission.draining_pools())
    }

    pub fn set_health(&self, pool: PoolId, backend: BackendId, health: Health) {
        self.with(|state, now| state.admission.set_health(now, pool, backend, health));
    }

    pub fn report(&self, pool: PoolId, backend: BackendId, report: EngineReport) {
        self.with(|state, now| state.admission.report(now, pool, backend, report));
    }

    pub fn wants_reports(&self, pool: PoolId) -> bool {
        self.with(|state, _| state.admission.wants_reports(pool))
    }

    pub fn signals(&self) -> Vec<PoolSignals> {
        self.with(|state, _| state.admission.signals())
    }

    pub fn tenants(&self, also: &dyn Fn(&str) -> bool) -> Vec<TenantState> {
        self.with(|state, now| state.admission.tenants(now, also))
    }

    pub fn predictions(&self) -> Vec<Prediction> {
        self.with(|state, _| state.admission.predictions())
    }
}

/// Other gateways.
impl Driver {
    pub fn sharing(&self) -> Sharing {
        self.with(|state, _| state.admission.sharing())
    }

    pub fn set_sharing(&self, sharing: Sharing) {
        self.with(|state, now| state.admission.set_sharing(now, sharing));
    }

    pub fn sync_buckets(&self, key: KeyId, quotas: [Quota; 2]) {
        self.with(|state, now| state.admission.sync_buckets(now, key, quotas));
    }

    pub fn set_free_slots(&self, scope: CapScope, slots: Option<u32>) {
        self.with(|state, now| state.admission.set_free_slots(now, scope, slots));
    }

    pub fn summarize(&self) -> Summary {
        self.with(|state, now| state.admission.summarize(now))
    }

    pub fn apply_summaries(&self, own: &Summary, others: &[Summary]) {
        self.with(|state, now| state.admission.apply_summaries(now, own, others));
    }
}
