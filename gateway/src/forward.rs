//! Waits for a request's turn and sends it. It goes to another backend only if the first
//! certainly did not take the work.

use std::sync::Arc;
use std::time::Instant;

use anteroom_admission::{Ending, Reason};
use bytes::Bytes;
use http::StatusCode;
use httparse::Header;

use crate::desk::Turn;
use crate::exchange::Exchange;
use crate::inbound::body::Lease;
use crate::lines::Lines;
use crate::rejection::Rejection;
use crate::reply::headers::BackendHeaders;
use crate::upstream::{Backend, Failure, Link};

/// Backends tried for one request.
const MAX_ATTEMPTS: usize = 4;
/// How much of a backend's error is read, and how much of it the client is shown.
const MAX_ERROR_BYTES: usize = 64 << 10;
const MAX_ERROR_CHARS: usize = 500;

/// A request that admission has seen. Its body is freed when a backend has answered.
pub struct Outbound {
    pub turn: Turn,
    pub path: &'static str,
    pub headers: Lines,
    pub body: Vec<Bytes>,
    pub _lease: Lease,
}

pub async fn forward(
    exchange: &mut Exchange,
    outbound: Outbound,
) -> Result<(StatusCode, BackendHeaders, Link), Rejection> {
    let Outbound { mut turn, path, mut headers, body, _lease } = outbound;
    headers.push("x-request-id", exchange.record.id.as_bytes());
    headers.push("content-type", b"application/json");
    let dialect = exchange.dialect;
    let read = |all: &[Header<'_>]| BackendHeaders::read(all, dialect);
    let mut attempts = 0;
    loop {
        let backend = wait_for(exchange, turn).await?;
        attempts += 1;
        let (alarm, sending) =
            (&mut exchange.alarm, || exchange.ending = Ending::Interrupted(None));
        let reason = match backend.post(path, headers.as_bytes(), &body, read, alarm, sending).await
        {
            Ok((status, headers, link)) => match status {
                StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                    exchange.overloaded();
                    Reason::Overloaded
                }
                _ if status.is_server_error() || status == StatusCode::UNAUTHORIZED => {
                    exchange.ending = Ending::Rejected;
                    return Err(Box::pin(explain(status, link)).await);
                }
                _ => return Ok((status, headers, link)),
            },
            Err(Failure::Unreachable) => Reason::NoBackend,
            Err(Failure::Timeout) => return Err(Rejection::BackendTimeout),
            Err(Failure::Broken) => {
                exchange.ending = Ending::Rejected;
                return Err(Rejection::BackendError(
                    "The model server closed the connection. Retry.".into(),
                ));
            }
        };
        exchange.ending = Ending::Unsent;
        let Some(ticket) = exchange.ticket else { return Err(Rejection::Draining) };
        let desk = &exchange.gateway.desk;
        if attempts >= MAX_ATTEMPTS {
            return Err(desk
                .decide(|admission, now| admission.give_up(now, ticket, reason))
                .into());
        }
        turn = desk.retry(ticket);
    }
}

async fn wait_for(exchange: &mut Exchange, mut turn: Turn) -> Result<Arc<Backend>, Rejection> {
    loop {
        turn = match turn {
            Turn::Go(grant, backend) => {
                exchange.stop_waiting();
                if let Some((hold, store)) =
                    exchange.hold.as_mut().zip(exchange.gateway.store.as_ref())
                    && !Box::pin(hold.lease(&grant, backend.shared_cap(&store.names))).await?
                {
                    turn = exchange.gateway.desk.retry(grant.ticket);
                    continue;
                }
                exchange.note_spared(grant.dry_run);
                exchange.record.backend = Some(backend.name.clone());
                return Ok(backend);
            }
            Turn::Refused(refusal) => return Err(refusal.into()),
            Turn::Wait(_, called) => {
                exchange.hold.iter_mut().for_each(|hold| hold.release());
                exchange.queued_at = Some(Instant::now());
                called.await.map_err(|_| Rejection::Draining)?
            }
        };
    }
}

/// Turns a backend's failure into ours, with its own words where it gave any.
async fn explain(status: StatusCode, mut link: Link) -> Rejection {
    if status == StatusCode::UNAUTHORIZED {
        let message = "The model server refused the gateway's key. The operator must set the pool's `api_key`.";
        return Rejection::BackendError(message.into());
    }

    let body = tokio::time::timeout(link.silence, link.connection.collect(MAX_ERROR_BYTES))
        .await
        .ok()
        .flatten();
    // "Not implemented" is about the request, not the backend's health.
    if status != StatusCode::NOT_IMPLEMENTED {
        link.failed();
    }
    let error = body.and_then(|body| serde_json::from_slice::<serde_json::Value>(&body).ok());
    let said = ["/error/message", "/message", "/error"]
        .iter()
        .find_map(|at| error.as_ref()?.pointer(at)?.as_str());
    let said: String = said.unwrap_or("it gave no reason").chars().take(MAX_ERROR_CHARS).collect();
    Rejection::BackendError(format!("The model server answered {}: {said}", status.as_u16()).into())
}
