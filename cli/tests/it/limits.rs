//! Buckets and concurrency caps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn closing_a_stream_frees_the_slot_and_cancels_the_work_on_every_route() {
    let (mut backend, gateway) = pair(limits(json!({"max_concurrency": 1}))).await;
    for path in [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/generate_stream"] {
        let reply = go(gateway.post("a", path, &streamed()));
        let stream = backend.next().await.stream();
        stream.send(TOKEN).await;
        let mut reply = reply.await.unwrap();
        reply.chunk().await.unwrap();
        drop(reply);
        stream.cancelled().await;
    }
    gateway.round_trip(&mut backend, "a").await;
    gateway.settled().await;
    assert_eq!(gateway.metric("requests_total", &[("outcome", "client_closed")]).await, 5.0);
}

#[tokio::test]
async fn failures_and_timeouts_leak_no_slot() {
    let patch = merged(
        limits(json!({"max_concurrency": 2})),
        json!({"pools": {"timeouts": {"response": "1s"}}}),
    );
    let (mut backend, gateway) = pair(patch).await;
    for _ in 0..2 {
        let reply = gateway.ask("a", &chat());
        backend.next().await.answer(500, json!({"error": {"message": "out of memory"}}));
        assert_eq!(error(reply.await.unwrap()).await, "502 backend_error");
        let reply = gateway.ask("a", &chat());
        backend.next().await.cancelled().await;
        assert_eq!(error(reply.await.unwrap()).await, "504 backend_timeout");
    }
    gateway.round_trip(&mut backend, "a").await;
    gateway.settled().await;
}

#[tokio::test]
async fn simultaneous_requests_cannot_share_one_balance() {
    let (mut backend, gateway) = pair(limits(json!({"tokens_per_minute": 100}))).await;
    let replies: Vec<_> =
        (0..5).map(|_| gateway.ask("a", &merged(chat(), json!({"max_tokens": 55})))).collect();
    gateway.reaches("requests_total", &[("outcome", "rate_limit_tokens")], 4.0).await;
    backend.next().await.ok();
    assert_eq!(
        join_all(replies)
            .await
            .into_iter()
            .filter(|reply| reply.as_ref().unwrap().status() == 200)
            .count(),
        1
    );
}

/// Has the backend answer by itself, and returns the most requests that it has held at once.
pub fn watch_concurrency(backend: Backend) -> Arc<AtomicUsize> {
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let result = most.clone();
    backend.automate(move |call| {
        let (now, most) = (now.clone(), most.clone());
        async move {
            most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
            pause(20).await;
            now.fetch_sub(1, SeqCst);
            call.ok();
        }
    });
    result
}

/// 200 clients that each send three requests in turn, spread over the gateways.
pub async fn loop_clients(gateways: &[Gateway]) {
    let client = async |number: usize| {
        for _ in 0..3 {
            let request = gateways[number % gateways.len()]
                .post("a", CHAT, &chat())
                .header("x-anteroom-class", "batch");
            let reply = request.send().await.unwrap();
            assert_eq!(reply.status(), 200, "{:?}", reply.text().await);
        }
    };
    join_all((0..200).map(client)).await;
}

#[tokio::test]
async fn the_backend_never_sees_more_than_the_key_s_cap() {
    let (backend, gateway) = pair(limits(json!({"max_concurrency": 5}))).await;
    let most = watch_concurrency(backend);
    loop_clients(std::slice::from_ref(&gateway)).await;
    assert_eq!(most.load(SeqCst), 5);
    gateway.settled().await;
}

#[tokio::test]
async fn a_key_at_its_cap_blocks_nobody_and_is_told_why() {
    let (mut backend, gateway) = pair(limits(json!({"max_concurrency": 1}))).await;
    let _held = gateway.open_stream(&mut backend, "a").await;
    let _waiting = gateway.queue(gateway.post("a", CHAT, &chat())).await;
    gateway.round_trip(&mut backend, "b").await;
    let hurried = gateway.post("a", CHAT, &chat()).header("x-anteroom-queue-timeout-ms", "50");
    assert_eq!(refusal(hurried).await, "429 rate_limit_concurrency");
}

#[tokio::test]
async fn refusals_say_when_to_return_or_not_to() {
    let (mut backend, gateway) = pair(limits(
        json!({"requests_per_minute": 2, "burst_requests": 1, "tokens_per_minute": 1000}),
    ))
    .await;
    let huge = merged(chat(), json!({"messages": [{"content": "word ".repeat(2000)}]}));
    let never = gateway.ask("a", &huge).await.unwrap();
    assert_eq!(header(&never, "x-should-retry"), "false");
    assert_eq!(error(never).await, "429 request_exceeds_limit");

    let served = gateway.round_trip(&mut backend, "a").await;
    let quota = ["limit-requests", "remaining-requests", "limit-tokens"]
        .map(|name| header(&served, &format!("x-ratelimit-{name}")));
    assert_eq!(quota, ["2", "0", "1000"]);
    let refused = gateway.ask("a", &chat()).await.unwrap();
    let millis: u64 = header(&refused, "retry-after-ms").parse().unwrap();
    assert!(
        (20_000..=30_000).contains(&millis) && !refused.headers().contains_key("x-should-retry")
    );
    assert_eq!(header(&refused, "retry-after"), millis.div_ceil(1000).to_string());
    assert_eq!(error(refused).await, "429 rate_limit_requests");
}

