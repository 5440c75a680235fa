//! Most of a stream's events differ only in their text. Knowing one of them, the meter can
//! recognise the rest without reading their JSON again.

use std::ops::Range;

use crate::json;

/// Bounds what a stream remembers. Engines' events are about 250 bytes.
const MAX_BYTES: usize = 1024;

/// An event with one string's content cut out.
#[derive(Default)]
pub struct Mould {
    bytes: Vec<u8>,
    cut: usize,
}

impl Mould {
    /// Takes its shape from `event`, where `text` is the content of a JSON string.
    pub fn cast(&mut self, event: &[u8], text: Range<usize>) {
        if event.len() - text.len() <= MAX_BYTES {
            self.bytes.clear();
            self.bytes.reserve_exact(event.len() - text.len());
            self.bytes.extend_from_slice(&event[..text.start]);
            self.bytes.extend_from_slice(&event[text.end..]);
            self.cut = text.start;
        }
    }

    /// The text of an event that is the same in all else.
    pub fn text_of<'a>(&self, event: &'a [u8]) -> Option<&'a [u8]> {
        let (before, after) = self.bytes.split_at(self.cut);
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        // What lies between might close the string and open another.
        let is_one_string = || json::string_length(&event[self.cut..]) == Some(text.len());
        (self.cut > 0 && is_one_string()).then_some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fits_only_events_that_differ_within_the_string() {
        let event = |text: &str| format!("data: {{\"text\":\"{text}\",\"n\":1}}\n\n").into_bytes();
        let mut mould = Mould::default();
        assert_eq!(mould.text_of(br#"a""#), None);
        mould.cast(&event("one"), 15..18);
        for text in ["", "two", r#"a \"quote\" \\"#, "é\\u00e9"] {
            assert_eq!(mould.text_of(&event(text)), Some(text.as_bytes()));
        }
        let two_events = "a\",\"n\":1}\n\ndata: {\"text\":\"b";
        for text in [r#"a","usage":{},"x":"b"#, "a\\", "a\nb", "\\q", two_events] {
            assert_eq!(mould.text_of(&event(text)), None, "{text}");
        }
        assert_eq!(mould.text_of(b"data: {\"text\":\",\"n\":1}\n\n"), None);
    }
}
