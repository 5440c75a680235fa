//! The gateway: HTTP in and out around the decisions of `anteroom_admission`.
//!
//! `front` takes a request from its connection, and `handler` is its path from there: `inbound`
//! reads it, `desk` admits it, `upstream` sends it, `reply` relays and meters the answer, and
//! `observe` records it.

mod admin;
mod alarm;
mod desk;
mod exchange;
mod forward;
mod front;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handler;
mod hop;
mod inbound;
mod json;
mod lines;
mod marks;
mod observe;
mod plan;
mod process;
mod rejection;
mod reply;
mod sharing;
mod state;
mod tls;
mod upstream;

pub use process::{Addresses, Launch, serve};
pub use state::verify;

/// Settings for a property test that runs the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
