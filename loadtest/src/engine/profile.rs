//! What a simulated engine costs and holds.

use anteroom_admission::Seconds;

/// The defaults describe an 8B model at 16 bits on one H100 under vLLM. The step formula is
/// derived from published benchmarks, not measured, and understates very long prompts.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
#[command(next_help_heading = "Simulated engine")]
pub struct Profile {
    /// Milliseconds that every step takes
    #[arg(long, value_parser = positive, default_value_t = Self::H100_8B.step_ms)]
    pub step_ms: f64,
    /// Microseconds per prompt token prefilled
    #[arg(long, value_parser = positive, default_value_t = Self::H100_8B.prefill_us)]
    pub prefill_us: f64,
    /// Microseconds per sequence in a step
    #[arg(long, value_parser = positive, default_value_t = Self::H100_8B.sequence_us)]
    pub sequence_us: f64,
    /// Nanoseconds per context token of the sequences that a step decodes
    #[arg(long, value_parser = positive, default_value_t = Self::H100_8B.context_ns)]
    pub context_ns: f64,
    /// Tokens that the KV cache holds
    #[arg(long, value_parser = 1024..=1 << 30, default_value_t = Self::H100_8B.kv_tokens)]
    pub kv_tokens: i64,
    /// Tokens in a KV block
    #[arg(long, value_parser = 1..=512, default_value_t = Self::H100_8B.block_size)]
    pub block_size: i64,
    /// The most tokens in one step
    #[arg(long, value_parser = 1..=1 << 30, default_value_t = Self::H100_8B.max_num_batched_tokens)]
    pub max_num_batched_tokens: i64,
    /// The most sequences running at once
    #[arg(long, value_parser = 1..=1 << 20, default_value_t = Self::H100_8B.max_num_seqs)]
    pub max_num_seqs: i64,
    /// The longest prompt and output together
    #[arg(long, value_parser = 2..=1 << 30, default_value_t = Self::H100_8B.max_model_len)]
    pub max_model_len: i64,
    /// Refuse with 503 when this many requests wait or run
    #[arg(long, default_value_t = Self::H100_8B.max_num_queued_reqs)]
    pub max_num_queued_reqs: usize,
    /// Turn prefix caching off
    #[arg(long = "no-prefix-cache", action = clap::ArgAction::SetFalse)]
    pub prefix_cache: bool,
}

/// Parses a flag's value as a finite number above zero.
pub fn positive(text: &str) -> Result<f64, String> {
    let number = text.trim().parse::<f64>().ok().filter(|number| (1e-9..=1e6).contains(number));
    number.ok_or_else(|| "expected a number above 0, up to a million".to_owned())
}

impl Profile {
    pub const H100_8B: Self = Self {
        step_ms: 7.0,
        prefill_us: 20.0,
        sequence_us: 4.4,
        context_ns: 76.0,
        kv_tokens: 476_000,
        block_size: 64,
        max_num_batched_tokens: 8192,
        max_num_seqs: 1024,
        max_model_len: 131_072,
        max_num_queued_reqs: 100_000,
        prefix_cache: true,
    };

    /// The same engine with every cost multiplied.
    pub fn slowed(self, factor: f64) -> Self {
        Self {
            step_ms: self.step_ms * factor,
            prefill_us: self.prefill_us * factor,
            sequence_us: self.sequence_us * factor,
            context_ns: self.context_ns * factor,
            ..self
        }
    }

    pub fn base(&self) -> Seconds {
        self.step_ms / 1e3
    }

    /// A step's time beyond its base.
    pub fn time(&self, prefill_tokens: f64, sequences: f64, context_tokens: f64) -> Seconds {
        (self.prefill_us * prefill_tokens + self.sequence_us * sequences) / 1e6
            + self.context_ns * context_tokens / 1e9
    }

    /// The engine time that a request takes with no cache, without the steps' base cost.
    pub fn work(&self, prompt: u32, output: u32) -> Seconds {
        let (prompt, decoded) = (f64::from(prompt), f64::from(output.saturating_sub(1)));
        self.time(prompt, decoded + 1.0, decoded * (prompt + (decoded + 1.0) / 2.0))
    }

    /// One sequence must fit in the cache by itself.
    pub fn longest_sequence(&self) -> u32 {
        self.max_model_len.min((self.kv_tokens / self.block_size - 1) * self.block_size) as u32
    }
}
