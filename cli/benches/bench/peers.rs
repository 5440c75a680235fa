//! Goodput over real HTTP at twice capacity: Anteroom beside its own simulation, and beside
//! other gateways at each cap of a sweep. Each has a mock engine to itself.

use futures_util::future::join_all;

use crate::harness::*;
use crate::print_table;
use crate::proxies::Proxy;

const CAPS: [u32; 4] = [128, 192, 256, 320];

/// The first run of a `load` or `simulate` report, on the trace named by `TRACE` if that is set.
pub async fn replay(args: &[&str]) -> Value {
    let mut command = anteroom(args);
    command.args(["--no-prefix-cache", "--json", "-"]);
    command.envs(["a", "b", "c"].map(|name| (format!("KEY_{name}"), format!("sk-{name}"))));
    command.args(std::env::var("TRACE").iter().flat_map(|path| ["--trace", path]));
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["runs"][0].take()
}

const TRAFFIC: [&str; 6] = ["--load", "2", "--duration", "60s", "--warm-up", "20s"];

fn row(name: String, run: &Value) -> [String; 4] {
    let number = |name: &str| run[name].as_f64().unwrap();
    [
        name,
        format!("{:.3}", number("goodput")),
        format!("{:.1}%", 100.0 * number("admitted") / number("requests")),
        format!("{:.1}%", 100.0 * number("met_objectives") / number("admitted").max(1.0)),
    ]
}

async fn contend(name: &str, cap: u32) -> [String; 4] {
    let (_engine, url) = mock(&["--no-prefix-cache"]).await;
    let backend = &url["http://".len()..];
    let queueing = format!(
        "--max-concurrent-requests {cap} --queue-size 1000 --queue-timeout-secs 2 --disable-retries"
    );
    let proxy =
        match name {
            "Anteroom" => Proxy::anteroom(
                backend,
                json!({"anonymous": true, "classes": [{"name": "only", "queue_timeout": "2s"}]}),
            )
            .await,
            "HAProxy" => Proxy::haproxy(backend, cap).await,
            // Its limiter is a token bucket, so its refill rate is swept too.
            "vllm-router" => {
                Proxy::router(
                    name,
                    backend,
                    &format!("{queueing} --rate-limit-tokens-per-second {}", (cap - 120) / 8),
                )
                .await
            }
            _ => Proxy::router(name, backend, &queueing).await,
        };
    let url = format!("http://{}", proxy.address);
    let run = replay(
        &[&["load", "--url", &url, "--model", "m", "--timeout", "25s"], &TRAFFIC[..]].concat(),
    )
    .await;
    row(
        if name == "Anteroom" {
            "Anteroom, no cap".to_owned()
        } else {
            format!("{}, cap {cap}", proxy.name)
        },
        &run,
    )
}

pub async fn run() {
    let simulated =
        replay(&[&["simulate", "--tenant", "a,class=interactive"], &TRAFFIC[..]].concat()).await;
    let mut rows = vec![row("Anteroom, simulated".to_owned(), &simulated)];
    for cap in CAPS {
        rows.extend(
            join_all(["Anteroom", "HAProxy", "vllm-router", "smg"].map(|name| contend(name, cap)))
                .await,
        );
    }
    rows.sort_by_key(|row| row[0].split(',').next().map(str::to_owned));
    print_table(["Gateway", "Goodput", "Admitted", "Of those, met both"], rows);
}
