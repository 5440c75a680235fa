//! The KV cache: reference-counted blocks, and freed ones that stay cached until they are reused.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

pub struct Blocks {
    total: usize,
    /// Free blocks that are not in the prefix cache. They are reused first.
    blank: usize,
    hashed: HashMap<u64, Block>,
    /// The hashed blocks that nobody holds, least recently freed first.
    freed: BTreeMap<u64, u64>,
    clock: u64,
}

struct Block {
    holders: u32,
    freed_at: u64,
}

impl Blocks {
    pub fn new(total: usize) -> Self {
        Self { total, blank: total, hashed: HashMap::default(), freed: BTreeMap::new(), clock: 0 }
    }

    pub fn free(&self) -> usize {
        self.blank + self.freed.len()
    }

    pub fn usage(&self) -> f64 {
        1.0 - self.free() as f64 / self.total as f64
    }

    /// Whether the block is cached, and if so whether using it would take a free one.
    pub fn find(&self, hash: u64) -> Option<bool> {
        self.hashed.get(&hash).map(|block| block.holders == 0)
    }

    /// Takes `count` free blocks; the caller has checked that there are enough.
    pub fn allocate(&mut self, count: usize) {
        let blank = count.min(self.blank);
        self.blank -= blank;
        for _ in blank..count {
            if let Some((_, hash)) = self.freed.pop_first() {
                self.hashed.remove(&hash);
            }
        }
    }

    /// Takes a reference to a cached block.
    pub fn share(&mut self, hash: u64) {
        if let Some(block) = self.hashed.get_mut(&hash) {
            if block.holders == 0 {
                self.freed.remove(&block.freed_at);
            }
            block.holders += 1;
        }
    }

    /// Puts a block that has become full in the prefix cache. If the cache already has that
    /// hash, the cached block is shared and this one is freed.
    pub fn publish(&mut self, hash: u64) {
        if let Entry::Vacant(place) = self.hashed.entry(hash) {
            place.insert(Block { holders: 1, freed_at: 0 });
        } else {
            self.share(hash);
            self.blank += 1;
        }
    }

    /// Frees a sequence's blocks from last to first, so that its beginning stays cached longest.
    pub fn release(&mut self, hashes: impl DoubleEndedIterator<Item = u64>, unhashed: usize) {
        self.blank += unhashed;
        for hash in hashes.rev() {
            let Some(block) = self.hashed.get_mut(&hash) else { continue };
            block.holders -= 1;
            if block.holders == 0 {
                self.clock += 1;
                block.freed_at = self.clock;
                self.freed.insert(self.clock, hash);
            }
        }
    }
}
