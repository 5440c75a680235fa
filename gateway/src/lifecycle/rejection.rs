//! Every error that the gateway itself gives: its status, code, headers and body.

use std::borrow::Cow;

use anteroom_admission::{Limit, Reason, Refusal, Seconds};
use anteroom_config::{ByteSize, Span};
use anteroom_protocol::{Api, ApiError, Dialect, InvalidRequest, MODELS, ROUTES};
use anteroom_store::MAX_OPEN_BATCHES;
use bytes::Bytes;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};

use super::json_response;
use crate::scheduler::Denial;
use crate::telemetry::{Outcome, Record};

/// Stands in for "never" in `Retry-After`.
const A_DAY: Seconds = 86_400.0;
/// The official SDKs retry twice, so two such waits must outlast the restart of a gateway or a failover of Redis.
const RESTART: std::ops::Range<Seconds> = 2.5..4.0;
/// How much of a backend's error message the client is shown.
const MAX_QUOTED_CHARS: usize = 500;

#[derive(Clone, Debug)]
pub enum Rejection {
    Invalid(InvalidRequest),
    BodyTooLarge(ByteSize),
    SlowBody(Span),
    /// The client left while sending it, or framed it wrongly.
    BrokenBody,
    InvalidKey,
    /// With what is wrong with it.
    InvalidToken(String),
    /// A valid token names no tenant in this claim.
    NoTenant(String),
    /// The keys that sign tokens have never been fetched.
    ProviderUnavailable,
    /// With the message, and the time until the budget resets.
    BudgetExhausted(String, Seconds),
    /// The route needs a store, and none is configured.
    NeedsStore,
    StoreUnavailable,
    /// The caller's tenant has no such file or batch.
    NotFound(&'static str),
    StorageFull(ByteSize),
    TooManyBatches,
    ModelNotAllowed,
    ModelNotFound,
    /// No pool serves any target of a public name.
    Unserved,
    /// `previous_response_id` names no response of this tenant's on a present backend.
    ResponseNotFound,
    UnknownRoute,
    WebSocket,
    HeadersTooLarge(usize),
    Refused(Refusal),
    /// The gateway has no memory or no connections for one more request. Holds the time until a retry.
    Full(Seconds),
    /// With how long the gateway expects to be away.
    Draining(Seconds),
    /// Redis is lost, and the gateway is set to refuse or does not know its share.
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

impl From<Denial> for Rejection {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Refused(refusal) => refusal.into(),
            Denial::LimitsUnavailable => Self::LimitsUnavailable,
        }
    }
}

impl From<InvalidRequest> for Rejection {
    fn from(invalid: InvalidRequest) -> Self {
        Self::Invalid(invalid)
    }
}

