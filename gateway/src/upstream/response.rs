//! The body of a backend's reply, with the connection that it arrives on.

use std::future::ready;
use std::pin::{Pin, pin};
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

use super::backend::{Backend, Failure, Sender};
use super::client::Connection;

/// The silence that is enough if the backend does not answer its health probes either.
pub const UNRESPONSIVE_SILENCE: Duration = Duration::from_secs(10);

/// Dropping it closes the connection.
pub struct ResponseBody {
    backend: Arc<Backend>,
    connection: Connection,
    body: Incoming,
    sender: Sender,
    /// Whether its pieces come from the model, as an error's and a tokenizer's do not.
    shows_activity: bool,
    is_judged: bool,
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
        sender: Sender,
    ) -> Response<Self> {
        let shows_activity = response.status().is_success() && !sender.is_light;
        let is_chunked = response.headers().contains_key(TRANSFER_ENCODING);
        let ends_by_closing = !is_chunked && response.size_hint().exact().is_none();
        let timeouts = backend.context.settings.load().pool.timeouts;
        let timer = Box::pin(sleep(Duration::ZERO));
        response.map(|body| Self {
            backend,
            connection,
            body,
            sender,
            shows_activity,
            is_judged: false,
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
            if self.shows_activity {
                self.backend.note_activity(began);
            }
        }
        let latest = self.last_data + response.0.max(silence.0);
        let silent = async {
            let (mut wake, _awaiting) = (began, self.backend.await_output(self.sender));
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

    /// Reads until the end, or until it has more than `limit`, or until `enough` resolves. Returns what it has
    /// read, and whether that is all.
    pub async fn collect(
        &mut self,
        limit: usize,
        enough: impl Future,
    ) -> Result<(Bytes, bool), Failure> {
        let (mut pieces, mut length, mut enough) = (Vec::new(), 0, pin!(enough));
        let is_all = loop {
            let piece = tokio::select! {
                biased;
                () = ready(()), if length > limit || self.bytes_left() == Some(0) => break length <= limit,
                piece = self.next() => piece?,
                _ = &mut enough => break false,
            };
            let Some(piece) = piece else { break true };
            length += piece.len();
            pieces.push(piece);
        };
        Ok((if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }, is_all))
    }

    /// Counts the reply for or against its backend. Only the first verdict counts.
    pub fn judge(&mut self, is_served: bool) {
        if std::mem::replace(&mut self.is_judged, true) || self.sender.is_light {
            return;
        }
        if is_served {
            self.backend.note_served();
        }
        self.backend.context.judge(&self.backend, self.sender.client, is_served);
    }

    /// The backend has rejected the request, which is most likely the request's own fault.
    pub fn doubt(&self) {
        self.backend.doubt(self.sender);
    }

    /// The reply was read to its end. Keeps the connection for another request.
    pub fn recycle(self, was_stream: bool) {
        self.backend.idle.put(self.connection, was_stream);
    }
}
