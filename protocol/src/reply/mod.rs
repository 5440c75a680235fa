//! Counting the tokens of a reply as it passes.

mod events;
mod scanner;
mod template;
mod usage;

pub use events::{EventMeter, StreamError};
pub use scanner::UsageScanner;
pub use usage::Usage;
