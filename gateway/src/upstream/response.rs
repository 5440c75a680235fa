//! The body of a backend's reply, with the connection that it arrives on.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::TRANSFER_ENCODING;
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::backend::{Backend, Failure};
use super::client::Connection;
use super::health::Observation;

/// Dropping it closes the connection.
pub struct ResponseBody {
    backend: Arc<Backend>,
    connection: Connection,
    body: Incoming,
    ends_by_closing: bool,
    /// How long the reply may pause.
    silence: Duration,
    /// One timer serves the whole reply. Moving it later takes no lock, as making a new one would.
    timer: Pin<Box<Sleep>>,
}

impl ResponseBody {
    pub(super) fn wrap(
        response: Response<Incoming>,
        backend: Arc<Backend>,
        connection: Connection,
    ) -> Response<Self> {
        let is_chunked = response.headers().contains_key(TRANSFER_ENCODING);
        let ends_by_closing = !is_chunked && response.size_hint().exact().is_none();
        let silence = backend.context.settings.load().pool.timeouts.silence.0;
        let timer = Box::pin(sleep(silence));
        response.map(|body| Self { backend, connection, body, ends_by_closing, silence, timer })
    }

    /// How much is still to come, if the backend said.
    pub fn bytes_left(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    /// Whether only the closing of the connection ends this reply, as a crash would too.
    pub fn ends_by_closing(&self) -> bool {
        self.ends_by_closing
    }

    /// The next piece, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let silent = async {
            self.timer.as_mut().reset(Instant::now() + self.silence);
            self.timer.as_mut().await;
        };
        tokio::select! {
            biased;
            frame = self.body.frame() => {
                let frame = frame.transpose().map_err(|_| Failure::Broken)?;
                Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
            }
            () = silent => Err(Failure::Timeout),
        }
    }

    /// All the rest, unless it breaks off, stalls or is longer than `limit`.
    pub async fn collect(&mut self, limit: usize) -> Option<Bytes> {
        let collected = timeout(self.silence, Limited::new(&mut self.body, limit).collect()).await;
        Some(collected.ok()?.ok()?.to_bytes())
    }

    /// The reply was read to its end. Keeps the connection for another request.
    pub fn succeeded(self, was_stream: bool) {
        self.backend.idle.put(self.connection, was_stream);
        self.backend.observe(Observation::Served, "");
    }

    /// Counts the reply against the backend's health.
    pub fn failed(self) {
        self.backend.observe(Observation::Failed, "requests keep failing");
    }
}
