//! Walks JSON without building it or copying from it.
//!
//! One pass checks the syntax, bounds the nesting, and reports where each value lies. That is
//! enough to read or splice out a few fields and to measure the rest.

mod delimiters;

use std::borrow::Cow;
use std::ops::Range;

pub use self::delimiters::Delimiters;

/// Deep enough for any tool schema, and shallow enough for any stack and any engine.
pub const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    String,
    Number,
    Bool,
    Null,
}

#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    /// 0 for the document itself.
    pub depth: usize,
    /// As written, without quotes; empty in an array.
    pub key: &'a [u8],
    pub kind: Kind,
    /// The value as written.
    pub raw: &'a [u8],
    escapes: Escapes,
    /// Where the member starts, key included, and where the value ends.
    start: usize,
    end: usize,
}

/// What a string's escapes amount to.
#[derive(Clone, Copy, Debug, Default)]
struct Escapes {
    /// How much longer they are than the UTF-8 that they stand for.
    extra_bytes: u32,
    /// Whether it has any that another client might have written as plain text.
    has_optional: bool,
}

impl<'a> Node<'a> {
    /// The key and the value together.
    pub fn member(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn value(&self) -> Range<usize> {
        self.end - self.raw.len()..self.end
    }

    /// A string's content as written; empty for any other kind.
    pub fn text(&self) -> &'a [u8] {
        match (self.kind, self.raw) {
            (Kind::String, [_, text @ .., _]) => text,
            _ => &[],
        }
    }

    /// The bytes of a string's content once its escapes are resolved.
    pub fn text_bytes(&self) -> usize {
        self.text().len().saturating_sub(self.escapes.extra_bytes as usize)
    }

    /// A string's content with only the escapes that JSON requires, so the same however it was written.
    pub fn canonical_text(&self) -> Cow<'a, [u8]> {
        let resolved = self.escapes.has_optional.then(|| serde_json::from_slice(self.raw).ok());
        let quoted = resolved.flatten().and_then(|text: String| serde_json::to_vec(&text).ok());
        quoted.map_or(Cow::Borrowed(self.text()), |it| Cow::Owned(it[1..it.len() - 1].to_vec()))
    }

    /// The key with its escapes resolved, as an engine will read it.
    pub fn name(&self) -> Cow<'a, [u8]> {
        unescape(self.key)
    }

    pub fn is_empty_array(&self) -> bool {
        matches!(self.raw, [b'[', inside @ .., b']'] if inside.trim_ascii().is_empty())
    }
}

/// Resolves the escapes in a string's content. What is not valid Unicode is left as written.
pub fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    let quoted = || serde_json::from_slice::<String>(&[b"\"", text, b"\""].concat()).ok();
    let resolved = text.contains(&b'\\').then(quoted).flatten();
    resolved.map_or(Cow::Borrowed(text), |resolved| Cow::Owned(resolved.into_bytes()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("expected {expected} at byte {at}")]
    Syntax { at: usize, expected: &'static str },
    #[error("it is nested more than {MAX_DEPTH} deep")]
    TooDeep,
}

/// Calls `visit` for every value, a container after its contents. Does not check for UTF-8.
pub fn walk<'a>(bytes: &'a [u8], visit: impl FnMut(Node<'a>)) -> Result<(), Error> {
    let mut walker = Walker {
        bytes,
        at: 0,
        escapes: Escapes::default(),
        delimiters: Delimiters::new(bytes),
        visit,
    };
    walker.value(0, &[], None)?;
    match walker.peek() {
        None => Ok(()),
        Some(_) => Err(walker.expected("the end")),
    }
}

struct Walker<'a, F> {
    bytes: &'a [u8],
    at: usize,
    /// Of the latest string.
    escapes: Escapes,
    delimiters: Delimiters<'a, false>,
    visit: F,
}

