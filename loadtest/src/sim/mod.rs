//! Replays traffic through the real admission code and simulated engines, in virtual time.
//! Admission is told only what a proxy would see.

mod aimd;
mod gateway;
mod interruptions;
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

/// How the gateway gets a reply from its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// A stream that can be continued after a cut.
    Resumable,
    /// A stream that cannot, such as guided output.
    Unresumable,
    /// All at once, so that after a cut it starts again.
    Whole,
}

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
    /// By client. Those left out get what the gateway does with plain text.
    pub deliveries: Vec<Delivery>,
    pub retry: Retry,
    /// Replaces pacing by a cap that an AIMD limiter moves, by the pool's objectives.
    pub aimd: bool,
    /// Hides prompts' prefixes from admission, which then routes by load alone.
    pub hide_prefixes: bool,
    /// At this time every server's step times are multiplied by this factor.
    pub slowdown: Option<(Seconds, f64)>,
    /// At this interval the next server in turn drops its requests and restarts.
    pub restart_every: Option<Seconds>,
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
            deliveries: Vec::new(),
            retry: Retry::default(),
            aimd: false,
            hide_prefixes: false,
            slowdown: None,
            restart_every: None,
            window: 0.0..f64::INFINITY,
            seed,
        }
    }
}
