//! Three gateways acting as one.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;

use crate::harness::*;
use crate::limits::{loop_clients, watch_concurrency};

async fn trio(patch: Value) -> (Redis, Backend, Vec<Gateway>) {
    let (redis, backend) = (Redis::start().await, Backend::start().await);
    let gateways =
        three(&config(&backend.url, merged(sharing(json!({"url": redis.url()})), patch))).await;
    (redis, backend, gateways)
}

/// Waits for six more exchanges on each gateway, in which the averages of demand catch up.
async fn summaries_exchanged(gateways: &[Gateway]) {
    // The last gateway has no requests, so its calls to Redis are all exchanges.
    let calls = async || gateways[gateways.len() - 1].metric("redis_calls_total", &[]).await;
    let before = calls().await;
    eventually("summaries to be exchanged", async || (calls().await >= before + 6.0).then_some(()))
        .await;
}

/// How many of 30 requests at once, spread over the gateways, are served.
async fn served_of_30(gateways: &[Gateway]) -> usize {
    let replies = join_all((0..30).map(|n| gateways[n % gateways.len()].ask("a", &chat()))).await;
    replies.into_iter().filter(|reply| reply.as_ref().unwrap().status() == 200).count()
}

/// A cap and a bucket hold across three gateways, through whatever Redis the patch describes.
async fn limits_hold_across_gateways(redis: Value) {
    let backend = Backend::start().await;
    // Slow enough to refill by nothing that counts while the test runs.
    let rate = limits(json!({"requests_per_minute": 1, "burst_requests": 10}));
    let ten_a_minute = config(
        &backend.url,
        merged(sharing(merged(redis.clone(), json!({"key_prefix": "g16"}))), rate),
    );
    let for_g5 =
        config(&backend.url, merged(sharing(redis), limits(json!({"max_concurrency": 5}))));
    let most = watch_concurrency(backend);
    let gateways = three(&for_g5).await;
    loop_clients(&gateways).await;
    assert_eq!(most.load(SeqCst), 5);
    assert_eq!(served_of_30(&three(&ten_a_minute).await).await, 10);
}

#[tokio::test]
async fn a_key_s_cap_holds_across_gateways() {
    let redis = Redis::start().await;
    limits_hold_across_gateways(json!({"url": redis.url()})).await;
    redis.has_no_leases().await;
}

#[tokio::test]
async fn ten_a_minute_means_ten_over_three_gateways() {
    let (redis, backend, gateways) = trio(limits(json!({"requests_per_minute": 10}))).await;
    backend.automate(async |call| call.ok());
    assert_eq!(served_of_30(&gateways).await, 10);
    assert_eq!(
        header(&gateways[0].ask("a", &chat()).await.unwrap(), "x-ratelimit-limit-requests"),
        "10"
    );
    for key in redis.cli("keys *").lines() {
        assert!(
            key.starts_with("anteroom:v1:") && redis.cli(&format!("ttl {key}")) != "-1",
            "{key}"
        );
    }
}

#[tokio::test]
async fn tokens_streamed_on_one_gateway_count_on_another_and_are_settled() {
    let (_redis, mut backend, gateways) =
        trio(limits(json!({"tokens_per_minute": 1, "burst_tokens": 500}))).await;
    let (stream, _reply) = gateways[0].open_stream(&mut backend, "a").await;
    backend.automate(async |call| call.answer(400, json!({})));
    let left = async || {
        header(&gateways[1].ask("a", &chat()).await.unwrap(), "x-ratelimit-remaining-tokens")
            .parse::<u32>()
            .unwrap()
    };
    stream.send(TOKEN.repeat(600)).await;
    eventually("the debt to show", async || (left().await == 0).then_some(())).await;
    stream.finish().await;
    // 53 were used, and the probe itself reserves 21.
    eventually("the refund", async || (426..=427).contains(&left().await).then_some(())).await;
}

#[tokio::test]
async fn a_backend_s_fixed_cap_is_shared() {
    let (redis, backend, gateways) =
        trio(json!({"pools": {"max_concurrency_per_backend": 7}})).await;
    let most = watch_concurrency(backend);
    loop_clients(&gateways).await;
    assert_eq!(most.load(SeqCst), 7);
    redis.has_no_leases().await;
}

