//! One experiment, and the same experiment at each fixed cap of a sweep.

use std::ops::Range;
use std::path::Path;

use anteroom_admission::Seconds;
use rayon::prelude::*;

use crate::engine::Profile;
use crate::score::{Case, Summary, Yardstick, quantile, sorted};
use crate::sim::{Setup, World, config_from};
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
/// Traffic goes on for this long after the window, so that its last requests are not favoured.
pub const TAIL: Seconds = 20.0;

/// One gateway with that configuration.
pub fn setup(engines: Vec<Profile>) -> Setup {
    let clients = ["a", "b", "c"].map(|name| Client::new(name, 1.0)).into();
    Setup::new(config_from(CONFIG, Path::new("suite")).ok(), engines, clients, 0)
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
    pub window: Range<Seconds>,
    traffic: std::sync::Arc<dyn Fn(u64) -> Vec<Planned> + Send + Sync + 'a>,
}

/// A figure worked out from one run.
pub type Measure<'m> = &'m (dyn Fn(&Yardstick, &[Case]) -> f64 + Sync);

impl<'a> Trial<'a> {
    pub fn new(
        engines: Vec<Profile>,
        window: Range<Seconds>,
        traffic: impl Fn(u64) -> Vec<Planned> + Send + Sync + 'a,
    ) -> Self {
        Self { setup: setup(engines), window, traffic: std::sync::Arc::new(traffic) }
    }

    /// Poisson arrivals at `load` times the engines' capacity, from a cold start.
    pub fn steady(
        trace: &'a Trace,
        engines: Vec<Profile>,
        load: f64,
        window: Range<Seconds>,
    ) -> Self {
        let rate = load * engines.iter().map(|engine| trace.capacity(engine)).sum::<f64>();
        let end = window.end + TAIL;
        Self::new(engines, window, move |seed| {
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

    /// The median over seeds of each measure.
    pub fn medians<const N: usize>(&self, effort: &Effort, measures: [Measure; N]) -> [f64; N] {
        let run = |seed| {
            let (planned, setup) = ((self.traffic)(seed), Setup { seed, ..self.setup.clone() });
            let records = World::new(&setup, &planned).finish();
            let yardstick = Yardstick {
                ttft: TTFT,
                inter_token: INTER_TOKEN,
                profile: setup.engines[0],
                engines: setup.engines.len(),
                window: self.window.clone(),
            };
            let cases = yardstick.cases(&planned, &records);
            measures.map(|measure| measure(&yardstick, &cases))
        };
        let runs: Vec<[f64; N]> = (1..=effort.seeds).into_par_iter().map(run).collect();
        std::array::from_fn(|at| quantile(&sorted(runs.iter().map(|run| run[at])), 0.5))
    }

    /// The median over seeds of figures from the run's summary.
    pub fn figures<const N: usize>(
        &self,
        effort: &Effort,
        picks: [fn(&Summary) -> f64; N],
    ) -> [f64; N] {
        let measures = picks.map(|pick| {
            move |yardstick: &Yardstick, cases: &[Case]| pick(&yardstick.summarize(cases.iter()))
        });
        self.medians(effort, measures.each_ref().map(|measure| measure as Measure))
    }

    pub fn goodput(&self, effort: &Effort) -> f64 {
        self.figures(effort, [|summary| summary.goodput])[0]
    }

    pub fn capped(&self, cap: u32) -> Self {
        self.with_pool(|pool| pool.max_concurrency_per_backend = Some(cap))
    }

    /// The fixed cap with the highest goodput, and that goodput. Goodput has one peak, so every
    /// third cap is tried, and then those around the best.
    pub fn best_cap(&self, effort: &Effort) -> (u32, f64) {
        let best_of = |places: Vec<usize>, so_far: (usize, f64)| {
            let results =
                places.into_par_iter().map(|at| (at, self.capped(effort.caps[at]).goodput(effort)));
            results
                .collect::<Vec<_>>()
                .into_iter()
                .fold(so_far, |best, next| if next.1 > best.1 { next } else { best })
        };
        let rough = best_of((0..effort.caps.len()).step_by(3).collect(), (0, 0.0));
        let around = (0..effort.caps.len()).filter(|at| matches!(at.abs_diff(rough.0), 1 | 2));
        let (at, goodput) = best_of(around.collect(), rough);
        (effort.caps[at], goodput)
    }
}
