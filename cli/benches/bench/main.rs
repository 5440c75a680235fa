//! Benchmarks. `cargo bench -- NAME` runs one; each prints ratios measured within its own run.

mod cpu;
mod decisions;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/harness/mod.rs"]
mod harness;
mod peers;
mod priority;
mod proxies;
mod replicas;
mod soak;
mod store;
mod stub;
mod webhook;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let named: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    for name in &named {
        match name.as_str() {
            "cpu" => cpu::per_request().await,
            "memory" => cpu::per_open_stream().await,
            "decisions" => decisions::run(),
            "peers" => peers::run().await,
            "priority" => priority::run().await,
            "redis" => replicas::cost().await,
            "replicas" => replicas::goodput().await,
            "store-cpu" => cpu::with_store().await,
            "kills" => store::kills().await,
            "batch" => store::beside_chat().await,
            "churn" => store::churn().await,
            "delays" => store::delays().await,
            "reports" => store::reports().await,
            "soak" => soak::run().await,
            "reviews" => webhook::reviews(),
            "creates" => on_worker_threads(webhook::creates).await,
            "held" => on_worker_threads(webhook::held).await,
            _ => panic!("no benchmark is called {name}"),
        }
    }
    assert!(
        !named.is_empty(),
        "name one or more of: cpu memory decisions peers priority redis replicas reviews creates held soak \
         store-cpu kills batch churn delays reports"
    );
}

/// The control plane's harness needs a runtime with worker threads.
async fn on_worker_threads(run: impl AsyncFnOnce() + Send + 'static) {
    tokio::task::spawn_blocking(|| tokio::runtime::Runtime::new().unwrap().block_on(run()))
        .await
        .unwrap();
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    anteroom_loadtest::score::quantile(&anteroom_loadtest::score::sorted(values), 0.5)
}

fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<Vec<String>> =
        [header.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect();
    println!("\n{}", anteroom_loadtest::report::table(&rows));
}
