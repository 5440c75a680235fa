//! A model of vLLM's V1 scheduler, with no I/O and no clock: continuous batching, chunked
//! prefill, KV blocks, prefix caching and preemption by recomputation, first come first served.

mod blocks;
mod profile;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use anteroom_admission::{EngineReport, Seconds};

use self::blocks::Blocks;
pub use self::profile::{Profile, positive};
use crate::stable_hash;

#[derive(Clone, Debug)]
pub struct Request {
    pub id: u64,
    pub prompt: u32,
    /// The tokens that it will generate, context permitting.
    pub output: u32,
    /// Chained hashes of the prompt's leading full blocks. Later blocks are its own.
    pub hashes: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooLong,
    QueueFull,
}

/// One token of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub id: u64,
    /// From 1.
    pub number: u32,
    pub is_last: bool,
    /// Prompt tokens that came from the cache.
    pub cached: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    pub cache_queries: u64,
    pub cache_hits: u64,
}

struct Sequence {
    request: Request,
    generated: u32,
    computed: u32,
    /// Tokens granted in the step that is under way.
    granted: u32,
    /// Blocks held, and how many of the first of those are in the prefix cache.
    blocks: usize,
    hashed: usize,
    cached: Option<u32>,
}

impl Sequence {
    fn total(&self) -> u32 {
        self.request.prompt + self.generated
    }

    fn hash(&self, block: usize) -> u64 {
        self.request
            .hashes
            .get(block)
            .copied()
            .unwrap_or_else(|| stable_hash((self.request.id, block)))
    }

    fn release(&mut self, cache: &mut Blocks) {
        cache.release((0..self.hashed).map(|block| self.hash(block)), self.blocks - self.hashed);
        (self.blocks, self.hashed, self.computed, self.granted) = (0, 0, 0, 0);
    }
}

