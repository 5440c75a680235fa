//! Drives [`Admission`] in real time: one lock, one timer, and a channel to each waiter.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_admission::{
    Admission, Arrival, BackendId, Ending, Grant, PoolId, Quota, Reason, Refusal, Seconds,
    Settlement, Ticket, Verdict,
};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::upstream::Backend;

/// Where a request stands.
pub enum Turn {
    Go(Grant, Arc<Backend>),
    Wait(Ticket, oneshot::Receiver<Turn>),
    Refused(Refusal),
}

impl Turn {
    pub fn ticket(&self) -> Option<Ticket> {
        match self {
            Self::Go(grant, _) => Some(grant.ticket),
            Self::Wait(ticket, _) => Some(*ticket),
            Self::Refused(_) => None,
        }
    }
}

pub struct Desk {
    state: Mutex<State>,
    origin: Instant,
    earlier: Notify,
}

#[derive(Default)]
struct State {
    admission: Admission,
    /// One for each queued request.
    waiters: HashMap<Ticket, oneshot::Sender<Turn>>,
    /// The backends that admission may grant.
    backends: HashMap<(PoolId, BackendId), Arc<Backend>>,
    /// When the timer will fire.
    armed: Option<Seconds>,
}

impl State {
    fn turn(&mut self, verdict: Verdict) -> Turn {
        match verdict {
            Verdict::Run(grant) => match self.backends.get(&(grant.pool, grant.backend)) {
                Some(backend) => Turn::Go(grant, backend.clone()),
                None => Turn::Refused(Refusal::forever(Reason::PoolRemoved)),
            },
            Verdict::Refuse(refusal) => Turn::Refused(refusal),
            Verdict::Wait(ticket) => {
                let (call, called) = oneshot::channel();
                self.waiters.insert(ticket, call);
                Turn::Wait(ticket, called)
            }
        }
    }
}

impl Default for Desk {
    fn default() -> Self {
        Self { state: Mutex::default(), origin: Instant::now(), earlier: Notify::new() }
    }
}

impl Desk {
    fn with<T>(&self, work: impl FnOnce(&mut State, Seconds) -> T) -> T {
        let mut state = self.state.lock();
        // Read under the lock, so that time never goes backwards for admission.
        let result = work(&mut state, self.origin.elapsed().as_secs_f64());
        while let Some(event) = state.admission.poll_event() {
            let (ticket, verdict) = event.into();
            if let Some(call) = state.waiters.remove(&ticket) {
                // If the client has just left, its exchange is about to finish the ticket.
                let _ = call.send(state.turn(verdict));
            }
        }
        let wake = state.admission.next_wake();
        if wake.is_some_and(|wake| state.armed.is_none_or(|armed| wake < armed)) {
            state.armed = wake;
            self.earlier.notify_one();
        }
        result
    }

    /// Calls admission with the time, and acts on whatever follows.
    pub fn decide<T>(&self, work: impl FnOnce(&mut Admission, Seconds) -> T) -> T {
        self.with(|state, now| work(&mut state.admission, now))
    }

    pub fn arrive(&self, arrival: Arrival) -> (Turn, Quota) {
        self.with(|state, now| {
            let key = arrival.key;
            let verdict = state.admission.arrive(now, arrival);
            (state.turn(verdict), state.admission.quota(now, key))
        })
    }

    pub fn retry(&self, ticket: Ticket) -> Turn {
        self.with(|state, now| {
            let verdict = state.admission.retry(now, ticket);
            state.turn(verdict)
        })
    }

    pub fn finish(&self, ticket: Ticket, ending: Ending) -> Settlement {
        self.with(|state, now| {
            state.waiters.remove(&ticket);
            state.admission.finish(now, ticket, ending)
        })
    }

    /// Makes these the pool's backends. It happens under one lock, so no grant can name a
    /// backend that is not yet known.
    pub fn set_backends(&self, pool: PoolId, backends: &[Arc<Backend>]) {
        let names: Vec<String> = backends.iter().map(|backend| backend.name.to_string()).collect();
        self.with(|state, now| {
            state.backends.retain(|(owner, _), _| *owner != pool);
            for (id, backend) in
                state.admission.set_backends(now, pool, &names).into_iter().zip(backends)
            {
                backend.attach(id);
                state.backends.insert((pool, id), backend.clone());
            }
        });
    }

    /// Fires admission's timers, for as long as the process lives.
    pub async fn keep_time(&self) {
        loop {
            let wake = self.with(|state, now| {
                state.admission.tick(now);
                state.armed = state.admission.next_wake();
                state.armed
            });
            match wake
                .and_then(|wake| self.origin.checked_add(Duration::try_from_secs_f64(wake).ok()?))
            {
                Some(at) => _ = tokio::time::timeout_at(at.into(), self.earlier.notified()).await,
                None => self.earlier.notified().await,
            }
        }
    }
}
