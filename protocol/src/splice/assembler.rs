//! Builds from a stream the reply that the engine would have given with no stream.

use serde_json::{Value, json};

use crate::Api;
use crate::reply::{Status, data_of, events};

pub struct Assembler {
    api: Api,
    reply: Value,
    /// The status and body of an error that came in the stream.
    error: Option<(Option<u16>, Vec<u8>)>,
}

impl Assembler {
    /// `api` is the stream's.
    pub fn new(api: Api) -> Self {
        Self { api, reply: json!({}), error: None }
    }

    /// Takes whole events.
    pub fn feed(&mut self, bytes: &[u8]) {
        for (_, data) in events(bytes).filter_map(data_of) {
            if let Status::Error(code) = Status::of(self.api, data) {
                // TGI's own routes give a kind of error in place of a status.
                let is_invalid = memchr::memmem::find(data, b"\"validation\"").is_some();
                self.error = Some((code.or(is_invalid.then_some(422)), data.trim_ascii().to_vec()));
            } else if let Ok(event @ Value::Object(_)) = serde_json::from_slice(data) {
                self.add(event);
            }
        }
    }

    fn add(&mut self, mut event: Value) {
        let update = match self.api {
            Api::Responses => {
                self.reply = json!({});
                event["response"].take()
            }
            Api::GenerateStream => json!({"generated_text": event["generated_text"].take()}),
            Api::Messages => match event["type"].take().as_str() {
                Some("message_start") => event["message"].take(),
                Some("content_block_start") => {
                    let blocks = self.reply["content"].as_array_mut();
                    return blocks
                        .into_iter()
                        .for_each(|blocks| blocks.push(event["content_block"].take()));
                }
                Some("content_block_delta") => {
                    let block =
                        self.reply["content"].as_array_mut().and_then(|blocks| blocks.last_mut());
                    return block
                        .into_iter()
                        .for_each(|block| merge(block, event["delta"].take(), true));
                }
                _ => {
                    merge(&mut self.reply, event["delta"].take(), false);
                    json!({"usage": event["usage"].take()})
                }
            },
            _ => {
                let Value::Object(mut choice) =
                    event["choices"].take().get_mut(0).map(Value::take).unwrap_or(json!({}))
                else {
                    return;
                };
                let (delta, text) = (choice.remove("delta"), choice.remove("text"));
                let added = text.map_or(json!({"message": delta}), |text| json!({"text": text}));
                let mut whole =
                    self.reply["choices"].get_mut(0).map(Value::take).unwrap_or(json!({}));
                merge(&mut whole, choice.into(), false);
                if added["message"].is_object() || added["text"].is_string() {
                    merge(&mut whole, added, true);
                }
                event["choices"] = json!([whole]);
                event
            }
        };
        merge(&mut self.reply, update, false);
    }

    /// The reply's body, or the status and body of the engine's error.
    pub fn finish(mut self) -> Result<Vec<u8>, (Option<u16>, Vec<u8>)> {
        if self.api == Api::Chat {
            let message = json!({"message": {"role": "assistant", "content": null}});
            self.reply["choices"]
                .get_mut(0)
                .into_iter()
                .for_each(|choice| merge(choice, message.clone(), false));
            self.reply["object"] = "chat.completion".into();
        }
        if self.api == Api::Messages {
            merge(&mut self.reply, json!({"type": "message", "role": "assistant"}), false);
        }
        self.error.map_or_else(|| Ok(self.reply.to_string().into()), Err)
    }
}

/// Lays the fields of `update` over `whole`; a null changes nothing. If it `appends`, text and lists are
/// added to, except `type` and `role`.
fn merge(whole: &mut Value, update: Value, appends: bool) {
    let (Some(fields), Value::Object(update)) = (whole.as_object_mut(), update) else { return };
    for (name, value) in update {
        let is_name = matches!(name.as_str(), "type" | "role");
        match (fields.entry(name).or_insert(Value::Null), value) {
            (_, Value::Null) => {}
            (old @ Value::Object(_), new @ Value::Object(_)) => merge(old, new, appends),
            (Value::String(_), _) if appends && is_name => {}
            (Value::String(old), Value::String(new)) if appends => old.push_str(&new),
            (Value::Array(old), Value::Array(new)) if appends => old.extend(new),
            (old, new) => *old = new,
        }
    }
}
