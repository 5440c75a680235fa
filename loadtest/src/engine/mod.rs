//! A simulated vLLM server, with no I/O and no clock. The simulator and the mock both run it.

mod blocks;
mod flags;
mod profile;
mod scheduler;
mod server;
mod step_time;
mod table;
#[cfg(test)]
mod tests;

pub use self::flags::{EngineFlags, EngineSpec, positive};
pub use self::profile::{Irregularities, Profile};
pub use self::scheduler::{Counters, Refusal, Request, Scheduler, Token};
pub use self::server::Server;
pub use self::step_time::{Formula, StepTimes};