impl Rejection {
    pub fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::Invalid(InvalidRequest::new(None, message))
    }

    /// A backend `did` something wrong, and may have `said` why.
    pub(super) fn from_backend(did: &str, said: Option<&str>) -> Self {
        let said: String =
            said.unwrap_or("it gave no reason").chars().take(MAX_QUOTED_CHARS).collect();
        Self::BackendError(format!("The model server {did}: {said}").into())
    }

    /// Whether another pool, or a newer configuration, might serve the request.
    pub(super) fn is_unserved(&self) -> bool {
        match self {
            Self::Refused(refusal) => refusal.reason.is_lack_of_capacity(),
            _ => matches!(self, Self::ModelNotFound | Self::Unserved),
        }
    }

    /// For a bound of the process, of which no queue can tell when it will have room.
    pub fn briefly_full() -> Self {
        Self::Full(rand::random_range(0.5..2.0))
    }

    pub fn outcome(&self) -> Outcome {
        match self {
            Self::BrokenBody => Outcome::CLIENT_CLOSED,
            _ => Outcome(self.status_and_code().1),
        }
    }

    pub fn status(&self) -> StatusCode {
        self.status_and_code().0
    }

    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid(_) | Self::BrokenBody => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::SlowBody(_) => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::InvalidKey | Self::InvalidToken(_) => {
                (StatusCode::UNAUTHORIZED, "invalid_api_key")
            }
            Self::NoTenant(_) => (StatusCode::FORBIDDEN, "tenant_not_found"),
            Self::ProviderUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "provider_unavailable"),
            Self::BudgetExhausted(..) => {
                (StatusCode::TOO_MANY_REQUESTS, Outcome::BUDGET_EXHAUSTED.0)
            }
            Self::StoreUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::StorageFull(_) => (StatusCode::PAYLOAD_TOO_LARGE, "storage_full"),
            Self::TooManyBatches => (StatusCode::TOO_MANY_REQUESTS, "too_many_batches"),
            Self::ModelNotAllowed => (StatusCode::FORBIDDEN, "model_not_allowed"),
            Self::ModelNotFound => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::Unserved => (StatusCode::SERVICE_UNAVAILABLE, Reason::NoBackend.code()),
            Self::ResponseNotFound => (StatusCode::NOT_FOUND, "previous_response_not_found"),
            Self::WebSocket => (StatusCode::UPGRADE_REQUIRED, "websocket_not_supported"),
            Self::HeadersTooLarge(_) => {
                (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "headers_too_large")
            }
            Self::UnknownRoute | Self::NeedsStore => (StatusCode::NOT_FOUND, "unknown_route"),
            Self::Refused(Refusal { reason: Reason::NoBackend, .. }) => {
                (StatusCode::SERVICE_UNAVAILABLE, Reason::NoBackend.code())
            }
            Self::Refused(refusal) => (StatusCode::TOO_MANY_REQUESTS, refusal.reason.code()),
            Self::Full(_) => (StatusCode::TOO_MANY_REQUESTS, Reason::QueueFull.code()),
            Self::Draining(_) => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
            Self::LimitsUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "limits_unavailable"),
            Self::BackendError(_) => (StatusCode::BAD_GATEWAY, "backend_error"),
            Self::BackendTimeout => (StatusCode::GATEWAY_TIMEOUT, "backend_timeout"),
        }
    }

    fn retry_after(&self) -> Option<Seconds> {
        match self {
            Self::Refused(Refusal { reason: Reason::ExceedsLimit, .. }) => None,
            Self::Refused(refusal) => Some(refusal.retry_after.min(A_DAY)),
            Self::Full(wait) | Self::BudgetExhausted(_, wait) => Some(*wait),
            Self::LimitsUnavailable
            | Self::Unserved
            | Self::StoreUnavailable
            | Self::ProviderUnavailable => Some(rand::random_range(RESTART)),
            Self::Draining(away) => {
                Some((away + rand::random_range(RESTART)).min(Refusal::LONGEST_OBEYED))
            }
            _ => None,
        }
    }

    fn message(&self) -> Cow<'_, str> {
        match self {
            Self::Invalid(InvalidRequest { message, .. }) | Self::BackendError(message) => Cow::Borrowed(message),
            Self::BodyTooLarge(limit) => format!("The body is over the limit of {} bytes; send less.", limit.0).into(),
            Self::SlowBody(limit) => format!("The body did not arrive within {limit}; send it again.").into(),
            Self::BrokenBody => "The request body broke off.".into(),
            Self::InvalidKey => {
                "The API key is missing or unknown. Send it as `Authorization: Bearer` or `x-api-key`.".into()
            }
            Self::InvalidToken(message) | Self::BudgetExhausted(message, _) => Cow::Borrowed(message),
            Self::NoTenant(claim) => format!("The token's `{claim}` names no tenant of this gateway.").into(),
            Self::ProviderUnavailable => "The gateway cannot reach the identity provider. Retry shortly.".into(),
            Self::NeedsStore => "This route needs `store` in the gateway's configuration.".into(),
            Self::StoreUnavailable => "The gateway cannot use its database just now. Retry shortly.".into(),
            Self::NotFound(kind) => format!("There is no such {kind}, or it has expired.").into(),
            Self::StorageFull(limit) => format!("A tenant's files may hold {} bytes; delete some.", limit.0).into(),
            Self::TooManyBatches => format!("A tenant may have {MAX_OPEN_BATCHES} unfinished batches.").into(),
            Self::ModelNotAllowed => format!("This key may not use that model. Name one from GET {MODELS}.").into(),
            Self::ModelNotFound => format!("No such model is served here. Name one from GET {MODELS}.").into(),
            Self::Unserved => "No server for this model is available. Retry shortly.".into(),
            Self::ResponseNotFound => {
                "`previous_response_id` names no stored response that is still there. Send the whole conversation.".into()
            }
            Self::WebSocket => "WebSockets are not served. Use POST, and ask for a stream.".into(),
            Self::HeadersTooLarge(limit) => format!("The headers are over the limit of {limit} bytes.").into(),
            Self::UnknownRoute => {
                let posted = ROUTES.iter().filter(|route| route.api != Api::Info);
                let paths = posted.map(|route| route.path).collect::<Vec<_>>().join(", ");
                format!("No such route. Use GET {MODELS}, or POST to {paths}.").into()
            }
            Self::Refused(refusal) => advice(refusal).into(),
            Self::Full(_) => "The gateway holds as many requests as it can. Retry after the time in Retry-After.".into(),
            Self::Draining(_) => "This gateway is shutting down. Retry on a new connection.".into(),
            Self::LimitsUnavailable => "The gateway cannot check this key's limits just now. Retry shortly.".into(),
            Self::BackendTimeout => "The model server stopped answering. Retry, or ask for less output.".into(),
        }
    }

    pub(super) fn error<'a>(&'a self, request_id: &'a str) -> ApiError<'a> {
        let (status, code) = self.status_and_code();
        let param = if let Self::Invalid(invalid) = self { invalid.param.as_deref() } else { None };
        ApiError { status: status.as_u16(), code, message: self.message(), param, request_id }
    }

    /// Notes when to retry, and what was in the way.
    pub(super) fn note_in(&self, record: &mut Record) {
        record.retry_after = self.retry_after();
        if let Self::Refused(refusal) = self {
            (record.bottleneck, record.limit) = (refusal.bottleneck, refusal.limit);
        }
    }

    /// As a whole reply. Notes its status and its retry time in `record`.
    #[cold]
    pub fn response(&self, dialect: Dialect, record: &mut Record) -> Response<Bytes> {
        let body = self.error(record.id.as_str()).body(dialect);
        let mut response = json_response(self.status_and_code().0, &body, dialect, record);
        let headers = response.headers_mut();
        self.note_in(record);
        if let Some(wait) = record.retry_after {
            headers.insert(RETRY_AFTER, (wait.ceil() as u64).into());
            headers.insert("retry-after-ms", ((wait * 1000.0).ceil() as u64).into());
        }
        let is_lasting = match self {
            Self::Refused(refusal) => refusal.retry_after > Refusal::LONGEST_OBEYED,
            _ => matches!(self, Self::BudgetExhausted(..) | Self::TooManyBatches),
        };
        if is_lasting {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.status() == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

fn advice(refusal: &Refusal) -> String {
    let own = |limit: Limit| {
        let whose = if limit.of == "key" { "this key's" } else { "the tenant's" };
        format!("{whose} `{}` of {}", limit.field, limit.value)
    };
    let limit = refusal.limit.map_or_else(|| "a limit of this key or its tenant".to_owned(), own);
    let cause = match refusal.reason {
        Reason::RateRequests | Reason::RateTokens => format!("This request is over {limit}"),
        Reason::Concurrency => format!("As many requests are running as {limit} allows"),
        Reason::ExceedsLimit => {
            return format!(
                "The prompt is more than {limit} ever allows. Shorten it, or ask for a higher limit."
            );
        }
        Reason::Budget => "A budget is used up".to_owned(),
        Reason::QueueFull => "The model is busy and its queue is full".to_owned(),
        Reason::QueueTimeout => {
            "The model was busy for as long as this request may wait".to_owned()
        }
        Reason::Overloaded => "The model is too busy to answer this request in time".to_owned(),
        Reason::NoBackend | Reason::KeyRemoved | Reason::PoolRemoved => {
            "No server for this model is available".to_owned()
        }
    };
    match refusal.retry_after {
        wait if wait.is_finite() => format!("{cause}. Retry in {wait:.2} s."),
        _ => format!("{cause}. Ask for a higher limit."),
    }
}
