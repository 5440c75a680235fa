//! Three gateways and a Redis against one gateway: goodput, fairness, and the cost of sharing.

use std::time::Instant;

use anteroom_loadtest::score::unfairness;

use crate::harness::*;
use crate::peers::replay;
use crate::{median, print_table, stub};

const TRAFFIC: &str = "--load 2 --duration 150s --warm-up 30s --model m --timeout 45s";

/// Tenants with 70, 20 and 10% of the traffic, each with a gateway to itself if there are three.
async fn overload(redis: Option<&Redis>) -> [f64; 2] {
    let (_engine, url) = mock(&["--no-prefix-cache"]).await;
    let limits = json!({"tokens_per_minute": 100_000_000, "max_concurrency": 1000});
    let tenants = ["a", "b", "c"].map(
        |name| json!({"name": name, "class": "interactive", "limits": limits, "keys": [key(name)]}),
    );
    let pool = json!({"max_concurrency_per_backend": null, "objectives": {"ttft": "3s", "inter_token": "50ms"}});
    let setup =
        config(&url, json!({"threads": 1, "access_log": false, "tenants": tenants, "pools": pool}));
    let gateways = match redis {
        Some(redis) => three(&merged(setup, json!({"redis": {"url": redis.url()}}))).await,
        None => vec![Gateway::start(&setup).await],
    };
    let senders = [("a", 7), ("b", 2), ("c", 1)].into_iter().zip(gateways.iter().cycle());
    let senders = senders.map(|((name, share), gateway)| {
        format!("--tenant {name},share={share},key-env=KEY_{name},url=http://{} ", gateway.address)
    });
    let flags = format!("load --url {url} {} {TRAFFIC}", senders.collect::<String>());
    let run = replay(&flags.split_whitespace().collect::<Vec<_>>()).await;
    let loads = |tenant: &Value| {
        (tenant["offered_load"].as_f64().unwrap(), tenant["served_load"].as_f64().unwrap())
    };
    [
        run["goodput"].as_f64().unwrap(),
        unfairness(&run["tenants"].as_array().unwrap().iter().map(loads).collect::<Vec<_>>()),
    ]
}

/// One request after another, in alternating runs through gateways without and with Redis.
async fn overhead(redis: &Redis, cap: Value) -> [String; 5] {
    let limits = limits(
        json!({"requests_per_minute": 1 << 30, "tokens_per_minute": 1 << 30, "max_concurrency": 100}),
    );
    let patch =
        merged(limits, json!({"access_log": false, "pools": {"max_concurrency_per_backend": cap}}));
    let alone = config(&format!("http://{}", stub::start().await), patch);
    let shared = merged(
        alone.clone(),
        json!({"redis": {"url": redis.url(), "key_prefix": format!("overhead-{cap}")}}),
    );
    let gateways = [Gateway::start(&alone).await, Gateway::start(&shared).await];
    redis.cli("config resetstat");
    let mut times = [Vec::new(), Vec::new()];
    for turn in (0..10_000).map(|request| request / 100 % 2) {
        let start = Instant::now();
        gateways[turn]
            .post("a", CHAT, &chat())
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .bytes()
            .await
            .unwrap();
        times[turn].push(start.elapsed().as_secs_f64() * 1000.0);
    }
    let [without, with] = times.map(|times| median(times.into_iter()));
    let stats = redis.cli("info commandstats");
    let scripts = stats.lines().find_map(|line| line.strip_prefix("cmdstat_evalsha:")).unwrap();
    let each = |name| {
        scripts.split(',').find_map(|pair| pair.strip_prefix(name)).unwrap().parse::<f64>().unwrap()
            / 5000.0
    };
    let pool = if cap.is_null() { "paced" } else { "fixed cap" }.to_owned();
    [
        pool,
        format!("{without:.2}"),
        format!("{:.2}", with - without),
        format!("{:.2}", each("calls=")),
        format!("{:.0}", each("usec=")),
    ]
}

pub async fn cost() {
    let redis = Redis::start().await;
    let rows = [overhead(&redis, json!(null)).await, overhead(&redis, json!(100)).await];
    print_table(
        [
            "Pool",
            "Median ms alone",
            "Added by Redis",
            "Scripts a request",
            "Redis CPU µs a request",
        ],
        rows,
    );
}

pub async fn goodput() {
    let redis = Redis::start().await;
    let (one, three) = tokio::join!(overload(None), overload(Some(&redis)));
    let row = |name: &str, [goodput, distance]: [f64; 2]| {
        [
            name.to_owned(),
            format!("{goodput:.3}"),
            format!("{:.3}", goodput / one[0]),
            format!("{:.1}%", distance * 100.0),
        ]
    };
    print_table(
        ["Gateways", "Goodput", "Of one gateway's", "Furthest from max-min"],
        [row("1", one), row("3", three)],
    );
}
