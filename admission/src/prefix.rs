//! Which prompts a backend probably still has in its prefix cache.

use std::hash::{BuildHasher, Hasher};

use foldhash::{HashMap, fast::FixedState};

/// In bytes. A shorter prefix saves too little prefill to route by.
const FIRST_CHECKPOINT: u64 = 512;
/// A backend remembers at most twice this many checkpoints, about 2 MiB.
const CHECKPOINTS_PER_GENERATION: usize = 28_000;

/// Hashes of a prompt's prefixes, taken at checkpoints. Each checkpoint is a sixteenth further than
/// the last, so a megabyte has about a hundred and a match is at most 6% short.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefix {
    /// Each hash, with the fraction of the prompt that it covers.
    checkpoints: Vec<(u64, f32)>,
}

impl Prefix {
    /// From the prompt's bytes. Prompts match only within one `scope` (model and cache salt).
    pub fn of_text(scope: u64, parts: &[&[u8]]) -> Self {
        let mut rest = parts.iter().copied();
        let mut part: &[u8] = &[];
        let (mut hash, mut done) = (scope, 0);
        Self::from_hashes(parts.iter().map(|part| part.len() as u64).sum(), |end| {
            while done < end {
                if part.is_empty() {
                    part = rest.next()?;
                }
                let (piece, later) = part.split_at(part.len().min((end - done) as usize));
                let mut hasher = FixedState::with_seed(hash).build_hasher();
                hasher.write(piece);
                (hash, done, part) = (hasher.finish(), done + piece.len() as u64, later);
            }
            Some(hash)
        })
    }

    /// Calls `hash_up_to` with each checkpoint's length in bytes, in rising order.
    pub fn from_hashes(bytes: u64, mut hash_up_to: impl FnMut(u64) -> Option<u64>) -> Self {
        let checkpoints = std::iter::successors(Some(FIRST_CHECKPOINT), |end| {
            Some(end + FIRST_CHECKPOINT.max(end / 16))
        })
        .take_while(|&end| end <= bytes)
        .map_while(|end| Some((hash_up_to(end)?, end as f32 / bytes as f32)));
        Self { checkpoints: checkpoints.collect() }
    }
}

/// Models the engine's cache as least-recently-used: a prefix is gone once a cacheful of other
/// tokens has been written since its last use.
#[derive(Default)]
pub(crate) struct PrefixIndex {
    /// Tokens that the backend has computed for us.
    written: f64,
    /// From a checkpoint's hash to `written` at its last use. When `recent` fills up it becomes
    /// `older`.
    recent: HashMap<u64, f64>,
    older: HashMap<u64, f64>,
}

impl PrefixIndex {
    /// The fraction of the prompt that a cache of `capacity` tokens holds.
    pub fn held(&self, prefix: &Prefix, capacity: f64) -> f64 {
        let fresh = |&(hash, _): &(u64, f32)| {
            let used = self.recent.get(&hash).or_else(|| self.older.get(&hash));
            used.is_some_and(|used| self.written - used < capacity)
        };
        if !prefix.checkpoints.first().is_some_and(fresh) {
            return 0.0;
        }
        // Using a prefix uses every shorter one, so the fresh checkpoints come first.
        let count = prefix.checkpoints.partition_point(fresh);
        count.checked_sub(1).map_or(0.0, |last| f64::from(prefix.checkpoints[last].1))
    }

    /// The tokens that the backend has computed for us so far.
    pub fn written(&self) -> f64 {
        self.written
    }

    /// Notes that the backend holds this prompt, and computed `tokens` more to do so.
    pub fn touch(&mut self, prefix: &Prefix, tokens: f64) {
        self.written += tokens;
        if self.recent.len() + prefix.checkpoints.len() > CHECKPOINTS_PER_GENERATION {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.extend(prefix.checkpoints.iter().map(|&(hash, _)| (hash, self.written)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(scope: u64, shared: usize, tail: u8) -> Prefix {
        Prefix::of_text(scope, &[&[vec![b'a'; shared], vec![tail; 20_000 - shared]].concat()])
    }

    #[test]
    fn finds_the_shared_part_within_one_scope_until_it_is_pushed_out() {
        let mut index = PrefixIndex::default();
        index.touch(&prompt(1, 10_000, b'x'), 5000.0);
        assert!((0.47..=0.5).contains(&index.held(&prompt(1, 10_000, b'y'), 8000.0)));
        assert_eq!(index.held(&prompt(2, 10_000, b'x'), 8000.0), 0.0);
        index.touch(&Prefix::default(), 8000.0);
        assert_eq!(index.held(&prompt(1, 10_000, b'x'), 8000.0), 0.0);
    }

    #[test]
    fn memory_is_bounded() {
        let mut index = PrefixIndex::default();
        (0..5000).for_each(|n| {
            index.touch(&Prefix::from_hashes(20_000, |end| Some(n << 20 | end)), 0.0)
        });
        assert!(index.recent.len() + index.older.len() <= 2 * CHECKPOINTS_PER_GENERATION);
    }
}
