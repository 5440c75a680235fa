//! OpenTelemetry spans over OTLP: one for a request, with a child for each wait and attempt. No span holds any
//! of a prompt or an answer.

use std::time::Duration;

use anteroom_protocol::{Api, Dialect, Route};
use http::{HeaderMap, HeaderValue};
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{
    SpanKind, Status, TraceContextExt, TraceId, Tracer as _, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::record::Step;
use super::{Outcome, Record, otlp};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const TRACEPARENT: &str = "traceparent";

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Tracer {
    /// `None` unless the standard variables ask for traces. The SDK reads the rest of them, and exports from a
    /// thread of its own, through a bounded queue.
    pub fn from_environment() -> anyhow::Result<Option<Self>> {
        let var = |name| std::env::var(name).unwrap_or_default().trim().to_ascii_lowercase();
        let is_wanted = match var("OTEL_TRACES_EXPORTER").as_str() {
            "" => otlp::variable("ENDPOINT").is_some(),
            "none" => false,
            "otlp" => true,
            other => {
                anyhow::bail!("OTEL_TRACES_EXPORTER is `{other}`; only `otlp` and `none` are known")
            }
        };
        if !is_wanted || var("OTEL_SDK_DISABLED") == "true" {
            return Ok(None);
        }
        let exporter = anyhow::Context::context(
            otlp::exporter(),
            "the OTEL_EXPORTER_OTLP variables are not valid",
        )?;
        let is_named = !var("OTEL_SERVICE_NAME").is_empty()
            || var("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=");
        let name = (!is_named).then(|| KeyValue::new("service.name", "anteroom"));
        let resource = Resource::builder().with_attributes(name).build();
        let provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_batch_exporter(exporter)
            .build();
        Ok(Some(Self { tracer: provider.tracer("anteroom"), provider }))
    }

    pub fn close(&self) {
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

struct Headers<H>(H);

impl Extractor for Headers<&HeaderMap> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

impl Injector for Headers<&mut HeaderMap> {
    fn set(&mut self, key: &str, value: String) {
        let Ok(name) = http::HeaderName::try_from(key) else { return };
        match HeaderValue::try_from(value).ok().filter(|value| !value.is_empty()) {
            Some(value) => self.0.insert(name, value),
            None => self.0.remove(name),
        };
    }
}

/// One request's spans.
pub struct Trace {
    tracer: SdkTracer,
    request: Context,
    step: Option<Context>,
}

impl Trace {
    /// The id of the trace that the request is part of, and its span if this gateway records any.
    pub fn begin(
        tracer: Option<&Tracer>,
        headers: &HeaderMap,
    ) -> (Option<TraceId>, Option<Box<Self>>) {
        if tracer.is_none() && !headers.contains_key(TRACEPARENT) {
            return (None, None);
        }
        let parent =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(headers));
        let trace = tracer.map(|Tracer { tracer, .. }| {
            let span = tracer
                .span_builder("request")
                .with_kind(SpanKind::Server)
                .start_with_context(tracer, &parent);
            Box::new(Self { tracer: tracer.clone(), request: parent.with_span(span), step: None })
        });
        let id =
            trace.as_ref().map_or(&parent, |trace| &trace.request).span().span_context().trace_id();
        (Some(id).filter(|&id| id != TraceId::INVALID), trace)
    }

    pub fn begin_step(&mut self, step: &Step) {
        let (name, kind, attribute) = match &step.backend {
            Some(backend) => {
                ("attempt", SpanKind::Client, KeyValue::new("anteroom.backend", backend.clone()))
            }
            None => ("wait", SpanKind::Internal, KeyValue::new("anteroom.reason", step.reason)),
        };
        let url =
            step.backend.as_ref().and_then(|it| it.parse::<http::Uri>().ok()).unwrap_or_default();
        let host = url.host().map(|host| KeyValue::new("server.address", host.to_owned()));
        let port = url.port_u16().map(|port| KeyValue::new("server.port", i64::from(port)));
        let builder = self
            .tracer
            .span_builder(name)
            .with_kind(kind)
            .with_attributes([attribute].into_iter().chain(host).chain(port));
        self.step =
            Some(self.request.with_span(builder.start_with_context(&self.tracer, &self.request)));
    }

    pub fn end_step(&mut self, result: &'static str) {
        if let Some(step) = self.step.take() {
            step.span().set_attribute(KeyValue::new("anteroom.result", result));
            if result == Step::FAILED {
                step.span().set_status(Status::error(result));
            }
            step.span().end();
        }
    }

    /// Makes the present attempt the parent of the engine's own span.
    pub fn inject(&self, headers: &mut HeaderMap) {
        let parent = self.step.as_ref().unwrap_or(&self.request);
        TraceContextPropagator::new().inject_context(parent, &mut Headers(headers));
    }

    pub fn end(self, record: &Record, outcome: Outcome) {
        let span = self.request.span();
        if !span.is_recording() {
            return;
        }
        let api = Route::find(record.route).map(|route| route.api);
        let operation = api.and_then(|api| match api {
            Api::Chat | Api::Messages | Api::Responses => Some("chat"),
            Api::Completions | Api::Generate | Api::GenerateStream | Api::Compat => {
                Some("text_completion")
            }
            Api::Embeddings | Api::Pooling | Api::Tei => Some("embeddings"),
            Api::Audio => Some("transcription"),
            Api::Tokenize | Api::CountTokens | Api::Info => None,
        });
        // The conventions name a provider for the API's flavour, whoever serves it.
        let provider = operation.and(api).map(|api| match api.dialect() {
            Dialect::OpenAi => "openai",
            Dialect::Anthropic => "anthropic",
            Dialect::Tgi => "huggingface",
        });
        let (model, charge, caller) =
            (record.model.as_deref(), record.settlement, record.caller.as_ref());
        let name = [operation.or(Some(record.route)), model]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ");
        span.update_name(if name.is_empty() { "request".to_owned() } else { name });
        let texts = [
            ("gen_ai.operation.name", operation),
            ("gen_ai.provider.name", provider),
            ("gen_ai.request.model", record.requested_model.as_deref().or(model)),
            ("gen_ai.response.model", model.filter(|_| record.backend.is_some())),
            ("http.route", Some(record.route).filter(|route| !route.is_empty())),
            ("error.type", outcome.is_failure().then_some(outcome.0)),
            ("anteroom.request_id", Some(record.id.as_str())),
            ("anteroom.tenant", caller.map(|caller| &*caller.tenant)),
            ("anteroom.key", caller.map(|caller| &*caller.key)),
            ("anteroom.class", record.class.as_deref()),
            ("anteroom.pool", record.pool.as_deref()),
            ("anteroom.outcome", Some(outcome.0)),
            ("anteroom.dry_run", record.dry_run.map(|predicted| predicted.0)),
        ];
        let is_charged = charge.requests > 0;
        let counts = [
            ("http.response.status_code", record.status.map(|status| status.as_u16().into())),
            ("gen_ai.request.max_tokens", record.max_tokens),
            ("gen_ai.request.choice.count", Some(record.choices).filter(|&count| count > 1)),
            ("gen_ai.usage.input_tokens", is_charged.then_some(charge.prompt)),
            ("gen_ai.usage.cache_read.input_tokens", is_charged.then_some(charge.cached)),
            ("gen_ai.usage.output_tokens", is_charged.then_some(charge.output)),
        ];
        span.set_attributes(
            texts.into_iter().filter_map(|(key, text)| Some(KeyValue::new(key, text?.to_owned()))),
        );
        span.set_attributes(
            counts.into_iter().filter_map(|(key, count)| Some(KeyValue::new(key, count? as i64))),
        );
        span.set_attributes(
            record.is_streamed.then(|| KeyValue::new("gen_ai.request.stream", true)),
        );
        span.set_attributes(
            charge.ttft.map(|ttft| KeyValue::new("gen_ai.response.time_to_first_chunk", ttft)),
        );
        if outcome.is_failure() {
            span.set_status(Status::error(outcome.0));
        }
        span.end();
    }
}
