//! Finds the few bytes that matter in JSON text, 64 at a time. Nearly all of a request and of a
//! reply passes through here.

use wide::u8x16;

const BLOCK: usize = 64;

/// Finds quotes and backslashes, and also braces if `BRACES` is set, or else control characters.
pub struct Delimiters<'a, const BRACES: bool> {
    bytes: &'a [u8],
    /// The block last looked at, and a bit for each delimiter in it.
    block: usize,
    mask: u64,
}

impl<'a, const BRACES: bool> Delimiters<'a, BRACES> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, block: usize::MAX, mask: 0 }
    }

    /// The position of the first delimiter at or after `from`.
    #[inline]
    pub fn find(&mut self, from: usize) -> Option<usize> {
        match self.mask >> (from % BLOCK) {
            ahead if ahead != 0 && from / BLOCK == self.block => {
                Some(from + ahead.trailing_zeros() as usize)
            }
            _ => self.search(from),
        }
    }

    #[inline(never)]
    fn search(&mut self, from: usize) -> Option<usize> {
        let mut from = if from / BLOCK == self.block { (self.block + 1) * BLOCK } else { from };
        while from < self.bytes.len() {
            self.block = from / BLOCK;
            let (rest, mut last) = (&self.bytes[self.block * BLOCK..], None);
            let block = rest.first_chunk().unwrap_or_else(|| {
                let padded = last.insert([b' '; BLOCK]);
                padded[..rest.len()].copy_from_slice(rest);
                padded
            });
            self.mask = Self::mask_of(block);
            match self.mask >> (from % BLOCK) {
                0 => from = (self.block + 1) * BLOCK,
                ahead => return Some(from + ahead.trailing_zeros() as usize),
            }
        }
        None
    }

    fn mask_of(block: &[u8; BLOCK]) -> u64 {
        block.as_chunks().0.iter().rev().fold(0, |mask, &bytes| {
            let bytes = u8x16::from_array(bytes);
            let is = |byte| bytes.simd_eq(u8x16::splat(byte));
            // Flipping bit 1 turns a quote (0x22) into 0x20 and keeps control characters below
            // 0x20, so one comparison finds both.
            let flipped = bytes ^ u8x16::splat(0x02);
            let others = match BRACES {
                true => is(b'"') | is(b'{') | is(b'}'),
                false => flipped.min(u8x16::splat(0x20)).simd_eq(flipped),
            };
            mask << 16 | u64::from((is(b'\\') | others).to_bitmask())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn finds_what_a_plain_search_does(text in "([a-zé !#]{0,90}[\"\\\\{}\n\u{1f}\u{7f}]?){0,5}", starts in prop::collection::vec(0..400usize, 30)) {
            let bytes = text.as_bytes();
            let (mut braces, mut controls) = (Delimiters::<true>::new(bytes), Delimiters::<false>::new(bytes));
            for from in starts {
                let plain = |delimiters: &[u8]| (from..bytes.len()).find(|&at| delimiters.contains(&bytes[at]));
                prop_assert_eq!(braces.find(from), plain(b"\"\\{}"));
                prop_assert_eq!(controls.find(from), plain(b"\"\\\n\x1f"));
            }
        }
    }
}
