//! What first tokens take beyond the cost of the engine's steps.

use super::tuning::TUNING;
use crate::Seconds;
use crate::average::Average;

#[derive(Default)]
pub struct FirstTokens {
    delay: Option<Seconds>,
    /// Of recent first tokens: the wait for prefill, and the fresh tokens that it was a wait for.
    wait: Average<32>,
    tokens: Average<32>,
    /// The square of the error in their predicted times.
    squared_error: Average<32>,
}

impl FirstTokens {
    pub fn are_seen(&self) -> bool {
        self.delay.is_some()
    }

    /// The least time that a request spends outside the engine's steps: on the network, being
    /// tokenized, fetching images.
    pub fn delay(&self) -> Seconds {
        self.delay.unwrap_or(0.0)
    }

    /// The wait for each token of prefill. It can be far longer than that token stalls the running
    /// replies, as when another GPU does the prefill.
    pub fn wait_per_token(&self) -> Seconds {
        self.wait.or(0.0) / (self.tokens.or(0.0) + TUNING.prefill_prior)
    }

    /// How far out a predicted first token may be: two standard deviations.
    pub fn error(&self) -> Seconds {
        2.0 * self.squared_error.or(0.0).sqrt()
    }

    pub fn learn_error(&mut self, error: Seconds) {
        self.squared_error.add(error * error);
    }

    /// A first token took `extra` longer than its own prefill and steps. Waiting behind other work
    /// only adds to that, so any request can lower the delay, and only one that was `alone` in
    /// the engine's queue can raise it.
    pub fn learn_delay(&mut self, extra: Seconds, alone: bool) {
        let delay = self.delay.get_or_insert(extra.max(0.0));
        if extra < *delay || alone {
            *delay = delay.midpoint(extra.max(0.0));
        }
    }

    /// A first token came after `wait`, delay included, for so many `tokens` of prefill.
    pub fn learn_wait(&mut self, wait: Seconds, tokens: f64) {
        self.wait.add(wait - self.delay());
        self.tokens.add(tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standing_queue_does_not_pass_for_a_delay() {
        let mut first = FirstTokens::default();
        first.learn_delay(0.1, true);
        (0..100).for_each(|_| first.learn_delay(2.0, false));
        assert_eq!(first.delay(), 0.1);
        (0..10).for_each(|_| first.learn_delay(2.0, true));
        assert!(first.delay() > 1.9);
    }
}
