//! How far a batch is behind the pace that its window needs. Pure, and told the time.

use std::collections::VecDeque;

use anteroom_admission::Seconds;

/// A batch's pace is its mean over this long, so that one peak of higher classes does not make it late.
const PACE_WINDOW: Seconds = 300.0;
/// Until it has been watched for this long, it counts as on time.
const MIN_WATCHED: Seconds = 10.0;
const SAMPLE_INTERVAL: Seconds = 1.0;
/// It aims to end within this part of the time that is left.
const MARGIN: f64 = 0.9;
/// More replicas would not start in less time than this.
const MIN_TIME_LEFT: Seconds = 60.0;

#[derive(Default)]
pub struct Pace {
    /// Times, each with the rows that had not begun by then.
    samples: VecDeque<(Seconds, f64)>,
}

impl Pace {
    pub fn observe(&mut self, now: Seconds, rows_left: f64) {
        if self.samples.back().is_none_or(|last| now - last.0 >= SAMPLE_INTERVAL) {
            self.samples.push_back((now, rows_left));
        }
        while self.samples.front().is_some_and(|first| now - first.0 > PACE_WINDOW) {
            self.samples.pop_front();
        }
    }

    /// Rows a second, through all gateways.
    pub fn rate(&self) -> Option<f64> {
        let (first, last) = self.samples.front().zip(self.samples.back())?;
        (last.0 - first.0 >= MIN_WATCHED).then(|| (first.1 - last.1).max(0.0) / (last.0 - first.0))
    }

    /// The rows a second that it lacks to end in time. Negative if it is ahead.
    pub fn shortfall(&self, time_left: Seconds) -> f64 {
        let needed = |&(_, left): &(Seconds, f64)| left / (MARGIN * time_left).max(MIN_TIME_LEFT);
        self.samples.back().map(needed).zip(self.rate()).map_or(0.0, |(needed, rate)| needed - rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_batch_that_would_miss_its_window_falls_short() {
        let after = |seconds: u32, rate: f64| {
            let mut pace = Pace::default();
            let times = (0..=seconds).map(f64::from);
            times.for_each(|at| pace.observe(at, 9000.0 + rate * (f64::from(seconds) - at)));
            assert!(pace.samples.len() <= 301);
            pace.shortfall(1000.0)
        };
        assert_eq!(after(5, 0.0), 0.0);
        assert_eq!([after(60, 0.0), after(900, 4.0), after(60, 25.0)], [10.0, 6.0, -15.0]);
    }
}
