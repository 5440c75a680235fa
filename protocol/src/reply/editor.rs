//! Edits a reply on its way to the client: it restores public names, and hides cache counts.
//!
//! Only a few top-level members are held and changed. All else passes byte for byte, in any pieces.

use bytes::Bytes;
use memchr::{memchr2, memmem};
use serde_json::Value;

use super::framer::{MAX_EVENT, data_of, events};

/// Longer than any name that is edited.
const MAX_KEY: usize = 24;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edits {
    /// The name by which the client asked for the model.
    pub model: Option<String>,
    /// Added to the id of a response that the engine may store.
    pub id_suffix: Option<String>,
    /// As the client sent it.
    pub previous_response_id: Option<String>,
    /// The engine's cache is shared between tenants, so a hit would tell one what another has sent.
    pub hides_cache: bool,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the top-level member `key` may have to change. An event wraps its reply in one more object.
    fn wants(&self, key: &[u8], is_event: bool) -> bool {
        match key {
            b"model" => self.model.is_some(),
            b"id" => self.id_suffix.is_some(),
            b"previous_response_id" => self.previous_response_id.is_some(),
            b"usage" | b"timings" | b"prompt_progress" | b"__verbose" => self.hides_cache,
            b"message" | b"response" => is_event,
            _ => false,
        }
    }

    /// The new value of a member that it [`wants`](Self::wants). `None` keeps the old one.
    fn apply(&self, key: &[u8], written: &[u8]) -> Option<Vec<u8>> {
        if matches!(key, b"message" | b"response") {
            return Some(ReplyEditor::default().feed(self, written));
        }
        let old: Value = serde_json::from_slice(written).ok()?;
        let new = match (key, &old) {
            (b"model", Value::String(_)) => self.model.clone()?.into(),
            (b"id", Value::String(id)) => format!("{id}{}", self.id_suffix.as_ref()?).into(),
            (b"previous_response_id", Value::String(_)) => {
                self.previous_response_id.clone()?.into()
            }
            (b"usage", Value::Object(_)) => without_cache_counts(old.clone()),
            (b"timings", Value::Object(timings)) => {
                let is_kept =
                    |name: &str| !name.starts_with("cache") && !name.starts_with("prompt");
                timings.clone().into_iter().filter(|(name, _)| is_kept(name)).collect()
            }
            (b"prompt_progress" | b"__verbose", _) => Value::Null,
            _ => return None,
        };
        (new != old).then(|| new.to_string().into())
    }

    /// Edits a whole reply.
    pub fn whole(&self, reply: Bytes) -> Bytes {
        if self.may_change(&reply) {
            ReplyEditor::default().feed(self, &reply).into()
        } else {
            reply
        }
    }

    /// Edits whole events. Anything after the last passes as it is.
    pub fn events(&self, bytes: Bytes) -> Bytes {
        if !self.may_change(&bytes) {
            return bytes;
        }
        let (mut edited, mut done) = (Vec::with_capacity(bytes.len() + 64), 0);
        for event in events(&bytes) {
            let (offset, data) = data_of(event).unwrap_or((0, &[]));
            edited.extend_from_slice(&event[..offset]);
            edited
                .extend(ReplyEditor { is_event: true, ..ReplyEditor::default() }.feed(self, data));
            edited.extend_from_slice(&event[offset + data.len()..]);
            done += event.len();
        }
        edited.extend_from_slice(&bytes[done..]);
        edited.into()
    }

    /// A quick test that spares most events any reading.
    fn may_change(&self, bytes: &[u8]) -> bool {
        let has = |word: &[u8]| memmem::find(bytes, word).is_some();
        self.model.is_some()
            || ((self.id_suffix.is_some() || self.previous_response_id.is_some())
                && has(b"\"response\""))
            || self.id_suffix.as_ref().is_some_and(|_| bytes.trim_ascii_start().starts_with(b"{"))
            || (self.hides_cache && (has(b"cache") || has(b"\"timings\"")))
    }
}

/// Usage as if nothing had been cached.
fn without_cache_counts(mut usage: Value) -> Value {
    for details in ["prompt_tokens_details", "input_tokens_details"] {
        let counts = usage.get_mut(details).and_then(Value::as_object_mut).into_iter().flatten();
        counts.filter(|(name, _)| name.contains("cache")).for_each(|(_, count)| *count = 0.into());
    }
    // Anthropic's `input_tokens` leaves these out.
    for name in ["cache_read_input_tokens", "cache_creation_input_tokens"] {
        let Some(count) = usage[name].as_u64() else { continue };
        usage[name] = 0.into();
        if let Some(rest) = usage["input_tokens"].as_u64() {
            usage["input_tokens"] = rest.saturating_add(count).into();
        }
    }
    usage
}

