//! What a client asks of the gateway in its headers.

use std::sync::Arc;

use anteroom_admission::Seconds;
use anteroom_config::Mode;
use http::header::{CONTENT_ENCODING, HeaderName};

use super::{Call, Rejection};

pub const CLASS: HeaderName = HeaderName::from_static("x-anteroom-class");
const QUEUE_TIMEOUT: HeaderName = HeaderName::from_static("x-anteroom-queue-timeout-ms");
/// The official SDKs number their attempts in this.
pub const RETRY_COUNT: HeaderName = HeaderName::from_static("x-stainless-retry-count");
/// Where Claude Code, Codex, Open WebUI and the engines' own clients name a conversation.
const CONVERSATION: [&str; 6] = [
    "x-claude-code-session-id",
    "session_id",
    "session-id",
    "x-openwebui-chat-id",
    "x-session-id",
    "x-conversation-id",
];

pub struct Options {
    pub class: Arc<str>,
    pub is_preemptible: bool,
    pub max_wait: Option<Seconds>,
    pub is_retry: bool,
    pub mode: Mode,
    pub conversation: Option<Vec<u8>>,
}

impl Options {
    /// A class above the key's own is lowered to it. Of a repeated header, the first is read.
    pub fn read(Call { headers, routing, caller, .. }: &Call) -> Result<Self, Rejection> {
        let text = |name| {
            headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or_default())
        };
        if text(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Rejection::invalid("Compressed bodies are not accepted; send plain JSON."));
        }
        let class = text(CLASS).map_or(Ok(caller.class), |name| {
            routing.config.class_index(name).map(|asked| asked.max(caller.class)).ok_or_else(|| {
                let names = routing.classes.join(", ");
                Rejection::invalid(format!("`{CLASS}` must be one of {names}."))
            })
        })?;
        let max_wait = text(QUEUE_TIMEOUT).map(|millis| {
            let valid = millis.parse::<f64>().ok().filter(|millis| *millis >= 0.0);
            valid.map(|millis| millis / 1000.0).ok_or_else(|| {
                Rejection::invalid(format!("`{QUEUE_TIMEOUT}` must be a number of milliseconds."))
            })
        });
        Ok(Self {
            class: routing.classes[class].clone(),
            is_preemptible: routing.config.mode == Mode::Enforce
                && routing.config.classes[class].is_preemptible(),
            max_wait: max_wait.transpose()?,
            mode: routing.config.mode,
            is_retry: text(RETRY_COUNT).is_some_and(|count| count != "0"),
            conversation: (!routing.config.models.is_empty())
                .then(|| {
                    CONVERSATION
                        .iter()
                        .find_map(|name| Some(headers.get(*name)?.as_bytes().to_vec()))
                })
                .flatten(),
        })
    }
}
