//! The store at full size: batches under kills and beside chat, usage after churn, and reports.

use std::time::{Duration, Instant};

use anteroom_config::exposition;
use anteroom_store::{DAY, Span, now, rfc3339};
use futures_util::future::join_all;
use reqwest::Method;

use crate::harness::*;
use crate::priority::{INTERACTIVE_REQUESTS, interactive};
use crate::{median, print_table};

const NAMES: [&str; 2] = ["SQLite", "PostgreSQL"];

async fn database(name: &str) -> Database {
    if name == NAMES[0] { Database::sqlite() } else { Database::postgres().await }
}

pub async fn kills() {
    for name in NAMES {
        let began = Instant::now();
        let growth = batch_under_kills(database(name).await, 50_000, 4000, 8).await;
        let row = [
            name.to_owned(),
            (growth / 1_000_000).to_string(),
            began.elapsed().as_secs().to_string(),
        ];
        print_table(["50,000 rows in 200 MB, 8 kills", "Most memory growth, MB", "Seconds"], [row]);
    }
}

pub async fn churn() {
    let run = async |name: &str| {
        let ([requests, input, output], preemptions, disconnects) =
            usage_after_churn(database(name).await, Duration::from_secs(120)).await;
        let [a, b, c, d] =
            [requests, input + output, preemptions, disconnects].map(|it| it.to_string());
        [name.to_owned(), a, b, c, d]
    };
    let rows = join_all(NAMES.map(run)).await;
    print_table(["Store equals log", "Requests", "Tokens", "Preemptions", "Disconnects"], rows);
}

/// The engine's step takes 7 ms, and for each row 0.4 ms, 76 ns for each of its 300 tokens of context, and
/// 20 microseconds for the one prompt token that it has for each token of output. This many fill 50 ms.
const ALLOWED_ROWS: f64 = (50.0 - 7.0) / (0.4 + 300.0 * 76e-6 + 0.02);

/// The engine's own count of its output tokens.
async fn generated(url: &str) -> f64 {
    let page = direct().get(format!("{url}/metrics")).send().await.unwrap().text().await.unwrap();
    let mut samples = exposition::samples(&page);
    samples.find(|sample| sample.name == "vllm:generation_tokens_total").unwrap().value
}

pub async fn beside_chat() {
    let run = async |(name, has_batch, has_chat): (&str, bool, bool)| {
        let ((_engine, url), database) =
            (mock(&["--step-ms", "7", "--sequence-us", "400"]).await, Database::sqlite());
        let pool = json!({"max_concurrency_per_backend": null, "objectives": {"ttft": "3s", "inter_token": "50ms"}});
        let tenants = json!([{"name": "a", "keys": [key("a")]}, {"name": "b", "class": "interactive", "keys": [key("b")]}]);
        let gateway =
            Gateway::start(&database.config(&url, json!({"pools": pool, "tenants": tenants})))
                .await;
        if has_batch {
            let rows = (0..5000).map(|row| numbered_chat(row, 200, rand::random_range(100..=300)));
            gateway.submit("a", CHAT, &jsonl(CHAT, rows)).await;
        }
        pause(60_000).await;
        // The gateway counts a row's tokens when it ends, which would move earlier work into the interval.
        let output = async || {
            generated(&url).await
                - gateway.metric("tokens_total", &[("tenant", "b"), ("kind", "output")]).await
        };
        let (before, began) = (output().await, Instant::now());
        let chats =
            (0..2 * INTERACTIVE_REQUESTS).filter(|_| has_chat).map(|n| interactive(&gateway, n));
        let (met, ()) = tokio::join!(join_all(chats), pause(80_000));
        let rate = (output().await - before) / began.elapsed().as_secs_f64();
        [
            name.to_owned(),
            format!("{} of {}", met.iter().filter(|&&met| met).count(), met.len()),
            format!("{rate:.0}"),
            format!("{:.2}", rate / (ALLOWED_ROWS / 0.05)),
        ]
    };
    let rows =
        join_all([("Chat", false, true), ("Both", true, true), ("Batch", true, false)].map(run))
            .await;
    print_table(
        ["Traffic", "Interactive in time", "Batch tokens a second", "Of what the objective allows"],
        rows,
    );
}

