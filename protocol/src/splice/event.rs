//! The part that an event plays in a plain-text answer, in each API.

use serde_json::Value;

use crate::Api;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Opens the answer, or says nothing: a role, an id, an empty delta.
    Opening,
    Text,
    /// Comes after the text: the finish reason, the usage. It may hold the last of the text too.
    Closing,
    /// The API's last event.
    Last,
    /// Only keeps the connection alive.
    Ping,
    /// A tool call, reasoning, a second choice, or anything unknown.
    Other,
}

/// Where an event holds its text, as a JSON pointer.
pub fn text_pointer(api: Api) -> &'static str {
    match api {
        Api::Completions => "/choices/0/text",
        Api::Messages => "/delta/text",
        Api::Responses => "/delta",
        Api::GenerateStream => "/token/text",
        _ => "/choices/0/delta/content",
    }
}

pub fn text_of(api: Api, event: &Value) -> &str {
    let text = event.pointer(text_pointer(api)).filter(|_| event["token"]["special"] != true);
    text.and_then(Value::as_str).unwrap_or_default()
}

pub fn role_of(api: Api, event: &Value) -> Role {
    let text = if text_of(api, event).is_empty() { Role::Opening } else { Role::Text };
    let kind = event["type"].as_str().unwrap_or_default();
    match api {
        Api::Chat | Api::Completions => choice_role(api, event, text),
        Api::Messages if !is_first(&event["index"]) => Role::Other,
        Api::Messages => match kind {
            "ping" => Role::Ping,
            "message_start" => Role::Opening,
            "content_block_start" if event["content_block"]["type"] == "text" => Role::Opening,
            "content_block_delta" if event["delta"]["type"] == "text_delta" => text,
            "content_block_stop" | "message_delta" => Role::Closing,
            "message_stop" => Role::Last,
            _ => Role::Other,
        },
        Api::Responses
            if !is_first(&event["output_index"]) || !is_first(&event["content_index"]) =>
        {
            Role::Other
        }
        Api::Responses => match kind.strip_prefix("response.").unwrap_or_default() {
            "created" | "in_progress" => Role::Opening,
            "output_item.added" if event["item"]["type"] == "message" => Role::Opening,
            "content_part.added" if event["part"]["type"] == "output_text" => Role::Opening,
            "output_text.delta" => text,
            "output_text.done" | "content_part.done" | "output_item.done" => Role::Closing,
            "completed" | "incomplete" => Role::Last,
            _ => Role::Other,
        },
        Api::GenerateStream if event["generated_text"].is_string() => Role::Last,
        Api::GenerateStream if event["token"].is_object() => text,
        _ => Role::Other,
    }
}

/// For chat and completions. `text` is the role of a chunk that has nothing but its text.
fn choice_role(api: Api, event: &Value, text: Role) -> Role {
    let choice = match event["choices"].as_array().map(Vec::as_slice) {
        // Without an id it is not a chunk that we know how to join.
        _ if !event["id"].is_string() => return Role::Other,
        Some([]) if event["usage"].is_object() => return Role::Closing,
        Some([choice]) if is_first(&choice["index"]) => choice,
        _ => return Role::Other,
    };
    let is_plain = match choice["delta"].as_object() {
        Some(delta) => {
            api == Api::Chat
                && delta.iter().all(|(name, value)| match name.as_str() {
                    "role" => true,
                    "content" => value.is_string() || value.is_null(),
                    _ => is_blank(value),
                })
        }
        None => api == Api::Completions && choice["text"].is_string(),
    };
    match (is_plain, is_blank(&choice["finish_reason"])) {
        (false, _) => Role::Other,
        (true, false) => Role::Closing,
        (true, true) => text,
    }
}

fn is_first(index: &Value) -> bool {
    index.is_null() || *index == 0
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}
