//! Latency histograms that add up across gateways.

use serde::{Deserialize, Serialize};

use crate::Seconds;

const BUCKETS_PER_DOUBLING: f64 = 4.0;
const FIRST_BOUND: Seconds = 0.001;
/// The last one ends at 17 minutes, and also takes anything longer.
const BUCKETS: usize = 81;

/// Bucket `i` counts values up to 1 ms x 2^(i/4) that no earlier bucket holds. Every gateway
/// uses the same bounds, so histograms merge by adding counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// Trailing empty buckets are left out.
    pub counts: Vec<u64>,
    pub sum: Seconds,
}

impl Histogram {
    pub fn bound(bucket: usize) -> Seconds {
        FIRST_BOUND * (bucket as f64 / BUCKETS_PER_DOUBLING).exp2()
    }

    pub fn record(&mut self, value: Seconds) {
        let bucket = ((value / FIRST_BOUND).log2() * BUCKETS_PER_DOUBLING).ceil() as usize;
        *self.count_mut(bucket) += 1;
        self.sum += value;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    pub fn merge(&mut self, other: &Self) {
        for (bucket, &count) in other.counts.iter().enumerate() {
            let mine = self.count_mut(bucket);
            *mine = mine.saturating_add(count);
        }
        self.sum += other.sum;
    }

    /// What was recorded after `earlier`, a previous state of this histogram.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.counts.iter().chain(std::iter::repeat(&0));
        let counts = self.counts.iter().zip(before).map(|(now, then)| now.saturating_sub(*then));
        Self { counts: counts.collect(), sum: self.sum - earlier.sum }
    }

    /// Interpolated within its bucket; `None` with no samples.
    pub fn quantile(&self, fraction: f64) -> Option<Seconds> {
        let mut left = fraction * self.count() as f64;
        for (bucket, &count) in self.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            if left <= count as f64 {
                let low = bucket.checked_sub(1).map_or(0.0, Self::bound);
                return Some(low + (Self::bound(bucket) - low) * left / count as f64);
            }
            left -= count as f64;
        }
        None
    }

    /// Upper bounds half a doubling apart with their counts, for Prometheus.
    pub fn coarse(&self) -> Vec<(Seconds, u64)> {
        let step = BUCKETS_PER_DOUBLING as usize / 2;
        (0..BUCKETS)
            .step_by(step)
            .map(|last| {
                let counts =
                    self.counts.iter().take(last + 1).skip((last + 1).saturating_sub(step));
                (Self::bound(last), counts.sum())
            })
            .collect()
    }

    fn count_mut(&mut self, bucket: usize) -> &mut u64 {
        let bucket = bucket.min(BUCKETS - 1);
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        &mut self.counts[bucket]
    }
}

#[cfg(test)]
mod tests {
    use super::Histogram;

    #[test]
    fn merged_histograms_give_the_quantile_of_all_samples() {
        let (mut fast, mut slow) = (Histogram::default(), Histogram::default());
        (0..900).for_each(|_| fast.record(0.1));
        (0..100).for_each(|_| slow.record(5.0));
        let before = fast.clone();
        fast.merge(&slow);
        assert!((fast.quantile(0.95).unwrap() / 5.0 - 1.0).abs() < 0.19);
        assert!((fast.quantile(0.5).unwrap() / 0.1 - 1.0).abs() < 0.19);
        assert_eq!(fast.since(&before).counts, slow.counts);
        assert_eq!(fast.coarse().iter().map(|bucket| bucket.1).sum::<u64>(), 1000);
        assert_eq!(Histogram::default().quantile(0.5), None);
    }
}
