//! `anteroom serve` with a configuration file, and a client for it.

use std::path::PathBuf;

use anteroom_config::{Digest, exposition};
use reqwest::{RequestBuilder, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;

use super::*;

pub const CHAT: &str = "/v1/chat/completions";

pub fn chat() -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": "a private prompt"}], "max_tokens": 16})
}

pub fn chat_with(model: &str) -> Value {
    merged(chat(), json!({"model": model}))
}

pub fn streamed() -> Value {
    merged(chat(), json!({"stream": true}))
}

/// Lays `patch` over `base`. An object patches the first item of a list.
pub fn merged(mut base: Value, patch: Value) -> Value {
    match (&mut base, patch) {
        (Value::Object(fields), Value::Object(patch)) => {
            for (name, value) in patch {
                let old = fields.remove(&name).unwrap_or_default();
                fields.insert(name, merged(old, value));
            }
        }
        (Value::Array(items), patch @ Value::Object(_)) => {
            items[0] = merged(items[0].take(), patch)
        }
        (_, patch) => return patch,
    }
    base
}

/// The entry for the key `sk-NAME`.
pub fn key(name: &str) -> Value {
    json!({"name": name, "sha256": Digest::of(format!("sk-{name}").as_bytes())})
}

/// One pool with a cap of 100, and tenants `a` and `b` with one key each.
pub fn config(backend: &str, patch: Value) -> Value {
    let base = json!({
        "listen": "127.0.0.1:0",
        "admin": {"listen": "127.0.0.1:0"},
        "threads": 2,
        "pools": [{"name": "p", "models": ["m"], "backends": [backend], "max_concurrency_per_backend": 100}],
        "tenants": [{"name": "a", "keys": [key("a")]}, {"name": "b", "keys": [key("b")]}],
    });
    merged(base, patch)
}

/// A patch that limits the key `a`.
pub fn limits(limits: Value) -> Value {
    json!({"tenants": {"keys": {"limits": limits}}})
}

/// A patch that gives the pool one slot.
pub fn one_slot(pool: Value) -> Value {
    json!({"pools": merged(json!({"max_concurrency_per_backend": 1}), pool)})
}

pub async fn pair(patch: Value) -> (Backend, Gateway) {
    let backend = Backend::start().await;
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    (backend, gateway)
}

pub struct Gateway {
    pub process: Process,
    pub address: String,
    pub admin: String,
    pub file: PathBuf,
    pub http: reqwest::Client,
    admin_http: reqwest::Client,
    _folder: Option<tempfile::TempDir>,
}

impl Gateway {
    pub async fn start(config: &Value) -> Self {
        Self::start_with(config, &mut anteroom(&["serve"])).await
    }

    /// `command` is an `anteroom serve` with no `--config`.
    pub async fn start_with(config: &Value, command: &mut std::process::Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("anteroom.yaml");
        std::fs::write(&file, config.to_string()).unwrap();
        Self { _folder: Some(folder), ..Self::launch(file, command).await }
    }

    pub async fn from_file(file: PathBuf) -> Self {
        Self::launch(file, &mut anteroom(&["serve"])).await
    }

    async fn launch(file: PathBuf, command: &mut std::process::Command) -> Self {
        let process = Process::start(
            command.arg("--config").arg(&file).env("POOL_KEY", "sk-pool").env("ADMIN", "sesame"),
        );
        Self { file, ..Self::adopt(process).await }
    }

    pub async fn adopt(process: Process) -> Self {
        let ready = process.ready().await;
        let [address, admin] = ["listen", "admin"]
            .map(|name| ready[name].as_str().unwrap().replace("0.0.0.0", "127.0.0.1"));
        let http = reqwest::Client::builder().no_proxy().timeout(2 * PATIENCE).build().unwrap();
        Self {
            process,
            address,
            admin,
            file: PathBuf::new(),
            admin_http: http.clone(),
            http,
            _folder: None,
        }
    }

    pub fn post(&self, key: &str, path: &str, body: &Value) -> RequestBuilder {
        self.http
            .post(format!("http://{}{path}", self.address))
            .bearer_auth(format!("sk-{key}"))
            .json(body)
    }

    /// Writes a new configuration, and returns once it is in effect.
    pub async fn reload(&self, config: &Value) {
        let before = self.metric("config_reloads_total", &[("result", "ok")]).await;
        std::fs::write(&self.file, config.to_string()).unwrap();
        self.reaches("config_reloads_total", &[("result", "ok")], before + 1.0).await;
    }

    pub async fn get(&self, key: &str, path: &str) -> Value {
        let request = self.http.get(format!("http://{}{path}", self.address));
        request.bearer_auth(format!("sk-{key}")).send().await.unwrap().json().await.unwrap()
    }

