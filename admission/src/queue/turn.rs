//! The order of a class's waiters.

use crate::Ticket;
use crate::request::QueueEntry;

/// A place among the waiters of all tenants. The lowest goes first.
pub type Rank = (f64, u64);

/// A waiter's place in its key's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Paused(u64, Ticket),
    NextPart(Ticket),
    New(Ticket),
}

impl Turn {
    pub fn of(ticket: Ticket, entry: &QueueEntry) -> Self {
        match entry.pause {
            Some(_) if entry.is_between_parts => Self::NextPart(ticket),
            Some(pause) => Self::Paused(pause, ticket),
            None => Self::New(ticket),
        }
    }

    /// Its place among all tenants, given its own tenant's `counter`.
    pub fn rank(self, counter: f64) -> Rank {
        match self {
            Self::Paused(pause, _) => (f64::NEG_INFINITY, pause),
            Self::NextPart(ticket) | Self::New(ticket) => (counter, ticket.serial),
        }
    }

    pub fn ticket(self) -> Ticket {
        let (Self::Paused(_, ticket) | Self::NextPart(ticket) | Self::New(ticket)) = self;
        ticket
    }
}
