//! The mock's language model. Each word is a function of all the text before it, so an answer
//! that is continued from any of its prefixes comes out the same as the uncut one.

use crate::{WORDS, stable_hash};

pub const BYTES_PER_TOKEN: usize = 4;

/// The text so far, as far as the next word depends on it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    hash: u64,
    /// The hash just before the last space. The word that began there was chosen by it.
    word_start: u64,
    /// How many bytes of that word have come, if the text ends in the middle of it.
    partial: usize,
}

fn word(hash: u64, offset: usize) -> &'static str {
    WORDS[(stable_hash(hash) as usize).wrapping_add(offset) % WORDS.len()]
}

impl Context {
    pub fn read(&mut self, text: &[u8]) {
        for &byte in text {
            if byte == b' ' {
                (self.word_start, self.partial) = (self.hash, 1);
            } else if self.partial > 0 {
                let is_on_track = word(self.word_start, 0).as_bytes()[self.partial] == byte;
                self.partial = if is_on_track { (self.partial + 1) % BYTES_PER_TOKEN } else { 0 };
            }
            // FNV-1a's step.
            self.hash = (self.hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    /// Ends a message, as a chat template does. It changes what follows, and costs no token.
    pub fn end_message(&mut self) {
        *self = Self { hash: stable_hash(self.hash), ..Self::default() };
    }

    /// The tokens of the choice with this index, without end. Up to 32 choices each begin with a
    /// different word.
    pub fn generate(mut self, mut choice: usize) -> impl Iterator<Item = &'static str> + Send {
        std::iter::repeat_with(move || {
            let token = match self.partial {
                0 => word(self.hash, std::mem::take(&mut choice)),
                from => &word(self.word_start, 0)[from..],
            };
            self.read(token.as_bytes());
            token
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_continued_from_any_byte_equals_the_uncut_text() {
        let mut prompt = Context::default();
        prompt.read(b"Tell me a story.");
        let whole: String = prompt.generate(0).take(50).collect();
        for cut in 0..whole.len() {
            let mut context = prompt;
            context.read(&whole.as_bytes()[..cut]);
            let rest: String = context.generate(0).take(50 - cut / BYTES_PER_TOKEN).collect();
            assert_eq!(rest, whole[cut..]);
        }
    }
}
