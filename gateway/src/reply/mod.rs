//! Relaying a backend's reply to the client, and counting its tokens on the way.

mod events;
pub mod headers;
mod relay;
mod skim;
mod usage;

pub use relay::{Relay, Reply};
