//! A reply's headers: those kept of a backend's, and those that the gateway adds.

use std::time::SystemTime;

use anteroom_admission::{BucketLevel, Quota, Seconds};
use httparse::Header;

use super::usage::Counts;
use crate::hop;
use crate::inbound::route::Dialect;
use crate::lines::{Lines, write_number};

const REQUESTS: [&str; 3] =
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"];
const TOKENS: [&str; 3] =
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"];

/// A backend's headers, sorted in one pass.
pub struct BackendHeaders {
    /// Those that the client gets.
    pub passed: Lines,
    pub is_event_stream: bool,
    /// TGI counts here the tokens of a reply that is not streamed.
    pub counts: Counts,
}

impl BackendHeaders {
    pub fn read(all: &[Header<'_>], dialect: Dialect) -> Self {
        let mut passed = Lines::default();
        let [mut content_type, mut date, mut caching, mut prompt, mut generated] = [None; 5];
        let mut buffering = None;
        hop::pass_on(all, &mut passed, |name, value| {
            let place = match name {
                b"content-type" => &mut content_type,
                b"date" => &mut date,
                b"cache-control" => &mut caching,
                b"x-prompt-tokens" => &mut prompt,
                b"x-generated-tokens" => &mut generated,
                b"x-accel-buffering" => {
                    buffering = Some(value);
                    return false;
                }
                b"x-request-id" => return false,
                b"request-id" => return dialect != Dialect::Anthropic,
                // A backend's own limits would be taken for the client's.
                _ => return !name.starts_with(b"x-ratelimit-"),
            };
            place.get_or_insert(value);
            true
        });
        let is_event_stream =
            content_type.is_some_and(|kind| kind.starts_with(b"text/event-stream"));
        if let Some(buffering) = if is_event_stream { Some(&b"no"[..]) } else { buffering } {
            passed.push("x-accel-buffering", buffering);
        }
        if is_event_stream && caching.is_none() {
            passed.push("cache-control", b"no-cache");
        }
        if date.is_none() {
            push_date(&mut passed);
        }
        Self { passed, is_event_stream, counts: Counts::from_headers(prompt, generated) }
    }
}

pub fn push_date(headers: &mut Lines) {
    headers.push("date", httpdate::fmt_http_date(SystemTime::now()).as_bytes());
}

pub fn push_quota(headers: &mut Lines, quota: &Quota) {
    for (meter, [limit, remaining, reset]) in [(quota.requests, REQUESTS), (quota.tokens, TOKENS)] {
        let Some(meter @ BucketLevel { rate, level }) = meter else { continue };
        headers.push_number(limit, rate.per_minute as u64);
        headers.push_number(remaining, level as u64);
        headers.push_with(reset, |line| write_duration(line, meter.full_in()));
    }
}

/// As OpenAI writes it: `12ms`, `1.5s`, `6m0s`.
fn write_duration(text: &mut Vec<u8>, seconds: Seconds) {
    let millis = (seconds * 1000.0).ceil() as u64;
    if (1..1000).contains(&millis) {
        write_number(text, millis);
        return text.extend_from_slice(b"ms");
    }
    if millis >= 60_000 {
        write_number(text, millis / 60_000);
        text.push(b'm');
    }
    write_number(text, millis / 1000 % 60);
    text.extend((!millis.is_multiple_of(1000)).then_some(b'.'));
    for place in [100, 10, 1].into_iter().filter(|place| !millis.is_multiple_of(place * 10)) {
        write_number(text, millis / place % 10);
    }
    text.push(b's');
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(sent: &[(&str, &str)], dialect: Dialect) -> String {
        let sent = sent.iter().map(|&(name, value)| Header { name, value: value.as_bytes() });
        let read = BackendHeaders::read(&sent.collect::<Vec<_>>(), dialect);
        String::from_utf8_lossy(read.passed.as_bytes()).replace("\r\n", "|")
    }

    #[test]
    fn a_backend_s_headers_give_way_to_the_gateway_s() {
        let mut sent = vec![("Date", "d"), ("X-Accel-Buffering", "yes"), ("Request-Id", "r")];
        assert_eq!(passed(&sent, Dialect::OpenAi), "date: d|request-id: r|x-accel-buffering: yes|");
        sent.push(("Content-Type", "text/event-stream"));
        assert_eq!(
            passed(&sent, Dialect::Anthropic),
            "date: d|content-type: text/event-stream|x-accel-buffering: no|cache-control: no-cache|"
        );
        assert!(passed(&[("X-Request-Id", "r")], Dialect::OpenAi).starts_with("date: "));
    }

    #[test]
    fn resets_read_as_go_durations() {
        let texts = [0.0, 0.012, 1.0, 1.5, 2.0625, 7.25, 61.0078, 360.0].map(|seconds| {
            let mut text = Vec::new();
            write_duration(&mut text, seconds);
            String::from_utf8(text).unwrap()
        });
        assert_eq!(texts, ["0s", "12ms", "1s", "1.5s", "2.063s", "7.25s", "1m1.008s", "6m0s"]);
    }
}