pub struct Engine {
    /// Its costs may be changed between steps.
    pub profile: Profile,
    pub counters: Counters,
    cache: Blocks,
    /// In the order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Engine {
    pub fn new(profile: Profile) -> Self {
        let cache = Blocks::new((profile.kv_tokens / profile.block_size) as usize);
        Self {
            profile,
            counters: Counters::default(),
            cache,
            running: Vec::new(),
            waiting: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What its `/metrics` would say.
    pub fn report(&self) -> EngineReport {
        EngineReport {
            running: Some(self.running.len() as f64),
            waiting: Some(self.waiting.len() as f64),
            kv_usage: Some(self.cache.usage()),
            kv_tokens: Some(self.profile.kv_tokens as f64),
            activity: self.counters.generated_tokens as f64,
        }
    }

    pub fn add(&mut self, mut request: Request) -> Result<(), Refusal> {
        request.prompt = request.prompt.max(1);
        let room = self.profile.longest_sequence().saturating_sub(request.prompt);
        if room == 0 {
            return Err(Refusal::TooLong);
        } else if self.len() >= self.profile.max_num_queued_reqs {
            return Err(Refusal::QueueFull);
        }
        request.output = request.output.clamp(1, room);
        let fresh = Sequence {
            request,
            generated: 0,
            computed: 0,
            granted: 0,
            blocks: 0,
            hashed: 0,
            cached: None,
        };
        self.waiting.push_back(fresh);
        Ok(())
    }

    pub fn abort(&mut self, id: u64) {
        match self.running.iter().position(|sequence| sequence.request.id == id) {
            Some(at) => self.running.remove(at).release(&mut self.cache),
            None => self.waiting.retain(|sequence| sequence.request.id != id),
        }
    }

    /// Plans a step and returns how long it takes, or `None` if there is nothing to do.
    pub fn begin_step(&mut self) -> Option<Seconds> {
        let mut budget = self.profile.max_num_batched_tokens as u32;
        let preemptions = self.counters.preemptions;
        self.grant_running(&mut budget);
        if self.counters.preemptions == preemptions {
            while budget > 0
                && (self.running.len() as i64) < self.profile.max_num_seqs
                && self.admit(&mut budget)
            {}
        }
        let (mut prefill, mut sequences, mut context) = (0.0, 0.0, 0.0);
        for sequence in self.running.iter().filter(|sequence| sequence.granted > 0) {
            sequences += 1.0;
            if sequence.generated > 0 && sequence.total() - sequence.computed == 1 {
                context += f64::from(sequence.total());
            } else {
                prefill += f64::from(sequence.granted);
            }
        }
        (!self.is_empty())
            .then(|| self.profile.base() + self.profile.time(prefill, sequences, context))
    }

    fn blocks_for(&self, tokens: u32) -> usize {
        tokens.div_ceil(self.profile.block_size as u32) as usize
    }

    fn grant_running(&mut self, budget: &mut u32) {
        let mut at = 0;
        while at < self.running.len() && *budget > 0 {
            let sequence = &self.running[at];
            let grant = (sequence.total() - sequence.computed).min(*budget);
            let needed = self.blocks_for(sequence.computed + grant).saturating_sub(sequence.blocks);
            if needed > self.cache.free() {
                // The newest goes, which may be this one; then the same place is tried again.
                if let Some(mut victim) = self.running.pop() {
                    victim.release(&mut self.cache);
                    self.waiting.push_front(victim);
                    self.counters.preemptions += 1;
                }
                continue;
            }
            self.cache.allocate(needed);
            self.running[at].blocks += needed;
            self.running[at].granted = grant;
            *budget -= grant;
            at += 1;
        }
    }

    /// Starts the head of the queue, if all of it would fit. Nobody behind it is tried.
    fn admit(&mut self, budget: &mut u32) -> bool {
        let Some(head) = self.waiting.front() else { return false };
        let block_size = self.profile.block_size as u32;
        let most =
            if self.profile.prefix_cache { ((head.total() - 1) / block_size) as usize } else { 0 };
        let (hits, revived) = (0..most)
            .map_while(|block| self.cache.find(head.hash(block)))
            .fold((0, 0), |(hits, revived), is_free| (hits + 1, revived + usize::from(is_free)));
        if self.blocks_for(head.total()) - hits + revived > self.cache.free() {
            return false;
        }
        let Some(mut sequence) = self.waiting.pop_front() else { return false };
        (0..hits).for_each(|block| self.cache.share(sequence.hash(block)));
        sequence.hashed = hits;
        sequence.computed = hits as u32 * block_size;
        sequence.granted = (sequence.total() - sequence.computed).min(*budget);
        sequence.blocks = self.blocks_for(sequence.computed + sequence.granted);
        self.cache.allocate(sequence.blocks - hits);
        if sequence.cached.is_none() {
            sequence.cached = Some(sequence.computed);
            self.counters.cache_queries += u64::from(sequence.request.prompt);
            self.counters.cache_hits += u64::from(sequence.computed);
        }
        *budget -= sequence.granted;
        self.running.push(sequence);
        true
    }

    /// Completes the step, and adds the tokens that it produced to `tokens`.
    pub fn end_step(&mut self, tokens: &mut Vec<Token>) {
        let Self { running, cache, counters, profile, .. } = self;
        running.retain_mut(|sequence| {
            let granted = std::mem::take(&mut sequence.granted);
            sequence.computed += granted;
            while profile.prefix_cache
                && (sequence.hashed as i64 + 1) * profile.block_size <= sequence.computed.into()
            {
                cache.publish(sequence.hash(sequence.hashed));
                sequence.hashed += 1;
            }
            if granted == 0 || sequence.computed < sequence.total() {
                return true;
            }
            sequence.generated += 1;
            counters.generated_tokens += 1;
            if sequence.generated == 1 {
                counters.prompt_tokens += u64::from(sequence.request.prompt);
            }
            let is_last = sequence.generated == sequence.request.output;
            let cached = sequence.cached.unwrap_or(0);
            tokens.push(Token {
                id: sequence.request.id,
                number: sequence.generated,
                is_last,
                cached,
            });
            if is_last {
                sequence.release(cache);
            }
            !is_last
        });
    }
}
