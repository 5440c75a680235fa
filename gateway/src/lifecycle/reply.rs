//! The client's side of a request. The lifecycle writes a reply in parts, as straight-line code,
//! and the caller reads it as an [`http::Response`].

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use anteroom_protocol::{Api, Dialect, Edits, ReplyEditor, ResponseTrail};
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
    /// Some of a backend's reply has been written.
    has_data: bool,
    /// Present if the reply is edited, with the state of one that is not a stream.
    editing: Option<Box<(Edits, ReplyEditor)>>,
    /// Present in a stream of the Responses API.
    trail: Option<Box<ResponseTrail>>,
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
                has_data: false,
                editing: None,
                trail: None,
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

    /// Sets what is changed in the backend's reply. Once any of it has gone, it can only come to hide more.
    pub fn edit(&mut self, edits: Edits) {
        match &mut self.editing {
            Some(editing) if self.has_data => editing.0.hides_cache |= edits.hides_cache,
            editing => {
                *editing = (!edits.is_empty()).then(|| Box::new((edits, ReplyEditor::default())))
            }
        }
    }

    /// Whether the body may differ in length from the backend's.
    pub fn is_edited(&self) -> bool {
        self.editing.is_some()
    }

    /// Writes the head, with the gateway's own headers added.
    pub fn begin(&mut self, status: StatusCode, mut headers: HeaderMap, record: &mut Record) {
        record.status = Some(status);
        headers::add_own(&mut headers, record, self.api.dialect());
        record
            .model
            .iter()
            .for_each(|model| headers::insert_text(&mut headers, headers::MODEL, model));
        self.editing.take_if(|_| headers::is_binary(&headers));
        self.unsent.push_back(Part::Head(status, headers));
        self.error_channel = ErrorChannel::None;
    }

    /// Writes a piece of the backend's reply.
    pub fn push(&mut self, data: Bytes) {
        self.has_data |= !data.is_empty() && !data.starts_with(b":");
        let is_events = self.is_event_stream();
        let data = match self.editing.as_deref_mut() {
            Some((edits, _)) if is_events => edits.events(data),
            Some((edits, editor)) => editor.feed(edits, &data).into(),
            None => data,
        };
        self.trail.iter_mut().for_each(|trail| trail.feed(&data));
        self.push_own(data);
    }

    fn push_own(&mut self, data: Bytes) {
        self.unsent.extend((!data.is_empty()).then_some(Part::Data(data)));
    }

    /// Writes the head of a stream of server-sent events.
    pub fn begin_events(&mut self, status: StatusCode, headers: HeaderMap, record: &mut Record) {
        self.begin(status, headers, record);
        self.error_channel = ErrorChannel::Event;
        self.trail = (self.api == Api::Responses).then(Box::default);
    }

    /// Writes a whole reply, with what the client gets of a backend's headers.
    pub fn send_whole(
        &mut self,
        status: StatusCode,
        mut headers: HeaderMap,
        body: Bytes,
        record: &mut Record,
    ) {
        let is_edited = status.is_success() && !headers::is_binary(&headers);
        let editing = self.editing.take().filter(|_| is_edited);
        let body = editing.map_or(body.clone(), |editing| editing.0.whole(body));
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
                Err(_) => self.push_own(Bytes::from_static(b": keep-alive\n\n")),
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
            ErrorChannel::Event => {
                rejection.note_in(record);
                let trail = self.trail.take().unwrap_or_default();
                self.push_own(rejection.error(record.id.as_str()).event(self.api, &trail));
            }
            ErrorChannel::None => self.unsent.push_back(Part::BrokeOff),
        }
    }

    /// Writes what the API needs after the backend's last event, and flushes.
    pub async fn finish(mut self) {
        let completion =
            self.trail.take().filter(|_| self.is_event_stream()).map(|trail| trail.completion());
        self.push_own(completion.unwrap_or_default());
        self.flush().await;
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
    body: &impl std::fmt::Display,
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

/// A stored file, as a download.
pub fn file_response(length: u64, body: ReplyBody, record: &mut Record) -> Response<ReplyBody> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    headers.insert(CONTENT_LENGTH, length.into());
    record.status = Some(StatusCode::OK);
    headers::add_own(&mut headers, record, Dialect::OpenAi);
    response(StatusCode::OK, headers, body)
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
