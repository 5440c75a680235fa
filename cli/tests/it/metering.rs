//! What each request is charged.

use futures_util::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn every_vllm_route_is_charged_streamed_or_not() {
    let (_mock, url) = mock(&["--step-ms", "1"]).await;
    let gateway = Gateway::start(&config(&url, json!({}))).await;
    let text = "four".repeat(100);
    let messages = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 7});
    let routes = [
        (CHAT, messages.clone(), 7),
        ("/v1/messages", messages, 7),
        ("/v1/completions", json!({"prompt": text, "max_tokens": 7, "n": 2}), 14),
        ("/v1/responses", json!({"input": text, "max_output_tokens": 7}), 7),
        ("/v1/embeddings", json!({"input": text}), 0),
        ("/v1/rerank", json!({"query": "", "documents": [text]}), 0),
    ];
    for (path, body, output) in routes {
        for stream in [false, true] {
            let reply =
                go(gateway.post("a", path, &merged(body.clone(), json!({"stream": stream}))))
                    .await
                    .unwrap();
            assert_eq!(gateway.charge(reply).await.1, [100, output], "{path}, streamed: {stream}");
        }
    }
    assert_eq!(
        gateway.metric("tokens_total", &[("tenant", "a"), ("kind", "prompt")]).await,
        1200.0
    );
}

