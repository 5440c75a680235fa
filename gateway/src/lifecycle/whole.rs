//! Passes on a backend's reply that is not a stream, and meters it.

use std::time::Duration;

use anteroom_admission::{Ending, Interruption, Reason};
use anteroom_protocol::{
    Api, Status, StreamError, Uncounted, Usage, UsageScanner, error_message, fault_of, inspect,
    usage_of_route,
};
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use super::attempt::{Attempt, Cut, backend_error, usage_of};
use super::prepare::Prepared;
use super::reply::Reply;
use super::{Rejection, headers};
use crate::scheduler::Permit;
use crate::telemetry::Outcome;
use crate::upstream::{Backend, ResponseBody};

/// A reply up to this size is read whole before the client gets any, so that one which is aborted or
/// breaks off can be asked for again.
const MAX_HELD: usize = 1 << 20;
/// One of no stated length that takes longer than this is being written slowly, and is passed on as it comes.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// The bound for one part of a list of embeddings, and for a reply whose choices may have to be counted.
const MAX_JOINED: usize = 256 << 20;

pub async fn relay(
    request: &mut Prepared,
    backend: &Backend,
    response: Response<ResponseBody>,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let (mut head, mut body) = response.into_parts();
    // TGI and TEI answer 424 when the model fails, and a proxy before the engine 403.
    let is_failure = matches!(head.status, StatusCode::FAILED_DEPENDENCY | StatusCode::FORBIDDEN);
    match head.status.as_u16() {
        200..300 => {}
        // It has not stored the response that the request names, and no other backend could have.
        404 if request.has_previous_response() => {}
        400 | 409 | 413 | 415 | 422 => body.doubt(),
        _ => body.judge(false),
    }
    let limit =
        if request.parts.is_some() || request.shape.sequences > 1 { MAX_JOINED } else { MAX_HELD };
    let read = match body.bytes_left() {
        Some(length) if length > limit as u64 => Ok((Bytes::new(), false)),
        None if request.parts.is_none() => body.collect(limit, sleep(LONGEST_HOLD)).await,
        _ => body.collect(limit, std::future::pending::<()>()).await,
    };
    let whole = match read {
        Ok((whole, true)) => whole,
        Ok((start, false)) if request.parts.is_none() => {
            request.release();
            return relay_in_pieces(head, start, body, permit, reply).await;
        }
        broken => {
            body.judge(false);
            return Attempt::Interrupted(broken.map_or_else(Cut::from, |_| Cut::broke_off()));
        }
    };
    let is_json = request.kind.route.api != Api::Audio && !headers::is_binary(&head.headers);
    if head.status == StatusCode::OK
        && is_json
        && !matches!(whole.trim_ascii(), [b'{', .., b'}'] | [b'[', .., b']'])
    {
        body.judge(false);
        return Attempt::Interrupted(Cut::broke_off());
    }
    let fault = fault_of(request.kind.route.api, &whole).filter(|_| head.status.is_success());
    match fault.map(|fault| (fault, StreamError::of(&whole))) {
        Some((Status::Aborted, _)) => {
            body.judge(false);
            return Attempt::Interrupted(Cut::aborted());
        }
        Some((_, StreamError::Overloaded)) => return Attempt::Declined(Reason::Overloaded),
        Some((_, StreamError::Invalid)) => head.status = StatusCode::BAD_REQUEST,
        Some((_, StreamError::Other)) => {
            body.judge(false);
            return Attempt::Failed(Rejection::from_backend(
                "failed",
                error_message(&whole).as_deref(),
            ));
        }
        None if head.status.is_success() => body.judge(true),
        None => {}
    }
    body.recycle(false);
    if request.parts.is_some() && head.status.is_success() {
        return join_part(request, head, &whole, permit, reply).await;
    }
    // The client is already reading the reply to earlier parts.
    if reply.has_begun() {
        return Attempt::Failed(backend_error("The model server refused a part of the inputs."));
    }
    let mut scanner = scanner_for(&head);
    scanner.feed(&whole);
    let mut usage = scanner.usage().or_else(|| usage_of_route(request.kind.route.api, &whole));
    if let Some(reported) = usage.filter(|_| request.shape.sequences > 1) {
        settle(&head, usage, permit, false);
        usage = Some(with_every_choice(reported, request, backend, &whole).await);
    }
    settle(&head, usage, permit, true);
    if let Some(usage) =
        request.parts.as_ref().and_then(|parts| parts.usage()).filter(|_| !is_failure)
    {
        permit.settle_as(Ending::Interrupted(Some(usage_of(usage))));
    }
    reply.send_whole(head.status, head.headers, whole, permit.record());
    Attempt::Done
}

