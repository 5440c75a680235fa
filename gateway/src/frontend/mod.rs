//! The HTTP routes of the client port. It authenticates a request, and either answers it or hands
//! it to the lifecycle.

mod auth;
mod models;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anteroom_protocol::{Dialect, MODELS, Route};
use arc_swap::ArcSwap;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::Body;
use tower_http::BoxError;

use self::auth::FailureLimiter;
pub use self::auth::Keys;
use crate::lifecycle::{
    Call, Caller, Lifecycle, Rejection, ReplyBody, RoutingTable, json_response, whole_body,
};
use crate::telemetry::{Outcome, Record, Telemetry};

/// One configuration, indexed for requests. A reload swaps it whole.
pub struct Tables {
    pub keys: Keys,
    pub routing: Arc<RoutingTable>,
}

/// What the server knows of a request's client.
pub struct Peer {
    pub address: Option<IpAddr>,
    /// Set before the server drops a request because its client is too slow.
    pub timed_out: Arc<AtomicBool>,
}

pub struct Frontend {
    tables: ArcSwap<Tables>,
    lifecycle: Arc<Lifecycle>,
    telemetry: Arc<Telemetry>,
    failures: FailureLimiter,
    is_draining: AtomicBool,
}

/// What a request's method and path ask for.
enum Endpoint<'a> {
    Inference(Route),
    /// All of the caller's models, or the one with this percent-encoded id.
    Models(Option<&'a str>),
}

impl<'a> Endpoint<'a> {
    fn find(method: &Method, path: &'a str) -> Option<Self> {
        match *method {
            Method::POST => Route::find(path).map(Self::Inference),
            Method::GET if path == MODELS => Some(Self::Models(None)),
            Method::GET => Some(Self::Models(Some(path.strip_prefix(MODELS)?.strip_prefix('/')?))),
            _ => None,
        }
    }

    /// Its `route` in the access log.
    fn name(&self) -> &'static str {
        match self {
            Self::Inference(route) => route.path,
            Self::Models(_) => MODELS,
        }
    }
}

enum Handled {
    Call(Call),
    Answer(serde_json::Value),
}

impl Frontend {
    pub fn new(tables: Tables, lifecycle: Arc<Lifecycle>, telemetry: Arc<Telemetry>) -> Self {
        let (tables, failures) = (ArcSwap::from_pointee(tables), FailureLimiter::default());
        Self { tables, lifecycle, telemetry, failures, is_draining: false.into() }
    }

    pub fn routing(&self) -> Arc<RoutingTable> {
        self.tables.load().routing.clone()
    }

    pub fn reconfigure(&self, tables: Tables) {
        self.tables.store(Arc::new(tables));
    }

    /// From now on, new requests are refused.
    pub fn drain(&self) {
        self.is_draining.store(true, Relaxed);
    }

    pub async fn handle<B>(&self, request: Request<B>, peer: Peer) -> Response<ReplyBody>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (head, body) = request.into_parts();
        let mut record = Record::begin(self.telemetry.clone(), peer.timed_out);
        record.client_id = client_request_id(&head.headers);
        let dialect = dialect_of(&head);
        let response = match self.dispatch(head, &mut record) {
            Ok(Handled::Call(call)) => {
                return self.lifecycle.clone().respond(call, body, record).await;
            }
            Ok(Handled::Answer(json)) => {
                record.outcome = Some(Outcome::OK);
                json_response(StatusCode::OK, &json, dialect, &mut record)
            }
            Err(rejection) => {
                record.outcome = Some(rejection.outcome());
                let response = rejection.response(dialect, &mut record);
                if let (Rejection::InvalidKey, Some(address)) = (rejection, peer.address) {
                    drop(record);
                    self.failures.slow_down(address).await;
                }
                response
            }
        };
        response.map(whole_body)
    }

    fn dispatch(&self, head: Parts, record: &mut Record) -> Result<Handled, Rejection> {
        let endpoint =
            Endpoint::find(&head.method, head.uri.path()).ok_or(Rejection::UnknownRoute)?;
        record.route = endpoint.name();
        if self.is_draining.load(Relaxed) {
            return Err(Rejection::Draining);
        }
        let tables = self.tables.load();
        let caller: Arc<Caller> =
            tables.keys.authenticate(&head.headers).ok_or(Rejection::InvalidKey)?;
        record.caller = Some(caller.identity.clone());
        Ok(match endpoint {
            Endpoint::Models(id) => Handled::Answer(models::answer(&tables.routing, &caller, id)?),
            Endpoint::Inference(route) => Handled::Call(Call {
                caller,
                route,
                routing: tables.routing.clone(),
                headers: head.headers,
            }),
        })
    }
}

/// The error format that the client expects.
fn dialect_of(head: &Parts) -> Dialect {
    match Route::find(head.uri.path()) {
        Some(route) => route.api.dialect(),
        None if head.headers.contains_key("anthropic-version") => Dialect::Anthropic,
        None => Dialect::OpenAi,
    }
}

/// The client's own name for the request, if it is fit for the log.
fn client_request_id(headers: &HeaderMap) -> Option<String> {
    headers.get("x-request-id")?.to_str().ok().filter(|id| id.len() <= 128).map(str::to_owned)
}
