//! Replays traffic through the real admission code and simulated engines, in virtual time.
//! Admission is told only what a proxy would see.

mod aimd;
mod gateway;
mod progress;
mod simulation;

use std::ops::Range;

use anteroom_admission::Seconds;
use anteroom_config::Config;

pub use self::gateway::{config_from, resolve_clients};
pub use self::simulation::Simulation;
use crate::engine::Profile;
use crate::retry::Retry;
use crate::traffic::Client;

#[derive(Clone)]
pub struct Setup {
    /// With none there is no gateway, and each request goes to the server that holds the fewest.
    pub config: Option<Config>,
    /// The index of the pool that the servers stand behind.
    pub pool: usize,
    pub servers: Vec<Profile>,
    /// Client `n` uses gateway `n % gateways`. Gateways share pacing, but not rate limits.
    pub gateways: usize,
    pub clients: Vec<Client>,
    pub streamed: bool,
    pub retry: Retry,
    /// Replaces pacing by a cap that an AIMD limiter moves, by the pool's objectives.
    pub aimd: bool,
    /// Hides prompts' prefixes from admission, which then routes by load alone.
    pub hide_prefixes: bool,
    /// At this time every server's step times are multiplied by this factor.
    pub slowdown: Option<(Seconds, f64)>,
    /// The measured time. The run stops once the requests scheduled before its end have ended.
    pub window: Range<Seconds>,
    pub seed: u64,
}

impl Setup {
    pub fn new(
        config: Option<Config>,
        servers: Vec<Profile>,
        clients: Vec<Client>,
        seed: u64,
    ) -> Self {
        Self {
            config,
            pool: 0,
            gateways: 1,
            servers,
            clients,
            streamed: true,
            retry: Retry::default(),
            aimd: false,
            hide_prefixes: false,
            slowdown: None,
            window: 0.0..f64::INFINITY,
            seed,
        }
    }
}
