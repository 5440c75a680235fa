//! Replies in the shapes that vLLM gives them.

use serde_json::{Value, json};

use crate::engine::Token;

const WORDS: [&str; 8] = [" This", " text", " is", " from", " a", " mock", " engine", "."];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    Rerank,
}

/// One reply, built up token by token.
pub struct Reply {
    pub api: Api,
    pub id: String,
    pub model: String,
    pub created: i64,
    pub include_usage: bool,
    /// Whether the request's limit, and not the model, ends each sequence.
    pub is_limited: bool,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Tokens so far, by sequence.
    pub lengths: Vec<u32>,
}

fn word(number: u32) -> &'static str {
    WORDS[(number as usize - 1) % WORDS.len()]
}

fn data(value: &Value) -> String {
    format!("data: {value}\n\n")
}

fn named(name: &str, mut value: Value) -> String {
    value["type"] = name.into();
    format!("event: {name}\n{}", data(&value))
}

impl Reply {
    fn usage(&self) -> Value {
        let (prompt, cached) = (self.prompt_tokens, self.cached_tokens);
        let output: u64 = self.lengths.iter().copied().map(u64::from).sum();
        match self.api {
            Api::Chat | Api::Completions => json!({
                "prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output,
                "prompt_tokens_details": {"cached_tokens": cached},
            }),
            Api::Responses => json!({
                "input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output,
                "input_tokens_details": {"cached_tokens": cached}, "output_tokens_details": {"reasoning_tokens": 0},
            }),
            Api::Messages => {
                json!({"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": output})
            }
            Api::Embeddings | Api::Rerank => {
                json!({"prompt_tokens": prompt, "total_tokens": prompt})
            }
        }
    }

    fn stop_reason(&self) -> &'static str {
        match (self.api, self.is_limited) {
            (Api::Messages, true) => "max_tokens",
            (Api::Messages, false) => "end_turn",
            (_, true) => "length",
            (_, false) => "stop",
        }
    }

    fn envelope(&self, object: &str, choices: Value) -> Value {
        let object = if self.api == Api::Completions { "text_completion" } else { object };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    /// The whole reply as it stands.
    pub fn whole(&self) -> Value {
        let texts = self.lengths.iter().map(|&length| (1..=length).map(word).collect::<String>());
        let each = |item: &dyn Fn(usize, String) -> Value| {
            texts.clone().enumerate().map(|(i, text)| item(i, text)).collect::<Value>()
        };
        let (id, model, reason) = (&self.id, &self.model, self.stop_reason());
        let mut whole = match self.api {
            Api::Chat => self.envelope("chat.completion", each(&|index, text| {
                json!({"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": reason})
            })),
            Api::Completions => self.envelope("", each(&|index, text| json!({"index": index, "text": text, "finish_reason": reason}))),
            Api::Responses => json!({
                "id": id, "object": "response", "created_at": self.created, "model": model, "status": "completed",
                "output": each(&|_, text| json!({
                    "id": "msg_0", "type": "message", "role": "assistant", "status": "completed",
                    "content": [{"type": "output_text", "text": text, "annotations": []}],
                })),
            }),
            Api::Messages => json!({
                "id": id, "type": "message", "role": "assistant", "model": model, "stop_reason": reason,
                "content": each(&|_, text| json!({"type": "text", "text": text})),
            }),
            Api::Embeddings => json!({
                "id": id, "object": "list", "model": model,
                "data": each(&|index, _| json!({"index": index, "object": "embedding", "embedding": [0.5, 0.5, 0.5, 0.5]})),
            }),
            Api::Rerank => json!({
                "id": id, "model": model,
                "results": each(&|index, _| json!({"index": index, "relevance_score": 1.0 / (index + 1) as f64})),
            }),
        };
        whole["usage"] = self.usage();
        whole
    }

    /// The events for a token of sequence `index`, which has been counted.
    pub fn events(&self, index: usize, token: Token) -> String {
        let (text, is_first) = (word(token.number), token.number == 1);
        let reason = token.is_last.then(|| self.stop_reason());
        let chunk = |choice| data(&self.envelope("chat.completion.chunk", json!([choice])));
        let opening = |events: &dyn Fn() -> String| if is_first { events() } else { String::new() };
        let empty = |field: &str| {
            let mut whole = self.whole();
            whole[field] = json!([]);
            whole
        };
        match self.api {
            Api::Chat => {
                let delta = |delta, reason: Option<&str>| {
                    chunk(json!({"index": index, "delta": delta, "finish_reason": reason}))
                };
                opening(&|| delta(json!({"role": "assistant", "content": ""}), None))
                    + &delta(json!({"content": text}), reason)
            }
            Api::Responses => {
                let at = json!({"item_id": "msg_0", "output_index": 0, "content_index": 0, "delta": text});
                opening(&|| named("response.created", json!({"response": empty("output")})))
                    + &named("response.output_text.delta", at)
            }
            Api::Messages => {
                let start = || {
                    named("message_start", json!({"message": empty("content")}))
                        + &named(
                            "content_block_start",
                            json!({"index": 0, "content_block": {"type": "text", "text": ""}}),
                        )
                };
                opening(&start)
                    + &named(
                        "content_block_delta",
                        json!({"index": 0, "delta": {"type": "text_delta", "text": text}}),
                    )
            }
            _ => chunk(json!({"index": index, "text": text, "finish_reason": reason})),
        }
    }

    /// The events that follow the last token.
    pub fn closing(&self) -> String {
        match self.api {
            Api::Responses => named("response.completed", json!({"response": self.whole()})),
            Api::Messages => {
                named("content_block_stop", json!({"index": 0}))
                    + &named(
                        "message_delta",
                        json!({"delta": {"stop_reason": self.stop_reason()}, "usage": self.usage()}),
                    )
                    + &named("message_stop", json!({}))
            }
            _ => {
                let mut last = self.envelope("chat.completion.chunk", json!([]));
                last["usage"] = self.usage();
                (if self.include_usage { data(&last) } else { String::new() }) + "data: [DONE]\n\n"
            }
        }
    }
}
