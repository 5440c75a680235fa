//! What is sent and when: a trace's requests, timed and assigned to clients.

mod planned;
mod synthetic;
mod trace;

use std::str::FromStr;

use anteroom_admission::Seconds;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::Exp1;

pub use self::planned::Planned;
use self::planned::mark_shared;
pub use self::synthetic::Kind;
pub use self::trace::{BLOCK_TOKENS, Row, Trace, token_count};
use crate::engine::{Profile, positive};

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

#[derive(Clone, Copy, Debug)]
pub enum Timing {
    /// Poisson arrivals, at this many a second.
    Poisson(f64),
    /// The trace's own times, sped up by this factor.
    Recorded(f64),
}

impl Trace {
    /// The requests a second that give each engine of this server a second of work a second.
    pub fn capacity(&self, profile: &Profile) -> f64 {
        let request = |(row, serial)| Planned::new(row, 0.0, 0, 0, serial);
        let mut requests: Vec<Planned> = self.rows.iter().zip(0..).map(request).collect();
        if profile.prefix_cache {
            mark_shared(&mut requests);
        }
        let work: f64 = requests.iter().map(|request| request.work(profile)).sum();
        (requests.len() * profile.engines()) as f64 / work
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
            let (row, pass) = (&trace.rows[index % count], (index / count) as u64);
            at = match timing {
                Timing::Poisson(rate) => at + self.random.sample::<f64, _>(Exp1) / rate,
                Timing::Recorded(speed) => when.start + (row.at + pass as f64 * period) / speed,
            };
            if at >= when.end || self.requests.len() >= MAX_REQUESTS {
                break;
            }
            let mut left = self.random.random::<f64>() * total;
            let client = shares.iter().position(|share| {
                left -= share;
                left < 0.0
            });
            let (client, salt) = (client.unwrap_or(0), salt.wrapping_add(pass));
            self.requests.push(Planned::new(row, at, client, salt, index as u64));
        }
        self
    }

    /// In order of time.
    pub fn build(mut self) -> Vec<Planned> {
        self.requests.sort_by(|a, b| a.at.total_cmp(&b.at));
        mark_shared(&mut self.requests);
        self.requests
    }
}
