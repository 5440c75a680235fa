//! Replays traffic through the real admission code and simulated engines, in virtual time.
//! Admission is told only what a proxy would see.

mod agenda;
mod gateway;
mod world;

use anteroom_admission::Seconds;
use anteroom_config::Config;

pub use self::gateway::{config_from, settle_clients};
pub use self::world::World;
use crate::engine::Profile;
use crate::retry::Retry;
use crate::traffic::Client;

#[derive(Clone, Debug)]
pub struct Setup {
    /// With none, each request goes straight to the engine that has the fewest.
    pub config: Option<Config>,
    /// The pool that the engines stand behind.
    pub pool: usize,
    pub engines: Vec<Profile>,
    /// Clients take them in turn. They share pacing, but not limits.
    pub gateways: usize,
    pub clients: Vec<Client>,
    pub streamed: bool,
    pub retry: Retry,
    /// Hides prompts' prefixes from admission, which then routes by load alone.
    pub hide_prefixes: bool,
    /// At this time every engine's costs are multiplied by this factor.
    pub slowdown: Option<(Seconds, f64)>,
    pub seed: u64,
}

impl Setup {
    pub fn new(
        config: Option<Config>,
        engines: Vec<Profile>,
        clients: Vec<Client>,
        seed: u64,
    ) -> Self {
        Self {
            config,
            pool: 0,
            gateways: 1,
            engines,
            clients,
            streamed: true,
            retry: Retry::default(),
            hide_prefixes: false,
            slowdown: None,
            seed,
        }
    }
}
