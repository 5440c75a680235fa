//! The HTTP routes of the client port. It authenticates a request, and either answers it or hands
//! it to the lifecycle.

mod auth;
mod batch;
mod cors;
mod directory;
mod head;
mod jwt;
mod models;
mod stored;
mod usage;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anteroom_admission::Seconds;
use anteroom_protocol::{Api, Dialect, MODELS, Route};
use anteroom_store::Store;
use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use futures_util::FutureExt;
use http::header::UPGRADE;
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::Body;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tower::{Layer, ServiceExt, service_fn};
use tower_http::BoxError;
use tower_http::cors::CorsLayer;

use self::auth::FailureLimiter;
pub use self::auth::Keys;
pub use self::batch::Runner;
#[cfg(feature = "fuzz")]
pub use self::batch::fuzz_batch_input;
use self::directory::Directory;
pub use self::head::{MAX_HEADER_BYTES, check as check_head};
pub use self::jwt::Provider;
pub use self::stored::parameters;
use self::stored::{Answer, StoredRoute};
use crate::lifecycle::{
    Call, Lifecycle, Rejection, ReplyBody, RoutingTable, file_response, json_response, whole_body,
};
use crate::telemetry::{Outcome, Record, Telemetry};
use crate::upstream::Backend;

/// One configuration, indexed for requests. A reload swaps it whole.
pub struct Tables {
    keys: Keys,
    pub routing: Arc<RoutingTable>,
    cors: Option<CorsLayer>,
    /// Present if tokens are accepted.
    provider: Option<Arc<Provider>>,
}

impl Tables {
    pub fn new(keys: Keys, routing: Arc<RoutingTable>, provider: Option<Arc<Provider>>) -> Self {
        Self { keys, cors: cors::layer(&routing.config.http.cors_origins), routing, provider }
    }
}

/// What the server knows of a request's client.
#[derive(Clone)]
pub struct Peer {
    pub address: Option<IpAddr>,
    /// Set before the server drops a request because its client is too slow.
    pub timed_out: Arc<AtomicBool>,
    /// Set by the frontend once the connection has carried a valid key.
    pub is_known: Arc<AtomicBool>,
}

pub struct Frontend {
    tables: ArcSwap<Tables>,
    lifecycle: Arc<Lifecycle>,
    telemetry: Arc<Telemetry>,
    failures: FailureLimiter,
    /// With the threads that use it.
    store: Option<(Arc<Store>, Handle)>,
    pub directory: Directory,
    /// Wakes the batch runner.
    batch_changed: Notify,
    /// The most requests that the process has memory for.
    max_requests: usize,
    /// While it drains: how long it expects to be away.
    away_for: ArcSwapOption<Seconds>,
}

