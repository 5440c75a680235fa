//! Relaying replies.

use crate::harness::*;

#[tokio::test]
async fn each_event_is_passed_on_before_the_next_exists() {
    let (mut backend, gateway) = pair(json!({})).await;
    let (stream, mut reply) = gateway.open_stream(&mut backend, "a").await;
    assert_eq!(header(&reply, "x-accel-buffering"), "no");
    for _ in 0..5 {
        stream.send(TOKEN).await;
        assert_eq!(reply.chunk().await.unwrap().unwrap(), TOKEN);
    }
}

#[tokio::test]
async fn large_bodies_arrive_intact_and_a_reply_is_not_held() {
    let (mut backend, gateway) = pair(json!({"pools": {"isolate_prefix_cache": false}})).await;
    let body = json!({"input": "é\n".repeat(500_000)});
    let reply = go(gateway.post("a", "/v1/embeddings", &body));
    let call = backend.next().await;
    assert_eq!(call.body, body.to_string());

    let before = gateway.process.memory("VmHWM");
    let whole = format!(
        r#"{{"data":[{}0],"usage":{{"prompt_tokens":77}}}}"#,
        "0.12345678,".repeat(4_000_000)
    );
    call.respond(whole.clone());
    let reply = reply.await.unwrap();
    // A client that is slow to read, so that a gateway which buffered would show it.
    pause(500).await;
    assert!(gateway.charge(reply).await == (whole, [77, 0]));
    assert!(gateway.process.memory("VmHWM") < before + (10 << 20));
}

#[tokio::test]
async fn a_client_that_stops_reading_is_timed_out_without_harm_to_its_neighbours() {
    for http in every_protocol() {
        let (mut backend, mut gateway) = pair(json!({"http": {"write_timeout": "500ms"}})).await;
        gateway.http = http;
        let (neighbour, mut read) = gateway.open_stream(&mut backend, "b").await;
        let (stream, _unread) = gateway.open_stream(&mut backend, "a").await;
        let (comment, mut sent) = (format!(":{}\n\n", "x".repeat(60_000)), 0);
        while stream.send(comment.clone()).await {
            sent += comment.len();
            assert!(sent < 100 << 20, "nothing pushed back");
        }
        gateway.reaches("requests_total", &[("outcome", "client_timeout")], 1.0).await;
        neighbour.send(TOKEN).await;
        assert_eq!(read.chunk().await.unwrap().unwrap(), TOKEN);
    }
}

#[tokio::test]
async fn a_stream_that_its_backend_cuts_or_abandons_ends_with_an_error_event() {
    let (mut backend, gateway) = pair(json!({"pools": {"timeouts": {"silence": "1s"}}})).await;
    let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
    stream.send("data: {\"half").await;
    stream.crash().await;
    let last: Value =
        serde_json::from_str(reply.text().await.unwrap().strip_prefix("data: ").unwrap()).unwrap();
    assert_eq!(last["error"]["code"], "backend_error");

    let reply = go(gateway.post("a", "/v1/messages", &streamed()));
    let stream = backend.next().await.stream();
    let text = reply.await.unwrap().text().await.unwrap();
    assert!(text.starts_with("event: error\ndata: ") && text.contains("backend_timeout"), "{text}");
    stream.cancelled().await;
    gateway.settled().await;
}

#[tokio::test]
async fn a_whole_reply_that_is_cut_does_not_look_complete() {
    let (mut backend, gateway) = pair(json!({})).await;
    let reply = gateway.ask("a", &chat());
    let stream = backend.next().await.stream_as("application/json");
    stream.send("{\"choices\":").await;
    let reply = reply.await.unwrap();
    stream.crash().await;
    assert!(reply.text().await.is_err());
    gateway.settled().await;
}
