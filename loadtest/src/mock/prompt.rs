//! Reads a request's body: its prompts, and how their answers end. A token is four bytes of text.

use serde::Deserialize;
use serde_json::Value;

use super::choice::{Choice, Stops};
use super::model::{BYTES_PER_TOKEN, Context};
use super::wire::Api;
use crate::engine::{Profile, Request};
use crate::stable_hash;

/// Where a request sets no limit, the model ends its message after this many tokens.
const NATURAL_LENGTH: u32 = 64;
/// vLLM's limit for a completion that sets none.
const DEFAULT_COMPLETION_LIMIT: u32 = 16;
const MAX_SEQUENCES: usize = 1024;
const MAX_STOPS: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    pub model: Option<String>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
    min_tokens: Option<u32>,
    n: Option<usize>,
    stop: Value,
    stop_sequences: Value,
    include_stop_str_in_output: Option<bool>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    cache_salt: Option<String>,
    system: Value,
    instructions: Value,
    query: Value,
    messages: Value,
    prompt: Value,
    input: Value,
    documents: Value,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

/// One prompt, as the chat template renders it.
#[derive(Default)]
struct Prompt {
    text: Vec<u8>,
    context: Context,
    /// The whole tokens of the answer that the prompt already holds.
    prefilled: u32,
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

/// The items of a list, or else the one value, if there is any.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) if !items.iter().any(Value::is_number) => items,
        one => std::slice::from_ref(one),
    }
}

impl Prompt {
    fn append(&mut self, value: &Value) {
        let from = self.text.len();
        gather(value, &mut self.text);
        self.context.read(&self.text[from..]);
    }

    /// Appends the beginning of the answer. Like Llama's template, it drops trailing whitespace.
    /// A server that `ignores` it counts its tokens, but answers as if it were not there.
    fn prefill(&mut self, message: &Value, ignores: bool) {
        let mut text = Vec::new();
        gather(message, &mut text);
        let text = text.trim_ascii_end();
        self.text.extend_from_slice(text);
        if !ignores {
            self.context.read(text);
            self.prefilled = (text.len() / BYTES_PER_TOKEN) as u32;
        }
    }
}

impl Body {
    fn limit(&self, api: Api) -> Option<u32> {
        let asked = self.max_completion_tokens.or(self.max_tokens).or(self.max_output_tokens);
        match api {
            Api::Embeddings | Api::Rerank => Some(1),
            Api::Completions => asked.or(Some(DEFAULT_COMPLETION_LIMIT)),
            _ => asked,
        }
    }

    fn inputs(&self) -> &[Value] {
        let fields = [&self.messages, &self.prompt, &self.input, &self.documents];
        fields.into_iter().find(|value| !value.is_null()).map_or(&[], items)
    }

    /// The choices for each prompt.
    pub fn copies(&self) -> usize {
        self.n.unwrap_or(1).max(1)
    }

    pub fn stops(&self) -> Stops {
        let strings = items(&self.stop).iter().chain(items(&self.stop_sequences));
        Stops {
            strings: strings.filter_map(Value::as_str).map(str::to_owned).collect(),
            include_in_output: self.include_stop_str_in_output == Some(true),
        }
    }

    /// Says why vLLM would answer 400, if it would.
    pub fn check(&self, api: Api) -> Result<(), &'static str> {
        let has_options =
            self.stream_options.is_some_and(|options| options.include_usage.is_some());
        let continues = api == Api::Chat && self.continue_final_message == Some(true);
        let (stops, limit) = (self.stops().strings, self.limit(api));
        let prompts = if api.is_conversation() { 1 } else { self.inputs().len() };
        let sequences = prompts.saturating_mul(self.copies());
        let mistakes = [
            (self.inputs().is_empty(), "The request has no prompt."),
            (
                has_options && !(api.generates() && self.stream == Some(true)),
                "Stream options can only be defined when `stream=True`.",
            ),
            (
                continues && self.add_generation_prompt != Some(false),
                "`continue_final_message` needs `add_generation_prompt` to be false.",
            ),
            (sequences > MAX_SEQUENCES, "The request has more than 1024 sequences."),
            (limit == Some(0), "max_tokens must be at least 1."),
            (limit.is_some() && self.min_tokens > limit, "min_tokens must not exceed max_tokens."),
            (stops.iter().any(String::is_empty), "stop cannot contain an empty string."),
            (stops.len() > MAX_STOPS, "stop has too many strings."),
        ];
        mistakes.into_iter().find(|mistake| mistake.0).map_or(Ok(()), |mistake| Err(mistake.1))
    }

    fn conversation(&self, api: Api, ignores_prefill: bool) -> Prompt {
        let mut messages = self.inputs();
        let is_unfinished = |last: &&Value| match api {
            Api::Chat => self.continue_final_message == Some(true),
            Api::Responses => matches!(last["status"].as_str(), Some("in_progress" | "incomplete")),
            _ => false,
        };
        let unfinished = messages.last().filter(is_unfinished);
        messages = &messages[..messages.len() - usize::from(unfinished.is_some())];
        let mut prompt = Prompt::default();
        for message in [&self.system, &self.instructions].into_iter().chain(messages) {
            prompt.append(message);
            prompt.context.end_message();
        }
        unfinished.into_iter().for_each(|message| prompt.prefill(message, ignores_prefill));
        prompt
    }

    fn prompts(&self, api: Api, ignores_prefill: bool) -> impl Iterator<Item = Prompt> {
        let is_conversation = api.is_conversation();
        let plain = self.inputs().iter().filter(move |_| !is_conversation).map(|input| {
            let mut prompt = Prompt::default();
            [&self.query, input].into_iter().for_each(|part| prompt.append(part));
            prompt
        });
        plain.chain(is_conversation.then(|| self.conversation(api, ignores_prefill)))
    }

    /// A sequence and its choice, for each prompt and copy. `None` if a prompt is too long.
    pub fn sequences(
        &self,
        api: Api,
        profile: &Profile,
        ignores_prefill: bool,
    ) -> Option<(Vec<Request>, Vec<Choice>)> {
        let (mut requests, mut choices, limit) = (Vec::new(), Vec::new(), self.limit(api));
        let is_single = self.copies() == 1 && (api.is_conversation() || self.inputs().len() == 1);
        for mut prompt in self.prompts(api, ignores_prefill) {
            let tokens = prompt.text.len().div_ceil(BYTES_PER_TOKEN).max(1) as u32;
            let room = profile.longest_sequence().checked_sub(tokens)?;
            let natural = limit.is_none().then(|| NATURAL_LENGTH.saturating_sub(prompt.prefilled));
            let output = limit.or(natural).unwrap_or(1).min(room);
            // The answer's blocks are cached too, which is what makes a continuation cheap.
            if is_single && api.generates() {
                let answer = prompt.context.generate(0).take(output as usize);
                prompt.text.extend(answer.flat_map(str::bytes));
            }
            let blocks = prompt.text.chunks_exact(profile.block_size as usize * BYTES_PER_TOKEN);
            let hashes = blocks.scan(stable_hash(&self.cache_salt), |hash, block| {
                *hash = stable_hash((*hash, block));
                Some(*hash)
            });
            let request = Request { id: 0, prompt: tokens, output, hashes: hashes.collect() };
            for copy in 0..self.copies() {
                requests.push(request.clone());
                choices.push(Choice::new(prompt.context.generate(copy), natural));
            }
        }
        Some((requests, choices))
    }
}
