//! A setup and its traffic, run once for each seed.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anteroom_admission::Seconds;
use anteroom_config::Span;
use rayon::prelude::*;

use crate::engine::Profile;
use crate::score::{Sample, Scorer, Summary, quantile, samples, sorted};
use crate::sim::{Setup, Simulation, config_from};
use crate::traffic::{Client, Planned, Schedule, Timing, Trace};

pub const TTFT: Seconds = 3.0;
pub const INTER_TOKEN: Seconds = 0.05;
/// The objectives above, with one class that waits 2 s.
const CONFIG: &str = "
classes: [{name: standard, queue_timeout: 2s}]
pools: [{name: pool, backends: ['http://engine'], objectives: {ttft: 3s, inter_token: 50ms}}]
tenants:
  - {name: a, keys: [{name: a, env: A}]}
  - {name: b, keys: [{name: b, env: B}]}
  - {name: c, keys: [{name: c, env: C}]}
";
/// What `serve --backend` runs with: default classes and no objectives.
const DEFAULT_CONFIG: &str = "
pools: [{name: pool, backends: ['http://engine']}]
tenants: [{name: a, keys: [{name: a, env: A}]}]
";
/// Traffic goes on for this long after the window, so that its last requests are not favoured.
pub const TAIL: Seconds = 20.0;

/// One gateway with [`CONFIG`].
pub fn setup(servers: Vec<Profile>) -> Setup {
    let clients = ["a", "b", "c"].map(|name| Client::new(name, 1.0)).into();
    Setup::new(config_from(CONFIG, Path::new("suite")).ok(), servers, clients, 0)
}

/// How thoroughly to measure.
#[derive(Clone, Debug)]
pub struct Effort {
    pub seeds: u64,
    /// The length of a steady run's window.
    pub seconds: Seconds,
    /// The length of the window after a start or a change.
    pub seconds_after_change: Seconds,
    pub caps: Vec<u32>,
}

impl Effort {
    pub fn full() -> Self {
        let caps = [
            2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128,
            144, 160, 176, 192, 224, 256, 320, 384, 512,
        ];
        Self { seeds: 5, seconds: 600.0, seconds_after_change: 60.0, caps: caps.into() }
    }

    pub fn quick() -> Self {
        Self {
            seeds: 3,
            seconds: 200.0,
            // With fewer seeds, a minute holds too few long requests to judge by.
            seconds_after_change: 200.0,
            caps: vec![4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256],
        }
    }
}

#[derive(Clone)]
pub struct Trial<'a> {
    pub setup: Setup,
    /// The objective between tokens that its runs are judged by.
    inter_token: Seconds,
    /// Makes the requests for a seed.
    traffic: Arc<dyn Fn(u64) -> Vec<Planned> + Send + Sync + 'a>,
}

/// A figure worked out from one run.
pub type Measure<'m> = &'m (dyn Fn(&Scorer, &[Sample]) -> f64 + Sync);

impl<'a> Trial<'a> {
    pub fn new(
        servers: Vec<Profile>,
        window: Range<Seconds>,
        traffic: impl Fn(u64) -> Vec<Planned> + Send + Sync + 'a,
    ) -> Self {
        let setup = Setup { window, ..setup(servers) };
        Self { setup, inter_token: INTER_TOKEN, traffic: Arc::new(traffic) }
    }

    /// Poisson arrivals at `load` times the servers' capacity, from a cold start.
    pub fn steady(
        trace: &'a Trace,
        servers: Vec<Profile>,
        load: f64,
        window: Range<Seconds>,
    ) -> Self {
        let rate = load * servers.iter().map(|server| trace.capacity(server)).sum::<f64>();
        let end = window.end + TAIL;
        Self::new(servers, window, move |seed| {
            Schedule::new(seed).add(trace, Timing::Poisson(rate), 0.0..end, &[1.0]).build()
        })
    }

