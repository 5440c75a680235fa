use serde_json::Value;
use tokio::sync::oneshot;

use super::*;
use crate::engine::{Formula, Irregularities};
use crate::http_load::{Caller, Target, replay};
use crate::score::Outcome;
use crate::traffic::{Row, Schedule, Timing, Trace};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

struct Client {
    url: String,
    /// Stops the mock when it is sent or dropped.
    stop: oneshot::Sender<()>,
}

async fn start(change: impl FnOnce(&mut Options)) -> Client {
    let profile = Profile { block_size: 4, ..Formula { step_ms: 0.01, ..Formula::DEFAULT }.into() };
    let mut options = Options::new("m", profile);
    change(&mut options);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, (stop, stopped)) =
        (format!("http://{}", listener.local_addr().unwrap()), oneshot::channel());
    tokio::spawn(serve(listener, options, async { _ = stopped.await }));
    Client { url, stop }
}

fn chat(fields: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "Tell me a story, please."}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn continued(prefix: &str, fields: Value) -> Value {
    let mut body = chat(fields);
    body["messages"].as_array_mut().unwrap().push(json!({"role": "assistant", "content": prefix}));
    (body["continue_final_message"], body["add_generation_prompt"]) = (true.into(), false.into());
    body
}

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

/// The first choice of each chunk.
async fn choices(stream: reqwest::Response) -> Vec<Value> {
    let text = stream.text().await.unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let chunks =
        events.map(|event| serde_json::from_str::<Value>(&event["data: ".len()..]).unwrap());
    chunks.map(|mut chunk| chunk["choices"][0].take()).collect()
}

fn deltas(choices: &[Value]) -> Vec<&str> {
    let texts = choices.iter().filter_map(|choice| choice["delta"]["content"].as_str());
    texts.filter(|text| !text.is_empty()).collect()
}

impl Client {
    async fn post(&self, path: &str, body: Value) -> reqwest::Response {
        reqwest::Client::new().post(format!("{}{path}", self.url)).json(&body).send().await.unwrap()
    }

    async fn ask(&self, path: &str, body: Value) -> Value {
        self.post(path, body).await.json().await.unwrap()
    }
}

#[tokio::test]
async fn a_continued_chat_gives_the_rest_of_the_uncut_answer_from_the_cache() {
    let mock = start(|_| {}).await;
    for (limit, lowered, reason) in [(None, None, "stop"), (Some(40), Some(10), "length")] {
        let uncut = mock.ask(CHAT, chat(json!({"max_tokens": limit}))).await;
        let (prefix, rest) = content(&uncut).split_at(30 * 4);
        let reply = mock.ask(CHAT, continued(prefix, json!({"max_tokens": lowered}))).await;
        assert_eq!(
            (content(&reply), &reply["choices"][0]["finish_reason"]),
            (rest, &json!(reason))
        );
        let usage = &reply["usage"];
        assert_eq!(
            [&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]],
            [36, 32]
        );
        assert_eq!(usage["total_tokens"], uncut["usage"]["total_tokens"]);
    }
}

#[tokio::test]
async fn a_prefix_is_continued_only_with_both_flags_and_by_a_server_that_reads_them() {
    let (mock, ignoring) =
        (start(|_| {}).await, start(|options| options.ignore_prefill = true).await);
    let uncut = mock.ask(CHAT, chat(json!({}))).await;
    let mut body = continued(&content(&uncut)[..40], json!({}));
    assert_eq!(content(&ignoring.ask(CHAT, body.clone()).await), content(&uncut));
    body["add_generation_prompt"] = true.into();
    assert_eq!(mock.post(CHAT, body.clone()).await.status(), 400);
    body["continue_final_message"] = false.into();
    assert!(!content(&uncut).contains(&content(&mock.ask(CHAT, body).await)[..40]));
}

