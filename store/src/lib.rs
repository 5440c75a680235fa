//! Usage, issued keys and batch jobs, in SQLite or PostgreSQL with one schema.
//!
//! Requests never wait for the [`Store`]. They are charged to the [`Ledger`], in memory, and a gateway
//! exchanges that with the store in the background. Every method is told the time.

/// A query with its parameters bound in order.
macro_rules! sql {
    ($text:expr $(, $parameter:expr)* $(,)?) => {
        sqlx::query::<sqlx::Any>($text)$(.bind($parameter))*
    };
}

mod batches;
mod budget;
mod calendar;
mod database;
mod error;
mod files;
mod keys;
mod ledger;
mod location;
mod report;
mod rows;
mod sweep;
#[cfg(test)]
mod tests;
mod usage;

pub use batches::{Batch, Created, MAX_OPEN_BATCHES, NewBatch, Status};
pub use budget::{Standing, Unit};
pub use calendar::{DAY, Span, Time, now, rfc3339};
pub use database::{Store, timed};
pub use error::{Error, Result};
pub use files::{CHUNK_BYTES, File, Page};
pub use keys::IssuedKey;
pub use ledger::{Ledger, Spent};
pub use report::{Dimension, Query, Report};
pub use rows::{LEASE, NewRow, Row, RowResult};
pub use usage::{Account, Charge, Tally};

/// An id that sorts by the time at which it was made, and cannot be guessed.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:014x}{:016x}", chrono::Utc::now().timestamp_micros(), rand::random::<u64>())
}
