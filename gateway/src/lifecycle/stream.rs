//! Passes a backend's stream of events to the client and meters it. It reads from the backend only when
//! the client has taken the last piece.

use anteroom_admission::{Ending, Reason};
use anteroom_protocol::{
    Api, Assembler, Break, Delivered, EventMeter, Splicer, StreamError, error_message,
};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tokio::time::Instant;

use super::attempt::{Attempt, Cut, backend_error, usage_of};
use super::prepare::Prepared;
use super::reply::Reply;
use super::{Rejection, headers};
use crate::scheduler::Permit;
use crate::telemetry::Outcome;
use crate::upstream::ResponseBody;

/// Bounds the memory of an answer that is being assembled, at about 6 MB.
const MAX_ASSEMBLED_TOKENS: u64 = 1 << 20;

/// A streamed answer, over all its legs. Bytes pass through the splicer, then the meter, then any assembler.
pub struct Stream {
    pub splicer: Splicer,
    meter: EventMeter,
    /// Present if the client asked for no stream.
    assembler: Option<Box<Assembler>>,
}

impl Stream {
    pub fn new(request: &Prepared) -> Box<Self> {
        let api = request.kind.route.api;
        Box::new(Self {
            splicer: Splicer::new(api),
            meter: EventMeter::new(api, request.hides_usage)
                .of_sequences(request.shape.sequences, request.copies),
            assembler: request.is_assembled.then(|| Box::new(Assembler::new(api))),
        })
    }

    /// Output tokens so far, as far as they can be told.
    pub fn tokens(&self) -> u64 {
        self.meter.tokens()
    }

    /// Relays one leg. `is_preemptible` says whether a plain-text answer may be cut once it has begun.
    /// Returns `None` if the answer needs one more leg on the same backend, to close it.
    pub async fn relay(
        &mut self,
        request: &mut Prepared,
        is_preemptible: bool,
        response: Response<ResponseBody>,
        permit: &mut Permit<'_>,
        reply: &mut Reply,
    ) -> Option<Attempt> {
        let (mut head, mut body) = response.into_parts();
        // TGI and SGLang say that they are full in a stream's first event, and after the head no fallback can answer.
        let mut is_head_held = self.assembler.is_none() && !reply.has_begun();
        if !request.has_fallback && std::mem::take(&mut is_head_held) {
            begin(&mut head, permit, reply);
        }
        let tokens_before = self.tokens();
        let failure = loop {
            self.update(permit, false);
            match self.meter.error {
                // Clients often hang up at the last event, ahead of the end of the body.
                None if self.meter.is_complete => body.judge(true),
                Some(StreamError::Other) => body.judge(false),
                _ => {}
            }
            match self.splicer.delivered() {
                _ if self.assembler.is_some() => {}
                Delivered::Nothing if request.is_kept() => {}
                Delivered::Text if request.is_kept() && is_preemptible => {}
                Delivered::Text => permit.pin(),
                Delivered::Nothing | Delivered::Other => {
                    request.release();
                    permit.pin();
                }
            }
            reply.flush().await;
            let next = tokio::select! {
                biased;
                // An answer that has finished is not cut.
                cut = permit.interrupted(), if !self.splicer.is_finished() => return Some(cut.into()),
                next = body.next() => next,
            };
            match next {
                Ok(Some(data)) => {
                    if std::mem::take(&mut is_head_held) {
                        if is_overload(request.kind.route.api, data.clone()) {
                            return Some(Attempt::Declined(Reason::Overloaded));
                        }
                        begin(&mut head, permit, reply);
                    }
                    let events = self.splicer.feed(data);
                    self.pass(events, permit, reply);
                }
                Ok(None) => {
                    let events = self.splicer.flush();
                    self.pass(events, permit, reply);
                    break None;
                }
                Err(failure) => break Some(failure),
            }
            if self.splicer.broken().is_some() {
                break None;
            }
            if self.assembler.is_some() && self.tokens() > MAX_ASSEMBLED_TOKENS {
                return Some(Attempt::Failed(backend_error(
                    "The answer is too long to send whole. Ask for a stream.",
                )));
            }
        };

        let rest = self.meter.flush();
        self.deliver(rest, reply);
        // The client already has the stream's last event, or the backend's own error.
        let has_ended = self.meter.is_complete || self.meter.error.is_some();
        let cut = match (self.splicer.broken(), failure) {
            (Some(Break::Stopped), _) => return None,
            (Some(Break::Overloaded), _) if self.tokens() == tokens_before => {
                return Some(Attempt::Declined(Reason::Overloaded));
            }
            (Some(Break::Aborted | Break::Overloaded), _) => Cut::aborted(),
            (Some(Break::StartedAgain), _) => Cut::started_again(),
            (Some(Break::Failed(said)), _) => {
                Cut::Crashed(Rejection::from_backend("failed", said.as_deref()))
            }
            // With no length and no chunking a close looks like a crash, so the last event is required.
            _ if has_ended
                || (failure.is_none()
                    && self.splicer.is_finished()
                    && !self.meter.lacks_choices()
                    && !body.ends_by_closing()) =>
            {
                if matches!(self.meter.error, None | Some(StreamError::Other)) {
                    body.judge(self.meter.error.is_none());
                }
                if failure.is_none() {
                    body.recycle(true);
                }
                self.update(permit, true);
                return Some(self.finish(head.headers, permit, reply));
            }
            (None, failure) => failure.map_or_else(Cut::broke_off, Cut::from),
        };
        body.judge(false);
        if self.meter.is_mid_event {
            reply.forbid_error_event();
        }
        self.update(permit, false);
        Some(Attempt::Interrupted(cut))
    }

