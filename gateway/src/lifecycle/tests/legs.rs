//! Requests that are preempted, or lose their backend.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::rig::{CHAT, Rig, Writer, word};
use super::{DONE, ONE_SLOT, chat, read_until_dropped};
use crate::telemetry::Outcome;

const TWO_BACKENDS: &str = "backends: ['http://a', 'http://b'], max_concurrency_per_backend: 1";

fn long() -> Value {
    let mut body = chat();
    body["max_tokens"] = 100.into();
    body
}

fn ending(id: &str, prompt: u64, output: u64) -> String {
    let finish = json!({"id": id, "choices": [{"delta": {}, "finish_reason": "stop"}]});
    let usage = json!({"id": id, "choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}});
    format!("data: {finish}\n\ndata: {usage}\n\n{DONE}")
}

/// A batch request that has had two words, and an interactive one that has taken its place.
async fn preempted(
    rig: &Rig,
    body: &Value,
) -> (tokio::task::JoinHandle<(u16, Option<String>)>, Writer) {
    let batch = rig.spawn(CHAT, "batch", body);
    let first = rig.next_sent().await;
    assert_eq!(first.body["stream"], true);
    let first = first.stream();
    first.write(word("a", "One") + &word("a", " two")).await;
    rig.spawn(CHAT, "standard", &chat());
    let urgent = rig.next_sent().await.stream();
    urgent.write(word("u", "Now")).await;
    assert!(first.is_cancelled());
    (batch, urgent)
}

#[tokio::test(start_paused = true)]
async fn a_preempted_stream_is_kept_alive_goes_on_where_it_was_and_is_charged_once() {
    let rig = Rig::new(ONE_SLOT);
    let (batch, urgent) = preempted(&rig, &long()).await;
    sleep(Duration::from_secs(6)).await;
    urgent.write(ending("u", 5, 1)).await;
    drop(urgent);
    let second = rig.next_sent().await;
    assert_eq!(second.body["messages"][1], json!({"role": "assistant", "content": "One two"}));
    assert_eq!(second.body["max_tokens"], 98);
    second.stream().write(word("b", " three") + &ending("b", 12, 1)).await;

    let text = batch.await.unwrap().1.unwrap();
    assert!(text.contains(": keep-alive\n\n"));
    let finish = ending("a", 0, 0).split_inclusive("\n\n").next().unwrap().to_owned();
    let words = ["One", " two", " three"].map(|text| word("a", text)).concat();
    assert_eq!(text.replace(": keep-alive\n\n", ""), words + &finish + DONE);
    let mut charges: Vec<_> = rig.settled();
    charges.sort_by_key(|(_, tokens)| *tokens);
    assert_eq!(charges, [(Outcome::OK, 6), (Outcome::OK, 13)]);
}

#[tokio::test(start_paused = true)]
async fn a_preempted_request_that_is_not_streamed_keeps_its_progress() {
    let (rig, mut body) = (Rig::new(ONE_SLOT), long());
    body["stream"] = false.into();
    let (batch, urgent) = preempted(&rig, &body).await;
    urgent.write(ending("u", 5, 1)).await;
    drop(urgent);
    rig.next_sent().await.stream().write(word("b", " three") + &ending("b", 12, 1)).await;
    let reply: Value = serde_json::from_str(&batch.await.unwrap().1.unwrap()).unwrap();
    assert_eq!(
        reply["choices"][0]["message"],
        json!({"role": "assistant", "content": "One two three"})
    );
    assert_eq!(reply["usage"], json!({"prompt_tokens": 10, "completion_tokens": 3}));
}

#[tokio::test(start_paused = true)]
async fn a_pause_past_its_bound_ends_with_an_error_and_costs_what_was_delivered() {
    let rig = Rig::new(ONE_SLOT);
    let (batch, urgent) = preempted(&rig, &long()).await;
    while !batch.is_finished() {
        urgent.write(": still here\n\n").await;
        sleep(Duration::from_secs(10)).await;
    }
    assert!(
        batch
            .await
            .unwrap()
            .1
            .unwrap()
            .trim_end()
            .lines()
            .last()
            .unwrap()
            .contains("queue_timeout")
    );
    urgent.write(ending("u", 5, 1)).await;
    drop(urgent);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(rig.settled(), [(Outcome::OK, 6), (Outcome("queue_timeout"), 7)]);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_during_a_pause_pays_for_what_it_got() {
    let rig = Rig::new(ONE_SLOT);
    let (batch, urgent) = preempted(&rig, &long()).await;
    batch.abort();
    urgent.write(ending("u", 5, 1)).await;
    drop(urgent);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(rig.settled(), [(Outcome::CLIENT_CLOSED, 7), (Outcome::OK, 6)]);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_continued_is_not_cut_once_the_client_has_seen_some() {
    let call = json!({"id": "a", "choices": [{"delta": {"tool_calls": [{"index": 0}]}}]});
    let mut guided = long();
    guided["response_format"] = json!({"type": "json_object"});
    let cases = [
        (ONE_SLOT, long(), format!("data: {call}\n\n")),
        (ONE_SLOT, guided, word("a", "{")),
        ("backends: ['http://restarts'], max_concurrency_per_backend: 1", long(), word("a", "One")),
    ];
    for (pool, body, start) in cases {
        let rig = Rig::new(pool);
        let batch = rig.spawn(CHAT, "batch", &body);
        let stream = rig.next_sent().await.stream();
        stream.write(start).await;
        assert_eq!(rig.spawn(CHAT, "standard", &chat()).await.unwrap().0, 429);
        stream.write(ending("a", 5, 1)).await;
        drop(stream);
        assert!(batch.await.unwrap().1.unwrap().ends_with(DONE));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_kills_two_backends_in_a_row_is_not_sent_to_a_third() {
    let rig = Rig::new(TWO_BACKENDS);
    let reply = rig.spawn(CHAT, "standard", &chat());
    let mut backends = Vec::new();
    for _ in 0..2 {
        let sent = rig.next_sent().await;
        backends.push(sent.backend.clone());
        drop(sent);
    }
    assert_ne!(backends[0], backends[1]);
    assert_eq!(reply.await.unwrap().0, 502);
    assert_eq!(rig.settled(), [(Outcome::BACKEND_ERROR, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_ends_with_no_finish_is_continued_unless_that_is_turned_off() {
    for is_on in [true, false] {
        let rig = Rig::new(&format!("{TWO_BACKENDS}, continue_streams: {is_on}"));
        let reply = rig.spawn(CHAT, "standard", &chat());
        rig.next_sent().await.stream().write(word("a", "One")).await;
        if is_on {
            rig.next_sent().await.stream().write(word("b", " two") + &ending("b", 11, 1)).await;
        }
        let text = reply.await.unwrap().1.unwrap();
        assert_eq!((text.contains(" two"), text.contains("backend_error")), (is_on, !is_on));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_is_cut_only_when_its_whole_backend_is_silent() {
    let rig = Rig::new(
        "backends: ['http://a'], max_concurrency_per_backend: 2, timeouts: {silence: 10s}",
    );
    let silent = rig.spawn(CHAT, "standard", &chat());
    let _silent = rig.next_sent().await.stream();
    rig.spawn(CHAT, "standard", &chat());
    let busy = rig.next_sent().await.stream();
    for _ in 0..12 {
        sleep(Duration::from_secs(5)).await;
        busy.write(word("a", "more")).await;
    }
    assert!(!silent.is_finished());
    sleep(Duration::from_secs(11)).await;
    assert!(silent.is_finished() && silent.await.unwrap().1.unwrap().contains("backend_timeout"));
}

/// The request is probed for, preempted, continued, loses its backend and is continued again.
#[tokio::test(start_paused = true)]
async fn a_request_dropped_at_any_await_of_any_leg_has_one_outcome_and_holds_nothing() {
    for stream in [true, false] {
        let mut body = long();
        body["stream"] = stream.into();
        for polls in 0.. {
            let rig = Rig::new(ONE_SLOT);
            let backend = rig.clone();
            let backend = tokio::spawn(async move {
                loop {
                    let sent = backend.next_sent().await;
                    let (left, writer) = (sent.body["max_tokens"].as_u64(), sent.stream());
                    writer.write(word("a", " word")).await;
                    match left {
                        Some(100) => {
                            backend.spawn(CHAT, "standard", &chat());
                            sleep(Duration::from_secs(1)).await;
                        }
                        Some(99) => writer.crash(),
                        _ => writer.write(ending("a", 9, 1)).await,
                    }
                }
            });
            let response = rig.respond(CHAT, "batch", http_body_util::Full::from(body.to_string()));
            let ended = read_until_dropped(response, polls).await;
            sleep(Duration::from_secs(5)).await;
            backend.abort();
            let mut outcomes = rig.settled();
            outcomes.retain(|&outcome| outcome != (Outcome::OK, 10));
            assert!(
                outcomes.len() <= 1 && outcomes.iter().all(|own| own.0 == Outcome::CLIENT_CLOSED),
                "{outcomes:?}"
            );
            if ended {
                assert!(outcomes.is_empty() && polls > 10, "{outcomes:?} after {polls}");
                break;
            }
        }
    }
}
