//! A pool's recent samples, and what can be read from a window of them.

use std::collections::{BTreeMap, VecDeque};

use anteroom_admission::{Histogram, Seconds};

use super::merge::Sample;

/// The trend is read from four blocks of this length.
const BLOCK: Seconds = 30.0;

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
}

/// Each replica count that was recently needed, and the time at which it stops counting.
#[derive(Default)]
pub struct RecentPeaks(BTreeMap<u32, Seconds>);

impl RecentPeaks {
    pub fn record(&mut self, now: Seconds, needed: u32, until: Seconds) {
        let kept = self.0.entry(needed).or_insert(until);
        *kept = kept.max(until);
        self.0.retain(|&count, &mut own| own > now && (count >= needed || own > until));
    }

    pub fn highest(&self) -> u32 {
        self.0.last_key_value().map_or(0, |(&count, _)| count)
    }
}

/// Some consecutive samples, oldest first.
#[derive(Clone, Copy)]
pub struct Window<'a>(&'a [Sample]);

impl History {
    /// Keeps `longest` seconds of samples, or as many as the trend needs if that is more.
    pub fn push(&mut self, sample: Sample, longest: Seconds) {
        let oldest = sample.at - longest.max(4.0 * BLOCK);
        self.samples.retain(|old| old.at > oldest);
        self.samples.push_back(sample);
        self.samples.make_contiguous();
    }

    pub fn latest(&self) -> Option<&Sample> {
        self.samples.back()
    }

    pub fn clear(&mut self) {
        self.samples.clear();
    }

    /// The samples from `from` seconds ago to `to` seconds ago.
    pub fn between(&self, from: Seconds, to: Seconds) -> Window<'_> {
        let all = self.samples.as_slices().0;
        let now = all.last().map_or(0.0, |last| last.at);
        // A sample is placed by its midpoint, so that a late tick does not move it to another window.
        let index_at =
            |age: Seconds| all.partition_point(|one| one.at - one.span / 2.0 < now - age);
        Window(&all[index_at(from)..if to > 0.0 { index_at(to) } else { all.len() }])
    }

    /// The latest samples that were all backed up, for at most `longest`.
    pub fn backed_up(&self, longest: Seconds) -> Window<'_> {
        let Window(all) = self.between(longest, 0.0);
        Window(&all[all.iter().rposition(|one| !one.is_backed_up()).map_or(0, |at| at + 1)..])
    }

    /// The sustained rise in demand, in work a second per second: the smallest of the three rises
    /// between four blocks. A single step up therefore gives zero.
    pub fn trend(&self) -> f64 {
        let block = |n: f64| self.between((n + 1.0) * BLOCK, n * BLOCK);
        let rises = [0.0, 1.0, 2.0].map(|n| block(n).demand() - block(n + 1.0).demand());
        let is_known = block(3.0).span() > BLOCK / 2.0;
        if is_known { rises.into_iter().fold(f64::MAX, f64::min).max(0.0) / BLOCK } else { 0.0 }
    }
}

impl Window<'_> {
    pub fn span(self) -> Seconds {
        self.total(|_| 1.0)
    }

    pub fn total(self, rate: impl Fn(&Sample) -> f64) -> f64 {
        self.0.iter().map(|sample| rate(sample) * sample.span).sum()
    }

    pub fn mean(self, figure: impl Fn(&Sample) -> f64) -> f64 {
        (self.total(figure) / self.span()).max(0.0)
    }

    /// In work a second.
    pub fn demand(self) -> f64 {
        self.mean(|sample| sample.work)
    }

    /// Two standard deviations of the number of arrivals, taken as Poisson.
    pub fn noise(self) -> f64 {
        2.0 * self.total(|sample| sample.requests).max(1.0).sqrt()
    }

    /// Demand, less its sampling noise.
    pub fn demand_lower_bound(self) -> f64 {
        self.demand() * (1.0 - self.noise() / self.total(|sample| sample.requests).max(1.0))
    }

    pub fn min_demand(self) -> f64 {
        self.0.iter().map(|sample| sample.work).reduce(f64::min).unwrap_or(0.0)
    }

    pub fn refused_fraction(self) -> f64 {
        self.total(|sample| sample.refused) / self.total(|sample| sample.requests).max(1.0)
    }

    pub fn queue_growth(self) -> f64 {
        let ends = self.0.first().zip(self.0.last());
        ends.map_or(0.0, |(first, last)| last.waiting - first.waiting)
    }

    pub fn ttft(self) -> Histogram {
        self.0.iter().fold(Histogram::default(), |mut all, sample| {
            all.merge(&sample.ttft);
            all
        })
    }
}
