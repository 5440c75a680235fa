//! Replies in the shapes that vLLM gives them.

use serde_json::{Value, json};

use super::choice::{Choice, Finish, Stops};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    Rerank,
}

impl Api {
    /// Whether a list of inputs is the messages of one prompt, and not several prompts.
    pub fn is_conversation(self) -> bool {
        matches!(self, Self::Chat | Self::Responses | Self::Messages)
    }

    pub fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank)
    }
}

/// One reply, built up token by token.
pub struct Reply {
    pub api: Api,
    pub id: String,
    pub model: String,
    pub created: i64,
    /// Whether a stream ends with its usage, and whether every chunk has it.
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub choices: Vec<Choice>,
    /// By choice: whether its opening events have been streamed.
    pub is_open: Vec<bool>,
    pub stops: Stops,
}

/// The stop string that ended the choice.
fn matched_stop(choice: &Choice) -> Option<&str> {
    if let Some(Finish::Stop(stop)) = &choice.finish { Some(stop) } else { None }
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
        let output: u64 = self.choices.iter().map(|choice| u64::from(choice.tokens)).sum();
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

    fn finish_reason(&self, choice: &Choice) -> Option<&'static str> {
        Some(match (self.api, choice.finish.as_ref()?) {
            (Api::Messages, Finish::Natural) => "end_turn",
            (Api::Messages, Finish::Stop(_)) => "stop_sequence",
            (Api::Messages, Finish::Length) => "max_tokens",
            (Api::Messages, Finish::Abort) => return None,
            (_, Finish::Natural | Finish::Stop(_)) => "stop",
            (_, Finish::Length) => "length",
            (_, Finish::Abort) => "abort",
        })
    }

    /// An entry of `choices`, with its text under `field`.
    fn choice(&self, index: usize, field: &str, text: Value) -> Value {
        let choice = &self.choices[index];
        let mut entry =
            json!({"index": index, field: text, "finish_reason": self.finish_reason(choice)});
        if choice.finish.is_some() {
            entry["stop_reason"] = matched_stop(choice).into();
        }
        entry
    }

    fn envelope(&self, object: &str, choices: Value) -> Value {
        let object = if self.api == Api::Completions { "text_completion" } else { object };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    /// The whole reply as it stands.
    pub fn whole(&self) -> Value {
        let each = |item: &dyn Fn(usize, &str) -> Value| {
            let texts = self.choices.iter().map(|choice| choice.text.as_str());
            texts.enumerate().map(|(index, text)| item(index, text)).collect::<Value>()
        };
        let (id, model, first) = (&self.id, &self.model, &self.choices[0]);
        let status = if first.finish == Some(Finish::Abort) { "cancelled" } else { "completed" };
        let mut whole = match self.api {
            Api::Chat => self.envelope(
                "chat.completion",
                each(&|index, text| {
                    self.choice(index, "message", json!({"role": "assistant", "content": text}))
                }),
            ),
            Api::Completions => {
                self.envelope("", each(&|index, text| self.choice(index, "text", text.into())))
            }
            Api::Responses => json!({
                "id": id, "object": "response", "created_at": self.created, "model": model, "status": status,
                "output": each(&|_, text| json!({
                    "id": "msg_0", "type": "message", "role": "assistant", "status": "completed",
                    "content": [{"type": "output_text", "text": text, "annotations": []}],
                })),
            }),
            Api::Messages => json!({
                "id": id, "type": "message", "role": "assistant", "model": model,
                "stop_reason": self.finish_reason(first), "stop_sequence": matched_stop(first),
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

    fn chunk(&self, choice: Value) -> String {
        let mut chunk = self.envelope("chat.completion.chunk", json!([choice]));
        if self.continuous_usage {
            chunk["usage"] = self.usage();
        }
        data(&chunk)
    }

    /// The events that come before a choice's first text.
    fn opening(&self, index: usize) -> String {
        let empty = |field: &str| {
            let mut whole = self.whole();
            whole[field] = json!([]);
            whole
        };
        match self.api {
            Api::Chat => self.chunk(
                json!({"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": null}),
            ),
            Api::Responses => named("response.created", json!({"response": empty("output")})),
            Api::Messages => {
                let block = json!({"index": 0, "content_block": {"type": "text", "text": ""}});
                named("message_start", json!({"message": empty("content")}))
                    + &named("content_block_start", block)
            }
            _ => String::new(),
        }
    }

    /// The events for the text of a choice that has not been streamed yet.
    pub fn events(&mut self, index: usize) -> String {
        let text = self.choices[index].take_unsent(&self.stops);
        let was_open = std::mem::replace(&mut self.is_open[index], true);
        let opening = if was_open { String::new() } else { self.opening(index) };
        let delta = match self.api {
            Api::Chat => self.chunk(self.choice(index, "delta", json!({"content": text}))),
            Api::Responses => named(
                "response.output_text.delta",
                json!({"item_id": "msg_0", "output_index": 0, "content_index": 0, "delta": text}),
            ),
            Api::Messages => named(
                "content_block_delta",
                json!({"index": 0, "delta": {"type": "text_delta", "text": text}}),
            ),
            _ => self.chunk(self.choice(index, "text", text.into())),
        };
        opening + &delta
    }

    /// The events that follow the last token.
    pub fn closing(&self) -> String {
        match self.api {
            Api::Responses => named("response.completed", json!({"response": self.whole()})),
            Api::Messages => {
                let first = &self.choices[0];
                let delta = json!({"stop_reason": self.finish_reason(first), "stop_sequence": matched_stop(first)});
                named("content_block_stop", json!({"index": 0}))
                    + &named("message_delta", json!({"delta": delta, "usage": self.usage()}))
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