    /// Sends a chat request in the background.
    pub fn ask(&self, key: &str, body: &Value) -> JoinHandle<Response> {
        go(self.post(key, CHAT, body))
    }

    /// Sends a chat request that is to wait, and returns once it does.
    pub async fn queue(&self, request: RequestBuilder) -> JoinHandle<Response> {
        let (before, reply) = (self.waiting().await, go(request));
        eventually("it to queue", async || (self.waiting().await > before).then_some(())).await;
        reply
    }

    /// Starts a stream and reads its first token.
    pub async fn open_stream(&self, backend: &mut Backend, key: &str) -> (Stream, Response) {
        let reply = self.ask(key, &streamed());
        let stream = backend.next().await.stream();
        stream.send(TOKEN).await;
        let mut reply = reply.await.unwrap();
        assert_eq!(reply.chunk().await.unwrap().unwrap(), TOKEN);
        (stream, reply)
    }

    /// Sends a request that should reach the backend, and sees it through.
    pub async fn round_trip(&self, backend: &mut Backend, key: &str) -> Response {
        let reply = self.ask(key, &chat());
        backend.next().await.ok();
        let reply = reply.await.unwrap();
        assert_eq!(reply.status(), 200);
        reply
    }

    /// Writes bytes to a new connection, and returns the first thing said back.
    pub async fn raw(&self, request: &str) -> String {
        let mut stream = tokio::net::TcpStream::connect(&self.address).await.unwrap();
        let _ = stream.write_all(request.as_bytes()).await;
        let mut reply = vec![0; 4096];
        let length = tokio::time::timeout(PATIENCE, stream.read(&mut reply))
            .await
            .expect("no answer and no close");
        String::from_utf8_lossy(&reply[..length.unwrap_or(0)]).into_owned()
    }

    pub async fn admin(&self, path: &str) -> Response {
        self.admin_http.get(format!("http://{}{path}", self.admin)).send().await.unwrap()
    }

    /// The sum of the series of `anteroom_NAME` that have these labels.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let page = self.admin("/metrics").await.text().await.unwrap();
        let samples = exposition::samples(&page)
            .filter(|sample| sample.name.strip_prefix("anteroom_") == Some(name));
        samples
            .filter(|sample| {
                labels.iter().all(|(name, value)| sample.label(name).as_deref() == Some(value))
            })
            .map(|sample| sample.value)
            .sum()
    }

    pub async fn reaches(&self, name: &str, labels: &[(&str, &str)], value: f64) {
        eventually(&format!("{name}{labels:?} = {value}"), async || {
            (self.metric(name, labels).await == value).then_some(())
        })
        .await;
    }

    pub async fn waiting(&self) -> f64 {
        self.metric("queue_depth", &[]).await + self.metric("queue_held", &[]).await
    }

    /// Waits until every gauge is back at zero.
    pub async fn settled(&self) {
        for gauge in ["active_requests", "in_flight", "queue_depth", "queue_held", "buffered_bytes"]
        {
            self.reaches(gauge, &[], 0.0).await;
        }
    }

    /// The access log's line for a reply.
    pub async fn logged(&self, id: &str) -> Value {
        serde_json::from_str(&self.process.stdout.containing(id).await).unwrap()
    }

    /// Reads a reply to its end, and returns its text and the prompt and output tokens charged.
    pub async fn charge(&self, reply: Response) -> (String, [u64; 2]) {
        let id = header(&reply, "x-request-id");
        let text = reply.text().await.unwrap();
        let line = self.logged(&id).await;
        (text, ["prompt_tokens", "output_tokens"].map(|name| line[name].as_u64().unwrap()))
    }
}

pub fn go(request: RequestBuilder) -> JoinHandle<Response> {
    tokio::spawn(async { request.send().await.unwrap() })
}

pub fn header(reply: &Response, name: &str) -> String {
    reply
        .headers()
        .get(name)
        .unwrap_or_else(|| panic!("no {name} in {reply:?}"))
        .to_str()
        .unwrap()
        .to_owned()
}

/// An error's status and code, as in "429 queue_full".
pub async fn error(reply: Response) -> String {
    let status = reply.status().as_u16();
    let body: Value = reply.json().await.unwrap();
    format!(
        "{status} {}",
        body["error"]["code"].as_str().or(body["code"].as_str()).unwrap_or_default()
    )
}

pub async fn refusal(request: RequestBuilder) -> String {
    error(request.send().await.unwrap()).await
}

/// The head of a chat request from key `a` that promises a body of this length.
pub fn head(length: usize) -> String {
    format!(
        "POST {CHAT} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer sk-a\r\ncontent-length: {length}\r\n\r\n"
    )
}
