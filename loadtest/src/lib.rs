//! Tools for measuring admission: a simulated engine, and traffic replayed through it in
//! virtual time or against any server over HTTP.

mod csv_file;
pub mod engine;
mod event_queue;
pub mod http_load;
pub mod matrix;
pub mod mock;
pub mod priority;
pub mod real_run;
pub mod report;
pub mod retry;
pub mod scaling;
pub mod score;
pub mod sim;
pub mod suite;
pub mod traffic;

use std::hash::BuildHasher;

/// The words of generated prompts and replies. Each is four bytes, and one token under common
/// tokenizers.
const WORDS: [&str; 32] = [
    " the", " and", " for", " are", " but", " not", " you", " all", " any", " can", " had", " her",
    " was", " one", " our", " out", " day", " get", " has", " him", " his", " how", " man", " new",
    " now", " old", " see", " two", " way", " who", " its", " use",
];

/// A hash that is the same in every run.
fn stable_hash(value: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
