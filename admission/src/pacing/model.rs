//! What an engine's steps cost, learned from timings.
//!
//! Any stretch of an engine's time is the sum of five parts: a base per step, prefill per new
//! token, prefill per token that we believe cached, and per step a cost for each sequence and for
//! each token of context. Real engines are not linear, so the prices hold only near the present
//! load, and keep moving with it. An iterated extended Kalman filter tracks their logarithms, which
//! keeps them positive and makes it as quick to learn a CPU as a B200.

use std::array::from_fn;
use std::ops::{Add, Mul, Sub};

use super::job::Load;
use super::tuning::TUNING;
use crate::Seconds;

/// In standard deviations.
const OUTLIER: f64 = 3.0;
const PARTS: usize = 5;
type Vector = [f64; PARTS];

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

    /// So many decoding steps with this load.
    pub fn steps(steps: f64, load: Load) -> Self {
        Self::from_parts([1.0, 0.0, 0.0, load.sequences, load.tokens]) * steps
    }

    /// The smaller of each part.
    pub fn min(self, other: Self) -> Self {
        Self::from_parts(from_fn(|i| self.parts()[i].min(other.parts()[i])))
    }

    fn parts(self) -> Vector {
        [self.steps, self.fresh, self.cached, self.sequence_steps, self.context_steps]
    }

    fn from_parts([steps, fresh, cached, sequence_steps, context_steps]: Vector) -> Self {
        Self { steps, fresh, cached, sequence_steps, context_steps }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_parts(from_fn(|i| self.parts()[i] + other.parts()[i]))
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self::from_parts(self.parts().map(|part| part * factor))
    }
}

#[derive(Clone, Debug)]
pub struct CostModel {
    prices: Vector,
    covariance: [Vector; PARTS],
    updated: Option<Seconds>,
    /// For how long it has had timings.
    studied: Seconds,
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Default for CostModel {
    fn default() -> Self {
        let [common, own] = TUNING.first_variance;
        let covariance = from_fn(|i| from_fn(|j| common + if i == j { own } else { 0.0 }));
        Self { prices: TUNING.first_prices, covariance, updated: None, studied: 0.0 }
    }
}

impl CostModel {
    pub fn is_trained(&self) -> bool {
        self.updated.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.studied >= TUNING.settling
    }

    /// The fresh prompt tokens that would take as long as this prefill.
    pub fn fresh_equivalent(&self, prefill: Work) -> f64 {
        self.time(prefill) / self.time(Work::prefill(1.0, 0.0))
    }

    pub fn time(&self, work: Work) -> Seconds {
        dot(self.prices, work.parts())
    }

    /// Learns that `work` took `took`. `error` is the relative error of this timing, beyond the
    /// usual.
    pub fn learn(&mut self, now: Seconds, work: Work, took: Seconds, error: f64) {
        let parts = work.parts().map(|part| part.max(0.0));
        let interval = self.updated.map_or(f64::INFINITY, |updated| now - updated);
        if !(took > 0.0 && interval >= TUNING.timing_interval && dot(self.prices, parts) > 0.0) {
            return;
        }
        let weight = (interval / TUNING.timing_window[0]).min(1.0);
        let noise = (TUNING.timing_noise + error * error) / weight;
        self.drift(now);
        // Linearised afresh a few times, since a first guess may be out by a factor of 100.
        let (mut shift, mut gain, mut spread) = ([0.0; PARTS], [0.0; PARTS], [0.0; PARTS]);
        for _ in 0..3 {
            let prices: Vector = from_fn(|i| self.prices[i] * f64::exp(shift[i]));
            let predicted = dot(prices, parts);
            let shares: Vector = from_fn(|i| prices[i] * parts[i] / predicted);
            spread = self.covariance.map(|row| dot(row, shares));
            let surprise = (took / predicted).ln() + dot(shares, shift);
            let expected = dot(shares, spread) + noise;
            // An outlier moves the prices no further than a timing at the edge of the ordinary.
            let variance = expected.max(surprise.abs() * expected.sqrt() / OUTLIER);
            gain = spread.map(|spread| spread / variance);
            shift = gain.map(|gain| gain * surprise);
        }
        for i in 0..PARTS {
            let price = self.prices[i] * shift[i].exp();
            self.prices[i] =
                price.clamp(TUNING.first_prices[i] * 1e-6, TUNING.first_prices[i] * 1e4);
            self.covariance[i] = from_fn(|j| self.covariance[i][j] - gain[i] * spread[j]);
        }
    }

    fn drift(&mut self, now: Seconds) {
        let elapsed = self.updated.map_or(0.0, |updated| (now - updated).min(60.0));
        self.updated = Some(now);
        self.studied += elapsed.min(1.0);
        for (i, row) in self.covariance.iter_mut().enumerate() {
            // A price that traffic never reveals must not gather variance without end.
            if row[i] < TUNING.first_variance[1] {
                row[i] += TUNING.drift[1] * elapsed;
            }
            row.iter_mut().for_each(|cell| *cell += TUNING.drift[0] * elapsed);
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
            model.learn(model.updated.unwrap_or(0.0) + time, work, time * noise, 0.0);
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
