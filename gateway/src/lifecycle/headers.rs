//! Which headers pass through the gateway in each direction, and those that it adds.

use anteroom_admission::{BucketLevel, Seconds};
use anteroom_protocol::{Api, Dialect};
use http::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::telemetry::Record;

const fn name(name: &'static str) -> HeaderName {
    HeaderName::from_static(name)
}

const REQUEST_ID: HeaderName = name("x-request-id");
const ANTHROPIC_REQUEST_ID: HeaderName = name("request-id");
const QUEUE_MS: HeaderName = name("x-anteroom-queue-ms");
const DRY_RUN: HeaderName = name("x-anteroom-dry-run");
pub const MODEL: HeaderName = name("x-anteroom-model");
const BUFFERING: HeaderName = name("x-accel-buffering");
const REQUEST_LIMIT: [HeaderName; 3] = [
    name("x-ratelimit-limit-requests"),
    name("x-ratelimit-remaining-requests"),
    name("x-ratelimit-reset-requests"),
];
const TOKEN_LIMIT: [HeaderName; 3] = [
    name("x-ratelimit-limit-tokens"),
    name("x-ratelimit-remaining-tokens"),
    name("x-ratelimit-reset-tokens"),
];

/// The reply headers that a page from another origin may read.
pub fn exposed() -> Vec<HeaderName> {
    let retries = ["retry-after", "retry-after-ms", "x-should-retry"];
    let usage = ["x-prompt-tokens", "x-generated-tokens", "x-compute-tokens"];
    let own = [REQUEST_ID, ANTHROPIC_REQUEST_ID, QUEUE_MS, DRY_RUN, MODEL];
    retries
        .into_iter()
        .chain(usage)
        .map(name)
        .chain(own)
        .chain(REQUEST_LIMIT)
        .chain(TOKEN_LIMIT)
        .collect()
}

/// Every header is compared with every name in `Connection`, so only so many are read. Real lists have two.
const MAX_CONNECTION_OPTIONS: usize = 16;

/// What a backend gets of a client's headers. The values are copies, so that they do not keep the
/// connection's read buffer in memory.
pub fn for_backend(client: &HeaderMap, api: Api, record: &Record) -> HeaderMap {
    let options = connection_options(client);
    let mut passed = HeaderMap::with_capacity(client.len() + 4);
    for (name, value) in client {
        if !is_hop_by_hop(name, &options)
            && !is_withheld_from_backends(name.as_str())
            && let Ok(copy) = HeaderValue::from_bytes(value.as_bytes())
        {
            passed.append(name, copy);
        }
    }
    let form =
        client.get(CONTENT_TYPE).filter(|_| api == Api::Audio).and_then(|it| it.to_str().ok());
    insert_text(&mut passed, CONTENT_TYPE, form.unwrap_or("application/json"));
    insert_text(&mut passed, REQUEST_ID, record.id.as_str());
    passed
}

/// Removes the backend's headers that the client must not see, and keeps proxies from buffering a stream.
pub fn for_client(headers: &mut HeaderMap) {
    let options = connection_options(headers);
    // A backend's own limits would be taken for the client's, and llama.cpp allows every origin.
    let is_removed = |name: &&HeaderName| {
        is_hop_by_hop(name, &options)
            || ["x-ratelimit-", "access-control-"].iter().any(|it| name.as_str().starts_with(it))
    };
    for name in headers.keys().filter(is_removed).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    if is_event_stream(headers) {
        headers.insert(BUFFERING, HeaderValue::from_static("no"));
        headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache"));
    }
}

