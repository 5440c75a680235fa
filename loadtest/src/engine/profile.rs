//! The description of a simulated server: its step times, its limits and its layout.

use std::ops::Range;

use anteroom_admission::Seconds;
use anteroom_config::Span;

use super::flags::fraction;
use super::step_time::{Batch, Formula, StepTimes};

#[derive(Clone)]
pub struct Profile {
    pub name: String,
    pub step_times: StepTimes,
    pub kv_tokens: u32,
    pub block_size: u32,
    pub max_num_batched_tokens: u32,
    pub max_num_seqs: u32,
    pub max_model_len: u32,
    pub max_num_queued_reqs: usize,
    pub prefix_cache: bool,
    pub irregularities: Irregularities,
}

/// The ways in which a server differs from one steady engine that streams every token.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
#[command(next_help_heading = "Simulated engine")]
pub struct Irregularities {
    /// Lengthen each step by a random part of itself, exponentially distributed with this mean
    #[arg(long, value_name = "FRACTION", value_parser = fraction, default_value_t = 0.0)]
    pub step_noise: f64,
    /// Now and then, stall a step for this long
    #[arg(long, value_name = "TIME", default_value = "0s")]
    pub pause: Span,
    /// The mean time spent in steps between two such pauses
    #[arg(long, value_name = "TIME", requires = "pause", default_value_t = Self::NONE.pause_every)]
    pub pause_every: Span,
    /// The part of all streams that show nothing until their end, as tool calls can
    #[arg(long, value_name = "FRACTION", value_parser = fraction, default_value_t = 0.0)]
    pub silent_streams: f64,
    /// Hold each request for 0.5 to 1.5 times this before it is queued, as fetching an image does
    #[arg(long, value_name = "TIME", default_value = "0s")]
    pub delay_before_queue: Span,
    /// After the first token, send this many in each chunk
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), default_value_t = 1)]
    pub tokens_per_chunk: u32,
    /// Run this many engines behind each URL
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64), default_value_t = 1)]
    pub data_parallel_size: u32,
    /// Give each engine a second one, absent from the metrics, that prefills for it
    #[arg(long)]
    pub separate_prefill: bool,
}

impl Irregularities {
    pub const NONE: Self = Self {
        step_noise: 0.0,
        pause: Span::from_secs(0),
        pause_every: Span::from_secs(20),
        silent_streams: 0.0,
        delay_before_queue: Span::from_secs(0),
        tokens_per_chunk: 1,
        data_parallel_size: 1,
        separate_prefill: false,
    };
}

impl From<Formula> for Profile {
    fn from(formula: Formula) -> Self {
        Self {
            name: "a linear formula".to_owned(),
            step_times: formula.into(),
            kv_tokens: 476_000,
            block_size: 64,
            max_num_batched_tokens: 8192,
            max_num_seqs: 1024,
            max_model_len: 131_072,
            max_num_queued_reqs: 100_000,
            prefix_cache: true,
            irregularities: Irregularities::NONE,
        }
    }
}

impl Profile {
    /// The same server with every step time multiplied.
    pub fn slowed(mut self, factor: f64) -> Self {
        self.step_times.scale *= factor;
        self
    }

    /// How many engines stand behind the server's URL, those that only prefill included.
    pub fn engines(&self) -> usize {
        let Irregularities { data_parallel_size, separate_prefill, .. } = self.irregularities;
        data_parallel_size as usize * (1 + usize::from(separate_prefill))
    }

    /// The work of a prompt whose first `shared` tokens an earlier prompt also had.
    pub fn prefill_work(&self, prompt: u32, shared: u32) -> Seconds {
        let cached = if self.prefix_cache { shared.min(prompt.saturating_sub(1)) } else { 0 };
        let mut batch = Batch::default();
        batch.prefill((prompt - cached).into(), cached.into());
        self.step_times.work(&batch)
    }

    /// The work of generating these tokens of a reply, counted from 0. Token 0 comes with the
    /// prefill, and costs nothing more.
    pub fn decode_work(&self, prompt: u32, tokens: Range<u32>) -> Seconds {
        let (from, to) = (f64::from(tokens.start.max(1)), f64::from(tokens.end.max(1)));
        let mut batch = Batch::default();
        batch.decode((to - from).max(0.0), f64::from(prompt) + (from + to - 1.0) / 2.0);
        self.step_times.work(&batch)
    }

    /// The most tokens of prompt and output together. One sequence must fit in the cache.
    pub fn longest_sequence(&self) -> u32 {
        self.max_model_len.min((self.kv_tokens / self.block_size - 1) * self.block_size)
    }
}

impl std::fmt::Display for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, kv_tokens, max_num_seqs, max_num_batched_tokens, .. } = self;
        write!(
            f,
            "{name} ({kv_tokens} KV tokens; {max_num_seqs} sequences and \
             {max_num_batched_tokens} tokens a step)"
        )
    }
}