#[tokio::test]
async fn each_of_several_completions_differs_and_continues_from_a_longer_prompt() {
    let mock = start(|_| {}).await;
    let uncut = mock.ask(COMPLETIONS, json!({"prompt": "Once:", "n": 2})).await;
    let texts = [0, 1].map(|index| uncut["choices"][index]["text"].as_str().unwrap());
    assert!(texts[0] != texts[1] && uncut["usage"]["completion_tokens"] == 32);
    for (prefix, rest) in texts.map(|text| text.split_at(6 * 4)) {
        let body = json!({"prompt": format!("Once:{prefix}"), "max_tokens": 10});
        assert_eq!(mock.ask(COMPLETIONS, body).await["choices"][0]["text"], rest);
    }
}

#[tokio::test]
async fn a_stop_string_is_held_back_and_is_missed_across_a_seam() {
    let mock = start(|_| {}).await;
    let uncut = mock.ask(CHAT, chat(json!({}))).await;
    let (text, stop) = (content(&uncut), &content(&uncut)[41..51]);
    let stream = choices(mock.post(CHAT, chat(json!({"stream": true, "stop": stop}))).await).await;
    assert_eq!((deltas(&stream)[0], deltas(&stream).concat().as_str()), (&text[..3], &text[..41]));
    assert_eq!(stream.last().unwrap()["stop_reason"], stop);
    let across = mock.ask(CHAT, continued(&text[..44], json!({"stop": [stop]}))).await;
    assert_eq!(content(&across), &text[44..]);
}

#[tokio::test]
async fn streams_come_in_the_chunks_that_the_profile_sets() {
    for (silent_streams, lengths) in [(0.0, &[4, 16, 8][..]), (1.0, &[28])] {
        let server = Irregularities { silent_streams, tokens_per_chunk: 4, ..Irregularities::NONE };
        let mock = start(|options| options.profile.irregularities = server).await;
        let stream =
            choices(mock.post(CHAT, chat(json!({"stream": true, "max_tokens": 7}))).await).await;
        assert_eq!(deltas(&stream).iter().map(|text| text.len()).collect::<Vec<_>>(), lengths);
    }
}

#[tokio::test]
async fn stopping_aborts_streams_unless_they_end_within_the_shutdown_timeout() {
    for (timeout, tokens, reason) in [(0, 100_000, "abort"), (60, 2000, "length")] {
        let mock = start(|options| options.shutdown_timeout = Duration::from_secs(timeout)).await;
        let stream = mock.post(CHAT, chat(json!({"stream": true, "max_tokens": tokens}))).await;
        mock.stop.send(()).unwrap();
        assert_eq!(choices(stream).await.last().unwrap()["finish_reason"], reason);
    }
}

#[tokio::test]
async fn each_engine_behind_the_url_has_its_own_metrics() {
    let mock = start(|options| options.profile.irregularities.data_parallel_size = 2).await;
    mock.ask(CHAT, chat(json!({"n": 2, "max_tokens": 5}))).await;
    let page = reqwest::get(format!("{}/metrics", mock.url)).await.unwrap().text().await.unwrap();
    for engine in 0..2 {
        let line =
            format!("vllm:generation_tokens_total{{engine=\"{engine}\",model_name=\"m\"}} 5.0");
        assert!(page.contains(&line), "{page}");
    }
}

#[tokio::test]
async fn load_counts_embeddings_and_takes_a_silent_stream_for_a_whole_reply() {
    let mock = start(|options| options.profile.irregularities.silent_streams = 1.0).await;
    let row = |output| Row { at: 0.0, prompt: 1200, output, blocks: Default::default() };
    let trace = Trace::new("two", vec![row(0), row(9)]).unwrap();
    let planned = Schedule::new(1).add(&trace, Timing::Recorded(1.0), 0.0..0.5, &[1.0]).build();
    let target = Target {
        http: reqwest::Client::new(),
        model: "m".to_owned(),
        callers: vec![Caller { url: mock.url.clone(), key: None, class: None }],
        streamed: true,
        retry: Default::default(),
        timeout: Duration::from_secs(60),
        window: 0.0..60.0,
    };
    let records = replay(Arc::new(target), &planned, |_| {}).await;
    let seen =
        records.into_iter().map(|record| (record.outcome, record.first_token, record.tokens));
    assert_eq!(seen.collect::<Vec<_>>(), [(Outcome::Served, None, 0), (Outcome::Served, None, 9)]);
}
