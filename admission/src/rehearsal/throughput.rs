//! The work that a pool really does while it runs more than enforcing would allow. It would do no more with
//! fewer requests, so this bounds the learned costs, which drift on an overloaded engine.

use std::collections::VecDeque;

use crate::Seconds;
use crate::pacing::Job;

const SHORTEST_WINDOW: Seconds = 5.0;
const SAMPLE_INTERVAL: Seconds = 1.0;
const MAX_SAMPLES: usize = 20;

#[derive(Default)]
pub(crate) struct Throughput {
    /// Running totals: prompts computed, their fresh and cached tokens, and output tokens.
    totals: [f64; 4],
    /// The totals at past times, while the pool has stayed overfull.
    samples: VecDeque<(Seconds, [f64; 4])>,
}

impl Throughput {
    pub fn add(&mut self, prefilled: Option<&Job>, output: f64) {
        let more =
            prefilled.map_or([0.0, 0.0, 0.0, output], |job| [1.0, job.fresh, job.cached, output]);
        self.totals.iter_mut().zip(more).for_each(|(total, more)| *total += more);
    }

    /// The mean request that the pool has served, otherwise like `typical`, and how many of those a second.
    pub fn measure(&mut self, now: Seconds, is_overfull: bool, typical: Job) -> Option<(Job, f64)> {
        self.samples
            .drain(..self.samples.len().saturating_sub(if is_overfull { MAX_SAMPLES } else { 0 }));
        if is_overfull && self.samples.back().is_none_or(|(at, _)| now - at >= SAMPLE_INTERVAL) {
            self.samples.push_back((now, self.totals));
        }
        let &(since, before) =
            self.samples.front().filter(|(at, _)| now - at >= SHORTEST_WINDOW)?;
        let [count, fresh, cached, output] = std::array::from_fn(|at| self.totals[at] - before[at]);
        let mean =
            Job { fresh: fresh / count, cached: cached / count, output: output / count, ..typical };
        (count > 0.0).then_some((mean, count / (now - since)))
    }
}
