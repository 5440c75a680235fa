//! The body of a reply. It reads from the backend only when the client has taken the last
//! piece, and owns the request's permit until the last byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anteroom_admission::Ending;
use bytes::Bytes;
use http::header::{self, HeaderValue};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{Either, Full};
use tokio::time::{Instant, Sleep, sleep_until};

use super::events::{EventMeter, Fault};
use super::headers::{ACCEL_BUFFERING, is_withheld_from_clients};
use super::skim::Skimmer;
use super::usage::Counts;
use crate::exchange::{Exchange, Outcome};
use crate::inbound::headers::strip;
use crate::inbound::route::Api;
use crate::rejection::Rejection;
use crate::upstream::Link;

pub type Reply = http::Response<Either<Full<Bytes>, Box<Relay>>>;

/// Ends a reply that cannot carry an error event, by breaking the connection.
#[derive(Debug, thiserror::Error)]
#[error("the backend's reply broke off")]
pub struct BrokeOff;

enum Meter {
    Events(EventMeter),
    Whole(Skimmer),
    /// An error from the backend, which has nothing to count.
    None,
}

pub struct Relay {
    api: Api,
    exchange: Exchange,
    meter: Meter,
    /// `None` once the backend's part is over. Dropping it unfinished cancels the work.
    source: Option<Link>,
    silence: Duration,
    waiting_since: Option<Instant>,
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Relay {
    pub fn start(
        api: Api,
        hide_usage: bool,
        exchange: Exchange,
        reply: http::Response<()>,
        link: Link,
    ) -> Reply {
        let (mut head, ()) = reply.into_parts();
        strip(&mut head.headers, is_withheld_from_clients);
        let content_type = head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        let meter = if !head.status.is_success() {
            Meter::None
        } else if content_type.is_some_and(|value| value.starts_with(b"text/event-stream")) {
            head.headers.insert(ACCEL_BUFFERING, HeaderValue::from_static("no"));
            head.headers
                .entry(header::CACHE_CONTROL)
                .or_insert(HeaderValue::from_static("no-cache"));
            Meter::Events(EventMeter::new(api, hide_usage))
        } else {
            let mut skimmer = Skimmer::default();
            skimmer.counts = Counts::from_headers(&head.headers).unwrap_or_default();
            Meter::Whole(skimmer)
        };
        let mut exchange = exchange;
        exchange.stamp(&mut head);
        let (silence, is_empty) = (link.silence(), link.connection.is_at_end());
        let mut relay = Self {
            api,
            exchange,
            meter,
            source: Some(link),
            silence,
            waiting_since: None,
            alarm: None,
        };
        if is_empty {
            relay.complete();
        }
        http::Response::from_parts(head, Either::Right(Box::new(relay)))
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
            (Some(_), _) => (Outcome::BACKEND_ERROR, Ending::Cut(usage)),
            (None, Some(outcome)) => (outcome, Ending::Cut(usage)),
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

    /// Resolves when the backend has been silent too long. The timer is moved only when it
    /// fires, not at every chunk.
    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let deadline = *self.waiting_since.get_or_insert_with(Instant::now) + self.silence;
        let alarm = self.alarm.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        loop {
            ready!(alarm.as_mut().poll(context));
            if alarm.deadline() >= deadline {
                return Poll::Ready(());
            }
            alarm.as_mut().reset(deadline);
        }
    }

    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, BrokeOff>>> {
        let Some(Link { connection, .. }) = &mut self.source else { return Poll::Ready(None) };
        // Where closing ends the reply, only a stream's last event tells its end from a crash.
        let may_be_cut = connection.ends_by_closing()
            && matches!(&self.meter, Meter::Events(events) if !events.is_complete);
        Poll::Ready(Some(match connection.poll_data(context) {
            Poll::Ready(Ok(Some(data))) => {
                // The slot is free by the time that the client sees the last byte.
                let is_last = connection.is_at_end();
                self.waiting_since = None;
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
                ready!(self.poll_silence(context));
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
