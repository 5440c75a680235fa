//! What an event, or a whole reply, says about the end of a generation.

use crate::Api;
use crate::json::{self, Kind, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Running,
    /// It has a finish reason.
    Finished,
    /// The engine dropped the request, as vLLM does when it is stopped, and ended the reply as if it were whole.
    Aborted,
    /// With its HTTP status, if it has one.
    Error(Option<u16>),
}

/// What was found within one top-level field. It counts only in the fields where engines put it, since
/// replies also echo the client's own JSON, such as `metadata`.
#[derive(Default)]
struct Found {
    is_finished: bool,
    is_aborted: bool,
    is_cancelled: bool,
    has_null_stop_reason: bool,
    has_error: bool,
    code: Option<u16>,
}

impl Found {
    fn add(&mut self, node: &Node) {
        match (node.key, node.kind, node.depth) {
            (b"finish_reason", Kind::String, ..=3) => {
                self.is_finished |= !node.text().is_empty();
                self.is_aborted |= matches!(node.text(), b"abort" | b"error");
            }
            (b"status", Kind::String, ..=2) => self.is_cancelled |= node.text() == b"cancelled",
            (b"stop_reason", Kind::Null, ..=2) => self.has_null_stop_reason = true,
            (b"error", Kind::Object | Kind::String, ..=2) => self.has_error = true,
            (b"code" | b"http_status_code", Kind::Number, ..=2) => {
                self.code = serde_json::from_slice(node.raw).ok()
            }
            _ => {}
        }
    }
}

impl Status {
    pub fn of(api: Api, data: &[u8]) -> Self {
        let (mut whole, mut field, mut needs_stop_reason) =
            (Found::default(), Found::default(), false);
        let _ = json::walk(data, |node| {
            field.add(&node);
            if node.depth != 1 {
                return;
            }
            let found = std::mem::take(&mut field);
            match node.key {
                b"choices" => {
                    (whole.is_finished, whole.is_aborted) = (found.is_finished, found.is_aborted)
                }
                b"status" | b"response" if api == Api::Responses => {
                    whole.is_aborted |= found.is_cancelled;
                    whole.has_error |= found.has_error;
                }
                b"stop_reason" | b"delta" => {
                    whole.has_null_stop_reason |= found.has_null_stop_reason
                }
                b"error" | b"code" => {
                    whole.has_error |= found.has_error;
                    whole.code = whole.code.or(found.code);
                }
                b"type" => {
                    needs_stop_reason = api == Api::Messages
                        && matches!(node.text(), b"message_delta" | b"message");
                    whole.has_error |= node.text() == b"error";
                }
                // SGLang's errors are flat.
                b"object" => whole.has_error |= node.text() == b"error",
                _ => {}
            }
        });
        if whole.has_error {
            Self::Error(whole.code)
        } else if whole.is_aborted || (needs_stop_reason && whole.has_null_stop_reason) {
            // The Messages API has no word for an abort: the message just lacks a stop reason.
            Self::Aborted
        } else if whole.is_finished {
            Self::Finished
        } else {
            Self::Running
        }
    }
}

/// [`Status::Aborted`] or [`Status::Error`], if a reply that is not streamed is one although its status was 200.
pub fn fault_of(api: Api, reply: &[u8]) -> Option<Status> {
    let abort: &[u8] = match api {
        Api::Messages => b"null",
        Api::Responses => b"\"cancelled\"",
        _ => b"\"abort\"",
    };
    let has = |word| memchr::memmem::find(reply, word).is_some();
    let status = (has(abort) || has(b"\"error\"")).then(|| Status::of(api, reply));
    status.filter(|status| matches!(status, Status::Aborted | Status::Error(_)))
}

/// The message of an error in any engine's shape.
pub fn error_message(error: &[u8]) -> Option<String> {
    let error: serde_json::Value = serde_json::from_slice(error).ok()?;
    let places = ["/error/message", "/message", "/error", "/response/error/message"];
    places.iter().find_map(|at| error.pointer(at)?.as_str()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_is_told_from_a_finish_and_from_text_that_mentions_one() {
        let cases = [
            (Api::Chat, r#"{"choices":[{"message":{},"finish_reason": "abort"}]}"#, true),
            (
                Api::Chat,
                r#"{"choices":[{"finish_reason":"abort"},{"finish_reason":"stop"}]}"#,
                true,
            ),
            (
                Api::Chat,
                r#"{"choices":[{"message":{"content":"abort"},"finish_reason":"stop"}]}"#,
                false,
            ),
            (Api::Messages, r#"{"type":"message","stop_reason":null}"#, true),
            (
                Api::Messages,
                r#"{"type":"message","stop_reason":"end_turn","stop_sequence":null}"#,
                false,
            ),
            (Api::Messages, r#"{"type":"message_start","message":{"stop_reason":null}}"#, false),
            (Api::Responses, r#"{"status":"cancelled"}"#, true),
            (Api::Responses, r#"{"metadata":{"status":"cancelled"},"status":"completed"}"#, false),
            (Api::Chat, r#"{"choices":[],"metadata":{"finish_reason":"abort"}}"#, false),
            (Api::Responses, r#"{"status":"completed","error":null,"user":"cancelled"}"#, false),
        ];
        for (api, reply, expected) in cases {
            assert_eq!(
                fault_of(api, reply.as_bytes()),
                expected.then_some(Status::Aborted),
                "{reply}"
            );
        }
    }
}