#[tokio::test]
async fn a_live_stream_keeps_its_slot_and_a_killed_gateway_s_returns() {
    let (redis, mut backend, gateways) =
        trio(merged(limits(json!({"max_concurrency": 1})), json!({"tenants": {"class": "batch"}})))
            .await;
    let _held = gateways[0].open_stream(&mut backend, "a").await;
    let waiting = gateways[1].queue(gateways[1].post("a", CHAT, &chat())).await;
    let expiry = || {
        let lease = redis.cli("zrange anteroom:v1:tenant:{a}:key:a:leases 0 0 withscores");
        lease.lines().last().unwrap().parse::<f64>().unwrap()
    };
    // A lease lives 10 s, so by then the first would have expired unless it was renewed.
    let first = expiry();
    eventually("the lease to be renewed past its life", async || {
        (expiry() > first + 10.0).then_some(())
    })
    .await;
    assert!(backend.pending().is_empty());
    gateways[0].process.signal("KILL");
    tokio::time::timeout(std::time::Duration::from_secs(15), backend.next()).await.unwrap().ok();
    assert_eq!(waiting.await.unwrap().status(), 200);
}

#[tokio::test]
async fn batch_work_on_one_gateway_does_not_hold_out_interactive_work_on_another() {
    let tenants = json!([{"name": "a", "class": "batch", "keys": [key("a")]}, {"name": "b", "class": "interactive", "keys": [key("b")]}]);
    let classes = json!([{"name": "interactive", "queue_timeout": "1m"}, {"name": "batch", "queue_timeout": "1m"}]);
    let (_redis, mut backend, gateways) = trio(json!({"pools": {"max_concurrency_per_backend": 10}, "tenants": tenants, "classes": classes})).await;
    let send = |gateway: usize, key: &str| {
        (0..60)
            .map(|_| gateways[gateway].ask(key, &merged(chat(), json!({"user": key}))))
            .collect::<Vec<_>>()
    };
    let _batch = send(0, "a");
    gateways[0].reaches("queue_depth", &[], 50.0).await;
    let _interactive = send(1, "b");
    gateways[1].reaches("queue_depth", &[], 60.0).await;
    summaries_exchanged(&gateways).await;
    let mut running: std::collections::VecDeque<Call> = backend.pending().into();
    // Classes divide the pool's capacity, which is unknown until something has been served.
    running.pop_front().unwrap().ok();
    running.push_back(backend.next().await);
    summaries_exchanged(&gateways).await;
    let mut interactive = 0;
    // Ten requests only: more instant replies would show capacity enough for both classes.
    for _ in 0..10 {
        running.pop_front().unwrap().ok();
        running.push_back(backend.next().await);
        interactive += usize::from(running.back().unwrap().json()["user"] == "b");
    }
    assert!(interactive >= 8, "{interactive}");
}

#[tokio::test]
async fn without_redis_each_gateway_keeps_to_its_share_and_rejoins_unaided() {
    let (mut redis, backend, gateways) =
        trio(limits(json!({"requests_per_minute": 1, "burst_requests": 10}))).await;
    backend.automate(async |call| call.ok());
    redis.process.signal("KILL");
    for gateway in &gateways {
        gateway.reaches("redis_fallback", &[], 1.0).await;
        gateway.process.stderr.containing("Redis is lost").await;
    }
    assert_eq!(served_of_30(&gateways).await, 12);
    redis.restart().await;
    joined(&gateways).await;
    assert_eq!(served_of_30(&gateways).await, 10);
}

#[tokio::test]
async fn given_replicas_start_up_needs_no_redis_and_failing_closed_is_a_choice() {
    let mut backend = Backend::start().await;
    let redis = json!({"url": format!("redis://:hunter2@{}", free_address()), "on_failure": "refuse", "replicas": 1});
    let patch = merged(
        merged(sharing(redis), limits(json!({"requests_per_minute": 10}))),
        json!({"pools": {"max_concurrency_per_backend": null}}),
    );
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    assert_eq!(gateway.admin("/readyz").await.status(), 200);
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "503 limits_unavailable");
    gateway.round_trip(&mut backend, "b").await;
    assert!(!gateway.process.stderr.all().concat().contains("hunter2"));
}

#[tokio::test]
async fn tls_and_a_password_work() {
    let folder = tempfile::tempdir().unwrap();
    let (cert, key) = certificate(folder.path());
    let files = format!("tls-cert-file {}\ntls-key-file {}", cert.display(), key.display());
    let redis = Redis::with(
        "redis-server".as_ref(),
        &format!("port 0\ntls-port PORT\ntls-auth-clients no\nrequirepass sesame\n{files}"),
        &[],
    )
    .await;
    limits_hold_across_gateways(json!({"url": redis.url().replace("redis", "rediss"), "ca_file": cert, "password": {"env": "ADMIN"}})).await;
}

