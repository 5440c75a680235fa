//! Keeps lower classes out of the way of higher ones that have already left the queue.
//!
//! Each backend's [`Occupancy`] says what every class has on it and has lately needed. From that,
//! [`hold`] decides when a class that yields may start, and `core::preempt` when it must stop.

mod hold;
mod occupancy;
mod tuning;

use anteroom_config::Class;

pub use self::occupancy::PeerClass;
pub(crate) use self::occupancy::{Need, Occupancy};
pub(crate) use self::tuning::POLICY;
use crate::Seconds;
use crate::pool::Objectives;

/// How one class of a pool treats the classes above it.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    /// It starts only in room that higher classes leave.
    pub yields: bool,
    pub is_preemptible: bool,
    /// The strictest inter-token objective of a higher class.
    pub higher_inter_token: Option<Seconds>,
    /// The most prefill of its own that a higher class can wait behind and still be in time.
    pub longest_stall: Seconds,
}

impl Role {
    /// By class. `objectives` are the classes' own, in the same order.
    pub fn of_all(classes: &[Class], objectives: &[Objectives]) -> Vec<Self> {
        let role = |(at, class): (usize, &Class)| {
            let higher = || classes.iter().zip(objectives).take(at);
            let waits = higher().map(|(class, objectives)| {
                class.queue_timeout.seconds().min(objectives.ttft.unwrap_or(f64::INFINITY))
            });
            let (part, least) = POLICY.longest_stall;
            Self {
                yields: at > 0 && (class.best_effort || class.is_preemptible()),
                is_preemptible: at > 0 && class.is_preemptible(),
                higher_inter_token: higher().filter_map(|it| it.1.inter_token).reduce(f64::min),
                longest_stall: (part * waits.fold(f64::INFINITY, f64::min)).max(least),
            }
        };
        classes.iter().enumerate().map(role).collect()
    }
}
