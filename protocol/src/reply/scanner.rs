//! Finds the usage in a JSON reply as it passes, holding none of the rest.
//!
//! Only a top-level object counts: replies echo tool schemas and tool calls, where a client
//! could plant one of its own.

use smallvec::SmallVec;

use super::usage::{TokenCounts, Usage};
use crate::json::Delimiters;

/// A usage object is a few hundred bytes; a larger one is not read.
const MAX_OBJECT: usize = 4096;
const MAX_KEY: usize = 16;

#[derive(Default)]
pub struct UsageScanner {
    /// How many objects are open. Arrays do not count.
    depth: usize,
    in_string: bool,
    /// The last piece ended in a backslash.
    escaped: bool,
    /// The start of the latest string at the top level, which is the key of what follows it.
    key: SmallVec<[u8; MAX_KEY]>,
    /// While within a usage object, what earlier pieces held of it.
    object: Option<Vec<u8>>,
    counts: TokenCounts,
}

impl UsageScanner {
    /// Starts from the counts that some engines give in the reply's headers.
    pub fn with_headers<'a>(header: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        Self { counts: TokenCounts::from_headers(header), ..Self::default() }
    }

    pub fn usage(&self) -> Option<Usage> {
        self.counts.usage()
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let (mut delimiters, mut next) =
            (Delimiters::<true>::new(bytes), usize::from(self.escaped));
        // The part of this piece that belongs to the current key, and where the usage object starts in it.
        let (mut key, mut object_from) = (0..if self.is_in_key() { bytes.len() } else { 0 }, 0);
        while let Some(at) = delimiters.find(next) {
            next = at + 1;
            match (bytes[at], self.in_string) {
                (b'\\', true) => next += 1,
                (b'"', _) => {
                    self.in_string = !self.in_string;
                    if self.is_in_key() {
                        self.key.clear();
                        key = next..bytes.len();
                    } else if self.depth == 1 {
                        key.end = at;
                    }
                }
                (b'{', false) => {
                    self.depth += 1;
                    if self.depth == 2 {
                        self.keep_key(&bytes[std::mem::take(&mut key)]);
                        (self.object, object_from) =
                            (TokenCounts::is_field(&self.key).then(Vec::new), at);
                    }
                }
                (b'}', false) => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth == 1 {
                        self.keep_object(&bytes[object_from..next]);
                        let counts =
                            self.object.take().and_then(|object| TokenCounts::parse(&object));
                        self.counts = counts.map_or(self.counts, |counts| self.counts.or(counts));
                    }
                }
                _ => {}
            }
        }
        self.escaped = next > bytes.len();
        if self.depth > 0 {
            self.keep_key(&bytes[key]);
            self.keep_object(&bytes[object_from..]);
        }
    }

    fn is_in_key(&self) -> bool {
        self.in_string && self.depth == 1
    }

    fn keep_key(&mut self, piece: &[u8]) {
        self.key.extend_from_slice(&piece[..piece.len().min(MAX_KEY - self.key.len())]);
    }

    fn keep_object(&mut self, piece: &[u8]) {
        self.object.take_if(|object| object.len() + piece.len() > MAX_OBJECT);
        if let Some(object) = &mut self.object {
            object.extend_from_slice(piece);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_only_the_top_level_usage_wherever_the_reply_is_split() {
        let reply = br#"{"tools":[{"usage":{"prompt_tokens":1}}],"text":"\\\"usage\":{\\","usage" : {"prompt_tokens":37,
            "completion_tokens":16,"prompt_tokens_details":{"cached_tokens":3}},"more":{"usage":{"prompt_tokens":2}}}"#;
        for at in 0..reply.len() {
            let mut scanner = UsageScanner::default();
            scanner.feed(&reply[..at]);
            scanner.feed(&reply[at..]);
            let usage = scanner.usage().unwrap();
            assert_eq!(
                (usage.prompt, usage.output, usage.cached),
                (37, 16, Some(3)),
                "split at {at}"
            );
        }
    }
}
