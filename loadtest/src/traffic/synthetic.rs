//! Generated traffic, for when no trace is at hand.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;

use super::trace::{BLOCK_TOKENS, Row, Trace};

const ROWS: usize = 20_000;
/// Conversations under way at once, and the chance that a turn has a next one.
const CONVERSATIONS: usize = 40;
const CONTINUES: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// Prompts of about 800 tokens, replies of about 150
    Chat,
    /// Prompts of about 1,500 tokens, replies of about 15
    Code,
    /// Conversations over documents of about 6,000 tokens, replies of about 300
    Documents,
    /// Prompts of about 40 tokens, replies of about 20: for a model on a CPU
    Tiny,
}

impl Kind {
    /// One request a second, with log-normal lengths.
    pub fn generate(self, seed: u64) -> Trace {
        let mut random = StdRng::seed_from_u64(seed);
        let (prompt, output, spread) = match self {
            Self::Chat => (800.0, 150.0, 0.8),
            Self::Code => (1500.0, 15.0, 0.8),
            Self::Documents => (6000.0, 300.0, 0.8),
            Self::Tiny => (40.0, 20.0, 0.3),
        };
        let mut conversations = vec![Vec::new(); CONVERSATIONS];
        let rows = (0..ROWS).map(|second| {
            let mut length = |median: f64| {
                (median * (spread * random.sample::<f64, _>(StandardNormal).clamp(-3.0, 3.0)).exp())
                    .ceil() as u32
            };
            let (mut prompt, output) = (length(prompt), length(output));
            let mut blocks = &Vec::new();
            if self == Self::Documents {
                let history = &mut conversations[random.random_range(0..CONVERSATIONS)];
                if !random.random_bool(CONTINUES) || history.len() > 128 {
                    history.clear();
                }
                let more = if history.is_empty() { prompt.div_ceil(BLOCK_TOKENS) } else { 1 };
                history.extend((0..more).map(|_| random.random::<u64>()));
                (prompt, blocks) = (history.len() as u32 * BLOCK_TOKENS, history);
            }
            Row { at: second as f64, prompt, output, blocks: blocks.as_slice().into() }
        });
        Trace { name: format!("generated {self:?}").to_lowercase(), rows: rows.collect() }
    }
}
