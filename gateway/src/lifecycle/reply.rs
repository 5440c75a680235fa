//! The client's side of a request. The lifecycle writes a reply in parts, as straight-line code,
//! and the caller reads it as an [`http::Response`].

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use anteroom_protocol::{Api, Dialect};
use async_fn_stream::{StreamEmitter, fn_stream};
use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::timeout;

use super::{Rejection, headers};
use crate::telemetry::Record;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);

pub type ReplyBody = UnsyncBoxBody<Bytes, BrokeOff>;

/// Ends a reply that cannot carry an error event. A server then breaks the connection.
#[derive(Debug, thiserror::Error)]
#[error("the backend's reply broke off")]
pub struct BrokeOff;

enum Part {
    Head(StatusCode, HeaderMap),
    Data(Bytes),
    BrokeOff,
}

/// How a failure can still be told to the client.
enum ErrorChannel {
    /// Nothing has been sent, so by a reply of its own.
    Response,
    Event,
    /// Only by breaking off.
    None,
}

pub struct Reply {
    api: Api,
    emitter: StreamEmitter<Part>,
    /// Written and not yet flushed: at most a head and a few pieces.
    unsent: VecDeque<Part>,
    error_channel: ErrorChannel,
}

impl Reply {
    /// Runs `write` until it has flushed the head. It runs on only as the body is read.
    pub async fn produce<F>(api: Api, write: impl FnOnce(Self) -> F) -> Response<ReplyBody>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut parts = Box::pin(fn_stream(|emitter| {
            write(Self {
                api,
                emitter,
                unsent: VecDeque::new(),
                error_channel: ErrorChannel::Response,
            })
        }));
        let (status, headers) = match parts.next().await {
            Some(Part::Head(status, headers)) => (status, headers),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, HeaderMap::new()),
        };
        let frames = parts.map(|part| match part {
            Part::Data(data) => Ok(Frame::data(data)),
            Part::Head(..) | Part::BrokeOff => Err(BrokeOff),
        });
        response(status, headers, StreamBody::new(frames).boxed_unsync())
    }

    /// Writes the head, with the gateway's own headers added.
    pub fn begin(&mut self, status: StatusCode, mut headers: HeaderMap, record: &mut Record) {
        record.status = Some(status);
        headers::add_own(&mut headers, record, self.api.dialect());
        self.unsent.push_back(Part::Head(status, headers));
        self.error_channel = ErrorChannel::None;
    }

    pub fn push(&mut self, data: Bytes) {
        self.unsent.extend((!data.is_empty()).then_some(Part::Data(data)));
    }

    /// Writes the head of a stream of server-sent events.
    pub fn begin_events(&mut self, status: StatusCode, headers: HeaderMap, record: &mut Record) {
        self.begin(status, headers, record);
        self.error_channel = ErrorChannel::Event;
    }

    /// Writes a whole reply, with what the client gets of a backend's headers.
    pub fn send_whole(
        &mut self,
        status: StatusCode,
        mut headers: HeaderMap,
        body: Bytes,
        record: &mut Record,
    ) {
        headers::for_client(&mut headers);
        headers.extend(
            (status != StatusCode::NO_CONTENT).then(|| (CONTENT_LENGTH, body.len().into())),
        );
        self.begin(status, headers, record);
        self.push(body);
    }

    pub fn is_event_stream(&self) -> bool {
        matches!(self.error_channel, ErrorChannel::Event)
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.error_channel, ErrorChannel::Response)
    }

    /// The body ends in the middle of an event, so no other can follow.
    pub fn forbid_error_event(&mut self) {
        if self.has_begun() {
            self.error_channel = ErrorChannel::None;
        }
    }

    /// Awaits `work`. Meanwhile a stream gets comments, so that neither its client nor a proxy gives up on it.
    pub async fn keep_alive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        while self.is_event_stream() {
            self.flush().await;
            match timeout(KEEP_ALIVE_INTERVAL, &mut work).await {
                Ok(output) => return output,
                Err(_) => self.push(Bytes::from_static(b": keep-alive\n\n")),
            }
        }
        work.await
    }

    /// Ends the reply with an error, in whichever way is still open.
    pub fn fail(&mut self, rejection: &Rejection, record: &mut Record) {
        record.outcome.get_or_insert(rejection.outcome());
        match self.error_channel {
            ErrorChannel::Response => {
                let (head, body) = rejection.response(self.api.dialect(), record).into_parts();
                self.unsent.extend([Part::Head(head.status, head.headers), Part::Data(body)]);
            }
            ErrorChannel::Event => self.push(rejection.error(record.id.as_str()).event(self.api)),
            ErrorChannel::None => self.unsent.push_back(Part::BrokeOff),
        }
    }

    /// Returns when the client has taken all that was written.
    pub async fn flush(&mut self) {
        while let Some(part) = self.unsent.pop_front() {
            self.emitter.emit(part).await;
        }
    }
}

/// A reply of the gateway's own. Notes its status in `record`.
pub fn json_response(
    status: StatusCode,
    body: &serde_json::Value,
    dialect: Dialect,
    record: &mut Record,
) -> Response<Bytes> {
    let (mut headers, body) = (HeaderMap::new(), Bytes::from(body.to_string()));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONTENT_LENGTH, body.len().into());
    record.status = Some(status);
    headers::add_own(&mut headers, record, dialect);
    response(status, headers, body)
}

/// Bytes as the body of a reply.
pub fn whole_body(bytes: Bytes) -> ReplyBody {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

fn response<B>(status: StatusCode, headers: HeaderMap, body: B) -> Response<B> {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}
