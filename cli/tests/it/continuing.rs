//! Answers that are preempted, or lose their backend, against simulated engines.

use futures_util::future::join_all;

use crate::harness::*;

const TOKENS: u64 = 150;

/// Each API's path and a request for a long answer, with where its events hold their text.
fn requests() -> [(&'static str, Value, &'static str); 4] {
    let chat = merged(streamed(), json!({"max_tokens": TOKENS}));
    let usage = json!({"stream_options": {"include_usage": true}});
    let completion = json!({"model": "m", "prompt": "Once", "max_tokens": TOKENS, "stream": true});
    let response =
        json!({"model": "m", "input": "Hi", "max_output_tokens": TOKENS, "stream": true});
    [
        (CHAT, merged(chat.clone(), usage.clone()), "/choices/0/delta/content"),
        ("/v1/completions", merged(completion, usage), "/choices/0/text"),
        ("/v1/responses", response, "/delta"),
        ("/v1/messages", chat, "/delta/text"),
    ]
}

fn events(stream: &str) -> Vec<Value> {
    let data = stream.lines().filter_map(|line| line.strip_prefix("data:"));
    data.filter_map(|data| serde_json::from_str(data).ok()).collect()
}

fn text(stream: &str, pointer: &str) -> String {
    events(stream).iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// Sends a request, and returns once it has streamed a few events.
async fn begun(request: reqwest::RequestBuilder) -> tokio::task::JoinHandle<(String, String)> {
    let (mut reply, mut stream) = (request.send().await.unwrap(), String::new());
    while events(&stream).len() < 6 {
        stream += std::str::from_utf8(&reply.chunk().await.unwrap().unwrap()).unwrap();
    }
    tokio::spawn(
        async move { (header(&reply, "x-request-id"), stream + &reply.text().await.unwrap()) },
    )
}

/// What the engine answers when nothing disturbs it.
async fn uncut(url: &str, path: &str, body: &Value) -> String {
    direct().post(format!("{url}{path}")).json(body).send().await.unwrap().text().await.unwrap()
}

/// Starts a stream on the first of two engines, signals that engine, and returns what the client got,
/// what it would have got, and the access log's line.
async fn disturbed(
    signal: &str,
    flags: &[&str],
    path: &str,
    body: &Value,
) -> (String, String, Value) {
    let flags = [&["--step-ms", "20"], flags].concat();
    let ((first, first_url), (_second, second_url)) = (mock(&flags).await, mock(&flags).await);
    let pool = json!({"backends": [first_url, second_url], "timeouts": {"silence": "2s"}});
    let gateway = Gateway::start(&config("", json!({"pools": pool}))).await;
    let reply = begun(gateway.post("a", path, body)).await;
    first.signal(signal);
    let (reply, expected) = tokio::join!(reply, uncut(&second_url, path, body));
    let (id, stream) = reply.unwrap();
    gateway.settled().await;
    (stream, expected, gateway.logged(&id).await)
}

#[tokio::test]
async fn a_stream_whose_backend_dies_hangs_or_aborts_it_arrives_whole() {
    for (path, body, pointer) in &requests()[..3] {
        let check = async |(signal, tokens_per_chunk)| {
            let (stream, expected, line) =
                disturbed(signal, &["--tokens-per-chunk", tokens_per_chunk], path, body).await;
            assert_eq!(
                text(&stream, pointer),
                text(&expected, pointer),
                "{path} {signal}: {stream}"
            );
            let [got, wanted] = [&stream, &expected].map(|stream| events(stream).pop().unwrap());
            for count in
                ["/usage/prompt_tokens", "/usage/total_tokens", "/response/usage/input_tokens"]
            {
                assert_eq!(got.pointer(count), wanted.pointer(count), "{path} {signal}");
            }
            assert_eq!(got["id"], events(&stream)[0]["id"]);
            let logged = json!({"outcome": "ok", "continuations": 1, "output_tokens": TOKENS});
            assert_eq!(merged(line.clone(), logged), line);
        };
        join_all([("KILL", "1"), ("TERM", "3"), ("STOP", "1")].map(check)).await;
    }
}

#[tokio::test]
async fn an_engine_that_ignores_the_prefix_is_never_spliced_in() {
    let [chat, _, _, messages] = requests();
    let check = async |((path, body, pointer), flags): ((&str, Value, &str), &[&str])| {
        let (stream, expected, line) = disturbed("TERM", flags, path, &body).await;
        let (got, whole) = (text(&stream, pointer), text(&expected, pointer));
        assert!(whole.starts_with(&got) && got.len() < whole.len(), "{stream}");
        assert_eq!(events(&stream).pop().unwrap()["error"]["code"], "backend_error");
        assert_eq!(line["outcome"], "backend_error");
    };
    join_all([(chat, &["--ignore-prefill"][..]), (messages, &[])].map(check)).await;
}

#[tokio::test]
async fn a_whole_reply_that_its_engine_aborts_is_asked_of_another() {
    let ((first, first_url), (_second, second_url)) =
        (mock(&["--step-ms", "20"]).await, mock(&[]).await);
    let gateway =
        Gateway::start(&config("", json!({"pools": {"backends": [first_url, second_url]}}))).await;
    let reply = gateway.ask("a", &merged(chat(), json!({"max_tokens": TOKENS})));
    eventually("the engine to run it", async || {
        let page = direct()
            .get(format!("{first_url}/metrics"))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        let mut samples = anteroom_config::exposition::samples(&page);
        samples
            .any(|sample| sample.name == "vllm:num_requests_running" && sample.value == 1.0)
            .then_some(())
    })
    .await;
    first.signal("TERM");
    let (reply, [_, output]) = gateway.charge(reply.await.unwrap()).await;
    assert!(reply.contains(r#""finish_reason":"length""#) && output == TOKENS, "{reply}");
}

/// Fills an engine's two slots with batch work from `batch`, streamed and not, then sends interactive
/// requests through `interactive`.
async fn batch_gives_way(url: &str, batch: &Gateway, interactive: &Gateway) {
    let [(_, streaming, pointer), ..] = requests();
    let streaming = merged(streaming, json!({"max_tokens": 400}));
    let whole = merged(chat(), json!({"max_tokens": 400}));
    let send = |body| batch.post("a", CHAT, body).header("x-anteroom-class", "batch");
    let unstreamed = go(send(&whole));
    batch.reaches("in_flight", &[], 1.0).await;
    let stream = begun(send(&streaming)).await;

    let urgent =
        (0..2).map(|_| interactive.ask("b", &merged(streamed(), json!({"max_tokens": 50}))));
    for reply in join_all(urgent).await {
        assert!(reply.unwrap().text().await.unwrap().ends_with(DONE));
    }
    assert!(!stream.is_finished() && !unstreamed.is_finished());
    assert!(batch.metric("preemptions_total", &[("class", "batch")]).await >= 1.0);

    let (id, stream) = stream.await.unwrap();
    let (reply, charge) = batch.charge(unstreamed.await.unwrap()).await;
    let expected: Value = serde_json::from_str(&uncut(url, CHAT, &whole).await).unwrap();
    let reply: Value = serde_json::from_str(&reply).unwrap();
    let content = |reply: &Value| reply["choices"][0]["message"]["content"].clone();
    assert_eq!(
        [content(&reply), text(&stream, pointer).into()],
        [content(&expected), content(&expected)]
    );
    assert_eq!(json!(charge), json!([expected["usage"]["prompt_tokens"], 400]));
    assert_eq!(batch.logged(&id).await["output_tokens"], 400);
    batch.settled().await;
}

#[tokio::test]
async fn batch_gives_way_under_a_fixed_cap_and_under_pacing() {
    let check = async |cap: Value| {
        let (_mock, url) = mock(&["--step-ms", "15", "--max-num-seqs", "2"]).await;
        let gateway =
            Gateway::start(&config(&url, json!({"pools": {"max_concurrency_per_backend": cap}})))
                .await;
        batch_gives_way(&url, &gateway, &gateway).await;
    };
    join_all([json!(2), Value::Null].map(check)).await;
}

#[tokio::test]
async fn batch_on_one_gateway_gives_way_to_another_gateway() {
    let (redis, (_mock, url)) =
        (Redis::start().await, mock(&["--step-ms", "15", "--max-num-seqs", "2"]).await);
    let patch = merged(
        sharing(json!({"url": redis.url()})),
        json!({"pools": {"max_concurrency_per_backend": 2}}),
    );
    let gateways = three(&config(&url, patch)).await;
    batch_gives_way(&url, &gateways[0], &gateways[1]).await;
    redis.has_no_leases().await;
}

#[tokio::test]
async fn a_long_list_of_batch_embeddings_goes_in_parts_and_comes_back_as_one_reply() {
    let (_mock, url) = mock(&[]).await;
    let gateway = Gateway::start(&config(&url, json!({"tenants": {"class": "batch"}}))).await;
    let inputs: Vec<String> = (0..100).map(|number| format!("{number:400}")).collect();
    let body = json!({"model": "m", "input": inputs});
    let (reply, charge) =
        gateway.charge(go(gateway.post("a", "/v1/embeddings", &body)).await.unwrap()).await;
    let [reply, expected]: [Value; 2] = [reply, uncut(&url, "/v1/embeddings", &body).await]
        .map(|text| serde_json::from_str(&text).unwrap());
    assert_eq!((&reply["data"], charge), (&expected["data"], [10_000, 0]));
    assert_eq!(gateway.metric("requests_total", &[]).await, 1.0);
    gateway.settled().await;
}
