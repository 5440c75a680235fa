//! What is sent and when: a trace's requests, timed and assigned to clients.

mod synthetic;
mod trace;

use std::str::FromStr;
use std::sync::Arc;

use anteroom_admission::Seconds;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::Exp1;

pub use self::synthetic::Kind;
pub use self::trace::{BLOCK_TOKENS, Row, Trace};
use crate::engine::{Profile, positive};
use crate::stable_hash;

/// Bounds the memory of one run at a few gigabytes.
pub const MAX_REQUESTS: usize = 10_000_000;

/// One source of requests.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub tenant: String,
    pub class: Option<String>,
    /// Its part of the traffic, relative to the others'.
    pub share: f64,
    /// Over HTTP: the environment variable with its API key, and its own gateway if it has one.
    pub key_env: Option<String>,
    pub url: Option<String>,
}

impl Client {
    pub fn new(tenant: &str, share: f64) -> Self {
        Self { tenant: tenant.to_owned(), class: None, share, key_env: None, url: None }
    }

    pub fn label(&self) -> String {
        self.class
            .as_ref()
            .map_or(self.tenant.clone(), |class| format!("{} ({class})", self.tenant))
    }
}

impl FromStr for Client {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().filter(|name| !name.is_empty() && !name.contains('='));
        let mut client = Self::new(
            name.ok_or("start with the tenant's name, as in acme,class=batch,share=3")?,
            1.0,
        );
        for part in parts {
            match part.split_once('=') {
                Some(("class", class)) => client.class = Some(class.to_owned()),
                Some(("share", share)) => client.share = positive(share)?,
                Some(("key-env", name)) => client.key_env = Some(name.to_owned()),
                Some(("url", url)) => client.url = Some(url.to_owned()),
                _ => return Err(format!("`{part}` is none of class=, share=, key-env= and url=")),
            }
        }
        Ok(client)
    }
}

#[derive(Clone, Debug)]
pub struct Planned {
    pub at: Seconds,
    pub prompt: u32,
    pub output: u32,
    /// An index into the run's clients.
    pub client: usize,
    blocks: Arc<[u64]>,
    /// Sets apart the prompts of each pass through the trace, and those that share nothing.
    lap: u64,
    serial: u64,
}

impl Planned {
    /// For each `BLOCK_TOKENS` of the prompt, a hash of that block and all before it.
    pub fn chain(&self) -> Vec<u64> {
        let ids = (0..self.prompt.div_ceil(BLOCK_TOKENS) as usize)
            .map(|at| self.blocks.get(at).ok_or(self.serial));
        let hashes = ids.scan(self.lap, |hash, id| {
            *hash = stable_hash((*hash, id));
            Some(*hash)
        });
        hashes.collect()
    }

    pub fn shares_prefixes(&self) -> bool {
        !self.blocks.is_empty()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Timing {
    /// Poisson arrivals, at this many a second.
    Poisson(f64),
    /// The trace's own times, sped up by this factor.
    Recorded(f64),
}

impl Trace {
    /// The requests a second that make one second of work a second for this engine.
    pub fn capacity(&self, profile: &Profile) -> f64 {
        self.rows.len() as f64
            / self.rows.iter().map(|row| profile.work(row.prompt, row.output)).sum::<f64>()
    }

    pub fn span(&self) -> Seconds {
        self.rows.last().map_or(0.0, |row| row.at)
    }
}

/// Builds up a schedule from one or more stretches of traffic.
pub struct Schedule {
    random: StdRng,
    requests: Vec<Planned>,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), requests: Vec::new() }
    }

    /// Adds traffic during `when`, going round the trace as often as that takes. Each request
    /// goes to a client chosen by `shares`.
    pub fn add(
        mut self,
        trace: &Trace,
        timing: Timing,
        when: std::ops::Range<Seconds>,
        shares: &[f64],
    ) -> Self {
        let count = trace.rows.len();
        let first =
            if let Timing::Poisson(_) = timing { self.random.random_range(0..count) } else { 0 };
        let period = (trace.span() * (1.0 + 1.0 / count as f64)).max(1.0);
        let (salt, total, mut at) =
            (self.random.random::<u64>(), shares.iter().sum::<f64>(), when.start);
        for index in first.. {
            let (row, lap) = (&trace.rows[index % count], (index / count) as u64);
            at = match timing {
                Timing::Poisson(rate) => at + self.random.sample::<f64, _>(Exp1) / rate,
                Timing::Recorded(speed) => when.start + (row.at + lap as f64 * period) / speed,
            };
            if at >= when.end || self.requests.len() >= MAX_REQUESTS {
                break;
            }
            let mut left = self.random.random::<f64>() * total;
            let client = shares.iter().position(|share| {
                left -= share;
                left < 0.0
            });
            self.requests.push(Planned {
                at,
                prompt: row.prompt,
                output: row.output,
                client: client.unwrap_or(0),
                blocks: row.blocks.clone(),
                lap: salt.wrapping_add(lap),
                serial: index as u64,
            });
        }
        self
    }

    /// In order of time.
    pub fn build(mut self) -> Vec<Planned> {
        self.requests.sort_by(|a, b| a.at.total_cmp(&b.at));
        self.requests
    }
}
