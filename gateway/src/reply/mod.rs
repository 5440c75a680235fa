//! Relaying a backend's reply to the client, and counting its tokens on the way.

pub mod events;
pub mod headers;
mod mould;
mod relay;
pub mod skim;
mod usage;

pub use relay::{Relay, Reply};
