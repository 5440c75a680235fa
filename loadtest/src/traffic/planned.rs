//! One request of a schedule: its prompt, its sequences and its work.

use std::sync::Arc;

use anteroom_admission::Seconds;
use foldhash::HashSet;

use super::trace::{BLOCK_TOKENS, Row};
use crate::engine::{Profile, Request};
use crate::stable_hash;

#[derive(Clone, Debug)]
pub struct Planned {
    pub at: Seconds,
    pub prompt: u32,
    /// 0 for a call to embed the prompt.
    pub output: u32,
    /// An index into the run's clients.
    pub client: usize,
    blocks: Arc<[u64]>,
    /// Differs for each pass through the trace, so that passes share no prompts.
    salt: u64,
    /// Differs for each request, so that the text beyond `blocks` is its own.
    serial: u64,
    /// How many of the prompt's first tokens an earlier request also had.
    shared: u32,
}

/// Finds how much of each prompt a perfect cache would hold. The requests are in order of time.
pub(super) fn mark_shared(requests: &mut [Planned]) {
    let mut seen = HashSet::default();
    for request in requests.iter_mut().filter(|request| request.shares_prefixes()) {
        let repeated = request.chain().into_iter().filter(|&hash| !seen.insert(hash));
        request.shared = repeated.count() as u32 * BLOCK_TOKENS;
    }
}

impl Planned {
    pub(super) fn new(row: &Row, at: Seconds, client: usize, salt: u64, serial: u64) -> Self {
        let Row { prompt, output, .. } = *row;
        Self { at, prompt, output, client, blocks: row.blocks.clone(), salt, serial, shared: 0 }
    }

    /// For each `BLOCK_TOKENS` of the prompt, a hash of that block and all before it.
    pub fn chain(&self) -> Vec<u64> {
        let ids = (0..self.prompt.div_ceil(BLOCK_TOKENS) as usize)
            .map(|at| self.blocks.get(at).ok_or(self.serial));
        let hashes = ids.scan(self.salt, |hash, id| {
            *hash = stable_hash((*hash, id));
            Some(*hash)
        });
        hashes.collect()
    }

    pub fn shares_prefixes(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub fn is_embedding(&self) -> bool {
        self.output == 0
    }

    /// The length of each prompt in the request. An embedding call has one for each block.
    fn inputs(&self) -> impl Iterator<Item = u32> {
        let size = if self.is_embedding() { BLOCK_TOKENS } else { self.prompt };
        (0..self.prompt).step_by(size as usize).map(move |from| size.min(self.prompt - from))
    }

    /// The request as a server's sequences, with ids from `first_id`.
    pub fn sequences(&self, first_id: u64, profile: &Profile) -> Vec<Request> {
        let mut hashes = Vec::new();
        if self.shares_prefixes() && profile.prefix_cache {
            let (chain, size) = (self.chain(), profile.block_size);
            let hash = |block: u32| {
                stable_hash((chain[((block * size - 1) / BLOCK_TOKENS) as usize], block))
            };
            hashes.extend((1..=self.prompt / size).map(hash));
        }
        let sequence = |(prompt, id)| Request {
            id,
            prompt,
            output: self.output,
            hashes: std::mem::take(&mut hashes),
        };
        self.inputs().zip(first_id..).map(sequence).collect()
    }

    pub fn prefill_work(&self, profile: &Profile) -> Seconds {
        self.inputs().map(|tokens| profile.prefill_work(tokens, self.shared)).sum()
    }

    /// The least engine time that the request can take.
    pub fn work(&self, profile: &Profile) -> Seconds {
        self.prefill_work(profile) + profile.decode_work(self.prompt, 0..self.output)
    }
}
