//! Reading a reply as it passes.

mod editor;
mod events;
mod framer;
mod scanner;
mod status;
mod template;
mod trail;
mod unreported;
mod usage;

pub use editor::{Edits, ReplyEditor};
pub use events::{EventMeter, StreamError};
pub use framer::{EventFramer, Framed, MAX_EVENT, data_of, events};
pub use scanner::UsageScanner;
pub use status::{Status, error_message, fault_of};
pub use template::EventTemplate;
pub use trail::ResponseTrail;
pub use unreported::{Uncounted, usage_of_route};
pub use usage::Usage;
