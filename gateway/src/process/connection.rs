//! Serves HTTP on the connections that pingora accepts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::Stream;
use pingora_core::server::ShutdownWatch;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Phase;
use super::watchdog::{StreamSpawner, Watch};
use crate::handler::handle;
use crate::state::Gateway;

/// The most that a request's headers may take. It also bounds each connection's buffers.
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;

pub struct ClientPort(pub Arc<Gateway>);

/// Counts a connection until it is dropped.
struct Open(Arc<Gateway>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.lifecycle.connections.leave();
    }
}

#[async_trait]
impl ServerApp for ClientPort {
    /// Moves the connection to a task of its own, so that a token does not wake pingora's layers.
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let (limits, tls) = {
            let plan = self.0.plan.load();
            (plan.config.http.clone(), plan.tls.clone())
        };
        let connections = &self.0.lifecycle.connections;
        connections.enter();
        let open = Open(self.0.clone());
        if connections.get() > limits.max_connections as usize {
            return None;
        }
        let watch = Watch::new(&limits);
        match tls {
            None => serve(open, watch, stream),
            Some(tls) => {
                let handshake = tokio::time::timeout(limits.body_timeout.0, tls.accept(stream));
                serve(open, watch, handshake.await.ok()?.ok()?);
            }
        }
        None
    }
}

fn serve(
    open: Open,
    watch: Arc<Watch>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let mut builder = auto::Builder::new(StreamSpawner(watch.clone()));
    builder.http1().max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None).writev(false);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let shared = open.0.clone();
    // The watch is looked up when the future first runs, which for HTTP/2 is in the stream's task.
    let service =
        service_fn(move |request| handle(shared.clone(), request).map(Ok::<_, Infallible>));
    let mut connection =
        Box::pin(builder.serve_connection(TokioIo::new(stream), service).into_owned());
    let mut closing = Box::pin(open.0.lifecycle.closing.clone().cancelled_owned().fuse());
    let mut is_listening = false;
    let run = std::future::poll_fn(move |context| {
        // Polling the token takes a lock that all threads share, so not at every chunk.
        let may_close = !is_listening || open.0.lifecycle.phase() >= Phase::HandingOver;
        is_listening = true;
        if may_close && closing.as_mut().poll(context).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(context).map(drop)
    });
    tokio::spawn(watch.guard(run));
}

pub struct AdminPort(pub axum::Router);

#[async_trait]
impl ServerApp for AdminPort {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(Duration::from_secs(75))
            .max_buf_size(MAX_HEADER_BYTES);
        let _ = builder
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(self.0.clone()))
            .await;
        None
    }
}
