//! Serves the connections that pingora accepts, with hyper.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::Stream;
use pingora_core::server::ShutdownWatch;
use tokio::io::{AsyncRead, AsyncWrite};

use super::gateway::Gateway;
use super::limits::Connections;
use super::linger::Lingering;
use super::shutdown::Phase;
use super::watchdog::{StreamSpawner, Watchdog, WatchedBody};
use crate::frontend::{MAX_HEADER_BYTES, Peer};

const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
const ADMIN_IDLE_TIMEOUT: Duration = Duration::from_secs(75);

pub struct ClientPort(pub Arc<Gateway>);

/// What a connection's requests have in common.
#[derive(Clone)]
struct Connection {
    gateway: Arc<Gateway>,
    address: Option<IpAddr>,
    is_known: Arc<AtomicBool>,
}

#[async_trait]
impl ServerApp for ClientPort {
    /// Serves it in a task of its own, so that a token does not wake pingora's layers.
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let routing = self.0.frontend.routing();
        let (limits, connections) = (&routing.config.http, &self.0.connections);
        let most = limits.max_connections as usize;
        let socket = stream.get_socket_digest();
        let address = socket.and_then(|socket| Some(socket.peer_addr()?.as_inet()?.ip()));
        let connection = Connection { gateway: self.0.clone(), address, is_known: Arc::default() };
        let (watchdog, is_known) = (Watchdog::new(limits), connection.is_known.clone());
        match self.0.tls.load_full() {
            None => connections.spawn(most, is_known, connection.serve(watchdog, stream)),
            Some(tls) => {
                let handshake =
                    Box::pin(tokio::time::timeout(limits.body_timeout.0, tls.accept(stream)));
                connections.spawn(most, is_known, async move {
                    if let Ok(Ok(stream)) = handshake.await {
                        connection.serve(watchdog, stream).await;
                    }
                });
            }
        }
        None
    }
}

impl Connection {
    fn serve(
        self,
        watchdog: Arc<Watchdog>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> impl Future<Output = ()> {
        let spawner = StreamSpawner(watchdog.clone());
        watchdog.guard(Box::pin(async move {
            let mut builder = auto::Builder::new(spawner);
            builder.http1().max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None).writev(false);
            builder
                .http2()
                .max_header_list_size(MAX_HEADER_BYTES as u32)
                .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
            let service = service_fn(|request| Box::pin(handle(self.clone(), request)));
            let mut served = pin!(builder.serve_connection(TokioIo::new(stream), service));
            let mut closing = pin!(self.gateway.process.closing().fuse());
            std::future::poll_fn(|context| {
                if closing.as_mut().poll(context).is_ready() {
                    served.as_mut().graceful_shutdown();
                }
                served.as_mut().poll(context).map(drop)
            })
            .await;
        }))
    }
}

async fn handle(
    Connection { gateway, address, is_known }: Connection,
    request: Request<Incoming>,
) -> Result<Response<WatchedBody>, Infallible> {
    // For HTTP/2 this runs in the stream's own task, and finds that task's watchdog.
    let watchdog = Watchdog::current();
    let peer = Peer { address, timed_out: watchdog.begin_request(), is_known };
    let mut response = gateway.frontend.handle(Lingering::wrap(request), peer).await;
    // Moves keep-alive clients to another process before this one closes on them.
    if gateway.process.phase() >= Phase::HandingOver {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response.map(|body| watchdog.watch(body)))
}

pub struct AdminPort(pub axum::Router, pub Arc<Connections>);

#[async_trait]
impl ServerApp for AdminPort {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(ADMIN_IDLE_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES);
        let service = TowerToHyperService::new(self.0.clone());
        self.1.spawn(
            usize::MAX,
            Arc::default(),
            builder.serve_connection(TokioIo::new(stream), service),
        );
        None
    }
}