/// Edits one JSON object that arrives in pieces.
#[derive(Default)]
pub struct ReplyEditor {
    is_event: bool,
    /// Open objects and lists.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The start of the latest string at the top level, which is the key of what follows it.
    key: Vec<u8>,
    /// The value so far of a member that is to be edited. One over [`MAX_EVENT`] passes as it is.
    held: Option<Vec<u8>>,
}

impl ReplyEditor {
    /// Returns what the client gets, now that `bytes` have come.
    pub fn feed(&mut self, edits: &Edits, mut bytes: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(bytes.len() + 64);
        while let Some(&byte) = bytes.first() {
            let is_text = self.in_string && !std::mem::take(&mut self.is_escaped);
            let length = match byte {
                _ if is_text => memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()).max(1),
                _ if self.in_string => 1,
                _ => bytes
                    .iter()
                    .position(|byte| self.is_structural(*byte))
                    .unwrap_or(bytes.len())
                    .max(1),
            };
            let (piece, rest) = bytes.split_at(length);
            bytes = rest;
            let (is_top, is_structure) = (self.depth == 1, !self.in_string);
            if is_structure
                && is_top
                && matches!(byte, b',' | b'}')
                && let Some(value) = self.held.take()
            {
                output.extend(edits.apply(&self.key, &value).unwrap_or(value));
            }
            self.held.as_mut().unwrap_or(&mut output).extend_from_slice(piece);
            output.extend(self.held.take_if(|held| held.len() > MAX_EVENT).unwrap_or_default());
            let is_key = is_top && self.held.is_none();
            match byte {
                b'"' if is_text || is_structure => {
                    self.in_string = is_structure;
                    self.key.truncate(if is_structure && is_key { 0 } else { MAX_KEY });
                }
                b'\\' if is_text => self.is_escaped = true,
                _ if !is_structure && is_key => {
                    self.key.extend(piece.iter().take(MAX_KEY - self.key.len()))
                }
                b'{' | b'[' if is_structure => self.depth += 1,
                b'}' | b']' if is_structure => self.depth = self.depth.saturating_sub(1),
                b':' if is_structure && is_key && edits.wants(&self.key, self.is_event) => {
                    self.held = Some(Vec::new())
                }
                _ => {}
            }
        }
        output
    }

    fn is_structural(&self, byte: u8) -> bool {
        matches!(byte, b'"' | b'{' | b'}' | b'[' | b']')
            || (self.depth == 1 && matches!(byte, b':' | b','))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edits() -> Edits {
        Edits {
            model: Some("pub\"lic".into()),
            id_suffix: Some("_x".into()),
            hides_cache: true,
            ..Edits::default()
        }
    }

    #[test]
    fn only_top_level_members_change_wherever_the_reply_is_split() {
        let reply = br#"{"text":"\\\"model\":\\","metadata":{"model":"m"}, "model" : "m","id":"a","n":[1.50,"id"],
            "timings":{"cache_n":3,"prompt_n":1,"predicted_n":2},"usage":{"prompt_tokens_details":{"cached_tokens":3}}}"#;
        let expected = br#"{"text":"\\\"model\":\\","metadata":{"model":"m"}, "model" :"pub\"lic","id":"a_x","n":[1.50,"id"],
            "timings":{"predicted_n":2},"usage":{"prompt_tokens_details":{"cached_tokens":0}}}"#;
        for at in 0..reply.len() {
            let mut editor = ReplyEditor::default();
            let edited =
                [editor.feed(&edits(), &reply[..at]), editor.feed(&edits(), &reply[at..])].concat();
            assert_eq!(
                edited.escape_ascii().to_string(),
                expected.escape_ascii().to_string(),
                "split at {at}"
            );
        }
    }

    #[test]
    fn an_event_s_reply_is_edited_and_anthropic_s_input_stays_whole() {
        let event = |model: &str, id: &str, input: u32, cached: u32| {
            let usage = json!({"cache_read_input_tokens": cached, "input_tokens": input});
            format!(
                "event: e\ndata: {}\n\n: ping\n\ndata: [DONE]\n\n",
                json!({"message": {"id": id, "model": model, "usage": usage}})
            )
        };
        assert_eq!(edits().events(event("m", "a", 1, 36).into()), event("pub\"lic", "a_x", 37, 0));
    }
}
