//! The kinds of traffic and server that each table is crossed with.

use anteroom_config::Span;
use clap::ValueEnum;

use crate::engine::Profile;
use crate::traffic::Kind;

/// With blocks this large, caching a long history takes little time to simulate.
const AGENT_BLOCK_SIZE: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Shape {
    /// Streamed chat
    Chat,
    /// Long prompts with short replies
    Code,
    /// Replies of thousands of tokens
    Reasoning,
    /// Long shared histories with short turns, and a prefix cache
    Agents,
    /// Unstreamed replies of one token
    Labels,
    /// Embeddings, with several inputs in each call
    Embeddings,
    /// Chat that is not streamed
    Unstreamed,
    /// Chat with 10% step noise, and a pause of 300 ms about every 20 s
    Noisy,
    /// Chat in which half the streams show nothing until their end
    Silent,
    /// Chat that waits about 1 s before it reaches the engine's queue
    Delayed,
    /// Chat with 8 tokens in each chunk
    Chunked,
    /// Chat on four engines behind one URL
    FourEngines,
    /// Chat that is prefilled on another engine
    SeparatePrefill,
}

impl Shape {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn traffic(self) -> Kind {
        match self {
            Self::Code => Kind::Code,
            Self::Reasoning => Kind::Reasoning,
            Self::Agents => Kind::Agents,
            Self::Labels => Kind::Labels,
            Self::Embeddings => Kind::Embeddings,
            _ => Kind::Chat,
        }
    }

    pub fn is_streamed(self) -> bool {
        !matches!(self, Self::Labels | Self::Embeddings | Self::Unstreamed)
    }

    pub fn apply(self, mut profile: Profile) -> Profile {
        profile.prefix_cache &= self == Self::Agents;
        let server = &mut profile.irregularities;
        match self {
            Self::Agents => profile.block_size = AGENT_BLOCK_SIZE,
            Self::Noisy => (server.step_noise, server.pause) = (0.1, Span::from_millis(300)),
            Self::Silent => server.silent_streams = 0.5,
            Self::Delayed => server.delay_before_queue = Span::from_secs(1),
            Self::Chunked => server.tokens_per_chunk = 8,
            Self::FourEngines => server.data_parallel_size = 4,
            Self::SeparatePrefill => server.separate_prefill = true,
            _ => {}
        }
        profile
    }
}
