//! The backends: who they are, whether they are well, and connections to them.

mod backend;
mod connections;
mod discovery;
pub mod engine_metrics;
mod fleet;
mod health;
mod probe;
mod wire;

pub use backend::{Backend, Failure, Link};
pub use fleet::{Fleet, Settings};
