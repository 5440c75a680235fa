//! Tools for measuring admission: a simulated engine, and traffic replayed through it in
//! virtual time or against any server over HTTP.

pub mod engine;
pub mod http_load;
pub mod mock;
pub mod report;
pub mod retry;
pub mod scaling;
pub mod score;
pub mod sim;
pub mod suite;
pub mod traffic;

use std::hash::BuildHasher;

/// A hash that is the same in every run, for chaining prefixes.
fn stable_hash(value: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
