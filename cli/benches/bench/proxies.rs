//! Starts each proxy that is measured.

use std::process::Command;

use tempfile::TempDir;

use crate::harness::*;

pub struct Proxy {
    pub name: String,
    pub address: String,
    pub process: Process,
    _folder: TempDir,
}

impl Proxy {
    /// `command` is given a free address and a folder. Returns once a chat request succeeds.
    async fn start(name: &str, command: impl FnOnce(&str, &TempDir) -> Command) -> Self {
        let (address, folder) = (free_address(), tempfile::tempdir().unwrap());
        let process = Process::start(&mut command(&address, &folder));
        let http = direct();
        let request = || {
            http.post(format!("http://{address}{CHAT}")).bearer_auth("sk-a").json(&chat()).send()
        };
        eventually(name, async || request().await.ok()?.error_for_status().ok()).await;
        Self { name: name.to_owned(), address, process, _folder: folder }
    }

    /// Paced, with a key, limits on key and tenant, and metrics.
    pub async fn anteroom(backend: &str, patch: Value) -> Self {
        Self::start("Anteroom", |address, folder| {
            let limits = json!({"requests_per_minute": 1u64 << 30, "tokens_per_minute": 1u64 << 40, "max_concurrency": 100_000});
            let base = json!({
                "listen": address, "threads": 1, "access_log": false,
                "pools": {"max_concurrency_per_backend": null, "objectives": {"ttft": "3s", "inter_token": "50ms"}},
                "tenants": {"limits": limits, "keys": {"limits": limits}},
            });
            let file = folder.path().join("anteroom.yaml");
            std::fs::write(&file, config(&format!("http://{backend}"), merged(base, patch)).to_string()).unwrap();
            let mut command = anteroom(&["serve", "--config"]);
            command.arg(file);
            command
        })
        .await
    }

    pub async fn nginx(backend: &str) -> Self {
        Self::start("nginx", |address, folder| {
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
            let settings = format!(
                "daemon off; master_process off; pid pid; error_log stderr; events {{ worker_connections 4096; }}
                 http {{ access_log off; keepalive_requests 10000000; client_body_buffer_size 1m; {temporary}
                   upstream b {{ server {backend}; keepalive 512; keepalive_requests 10000000; }}
                   server {{ listen {address}; location / {{
                     proxy_pass http://b; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; }} }} }}"
            );
            std::fs::write(folder.path().join("nginx.conf"), settings).unwrap();
            let mut command = Command::new("nginx");
            command.arg("-p").arg(folder.path()).args(["-c", "nginx.conf"]);
            command
        })
        .await
    }

    pub async fn haproxy(backend: &str, cap: u32) -> Self {
        Self::start("HAProxy", |address, folder| {
            let settings = format!(
                "global\n nbthread 1\n maxconn 4000\ndefaults\n mode http\n option abortonclose\n timeout connect 2s\n timeout client 2m\n \
                 timeout server 2m\n timeout queue 2s\nlisten llm\n bind {address}\n server engine {backend} maxconn {cap}\n"
            );
            std::fs::write(folder.path().join("haproxy.cfg"), settings).unwrap();
            let mut command = Command::new("haproxy");
            command.arg("-db").arg("-f").arg(folder.path().join("haproxy.cfg"));
            command
        })
        .await
    }

    /// vllm-router or smg, which take the same flags.
    pub async fn router(name: &str, backend: &str, flags: &str) -> Self {
        Self::start(name, |address, _| {
            let port = |address: &str| address.rsplit(':').next().unwrap().to_owned();
            let flags = format!(
                "--host 127.0.0.1 --port {} --prometheus-host 127.0.0.1 --prometheus-port {} --worker-urls http://{backend} \
                 --policy round_robin --log-level error {flags}",
                port(address),
                port(&free_address()),
            );
            let mut command = Command::new(rig(&format!("{name}/bin/{name}")));
            command.args((name == "smg").then_some("launch")).args(flags.split_whitespace()).env("TOKIO_WORKER_THREADS", "1");
            command
        })
        .await
    }
}
