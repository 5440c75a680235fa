//! Turns a request's body into sequences for the engine. A token is four bytes of text.

use serde::Deserialize;
use serde_json::Value;

use crate::engine::Request;
use crate::stable_hash;

const BYTES_PER_TOKEN: usize = 4;
/// Where a request sets no limit, the "model" stops by itself after this many tokens.
const NATURAL_LENGTH: u32 = 64;
const MAX_SEQUENCES: usize = 1024;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    pub model: Option<String>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
    n: Option<usize>,
    cache_salt: Option<String>,
    system: Value,
    instructions: Value,
    query: Value,
    messages: Value,
    prompt: Value,
    input: Value,
    documents: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

/// Appends the text within a value, leaving out the words that only give it structure.
fn gather(value: &Value, text: &mut Vec<u8>) {
    match value {
        Value::String(string) => text.extend_from_slice(string.as_bytes()),
        Value::Number(id) => {
            text.extend_from_slice(&(id.as_u64().unwrap_or(0) as u32).to_le_bytes())
        }
        Value::Array(items) => items.iter().for_each(|item| gather(item, text)),
        Value::Object(fields) => ["content", "text"]
            .iter()
            .filter_map(|name| fields.get(*name))
            .for_each(|item| gather(item, text)),
        _ => {}
    }
}

impl Body {
    pub fn limit(&self) -> Option<u32> {
        self.max_completion_tokens.or(self.max_tokens).or(self.max_output_tokens)
    }

    pub fn copies(&self) -> usize {
        self.n.unwrap_or(1).clamp(1, MAX_SEQUENCES)
    }

    /// One sequence for each prompt and copy. With `batched`, a list of inputs is a list of
    /// prompts, not one conversation.
    pub fn sequences(&self, batched: bool, output: Option<u32>, block_size: usize) -> Vec<Request> {
        let main = [&self.messages, &self.prompt, &self.input, &self.documents]
            .into_iter()
            .find(|value| !value.is_null());
        let prompts = match main {
            Some(Value::Array(items)) if batched && !items.iter().any(Value::is_number) => {
                items.as_slice()
            }
            Some(one) => std::slice::from_ref(one),
            None => &[],
        };
        let sequence = |prompt| {
            let mut text = Vec::new();
            [&self.system, &self.instructions, &self.query, prompt]
                .into_iter()
                .for_each(|part| gather(part, &mut text));
            let hashes = text.chunks_exact(block_size * BYTES_PER_TOKEN).scan(
                stable_hash(&self.cache_salt),
                |hash, block| {
                    *hash = stable_hash((*hash, block));
                    Some(*hash)
                },
            );
            let prompt = text.len().div_ceil(BYTES_PER_TOKEN).max(1) as u32;
            Request {
                id: 0,
                prompt,
                output: output.unwrap_or(NATURAL_LENGTH),
                hashes: hashes.collect(),
            }
        };
        prompts
            .iter()
            .map(sequence)
            .flat_map(|request| vec![request; self.copies()])
            .take(MAX_SEQUENCES)
            .collect()
    }
}
