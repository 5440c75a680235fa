//! Most of a stream's events differ only in their text. Knowing one of them, the meter can
//! recognise the rest without reading their JSON again.

use std::ops::Range;

use crate::json;

/// Bounds what a stream remembers. Engines' events are about 250 bytes.
const MAX_BYTES: usize = 1024;

/// An event with one string's content cut out.
#[derive(Default)]
pub struct EventTemplate {
    bytes: Vec<u8>,
    /// Where the content was.
    cut: usize,
}

impl EventTemplate {
    /// Makes `event` the template. `text` is where the content of its one varying string lies.
    pub fn learn(&mut self, event: &[u8], text: Range<usize>) {
        if event.len() - text.len() <= MAX_BYTES {
            self.bytes.clear();
            self.bytes.reserve_exact(event.len() - text.len());
            self.bytes.extend_from_slice(&event[..text.start]);
            self.bytes.extend_from_slice(&event[text.end..]);
            self.cut = text.start;
        }
    }

    /// The event's text, if the event equals the template in everything else.
    pub fn text_of<'a>(&self, event: &'a [u8]) -> Option<&'a [u8]> {
        let (before, after) = self.bytes.split_at(self.cut);
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        // The middle part must not close the string and open another.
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
        let mut template = EventTemplate::default();
        assert_eq!(template.text_of(br#"a""#), None);
        template.learn(&event("one"), 15..18);
        for text in ["", "two", r#"a \"quote\" \\"#, "é\\u00e9"] {
            assert_eq!(template.text_of(&event(text)), Some(text.as_bytes()));
        }
        let two_events = "a\",\"n\":1}\n\ndata: {\"text\":\"b";
        for text in [r#"a","usage":{},"x":"b"#, "a\\", "a\nb", "\\q", two_events] {
            assert_eq!(template.text_of(&event(text)), None, "{text}");
        }
        assert_eq!(template.text_of(b"data: {\"text\":\",\"n\":1}\n\n"), None);
    }
}
