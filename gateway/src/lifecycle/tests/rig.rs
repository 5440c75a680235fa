//! A lifecycle in paused time, with backends that the test answers over in-memory pipes.

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;

use anteroom_config::Host;
use anteroom_protocol::Route;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderMap, Method, Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use crate::lifecycle::{Call, Caller, Lifecycle, Origin, ReplyBody, RoutingTable, Tenancy};
use crate::scheduler::Scheduler;
use crate::telemetry::{Outcome, Record, Telemetry};
use crate::upstream::{BackendSet, Settings};

pub const CHAT: &str = "/v1/chat/completions";
pub const BURST: f64 = 1000.0;

type Scripted = StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>;

pub struct Rig {
    lifecycle: Arc<Lifecycle>,
    telemetry: Arc<Telemetry>,
    routing: Arc<RoutingTable>,
    caller: Arc<Caller>,
    sent: tokio::sync::Mutex<mpsc::UnboundedReceiver<Sent>>,
}

/// A request that has reached a backend.
pub struct Sent {
    pub backend: String,
    pub body: Value,
    reply: oneshot::Sender<Response<Scripted>>,
}

/// A reply under way. It ends when this is dropped.
pub struct Writer(mpsc::UnboundedSender<io::Result<Bytes>>);

impl Rig {
    /// One key with a bucket of `BURST` tokens that barely refills, and a pool with these fields.
    /// Connecting to the host `dead` fails.
    pub fn new(pool: &str) -> Arc<Self> {
        let text = format!(
            "access_log: false
anonymous: true
pools: [{{name: p, models: [m], engine_metrics: false, {pool}}}]
tenants: [{{name: anonymous, limits: {{tokens_per_minute: 1, burst_tokens: {BURST}}}}}]"
        );
        let config = anteroom_config::parse(&text, Path::new("test"), &Host).unwrap();
        let scheduler = Arc::new(Scheduler::start(&config, "test").unwrap());
        let (mut handles, telemetry) = (scheduler.configure(&config), Arc::default());
        let (sender, sent) = mpsc::unbounded_channel();
        let settings = Settings::in_memory(&config.pools[0], move |host| {
            anyhow::ensure!(host != "dead", "refused");
            let (ours, theirs) = tokio::io::duplex(4096);
            let (host, sender) = (host.to_owned(), sender.clone());
            let service = service_fn(move |request| serve(host.clone(), request, sender.clone()));
            let server = hyper::server::conn::http1::Builder::new();
            tokio::spawn(server.serve_connection(TokioIo::new(theirs), service));
            Ok(ours)
        });
        let pool = handles.pools[0];
        let backends = BackendSet::start(pool, scheduler.clone(), settings);
        let routing = Arc::new(RoutingTable::new(config, 1, vec![(pool, backends)]));
        let (config, handle) = (&routing.config, handles.keys[0].remove(0));
        let (tenant, key) =
            (Tenancy::new(&config.tenants[0], config), config.tenants[0].keys[0].clone());
        let caller = Caller::new(&tenant, key, Origin::File, handle, config, &telemetry);
        let lifecycle = Arc::new(Lifecycle {
            scheduler,
            body_memory: Arc::default(),
            backend_connections: tokio::sync::Semaphore::new(100),
            routing: routing.clone().into(),
        });
        Arc::new(Self {
            lifecycle,
            telemetry,
            routing,
            caller: Arc::new(caller),
            sent: sent.into(),
        })
    }

