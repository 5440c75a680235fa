//! The gateway: HTTP in and out around the decisions of `anteroom_admission`.
//!
//! Each folder uses only those after it:
//!
//! - `server`: the process, its listeners, TLS, reloads, draining, the admin port and the store's background work.
//! - `frontend`: HTTP routes, authentication and the batch runner.
//! - `lifecycle`: one request, from its headers to its outcome.
//! - `upstream`: backends, with their discovery, health and connections.
//! - `scheduler`: admission in real time, with the limits that gateways share in Redis.
//! - `telemetry`: metrics, the access log and the dashboard's figures.

mod frontend;
mod lifecycle;
mod scheduler;
mod server;
mod telemetry;
mod upstream;

pub use server::{Addresses, Launch, serve, verify};
#[cfg(feature = "fuzz")]
pub use {frontend::fuzz_batch_input, upstream::fuzz_engine_metrics};