impl<'a, F: FnMut(Node<'a>)> Walker<'a, F> {
    #[cold]
    fn expected(&self, expected: &'static str) -> Error {
        Error::Syntax { at: self.at, expected }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.bytes.get(self.at) {
            self.at += 1;
        }
        self.bytes.get(self.at).copied()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn value(&mut self, depth: usize, key: &'a [u8], key_at: Option<usize>) -> Result<(), Error> {
        let first = self.peek();
        let from = self.at;
        let kind = match first {
            Some(b'"') => self.string().map(|()| Kind::String),
            Some(b'{' | b'[') if depth >= MAX_DEPTH => Err(Error::TooDeep),
            Some(b'{') => self.object(depth + 1),
            Some(b'[') => self.array(depth + 1),
            Some(b'-' | b'0'..=b'9') => self.number(),
            Some(b't') => self.word(b"true", Kind::Bool),
            Some(b'f') => self.word(b"false", Kind::Bool),
            _ => self.word(b"null", Kind::Null),
        }?;
        let (raw, start) = (&self.bytes[from..self.at], key_at.unwrap_or(from));
        (self.visit)(Node { depth, key, kind, raw, escapes: self.escapes, start, end: self.at });
        Ok(())
    }

    fn object(&mut self, depth: usize) -> Result<Kind, Error> {
        self.at += 1;
        let mut more = !self.eat(b'}');
        while more {
            if self.peek() != Some(b'"') {
                return Err(self.expected("a field name in double quotes"));
            }
            let key_at = self.at;
            self.string()?;
            let key = &self.bytes[key_at + 1..self.at - 1];
            if !self.eat(b':') {
                return Err(self.expected("`:`"));
            }
            self.value(depth, key, Some(key_at))?;
            more = self.eat(b',');
            if !more && !self.eat(b'}') {
                return Err(self.expected("`,` or `}`"));
            }
        }
        Ok(Kind::Object)
    }

    fn array(&mut self, depth: usize) -> Result<Kind, Error> {
        self.at += 1;
        let mut more = !self.eat(b']');
        while more {
            self.value(depth, &[], None)?;
            more = self.eat(b',');
            if !more && !self.eat(b']') {
                return Err(self.expected("`,` or `]`"));
            }
        }
        Ok(Kind::Array)
    }

    fn string(&mut self) -> Result<(), Error> {
        (self.at, self.escapes) = closing_quote(self.bytes, &mut self.delimiters, self.at + 1)?;
        self.at += 1;
        Ok(())
    }

    fn number(&mut self) -> Result<Kind, Error> {
        self.skip_one_of(b"-");
        let mut valid = self.skip_one_of(b"0") || self.digits();
        if self.skip_one_of(b".") {
            valid &= self.digits();
        }
        if self.skip_one_of(b"eE") {
            self.skip_one_of(b"+-");
            valid &= self.digits();
        }
        if valid { Ok(Kind::Number) } else { Err(self.expected("a digit")) }
    }

    fn skip_one_of(&mut self, bytes: &[u8]) -> bool {
        let found = self.bytes.get(self.at).is_some_and(|byte| bytes.contains(byte));
        self.at += usize::from(found);
        found
    }

    fn digits(&mut self) -> bool {
        let count = self.bytes[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        count > 0
    }

    fn word(&mut self, word: &[u8], kind: Kind) -> Result<Kind, Error> {
        if !self.bytes[self.at..].starts_with(word) {
            return Err(self.expected("a value"));
        }
        self.at += word.len();
        Ok(kind)
    }
}

/// Given the bytes after a string's opening quote, the distance to its closing quote.
pub fn string_length(bytes: &[u8]) -> Option<usize> {
    closing_quote(bytes, &mut Delimiters::new(bytes), 0).ok().map(|(at, _)| at)
}

#[inline(never)]
fn closing_quote(
    bytes: &[u8],
    delimiters: &mut Delimiters<false>,
    mut at: usize,
) -> Result<(usize, Escapes), Error> {
    let mut escapes = Escapes::default();
    let expected = loop {
        at = delimiters.find(at).unwrap_or(bytes.len());
        let (written, meant) = match &bytes[at..] {
            [b'"', ..] => return Ok((at, escapes)),
            [b'\\', b'"' | b'\\' | b'b' | b'f' | b'n' | b'r' | b't', ..] => (2, 1),
            [b'\\', b'/', ..] => {
                escapes.has_optional = true;
                (2, 1)
            }
            [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|x| x.is_ascii_hexdigit()) => {
                escapes.has_optional = true;
                let bytes = match [a, b, c].map(u8::to_ascii_lowercase) {
                    [b'0', b'0', ..=b'7'] => 1,
                    // Each half of a surrogate pair is half of four bytes.
                    [b'0', ..=b'7', _] | [b'd', b'8'..=b'f', _] => 2,
                    _ => 3,
                };
                (6, bytes)
            }
            [b'\\', ..] => break "a valid escape",
            [] => break "a closing quote",
            _ => break "an escape such as \\n for the control character",
        };
        at += written as usize;
        escapes.extra_bytes = escapes.extra_bytes.saturating_add(written - meant);
    };
    Err(Error::Syntax { at, expected })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::de::IgnoredAny;

    use super::*;
    use crate::seeded;

    const SAMPLE: &str = r#"{"a": [1, -2.5e+3, true, null, {"b\u0041": "a long string, with \"escapes\"\n"}], "": {}}"#;

    #[test]
    fn reports_members_with_their_places() {
        let mut found = Vec::new();
        walk(SAMPLE.as_bytes(), |node| found.extend((node.depth == 1).then_some(node))).unwrap();
        assert_eq!(found.len(), 2);
        assert_eq!(&SAMPLE[found[1].member()], r#""": {}"#);
        assert_eq!(*unescape(br"b\u0041"), *b"bA");
    }

    #[test]
    fn a_string_has_one_size_and_one_canonical_form_however_it_is_escaped() {
        let written = [r#""A/é\nя中😀""#, r#""\u0041\/\u00E9\u000a\u044f\u4e2d\uD83D\ude00""#];
        for text in written {
            walk(text.as_bytes(), |node| {
                assert_eq!(node.text_bytes(), "A/é\nя中😀".len());
                assert_eq!(*node.canonical_text(), *r"A/é\nя中😀".as_bytes());
            })
            .unwrap();
        }
    }

    #[test]
    fn nesting_is_bounded() {
        assert_eq!(walk(&b"[".repeat(1_000_000), |_| {}), Err(Error::TooDeep));
    }

    proptest! {
        #![proptest_config(seeded(5000))]

        #[test]
        fn accepts_exactly_what_serde_does(edits in prop::collection::vec((0..SAMPLE.len(), "[]\\[{}\":,\\\\0-9eu.+ \n-]?"), 0..4)) {
            let mut text = SAMPLE.to_owned();
            for (at, with) in edits {
                let at = at.min(text.len() - 1);
                text.replace_range(at..=at, &with);
            }
            let ours = walk(text.as_bytes(), |_| {}).is_ok();
            prop_assert_eq!(ours, serde_json::from_str::<IgnoredAny>(&text).is_ok(), "{}", text);
        }
    }
}
