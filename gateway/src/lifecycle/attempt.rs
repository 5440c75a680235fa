//! Sends one leg of a request to the backend that its permit names, and judges the answer.

use std::sync::Arc;

use anteroom_admission::{Ending, Interruption, Reason, Usage};
use anteroom_protocol::{Break, error_message};
use futures_util::TryFutureExt;
use http::{Response, StatusCode};

use super::answer::Answer;
use super::prepare::Prepared;
use super::reply::Reply;
use super::stream::Stream;
use super::{Rejection, headers, whole};
use crate::scheduler::Permit;
use crate::telemetry::{Outcome, Step};
use crate::upstream::{Backend, Failure, ResponseBody};

/// How much of a backend's error is read.
const MAX_ERROR_BYTES: usize = 64 << 10;

pub enum Attempt {
    /// The client has its reply.
    Done,
    /// The backend did not take the work.
    Declined(Reason),
    /// The leg ended early. Another may be able to go on from there.
    Interrupted(Cut),
    Failed(Rejection),
}

impl Attempt {
    /// In a word, for traces and the dashboard. `outcome` is the request's, if it has one yet.
    pub fn result(&self, outcome: Option<Outcome>) -> &'static str {
        match self {
            Self::Done => outcome.unwrap_or(Outcome::OK).0,
            Self::Declined(_) => "declined",
            Self::Interrupted(Cut::Yielded(Interruption::Revoked)) => "preempted",
            Self::Interrupted(Cut::Yielded(Interruption::PartDone)) => "part_done",
            Self::Interrupted(Cut::Yielded(Interruption::OverLimit(_))) => "over_limit",
            Self::Interrupted(_) | Self::Failed(_) => Step::FAILED,
        }
    }
}

/// Why a leg ended early.
pub enum Cut {
    /// It gave its place up, with nothing wrong on the backend.
    Yielded(Interruption),
    /// The engine is shutting down.
    Aborted(Rejection),
    /// The backend failed, perhaps because of this very request.
    Crashed(Rejection),
    Hung,
}

impl Cut {
    pub fn aborted() -> Self {
        Self::Aborted(backend_error("The model server aborted the request. Retry."))
    }

    pub fn broke_off() -> Self {
        Self::Crashed(backend_error("The model server broke off its reply. Retry."))
    }

    pub fn started_again() -> Self {
        Self::Crashed(backend_error(
            "The answer was interrupted, and no model server can continue it. Retry.",
        ))
    }
}

impl From<Failure> for Cut {
    fn from(failure: Failure) -> Self {
        if failure == Failure::Hung { Self::Hung } else { Self::broke_off() }
    }
}

impl From<Interruption> for Attempt {
    fn from(why: Interruption) -> Self {
        Self::Interrupted(Cut::Yielded(why))
    }
}

pub fn backend_error(message: &'static str) -> Rejection {
    Rejection::BackendError(message.into())
}

pub fn usage_of(usage: anteroom_protocol::Usage) -> Usage {
    Usage { prompt: usage.prompt, output: usage.output, cached: usage.cached }
}