#[tokio::test]
async fn dry_run_records_what_it_would_refuse_but_still_checks_keys() {
    let patch = merged(
        merged(one_slot(json!({})), limits(json!({"requests_per_minute": 1}))),
        json!({"mode": "dry-run"}),
    );
    let (mut backend, gateway) = pair(patch).await;
    let _held = gateway.open_stream(&mut backend, "a").await;
    assert_eq!(
        header(&gateway.round_trip(&mut backend, "a").await, "x-anteroom-dry-run"),
        "rate_limit_requests"
    );
    assert_eq!(
        header(&gateway.round_trip(&mut backend, "b").await, "x-anteroom-dry-run"),
        "queued"
    );
    gateway.reaches("dry_run_requests_total", &[], 2.0).await;
    assert_eq!(refusal(gateway.post("nobody", CHAT, &chat())).await, "401 invalid_api_key");
}

const BURST: f64 = 30_000.0;

/// Runs `test` on one gateway and on three, each in front of a simulated engine, with a limit on the tenant `a`.
async fn with_token_limit(limit: Value, test: impl AsyncFn(&[Gateway])) {
    let (redis, (_mock, url)) = (
        Redis::start().await,
        mock(&["--step-ms", "10", "--sequence-us", "1", "--tokens-per-chunk", "4"]).await,
    );
    let patch =
        json!({"tenants": {"limits": limit}, "pools": {"max_concurrency_per_backend": 1000}});
    let shared = merged(patch.clone(), sharing(json!({"url": redis.url()})));
    let (one, three) =
        ([Gateway::start(&config(&url, patch)).await], three(&config(&url, shared)).await);
    tokio::join!(test(&one), test(&three));
}

/// Sends these at once, and checks that each ends whole or with a clear error, and that the tenant is
/// charged at most twice its burst plus the refill. Returns how many were whole.
async fn within_twice_the_burst(gateways: &[Gateway], burst: f64, bodies: Vec<Value>) -> usize {
    let began = std::time::Instant::now();
    let send = async |(at, body): (usize, Value)| {
        let gateway = &gateways[at % gateways.len()];
        let (text, [prompt, output]) = gateway.charge(gateway.ask("a", &body).await.unwrap()).await;
        let is_whole = !text.contains("rate_limit_tokens");
        assert!(!is_whole || text.contains(r#""finish_reason":"length""#), "{text}");
        (usize::from(is_whole), (prompt + output) as f64)
    };
    let ends = join_all(bodies.into_iter().enumerate().map(send)).await;
    let (charged, refill) =
        (ends.iter().map(|end| end.1).sum::<f64>(), burst * began.elapsed().as_secs_f64() / 60.0);
    assert!(charged <= 2.0 * burst + refill, "{charged} on {} gateways", gateways.len());
    ends.iter().map(|end| end.0).sum()
}

#[tokio::test]
async fn short_replies_do_not_earn_a_flood_of_long_ones() {
    let burst = BURST / 5.0;
    with_token_limit(json!({"tokens_per_minute": burst as u64}), async |gateways| {
        for gateway in gateways.iter().cycle().take(12) {
            gateway
                .charge(gateway.ask("a", &merged(chat(), json!({"max_tokens": 1}))).await.unwrap())
                .await;
        }
        let long = merged(streamed(), json!({"max_tokens": 390}));
        let whole = within_twice_the_burst(gateways, burst, vec![long; 200]).await;
        assert!(whole >= 14, "{whole}");
    })
    .await;
}

#[tokio::test]
async fn one_request_for_many_sequences_is_stopped_at_the_limit_streamed_or_not() {
    for stream in [true, false] {
        with_token_limit(json!({"tokens_per_minute": BURST as u64}), async |gateways| {
            let many = merged(chat(), json!({"n": 128, "max_tokens": 2000, "stream": stream}));
            assert_eq!(within_twice_the_burst(gateways, BURST, vec![many]).await, 0);
        })
        .await;
    }
}

#[tokio::test]
async fn a_huge_max_tokens_does_not_lock_out_the_next_request() {
    with_token_limit(json!({"tokens_per_minute": BURST as u64}), async |gateways| {
        let (hi, mut open) = (merged(streamed(), json!({"max_tokens": 32_000})), Vec::new());
        loop {
            let reply = gateways[open.len() % gateways.len()].ask("a", &hi).await.unwrap();
            if reply.status() != 200 {
                assert!(
                    open.len() >= 10 && header(&reply, "retry-after").parse::<u32>().unwrap() <= 5
                );
                break;
            }
            open.push(reply);
        }
    })
    .await;
}

#[tokio::test]
async fn batch_work_that_is_over_its_limit_pauses_and_still_arrives_whole() {
    with_token_limit(json!({"tokens_per_minute": 1200, "burst_tokens": 100}), async |gateways| {
        let request = gateways[0].post("a", CHAT, &merged(streamed(), json!({"max_tokens": 300})));
        let reply = go(request.header("x-anteroom-class", "batch")).await.unwrap();
        let (text, [_, output]) = gateways[0].charge(reply).await;
        assert!(text.ends_with(DONE) && output == 300, "{text}");
        assert!(gateways[0].metric("recomputed_tokens_total", &[]).await > 0.0);
    })
    .await;
}
