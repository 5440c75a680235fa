//! The headers that the gateway reads from a client, and those it passes on.

use anteroom_admin::bearer;
use anteroom_admission::Seconds;
use anteroom_config::Config;
use http::header::{self, HeaderMap, HeaderName};

use crate::rejection::Rejection;

const CLASS: HeaderName = HeaderName::from_static("x-anteroom-class");
const QUEUE_TIMEOUT: HeaderName = HeaderName::from_static("x-anteroom-queue-timeout-ms");
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const RETRY_COUNT: HeaderName = HeaderName::from_static("x-stainless-retry-count");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// The keys that the request presents; some clients fill one header with a placeholder.
pub fn keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    bearer(headers).into_iter().chain(headers.get(API_KEY).map(|value| value.as_bytes()))
}

/// How the client wants to wait.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub class: usize,
    pub max_wait: Option<Seconds>,
    pub is_retry: bool,
}

impl Wishes {
    /// A class above the key's own, `entitled`, is lowered to it.
    pub fn read(headers: &HeaderMap, config: &Config, entitled: usize) -> Result<Self, Rejection> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        if text(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Rejection::invalid(
                None,
                "Compressed bodies are not accepted; send plain JSON.",
            ));
        }
        let class = text(CLASS).map_or(Ok(entitled), |name| {
            config.class_index(name).map(|asked| asked.max(entitled)).ok_or_else(|| {
                let names: Vec<&str> =
                    config.classes.iter().map(|class| class.name.as_str()).collect();
                Rejection::invalid(None, format!("`{CLASS}` must be one of {}.", names.join(", ")))
            })
        })?;
        let max_wait = text(QUEUE_TIMEOUT).map(|millis| {
            let valid = millis.parse::<f64>().ok().filter(|millis| *millis >= 0.0);
            valid.map(|millis| millis / 1000.0).ok_or_else(|| {
                Rejection::invalid(
                    None,
                    format!("`{QUEUE_TIMEOUT}` must be a number of milliseconds."),
                )
            })
        });
        let is_retry = text(RETRY_COUNT).is_some_and(|count| count != "0");
        Ok(Self { class, max_wait: max_wait.transpose()?, is_retry })
    }
}

/// Removes the headers that concern one connection, and those for which `unwanted` holds.
pub fn strip(headers: &mut HeaderMap, unwanted: fn(&str) -> bool) {
    let listed = |name: &str| {
        let lists =
            headers.get_all(header::CONNECTION).iter().filter_map(|list| list.to_str().ok());
        lists
            .flat_map(|list| list.split(','))
            .any(|listed| listed.trim().eq_ignore_ascii_case(name))
    };
    let has_list = headers.contains_key(header::CONNECTION);
    let goes = |name: &str| {
        matches!(
            name,
            "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade"
        ) || name.starts_with("proxy-")
            || name.starts_with("x-anteroom-")
            || unwanted(name)
            || (has_list && listed(name))
    };
    let gone: Vec<HeaderName> =
        headers.keys().filter(|name| goes(name.as_str())).cloned().collect();
    for name in gone {
        headers.remove(name);
    }
}

/// Credentials; what would compress the reply past the meter; and what lets a client set its
/// own priority, choose a rank or session, or keep a stream running after it has left.
pub fn is_withheld_from_backends(name: &str) -> bool {
    matches!(
        name,
        "authorization"
            | "x-api-key"
            | "api-key"
            | "cookie"
            | "host"
            | "accept-encoding"
            | "content-length"
            | "expect"
            | "x-vllm-priority"
            | "x-data-parallel-rank"
            | "x-session-id"
            | "x-body-compressed"
            | "x-conversation-id"
    ) || ["x-override-", "x-sgl-", "x-sglext-"].iter().any(|prefix| name.starts_with(prefix))
}
