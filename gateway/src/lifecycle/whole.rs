//! Passes on a backend's reply that is not a stream, and meters it.

use anteroom_admission::{Ending, Interruption};
use anteroom_protocol::{UsageScanner, is_aborted};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderValue, Response};

use super::attempt::{Attempt, Cut, backend_error, usage_of};
use super::headers;
use super::prepare::Prepared;
use super::reply::Reply;
use crate::scheduler::Permit;
use crate::telemetry::Outcome;
use crate::upstream::ResponseBody;

/// A reply up to this size is read whole before the client gets any, so that one which is aborted or
/// breaks off can be asked for again.
const MAX_HELD: u64 = 1 << 20;
/// Bounds the reply to one part of a list of embeddings.
const MAX_PART: usize = 256 << 20;

pub async fn relay(
    request: &mut Prepared,
    response: Response<ResponseBody>,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let (head, mut body) = response.into_parts();
    let is_part = request.parts.is_some() && head.status.is_success();
    if request.parts.is_none() && body.bytes_left().is_none_or(|length| length > MAX_HELD) {
        request.release();
        return relay_in_pieces(head, body, permit, reply).await;
    }
    let whole = match body.collect(MAX_PART).await {
        Ok(whole) if !is_aborted(request.kind.route.api, &whole) => whole,
        broken => {
            body.failed();
            return Attempt::Interrupted(broken.map_or_else(Cut::from, |_| Cut::aborted()));
        }
    };
    body.succeeded(false);
    if is_part {
        return join_part(request, head, &whole, permit, reply).await;
    }
    // The client is already reading the reply to earlier parts.
    if reply.has_begun() {
        return Attempt::Failed(backend_error("The model server refused a part of the inputs."));
    }
    let mut scanner = scanner_for(&head);
    scanner.feed(&whole);
    settle(&head, &scanner, permit, true);
    if let Some(usage) = request.parts.as_ref().and_then(|parts| parts.usage()) {
        permit.settle_as(Ending::Interrupted(Some(usage_of(usage))));
    }
    reply.send_whole(head.status, head.headers, whole, permit.record());
    Attempt::Done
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
    mut body: ResponseBody,
    permit: &mut Permit<'_>,
    reply: &mut Reply,
) -> Attempt {
    let (mut scanner, mut headers) = (scanner_for(&head), std::mem::take(&mut head.headers));
    headers::for_client(&mut headers);
    headers.extend(body.bytes_left().map(|length| (CONTENT_LENGTH, length.into())));
    reply.begin(head.status, headers, permit.record());
    permit.pin();
    while body.bytes_left() != Some(0) {
        settle(&head, &scanner, permit, false);
        reply.flush().await;
        match body.next().await {
            Ok(Some(data)) => {
                scanner.feed(&data);
                reply.push(data);
            }
            Ok(None) => break,
            Err(failure) => {
                body.failed();
                return Attempt::Interrupted(failure.into());
            }
        }
    }
    settle(&head, &scanner, permit, true);
    body.succeeded(false);
    Attempt::Done
}

fn scanner_for(head: &Parts) -> UsageScanner {
    let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
    UsageScanner::with_headers(header("x-prompt-tokens"), header("x-generated-tokens"))
}

/// Sets the outcome and the charge that apply if the request ends now.
fn settle(head: &Parts, scanner: &UsageScanner, permit: &mut Permit, is_at_end: bool) {
    let usage = scanner.usage().map(usage_of);
    let (outcome, ending) = match (head.status.is_success(), is_at_end) {
        (false, _) => (Some(Outcome::BACKEND_REJECTED), Ending::Rejected),
        (true, true) => (Some(Outcome::OK), Ending::Served(usage)),
        (true, false) => (None, Ending::Interrupted(usage)),
    };
    permit.record().outcome = outcome;
    permit.settle_as(ending);
}
