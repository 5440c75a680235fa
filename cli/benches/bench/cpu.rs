//! What a request, a streamed chunk and an open stream cost each proxy.

use std::process::Command;

use bytes::Bytes;
use futures_util::future::join_all;

use crate::harness::*;
use crate::proxies::Proxy;
use crate::{median, print_table, stub};

const ROUNDS: usize = 9;
/// Two descriptors for each fit within a limit of 20,000.
const OPEN_STREAMS: usize = 9000;

struct Workload {
    name: &'static str,
    body_bytes: usize,
    clients: usize,
    requests_each: usize,
    streamed: bool,
}

const WORKLOADS: [Workload; 3] = [
    Workload {
        name: "2 KB request",
        body_bytes: 2000,
        clients: 16,
        requests_each: 500,
        streamed: false,
    },
    Workload {
        name: "400 KB request",
        body_bytes: 400_000,
        clients: 8,
        requests_each: 125,
        streamed: false,
    },
    Workload {
        name: "Streamed chunk",
        body_bytes: 2000,
        clients: 100,
        requests_each: 1,
        streamed: true,
    },
];

/// A conversation in prose, with the escapes that prose has.
fn body(bytes: usize, streamed: bool) -> Bytes {
    let paragraph = "The queue moved slowly that morning, and nobody in it could say why. \"Any minute now,\" said the clerk, \
                     who had said so since eight. Outside, the buses came and went, and the rain did not let up.\n\n";
    let turn =
        |n: usize| json!({"role": (["user", "assistant"][n % 2]), "content": paragraph.repeat(4)});
    let messages: Vec<Value> = (0..bytes / turn(0).to_string().len()).map(turn).collect();
    json!({"model": "m", "messages": messages, "max_tokens": 256, "stream": streamed})
        .to_string()
        .into()
}

fn pin(pid: u32, core: &str) {
    assert!(
        Command::new("taskset")
            .args(["-apc", core, &pid.to_string()])
            .output()
            .unwrap()
            .status
            .success()
    );
}

/// The CPU time of all of a process's threads, in the kernel too.
pub fn cpu_micros(pid: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let stats = threads
        .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1000.0).sum()
}

fn request(http: &reqwest::Client, proxy: &Proxy, body: &Bytes) -> reqwest::RequestBuilder {
    let request = http.post(format!("http://{}{CHAT}", proxy.address)).bearer_auth("sk-a");
    request.header("content-type", "application/json").body(body.clone())
}

async fn measure(proxy: &Proxy, workload: &Workload) -> f64 {
    let (http, body) = (direct(), body(workload.body_bytes, workload.streamed));
    let client = async |_| {
        for _ in 0..workload.requests_each {
            let request = request(&http, proxy, &body);
            let request =
                if workload.streamed { request.header("x-stub", "stream") } else { request };
            request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
        }
    };
    let before = cpu_micros(proxy.process.id());
    join_all((0..workload.clients).map(client)).await;
    let units = workload.clients
        * workload.requests_each
        * if workload.streamed { stub::CHUNKS } else { 1 };
    (cpu_micros(proxy.process.id()) - before) / units as f64
}

/// A busy host makes the backend look slow. That must delay requests, not refuse them.
fn patient() -> Value {
    json!({"classes": [{"name": "standard", "queue_timeout": "10m"}]})
}

pub async fn per_request() {
    let backend = stub::start().await;
    let proxies = [Proxy::anteroom(&backend, patient()).await, Proxy::nginx(&backend).await];
    compare(proxies, &WORKLOADS, ["Anteroom", "nginx", "Over nginx"]).await;
}

/// With a price, and budgets on both the key and its tenant.
pub async fn with_store() {
    let (backend, budgets) = (stub::start().await, json!([{"period": "month", "cost": 1e9}]));
    let priced = merged(patient(), json!({"models": [{"name": "m", "price": {"input": 1}}]}));
    let store = json!({"store": {"path": "usage.db"}, "tenants": {"budgets": budgets, "keys": {"budgets": budgets}}});
    let with = Proxy::anteroom(&backend, merged(priced.clone(), store)).await;
    let proxies = [with, Proxy::anteroom(&backend, priced).await];
    compare(proxies, &WORKLOADS[..1], ["With a store", "Without", "Ratio"]).await;
}

async fn compare(proxies: [Proxy; 2], workloads: &[Workload], [first, second, ratio]: [&str; 3]) {
    proxies.iter().for_each(|proxy| pin(proxy.process.id(), "0"));
    pin(std::process::id(), "1");
    let mut rows = Vec::new();
    for workload in workloads {
        let mut rounds = Vec::new();
        for _ in 0..=ROUNDS {
            rounds
                .push((measure(&proxies[0], workload).await, measure(&proxies[1], workload).await));
        }
        // The first round warms up.
        let median_of = |figure: fn(&(f64, f64)) -> f64| median(rounds[1..].iter().map(figure));
        rows.push([
            workload.name.to_owned(),
            format!("{:.1}", median_of(|(ours, _)| *ours)),
            format!("{:.1}", median_of(|(_, other)| *other)),
            format!("{:.2}", median_of(|(ours, other)| ours / other)),
        ]);
    }
    print_table(["CPU microseconds", first, second, ratio], rows);
    pin(std::process::id(), "0-1023");
}

pub async fn per_open_stream() {
    let backend = stub::start().await;
    let proxy =
        Proxy::anteroom(&backend, json!({"pools": {"max_concurrency_per_backend": OPEN_STREAMS}}))
            .await;
    let (http, body) = (direct(), body(2000, true));
    let open = async |_| {
        let mut reply = request(&http, &proxy, &body)
            .header("x-stub", "hold")
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
        reply.chunk().await.unwrap().unwrap();
        reply
    };
    let (before, mut streams) = (proxy.process.memory("VmRSS"), vec![open(0).await]);
    while streams.len() < OPEN_STREAMS {
        streams.extend(join_all((streams.len()..OPEN_STREAMS).take(50).map(open)).await);
    }
    let each = (proxy.process.memory("VmRSS") - before) as f64 / 1024.0 / OPEN_STREAMS as f64;
    print_table(["Open streams", "KiB each"], [[streams.len().to_string(), format!("{each:.1}")]]);
}
