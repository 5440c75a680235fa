//! The lifecycle with no socket.

mod legs;
mod rig;

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::rig::{CHAT, Rig};
use super::ReplyBody;
use crate::telemetry::Outcome;

const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":37,\"completion_tokens\":16}}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const ONE_SLOT: &str = "backends: ['http://a'], max_concurrency_per_backend: 1";

/// Its prompt is estimated at 5 tokens.
fn chat() -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": "a private prompt"}], "stream": true})
}

/// Reads a reply, but drops the request at its `polls`-th wait. Returns whether it ended before that.
async fn read_until_dropped(
    response: impl Future<Output = Response<ReplyBody>>,
    polls: usize,
) -> bool {
    let request = async {
        let mut body = response.await.into_body();
        while body.frame().await.is_some() {
            // A client that is slow to take each piece.
            tokio::task::yield_now().await;
        }
    };
    ends_within(request, polls).await
}

/// Whether `request` ends before its `polls`-th wait, at which it is dropped.
async fn ends_within(request: impl Future<Output = ()>, mut polls: usize) -> bool {
    let mut request = pin!(request);
    poll_fn(|context| match request.as_mut().poll(context) {
        Poll::Ready(()) => Poll::Ready(true),
        Poll::Pending if polls == 0 => Poll::Ready(false),
        Poll::Pending => {
            polls -= 1;
            Poll::Pending
        }
    })
    .await
}

/// Runs a request that waits for its body, for its turn, for a connection, for its turn again after
/// a 503, and for each event. It is dropped at its `polls`-th wait. Returns its outcome and charge.
async fn dropped_after(polls: usize) -> (Outcome, u64) {
    let rig = Rig::new(ONE_SLOT);
    let blocker = rig.spawn(CHAT, "standard", &chat());
    let blocking = rig.next_sent().await;
    let (streams, mut opened) = tokio::sync::mpsc::unbounded_channel();
    let backend = rig.clone();
    tokio::spawn(async move {
        sleep(Duration::from_secs(1)).await;
        blocking.answer(400, "application/json");
        backend.next_sent().await.answer(503, "application/json");
        let stream = backend.next_sent().await.stream();
        for event in [TOKEN, TOKEN, TOKEN, USAGE, DONE] {
            stream.write(event).await;
        }
        streams.send(stream.is_cancelled()).unwrap();
    });

    let text = Bytes::from(chat().to_string());
    let pieces =
        futures_util::stream::iter([text.slice(..9), text.slice(9..)]).then(async |piece| {
            sleep(Duration::from_millis(10)).await;
            Ok(Frame::data(piece))
        });
    let response = rig.respond(CHAT, "standard", StreamBody::new(pieces));
    let ended = read_until_dropped(response, polls).await;

    assert_eq!(blocker.await.unwrap().0, 400);
    sleep(Duration::from_secs(2)).await;
    let outcomes = rig.settled();
    let [(Outcome::BACKEND_REJECTED, 0), own] = outcomes[..] else {
        panic!("{polls}: {outcomes:?}")
    };
    let ran_on = opened.try_recv() == Ok(false);
    assert!(!ran_on || own.0 == Outcome::OK, "the backend was not cancelled at {polls}");
    if ended { (Outcome("ended"), own.1) } else { own }
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_at_any_await_has_one_outcome_and_holds_nothing() {
    let mut seen = BTreeSet::new();
    for polls in 0.. {
        let (outcome, tokens) = dropped_after(polls).await;
        seen.insert((outcome.0, tokens));
        if outcome.0 == "ended" {
            break;
        }
    }
    // Unsent; sent; after each token; after the usage; after the last event; to the end.
    let left = [0, 5, 6, 7, 8, 53].map(|tokens| ("client_closed", tokens));
    assert_eq!(seen, left.into_iter().chain([("ok", 53), ("ended", 53)]).collect());
}

/// A batch row is logged from its record and charged with its result, so the two must agree.
#[tokio::test(start_paused = true)]
async fn a_reply_that_is_sent_whole_is_ok_only_if_its_caller_got_it() {
    let messages = &chat()["messages"];
    let assembled = json!({"model": "m", "messages": messages, "max_tokens": 100});
    let events = [TOKEN, USAGE, DONE].concat();
    let two_choices = json!({"model": "m", "messages": messages, "n": 2});
    let choice = json!({"message": {"content": "hi"}});
    let usage = json!({"prompt_tokens": 5, "completion_tokens": 1});
    let first_counted = json!({"choices": [choice, choice], "usage": usage, "timings": {}});
    for (body, content_type, text) in [
        (assembled, "text/event-stream", events),
        (two_choices, "application/json", first_counted.to_string()),
    ] {
        for polls in 0.. {
            let (rig, text) = (Rig::new(ONE_SLOT), text.clone());
            let backend = rig.clone();
            tokio::spawn(async move {
                backend.next_sent().await.answer(200, content_type).write(text).await;
            });
            let response = rig.respond(CHAT, "batch", Full::from(body.to_string()));
            let read = async { drop(response.await.into_body().collect().await.unwrap()) };
            let has_reply = ends_within(read, polls).await;
            sleep(Duration::from_secs(1)).await;
            let expected = if has_reply { Outcome::OK } else { Outcome::CLIENT_CLOSED };
            assert_eq!(rig.settled()[0].0, expected, "{content_type} at {polls}");
            if has_reply {
                break;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_declined_request_goes_to_another_backend_and_is_charged_once() {
    let rig = Rig::new(
        "backends: ['http://dead', 'http://a', 'http://b'], max_concurrency_per_backend: 1",
    );
    let reply = rig.spawn(CHAT, "standard", &chat());
    let first = rig.next_sent().await;
    let (declined_by, body) = (first.backend.clone(), first.body.clone());
    first.answer(429, "application/json");
    let second = rig.next_sent().await;
    assert!(second.backend != declined_by && second.body == body);
    second.stream().write([TOKEN, USAGE, DONE].concat()).await;
    assert_eq!(reply.await.unwrap(), (200, Some([TOKEN, DONE].concat())));
    assert_eq!(rig.settled(), [(Outcome::OK, 53)]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_every_attempt_declines_is_refused_and_costs_nothing() {
    let rig = Rig::new(ONE_SLOT);
    let reply = rig.spawn(CHAT, "standard", &chat());
    for _ in 0..super::answer::MAX_DECLINES {
        rig.next_sent().await.answer(503, "application/json");
    }
    assert_eq!(reply.await.unwrap().0, 429);
    assert_eq!(rig.settled(), [(Outcome("overloaded"), 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_whole_reply_that_breaks_off_is_asked_for_again_unless_its_reader_has_a_part() {
    let rig = Rig::new(ONE_SLOT);
    let reply = rig.spawn("/v1/embeddings", "standard", &json!({"input": "four"}));
    let body = rig.next_sent().await.answer(200, "application/json");
    body.write("{\"data\":").await;
    body.crash();
    let body = rig.next_sent().await.answer(200, "application/json");
    body.write("{\"data\":").await;
    sleep(Duration::from_secs(2)).await;
    body.crash();
    assert_eq!(reply.await.unwrap(), (200, None));
    assert_eq!(rig.settled()[0].0, Outcome::BACKEND_ERROR);
}
