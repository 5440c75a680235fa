//! The headers that the gateway reads from a client, and those it passes on.

use anteroom_admin::bearer;
use anteroom_admission::Seconds;
use anteroom_config::Config;
use httparse::Header;

use crate::hop;
use crate::lines::Lines;
use crate::rejection::Rejection;

const CLASS: &str = "x-anteroom-class";
const QUEUE_TIMEOUT: &str = "x-anteroom-queue-timeout-ms";

/// A request's headers, sorted in one pass. Of one that is repeated, the first is read.
#[derive(Default)]
pub struct Headers<'a> {
    authorization: Option<&'a [u8]>,
    api_key: Option<&'a [u8]>,
    class: Option<&'a [u8]>,
    queue_timeout: Option<&'a [u8]>,
    retry_count: Option<&'a [u8]>,
    encoding: Option<&'a [u8]>,
    request_id: Option<&'a [u8]>,
    pub anthropic_version: Option<&'a [u8]>,
}

impl<'a> Headers<'a> {
    /// Adds to `passed` those that a backend gets.
    pub fn read(all: &[Header<'a>], passed: &mut Lines) -> Self {
        let mut read = Self::default();
        hop::pass_on(all, passed, |name, value| {
            read.note(name, value);
            !is_withheld_from_backends(name)
        });
        read
    }

    fn note(&mut self, name: &[u8], value: &'a [u8]) {
        let place = match name {
            b"authorization" => &mut self.authorization,
            b"x-api-key" => &mut self.api_key,
            b"x-stainless-retry-count" => &mut self.retry_count,
            b"content-encoding" => &mut self.encoding,
            b"x-request-id" => &mut self.request_id,
            b"anthropic-version" => &mut self.anthropic_version,
            _ if name == CLASS.as_bytes() => &mut self.class,
            _ if name == QUEUE_TIMEOUT.as_bytes() => &mut self.queue_timeout,
            _ => return,
        };
        place.get_or_insert(value);
    }

    /// The keys that the request presents; some clients fill one header with a placeholder.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.authorization.and_then(bearer).into_iter().chain(self.api_key)
    }

    /// The client's own name for the request, if it is fit for the log.
    pub fn request_id(&self) -> Option<&str> {
        str::from_utf8(self.request_id?).ok().filter(|id| id.is_ascii() && id.len() <= 128)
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
        fn text(value: Option<&[u8]>) -> Option<&str> {
            value.map(|value| str::from_utf8(value).unwrap_or_default())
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
fn is_withheld_from_backends(name: &[u8]) -> bool {
    matches!(
        name,
        b"authorization"
            | b"x-api-key"
            | b"api-key"
            | b"cookie"
            | b"host"
            | b"accept-encoding"
            | b"content-type"
            | b"x-request-id"
            | b"expect"
            | b"x-vllm-priority"
            | b"x-data-parallel-rank"
            | b"x-session-id"
            | b"x-body-compressed"
            | b"x-conversation-id"
    ) || ["x-override-", "x-sgl-", "x-sglext-"]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}
