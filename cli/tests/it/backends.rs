//! Several backends, their health, and retries.

use crate::harness::*;

async fn two(pool: Value) -> (Backend, Backend, Gateway) {
    let (first, second) = (Backend::start().await, Backend::start().await);
    let pool =
        merged(json!({"backends": [first.url, second.url], "health": {"interval": "50ms"}}), pool);
    let gateway = Gateway::start(&config("", json!({"pools": pool}))).await;
    (first, second, gateway)
}

#[tokio::test]
async fn the_least_loaded_backend_goes_first() {
    let (mut first, mut second, gateway) = two(json!({})).await;
    let _held = gateway.open_stream(&mut first, "a").await;
    for _ in 0..3 {
        gateway.round_trip(&mut second, "a").await;
    }
}

#[tokio::test]
async fn a_long_prompt_returns_to_the_backend_that_has_its_prefix() {
    let (mut first, mut second, gateway) = two(json!({})).await;
    let turn = |more: &str| {
        merged(chat(), json!({"messages": [{"content": "history ".repeat(5000) + more}]}))
    };
    let (stream, reply) = gateway.open_stream(&mut first, "a").await;
    let _held = gateway.open_stream(&mut second, "a").await;
    drop(reply);
    stream.cancelled().await;
    gateway.reaches("in_flight", &[], 1.0).await;
    let _opening = gateway.ask("a", &turn("one"));
    let _running = first.next().await;
    let _another = gateway.ask("a", &chat());
    let _also_running = first.next().await;
    let _following = gateway.ask("a", &turn("one two"));
    assert_eq!(first.next().await.json()["messages"], turn("one two")["messages"]);
}

#[tokio::test]
async fn work_that_a_backend_refused_goes_elsewhere_and_work_that_it_took_does_not() {
    let (mut first, mut second, gateway) = two(json!({})).await;
    let reply = gateway.ask("a", &chat());
    first.next().await.answer(500, json!({"error": "boom"}));
    assert!(reply.await.unwrap().text().await.unwrap().contains("boom"));
    assert!(second.pending().is_empty());

    let reply = gateway.ask("a", &chat());
    first.next().await.answer(503, json!({}));
    second.next().await.ok();
    assert_eq!(gateway.charge(reply.await.unwrap()).await.1, [37, 16]);
    gateway.settled().await;
}

#[tokio::test]
async fn an_engine_that_keeps_refusing_becomes_our_429() {
    let (backend, gateway) = pair(json!({})).await;
    backend.automate(async |call| call.answer(429, json!({"error_type": "overloaded"})));
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "429 overloaded");
    gateway.settled().await;
}

#[tokio::test]
async fn an_overload_inside_a_stream_slows_the_pace() {
    let (mut backend, gateway) =
        pair(json!({"pools": {"max_concurrency_per_backend": null}})).await;
    let mut held = Vec::new();
    for _ in 0..2 {
        held.push(gateway.open_stream(&mut backend, "a").await);
    }
    let refused = gateway.ask("a", &streamed());
    backend
        .next()
        .await
        .stream()
        .send(
            "data: {\"error\":{\"message\":\"Model is overloaded\",\"http_status_code\":422}}\n\n",
        )
        .await;
    assert_eq!(gateway.charge(refused.await.unwrap()).await.1, [0, 0]);
    assert_eq!(gateway.metric("backend_concurrency_limit", &[]).await, 2.0);
}

#[tokio::test]
async fn an_unhealthy_backend_is_left_out_until_it_recovers() {
    let (mut first, mut second, gateway) = two(json!({})).await;
    *first.health.lock().unwrap() = 503;
    gateway.reaches("backend_up", &[], 1.0).await;
    gateway.round_trip(&mut second, "a").await;
    *second.health.lock().unwrap() = 503;
    gateway.reaches("backend_up", &[], 0.0).await;
    let refused = gateway.ask("a", &chat()).await.unwrap();
    assert!(refused.headers().contains_key("retry-after"));
    assert_eq!(error(refused).await, "503 no_backend");
    assert_eq!(gateway.admin("/readyz").await.status(), 200);
    *first.health.lock().unwrap() = 200;
    gateway.reaches("backend_up", &[], 1.0).await;
    gateway.round_trip(&mut first, "a").await;
}

#[tokio::test]
async fn a_dead_backend_fails_fast_and_serves_the_moment_that_it_is_back() {
    let address = free_address();
    let gateway = Gateway::start(&config(
        &format!("http://{address}"),
        json!({"pools": {"health": {"interval": "1h"}}}),
    ))
    .await;
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "503 no_backend");
    gateway.round_trip(&mut Backend::at(&address).await, "a").await;
}

#[tokio::test]
async fn a_backend_that_dies_between_probes_costs_no_request() {
    let ((mut dying, url), mut other) = (mock(&[]).await, Backend::start().await);
    let gateway = Gateway::start(&config(
        "",
        json!({"pools": {"backends": [url, other.url], "health": {"interval": "1h"}}}),
    ))
    .await;
    assert_eq!(gateway.ask("a", &chat()).await.unwrap().status(), 200);
    gateway.settled().await;
    dying.signal("KILL");
    dying.exit().await;
    gateway.round_trip(&mut other, "a").await;
}

/// The inner gateway plays the TLS backend.
#[tokio::test]
async fn tls_works_in_and_out_with_both_http_versions() {
    let folder = tempfile::tempdir().unwrap();
    let (cert, key) = certificate(folder.path());
    let tls = json!({"tls": {"cert": cert, "key": key}});
    let (mut backend, inner) = pair(merged(tls.clone(), json!({"anonymous": true}))).await;
    let outer = Gateway::start(&config(
        &format!("https://{}", inner.address),
        merged(tls, json!({"pools": {"ca_file": cert}})),
    ))
    .await;
    for version in [reqwest::Version::HTTP_11, reqwest::Version::HTTP_2] {
        let trusting = trusting(&cert);
        let client =
            if version == reqwest::Version::HTTP_11 { trusting.http1_only() } else { trusting }
                .build()
                .unwrap();
        let reply = go(client
            .post(format!("https://{}{CHAT}", outer.address))
            .bearer_auth("sk-a")
            .json(&streamed()));
        backend.next().await.stream().finish().await;
        let reply = reply.await.unwrap();
        assert_eq!((reply.version(), reply.text().await.unwrap().as_str()), (version, DONE));
    }
}
