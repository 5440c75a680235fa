//! Generated traffic, for when no trace is at hand.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;

use super::trace::{BLOCK_TOKENS, Row, Trace};

const ROWS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// Prompts of about 800 tokens, replies of about 150
    Chat,
    /// Prompts of about 1,500 tokens, replies of about 15
    Code,
    /// Conversations over documents of about 6,000 tokens, replies of about 300
    Documents,
    /// Agents whose shared histories grow to 32,000 tokens, replies of about 60
    Agents,
    /// Prompts of about 400 tokens, replies of about 2,000
    Reasoning,
    /// Prompts of about 500 tokens, replies of one
    Labels,
    /// Calls to embed about 1,500 tokens, in inputs of up to 512
    Embeddings,
    /// Prompts of about 40 tokens, replies of about 20: for a model on a CPU
    Tiny,
}

/// Traffic in which each request repeats an earlier one's prompt and adds a block to it.
struct Conversations {
    /// The blocks of each conversation that is under way.
    histories: Vec<Vec<u64>>,
    /// The chance that a turn has a next one.
    continues: f64,
    /// A history of more blocks than this ends.
    longest: usize,
    /// The blocks of the system prompt that all of them begin with.
    system_blocks: u64,
}

impl Conversations {
    fn new(at_once: usize, continues: f64, longest: usize, system_blocks: u64) -> Self {
        Self { histories: vec![Vec::new(); at_once], continues, longest, system_blocks }
    }

    /// The next turn of a random conversation. A new one opens with `opening` tokens.
    fn next_turn(&mut self, random: &mut StdRng, opening: u32) -> &[u64] {
        let at = random.random_range(0..self.histories.len());
        let history = &mut self.histories[at];
        let mut more = 1;
        if !random.random_bool(self.continues) || !(1..=self.longest).contains(&history.len()) {
            *history = (0..self.system_blocks).collect();
            more = opening.div_ceil(BLOCK_TOKENS);
        }
        history.extend((0..more).map(|_| random.random::<u64>()));
        history
    }
}

impl Kind {
    /// One request a second, with log-normal lengths.
    pub fn generate(self, seed: u64) -> Trace {
        let mut random = StdRng::seed_from_u64(seed);
        // The median prompt and output, and the standard deviation of their logarithms.
        let (prompt, output, spread) = match self {
            Self::Chat => (800.0, 150.0, 0.8),
            Self::Code => (1500.0, 15.0, 0.8),
            Self::Documents => (6000.0, 300.0, 0.8),
            Self::Agents => (3000.0, 60.0, 0.6),
            Self::Reasoning => (400.0, 2000.0, 0.5),
            Self::Labels => (500.0, 0.0, 0.8),
            Self::Embeddings => (1500.0, 0.0, 0.8),
            Self::Tiny => (40.0, 20.0, 0.3),
        };
        let mut conversations = match self {
            Self::Documents => Some(Conversations::new(40, 0.7, 128, 0)),
            Self::Agents => Some(Conversations::new(16, 0.96, 62, 8)),
            _ => None,
        };
        let rows = (0..ROWS).map(|second| {
            let mut length = |median: f64| {
                (median * (spread * random.sample::<f64, _>(StandardNormal).clamp(-3.0, 3.0)).exp())
                    .ceil() as u32
            };
            let (mut prompt, output) = (length(prompt), length(output));
            let output = output.max((self != Self::Embeddings).into());
            let mut blocks: &[u64] = &[];
            if let Some(conversations) = &mut conversations {
                blocks = conversations.next_turn(&mut random, prompt);
                prompt = blocks.len() as u32 * BLOCK_TOKENS;
            }
            Row { at: second as f64, prompt, output, blocks: blocks.into() }
        });
        Trace { name: format!("generated {self:?}").to_lowercase(), rows: rows.collect() }
    }
}
