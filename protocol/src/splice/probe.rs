//! Finds out whether an engine continues a prefix or ignores it, which no API says.
//!
//! It asks for a few tokens at temperature 0, gives the first half back as a prefix, and expects the
//! second half. An engine that starts again repeats the first half, or says something else.

use bytes::Bytes;
use serde_json::json;

use super::{Continuation, Splicer};
use crate::{Api, inspect};

const PROMPT: &str = "Count on to twenty, in words: one, two, three,";
const TOKENS: u64 = 10;
/// The characters of the second half that must come again. More would fail on near ties between tokens.
const MATCHED_CHARS: usize = 7;

pub struct PrefillProbe {
    api: Api,
    body: Vec<u8>,
}

impl PrefillProbe {
    /// Text to start the answer with, for each try. The second gets text from a model that would reason first.
    pub const SEEDS: [&str; 2] = ["", "four, five,"];

    /// Some engines continue a prefix only in a request with no tools, so those are probed apart.
    pub fn new(api: Api, model: Option<&str>, has_tools: bool) -> Self {
        let mut body = match api {
            Api::GenerateStream => {
                json!({"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}})
            }
            Api::Completions => json!({"prompt": PROMPT, "max_tokens": TOKENS}),
            Api::Responses => json!({"input": PROMPT, "max_output_tokens": TOKENS, "store": false}),
            _ => json!({"messages": [{"role": "user", "content": PROMPT}], "max_tokens": TOKENS}),
        };
        body["stream"] = true.into();
        if api != Api::GenerateStream {
            body["temperature"] = 0.into();
            model.inspect(|&model| body["model"] = model.into());
        }
        if has_tools {
            let function =
                json!({"name": "weather", "parameters": {"type": "object", "properties": {}}});
            body["tools"] = json!([{"type": "function", "function": function}]);
        }
        Self { api, body: body.to_string().into() }
    }

    /// The first request, for an answer that starts with `seed`.
    pub fn request(&self, seed: &str) -> Option<Bytes> {
        self.leg(seed, 0)
    }

    /// From the stream that answered `seed`: requests that give back half of it, each with the text that must
    /// follow. One is cut before a space, which an engine must not drop. One is cut before a comma if there is
    /// one, since a model that is asked anew may well count on, but never starts with that.
    /// `None` if an engine that started again could give the same.
    pub fn challenges(&self, seed: &str, stream: Bytes) -> Option<Vec<(Bytes, String)>> {
        let text = self.text(stream);
        let spaces = text.match_indices(' ').map(|(at, _)| at);
        let middle = spaces.min_by_key(|at| at.abs_diff(text.len() / 2))?;
        let first = text[..middle].trim_end();
        let challenge = |first: &str| {
            let expected: String = text[first.len()..].chars().take(MATCHED_CHARS).collect();
            let is_telling = !first.trim_start().is_empty()
                && !text.trim_start().starts_with(expected.trim_start());
            Some((
                self.leg(&format!("{seed}{first}"), TOKENS / 2).filter(|_| is_telling)?,
                expected,
            ))
        };
        [first].into_iter().chain(first.strip_suffix(',')).map(challenge).collect()
    }

    /// Whether the stream that answered a challenge goes on as it must.
    pub fn is_met(&self, expected: &str, stream: Bytes) -> bool {
        self.text(stream).starts_with(expected.trim_end())
    }

    fn leg(&self, prefix: &str, kept: u64) -> Option<Bytes> {
        let continuation = Continuation::of(&inspect(self.api, &self.body).ok()?)?;
        Some(continuation.leg(&self.body, prefix, kept, None)?.body)
    }

    fn text(&self, stream: Bytes) -> String {
        let mut splicer = Splicer::new(self.api);
        splicer.feed(stream);
        splicer.flush();
        splicer.prefix()
    }
}
