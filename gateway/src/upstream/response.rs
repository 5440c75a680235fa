//! The body of a backend's reply, with the connection that it arrives on.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::Timeouts;
use bytes::Bytes;
use http::Response;
use http::header::TRANSFER_ENCODING;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, Sleep, sleep};

use super::backend::{Backend, Failure};
use super::client::Connection;
use super::health::Observation;

/// The silence that is enough if the backend does not answer its health probes either.
const UNRESPONSIVE_SILENCE: Duration = Duration::from_secs(10);

/// Dropping it closes the connection.
pub struct ResponseBody {
    backend: Arc<Backend>,
    connection: Connection,
    body: Incoming,
    ends_by_closing: bool,
    timeouts: Timeouts,
    /// Whether the latest piece was more than a comment, and when such a piece was last passed on.
    had_data: bool,
    last_data: Instant,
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
        let timeouts = backend.context.settings.load().pool.timeouts;
        let timer = Box::pin(sleep(Duration::ZERO));
        response.map(|body| Self {
            backend,
            connection,
            body,
            ends_by_closing,
            timeouts,
            had_data: false,
            last_data: Instant::now(),
            timer,
        })
    }

    /// How much is still to come, if the backend said.
    pub fn bytes_left(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    /// Whether only the closing of the connection ends this reply, as a crash would too.
    pub fn ends_by_closing(&self) -> bool {
        self.ends_by_closing
    }

    /// The next piece, or `None` at the end. An engine holds back tool calls and hidden reasoning, so a
    /// silent reply times out only once its whole backend is silent, or after `timeouts.response`. Keep-alive
    /// comments count as silence only for the latter.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let (began, Timeouts { silence, response, .. }) = (Instant::now(), self.timeouts);
        if std::mem::take(&mut self.had_data) {
            self.last_data = began;
            self.backend.note_activity(began);
        }
        let latest = self.last_data + response.0.max(silence.0);
        let silent = async {
            let mut wake = began;
            loop {
                let quiet_since = began.max(self.backend.last_active());
                let has_stopped =
                    wake >= quiet_since + UNRESPONSIVE_SILENCE && self.backend.is_unresponsive();
                let deadline = latest.min(quiet_since + silence.0);
                if has_stopped || wake >= deadline {
                    break;
                }
                wake = deadline.min(wake + UNRESPONSIVE_SILENCE);
                self.timer.as_mut().reset(wake);
                self.timer.as_mut().await;
            }
        };
        let frame = tokio::select! {
            biased;
            frame = self.body.frame() => frame.transpose().map_err(|_| Failure::Broken)?,
            () = silent => return Err(Failure::Hung),
        };
        let data = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.had_data = data.as_ref().is_some_and(|data| !data.starts_with(b":"));
        Ok(data)
    }

    /// All the rest. More than `limit` counts as broken.
    pub async fn collect(&mut self, limit: usize) -> Result<Bytes, Failure> {
        let (mut pieces, mut length) = (Vec::new(), 0);
        while self.bytes_left() != Some(0)
            && let Some(piece) = self.next().await?
        {
            length += piece.len();
            (length <= limit).then(|| pieces.push(piece)).ok_or(Failure::Broken)?;
        }
        Ok(if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() })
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
