//! Waiting for a backend.

use futures_util::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn only_the_end_of_a_stream_frees_its_slot() {
    let (mut backend, gateway) = pair(one_slot(json!({}))).await;
    let (stream, _reply) = gateway.open_stream(&mut backend, "a").await;
    let second =
        gateway.queue(gateway.post("b", CHAT, &chat()).header("x-anteroom-class", "batch")).await;
    // The wait itself is under test: the header must report it.
    pause(7000).await;
    assert!(backend.pending().is_empty());
    stream.finish().await;
    backend.next().await.ok();
    assert!(header(&second.await.unwrap(), "x-anteroom-queue-ms").parse::<u64>().unwrap() >= 7000);
}

#[tokio::test]
async fn retry_after_is_the_time_until_a_slot_frees() {
    let (_mock, url) = mock(&["--step-ms", "100"]).await;
    let gateway = Gateway::start(&config(&url, one_slot(json!({"max_queue": 0})))).await;
    let mut running =
        gateway.ask("a", &merged(streamed(), json!({"max_tokens": 30}))).await.unwrap();
    let mut text = String::new();
    while text.matches("\n\n").count() <= 10 {
        text += std::str::from_utf8(&running.chunk().await.unwrap().unwrap()).unwrap();
    }
    let told: u64 =
        header(&gateway.ask("b", &chat()).await.unwrap(), "retry-after-ms").parse().unwrap();
    assert!((1000..3000).contains(&told), "{told}");
}

#[tokio::test]
async fn a_newcomer_is_not_behind_another_tenant_s_backlog() {
    let (mut backend, gateway) = pair(merged(
        one_slot(json!({})),
        json!({"classes": [{"name": "only", "queue_timeout": "1m"}]}),
    ))
    .await;
    let (stream, _reply) = gateway.open_stream(&mut backend, "a").await;
    let _flood: Vec<_> = (0..100).map(|_| gateway.ask("a", &chat())).collect();
    gateway.reaches("queue_depth", &[], 100.0).await;
    let _quiet =
        gateway.queue(gateway.post("b", CHAT, &merged(chat(), json!({"user": "b"})))).await;
    stream.finish().await;
    assert_eq!(backend.next().await.json()["user"], "b");
}

#[tokio::test]
async fn expired_waiters_leave_nothing_behind() {
    let (mut backend, gateway) = pair(merged(
        one_slot(json!({})),
        json!({"classes": [{"name": "only", "queue_timeout": "500ms"}]}),
    ))
    .await;
    let mut first = gateway.ask("a", &chat());
    let held = backend.next().await;
    let refusals = join_all((0..100).map(|_| refusal(gateway.post("a", CHAT, &chat())))).await;
    assert!(refusals.iter().all(|refusal| refusal == "429 queue_timeout"), "{refusals:?}");
    held.ok();
    (&mut first).await.unwrap();
    gateway.settled().await;
    assert_eq!(header(&gateway.round_trip(&mut backend, "a").await, "x-anteroom-queue-ms"), "0");
    assert!(backend.pending().is_empty());
}

#[tokio::test]
async fn frozen_engine_metrics_do_not_open_the_gate() {
    let mut backend = Backend::start().await;
    *backend.metrics.lock().unwrap() =
        "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0\n"
            .into();
    let patch =
        json!({"pools": {"max_concurrency_per_backend": null}, "tenants": {"class": "batch"}});
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    // Like vLLM, the backend opens every stream at once, but it runs only four. Those come one
    // by one, since requests that are sent together can reach it in any order.
    let (mut flood, mut streams) = (Vec::new(), Vec::new());
    for number in 0..4 {
        flood.push(gateway.ask("a", &streamed()));
        streams.push(backend.next().await.stream());
        streams[number].send(TOKEN).await;
    }
    for _ in 0..100 {
        flood.extend((flood.len()..200).take(10).map(|_| gateway.ask("a", &streamed())));
        streams.extend(backend.pending().into_iter().map(Call::stream));
        join_all(streams.iter().take(4).map(|stream| stream.send(TOKEN))).await;
        pause(20).await;
    }
    gateway.reaches("active_requests", &[], 200.0).await;
    assert!((4..=12).contains(&streams.len()), "{}", streams.len());
    assert!(gateway.waiting().await >= 188.0);
}

#[tokio::test]
async fn a_full_queue_refuses_a_large_body_from_its_headers() {
    let (mut backend, gateway) = pair(one_slot(json!({"max_queue": 1}))).await;
    let _held = gateway.open_stream(&mut backend, "a").await;
    let _waiting = gateway.queue(gateway.post("a", CHAT, &chat())).await;
    assert!(gateway.raw(&head(5_000_000)).await.starts_with("HTTP/1.1 429"));
    // A client that sends it all regardless still gets to read the answer.
    assert_eq!(
        refusal(gateway.post("a", CHAT, &json!(null)).body(vec![b'!'; 20_000_000])).await,
        "429 queue_full"
    );
}

#[tokio::test]
async fn a_header_may_lower_the_class_but_not_raise_it() {
    let (mut backend, gateway) = pair(one_slot(json!({}))).await;
    let (stream, _reply) = gateway.open_stream(&mut backend, "a").await;
    let mut replies = Vec::new();
    for class in ["batch", "standard", "interactive"] {
        let request = gateway.post("a", CHAT, &merged(chat(), json!({"user": class})));
        replies.push(gateway.queue(request.header("x-anteroom-class", class)).await);
    }
    assert_eq!(gateway.metric("queue_depth", &[("class", "standard")]).await, 2.0);
    assert_eq!(
        refusal(gateway.post("a", CHAT, &chat()).header("x-anteroom-class", "gold")).await,
        "400 invalid_request"
    );
    stream.finish().await;
    assert_eq!(backend.next().await.json()["user"], "standard");
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_costs_nothing_and_is_never_sent() {
    let (mut backend, gateway) =
        pair(merged(one_slot(json!({})), limits(json!({"requests_per_minute": 1})))).await;
    let (stream, _reply) = gateway.open_stream(&mut backend, "b").await;
    gateway.queue(gateway.post("a", CHAT, &chat())).await.abort();
    gateway.reaches("queue_depth", &[], 0.0).await;
    stream.finish().await;
    gateway.settled().await;
    assert!(backend.pending().is_empty());
    gateway.round_trip(&mut backend, "a").await;
}

#[tokio::test]
async fn signals_count_first_attempts_and_not_a_tenant_s_own_refusals() {
    let (mut backend, gateway) =
        pair(merged(one_slot(json!({"max_queue": 0})), limits(json!({"requests_per_minute": 1}))))
            .await;
    let _held = gateway.open_stream(&mut backend, "a").await;
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "429 rate_limit_requests");
    for retries in 0..3 {
        assert_eq!(
            refusal(gateway.post("b", CHAT, &chat()).header("x-stainless-retry-count", retries))
                .await,
            "429 queue_full"
        );
    }
    let signals: anteroom_admission::Signals =
        gateway.admin("/signals").await.json().await.unwrap();
    let totals = &signals.pools[0].classes[1].totals;
    assert_eq!((totals.offered_requests, totals.refused_requests, totals.ttft.count()), (2, 1, 1));
    assert_eq!(signals.pools[0].backends[0].in_flight, 1);
    assert_eq!(gateway.metric("ttft_seconds_bucket", &[("le", "+Inf")]).await, 1.0);
}
