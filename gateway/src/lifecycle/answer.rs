//! How far a request has got over all its legs, and whether and how it can go on.

use std::sync::Arc;

use anteroom_admission::{Ending, Interruption, Reason, Refusal};
use anteroom_protocol::{Continuation, Delivered, inspect};
use bytes::Bytes;

use super::Rejection;
use super::attempt::{Attempt, Cut, usage_of};
use super::prepare::Prepared;
use super::reply::Reply;
use super::stream::Stream;
use crate::scheduler::{Denial, Resumption};
use crate::upstream::{Backend, Prefill};

/// Backends that may decline one leg before the request is refused.
pub const MAX_DECLINES: u32 = 4;
/// Half an answer waits out an overloaded engine for about half a minute, if its pause may be so long.
const MAX_DECLINES_IN_MID_ANSWER: u32 = 120;
/// Failed legs that one request may have.
const MAX_FAILURES: u32 = 16;
/// A request that fails this often in a row with no new output may itself be what kills the engines.
const MAX_FRUITLESS_CRASHES: u32 = 2;

#[derive(Default)]
pub struct Answer {
    /// Present once a backend has begun a stream.
    pub stream: Option<Box<Stream>>,
    /// Whether it may be cut once it has begun: its request allows that, and its backend can continue it.
    pub is_preemptible: bool,
    declines: u32,
    failures: u32,
    fruitless_crashes: u32,
    /// The output tokens when the latest leg began.
    tokens_before: u64,
    /// The error to return if no later leg succeeds.
    failure: Option<Rejection>,
}

impl Answer {
    fn delivered(&self) -> Delivered {
        self.stream.as_ref().map_or(Delivered::Nothing, |stream| stream.splicer.delivered())
    }

    fn tokens(&self) -> u64 {
        self.stream.as_ref().map_or(0, |stream| stream.tokens())
    }

    /// The next leg's body, for this backend.
    pub async fn next_leg(
        &mut self,
        request: &Prepared,
        backend: &Arc<Backend>,
    ) -> Result<Vec<Bytes>, Attempt> {
        let model = request.model_name.as_deref();
        let prefill = || Box::pin(backend.prefill(&request.kind, model));
        self.tokens_before = self.tokens();
        if self.delivered() == Delivered::Text {
            let continued = match prefill().await {
                Prefill::Continues => Box::pin(self.continuation(request, backend)).await,
                Prefill::Ignores => None,
                Prefill::Unknown if backend.is_up() => {
                    return Err(Attempt::Declined(Reason::Overloaded));
                }
                Prefill::Unknown => return Err(Attempt::Declined(Reason::NoBackend)),
            };
            if let Some(body) = continued {
                return Ok(vec![body]);
            }
        }
        if self.delivered() != Delivered::Nothing && !request.is_assembled {
            return Err(Attempt::Interrupted(Cut::started_again()));
        }
        (self.stream, self.tokens_before) = (None, 0);
        // An assembled answer can always start again, so its backend is probed only after a cut.
        self.is_preemptible =
            request.is_resumable && (request.is_assembled || prefill().await == Prefill::Continues);
        Ok(request.next_body())
    }

    async fn continuation(&mut self, request: &Prepared, backend: &Backend) -> Option<Bytes> {
        let (splicer, body) = (&mut self.stream.as_mut()?.splicer, request.body.concat());
        let counted =
            backend.count_tokens(request.model_name.as_deref(), splicer.prefix().into()).await;
        let continuation = Continuation::of(&inspect(request.request_api(), &body).ok()?)?;
        splicer.next_leg(&continuation, &body, counted.unwrap_or(splicer.text_events()))
    }

    /// Counts a backend that declined. Returns whether another may be tried.
    pub fn may_requeue(&mut self, reason: Reason) -> bool {
        self.declines += 1;
        let is_worth_waiting = reason == Reason::Overloaded && self.delivered() == Delivered::Text;
        self.declines < if is_worth_waiting { MAX_DECLINES_IN_MID_ANSWER } else { MAX_DECLINES }
    }

    /// Decides whether the request goes on after a leg was cut. If not, this is the client's error.
    pub fn after(&mut self, cut: Cut, request: &Prepared) -> Result<Resumption, Rejection> {
        let can_go_on = request.is_kept()
            && match self.delivered() {
                Delivered::Nothing => true,
                _ if request.is_assembled => true,
                Delivered::Text => request.can_be_continued(),
                Delivered::Other => false,
            };
        let is_crash = matches!(cut, Cut::Crashed(_) | Cut::Hung);
        let is_fruitless = is_crash && self.tokens() == self.tokens_before;
        self.fruitless_crashes = if is_fruitless { self.fruitless_crashes + 1 } else { 0 };
        let (why, failure) = match cut {
            Cut::Yielded(Interruption::OverLimit(refusal))
                if !(can_go_on && self.is_preemptible) =>
            {
                return Err(refusal.into());
            }
            Cut::Yielded(why) => (why, None),
            Cut::Hung if !request.backends.has_several() => return Err(Rejection::BackendTimeout),
            Cut::Hung => (Interruption::BackendFailed, Some(Rejection::BackendTimeout)),
            Cut::Aborted(error) | Cut::Crashed(error) => (Interruption::BackendFailed, Some(error)),
        };
        if let Some(error) = &failure {
            self.failures += 1;
            let has_tries =
                self.failures <= MAX_FAILURES && self.fruitless_crashes < MAX_FRUITLESS_CRASHES;
            if !(can_go_on && request.survives_failures && has_tries) {
                return Err(self.failure.take().unwrap_or_else(|| error.clone()));
            }
        }
        // It may be the continuation itself that the engine cannot take.
        self.stream.take_if(|_| is_fruitless && request.is_assembled);
        (self.failure, self.declines) = (failure, 0);
        let ending = match request.parts.as_ref().and_then(|parts| parts.usage()) {
            Some(usage) => Ending::Interrupted(Some(usage_of(usage))),
            None if self.delivered() != Delivered::Nothing => Ending::Interrupted(None),
            None if self.failure.is_some() => Ending::Rejected,
            None => Ending::Unsent,
        };
        let kept = if self.delivered() == Delivered::Text { self.tokens() } else { 0 };
        Ok(Resumption { why, kept, ending })
    }

    /// The error for a request that was denied another backend.
    pub fn denied(&mut self, denial: Denial) -> Rejection {
        self.failure.take().unwrap_or(denial.into())
    }

    /// Whether a request that ends with this error pays for its tokens. It does if its client got some of
    /// the output and no backend is at fault, or if its own limit stopped it.
    pub fn is_chargeable(&self, error: &Rejection, request: &Prepared, reply: &Reply) -> bool {
        let has_output = match self.stream {
            Some(_) => !request.is_assembled && self.delivered() != Delivered::Nothing,
            None => reply.has_begun() && !reply.is_event_stream(),
        };
        (has_output && !matches!(error, Rejection::BackendError(_) | Rejection::BackendTimeout))
            || matches!(error, Rejection::Refused(Refusal { reason: Reason::RateTokens, .. }))
    }
}
