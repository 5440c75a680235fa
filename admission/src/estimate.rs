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
/// Replies after which a key's mean output is trusted to lower a reservation.
const SAMPLES_TO_TRUST: u32 = 4;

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
    pub fn estimate(&self, model: &str, shape: Shape, mean_output: MeanOutput) -> Estimate {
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
        let output = |mean_output: Option<f64>| {
            let each = match (shape.output_limit.map(|limit| limit as f64), mean_output) {
                (Some(limit), Some(mean_output)) => limit.min(mean_output),
                (limit, mean_output) => limit.or(mean_output).unwrap_or(DEFAULT_OUTPUT),
            };
            (each * shape.sequences as f64).ceil()
        };
        Estimate {
            shape,
            prompt,
            min_prompt: prompt_at(ratio.min(DEFAULT_TOKENS_PER_BYTE)),
            // Clients often set the limit to the whole context, which says little of the reply.
            output: output(mean_output.get().or(Some(DEFAULT_OUTPUT))),
            reserve: prompt + output(mean_output.after(SAMPLES_TO_TRUST)),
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
    fn output_is_the_limit_times_n_until_the_key_has_a_history() {
        let reserve =
            |shape, mean_output| Estimator::default().estimate("m", shape, mean_output).reserve;
        let mut mean_output = MeanOutput::default();
        assert_eq!(reserve(text(40, None), mean_output), 10.0 + 256.0);
        assert_eq!(reserve(Shape { sequences: 3, ..text(40, Some(1000)) }, mean_output), 3010.0);
        (0..4).for_each(|_| mean_output.add(50.0));
        assert_eq!(reserve(text(40, Some(1000)), mean_output), 60.0);
        assert_eq!(reserve(text(40, Some(20)), mean_output), 30.0);
    }

    #[test]
    fn calibration_is_per_model_and_short_prompts_do_not_inflate_long_ones() {
        let mut estimator = Estimator::default();
        let prompt = |estimator: &Estimator, model, bytes| {
            estimator.estimate(model, text(bytes, None), MeanOutput::default())
        };
        let short = prompt(&estimator, "a", 32);
        estimator.learn(&short, 40);
        assert_eq!(prompt(&estimator, "a", 32).prompt, 40.0);
        assert_eq!(prompt(&estimator, "b", 32).prompt, 8.0);
        assert_eq!(prompt(&estimator, "a", 40_000).prompt, 10_000.0);
    }
}
