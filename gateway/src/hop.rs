//! The headers that concern one connection, and so are passed on in neither direction.

use smallvec::SmallVec;

/// Each header's name is compared with each word, before any key is checked. Real lists have two.
const MAX_WORDS: usize = 16;

/// The first words of a header such as `Connection`, which may be given several times.
#[derive(Default)]
pub struct Words<'a>(SmallVec<[&'a [u8]; 2]>);

impl<'a> Words<'a> {
    pub fn add(&mut self, list: &'a [u8]) {
        let words = list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        self.0.extend(words.take(MAX_WORDS - self.0.len()));
    }

    pub fn contains(&self, word: &str) -> bool {
        self.0.iter().any(|listed| listed.eq_ignore_ascii_case(word.as_bytes()))
    }
}

/// `name` is in lower case, and `connection` is what the message's `Connection` header lists.
pub fn ends_here(name: &str, connection: &Words) -> bool {
    matches!(
        name,
        "connection"
            | "content-length"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || name.starts_with("proxy-")
        || name.starts_with("x-anteroom-")
        || connection.contains(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_gather_from_every_line_up_to_their_bound() {
        let (endless, mut words) = ("a,".repeat(30_000), Words::default());
        for list in ["keep-alive", " X-One ,close", &endless, "late"] {
            words.add(list.as_bytes());
        }
        assert_eq!(["x-one", "close", "one"].map(|word| words.contains(word)), [true, true, false]);
        assert_eq!(words.0.len(), MAX_WORDS);
    }
}
