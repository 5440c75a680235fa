//! The headers that concern one connection, and so are passed on in neither direction.

use httparse::Header;
use smallvec::SmallVec;

use crate::lines::Lines;

/// Each header's name is compared with each word, before any key is checked. Real lists have two.
const MAX_WORDS: usize = 16;

/// The first words of a header such as `Connection`, which may be given several times.
pub struct Words<'a>(SmallVec<[&'a [u8]; 2]>);

impl<'a> Words<'a> {
    pub fn of(name: &str, headers: &[Header<'a>]) -> Self {
        let mut all = SmallVec::new();
        for list in headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name)) {
            let words = list.value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            all.extend(words.take(MAX_WORDS - all.len()));
        }
        Self(all)
    }

    pub fn contains(&self, word: &[u8]) -> bool {
        self.0.iter().any(|listed| listed.eq_ignore_ascii_case(word))
    }
}

/// Adds to `lines` those of a message's headers that concern more than its connection and of which
/// `is_wanted` says so. That sees every one, with its name in lower case.
pub fn pass_on<'a>(
    headers: &[Header<'a>],
    lines: &mut Lines,
    mut is_wanted: impl FnMut(&[u8], &'a [u8]) -> bool,
) {
    let connection = Words::of("connection", headers);
    for &Header { name, value } in headers {
        lines.push_if(name, value, |name| is_wanted(name, value) && !ends_here(name, &connection));
    }
}

fn ends_here(name: &[u8], connection: &Words) -> bool {
    matches!(
        name,
        b"connection"
            | b"content-length"
            | b"keep-alive"
            | b"te"
            | b"trailer"
            | b"transfer-encoding"
            | b"upgrade"
    ) || name.starts_with(b"proxy-")
        || name.starts_with(b"x-anteroom-")
        || connection.contains(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_gather_from_every_line_up_to_their_bound() {
        let endless = "a,".repeat(30_000);
        let headers = ["keep-alive", " X-One ,close", &endless, "late"]
            .map(|list| Header { name: "Connection", value: list.as_bytes() });
        let words = Words::of("connection", &headers);
        let found = ["x-one", "close", "one"].map(|word| words.contains(word.as_bytes()));
        assert_eq!(found, [true, true, false]);
        assert_eq!(words.0.len(), MAX_WORDS);
    }
}
