//! The state machine. Each file adds one part of its behaviour.

mod added;
mod arrive;
mod dispatch;
mod dry_run;
mod finish;
mod forecast;
mod light;
mod overdraft;
mod passing;
mod preempt;
mod reconfigure;
mod report;
mod resume;
mod share;
mod share_classes;
mod stall;
mod victims;

use std::collections::VecDeque;

use anteroom_config::Class;
use slab::Slab;

pub use self::overdraft::Metering;
pub use self::reconfigure::Ids;
pub use self::report::{AccountState, Prediction, TenantState};
use crate::account::Accounts;
use crate::heap::Heap;
use crate::pool::Pool;
use crate::registry::Registry;
use crate::rehearsal::Rehearsal;
use crate::request::Request;
use crate::{Event, Seconds, Sharing, Ticket};

#[derive(Default)]
pub struct Admission {
    dry_run: bool,
    rehearsal: Rehearsal,
    sharing: Sharing,
    /// When the last summary was made.
    summarized: Seconds,
    classes: Vec<Class>,
    accounts: Accounts,
    pools: Registry<Pool>,
    /// Bounded by the pools' queues and by what their backends run.
    requests: Slab<Request>,
    next_serial: u64,
    /// How many legs have ended before their request did.
    pauses: u64,
    /// Of waiting requests, by slot.
    deadlines: Heap<Seconds>,
    /// When backends that run several classes are next checked.
    review_at: Option<Seconds>,
    /// At most two per request.
    events: VecDeque<Event>,
    /// The time of the latest call, and the end of the latest stall of the gateway itself.
    last_called: Seconds,
    last_stall: Option<Seconds>,
}

impl Admission {
    /// Call after every other method, until it returns `None`.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When [`tick`](Self::tick) is next needed, if nothing else happens first.
    pub fn next_wake(&self) -> Option<Seconds> {
        let heartbeat = (!self.requests.is_empty()).then_some(self.last_called + stall::HEARTBEAT);
        let planned = self.next_decision().into_iter().chain(self.review_at);
        heartbeat.map(|heartbeat| planned.fold(heartbeat, f64::min))
    }

    /// When a waiter's deadline passes or a gate may open.
    fn next_decision(&self) -> Option<Seconds> {
        let deadline = self.deadlines.first()?.0;
        Some(self.pools.listed().filter_map(|(_, pool)| pool.wake_at).fold(deadline, f64::min))
    }

    fn request(&self, ticket: Ticket) -> Option<&Request> {
        self.requests.get(ticket.slot).filter(|request| request.serial == ticket.serial)
    }

    fn ticket(&self, slot: usize) -> Ticket {
        Ticket { serial: self.requests[slot].serial, slot }
    }

    fn class_index(&self, name: &str) -> usize {
        let lowest = self.classes.len().saturating_sub(1);
        self.classes.iter().position(|class| class.name == name).unwrap_or(lowest)
    }
}
