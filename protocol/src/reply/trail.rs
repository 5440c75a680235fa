//! Follows a stream of the Responses API just far enough to end it with `response.failed`. Codex and
//! Vercel's AI SDK read that event and no other error.

use bytes::Bytes;
use memchr::memmem;
use serde_json::{Value, json};

use super::framer::{data_of, events};

/// Bounds what is remembered of the opening event, whose response may echo every tool's schema.
const KEPT_FIELDS: [&str; 3] = ["id", "created_at", "model"];

#[derive(Default)]
pub struct ResponseTrail {
    /// The fields that identify the response.
    identity: Option<Value>,
    next_number: u64,
    /// An `error` event of the engine's that no `response.failed` has followed.
    unanswered_error: Option<Value>,
}

impl ResponseTrail {
    /// Takes the events that the client gets.
    pub fn feed(&mut self, bytes: &[u8]) {
        for (_, data) in events(bytes).filter_map(data_of) {
            const NUMBER: &[u8] = b"\"sequence_number\":";
            let stated = memmem::rfind(data, NUMBER).and_then(|at| {
                serde_json::Deserializer::from_slice(&data[at + NUMBER.len()..])
                    .into_iter::<u64>()
                    .next()?
                    .ok()
            });
            self.next_number = stated.unwrap_or(self.next_number).saturating_add(1);
            if self.identity.is_some() && memmem::find(data, b"\"error\"").is_none() {
                continue;
            }
            let event: Value = serde_json::from_slice(data).unwrap_or_default();
            let identity = || {
                KEPT_FIELDS
                    .into_iter()
                    .map(|name| (name, event["response"][name].clone()))
                    .collect()
            };
            self.identity.get_or_insert_with(identity);
            let is_error =
                event["type"] == "error" || (event["type"].is_null() && !event["error"].is_null());
            self.unanswered_error = is_error.then_some(event);
        }
    }

    /// The last two events of a stream that fails with this error body.
    pub(crate) fn failure(&self, mut body: Value) -> Bytes {
        let error = body["error"].clone();
        body["type"] = "error".into();
        body["sequence_number"] = self.next_number.into();
        for name in ["code", "message", "param"] {
            body[name] = error[name].clone();
        }
        format!(
            "event: error\ndata: {body}\n\n{}",
            self.failed(&error, self.next_number.saturating_add(1))
        )
        .into()
    }

    /// What is missing from a stream that the engine has ended with a bare error.
    pub fn completion(&self) -> Bytes {
        let Some(event) = &self.unanswered_error else { return Bytes::new() };
        let error = if event["error"].is_object() { &event["error"] } else { event };
        self.failed(error, self.next_number).into()
    }

    fn failed(&self, error: &Value, number: u64) -> String {
        let code = error["code"].as_str().unwrap_or("server_error");
        let message = error["message"].as_str().unwrap_or("The model server failed.");
        let mut response = json!({
            "object": "response", "status": "failed", "output": [], "error": {"code": code, "message": message},
        });
        let known = self.identity.iter().filter_map(Value::as_object).flatten();
        known
            .filter(|(_, value)| !value.is_null())
            .for_each(|(name, value)| response[name] = value.clone());
        let event =
            json!({"type": "response.failed", "sequence_number": number, "response": response});
        format!("event: response.failed\ndata: {event}\n\n")
    }
}
