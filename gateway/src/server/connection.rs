//! Serves the connections that pingora accepts, with hyper.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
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
use super::linger::Lingering;
use super::shutdown::Phase;
use super::watchdog::{StreamSpawner, Watchdog, WatchedBody};
use crate::frontend::Peer;

/// The most that a request's headers may take. It also bounds each connection's buffers.
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
const ADMIN_IDLE_TIMEOUT: Duration = Duration::from_secs(75);

pub struct ClientPort(pub Arc<Gateway>);

/// Counts as an open connection until it is dropped.
struct Connection {
    gateway: Arc<Gateway>,
    address: Option<IpAddr>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.gateway.connections.fetch_sub(1, SeqCst);
    }
}

#[async_trait]
impl ServerApp for ClientPort {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let limits = self.0.frontend.routing().config.http.clone();
        let socket = stream.get_socket_digest();
        let address = socket.and_then(|socket| Some(socket.peer_addr()?.as_inet()?.ip()));
        let others = self.0.connections.fetch_add(1, SeqCst);
        let connection = Connection { gateway: self.0.clone(), address };
        if others >= limits.max_connections as usize {
            return None;
        }
        let watchdog = Watchdog::new(&limits);
        match self.0.tls.load_full() {
            None => connection.spawn(watchdog, stream),
            Some(tls) => {
                let handshake = tokio::time::timeout(limits.body_timeout.0, tls.accept(stream));
                connection.spawn(watchdog, handshake.await.ok()?.ok()?);
            }
        }
        None
    }
}

impl Connection {
    /// Serves it in a task of its own, so that a token does not wake pingora's layers.
    fn spawn(
        self,
        watchdog: Arc<Watchdog>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        let spawner = StreamSpawner(watchdog.clone());
        tokio::spawn(watchdog.guard(Box::pin(async move {
            let mut builder = auto::Builder::new(spawner);
            builder.http1().max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None).writev(false);
            builder
                .http2()
                .max_header_list_size(MAX_HEADER_BYTES as u32)
                .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
            let service =
                service_fn(|request| Box::pin(handle(self.gateway.clone(), self.address, request)));
            let mut served = pin!(builder.serve_connection(TokioIo::new(stream), service));
            let mut closing = pin!(self.gateway.process.closing().fuse());
            std::future::poll_fn(|context| {
                if closing.as_mut().poll(context).is_ready() {
                    served.as_mut().graceful_shutdown();
                }
                served.as_mut().poll(context).map(drop)
            })
            .await;
        })));
    }
}

async fn handle(
    gateway: Arc<Gateway>,
    address: Option<IpAddr>,
    request: Request<Incoming>,
) -> Result<Response<WatchedBody>, Infallible> {
    // For HTTP/2 this runs in the stream's own task, and finds that task's watchdog.
    let watchdog = Watchdog::current();
    let peer = Peer { address, timed_out: watchdog.begin_request() };
    let mut response = gateway.frontend.handle(Lingering::wrap(request), peer).await;
    // Moves keep-alive clients to another process before this one closes on them.
    if gateway.process.phase() >= Phase::HandingOver {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response.map(|body| watchdog.watch(body)))
}

pub struct AdminPort(pub axum::Router);

#[async_trait]
impl ServerApp for AdminPort {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(ADMIN_IDLE_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES);
        let _ = builder
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(self.0.clone()))
            .await;
        None
    }
}
