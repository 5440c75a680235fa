//! One JSON line per request on standard output, written off the request path.

use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use anteroom_admin::Output;
use anteroom_admission::{Bottleneck, Settlement};
use chrono::{SecondsFormat, Utc};
use serde::Serialize;

use super::{Outcome, Record};

pub struct AccessLog(Output);

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    request_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    client_request_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    route: &'a str,
    tenant: Option<&'a str>,
    key: Option<&'a str>,
    class: Option<&'a str>,
    pool: Option<&'a str>,
    model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    requested_model: Option<&'a str>,
    backend: Option<&'a str>,
    status: Option<u16>,
    outcome: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    dry_run: Option<&'a str>,
    queue_ms: f64,
    ttft_ms: Option<f64>,
    duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bottleneck: Option<Bottleneck>,
    /// As `tenant.tokens_per_minute`.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<String>,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    #[serde(flatten)]
    legs: Option<Legs>,
}

/// Logged only for a request that was cut.
#[derive(Serialize)]
struct Legs {
    preemptions: u32,
    continuations: u32,
    recomputed_tokens: u64,
}

impl Default for AccessLog {
    fn default() -> Self {
        Self(Output::start("access-log", std::io::stdout()))
    }
}

impl AccessLog {
    pub fn write(&self, record: &Record, outcome: Outcome) {
        let millis = |seconds: f64| (seconds * 1e4).round() / 10.0;
        let span = |span: Duration| millis(span.as_secs_f64());
        let Settlement { preemptions, continuations, recomputed: recomputed_tokens, .. } =
            record.settlement;
        let line = Line {
            time: Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true),
            request_id: record.id.as_str(),
            client_request_id: record.client_id.as_deref(),
            trace_id: record.trace_id.map(|id| id.to_string()),
            address: record.address,
            route: record.route,
            tenant: record.caller.as_ref().map(|caller| &*caller.tenant),
            key: record.caller.as_ref().map(|caller| &*caller.key),
            class: record.class.as_deref(),
            pool: record.pool.as_deref(),
            model: record.model.as_deref(),
            requested_model: record.requested_model.as_deref(),
            backend: record.backend.as_deref(),
            status: record.status.map(|status| status.as_u16()),
            outcome: outcome.0,
            dry_run: record.dry_run.map(|predicted| predicted.0),
            queue_ms: span(record.waited),
            ttft_ms: record.settlement.ttft.map(millis),
            duration_ms: span(record.began.elapsed()),
            retry_after_ms: record.retry_after.map(millis),
            bottleneck: record.bottleneck,
            limit: record.limit.map(|limit| format!("{}.{}", limit.of, limit.field)),
            legs: (preemptions + continuations > 0).then_some(Legs {
                preemptions,
                continuations,
                recomputed_tokens,
            }),
            prompt_tokens: record.settlement.prompt,
            cached_tokens: record.settlement.cached,
            output_tokens: record.settlement.output,
        };
        if let Ok(mut bytes) = serde_json::to_vec(&line) {
            bytes.push(b'\n');
            let _ = self.0.writer().write_all(&bytes);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.0.dropped_lines()
    }

    pub fn close(&self) {
        self.0.close();
    }
}