pub async fn attempt(
    request: &mut Prepared,
    answer: &mut Answer,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let Some(backend) = request.backends.get(permit.backend()) else {
        return Attempt::Declined(Reason::NoBackend);
    };
    if backend.is_unread() {
        Box::pin(reply.keep_alive(backend.refresh_models())).await;
    }
    if lacks_model(&backend, request) {
        return Attempt::Declined(Reason::NoBackend);
    }
    let edits = request.edits(&backend);
    permit.record().hides_cache = edits.hides_cache;
    reply.edit(edits);
    loop {
        // Boxed, so that a stream does not keep this future's memory for its whole life.
        let response =
            match Box::pin(reply.keep_alive(send(request, answer, &backend, permit))).await {
                Ok(response) => response,
                Err(attempt) => return attempt,
            };
        let status = response.status();
        if status.is_success() && headers::is_event_stream(response.headers()) {
            let stream = answer.stream.get_or_insert_with(|| Stream::new(request));
            request.trim();
            let attempt =
                stream.relay(request, answer.is_preemptible, response, permit, reply).await;
            if stream.splicer.broken() == Some(&Break::StartedAgain) {
                backend.note_ignores_prefix(&request.kind);
            }
            match attempt {
                Some(attempt) => return attempt,
                None => continue,
            }
        }
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            return Attempt::Declined(Reason::Overloaded);
        }
        // It may have unloaded an adapter since it was last asked.
        if status == StatusCode::NOT_FOUND && request.backends.has_several() {
            Box::pin(backend.refresh_models()).await;
            if lacks_model(&backend, request) {
                return Attempt::Declined(Reason::NoBackend);
            }
        }
        let needs_stream = reply.is_event_stream() || answer.stream.is_some();
        if !needs_stream && !status.is_server_error() && status != StatusCode::UNAUTHORIZED {
            return Box::pin(whole::relay(request, &backend, response, permit, reply)).await;
        }
        let rejection = Box::pin(explain(status, response.into_body())).await;
        return if needs_stream {
            Attempt::Interrupted(Cut::Crashed(rejection))
        } else {
            Attempt::Failed(rejection)
        };
    }
}

fn lacks_model(backend: &Backend, request: &Prepared) -> bool {
    request.kind.model.as_ref().is_some_and(|model| !backend.may_have(model))
}

/// Returns when the reply's headers have come.
async fn send(
    request: &Prepared,
    answer: &mut Answer,
    backend: &Arc<Backend>,
    permit: &mut Permit<'_>,
) -> Result<Response<ResponseBody>, Attempt> {
    let prepare = async {
        let body = answer.next_leg(request, backend).await?;
        let connection =
            backend.connection().await.map_err(|_| Attempt::Declined(Reason::NoBackend))?;
        Ok((body, connection))
    };
    let (body, connection) = unless_interrupted(permit, prepare).await?;
    if request.is_resumable && !answer.is_preemptible {
        permit.cannot_continue();
    }
    permit.settle_as(Ending::Interrupted(None));
    let source =
        request.source.as_ref().ok_or_else(|| Attempt::Interrupted(Cut::started_again()))?;
    let post = backend.post(connection, request.kind.route, &source.headers, &body, request.sender);
    let explain = |failure| match failure {
        Failure::Unreachable => Attempt::Declined(Reason::NoBackend),
        Failure::Timeout => Attempt::Failed(Rejection::BackendTimeout),
        Failure::Hung => Attempt::Interrupted(Cut::Hung),
        Failure::Broken => Attempt::Interrupted(Cut::Crashed(backend_error(
            "The model server closed the connection. Retry.",
        ))),
    };
    unless_interrupted(permit, post.map_err(explain)).await
}

async fn unless_interrupted<T>(
    permit: &mut Permit<'_>,
    work: impl Future<Output = Result<T, Attempt>>,
) -> Result<T, Attempt> {
    tokio::select! {
        biased;
        result = work => result,
        interrupt = permit.interrupted() => Err(interrupt.into()),
    }
}

/// Turns a backend's failure into ours, with its own words where it gave any.
async fn explain(status: StatusCode, mut body: ResponseBody) -> Rejection {
    // "Not implemented" is about the request, not the backend's health.
    if status != StatusCode::NOT_IMPLEMENTED
        && (status.is_server_error() || status == StatusCode::UNAUTHORIZED)
    {
        body.judge(false);
    }
    if status == StatusCode::UNAUTHORIZED {
        return backend_error(
            "The model server refused the gateway's key. The operator must set the pool's `api_key`.",
        );
    }
    let said = body
        .collect(MAX_ERROR_BYTES, std::future::pending::<()>())
        .await
        .ok()
        .and_then(|(error, _)| error_message(&error));
    Rejection::from_backend(&format!("answered {}", status.as_u16()), said.as_deref())
}