/// Adds the gateway's own headers to a reply, in place of any of the same names.
pub fn add_own(headers: &mut HeaderMap, record: &Record, dialect: Dialect) {
    headers.reserve(10);
    insert_text(headers, REQUEST_ID, record.id.as_str());
    if dialect == Dialect::Anthropic {
        insert_text(headers, ANTHROPIC_REQUEST_ID, record.id.as_str());
    }
    headers.insert(QUEUE_MS, (record.waited.as_millis() as u64).into());
    let buckets = [(record.quota.requests, REQUEST_LIMIT), (record.quota.tokens, TOKEN_LIMIT)];
    for (bucket, [limit, remaining, reset]) in buckets {
        let Some(bucket @ BucketLevel { rate, level }) = bucket else { continue };
        headers.insert(limit, (rate.per_minute as u64).into());
        headers.insert(remaining, (level as u64).into());
        insert_text(headers, reset, &go_duration(bucket.full_in()));
    }
    if let Some(predicted) = record.dry_run {
        insert_text(headers, DRY_RUN, predicted.0);
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub fn is_binary(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "application/octet-stream")
}

pub fn insert_text(headers: &mut HeaderMap, name: HeaderName, text: &str) {
    if let Ok(value) = HeaderValue::from_bytes(text.as_bytes()) {
        headers.insert(name, value);
    }
}

/// The header names that `Connection` lists.
fn connection_options(headers: &HeaderMap) -> Vec<&[u8]> {
    let lists = headers.get_all(CONNECTION).into_iter();
    let options = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    options.map(<[u8]>::trim_ascii).take(MAX_CONNECTION_OPTIONS).collect()
}

/// Whether a header concerns one connection or this gateway, and so is passed on in neither direction.
fn is_hop_by_hop(name: &HeaderName, connection_options: &[&[u8]]) -> bool {
    let name = name.as_str();
    matches!(
        name,
        "connection"
            | "content-length"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || name.starts_with("proxy-")
        || name.starts_with("x-anteroom-")
        || connection_options.iter().any(|option| option.eq_ignore_ascii_case(name.as_bytes()))
}

fn is_withheld_from_backends(name: &str) -> bool {
    matches!(
        name,
        // Credentials.
        "authorization" | "x-api-key" | "api-key" | "cookie"
        // What the gateway writes or answers itself.
        | "host" | "content-type" | "x-request-id" | "expect"
        // A compressed body could not be metered.
        | "accept-encoding" | "x-body-compressed"
        // A client could set its own priority, choose a rank or session, or keep a stream running after it has left.
        | "x-vllm-priority" | "x-data-parallel-rank" | "x-session-id" | "x-conversation-id"
    ) || ["x-override-", "x-sgl-", "x-sglext-"].iter().any(|prefix| name.starts_with(prefix))
}

/// As OpenAI writes it: `12ms`, `1.5s`, `6m0s`.
fn go_duration(seconds: Seconds) -> String {
    let millis = (seconds * 1000.0).ceil() as u64;
    let within_minute = (millis % 60_000) as f64 / 1000.0;
    match millis {
        1..1000 => format!("{millis}ms"),
        60_000.. => format!("{}m{within_minute}s", millis / 60_000),
        _ => format!("{within_minute}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(headers: &[(&'static str, &str)]) -> HeaderMap {
        headers.iter().map(|(key, value)| (name(key), value.parse().unwrap())).collect()
    }

    fn passed(sent: &[(&'static str, &str)], dialect: Dialect) -> HeaderMap {
        let (mut headers, record) =
            (map(sent), Record::begin(Default::default(), Default::default()));
        for_client(&mut headers);
        add_own(&mut headers, &record, dialect);
        assert_eq!(headers.remove(REQUEST_ID).unwrap(), record.id.as_str());
        if dialect == Dialect::Anthropic {
            assert_eq!(headers.remove(ANTHROPIC_REQUEST_ID).unwrap(), record.id.as_str());
        }
        assert_eq!(headers.remove(QUEUE_MS).unwrap(), "0");
        headers
    }

    #[test]
    fn a_backend_s_headers_give_way_to_the_gateway_s() {
        let mut sent = vec![("date", "d"), ("x-accel-buffering", "yes"), ("request-id", "r")];
        assert_eq!(passed(&sent, Dialect::OpenAi), map(&sent));
        let stream = ("content-type", "text/event-stream");
        sent.push(stream);
        assert_eq!(
            passed(&sent, Dialect::Anthropic),
            map(&[sent[0], stream, ("x-accel-buffering", "no"), ("cache-control", "no-cache")])
        );
        assert!(passed(&[("x-request-id", "r")], Dialect::OpenAi).is_empty());
    }

    #[test]
    fn connection_options_gather_from_every_line_up_to_their_bound() {
        let endless = "a,".repeat(30_000);
        let headers = map(
            &["keep-alive", " X-One ,close", &endless, "late"].map(|list| ("connection", list))
        );
        let options = connection_options(&headers);
        let found = ["x-one", "close", "one"].map(|word| is_hop_by_hop(&name(word), &options));
        assert_eq!(found, [true, true, false]);
        assert_eq!(options.len(), MAX_CONNECTION_OPTIONS);
    }

    #[test]
    fn resets_read_as_go_durations() {
        let texts = [0.0, 0.012, 1.0, 1.5, 2.0625, 7.25, 61.0078, 360.0].map(go_duration);
        assert_eq!(texts, ["0s", "12ms", "1s", "1.5s", "2.063s", "7.25s", "1m1.008s", "6m0s"]);
    }
}
