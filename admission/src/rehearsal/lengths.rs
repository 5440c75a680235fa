//! The mean length of replies on an engine that is overloaded. Its short replies end first, so the mean of those
//! that have ended is too low. This is Kaplan and Meier's estimate, which also counts those that are still running.

use std::collections::VecDeque;

use crate::Seconds;

const MAX_ENDED: usize = 4096;
/// An estimate sorts all the lengths, so it is kept this long.
const FRESH_FOR: Seconds = 1.0;

#[derive(Default)]
pub(crate) struct Lengths {
    ended: VecDeque<f64>,
    /// When it was last worked out, and the factor.
    latest: Option<(Seconds, f64)>,
}

impl Lengths {
    pub fn add(&mut self, tokens: f64) {
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back(tokens);
    }

    /// The true mean over the mean of the replies that ended last. `running` has each other reply's tokens so far.
    pub fn correction(
        &mut self,
        now: Seconds,
        recent_mean: f64,
        running: impl Iterator<Item = f64>,
    ) -> f64 {
        if self.latest.is_none_or(|(at, _)| now >= at + FRESH_FOR) && !self.ended.is_empty() {
            self.latest = Some((now, (self.mean(running) / recent_mean.max(1.0)).max(1.0)));
        }
        self.latest.map_or(1.0, |(_, factor)| factor)
    }

    fn mean(&self, running: impl Iterator<Item = f64>) -> f64 {
        let ended = self.ended.iter().map(|&tokens| (tokens, true));
        let mut all: Vec<_> = ended.chain(running.map(|tokens| (tokens, false))).collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut surviving, mut reached, mut mean) = (1.0, 0.0, 0.0);
        for (at, &(tokens, has_ended)) in all.iter().enumerate() {
            mean += surviving * (tokens - std::mem::replace(&mut reached, tokens));
            surviving *= if has_ended { 1.0 - 1.0 / (all.len() - at) as f64 } else { 1.0 };
        }
        // Those that outlast all that has been seen are taken to go on as long again as the mean so far.
        mean * (1.0 + surviving)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_that_are_still_running_raise_the_mean_only_if_they_have_outlasted_some() {
        let mut lengths = Lengths::default();
        [10.0, 10.0, 100.0].into_iter().for_each(|tokens| lengths.add(tokens));
        assert!((lengths.mean([1.0, 5.0].into_iter()) - 40.0).abs() < 1e-9);
        assert!((lengths.mean([50.0].into_iter()) - 55.0).abs() < 1e-9);
    }
}
