//! The GPU admission webhook and the autoscaler.
//!
//! `judge` is the whole decision: pure functions of a pod, the policies and the `inventory`.
//! `cluster` keeps those up to date and holds the little state that is shared, `webhook` puts the
//! question, and `offline` puts it for manifests on disk. `room` asks the same rules how many more
//! pods there could be, for `autoscale`.

mod admin;
mod autoscale;
mod cluster;
mod crd;
mod fetch;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod inventory;
mod judge;
mod mutate;
mod observe;
mod offline;
mod pod;
mod room;
mod rules;
mod server;
mod state;
mod steer;
#[cfg(test)]
mod tests;
mod token;
mod vram;
mod webhook;

pub use autoscale::OwnGateways;
pub use crd::crds;
pub use offline::{Review, review};
pub use server::{Options, run};
pub use token::TokenFile;

/// The decision by itself, for the benchmark.
pub use {
    inventory::{Inventory, Kind},
    judge::{Occasion, World},
    pod::Pod,
};

const GIB: f64 = (1u64 << 30) as f64;

/// A count of GPUs as people write it: `2`, `0.14`.
fn count(gpus: f64) -> f64 {
    (gpus * 100.0).round() / 100.0 + 0.0
}
