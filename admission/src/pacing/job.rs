//! The sizes of a request and of an engine's load.

use std::ops::{Add, Mul, Sub};

use super::model::Work;
use crate::Seconds;

/// A request as one backend would see it.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// Prompt tokens to compute, and those believed to be in the backend's prefix cache.
    pub fresh: f64,
    pub cached: f64,
    /// At least 1.
    pub sequences: f64,
    /// Expected tokens, over all sequences.
    pub output: f64,
    pub streamed: bool,
    /// Its class's objective; infinite if there is none.
    pub inter_token: Seconds,
}

impl Job {
    pub fn prefill(&self) -> Work {
        Work::prefill(self.fresh, self.cached)
    }

    pub fn cost(&self) -> f64 {
        crate::estimate::cost(self.prompt(), self.cached, self.output)
    }

    pub fn prompt(&self) -> f64 {
        self.fresh + self.cached
    }

    /// Whether it goes on after its first token. Embeddings and one-token labels do not.
    pub fn decodes(&self) -> bool {
        self.output > self.sequences
    }

    /// Whether the gateway can expect to see when its prefill ends.
    pub fn shows_start(&self) -> bool {
        self.streamed || !self.decodes()
    }

    /// What it adds to the engine's load, halfway through its reply.
    pub fn load(&self) -> Load {
        Load { sequences: self.sequences, tokens: self.prompt() + self.output / 2.0 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub sequences: f64,
    /// Tokens of context.
    pub tokens: f64,
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sequences: self.sequences + other.sequences, tokens: self.tokens + other.tokens }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Load {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { sequences: self.sequences * factor, tokens: self.tokens * factor }
    }
}