/// Adds the work that llama.cpp leaves out of the usage of a reply with several choices.
async fn with_every_choice(
    usage: Usage,
    request: &Prepared,
    backend: &Backend,
    reply: &[u8],
) -> Usage {
    let body = request.body.concat();
    let uncounted =
        inspect(request.request_api(), &body).ok().and_then(|it| Uncounted::of(&it, reply));
    let Some(Uncounted { prompts, texts, output }) = uncounted else { return usage };
    let count = async |list: Vec<Value>| match Uncounted::estimate(&list) {
        0 => 0,
        estimate => backend
            .count_tokens(request.model_name.as_deref(), list.into())
            .await
            .unwrap_or(estimate),
    };
    let (prompts, texts) = tokio::join!(count(prompts), count(texts));
    Usage { prompt: usage.prompt + prompts, output: usage.output + output + texts, ..usage }
}

/// Adds one part's embeddings to the reply. That is held until the last, so that an error in any part can be
/// told, unless memory is short.
async fn join_part(
    request: &mut Prepared,
    mut head: Parts,
    embeddings: &[u8],
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let is_held = !reply.has_begun() && request.hold(embeddings.len());
    let Some(parts) =
        request.parts.as_mut().and_then(|parts| parts.push(embeddings).map(|()| parts))
    else {
        return Attempt::Failed(backend_error("The model server did not embed every input."));
    };
    if !reply.has_begun() && (!is_held || parts.is_done()) {
        headers::for_client(&mut head.headers);
        reply.begin(head.status, head.headers, permit.record());
    }
    if reply.has_begun() {
        reply.push(parts.take_reply());
    }
    if !parts.is_done() {
        reply.flush().await;
        return Interruption::PartDone.into();
    }
    permit.record().outcome = Some(Outcome::OK);
    permit.settle_as(Ending::Served(parts.usage().map(usage_of)));
    Attempt::Done
}

/// Reads from the backend only when the client has taken the last piece.
async fn relay_in_pieces(
    mut head: Parts,
    start: Bytes,
    mut body: ResponseBody,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let (mut scanner, mut headers) = (scanner_for(&head), std::mem::take(&mut head.headers));
    headers::for_client(&mut headers);
    let length = body.bytes_left().filter(|_| !reply.is_edited());
    headers.extend(length.map(|left| (CONTENT_LENGTH, (start.len() as u64 + left).into())));
    reply.begin(head.status, headers, permit.record());
    scanner.feed(&start);
    reply.push(start);
    permit.pin();
    while body.bytes_left() != Some(0) {
        settle(&head, scanner.usage(), permit, false);
        reply.flush().await;
        match body.next().await {
            Ok(Some(data)) => {
                scanner.feed(&data);
                reply.push(data);
            }
            Ok(None) => break,
            Err(failure) => {
                body.judge(false);
                return Attempt::Interrupted(failure.into());
            }
        }
    }
    settle(&head, scanner.usage(), permit, true);
    if head.status.is_success() {
        body.judge(true);
    }
    body.recycle(false);
    Attempt::Done
}

fn scanner_for(head: &Parts) -> UsageScanner {
    UsageScanner::with_headers(|name| head.headers.get(name).map(HeaderValue::as_bytes))
}

/// Sets the outcome and the charge that apply if the request ends now.
fn settle(head: &Parts, usage: Option<Usage>, permit: &mut Permit, is_at_end: bool) {
    let usage = usage.map(usage_of);
    let (outcome, ending) = match (head.status.is_success(), is_at_end) {
        _ if head.status == StatusCode::FAILED_DEPENDENCY => {
            (Some(Outcome::BACKEND_ERROR), Ending::Rejected)
        }
        (false, _) => (Some(Outcome::BACKEND_REJECTED), Ending::Rejected),
        (true, true) => (Some(Outcome::OK), Ending::Served(usage)),
        (true, false) => (None, Ending::Interrupted(usage)),
    };
    permit.record().outcome = outcome;
    permit.settle_as(ending);
}
