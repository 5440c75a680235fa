//! Every error that the gateway itself gives: its status, code, headers and body.

use std::borrow::Cow;

use anteroom_admission::{Reason, Refusal, Seconds};
use anteroom_config::{ByteSize, Span};
use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};

use crate::inbound::route::{Api, Dialect, MODELS, ROUTES};
use crate::reply::Reply;

/// Stands in for "never" in `Retry-After`.
const A_DAY: Seconds = 86_400.0;

#[derive(Clone, Debug)]
pub enum Rejection {
    Invalid {
        param: Option<String>,
        message: Cow<'static, str>,
    },
    BodyTooLarge(ByteSize),
    SlowBody(Span),
    /// The client left while sending it, or framed it wrongly.
    BrokenBody,
    InvalidKey,
    ModelNotAllowed,
    ModelNotFound,
    UnknownRoute,
    Refused(Refusal),
    /// Request bodies fill the memory allowed for them.
    OutOfBuffer {
        retry_after: Option<Seconds>,
    },
    Draining,
    /// Redis is lost, and the gateway is set to refuse.
    LimitsUnavailable,
    BackendError(Cow<'static, str>),
    BackendTimeout,
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        match refusal.reason {
            Reason::KeyRemoved => Self::InvalidKey,
            Reason::PoolRemoved => Self::ModelNotFound,
            _ => Self::Refused(refusal),
        }
    }
}

impl Rejection {
    #[cold]
    pub fn invalid(param: Option<String>, message: impl Into<Cow<'static, str>>) -> Self {
        Self::Invalid { param, message: message.into() }
    }

    pub fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid { .. } | Self::BrokenBody => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::SlowBody(_) => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::InvalidKey => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ModelNotAllowed => (StatusCode::FORBIDDEN, "model_not_allowed"),
            Self::ModelNotFound => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_route"),
            Self::Refused(Refusal { reason: Reason::NoBackend, .. }) => {
                (StatusCode::SERVICE_UNAVAILABLE, Reason::NoBackend.code())
            }
            Self::Refused(refusal) => (StatusCode::TOO_MANY_REQUESTS, refusal.reason.code()),
            Self::OutOfBuffer { .. } => (StatusCode::TOO_MANY_REQUESTS, Reason::QueueFull.code()),
            Self::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
            Self::LimitsUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "limits_unavailable"),
            Self::BackendError(_) => (StatusCode::BAD_GATEWAY, "backend_error"),
            Self::BackendTimeout => (StatusCode::GATEWAY_TIMEOUT, "backend_timeout"),
        }
    }

    pub fn retry_after(&self) -> Option<Seconds> {
        match self {
            Self::Refused(Refusal { reason: Reason::ExceedsLimit, .. }) => None,
            Self::Refused(refusal) => Some(refusal.retry_after.min(A_DAY)),
            Self::OutOfBuffer { retry_after } => *retry_after,
            // The gateway tries Redis twice a second.
            Self::LimitsUnavailable => Some(rand::random_range(0.5..2.0)),
            // Another replica can take it at once.
            Self::Draining => Some(rand::random_range(0.05..0.5)),
            _ => None,
        }
    }

    fn message(&self) -> Cow<'_, str> {
        match self {
            Self::Invalid { message, .. } | Self::BackendError(message) => Cow::Borrowed(message),
            Self::BodyTooLarge(limit) => format!("The body is over the limit of {} bytes; send less.", limit.0).into(),
            Self::SlowBody(limit) => format!("The body did not arrive within {limit}; send it again.").into(),
            Self::BrokenBody => "The request body broke off.".into(),
            Self::InvalidKey => {
                "The API key is missing or unknown. Send it as `Authorization: Bearer` or `x-api-key`.".into()
            }
            Self::ModelNotAllowed => format!("This key may not use that model. Name one from GET {MODELS}.").into(),
            Self::ModelNotFound => format!("No such model is served here. Name one from GET {MODELS}.").into(),
            Self::UnknownRoute => {
                let paths = ROUTES.map(|route| route.path).join(", ");
                format!("No such route. Use GET {MODELS}, or POST to {paths}.").into()
            }
            Self::Refused(refusal) => advice(refusal).into(),
            Self::OutOfBuffer { .. } => "The gateway's memory for requests is full. Retry after the time in Retry-After.".into(),
            Self::Draining => "This gateway is shutting down. Retry on a new connection.".into(),
            Self::LimitsUnavailable => "The gateway cannot check this key's limits just now. Retry shortly.".into(),
            Self::BackendTimeout => "The model server stopped answering. Retry, or ask for less output.".into(),
        }
    }

    fn body(&self, dialect: Dialect, request_id: &str) -> Value {
        let ((status, code), message) = (self.status_and_code(), self.message());
        let kind = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 if dialect == Dialect::Anthropic => "request_too_large",
            429 => "rate_limit_error",
            504 => "timeout_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let param = if let Self::Invalid { param, .. } = self { param.as_deref() } else { None };
        match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            Dialect::Anthropic => json!({
                "type": "error",
                "error": {"type": kind, "message": message, "code": code},
                "request_id": request_id,
            }),
            Dialect::Tgi => {
                let kind = match status.as_u16() {
                    429 | 503 => "overloaded",
                    500.. => "generation",
                    _ => "validation",
                };
                json!({"error": message, "error_type": kind, "code": code})
            }
        }
    }

    #[cold]
    pub fn reply(&self, dialect: Dialect, request_id: &str) -> Reply {
        let mut reply = Reply::json(self.status_and_code().0, &self.body(dialect, request_id));
        let headers = &mut reply.headers;
        if let Some(wait) = self.retry_after() {
            headers.push_number("retry-after", wait.ceil() as u64);
            headers.push_number("retry-after-ms", (wait * 1000.0).ceil() as u64);
        }
        match self {
            Self::Refused(refusal) if refusal.retry_after > Refusal::LONGEST_OBEYED => {
                headers.push("x-should-retry", b"false");
            }
            Self::InvalidKey => headers.push("www-authenticate", b"Bearer"),
            _ => {}
        }
        reply
    }

    /// As the last event of a stream, in a form that makes the SDKs raise it.
    pub fn event(&self, api: Api, request_id: &str) -> Bytes {
        let mut body = self.body(api.dialect(), request_id);
        if api == Api::Responses {
            body["type"] = "error".into();
            body["code"] = self.status_and_code().1.into();
            body["message"] = self.message().into();
        }
        let name =
            if matches!(api, Api::Messages | Api::Responses) { "event: error\n" } else { "" };
        format!("{name}data: {body}\n\n").into()
    }
}

fn advice(refusal: &Refusal) -> String {
    let cause = match refusal.reason {
        Reason::RateRequests => "This key or its tenant is over its requests per minute",
        Reason::RateTokens => "This key or its tenant is over its tokens per minute",
        Reason::Concurrency => "This key or its tenant has as many requests running as it may",
        Reason::ExceedsLimit => {
            return "The prompt is more than this key's token limit ever allows. Shorten it, or ask \
                    for a higher limit."
                .to_owned();
        }
        Reason::QueueFull => "The model is busy and its queue is full",
        Reason::QueueTimeout => "The model was busy for as long as this request may wait",
        Reason::Overloaded => "The model is too busy to answer this request in time",
        Reason::NoBackend | Reason::KeyRemoved | Reason::PoolRemoved => {
            "No server for this model is available"
        }
    };
    match refusal.retry_after {
        wait if wait.is_finite() => format!("{cause}. Retry in {wait:.2} s."),
        _ => format!("{cause}, which is 0. Ask for a higher limit."),
    }
}
