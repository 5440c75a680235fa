//! OpenAI's Files and Batch API: the deep end of the queue.
//!
//! - `files` and `jobs` answer the routes.
//! - `runner` watches the store for unfinished batches, and gives each a `lane`.
//! - A lane has the batch's `input` read into rows, claims rows, and keeps a few of them in the queue.
//! - Before a row joins the queue, it takes a part of its `budgets` and of the gateway's `capacity`.
//! - `row` takes one through the lifecycle, again and again until it has an answer.
//! - `backlog` tells the autoscaler of rows that would miss their window.

mod backlog;
mod budgets;
mod capacity;
pub mod files;
mod input;
pub mod jobs;
mod lane;
mod row;
mod runner;

#[cfg(feature = "fuzz")]
pub use self::input::fuzz_batch_input;
pub use self::runner::Runner;
use super::Tables;

/// A batch that has begun goes on until its tenant's files hold this many times their bound.
const RESULTS_MARGIN: u64 = 2;

/// The most that one tenant's files may hold.
fn storage_bound(tables: &Tables) -> u64 {
    tables.routing.config.store.as_ref().map_or(0, |store| store.max_bytes_per_tenant.0)
}
