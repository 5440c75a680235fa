//! Passes a backend's reply to the client and meters it. It reads from the backend only when the
//! client has taken the last piece.

use anteroom_admission::{Ending, Usage};
use anteroom_protocol::{EventMeter, StreamError, UsageScanner};
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderValue, Response};
use tokio::time::Instant;

use super::attempt::Attempt;
use super::prepare::Prepared;
use super::reply::Reply;
use super::{Rejection, headers};
use crate::scheduler::Permit;
use crate::telemetry::Outcome;
use crate::upstream::{Failure, ResponseBody};

enum Meter {
    Events(Box<EventMeter>),
    Whole(UsageScanner),
    /// The backend's own 4xx, which has nothing to count.
    Rejected,
}

pub async fn relay(
    request: &Prepared,
    response: Response<ResponseBody>,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let (mut head, mut body) = response.into_parts();
    let mut meter = Meter::new(request, &head);
    let is_stream = matches!(meter, Meter::Events(_));
    headers::for_client(&mut head.headers);
    // A stream's length changes if its usage is hidden.
    let length = body.bytes_left().filter(|&length| !is_stream && length > 0);
    head.headers.extend(length.map(|length| (CONTENT_LENGTH, length.into())));
    reply.begin(head.status, head.headers, permit.record());

    let failure = loop {
        if body.bytes_left() == Some(0) {
            break None;
        }
        meter.update(permit, false);
        reply.flush().await;
        match body.next().await {
            Ok(Some(data)) => reply.push(meter.feed(data, permit)),
            // Where closing ends the reply, only a stream's last event tells its end from a crash.
            Ok(None) if body.ends_by_closing() && meter.awaits_last_event() => {
                break Some(Failure::Broken);
            }
            Ok(None) => break None,
            Err(failure) => break Some(failure),
        }
    };

    let Some(failure) = failure else {
        if let Meter::Events(events) = &mut meter {
            reply.push(events.flush());
        }
        meter.update(permit, true);
        body.succeeded(is_stream);
        return Attempt::Done;
    };
    body.failed();
    match &meter {
        // The client already has the stream's last event, or the backend's own error.
        Meter::Events(events) if events.is_complete || events.error.is_some() => {
            return Attempt::Done;
        }
        Meter::Events(events) if !events.is_mid_event => reply.allow_error_event(),
        _ => {}
    }
    Attempt::Failed(match failure {
        Failure::Timeout => Rejection::BackendTimeout,
        _ => Rejection::BackendError("The model server broke off its reply. Retry.".into()),
    })
}

impl Meter {
    fn new(request: &Prepared, head: &Parts) -> Self {
        let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
        if !head.status.is_success() {
            Self::Rejected
        } else if headers::is_event_stream(&head.headers) {
            Self::Events(Box::new(EventMeter::new(request.route.api, request.hides_usage)))
        } else {
            let (prompt, output) = (header("x-prompt-tokens"), header("x-generated-tokens"));
            Self::Whole(UsageScanner::with_headers(prompt, output))
        }
    }

    /// Meters a piece of the reply, and returns what the client gets of it.
    fn feed(&mut self, data: Bytes, permit: &mut Permit) -> Bytes {
        match self {
            Self::Events(events) => {
                let (tokens, error) = (events.tokens(), events.error);
                let data = events.feed(data);
                permit.progress(events.tokens() - tokens, Instant::now());
                if events.error == Some(StreamError::Overloaded) && error.is_none() {
                    permit.overloaded();
                }
                data
            }
            Self::Whole(scanner) => {
                scanner.feed(&data);
                data
            }
            Self::Rejected => data,
        }
    }

    fn awaits_last_event(&self) -> bool {
        matches!(self, Self::Events(events) if !events.is_complete)
    }

    /// Sets the outcome and the charge that apply if the request ends now.
    fn update(&self, permit: &mut Permit, is_at_end: bool) {
        let (usage, error, has_output, is_whole) = match self {
            Self::Rejected => {
                permit.record().outcome = Some(Outcome::BACKEND_REJECTED);
                return permit.settle_as(Ending::Rejected);
            }
            Self::Whole(scanner) => (scanner.usage(), None, true, is_at_end),
            // Clients often hang up at the last event, ahead of the end of the body.
            Self::Events(events) => {
                (events.usage(), events.error, events.tokens() > 0, is_at_end || events.is_complete)
            }
        };
        let usage = usage.map(|usage| Usage {
            prompt: usage.prompt,
            output: usage.output,
            cached: usage.cached,
        });
        let (outcome, ending) = match error {
            Some(StreamError::Overloaded) if !has_output => {
                (Some(Outcome::BACKEND_OVERLOADED), Ending::Unsent)
            }
            Some(_) if !has_output => (Some(Outcome::BACKEND_ERROR), Ending::Rejected),
            Some(_) => (Some(Outcome::BACKEND_ERROR), Ending::Interrupted(usage)),
            None if is_whole => (Some(Outcome::OK), Ending::Served(usage)),
            None => (None, Ending::Interrupted(usage)),
        };
        permit.record().outcome = outcome;
        permit.settle_as(ending);
    }
}
