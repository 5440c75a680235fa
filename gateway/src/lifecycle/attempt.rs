//! Sends a request to the backend that its permit names, and judges the answer.

use anteroom_admission::{Ending, Reason};
use http::StatusCode;

use super::Rejection;
use super::prepare::Prepared;
use super::relay::relay;
use super::reply::Reply;
use crate::scheduler::Permit;
use crate::upstream::{Failure, ResponseBody};

/// How much of a backend's error is read, and how much of it the client is shown.
const MAX_ERROR_BYTES: usize = 64 << 10;
const MAX_ERROR_CHARS: usize = 500;

pub enum Attempt {
    /// The backend's reply has been relayed.
    Done,
    /// The backend certainly did not take the work, so another may be tried.
    Declined(Reason),
    Failed(Rejection),
}

pub async fn attempt(
    request: &mut Prepared,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let Some(backend) = request.backends.get(permit.backend()) else {
        return Attempt::Declined(Reason::NoBackend);
    };
    let on_send = || permit.settle_as(Ending::Interrupted(None));
    let sent = backend.post(request.route.path, &request.headers, &request.body, on_send);
    // Boxed, so that a stream does not keep this future's memory for its whole life.
    let response = match Box::pin(sent).await {
        Ok(response) => response,
        Err(Failure::Unreachable) => return Attempt::Declined(Reason::NoBackend),
        Err(Failure::Timeout) => return Attempt::Failed(Rejection::BackendTimeout),
        Err(Failure::Broken) => {
            permit.settle_as(Ending::Rejected);
            let message = "The model server closed the connection. Retry.";
            return Attempt::Failed(Rejection::BackendError(message.into()));
        }
    };
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            permit.overloaded();
            Attempt::Declined(Reason::Overloaded)
        }
        status if status.is_server_error() || status == StatusCode::UNAUTHORIZED => {
            permit.settle_as(Ending::Rejected);
            Attempt::Failed(Box::pin(explain(status, response.into_body())).await)
        }
        _ => {
            request.release();
            relay(request, response, permit, reply).await
        }
    }
}

/// Turns a backend's failure into ours, with its own words where it gave any.
async fn explain(status: StatusCode, mut body: ResponseBody) -> Rejection {
    if status == StatusCode::UNAUTHORIZED {
        let message = "The model server refused the gateway's key. The operator must set the pool's `api_key`.";
        return Rejection::BackendError(message.into());
    }

    let error = body.collect(MAX_ERROR_BYTES).await;
    // "Not implemented" is about the request, not the backend's health.
    if status != StatusCode::NOT_IMPLEMENTED {
        body.failed();
    }
    let error = error.and_then(|error| serde_json::from_slice::<serde_json::Value>(&error).ok());
    let said = ["/error/message", "/message", "/error"]
        .iter()
        .find_map(|at| error.as_ref()?.pointer(at)?.as_str());
    let said: String = said.unwrap_or("it gave no reason").chars().take(MAX_ERROR_CHARS).collect();
    Rejection::BackendError(format!("The model server answered {}: {said}", status.as_u16()).into())
}
