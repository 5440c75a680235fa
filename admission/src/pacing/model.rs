//! What an engine's steps cost, learned from timings.
//!
//! Any stretch of an engine's time is the sum of five parts: a base per step, prefill per new
//! token, prefill per token that we believe cached, and per step a cost for each sequence and
//! for each token of context. A Kalman filter tracks the logarithms of the five prices. That
//! keeps them positive and makes it as quick on a CPU as on a B200. Most of the drift it allows
//! is common to all five, so a change of speed is followed within a second or so, while their
//! proportions, which steady traffic reveals little of, are kept.

use std::array::from_fn;
use std::ops::Sub;

use crate::Seconds;

const PARTS: usize = 5;
type Vector = [f64; PARTS];

/// Round figures for a mid-sized model on a mid-range GPU. They only pace the first requests.
const FIRST_GUESS: Vector = [2e-2, 1e-4, 2e-5, 1e-4, 2e-7];
/// Variances of the log prices: at the start, and added per second.
const COMMON_DOUBT: f64 = 4.0;
const OWN_DOUBT: f64 = 1.5;
const COMMON_DRIFT: f64 = 4e-3;
const OWN_DRIFT: f64 = 2e-4;
/// The part of an outsized miss that is added to the common doubt.
const JOLT: f64 = 0.05;
/// The variance of the log of one ordinary measurement.
const NOISE: f64 = 0.01;
/// The first timings cannot tell the prices apart. That takes this long with at least one a second.
const SETTLING: Seconds = 10.0;

/// An amount of engine work, in the five units that have a price.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub steps: f64,
    pub fresh: f64,
    pub cached: f64,
    pub sequence_steps: f64,
    pub context_steps: f64,
}

impl Work {
    pub fn prefill(fresh: f64, cached: f64) -> Self {
        Self { fresh, cached, ..Self::default() }
    }

    pub fn step(sequences: f64, context: f64) -> Self {
        Self { steps: 1.0, sequence_steps: sequences, context_steps: context, ..Self::default() }
    }

    fn parts(self) -> Vector {
        [self.steps, self.fresh, self.cached, self.sequence_steps, self.context_steps]
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            steps: self.steps - earlier.steps,
            fresh: self.fresh - earlier.fresh,
            cached: self.cached - earlier.cached,
            sequence_steps: self.sequence_steps - earlier.sequence_steps,
            context_steps: self.context_steps - earlier.context_steps,
        }
    }
}

#[derive(Clone, Debug)]
pub struct CostModel {
    prices: Vector,
    covariance: [Vector; PARTS],
    updated: Option<Seconds>,
    studied: Seconds,
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Default for CostModel {
    fn default() -> Self {
        let covariance =
            from_fn(|i| from_fn(|j| COMMON_DOUBT + if i == j { OWN_DOUBT } else { 0.0 }));
        Self { prices: FIRST_GUESS, covariance, updated: None, studied: 0.0 }
    }
}

impl CostModel {
    pub fn is_trained(&self) -> bool {
        self.updated.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.studied >= SETTLING
    }

    pub fn time(&self, work: Work) -> Seconds {
        dot(self.prices, work.parts())
    }

    /// Learns that `work` took `took`. A `weight` under 1 checkpoints a less reliable measurement.
    pub fn learn(&mut self, now: Seconds, work: Work, took: Seconds, weight: f64) {
        let parts = work.parts().map(|part| part.max(0.0));
        if !(took > 0.0 && weight > 0.0 && dot(self.prices, parts) > 0.0) {
            return;
        }
        self.drift(now);
        // A miss of over three deviations is more likely a change of speed than of proportions.
        let miss = (took / dot(self.prices, parts)).ln().powi(2) - 9.0 * NOISE / weight;
        self.covariance.iter_mut().flatten().for_each(|cell| *cell += JOLT * miss.clamp(0.0, 1.0));
        // Linearised afresh a few times, since a first guess may be out by a factor of 100.
        let (mut shift, mut gain, mut spread) = ([0.0; PARTS], [0.0; PARTS], [0.0; PARTS]);
        for _ in 0..3 {
            let prices: Vector = from_fn(|i| self.prices[i] * f64::exp(shift[i]));
            let predicted = dot(prices, parts);
            let shares: Vector = from_fn(|i| prices[i] * parts[i] / predicted);
            spread = self.covariance.map(|row| dot(row, shares));
            let surprise = (took / predicted).ln() + dot(shares, shift);
            let expected = dot(shares, spread) + NOISE / weight;
            // Beyond three deviations it is more likely a hiccup than news, so it counts less.
            let variance = expected.max(surprise.abs() * expected.sqrt() / 3.0);
            gain = spread.map(|spread| spread / variance);
            shift = gain.map(|gain| gain * surprise);
        }
        for i in 0..PARTS {
            let price = self.prices[i] * shift[i].exp();
            self.prices[i] = price.clamp(FIRST_GUESS[i] * 1e-6, FIRST_GUESS[i] * 1e4);
            self.covariance[i] = from_fn(|j| self.covariance[i][j] - gain[i] * spread[j]);
        }
    }

    fn drift(&mut self, now: Seconds) {
        let elapsed = self.updated.map_or(0.0, |updated| (now - updated).min(60.0));
        self.updated = Some(now);
        self.studied += elapsed.min(1.0);
        for (i, row) in self.covariance.iter_mut().enumerate() {
            // A price that traffic never reveals must not gather doubt without end.
            if row[i] < OWN_DOUBT {
                row[i] += OWN_DRIFT * elapsed;
            }
            row.iter_mut().for_each(|cell| *cell += COMMON_DRIFT * elapsed);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Trains on noisy timings and returns the worst relative error afterwards.
    fn train(model: &mut CostModel, timings: u32, truth: Vector) -> f64 {
        let mut random = StdRng::seed_from_u64(3);
        let mut sample = || {
            let (steps, sequences) =
                (random.random_range(2.0..20.0), random.random_range(1.0..60.0));
            let work = Work {
                steps,
                fresh: random.random_range(0.0..3000.0),
                cached: 0.0,
                sequence_steps: steps * sequences,
                context_steps: steps * sequences * random.random_range(200.0..4000.0),
            };
            (work, dot(truth, work.parts()), random.random_range(0.95..1.05))
        };
        for _ in 0..timings {
            let (work, time, noise) = sample();
            model.learn(model.updated.unwrap_or(0.0) + time, work, time * noise, 1.0);
        }
        let errors =
            (0..100).map(|_| sample()).map(|(work, time, _)| model.time(work) / time - 1.0);
        errors.map(f64::abs).fold(0.0, f64::max)
    }

    #[test]
    fn learns_engines_of_any_speed_and_follows_a_change() {
        for truth in [[3e-3, 5e-6, 0.0, 2e-5, 2e-8], [4e-2, 2e-2, 0.0, 1e-2, 1e-6]] {
            let mut model = CostModel::default();
            assert!(train(&mut model, 100, truth) < 0.2, "{model:?}");
            assert!(train(&mut model, 15, truth.map(|price| price * 2.0)) < 0.2, "{model:?}");
        }
    }
}
