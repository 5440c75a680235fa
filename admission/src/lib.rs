//! Anteroom's decisions: serve a request now, queue it, or refuse it and say when to return.
//!
//! [`Admission`] is a state machine with no I/O and no clock. Its driver (the gateway, or the
//! simulator) reports what happened and when, collects the resulting [`Event`]s, and calls
//! [`Admission::tick`] at [`Admission::next_wake`]. Time must not go backwards.
//!
//! What always holds between calls:
//! - Every live [`Ticket`] is in exactly one queue or on exactly one backend.
//! - A ticket ends once: in an [`Event::Refuse`], or in [`Admission::finish`]. One that has been
//!   resumed has work to pay for, so even after a refusal it lives until `finish`.
//! - If a pool has a waiter that its own caps allow to run, no backend would take it now, or it is
//!   held so as to leave room for a higher class.

mod account;
mod average;
mod backend;
mod bucket;
mod core;
mod estimate;
mod heap;
mod histogram;
mod pacing;
mod peers;
mod pool;
mod prefix;
mod priority;
mod queue;
mod refusal;
mod registry;
mod rehearsal;
mod request;
mod signals;
mod tickets;

pub use self::core::{AccountState, Admission, Ids, Metering, Prediction, TenantState};
pub use account::{BucketLevel, Quota};
pub use backend::Health;
pub use bucket::{Bucket, Rate};
pub use estimate::Shape;
pub use histogram::Histogram;
pub use pacing::{Bottleneck, EngineReport};
pub use peers::{CapScope, PoolSummary, Sharing, Summary};
pub use prefix::Prefix;
pub use priority::PeerClass;
pub use refusal::{Limit, Reason, Refusal};
pub use registry::{BackendId, KeyId, PoolId};
pub use request::{
    Arrival, DryRun, Ending, Event, Grant, Interruption, Payment, Reach, Settlement, Ticket, Usage,
    Verdict,
};
pub use signals::{BackendSignals, ClassSignals, PoolSignals, Signals, Totals};

/// A duration, or an instant counted from any fixed origin.
pub type Seconds = f64;