/// What a request's method and path ask for.
enum Endpoint<'a> {
    Inference(Route),
    /// All of the caller's models, or the one with this percent-encoded id.
    Models(Option<&'a str>),
    /// TGI's clients ask this of the server that they talk to.
    Health,
    Stored(StoredRoute<'a>),
}

impl<'a> Endpoint<'a> {
    fn find(method: &Method, path: &'a str) -> Option<Self> {
        if let Some(route) = StoredRoute::find(method, path) {
            return Some(Self::Stored(route));
        }
        match *method {
            Method::POST => Route::find(path).filter(|it| it.api != Api::Info).map(Self::Inference),
            Method::GET if path == "/info" => Route::find(path).map(Self::Inference),
            Method::GET if path == "/health" => Some(Self::Health),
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
            Self::Health => "/health",
            Self::Stored(route) => route.name(),
        }
    }
}

enum Handled<B> {
    /// With the request's body.
    Call(Call, B),
    Answer(Answer),
}

impl Frontend {
    pub fn new(
        tables: Tables,
        lifecycle: Arc<Lifecycle>,
        telemetry: Arc<Telemetry>,
        store: Option<(Arc<Store>, Handle)>,
        max_requests: usize,
    ) -> Self {
        let (tables, failures) = (ArcSwap::from_pointee(tables), FailureLimiter::default());
        Self {
            directory: Directory::new(lifecycle.scheduler.clone(), telemetry.clone()),
            tables,
            lifecycle,
            telemetry,
            failures,
            store,
            batch_changed: Notify::new(),
            max_requests,
            away_for: None.into(),
        }
    }

    pub fn provider(&self) -> Option<Arc<Provider>> {
        self.tables.load().provider.clone()
    }

    pub fn routing(&self) -> Arc<RoutingTable> {
        self.tables.load().routing.clone()
    }

    pub fn reconfigure(&self, tables: Tables) {
        self.tables.store(Arc::new(tables));
    }

    /// From now on, new requests are refused, and told to come back after `away_for` and a restart.
    pub fn drain(&self, away_for: Seconds) {
        self.away_for.store(Some(Arc::new(away_for)));
    }

    pub async fn handle<B>(self: &Arc<Self>, request: Request<B>, peer: Peer) -> Response<ReplyBody>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let Some(cors) = self.tables.load().cors.clone() else {
            return self.answer(request, peer).await;
        };
        let answer = |request| self.answer(request, peer.clone()).map(Ok::<_, Infallible>);
        let Ok(response) = Box::pin(cors.layer(service_fn(answer)).oneshot(request)).await;
        response
    }

    async fn answer<B>(self: &Arc<Self>, request: Request<B>, peer: Peer) -> Response<ReplyBody>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (head, body) = request.into_parts();
        let mut record = Record::begin(self.telemetry.clone(), peer.timed_out);
        record.client_id = client_request_id(&head.headers);
        record.join_trace(&head.headers);
        let dialect = dialect_of(&head);
        let handled = self.dispatch((head, body), dialect, &peer.is_known, &mut record).await;
        let response = match handled {
            Ok(Handled::Call(call, body)) => {
                return self.lifecycle.clone().respond(call, body, record).await;
            }
            Ok(Handled::Answer(Answer::Content(length, content))) => {
                record.outcome = Some(Outcome::OK);
                return file_response(length, content, &mut record);
            }
            Ok(Handled::Answer(Answer::Json(json))) => {
                record.outcome = Some(Outcome::OK);
                json_response(StatusCode::OK, &json, dialect, &mut record)
            }
            Err(rejection) => {
                record.outcome = Some(rejection.outcome());
                let response = rejection.response(dialect, &mut record);
                if let (Rejection::InvalidKey | Rejection::InvalidToken(_), Some(address)) =
                    (rejection, peer.address)
                {
                    record.address = Some(address.to_canonical());
                    drop(record);
                    self.failures.slow_down(address).await;
                }
                response
            }
        };
        response.map(whole_body)
    }

    async fn dispatch<B>(
        self: &Arc<Self>,
        (head, body): (Parts, B),
        dialect: Dialect,
        is_known: &AtomicBool,
        record: &mut Record,
    ) -> Result<Handled<B>, Rejection>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        head::check(head.version, &head.uri, &head.headers)?;
        // Codex takes this status, and no other, to mean that it should use HTTP.
        if head
            .headers
            .get(UPGRADE)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            return Err(Rejection::WebSocket);
        }
        let endpoint =
            Endpoint::find(&head.method, head.uri.path()).ok_or(Rejection::UnknownRoute)?;
        record.route = endpoint.name();
        if let Some(away_for) = self.away_for.load().as_deref() {
            return Err(Rejection::Draining(*away_for));
        }
        let tables = self.tables.load();
        let caller = self.authenticate(&tables, &head.headers).await?;
        is_known.store(true, Relaxed);
        record.caller = Some(caller.identity.clone());
        Ok(match endpoint {
            Endpoint::Models(id) => Handled::Answer(Answer::json(&models::answer(
                &tables.routing,
                &caller,
                id,
                dialect,
            )?)),
            Endpoint::Stored(_) => {
                let answer = self.clone().answer_from_store(tables.clone(), caller, head, body);
                Handled::Answer(Box::pin(answer).await?)
            }
            Endpoint::Health => {
                let mut pools = tables.routing.pools.iter();
                let is_serving = pools.any(|pool| pool.backends.find(Backend::is_up).is_some());
                Handled::Answer(
                    is_serving
                        .then(|| Answer::json(&serde_json::json!({})))
                        .ok_or(Rejection::Unserved)?,
                )
            }
            Endpoint::Inference(_) if self.telemetry.active_requests() > self.max_requests => {
                return Err(Rejection::briefly_full());
            }
            Endpoint::Inference(route) => Handled::Call(
                Call { caller, route, routing: tables.routing.clone(), headers: head.headers },
                body,
            ),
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