    pub fn respond<B: Body<Data = Bytes, Error = Infallible> + Send + 'static>(
        &self,
        path: &str,
        class: &str,
        body: B,
    ) -> impl Future<Output = Response<ReplyBody>> + use<B> {
        let mut headers = HeaderMap::new();
        headers.insert("x-anteroom-class", class.parse().unwrap());
        let (caller, routing) = (self.caller.clone(), self.routing.clone());
        let call = Call { caller, route: Route::find(path).unwrap(), routing, headers };
        let record = Record::begin(self.telemetry.clone(), Arc::default());
        self.lifecycle.clone().respond(call, body, record)
    }

    /// Runs a request in the background. Gives its status, and its body unless that broke off.
    pub fn spawn(
        &self,
        path: &str,
        class: &str,
        body: &Value,
    ) -> tokio::task::JoinHandle<(u16, Option<String>)> {
        let response = self.respond(path, class, Full::from(body.to_string()));
        tokio::spawn(async {
            let (head, body) = response.await.into_parts();
            let body = body.collect().await.ok().map(|body| body.to_bytes());
            (head.status.as_u16(), body.map(|body| String::from_utf8(body.into()).unwrap()))
        })
    }

    pub async fn next_sent(&self) -> Sent {
        self.sent.lock().await.recv().await.unwrap()
    }

    /// Checks that nothing is held any more. Returns each request's outcome and charge.
    pub fn settled(&self) -> Vec<(Outcome, u64)> {
        let (scheduler, mut ended) = (&self.lifecycle.scheduler, self.telemetry.take_ended());
        let pool = &scheduler.signals()[0];
        assert!(pool.backends.iter().all(|backend| backend.in_flight == 0));
        assert!(pool.classes.iter().all(|class| class.queue_depth + class.held == 0));
        assert_eq!((self.telemetry.active_requests(), self.lifecycle.body_memory.bytes()), (0, 0));
        let level = scheduler.local_quota(self.caller.key.id()).unwrap().tokens.unwrap().level;
        let charged = ended.iter().map(|(_, tokens)| *tokens as f64).sum::<f64>();
        let refilled = scheduler.uptime() / 60.0 + 1e-6;
        assert!((-1e-6..=refilled).contains(&(level + charged - BURST)), "{level} {ended:?}");
        ended.sort_by_key(|(outcome, _)| outcome.0);
        ended
    }
}

/// A chat chunk of the answer `id`.
pub fn word(id: &str, text: &str) -> String {
    let chunk = serde_json::json!({"id": id, "choices": [{"delta": {"content": text}}]});
    format!("data: {chunk}\n\n")
}

async fn serve(
    backend: String,
    request: Request<Incoming>,
    sent: mpsc::UnboundedSender<Sent>,
) -> anyhow::Result<Response<Scripted>> {
    if request.method() == Method::GET {
        return Ok(Response::new(StreamBody::new(futures_util::stream::empty().boxed())));
    }
    let is_tokenize = request.uri() == "/tokenize";
    let body = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let (reply, replied) = oneshot::channel();
    let request = Sent { backend, body, reply };
    if is_tokenize {
        request.answer(404, "text/plain");
    } else if request.body["temperature"] == 0 {
        // A probe. The host `restarts` ignores its prefix.
        let prefix = request.body["messages"][1]["content"]
            .as_str()
            .filter(|_| request.backend != "restarts");
        let text = &"four, five, six, seven"[prefix.map_or(0, str::len)..];
        let _ = request.stream().0.send(Ok(word("probe", text).into()));
    } else {
        let _ = sent.send(request);
    }
    Ok(replied.await?)
}

impl Sent {
    pub fn answer(self, status: u16, content_type: &str) -> Writer {
        let (writer, mut pieces) = mpsc::unbounded_channel();
        let pieces = futures_util::stream::poll_fn(move |context| pieces.poll_recv(context));
        let body =
            StreamBody::new(pieces.map(|piece: io::Result<_>| piece.map(Frame::data)).boxed());
        let head = Response::builder().status(status).header("content-type", content_type);
        let _ = self.reply.send(head.body(body).unwrap());
        Writer(writer)
    }

    pub fn stream(self) -> Writer {
        self.answer(200, "text/event-stream")
    }
}

impl Writer {
    /// Returns once the gateway has had time to pass it on.
    pub async fn write(&self, text: impl Into<Bytes>) {
        let _ = self.0.send(Ok(text.into()));
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }

    pub fn crash(self) {
        let _ = self.0.send(Err(io::ErrorKind::Other.into()));
    }

    /// Whether the gateway has closed the connection.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }
}
