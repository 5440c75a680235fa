//! Reading a reply as it passes.

mod events;
mod framer;
mod scanner;
mod status;
mod template;
mod usage;

pub use events::{EventMeter, StreamError, says_overloaded};
pub use framer::{EventFramer, Framed, MAX_EVENT, data_of, events};
pub use scanner::UsageScanner;
pub use status::{Status, error_message, is_aborted};
pub use template::EventTemplate;
pub use usage::Usage;
