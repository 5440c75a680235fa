//! One table under one shape: the runs that measure it.

use std::collections::BTreeMap;

use anteroom_admission::Seconds;
use anteroom_config::Span;
use serde::{Deserialize, Serialize};

use super::Shape;
use crate::engine::Profile;
use crate::score::{Sample, Scorer, Summary};
use crate::suite::trial::{INTER_TOKEN, TAIL, Trial};
use crate::traffic::{Schedule, Timing, Trace};

/// The two loads, as multiples of what the server serves alone.
const LIGHT: f64 = 0.8;
const HEAVY: f64 = 2.0;
/// The objective between tokens is at least this many times a step of 8 sequences.
const OBJECTIVE_IN_STEPS: f64 = 3.0;
/// A window is long enough for this many requests at the server's capacity, within these bounds.
const WINDOW_REQUESTS: f64 = 2000.0;
const WINDOW_SECONDS: (Seconds, Seconds) = (60.0, 600.0);
const LEAST_WARM_UP: Seconds = 30.0;
/// Neighbouring loads and caps in a sweep differ by these factors.
const LOAD_STEP: f64 = 1.08;
const CAP_STEP: f64 = 1.12;
/// The search for what the server serves alone starts from this part of its capacity.
const FIRST_LOAD: f64 = 0.6;
/// Even a server that meets no objective at any load is taken to serve this much.
const LEAST_LOAD: f64 = 0.005;
/// A sweep goes at most this many steps from its start.
const MOST_STEPS: i32 = 60;

pub struct Cell {
    pub table: String,
    pub shape: Shape,
    profile: Profile,
    trace: Trace,
    /// The requests a second that make one second of work a second for each engine.
    capacity: f64,
    inter_token: Span,
    seeds: u64,
}

/// The results that do not depend on pacing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Baselines {
    /// What the server serves alone: its highest goodput with no gateway, at any load.
    pub alone: f64,
    /// Goodput with no gateway under the light load.
    pub direct: f64,
    /// The best fixed cap under the heavy load, and its goodput.
    pub best_cap: u32,
    pub capped: f64,
    /// Goodput with the AIMD limiter under the heavy load.
    pub aimd: f64,
}

/// Goodput with pacing.
#[derive(Clone, Debug)]
pub struct Paced {
    pub light: f64,
    pub light_without_objectives: f64,
    pub heavy: f64,
    /// Under the heavy load, the part of the admitted requests that met both objectives.
    pub attainment: f64,
}

/// Climbs from step 0 to the peak of a function that has one, in strides of 4, 2 and 1. It tries
/// lower steps first, and moves down through zeros, since too much load or too high a cap gives 0.
fn peak(mut function: impl FnMut(i32) -> f64) -> (i32, f64) {
    let mut known = BTreeMap::new();
    let mut value = |step: i32| *known.entry(step).or_insert_with(|| function(step));
    let mut best: i32 = 0;
    for stride in [-4, 4, -2, 2, -1, 1] {
        while (best + stride).abs() <= MOST_STEPS
            && (value(best + stride) > value(best) || (stride == -4 && value(best) == 0.0))
        {
            best += stride;
        }
    }
    (best, value(best))
}

/// The mean number of requests that the server held during the window.
fn concurrency(scorer: &Scorer, samples: &[Sample]) -> f64 {
    let held = |sample: &Sample| Some(sample.record.ended? - sample.record.sent);
    scorer.in_window(samples).filter_map(held).sum::<f64>()
        / (scorer.window.end - scorer.window.start)
}

/// An objective between tokens that suits the engine's speed.
pub fn inter_token_objective(profile: &Profile) -> Span {
    let objective = OBJECTIVE_IN_STEPS * profile.step_times.decode_time(8.0, 1024.0);
    Span::from_millis((1e3 * objective.max(INTER_TOKEN)).round() as u64)
}

impl Cell {
    pub fn new(profile: &Profile, shape: Shape, seeds: u64) -> Self {
        let (profile, trace) = (shape.apply(profile.clone()), shape.traffic().generate(1));
        Self {
            table: profile.name.clone(),
            shape,
            capacity: trace.capacity(&profile),
            inter_token: inter_token_objective(&profile),
            profile,
            trace,
            seeds,
        }
    }

    /// Poisson arrivals at this part of the server's capacity. The warm-up and the tail last as
    /// long as a mean reply may take, and the window at least twice that.
    fn trial(&self, load: f64) -> Trial<'_> {
        let outputs = self.trace.rows.iter().map(|row| f64::from(row.output));
        let reply =
            self.inter_token.seconds() * outputs.sum::<f64>() / self.trace.rows.len() as f64;
        let length = (WINDOW_REQUESTS / self.capacity).clamp(WINDOW_SECONDS.0, WINDOW_SECONDS.1);
        let start = LEAST_WARM_UP.max(reply);
        let window = start..start + length.max(2.0 * reply);
        let (timing, end) = (Timing::Poisson(load * self.capacity), window.end + TAIL.max(reply));
        let traffic =
            move |seed| Schedule::new(seed).add(&self.trace, timing, 0.0..end, &[1.0]).build();
        Trial::new(vec![self.profile.clone()], window, traffic)
            .with(|setup| setup.streamed = self.shape.is_streamed())
            .with_inter_token(self.inter_token)
    }

    pub fn baselines(&self) -> Baselines {
        let direct = |load| self.trial(load).direct();
        // An overloaded server's goodput is only noise, so the climb starts below that.
        let mut halved = std::iter::successors(Some(FIRST_LOAD), |load| Some(load / 2.0));
        let first = halved.find(|&load| load < LEAST_LOAD || direct(load).goodput(1) > load / 2.0);
        let load = |step| first.unwrap_or(LEAST_LOAD) * LOAD_STEP.powi(step);
        let (step, alone) = peak(|step| direct(load(step)).goodput(self.seeds));
        let alone = alone.max(LEAST_LOAD);
        let [first_cap] = direct(load(step)).medians(1, [&concurrency]);
        let cap = |step| (first_cap.max(4.0) * CAP_STEP.powi(step)).ceil() as u32;
        let (heavy, mut by_cap) = (self.trial(HEAVY * alone), BTreeMap::new());
        let (step, capped) = peak(|step| {
            *by_cap.entry(cap(step)).or_insert_with(|| heavy.capped(cap(step)).goodput(self.seeds))
        });
        Baselines {
            alone,
            direct: direct(LIGHT * alone).goodput(self.seeds),
            best_cap: cap(step),
            capped,
            aimd: heavy.with(|setup| setup.aimd = true).goodput(self.seeds),
        }
    }

    pub fn paced(&self, baselines: &Baselines) -> Paced {
        let [light, heavy] = [LIGHT, HEAVY].map(|times| self.trial(times * baselines.alone));
        let [heavy, attainment] =
            heavy.figures(self.seeds, [|run| run.goodput, Summary::attainment]);
        Paced {
            light: light.goodput(self.seeds),
            light_without_objectives: light.without_objectives().goodput(self.seeds),
            heavy,
            attainment,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_finds_the_peak_on_either_side_and_from_beyond_a_collapse() {
        for top in -30..30 {
            let goodput =
                |step: i32| if step > top + 2 { 0.0 } else { 99.0 - f64::from((step - top).abs()) };
            assert_eq!(peak(goodput), (top, 99.0));
        }
    }
}
