//! Guesses a request's tokens before a backend has counted them.

use std::hash::BuildHasher;

use foldhash::{HashMap, fast::FixedState};

use crate::average::Average;

/// Output assumed when neither the request nor the key's history says.
const DEFAULT_OUTPUT: f64 = 256.0;
/// English text under common tokenizers, until usage says otherwise.
const DEFAULT_TOKENS_PER_BYTE: f64 = 0.25;
/// An image or a clip. Vision models take a few hundred to a few thousand.
const TOKENS_PER_MEDIA: f64 = 1000.0;
/// Calibrations kept; all are forgotten when a pool has seen more.
const MAX_CALIBRATIONS: usize = 4096;
/// A request's own limit on its output is reserved in full up to this part of the bucket, so that a request
/// which is honest about its size is not stopped. That is four seconds of refill by default, which is then the
/// longest that a refusal caused by such reservations tells a client to wait.
const TRUSTED_PART_OF_BURST: f64 = 1.0 / 15.0;
const MAX_TRUSTED_OUTPUT: f64 = 4096.0;

/// What a request's body shows of its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// Bytes of prompt text.
    pub text_bytes: u64,
    /// Prompt tokens given as ids.
    pub token_ids: u64,
    pub media: u64,
    /// The limit on each sequence's output.
    pub output_limit: Option<u64>,
    /// Prompts times `n`; 0 where nothing is generated.
    pub sequences: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub shape: Shape,
    pub prompt: f64,
    /// The prompt by the lower of the calibrated and the default tokens per byte. Only this may
    /// refuse a request as too large for a bucket, because other tenants' prompts shape the
    /// calibration.
    pub min_prompt: f64,
    /// The likely output of all sequences together.
    pub output: f64,
    /// What to reserve from token buckets.
    pub reserve: f64,
    calibration: (u64, u32),
}

/// A request's work, the unit of fairness and capacity. An output token counts as two of prompt, as
/// in the virtual token counter of Sheng et al. (2024), and a cached token as a tenth, as providers
/// price it.
pub(crate) fn cost(prompt: f64, cached: f64, output: f64) -> f64 {
    (prompt - 0.9 * cached + 2.0 * output).max(1.0)
}

/// A key's mean output tokens per sequence.
pub(crate) type MeanOutput = Average<64>;

/// Tokens per byte, by model and by size class: a chat template weighs on a short prompt and
/// vanishes in a long one.
#[derive(Default)]
pub(crate) struct Estimator {
    tokens_per_byte: HashMap<(u64, u32), Average<16>>,
}

impl Estimator {
    /// `burst` is the size of the smallest token bucket that pays for it.
    pub fn estimate(
        &self,
        model: &str,
        shape: Shape,
        mean_output: MeanOutput,
        burst: f64,
    ) -> Estimate {
        let size_class = shape.text_bytes.max(1).ilog2().min(14);
        let calibration = (FixedState::default().hash_one(model), size_class);
        let ratio = self.tokens_per_byte.get(&calibration).and_then(|mean| mean.get());
        let ratio = ratio.unwrap_or(DEFAULT_TOKENS_PER_BYTE);
        let prompt_at = |ratio: f64| {
            (shape.text_bytes as f64 * ratio
                + shape.token_ids as f64
                + shape.media as f64 * TOKENS_PER_MEDIA)
                .ceil()
        };
        let prompt = prompt_at(ratio);
        let (limit, sequences) =
            (shape.output_limit.map(|limit| limit as f64), shape.sequences as f64);
        let within_limit =
            |each: f64| (limit.map_or(each, |limit| limit.min(each)) * sequences).ceil();
        // Clients often set the limit to the whole context, which says little of the reply.
        let likely = mean_output.or(DEFAULT_OUTPUT);
        let trusted =
            limit.map_or(0.0, |_| (burst * TRUSTED_PART_OF_BURST).min(MAX_TRUSTED_OUTPUT));
        let reserved = within_limit(likely.max(DEFAULT_OUTPUT).max(trusted / sequences.max(1.0)));
        Estimate {
            shape,
            prompt,
            min_prompt: prompt_at(ratio.min(DEFAULT_TOKENS_PER_BYTE)),
            output: within_limit(likely),
            reserve: (prompt + reserved).min(burst.max(prompt)),
            calibration,
        }
    }

    pub fn learn(&mut self, estimate: &Estimate, prompt_tokens: u64) {
        let Shape { text_bytes, token_ids, media, .. } = estimate.shape;
        if text_bytes == 0 || token_ids > 0 || media > 0 || prompt_tokens == 0 {
            return;
        }
        if self.tokens_per_byte.len() >= MAX_CALIBRATIONS {
            self.tokens_per_byte.clear();
        }
        // Bounded, so that padding or a freak prompt cannot skew other tenants' estimates far.
        let most = 1.0 + 256.0 / text_bytes as f64;
        let sample = (prompt_tokens as f64 / text_bytes as f64).clamp(0.1, most);
        self.tokens_per_byte.entry(estimate.calibration).or_default().add(sample);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(text_bytes: u64, output_limit: Option<u64>) -> Shape {
        Shape { text_bytes, output_limit, sequences: 1, ..Shape::default() }
    }

    #[test]
    fn an_honest_limit_is_reserved_whatever_the_key_s_history_and_a_huge_one_is_not() {
        let reserve =
            |shape, mean| Estimator::default().estimate("m", shape, mean, 60_000.0).reserve;
        let mut mean = MeanOutput::default();
        assert_eq!(reserve(text(40, None), mean), 10.0 + 256.0);
        assert_eq!(reserve(Shape { sequences: 3, ..text(40, Some(1000)) }, mean), 3010.0);
        (0..4).for_each(|_| mean.add(50.0));
        assert_eq!(reserve(text(40, Some(1000)), mean), 1010.0);
        assert_eq!(reserve(text(40, Some(20)), mean), 30.0);
        assert_eq!(reserve(text(40, Some(32_000)), mean), 4010.0);
        (0..400).for_each(|_| mean.add(9000.0));
        assert!(reserve(text(40, Some(32_000)), mean) > 8900.0);
        assert_eq!(reserve(Shape { sequences: 128, ..text(40, None) }, mean), 60_000.0);
    }

    #[test]
    fn calibration_is_per_model_and_short_prompts_do_not_inflate_long_ones() {
        let mut estimator = Estimator::default();
        let prompt = |estimator: &Estimator, model, bytes| {
            estimator.estimate(model, text(bytes, None), MeanOutput::default(), f64::INFINITY)
        };
        let short = prompt(&estimator, "a", 32);
        estimator.learn(&short, 40);
        assert_eq!(prompt(&estimator, "a", 32).prompt, 40.0);
        assert_eq!(prompt(&estimator, "b", 32).prompt, 8.0);
        assert_eq!(prompt(&estimator, "a", 40_000).prompt, 10_000.0);
    }
}
