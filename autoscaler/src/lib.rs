//! Replica decisions. It does no I/O and is told the time.
//!
//! A [`Scaler`] says how many replicas one pool needs. The [`allocation::Allocator`] then decides
//! for all pools together how many each gets.

pub mod allocation;
mod forecast;
mod history;
mod learning;
mod merge;
mod scaler;
mod sizing;
#[cfg(test)]
mod tests;

use anteroom_admission::Seconds;

pub use self::forecast::{Demand, Forecast};
pub use self::scaler::{Decision, Fleet, ScaleReason, Scaler};

/// How often [`Scaler::decide`] and [`allocation::Allocator::allocate`] expect to be called.
pub const INTERVAL: Seconds = 1.0;
