//! The body of a reply. It reads from the backend only when the client has taken the last
//! piece, and owns the request's permit until the last byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anteroom_admission::Ending;
use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either;
use tokio::time::Instant;

use super::Reply;
use super::events::{EventMeter, Fault};
use super::headers::BackendHeaders;
use super::skim::Skimmer;
use crate::exchange::{Exchange, Outcome};
use crate::inbound::route::Api;
use crate::rejection::Rejection;
use crate::upstream::Link;

/// Ends a reply that cannot carry an error event, by breaking the connection.
#[derive(Debug, thiserror::Error)]
#[error("the backend's reply broke off")]
pub struct BrokeOff;

enum Meter {
    Events(Box<EventMeter>),
    Whole(Skimmer),
    /// An error from the backend, which has nothing to count.
    None,
}

pub struct Relay {
    api: Api,
    exchange: Box<Exchange>,
    meter: Meter,
    /// `None` once the backend's part is over. Dropping it unfinished cancels the work.
    source: Option<Link>,
    /// While the backend is silent, when it will have been so for too long.
    deadline: Option<Instant>,
}

impl Relay {
    pub fn start(
        api: Api,
        hide_usage: bool,
        mut exchange: Box<Exchange>,
        status: StatusCode,
        headers: BackendHeaders,
        link: Link,
    ) -> Reply {
        let meter = if !status.is_success() {
            Meter::None
        } else if headers.is_event_stream {
            Meter::Events(Box::new(EventMeter::new(api, hide_usage)))
        } else {
            let mut skimmer = Skimmer::default();
            skimmer.counts = headers.counts;
            Meter::Whole(skimmer)
        };
        let mut headers = headers.passed;
        let is_last = exchange.stamp(status, &mut headers);
        let is_empty = link.connection.is_at_end();
        let mut relay = Box::new(Self { api, exchange, meter, source: Some(link), deadline: None });
        if is_empty {
            relay.complete();
        }
        Reply { status, headers, body: Either::Right(relay), is_last }
    }

    fn pass(&mut self, data: Bytes) -> Bytes {
        match &mut self.meter {
            Meter::Events(events) => {
                let (tokens, fault) = (events.tokens(), events.fault);
                let data = events.feed(data);
                if events.tokens() > tokens {
                    self.exchange.progress(events.tokens() - tokens);
                }
                if events.fault == Some(Fault::Overloaded) && fault.is_none() {
                    self.exchange.overloaded();
                }
                data
            }
            Meter::Whole(skimmer) => {
                skimmer.feed(&data);
                data
            }
            Meter::None => data,
        }
    }

    /// Settles the request. `cut` is why, if the reply did not reach its end.
    fn conclude(&mut self, cut: Option<Outcome>) {
        let (usage, fault, produced, cut) = match &self.meter {
            Meter::None => {
                return self.exchange.conclude(Outcome::BACKEND_REJECTED, Ending::Rejected);
            }
            Meter::Whole(skimmer) => (skimmer.counts.usage(), None, true, cut),
            // Clients often hang up at the last event, ahead of the end of the body.
            Meter::Events(events) => (
                events.usage(),
                events.fault,
                events.tokens() > 0,
                cut.filter(|_| !events.is_complete),
            ),
        };
        let (outcome, ending) = match (fault, cut) {
            (Some(Fault::Overloaded), _) if !produced => {
                (Outcome::BACKEND_OVERLOADED, Ending::Unsent)
            }
            (Some(_), _) if !produced => (Outcome::BACKEND_ERROR, Ending::Rejected),
            (Some(_), _) => (Outcome::BACKEND_ERROR, Ending::Interrupted(usage)),
            (None, Some(outcome)) => (outcome, Ending::Interrupted(usage)),
            (None, None) => (Outcome::OK, Ending::Served(usage)),
        };
        self.exchange.conclude(outcome, ending);
    }

    /// The backend has sent everything. Returns what the meter still held.
    fn complete(&mut self) -> Bytes {
        let rest =
            if let Meter::Events(events) = &mut self.meter { events.flush() } else { Bytes::new() };
        if let Some(link) = self.source.take() {
            link.succeeded(matches!(self.meter, Meter::Events(_)));
        }
        self.conclude(None);
        rest
    }

    #[cold]
    fn fail(&mut self, rejection: &Rejection) -> Result<Bytes, BrokeOff> {
        if let Some(link) = self.source.take() {
            link.failed();
        }
        self.conclude(Some(rejection.into()));
        match &self.meter {
            Meter::Events(events) if events.is_complete || events.fault.is_some() => {
                Ok(Bytes::new())
            }
            Meter::Events(events) if !events.is_mid_event => {
                Ok(rejection.event(self.api, self.exchange.id()))
            }
            _ => Err(BrokeOff),
        }
    }

    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, BrokeOff>>> {
        let Some(Link { connection, silence, .. }) = &mut self.source else {
            return Poll::Ready(None);
        };
        // Where closing ends the reply, only a stream's last event tells its end from a crash.
        let may_be_cut = connection.ends_by_closing()
            && matches!(&self.meter, Meter::Events(events) if !events.is_complete);
        Poll::Ready(Some(match connection.poll_data(context) {
            Poll::Ready(Ok(Some(data))) => {
                // The slot is free by the time that the client sees the last byte.
                let is_last = connection.is_at_end();
                self.deadline = None;
                let data = self.pass(data);
                let rest = if is_last { self.complete() } else { Bytes::new() };
                Ok(if rest.is_empty() { data } else { [data, rest].concat().into() })
            }
            Poll::Ready(Ok(None)) if !may_be_cut => Ok(self.complete()),
            Poll::Ready(_) => self.fail(&Rejection::BackendError(
                "The model server broke off its reply. Retry.".into(),
            )),
            Poll::Pending => {
                self.exchange.watch.waiting_for_backend();
                let deadline = self.deadline.get_or_insert_with(|| Instant::now() + *silence);
                ready!(self.exchange.alarm.poll_until(context, *deadline));
                self.fail(&Rejection::BackendTimeout)
            }
        }))
    }
}

impl Body for Box<Relay> {
    type Data = Bytes;
    type Error = BrokeOff;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BrokeOff>>> {
        loop {
            match ready!(self.poll_data(context)) {
                Some(Ok(data)) if data.is_empty() => {}
                other => {
                    if self.source.is_some() {
                        self.exchange.waiting_for_client();
                    }
                    return Poll::Ready(other.map(|data| data.map(Frame::data)));
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.source, &self.meter) {
            (None, _) => SizeHint::with_exact(0),
            (_, Meter::Events(_)) => SizeHint::default(),
            (Some(link), _) => {
                link.connection.bytes_left().map_or_else(SizeHint::default, SizeHint::with_exact)
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.source.take().is_some() {
            self.conclude(Some(self.exchange.abandonment()));
        }
    }
}