    fn pass(&mut self, events: Bytes, permit: &mut Permit, reply: &mut Reply) {
        let (tokens, error) = (self.meter.tokens(), self.meter.error);
        let events = self.meter.feed(events);
        permit.progress(self.meter.tokens() - tokens, Instant::now());
        // An assembled request is declined instead, which says the same.
        if self.meter.error == Some(StreamError::Overloaded)
            && error.is_none()
            && self.assembler.is_none()
        {
            permit.overloaded();
        }
        self.deliver(events, reply);
    }

    fn deliver(&mut self, events: Bytes, reply: &mut Reply) {
        match &mut self.assembler {
            Some(assembler) => assembler.feed(&events),
            None => reply.push(events),
        }
    }

    /// Sends an assembled answer, or its error as the engine would have with no stream.
    fn finish(
        &mut self,
        mut headers: HeaderMap,
        permit: &mut Permit,
        reply: &mut Reply,
    ) -> Attempt {
        let Some(assembler) = self.assembler.take() else { return Attempt::Done };
        let (status, body) = match assembler.finish() {
            Ok(body) => (StatusCode::OK, body),
            Err(_) if self.meter.error == Some(StreamError::Overloaded) && self.tokens() == 0 => {
                permit.record().outcome = None;
                return Attempt::Declined(Reason::Overloaded);
            }
            Err((Some(code @ (400 | 402..=428)), error)) => {
                permit.record().outcome = Some(Outcome::BACKEND_REJECTED);
                (StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_REQUEST), error)
            }
            Err((_, error)) => {
                permit.record().outcome = None;
                return Attempt::Interrupted(Cut::Crashed(Rejection::from_backend(
                    "failed",
                    error_message(&error).as_deref(),
                )));
            }
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        reply.send_whole(status, headers, body.into(), permit.record());
        Attempt::Done
    }

    /// Sets the outcome and the charge that apply if the request ends now.
    fn update(&self, permit: &mut Permit, is_at_end: bool) {
        let (usage, has_output) = (self.meter.usage().map(usage_of), self.tokens() > 0);
        let (outcome, ending) = match self.meter.error {
            Some(StreamError::Overloaded) if !has_output => {
                (Some(Outcome::BACKEND_OVERLOADED), Ending::Unsent)
            }
            Some(StreamError::Invalid) if has_output => {
                (Some(Outcome::BACKEND_ERROR), Ending::Interrupted(usage))
            }
            Some(_) => (Some(Outcome::BACKEND_ERROR), Ending::Rejected),
            // The client of an assembled answer has nothing until the end.
            None if is_at_end || (self.meter.is_complete && self.assembler.is_none()) => {
                (Some(Outcome::OK), Ending::Served(usage))
            }
            None => (None, Ending::Interrupted(usage)),
        };
        permit.record().outcome = outcome;
        permit.settle_as(ending);
    }
}

fn begin(head: &mut Parts, permit: &mut Permit, reply: &mut Reply) {
    headers::for_client(&mut head.headers);
    reply.begin_events(head.status, std::mem::take(&mut head.headers), permit.record());
}

/// Whether the start of a stream says only that the engine is full.
fn is_overload(api: Api, start: Bytes) -> bool {
    let mut meter = EventMeter::new(api, false);
    meter.feed(start);
    meter.error == Some(StreamError::Overloaded) && meter.tokens() == 0
}
