//! Requests that are malformed, too large or too slow.

use tokio::io::AsyncWriteExt;

use crate::harness::*;

#[tokio::test]
async fn a_bad_body_gets_400_naming_the_field() {
    let (mut backend, gateway) = pair(json!({})).await;
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(5000), "]".repeat(5000));
    let cases: [(&[u8], &str); 11] = [
        (br#"{"model":"m","mod\u0065l":"x"}"#, "`model` is given twice"),
        (br#"{"max_tokens":"100"}"#, "`max_tokens` must be a whole number"),
        (br#"{"n":1.5}"#, "`n` must be a whole number"),
        (br#"{"stream":1}"#, "`stream` must be true or false"),
        (br#"{"messages":"hi"}"#, "`messages` must be a list"),
        (
            br#"{"stream":true,"stream_options":{"include_usage":"no"}}"#,
            "`stream_options.include_usage`",
        ),
        (br#"{"model":"m",}"#, "at byte 13"),
        (b"{\"a\":\"\xff\"}", "not UTF-8 at byte 6"),
        (b"[]", "must be a JSON object"),
        (b"", "not valid JSON"),
        (deep.as_bytes(), "nested"),
    ];
    for (body, expected) in cases {
        let reply = gateway.post("a", CHAT, &chat()).body(body.to_vec()).send().await.unwrap();
        assert_eq!(reply.status(), 400, "{expected}");
        let text = reply.text().await.unwrap();
        assert!(text.contains(expected) && text.contains("invalid_request"), "{text}");
    }
    assert!(backend.pending().is_empty());
    gateway.settled().await;
}

#[tokio::test]
async fn oversized_bodies_and_headers_are_refused() {
    let (_backend, gateway) = pair(json!({})).await;
    assert!(gateway.raw(&head((32 << 20) + 1)).await.starts_with("HTTP/1.1 413"));
    let endless =
        futures_util::stream::repeat_with(|| Ok::<_, std::io::Error>(vec![b' '; 1 << 20]));
    let chunked = gateway
        .post("a", CHAT, &chat())
        .body(reqwest::Body::wrap_stream(futures_util::StreamExt::take(endless, 34)));
    assert_eq!(refusal(chunked).await, "413 body_too_large");
    assert!(
        gateway
            .raw(&format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(66_000)))
            .await
            .starts_with("HTTP/1.1 431")
    );
    gateway.settled().await;
}

#[tokio::test]
async fn slow_senders_are_timed_out() {
    let (_backend, gateway) =
        pair(json!({"http": {"idle_timeout": "1s", "body_timeout": "300ms"}})).await;
    assert_eq!(gateway.raw("POST /v1/chat").await, "");
    assert!(gateway.raw(&(head(100) + "{")).await.starts_with("HTTP/1.1 408"));
    gateway.reaches("connections", &[], 0.0).await;
}

#[tokio::test]
async fn bodies_share_one_memory_budget_of_which_a_tenant_gets_half() {
    let (mut backend, gateway) =
        pair(json!({"http": {"max_body_bytes": 1000, "max_buffered_bytes": 2000}})).await;
    let mut hog = tokio::net::TcpStream::connect(&gateway.address).await.unwrap();
    hog.write_all((head(1000) + &" ".repeat(990)).as_bytes()).await.unwrap();
    gateway.reaches("buffered_bytes", &[], 990.0).await;
    let refused = gateway.ask("a", &chat()).await.unwrap();
    assert!(refused.headers().contains_key("retry-after"));
    assert_eq!(error(refused).await, "429 queue_full");
    gateway.round_trip(&mut backend, "b").await;
    drop(hog);
    gateway.settled().await;
    gateway.reaches("requests_total", &[("outcome", "client_closed")], 1.0).await;
    gateway.round_trip(&mut backend, "a").await;
}

#[tokio::test]
async fn an_address_that_keeps_guessing_keys_is_slowed_and_cannot_flood_the_log() {
    let (mut backend, gateway) = pair(json!({})).await;
    let warning = "keeps sending unknown keys";
    let guesses = || (0..200).map(|_| refusal(gateway.post("wrong", CHAT, &chat())));
    let mut sent = 0.0;
    eventually("the log to drop lines", async || {
        let replies = futures_util::future::join_all(guesses()).await;
        assert!(replies.iter().all(|reply| reply == "401 invalid_api_key"));
        sent += replies.len() as f64;
        gateway.process.stderr.all().iter().any(|line| line.contains("were dropped")).then_some(())
    })
    .await;
    let line: Value =
        serde_json::from_str(&gateway.process.stderr.containing(warning).await).unwrap();
    assert_eq!(line["address"], "127.0.0.1");
    gateway.round_trip(&mut backend, "a").await;
    assert_eq!(gateway.metric("requests_total", &[("outcome", "invalid_api_key")]).await, sent);
}