#[tokio::test]
async fn tgi_s_own_routes_are_charged() {
    let (mut backend, gateway) = pair(json!({})).await;
    assert_eq!(
        refusal(gateway.post("a", "/generate", &json!({"text": ["a", "b"]}))).await,
        "400 invalid_request"
    );
    let body = json!({"inputs": "Hello", "parameters": {"max_new_tokens": 20}});
    let reply = go(gateway.post("a", "/generate", &body));
    backend.next().await.respond((
        [("x-prompt-tokens", "5"), ("x-generated-tokens", "9")],
        r#"{"generated_text":"hi"}"#,
    ));
    assert_eq!(gateway.charge(reply.await.unwrap()).await.1, [5, 9]);

    let reply = go(gateway.post("a", "/generate_stream", &body));
    let call = backend.next().await;
    assert_eq!(call.json()["parameters"], json!({"max_new_tokens": 20, "details": true}));
    let last = |details| {
        format!(
            "data:{{\"token\":{{\"text\":\"hi\"}},\"generated_text\":\"hi\",\"details\":{details}}}\n\n"
        )
    };
    call.stream().send(last(r#"{"generated_tokens":9,"input_length":5}"#)).await;
    assert_eq!(gateway.charge(reply.await.unwrap()).await, (last("null"), [5, 9]));
}

#[tokio::test]
async fn pooling_and_tei_routes_are_charged_wherever_they_give_their_usage() {
    let (mut backend, gateway) = pair(json!({})).await;
    let usage = r#"{"usage":{"prompt_tokens":7}}"#;
    let routes = [
        ("/score /v1/score /classify /pooling", ("x-engine", "e"), usage, 7),
        ("/pooling /v1/embeddings", ("metadata", usage), "bytes", 7),
        ("/v2/embed", ("x-engine", "e"), r#"{"meta":{"billed_units":{"input_tokens":7}}}"#, 7),
        (
            "/ /embed /embed_all /embed_sparse /predict /similarity /rerank",
            ("x-compute-tokens", "7"),
            "[[0.5]]",
            7,
        ),
        ("/tokenize", ("x-engine", "e"), r#"{"count":3,"tokens":[1,2,3]}"#, 3),
        ("/v1/messages/count_tokens", ("x-engine", "e"), r#"{"input_tokens":7}"#, 0),
    ];
    for (paths, header, body, prompt) in routes {
        for path in paths.split(' ') {
            let reply = go(gateway.post("a", path, &json!({"inputs": "text"})));
            let call = backend.next().await;
            assert_eq!(call.path, path);
            let kind =
                if body == "bytes" { "application/octet-stream" } else { "application/json" };
            call.respond(([header, ("content-type", kind)], body));
            assert_eq!(
                gateway.charge(reply.await.unwrap()).await,
                (body.to_owned(), [prompt, 0]),
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn counting_tokens_waits_for_no_slot_and_is_rate_limited() {
    let (mut backend, gateway) =
        pair(merged(one_slot(json!({})), limits(json!({"requests_per_minute": 1})))).await;
    let _full = gateway.open_stream(&mut backend, "b").await;
    let count = || gateway.post("a", "/v1/messages/count_tokens", &chat());
    let reply = go(count());
    backend.next().await.answer(200, json!({"input_tokens": 5}));
    assert_eq!(reply.await.unwrap().status(), 200);
    assert_eq!(refusal(count()).await, "429 rate_limit_requests");
}

#[tokio::test]
async fn a_transcription_is_routed_by_its_form_and_charged_by_the_second() {
    let (mut backend, gateway) =
        pair(json!({"models": [{"name": "whisper-1", "targets": [{"model": "m"}]}]})).await;
    let part = |name: &str, rest: &str| {
        format!("--b\r\ncontent-disposition: form-data; name=\"{name}\"{rest}\r\n")
    };
    let file = part("file", "; filename=\"a.mp3\"\r\n\r\n\0sound\r\n-");
    let upload = |fields: &[String]| {
        let request = gateway
            .http
            .post(format!("http://{}/v1/audio/transcriptions", gateway.address))
            .bearer_auth("sk-a");
        request
            .header("content-type", "multipart/form-data; boundary=b")
            .body([&file, &fields.concat(), "--b--\r\n"].concat())
    };
    let reply = go(upload(&[part("model", "\r\n\r\nwhisper-1"), part("priority", "\r\n\r\n-9")]));
    let call = backend.next().await;
    assert_eq!(call.headers["content-type"], "multipart/form-data; boundary=b");
    assert_eq!(call.body, [&file, &part("model", "\r\n\r\nm"), "--b--\r\n"].concat());
    call.answer(200, json!({"text": "12345678", "usage": {"type": "duration", "seconds": 3}}));
    assert_eq!(gateway.charge(reply.await.unwrap()).await.1, [150, 2]);

    let reply = go(upload(&[part("x", "; name=\"model\"\r\n\r\nsecret")]));
    let call = backend.next().await;
    assert_eq!(call.body, [&file, &part("x", "\r\n\r\nsecret"), "--b--\r\n"].concat());
    call.ok();
    reply.await.unwrap();

    let reply = go(upload(&[part("stream", "\r\n\r\nTrue")]));
    let call = backend.next().await;
    assert!(String::from_utf8_lossy(&call.body).contains("stream_include_usage"));
    call.stream().send([TOKEN, USAGE, DONE].concat()).await;
    assert_eq!(gateway.charge(reply.await.unwrap()).await, ([TOKEN, DONE].concat(), [37, 16]));
    assert_eq!(
        refusal(upload(&[part("vllm_xargs", "\r\n\r\n{\"a\":1}")])).await,
        "400 invalid_request"
    );
    assert_eq!(
        refusal(gateway.post("a", "/v1/audio/transcriptions", &chat())).await,
        "400 invalid_request"
    );
}

#[tokio::test]
async fn a_prompt_is_held_to_its_limit_by_its_text_wherever_and_however_that_is_written() {
    let (mut backend, gateway) = pair(limits(json!({"tokens_per_minute": 3000}))).await;
    let hidden = merged(chat(), json!({"chat_template_kwargs": {"note": "word ".repeat(4000)}}));
    assert_eq!(refusal(gateway.post("a", CHAT, &hidden)).await, "429 request_exceeds_limit");
    let call = json!([{"type": "tool_use", "input": {"file_data": "字".repeat(8000)}}]);
    let disguised = merged(chat(), json!({"messages": {"content": call}}));
    assert_eq!(
        refusal(gateway.post("a", "/v1/messages", &disguised)).await,
        "429 request_exceeds_limit"
    );
    let escaped = chat().to_string().replace("private", &r"\u044f".repeat(4000));
    let reply = go(gateway.post("a", CHAT, &chat()).body(escaped));
    backend.next().await.ok();
    assert_eq!(reply.await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_stream_that_ends_with_a_choice_unfinished_is_an_error_and_free() {
    let (mut backend, gateway) = pair(json!({})).await;
    let reply = gateway.ask("a", &merged(streamed(), json!({"n": 2})));
    backend
        .next()
        .await
        .stream()
        .send([TOKEN, "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n"].concat())
        .await;
    let (text, charge) = gateway.charge(reply.await.unwrap()).await;
    assert!(
        text.starts_with(TOKEN) && text.contains("backend_error") && charge == [0, 0],
        "{text}"
    );
}

#[tokio::test]
async fn an_answer_that_is_garbled_or_ends_in_error_is_an_error_and_free() {
    let (mut backend, gateway) = pair(json!({"pools": {"continue_streams": false}})).await;
    for body in [
        "",
        "<html>",
        r#"{"choices":[{"message":{"content":"ha"#,
        r#"{"choices":[{"finish_reason":"error"}]}"#,
    ] {
        let reply = gateway.ask("a", &chat());
        backend.next().await.respond(body);
        let reply = reply.await.unwrap();
        assert_eq!(
            (reply.status().as_u16(), gateway.charge(reply).await.1),
            (502, [0, 0]),
            "{body}"
        );
    }
    let reply = go(gateway.post("a", "/v1/messages", &streamed()));
    let text = json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ha"}});
    backend
        .next()
        .await
        .stream()
        .send(format!("event: content_block_delta\ndata: {text}\n\n{DONE}"))
        .await;
    let (stream, charge) = gateway.charge(reply.await.unwrap()).await;
    assert!(stream.contains("event: error") && charge == [0, 0], "{stream}");
}

#[tokio::test]
async fn a_stream_split_anywhere_gives_the_same_bytes_and_charge() {
    let (backend, gateway) = pair(json!({"tenants": {"class": "batch"}})).await;
    let events =
        |newline: &str, usage| [TOKEN, ": ping\n\n", usage, DONE].concat().replace('\n', newline);
    backend.automate(move |call| async move {
        let script = call.json();
        let (whole, at) = (
            events(script["newline"].as_str().unwrap(), USAGE),
            script["at"].as_u64().unwrap() as usize,
        );
        let stream = call.stream();
        stream.send(whole[..at].to_owned()).await;
        pause(20).await;
        stream.send(whole[at..].to_owned()).await;
    });
    for newline in ["\n", "\r\n"] {
        let split = async |at: usize| {
            let reply = gateway
                .ask("a", &merged(streamed(), json!({"newline": newline, "at": at})))
                .await
                .unwrap();
            assert_eq!(
                gateway.charge(reply).await,
                (events(newline, ""), [37, 16]),
                "split at {at}"
            );
        };
        join_all((0..=events(newline, USAGE).len()).map(split)).await;
    }
}

#[tokio::test]
async fn usage_is_always_asked_for_and_shown_only_to_those_who_asked() {
    let (mut backend, gateway) = pair(json!({})).await;
    let options = [
        json!({}),
        json!({"stream_options": null}),
        json!({"stream_options": {"include_usage": false}}),
    ];
    let asked = (json!({"stream_options": {"include_usage": true}}), USAGE);
    for (options, shown) in options.map(|options| (options, "")).into_iter().chain([asked]) {
        let reply = gateway.ask("a", &merged(streamed(), options));
        let call = backend.next().await;
        assert_eq!(call.json()["stream_options"], json!({"include_usage": true}));
        call.stream().send([TOKEN, USAGE, DONE].concat()).await;
        assert_eq!(
            gateway.charge(reply.await.unwrap()).await,
            ([TOKEN, shown, DONE].concat(), [37, 16])
        );
    }
}

#[tokio::test]
async fn leaving_before_the_usage_does_not_dodge_the_charge() {
    let (mut backend, gateway) = pair(json!({})).await;
    let (stream, mut reply) = gateway.open_stream(&mut backend, "a").await;
    stream.send(TOKEN.repeat(9)).await;
    reply.chunk().await.unwrap();
    let id = header(&reply, "x-request-id");
    drop(reply);
    let line = gateway.logged(&id).await;
    assert_eq!(
        (&line["outcome"], &line["prompt_tokens"], &line["output_tokens"]),
        (&json!("client_closed"), &json!(5), &json!(10))
    );

    let unstreamed = gateway.ask("b", &chat());
    let mut call = backend.next().await;
    // Unseen output is charged by the time taken.
    pause(1000).await;
    unstreamed.abort();
    call.cancelled().await;
    gateway.reaches("tokens_total", &[("tenant", "b"), ("kind", "output")], 16.0).await;
}

#[tokio::test]
async fn one_key_s_requests_are_each_counted_under_their_own_labels() {
    let (mut backend, gateway) = pair(json!({})).await;
    let requests =
        [("standard", 200), ("standard", 200), ("batch", 200), ("batch", 400), ("standard", 200)];
    for (class, status) in requests {
        let reply = go(gateway.post("a", CHAT, &chat()).header("x-anteroom-class", class));
        backend.next().await.answer(status, json!({}));
        reply.await.unwrap().bytes().await.unwrap();
    }
    for (class, outcome, count) in
        [("standard", "ok", 3.0), ("batch", "ok", 1.0), ("batch", "backend_rejected", 1.0)]
    {
        gateway.reaches("requests_total", &[("class", class), ("outcome", outcome)], count).await;
    }
    gateway.reaches("request_duration_seconds_count", &[("class", "batch")], 2.0).await;
}

#[tokio::test]
async fn a_backend_s_own_4xx_passes_unchanged_and_costs_no_tokens() {
    let (mut backend, gateway) = pair(json!({})).await;
    let (reply, said) =
        (gateway.ask("a", &streamed()), json!({"error": {"message": "too long", "code": 400}}));
    backend.next().await.answer(400, said.clone());
    assert_eq!(gateway.charge(reply.await.unwrap()).await, (said.to_string(), [0, 0]));
}
