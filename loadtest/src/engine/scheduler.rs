//! One engine, as a model of vLLM's V1 scheduler: continuous batching, chunked
//! prefill, KV blocks, prefix caching and preemption by recomputation, first come first served.

use std::collections::VecDeque;

use anteroom_admission::{EngineReport, Seconds};

use super::blocks::Blocks;
use super::profile::Profile;
use super::step_time::Batch;
use crate::stable_hash;

#[derive(Clone, Debug)]
pub struct Request {
    pub id: u64,
    pub prompt: u32,
    /// The tokens that it will generate, unless the context fills first.
    pub output: u32,
    /// Chained hashes of its first full blocks. No other request shares the later ones.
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
    /// Whether the server now sends this token, and those it has held back, to the client.
    pub ends_chunk: bool,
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
    /// Another engine has prefilled it, and hands over the KV blocks when it is admitted.
    is_prefilled: bool,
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

pub struct Scheduler {
    pub profile: Profile,
    pub counters: Counters,
    cache: Blocks,
    /// In the order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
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

    #[cfg(test)]
    pub(super) fn free_blocks(&self) -> usize {
        self.cache.free()
    }

    /// What its `/metrics` would say.
    pub fn report(&self) -> EngineReport {
        EngineReport {
            running: Some(self.running.len() as f64),
            waiting: Some(self.waiting.len() as f64),
            kv_usage: Some(self.cache.usage()),
            kv_tokens: Some(self.profile.kv_tokens.into()),
            activity: self.counters.generated_tokens as f64,
        }
    }

    /// The request must fit in the context, with at least one token of prompt and of output.
    pub(super) fn add(&mut self, request: Request, is_prefilled: bool) {
        let fresh = Sequence {
            request,
            generated: 0,
            computed: 0,
            granted: 0,
            blocks: 0,
            hashed: 0,
            cached: None,
            is_prefilled,
        };
        self.waiting.push_back(fresh);
    }

    /// Returns the tokens that had been computed for it.
    pub(super) fn abort(&mut self, id: u64) -> u32 {
        let Some(at) = self.running.iter().position(|sequence| sequence.request.id == id) else {
            self.waiting.retain(|sequence| sequence.request.id != id);
            return 0;
        };
        let mut sequence = self.running.remove(at);
        let computed = sequence.computed;
        sequence.release(&mut self.cache);
        computed
    }

    /// Plans a step and returns how long it takes, or `None` if there is nothing to do.
    pub(super) fn begin_step(&mut self) -> Option<Seconds> {
        let mut budget = self.profile.max_num_batched_tokens;
        let preemptions = self.counters.preemptions;
        self.grant_running(&mut budget);
        if self.counters.preemptions == preemptions {
            while budget > 0
                && self.running.len() < self.profile.max_num_seqs as usize
                && self.admit(&mut budget)
            {}
        }
        let mut batch = Batch::default();
        for sequence in self.running.iter().filter(|sequence| sequence.granted > 0) {
            let is_past_prompt = sequence.generated > 0 || sequence.is_prefilled;
            if is_past_prompt && sequence.total() - sequence.computed == 1 {
                batch.decode(1.0, sequence.total().into());
            } else {
                batch.prefill(sequence.granted.into(), sequence.computed.into());
            }
        }
        (!self.is_empty()).then(|| self.profile.step_times.time(&batch))
    }

    fn blocks_for(&self, tokens: u32) -> usize {
        tokens.div_ceil(self.profile.block_size) as usize
    }

    /// Gives each running sequence its tokens for this step, oldest first.
    fn grant_running(&mut self, budget: &mut u32) {
        let mut at = 0;
        while at < self.running.len() && *budget > 0 {
            let sequence = &self.running[at];
            let grant = (sequence.total() - sequence.computed).min(*budget);
            let end = sequence.computed + grant;
            let has_room = end as usize <= sequence.blocks * self.profile.block_size as usize;
            let needed = if has_room { 0 } else { self.blocks_for(end) - sequence.blocks };
            if needed > self.cache.free() {
                // Preempts the newest sequence, which may be this one, and tries again.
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

    /// Starts the head of the queue if all its tokens would fit in the cache. If they would
    /// not, the requests behind it wait too.
    fn admit(&mut self, budget: &mut u32) -> bool {
        let Some(head) = self.waiting.front() else { return false };
        let block_size = self.profile.block_size;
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
        let hit_tokens = hits as u32 * block_size;
        let is_handed_over = sequence.is_prefilled && sequence.cached.is_none();
        sequence.computed = if is_handed_over { sequence.total() - 1 } else { hit_tokens };
        sequence.granted = (sequence.total() - sequence.computed).min(*budget);
        sequence.blocks = self.blocks_for(sequence.computed + sequence.granted);
        self.cache.allocate(sequence.blocks - hits);
        if sequence.cached.is_none() {
            sequence.cached = Some(hit_tokens);
            self.counters.cache_queries += u64::from(sequence.request.prompt);
            self.counters.cache_hits += u64::from(hit_tokens);
        }
        *budget -= sequence.granted;
        self.running.push(sequence);
        true
    }

    /// Completes the step, and adds the tokens that it produced to `tokens`.
    pub(super) fn end_step(&mut self, tokens: &mut Vec<Token>) {
        let Self { running, cache, counters, profile, .. } = self;
        running.retain_mut(|sequence| {
            let granted = std::mem::take(&mut sequence.granted);
            sequence.computed += granted;
            while profile.prefix_cache
                && (sequence.hashed as u32 + 1) * profile.block_size <= sequence.computed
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
                ends_chunk: true,
                cached,
            });
            if is_last {
                sequence.release(cache);
            }
            !is_last
        });
    }
}