/// How long a revocation and a spent budget take to reach three gateways, and what SIGKILL loses.
pub async fn delays() {
    let (database, url) = (Database::postgres().await, answering().await);
    let settings = database.config(&url, json!({}));
    let gateways = join_all((0..3).map(|_| Gateway::start(&settings))).await;
    let until_all = async |key: &str, status: u16| {
        let (began, answers) =
            (Instant::now(), async |it: &Gateway| it.ask(key, &chat()).await.unwrap().status());
        let each = async |it| {
            eventually("a change", async || (answers(it).await == status).then_some(())).await
        };
        join_all(gateways.iter().map(each)).await;
        began.elapsed().as_secs_f64()
    };
    let mut worst = [0.0_f64; 3];
    for round in 0..10 {
        let budgets = json!([{"period": "month", "tokens": 53 * 500}]);
        let key = gateways[0]
            .issue(json!({"tenant": "a", "name": round.to_string(), "budgets": budgets}))
            .await;
        until_all(&key, 200).await;
        let mut served =
            join_all(gateways.iter().map(|gateway| ends(gateway, &key, Duration::MAX)))
                .await
                .concat();
        served.sort();
        worst[0] = worst[0].max((served[served.len() - 1] - served[500 - 4]).as_secs_f64());
        json_of(gateways[0].as_admin(Method::DELETE, &format!("/keys/a/{round}"))).await;
        worst[1] = worst[1].max(until_all(&key, 401).await);

        let (doomed, before) =
            (Gateway::start(&settings).await, gateways[0].stored_usage().await[0]);
        let served =
            ends(&doomed, "b", Duration::from_millis(rand::random_range(2000..3000))).await;
        drop(doomed);
        let kept = (gateways[0].stored_usage().await[0] - before) as usize;
        let lost = served[served.len() - 1] - served[kept.min(served.len() - 1)];
        worst[2] = worst[2].max(lost.as_secs_f64());
    }
    let header = ["Seconds past a budget", "Until a revocation holds", "Of usage lost to SIGKILL"];
    print_table(header, [worst.map(|seconds| format!("{seconds:.2}"))]);
}

/// Sends chats one after another, for `time` or until one is refused. Returns when each ended.
async fn ends(gateway: &Gateway, key: &str, time: Duration) -> Vec<Instant> {
    let (began, mut ends) = (Instant::now(), Vec::new());
    while began.elapsed() < time && gateway.ask(key, &chat()).await.unwrap().status() == 200 {
        ends.push(Instant::now());
    }
    ends
}

/// Each key has used one model in one hour on every third day of last month.
pub async fn reports() {
    let (month, mut rows) = (Span::Month.start(Span::Month.start(now()) - 1), Vec::new());
    for (name, keys) in NAMES.into_iter().flat_map(|name| [(name, 10_000), (name, 100_000)]) {
        let database = database(name).await;
        let gateway = Gateway::start(&database.config("http://127.0.0.1:1", json!({}))).await;
        let days =
            (0..10).flat_map(|day| ["hour", "day"].map(|span| (span, month + 3 * day * DAY)));
        for (span, start) in days.chain([("month", month)]) {
            let insert = format!(
                "WITH RECURSIVE keys (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM keys WHERE n < {keys})
                 INSERT INTO usage SELECT '{span}', {start}, 't' || (n / 100), 'k' || n, 'm', 9, 900, 0, 90, 9, 9 FROM keys"
            );
            database.run(&insert).await;
        }
        let time = async |query: String| {
            let mut times = Vec::new();
            for _ in 0..3 {
                let (began, request) = (
                    Instant::now(),
                    gateway.as_admin(Method::GET, &format!("/usage?by=key&format=csv&{query}")),
                );
                assert_eq!(
                    request.send().await.unwrap().text().await.unwrap().lines().count(),
                    keys + 1
                );
                times.push(began.elapsed().as_secs_f64());
            }
            format!("{:.2}", median(times.into_iter()))
        };
        let shifted = time(format!("from={}", &rfc3339(month + DAY)[..10])).await;
        rows.push([
            name.to_owned(),
            keys.to_string(),
            time("month=last".to_owned()).await,
            shifted,
        ]);
    }
    print_table(
        ["Report by key", "Keys", "A calendar month, seconds", "From its second day"],
        rows,
    );
}
