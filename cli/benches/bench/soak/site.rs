//! A gateway with many keys and backends, and the things that go on around it.

use std::path::PathBuf;
use std::process::Command;

use futures_util::future::join_all;

use crate::harness::*;
use crate::stub;

const ENGINE: [&str; 4] = ["--max-num-seqs", "4", "--step-ms", "500"];
pub const OUTPUT_TOKENS: u32 = 8;
/// Requests a second: 4 at a time, each of 8 steps.
pub const CAPACITY_EACH: f64 = 1.0;
/// The tenant that uses the Batch API.
pub const JOBS: &str = "jobs";
pub const STORE_FILE: &str = "store.db";
const KEYS_EACH: usize = 10;
/// The chart's limit, in KiB.
const MEMORY_CAP: u32 = 2 << 20;

#[derive(Clone, Copy)]
pub struct Size {
    pub keys: usize,
    pub backends: usize,
    pub waiting: usize,
}

pub struct Site {
    pub gateway: Gateway,
    pub log: PathBuf,
    config: Value,
    batches: Vec<String>,
    backends: Vec<(Process, String)>,
    _folder: tempfile::TempDir,
}

impl Site {
    pub async fn start(size: Size) -> Self {
        let backends = join_all((0..size.backends).map(|_| mock(&ENGINE))).await;
        let tenant = |tenant: usize| {
            let keys: Vec<_> =
                (0..KEYS_EACH).map(|own| key(&(tenant * KEYS_EACH + own).to_string())).collect();
            let limits = json!({"requests_per_minute": 6000, "tokens_per_minute": 100_000_000});
            json!({"name": tenant.to_string(), "class": "interactive", "limits": limits, "keys": keys})
        };
        let urls: Vec<_> = backends.iter().map(|backend| &backend.1).collect();
        let endless = format!("http://{}", stub::start().await);
        let folder = tempfile::tempdir().unwrap();
        let jobs = json!({"name": JOBS, "weight": 100, "keys": [key(JOBS)]});
        let patch = json!({
            "store": {"path": folder.path().join(STORE_FILE)},
            "http": {"body_timeout": "3s", "write_timeout": "3s"},
            "classes": [
                {"name": "interactive", "queue_timeout": "10s"},
                {"name": "batch", "queue_timeout": "1h", "best_effort": true},
            ],
            "pools": [
                {"name": "p", "models": ["m"], "backends": urls, "max_queue": size.waiting, "objectives": {"ttft": "10s", "inter_token": "2s"}},
                {"name": "endless", "models": ["endless"], "backends": [endless], "max_concurrency_per_backend": 100},
            ],
            "tenants": (0..size.keys / KEYS_EACH).map(tenant).chain([jobs]).collect::<Value>(),
        });
        let config = config("", patch);
        let log = folder.path().join("access.log");
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit -d {MEMORY_CAP} && exec \"$@\" >\"$0\"")]).arg(&log);
        let gateway = Gateway::start_with(&config, command.args([&binary(), "serve"])).await;
        Self { gateway, log, config, batches: Vec::new(), backends, _folder: folder }
    }

    /// Ends the batches, and returns how many of their rows were answered. Each row must have one result.
    pub async fn end_batches(&self) -> usize {
        let mut answered = 0;
        for path in &self.batches {
            self.gateway.post(JOBS, &format!("{path}/cancel"), &json!({})).send().await.unwrap();
            let has_ended =
                |batch: &Value| batch["status"] == "completed" || batch["status"] == "cancelled";
            let batch = self.gateway.batch_when(JOBS, path, has_ended).await;
            answered +=
                self.gateway.results(JOBS, path, batch["status"].as_str().unwrap()).await[0].len();
        }
        answered
    }

    /// In every turn it kills a backend and starts it again. In every sixth it also submits a batch and renames a tenant.
    pub async fn disturb(&mut self, turn: usize) {
        let (process, url) = self.backends.remove(0);
        drop(process);
        pause(2000).await;
        self.backends.push(
            mock(&[&ENGINE[..], &["--listen", url.trim_start_matches("http://")]].concat()).await,
        );
        if turn % 6 == 5 {
            let rows = (0..50).map(|row| numbered_chat(row, 100, OUTPUT_TOKENS as usize));
            self.batches.push(self.gateway.submit(JOBS, CHAT, &jsonl(CHAT, rows)).await);
            self.config["tenants"][1]["name"] = json!(format!("renamed {turn}"));
            let next = self.gateway.file.with_extension("next");
            std::fs::write(&next, self.config.to_string()).unwrap();
            std::fs::rename(next, &self.gateway.file).unwrap();
        }
    }
}
