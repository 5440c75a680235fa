//! Takes the connections that pingora accepts.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::Stream;
use pingora_core::server::ShutdownWatch;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Watch;
use crate::front::{self, MAX_HEADER_BYTES};
use crate::state::Gateway;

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
    let served = Box::pin(front::serve(open.0.clone(), watch.clone(), stream));
    tokio::spawn(async move {
        watch.guard(served).await;
        drop(open);
    });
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