    pub fn with(&self, change: impl FnOnce(&mut Setup)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.setup);
        changed
    }

    pub fn with_pool(&self, change: impl FnOnce(&mut anteroom_config::Pool)) -> Self {
        self.with(|setup| setup.config.as_mut().map_or((), |config| change(&mut config.pools[0])))
    }

    /// Gives the gateway another objective between tokens, and judges by that.
    pub fn with_inter_token(&self, objective: Span) -> Self {
        let changed = self.with_pool(|pool| pool.objectives.inter_token = Some(objective));
        Self { inter_token: objective.seconds(), ..changed }
    }

    /// With an unconfigured gateway. The runs are still judged by the objectives.
    pub fn without_objectives(&self) -> Self {
        self.with(|setup| setup.config = config_from(DEFAULT_CONFIG, Path::new("suite")).ok())
    }

    /// With no gateway.
    pub fn direct(&self) -> Self {
        self.with(|setup| setup.config = None)
    }

    pub fn capped(&self, cap: u32) -> Self {
        self.with_pool(|pool| pool.max_concurrency_per_backend = Some(cap))
    }

    /// What `measure` takes from the run of each seed.
    pub fn runs<T: Send>(
        &self,
        seeds: u64,
        measure: impl Fn(&Scorer, &[Sample]) -> T + Sync,
    ) -> Vec<T> {
        let run = |seed| {
            let (planned, setup) = ((self.traffic)(seed), Setup { seed, ..self.setup.clone() });
            let records = Simulation::new(&setup, &planned).finish();
            let scorer = Scorer {
                ttft: TTFT,
                inter_token: self.inter_token,
                profile: setup.servers[0].clone(),
                servers: setup.servers.len(),
                window: setup.window,
            };
            measure(&scorer, &samples(&planned, &records))
        };
        (1..=seeds).into_par_iter().map(run).collect()
    }

    /// The median over seeds of each figure that `measure` takes from a run.
    pub fn median_by<const N: usize>(
        &self,
        seeds: u64,
        measure: impl Fn(&Scorer, &[Sample]) -> [f64; N] + Sync,
    ) -> [f64; N] {
        let runs = self.runs(seeds, measure);
        std::array::from_fn(|at| quantile(&sorted(runs.iter().map(|run| run[at])), 0.5))
    }

    /// The median over seeds of each measure.
    pub fn medians<const N: usize>(&self, seeds: u64, measures: [Measure; N]) -> [f64; N] {
        self.median_by(seeds, |scorer, samples| measures.map(|measure| measure(scorer, samples)))
    }

    /// The median over seeds of figures from the run's summary.
    pub fn figures<const N: usize>(&self, seeds: u64, picks: [fn(&Summary) -> f64; N]) -> [f64; N] {
        self.median_by(seeds, |scorer, samples| {
            let summary = scorer.summarize(samples.iter());
            picks.map(|pick| pick(&summary))
        })
    }

    pub fn goodput(&self, seeds: u64) -> f64 {
        self.figures(seeds, [|summary| summary.goodput])[0]
    }

    /// The fixed cap with the highest goodput, and that goodput. Goodput has one peak, so every
    /// third cap is tried, and then those around the best.
    pub fn best_cap(&self, effort: &Effort) -> (u32, f64) {
        let best_of = |places: Vec<usize>, so_far: (usize, f64)| {
            let goodput = |at: usize| (at, self.capped(effort.caps[at]).goodput(effort.seeds));
            let results: Vec<_> = places.into_par_iter().map(goodput).collect();
            results.into_iter().fold(so_far, |best, next| if next.1 > best.1 { next } else { best })
        };
        let rough = best_of((0..effort.caps.len()).step_by(3).collect(), (0, 0.0));
        let around = (0..effort.caps.len()).filter(|at| matches!(at.abs_diff(rough.0), 1 | 2));
        let (at, goodput) = best_of(around.collect(), rough);
        (effort.caps[at], goodput)
    }
}
