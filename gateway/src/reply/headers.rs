//! The headers that the gateway puts on a reply.

use anteroom_admission::{Meter, Quota, Seconds};
use bytes::BytesMut;
use http::header::{HeaderMap, HeaderName, HeaderValue};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const QUEUE_MS: HeaderName = HeaderName::from_static("x-anteroom-queue-ms");
pub const DRY_RUN: HeaderName = HeaderName::from_static("x-anteroom-dry-run");
pub const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
pub const ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

const REQUESTS: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit-requests"),
    HeaderName::from_static("x-ratelimit-remaining-requests"),
    HeaderName::from_static("x-ratelimit-reset-requests"),
];
const TOKENS: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit-tokens"),
    HeaderName::from_static("x-ratelimit-remaining-tokens"),
    HeaderName::from_static("x-ratelimit-reset-tokens"),
];

/// A backend's own limits would be taken for the client's.
pub fn remove_quota(headers: &mut HeaderMap) {
    while let Some(name) = headers.keys().find(|name| name.as_str().starts_with("x-ratelimit-")) {
        headers.remove(name.clone());
    }
}

/// Sets headers, with one allocation for all their values.
pub struct Stamper<'a> {
    headers: &'a mut HeaderMap,
    /// The value being written.
    value: BytesMut,
}

impl<'a> Stamper<'a> {
    pub fn new(headers: &'a mut HeaderMap) -> Self {
        Self { headers, value: BytesMut::with_capacity(160) }
    }

    pub fn text(&mut self, text: &[u8]) -> &mut Self {
        self.value.extend_from_slice(text);
        self
    }

    #[inline(never)]
    pub fn number(&mut self, number: u64) -> &mut Self {
        self.text(itoa::Buffer::new().format(number).as_bytes())
    }

    /// As OpenAI writes it: `12ms`, `1.5s`, `6m0s`.
    fn duration(&mut self, seconds: Seconds) -> &mut Self {
        let millis = (seconds * 1000.0).ceil() as u64;
        if (1..1000).contains(&millis) {
            return self.number(millis).text(b"ms");
        }
        if millis >= 60_000 {
            self.number(millis / 60_000).text(b"m");
        }
        self.number(millis / 1000 % 60).text(if millis.is_multiple_of(1000) { b"" } else { b"." });
        for place in [100, 10, 1].into_iter().filter(|place| !millis.is_multiple_of(place * 10)) {
            self.number(millis / place % 10);
        }
        self.text(b"s")
    }

    /// Makes what was written the value of `name`.
    #[inline(never)]
    pub fn set(&mut self, name: HeaderName) {
        if let Ok(value) = HeaderValue::from_maybe_shared(self.value.split().freeze()) {
            self.headers.insert(name, value);
        }
    }

    pub fn quota(&mut self, quota: &Quota) {
        for (meter, [limit, remaining, reset]) in
            [(quota.requests, REQUESTS), (quota.tokens, TOKENS)]
        {
            let Some(meter @ Meter { rate, level }) = meter else { continue };
            self.number(rate.per_minute as u64).set(limit);
            self.number(level as u64).set(remaining);
            self.duration(meter.full_in()).set(reset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resets_read_as_go_durations() {
        let texts = [0.0, 0.012, 1.0, 1.5, 2.0625, 7.25, 61.0078, 360.0]
            .map(|seconds| Stamper::new(&mut HeaderMap::new()).duration(seconds).value.clone());
        assert_eq!(texts, ["0s", "12ms", "1s", "1.5s", "2.063s", "7.25s", "1m1.008s", "6m0s"]);
    }
}
