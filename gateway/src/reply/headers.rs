//! The headers that the gateway puts on a reply.

use anteroom_admission::{Meter, Quota, Seconds};
use http::header::{HeaderMap, HeaderName, HeaderValue};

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
pub fn is_withheld_from_clients(name: &str) -> bool {
    name.starts_with("x-ratelimit-")
}

pub fn add_quota(headers: &mut HeaderMap, quota: &Quota) {
    for (meter, [limit, remaining, reset]) in [(quota.requests, REQUESTS), (quota.tokens, TOKENS)] {
        let Some(meter @ Meter { rate, level }) = meter else { continue };
        headers.insert(limit, (rate.per_minute as u64).into());
        headers.insert(remaining, (level as u64).into());
        if let Ok(value) = HeaderValue::try_from(go_duration(meter.full_in())) {
            headers.insert(reset, value);
        }
    }
}

/// As OpenAI writes it: `12ms`, `1.5s`, `6m0s`.
fn go_duration(seconds: Seconds) -> String {
    let millis = (seconds * 1000.0).ceil() as u64;
    let within_minute = (millis % 60_000) as f64 / 1000.0;
    match millis {
        0 => "0s".to_owned(),
        1..1000 => format!("{millis}ms"),
        1000..60_000 => format!("{within_minute}s"),
        _ => format!("{}m{within_minute}s", millis / 60_000),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn resets_read_as_go_durations() {
        assert_eq!(
            [0.0, 0.012, 1.5, 360.0].map(super::go_duration),
            ["0s", "12ms", "1.5s", "6m0s"]
        );
    }
}