#[tokio::test]
#[ignore = "needs Valkey: make e2e"]
async fn limits_hold_on_a_cluster() {
    let node = async |_| {
        let bus = free_port().to_string();
        Redis::with(
            &rig("valkey/bin/valkey-server"),
            &format!("cluster-enabled yes\ncluster-port {bus}"),
            &[],
        )
        .await
    };
    let nodes = join_all((0..3).map(node)).await;
    for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
        node.cli(&format!("cluster addslotsrange {slots}"));
        let bus = node.cli("config get cluster-port").lines().last().unwrap().to_owned();
        nodes[0].cli(&format!("cluster meet 127.0.0.1 {} {bus}", node.port));
    }
    eventually("the cluster", async || {
        nodes.iter().all(|node| node.cli("cluster info").contains("cluster_state:ok")).then_some(())
    })
    .await;
    limits_hold_across_gateways(json!({"cluster": [nodes[0].url()]})).await;
}

#[tokio::test]
async fn a_new_guess_at_the_number_of_gateways_does_not_stop_reloads() {
    let (redis, mut backend) = (Redis::start().await, Backend::start().await);
    let first = config(&backend.url, sharing(json!({"url": redis.url()})));
    let gateway = Gateway::start(&first).await;
    let next = merged(first, json!({"redis": {"replicas": 3}, "tenants": {"keys": key("new")}}));
    std::fs::write(&gateway.file, next.to_string()).unwrap();
    gateway.reaches("config_reloads_total", &[], 1.0).await;
    gateway.round_trip(&mut backend, "new").await;
}

/// The fixture is what release 0.1.0 held in Redis during one stream, with its times and port as placeholders.
#[tokio::test]
async fn buckets_leases_and_summaries_that_release_0_1_0_stored_still_count() {
    let (redis, mut backend) = (Redis::start().await, Backend::start().await);
    let now = chrono::Utc::now().timestamp();
    let stored = read("cli/tests/fixtures/0.1.0/redis.txt")
        .replace("NOW", &now.to_string())
        .replace("LATER", &(now + 600).to_string())
        .replace("PORT", backend.url.rsplit(':').next().unwrap());
    let loaded = finish(std::process::Command::new("redis-cli").args(["-p", &redis.port]), &stored);
    assert_eq!(loaded.unwrap(), "2\n2\n1\n1\n1\n");
    let summary = stored.lines().last().unwrap().split_once("{\"pools").unwrap().1;
    let summary = format!("{{\"pools{}", summary.trim_end_matches('\''));
    let opened: anteroom_admission::Summary = serde_json::from_str(&summary).unwrap();
    let rewritten: Value = serde_json::from_str(&serde_json::to_string(&opened).unwrap()).unwrap();
    let released: Value = serde_json::from_str(&summary).unwrap();
    for (field, value) in released["pools"][0].as_object().unwrap() {
        assert_eq!(rewritten["pools"][0][field], *value);
    }

    let tenant =
        json!({"name": "team a", "limits": {"tokens_per_minute": 1, "burst_tokens": 5000}});
    let key = limits(json!({"requests_per_minute": 1, "burst_requests": 10, "max_concurrency": 1}));
    let patch = merged(merged(one_slot(json!({})), key), json!({"tenants": tenant}));
    let shared = merged(sharing(json!({"url": redis.url()})), patch);
    let gateway = Gateway::start(&config(&backend.url, shared)).await;
    gateway.reaches("replicas", &[], 2.0).await;
    let hurried = |key| gateway.post(key, CHAT, &chat()).header("x-anteroom-queue-timeout-ms", "0");
    let leases = |of: &str| {
        stored.split(' ').find(|key| key.contains(of) && key.ends_with(":leases")).unwrap()
    };

    assert_eq!(refusal(hurried("b")).await, "429 queue_timeout");
    redis.cli(&format!("del {}", leases(":backend:")));
    gateway.round_trip(&mut backend, "b").await;
    let refused = hurried("a").send().await.unwrap();
    // Less this request's own reservation of one request and 53 tokens.
    let left =
        ["requests", "tokens"].map(|of| header(&refused, &format!("x-ratelimit-remaining-{of}")));
    assert_eq!(left, ["8", "2945"]);
    assert_eq!(error(refused).await, "429 rate_limit_concurrency");
}
