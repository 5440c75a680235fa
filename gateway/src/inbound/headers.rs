//! The headers that the gateway reads from a client, and those it passes on.

use anteroom_admin::bearer;
use anteroom_admission::Seconds;
use anteroom_config::Config;
use http::header::{self, HeaderMap, HeaderValue};

use crate::hop::{self, Words};
use crate::rejection::Rejection;
use crate::upstream::push_line;

const CLASS: &str = "x-anteroom-class";
const QUEUE_TIMEOUT: &str = "x-anteroom-queue-timeout-ms";

/// A request's headers, sorted in one pass. Of one that is repeated, the first is read.
#[derive(Default)]
pub struct Headers<'a> {
    bearer: Option<&'a [u8]>,
    api_key: Option<&'a HeaderValue>,
    class: Option<&'a HeaderValue>,
    queue_timeout: Option<&'a HeaderValue>,
    retry_count: Option<&'a HeaderValue>,
    encoding: Option<&'a HeaderValue>,
    pub request_id: Option<&'a HeaderValue>,
    pub anthropic_version: Option<&'a HeaderValue>,
    pub expect: Option<&'a HeaderValue>,
    /// Those that a backend gets, as HTTP/1.1 lines.
    pub passed: Vec<u8>,
}

impl<'a> Headers<'a> {
    pub fn read(all: &'a HeaderMap) -> Self {
        let mut read =
            Self { bearer: bearer(all), passed: Vec::with_capacity(128), ..Self::default() };
        let mut connection = Words::default();
        all.get_all(header::CONNECTION).iter().for_each(|list| connection.add(list.as_bytes()));
        for (name, value) in all {
            let name = name.as_str();
            read.note(name, value);
            if !is_withheld_from_backends(name) && !hop::ends_here(name, &connection) {
                push_line(&mut read.passed, name, value.as_bytes());
            }
        }
        read
    }

    fn note(&mut self, name: &str, value: &'a HeaderValue) {
        let place = match name {
            "x-api-key" => &mut self.api_key,
            CLASS => &mut self.class,
            QUEUE_TIMEOUT => &mut self.queue_timeout,
            "x-stainless-retry-count" => &mut self.retry_count,
            "content-encoding" => &mut self.encoding,
            "x-request-id" => &mut self.request_id,
            "anthropic-version" => &mut self.anthropic_version,
            "expect" => &mut self.expect,
            _ => return,
        };
        place.get_or_insert(value);
    }

    /// The keys that the request presents; some clients fill one header with a placeholder.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.bearer.into_iter().chain(self.api_key.map(HeaderValue::as_bytes))
    }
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
    pub fn read(headers: &Headers, config: &Config, entitled: usize) -> Result<Self, Rejection> {
        fn text(value: Option<&HeaderValue>) -> Option<&str> {
            value.map(|value| value.to_str().unwrap_or_default())
        }
        if text(headers.encoding).is_some_and(|coding| coding != "identity") {
            return Err(Rejection::invalid(
                None,
                "Compressed bodies are not accepted; send plain JSON.",
            ));
        }
        let class = text(headers.class).map_or(Ok(entitled), |name| {
            config.class_index(name).map(|asked| asked.max(entitled)).ok_or_else(|| {
                let names: Vec<&str> =
                    config.classes.iter().map(|class| class.name.as_str()).collect();
                Rejection::invalid(None, format!("`{CLASS}` must be one of {}.", names.join(", ")))
            })
        })?;
        let max_wait = text(headers.queue_timeout).map(|millis| {
            let valid = millis.parse::<f64>().ok().filter(|millis| *millis >= 0.0);
            valid.map(|millis| millis / 1000.0).ok_or_else(|| {
                Rejection::invalid(
                    None,
                    format!("`{QUEUE_TIMEOUT}` must be a number of milliseconds."),
                )
            })
        });
        let is_retry = text(headers.retry_count).is_some_and(|count| count != "0");
        Ok(Self { class, max_wait: max_wait.transpose()?, is_retry })
    }
}

/// Credentials; what the gateway writes itself; what would compress the reply past the meter; and
/// what lets a client set its own priority, choose a rank or session, or keep a stream running
/// after it has left.
fn is_withheld_from_backends(name: &str) -> bool {
    matches!(
        name,
        "authorization"
            | "x-api-key"
            | "api-key"
            | "cookie"
            | "host"
            | "accept-encoding"
            | "content-type"
            | "x-request-id"
            | "expect"
            | "x-vllm-priority"
            | "x-data-parallel-rank"
            | "x-session-id"
            | "x-body-compressed"
            | "x-conversation-id"
    ) || ["x-override-", "x-sgl-", "x-sglext-"].iter().any(|prefix| name.starts_with(prefix))
}
