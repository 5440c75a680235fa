//! A pool's recent samples, and what can be read from a stretch of them.

use std::collections::{BTreeMap, VecDeque};

use anteroom_admission::{Histogram, Seconds};

use super::merge::Sample;

/// The trend is read from four blocks of this length.
const BLOCK: Seconds = 30.0;

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
}

/// Each count of replicas that was lately needed, and until when that keeps them.
#[derive(Default)]
pub struct Peaks(BTreeMap<u32, Seconds>);

impl Peaks {
    pub fn note(&mut self, now: Seconds, needed: u32, until: Seconds) {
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
pub struct Stretch<'a>(&'a [Sample]);

impl History {
    /// Keeps `longest`, and what the trend needs.
    pub fn push(&mut self, sample: Sample, longest: Seconds) {
        let oldest = sample.at - longest.max(4.0 * BLOCK);
        self.samples.retain(|old| old.at > oldest);
        self.samples.push_back(sample);
        self.samples.make_contiguous();
    }

    pub fn clear(&mut self) {
        self.samples.clear();
    }

    /// The samples from `from` seconds ago to `to` seconds ago.
    pub fn ago(&self, from: Seconds, to: Seconds) -> Stretch<'_> {
        let all = self.samples.as_slices().0;
        let now = all.last().map_or(0.0, |last| last.at);
        // Each counts where its middle falls, so that a late tick moves no boundary.
        let place = |ago: Seconds| all.partition_point(|one| one.at - one.span / 2.0 < now - ago);
        Stretch(&all[place(from)..if to > 0.0 { place(to) } else { all.len() }])
    }

    /// The latest samples that were all backed up, for at most `longest`.
    pub fn backed_up(&self, longest: Seconds) -> Stretch<'_> {
        let Stretch(all) = self.ago(longest, 0.0);
        Stretch(&all[all.iter().rposition(|one| !one.is_backed_up()).map_or(0, |at| at + 1)..])
    }

    /// How fast demand has been rising throughout, in work a second per second. A step is no
    /// trend: of three rises from block to block, it leaves at least one flat.
    pub fn trend(&self) -> f64 {
        let block = |n: f64| self.ago((n + 1.0) * BLOCK, n * BLOCK);
        let rises = [0.0, 1.0, 2.0].map(|n| block(n).demand() - block(n + 1.0).demand());
        let is_known = block(3.0).span() > BLOCK / 2.0;
        if is_known { rises.into_iter().fold(f64::MAX, f64::min).max(0.0) / BLOCK } else { 0.0 }
    }
}

impl Stretch<'_> {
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

    /// By how many requests its arrivals could differ from their true rate's, by chance alone.
    pub fn chance(self) -> f64 {
        2.0 * self.total(|sample| sample.requests).max(1.0).sqrt()
    }

    /// The least that demand can be taken to be.
    pub fn sure_demand(self) -> f64 {
        self.demand() * (1.0 - self.chance() / self.total(|sample| sample.requests).max(1.0))
    }

    pub fn least_demand(self) -> f64 {
        self.0.iter().map(|sample| sample.work).reduce(f64::min).unwrap_or(0.0)
    }

    pub fn refused_part(self) -> f64 {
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
