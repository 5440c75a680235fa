//! How much prefill the running replies can absorb within their inter-token objective.
//!
//! Every prefill stalls all running replies. The time that the objective leaves after decoding is
//! earned as credit, and each dispatch spends its prefill time from it.

use super::tuning::TUNING;
use crate::Seconds;

pub struct PrefillBudget {
    pub credit: Seconds,
    /// See [`Tuning::margin`](super::tuning::Tuning::margin). Short replies feel a single long
    /// prefill and need a wider margin than long ones, so it is learned from the misses.
    margin: f64,
    /// When the latest group of misses began, and the widest that it may make the margin.
    misses_began: Seconds,
    widest: f64,
}

impl Default for PrefillBudget {
    fn default() -> Self {
        let [_, margin, widest] = TUNING.margin;
        Self { credit: f64::INFINITY, margin, misses_began: 0.0, widest }
    }
}

impl PrefillBudget {
    /// The mean step to aim for, prefill included, on an engine whose empty step takes `base`.
    pub fn target_step(&self, objective: Seconds, base: Seconds) -> Seconds {
        // Throughput is in proportion to 1 - base / step.
        let least = base / (1.0 - TUNING.least_throughput * (1.0 - base / objective));
        ((1.0 - self.margin) * objective).max(least.min(objective))
    }

    /// Learns whether a request that was `sent` at that time has `missed` its objective.
    pub fn learn(&mut self, now: Seconds, sent: Seconds, missed: bool) {
        let ([least, _, most], [step, group_step]) = (TUNING.margin, TUNING.margin_step);
        if missed && sent >= self.misses_began {
            (self.misses_began, self.widest) = (now, most.min(self.margin + group_step));
        }
        let change = step * (f64::from(missed) - TUNING.miss_rate);
        self.margin = (self.margin + change).clamp(least, self.widest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_miss_together_count_as_one_event() {
        let (mut together, mut apart) = (PrefillBudget::default(), PrefillBudget::default());
        for second in (1..50).map(f64::from) {
            together.learn(second, 0.5, true);
            apart.learn(second, second - 0.5, true);
        }
        assert_eq!(together.margin, TUNING.margin[1] + TUNING.margin_step[1]);
        assert_eq!(apart.margin, TUNING.margin[2]);
    }

    #[test]
    fn the_margin_narrows_where_it_would_cost_much_throughput() {
        let target = |base| PrefillBudget::default().target_step(0.05, base);
        assert_eq!(target(0.005), 0.05 * (1.0 - TUNING.margin[1]));
        let kept = (1.0 - 0.045 / target(0.045)) / (1.0 - 0.045 / 0.05);
        assert!((kept - TUNING.least_throughput).abs() < 1e-9, "{kept}");
    }
}
