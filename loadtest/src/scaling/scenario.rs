//! The traffic that autoscalers are compared on.

use anteroom_admission::Seconds;
use anteroom_config::Span;
use anyhow::ensure;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::engine::Profile;
use crate::matrix::inter_token_objective;
use crate::sim::Setup;
use crate::suite::trial::Trial;
use crate::traffic::{MAX_REQUESTS, Planned, Row, Schedule, Timing, Trace};

/// The replicas that the busiest minute needs.
pub const PEAK: u32 = 8;
const MINUTE: usize = 60;
const RAMP_FLOOR: f64 = 0.2;
/// A load that changes is constant for this long at a time.
const STEP: Seconds = 10.0;
/// Of a longer trace, only this much is played.
const LONGEST: Seconds = 7200.0;

/// A kind of server, measured on one trace.
#[derive(Clone)]
pub struct Engine {
    pub profile: Profile,
    pub inter_token: Span,
    /// The work a second that one replica does within the objectives, when it is overloaded, and
    /// the requests a second that make that work.
    capacity: f64,
    rate: f64,
    /// One gateway with those objectives, before one replica.
    setup: Setup,
}

impl Engine {
    pub fn new(profile: Profile, trace: &Trace) -> Self {
        let inter_token = inter_token_objective(&profile);
        let trial = Trial::steady(trace, vec![profile.clone()], 2.0, 30.0..330.0)
            .with_inter_token(inter_token);
        let capacity = trial.goodput(1);
        // With no cache, routing by prefix gains nothing and would take half of a run's time.
        let hide_prefixes = !profile.prefix_cache;
        let setup = Setup { window: 0.0..f64::INFINITY, hide_prefixes, ..trial.setup };
        Self { rate: capacity * trace.capacity(&profile), profile, inter_token, capacity, setup }
    }

    /// For the minute that begins at each second, the replicas that its requests need.
    fn need(
        &self,
        requests: impl Iterator<Item = (Seconds, u32, u32)>,
        length: Seconds,
    ) -> Vec<f64> {
        let mut work = vec![0.0; (length.ceil() as usize).max(MINUTE)];
        for (at, prompt, output) in requests {
            if let Some(sum) = work.get_mut(at as usize) {
                *sum += self.profile.prefill_work(prompt, 0)
                    + self.profile.decode_work(prompt, 0..output);
            }
        }
        let mean = |minute: &[f64]| minute.iter().sum::<f64>() / MINUTE as f64;
        work.windows(MINUTE).map(|minute| mean(minute) / self.capacity).collect()
    }
}

pub struct Scenario {
    pub name: String,
    pub engine: Engine,
    pub length: Seconds,
    pub planned: Vec<Planned>,
    /// The replicas needed by the minute that begins at each second.
    pub need: Vec<f64>,
}

impl Scenario {
    fn new(name: String, length: Seconds, planned: Vec<Planned>, engine: &Engine) -> Self {
        let requests = planned.iter().map(|one| (one.at, one.prompt, one.output));
        Self { name, length, need: engine.need(requests, length), planned, engine: engine.clone() }
    }

    /// The trace at its own timing, scaled up until its busiest minute needs [`PEAK`] replicas.
    /// Each request's copies come within a second of it.
    pub fn recorded(trace: &Trace, engine: &Engine) -> anyhow::Result<Self> {
        let length = (trace.span() + 1.0).ceil().min(LONGEST);
        let rows = trace.rows.iter().filter(|row| row.at < length);
        let own = engine.need(rows.clone().map(|row| (row.at, row.prompt, row.output)), length);
        let copies = f64::from(PEAK) / own.into_iter().fold(0.0, f64::max);
        ensure!(
            (1.0..MAX_REQUESTS as f64).contains(&(copies * rows.clone().count() as f64)),
            "{}: its requests are too small or too large to be scaled to {PEAK} replicas",
            trace.name
        );
        let (mut random, mut scaled) = (StdRng::seed_from_u64(1), Vec::new());
        for row in rows {
            for _ in 0..(copies + random.random::<f64>()) as u64 {
                scaled.push(Row { at: row.at + random.random::<f64>(), ..row.clone() });
            }
        }
        scaled.sort_by(|a, b| a.at.total_cmp(&b.at));
        let scaled = Trace { name: trace.name.clone(), rows: scaled };
        let planned =
            Schedule::new(1).add(&scaled, Timing::Recorded(1.0), 0.0..length, &[1.0]).build();
        Ok(Self::new(scaled.name, length, planned, engine))
    }

    /// The trace's requests, at the rate that fills `load(part)` replicas when that part of
    /// `length` has passed.
    pub fn shaped(
        trace: &Trace,
        engine: &Engine,
        length: Seconds,
        seed: u64,
        load: impl Fn(f64) -> f64,
    ) -> Self {
        let steps = (0..(length / STEP) as u32).map(|step| f64::from(step) * STEP);
        let schedule = steps.fold(Schedule::new(seed), |schedule, at| {
            let rate = engine.rate * load((at + STEP / 2.0) / length);
            schedule.add(trace, Timing::Poisson(rate), at..at + STEP, &[1.0])
        });
        Self::new(trace.name.clone(), length, schedule.build(), engine)
    }

    /// A load that rises from a fifth of what [`PEAK`] replicas can do to all of it, and falls
    /// back, in `each_way` each.
    pub fn ramp(trace: &Trace, engine: &Engine, each_way: Seconds, seed: u64) -> Self {
        let height = |part: f64| 1.0 - (2.0 * part - 1.0).abs();
        let load = |part| f64::from(PEAK) * (RAMP_FLOOR + (1.0 - RAMP_FLOOR) * height(part));
        Self { name: "ramp".to_owned(), ..Self::shaped(trace, engine, 2.0 * each_way, seed, load) }
    }

    pub fn first_need(&self) -> u32 {
        (self.need[0].ceil() as u32).max(1)
    }

    pub fn setup(&self, replicas: u32) -> Setup {
        Setup {
            servers: vec![self.engine.profile.clone(); replicas as usize],
            ..self.engine.setup.clone()
        }
    }
}
