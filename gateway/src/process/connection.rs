//! Serves HTTP on the connections that pingora accepts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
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

#[async_trait]
impl ServerApp for ClientPort {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let gateway = &self.0;
        let (limits, tls) = {
            let plan = gateway.plan.load();
            (plan.config.http.clone(), plan.tls.clone())
        };
        let _open = gateway.lifecycle.connections.hold();
        if gateway.lifecycle.connections.get() > limits.max_connections as usize {
            return None;
        }
        let watch = Watch::new(&limits);
        match tls {
            None => serve(gateway, watch, stream).await,
            // Boxed, so that plain connections do not carry room for TLS state.
            Some(tls) => {
                Box::pin(async {
                    if let Ok(Ok(stream)) =
                        tokio::time::timeout(limits.body_timeout.0, tls.accept(stream)).await
                    {
                        serve(gateway, watch, stream).await;
                    }
                })
                .await
            }
        }
        None
    }
}

fn serve(
    gateway: &Arc<Gateway>,
    watch: Arc<Watch>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> BoxFuture<'static, ()> {
    let mut builder = auto::Builder::new(StreamSpawner(watch.clone()));
    builder.http1().max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None).writev(false);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let shared = gateway.clone();
    // The watch is looked up when the future first runs, which for HTTP/2 is in the stream's task.
    let service =
        service_fn(move |request| handle(shared.clone(), request).map(Ok::<_, Infallible>).boxed());
    let mut connection =
        Box::pin(builder.serve_connection(TokioIo::new(stream), service).into_owned());
    let mut closing = Box::pin(gateway.lifecycle.closing.clone().cancelled_owned().fuse());
    let (gateway, mut is_listening) = (gateway.clone(), false);
    let run = std::future::poll_fn(move |context| {
        // Polling the token takes a lock that all threads share, so not at every chunk.
        let may_close = !is_listening || gateway.lifecycle.phase() >= Phase::HandingOver;
        is_listening = true;
        if may_close && closing.as_mut().poll(context).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(context).map(drop)
    });
    watch.guard(run.boxed()).boxed()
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
