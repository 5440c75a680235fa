//! Finds the usage in a JSON reply as it passes, holding none of the rest.
//!
//! Only a top-level object counts: replies echo tool schemas and tool calls, where a client
//! could plant one of its own.

use memchr::{memchr2, memchr3};

use super::usage::Counts;

/// A usage object is a few hundred bytes; a larger one is not read.
const MAX_OBJECT: usize = 4096;
const MAX_KEY: usize = 16;

#[derive(Default)]
pub struct Skimmer {
    /// In objects; arrays do not count.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the latest string at the top level, which is the key of what follows it.
    key: Vec<u8>,
    object: Option<Vec<u8>>,
    pub counts: Counts,
}

impl Skimmer {
    pub fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let stop = match (self.escaped, self.in_string) {
                (true, _) => Some(0),
                (_, true) => memchr2(b'"', b'\\', bytes),
                (_, false) => memchr3(b'"', b'{', b'}', bytes),
            };
            let (piece, rest) = bytes.split_at(stop.map_or(bytes.len(), |at| at + 1));
            bytes = rest;
            self.keep(piece);
            if std::mem::take(&mut self.escaped) {
                continue;
            }
            match stop.map(|at| piece[at]) {
                Some(b'\\') => self.escaped = true,
                Some(b'"') => {
                    self.in_string = !self.in_string;
                    if self.in_string && self.depth == 1 {
                        self.key.clear();
                    }
                }
                Some(b'{') => self.open(),
                Some(_) => self.close(),
                None => {}
            }
        }
    }

    fn keep(&mut self, piece: &[u8]) {
        if self.in_string && self.depth == 1 {
            self.key.extend(piece.iter().take(MAX_KEY - self.key.len()));
        }
        self.object.take_if(|object| object.len() + piece.len() > MAX_OBJECT);
        if let Some(object) = &mut self.object {
            object.extend_from_slice(piece);
        }
    }

    fn open(&mut self) {
        if self.depth == 1 && self.key.strip_suffix(b"\"").is_some_and(Counts::is_named) {
            let mut object = Vec::with_capacity(256);
            object.push(b'{');
            self.object = Some(object);
        }
        self.depth += 1;
    }

    fn close(&mut self) {
        self.depth = self.depth.saturating_sub(1);
        let ended = self.object.take_if(|_| self.depth == 1);
        if let Some(counts) = ended.and_then(|object| Counts::parse(&object)) {
            self.counts = self.counts.over(counts);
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
            let mut skimmer = Skimmer::default();
            skimmer.feed(&reply[..at]);
            skimmer.feed(&reply[at..]);
            let usage = skimmer.counts.usage().unwrap();
            assert_eq!(
                (usage.prompt, usage.output, usage.cached),
                (37, 16, Some(3)),
                "split at {at}"
            );
        }
    }
}
