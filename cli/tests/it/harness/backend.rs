//! A backend whose every answer the test writes.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::*;

pub const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n";
pub const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":37,\"completion_tokens\":16}}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";

pub struct Backend {
    pub url: String,
    /// Its answers to GET: the status of `/health`, and its `/metrics`.
    pub health: Arc<Mutex<u16>>,
    pub metrics: Arc<Mutex<String>>,
    /// How long `/health` takes, in milliseconds, and the entries of `/v1/models`.
    pub health_delay: Arc<Mutex<u64>>,
    pub models: Arc<Mutex<Value>>,
    calls: mpsc::UnboundedReceiver<Call>,
}

pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    reply: oneshot::Sender<Response>,
}

impl Backend {
    pub async fn start() -> Self {
        Self::at("127.0.0.1:0").await
    }

    /// One that lists these models as vLLM does.
    pub async fn vllm(names: &[&str]) -> Self {
        let backend = Self::start().await;
        let entry = |name| json!({"id": name, "owned_by": "vllm", "max_model_len": 99});
        *backend.models.lock().unwrap() = names.iter().map(entry).collect();
        backend
    }

    pub async fn at(address: &str) -> Self {
        let listener = tokio::net::TcpListener::bind(address).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, calls) = mpsc::unbounded_channel();
        let (health, metrics) = (Arc::new(Mutex::new(200)), Arc::new(Mutex::new(String::new())));
        let models = Arc::new(Mutex::new(json!([{"id": "m", "max_model_len": 99}])));
        let health_delay = Arc::new(Mutex::new(0));
        let pages = (health.clone(), metrics.clone(), health_delay.clone(), models.clone());
        let handler = async move |request: Request| {
            let (head, body) = request.into_parts();
            match (head.method.as_str(), head.uri.path()) {
                ("GET", "/health") => {
                    let delay = *pages.2.lock().unwrap();
                    pause(delay).await;
                    StatusCode::from_u16(*pages.0.lock().unwrap()).unwrap().into_response()
                }
                ("GET", "/metrics") => pages.1.lock().unwrap().clone().into_response(),
                ("GET", "/v1/models") => {
                    axum::Json(json!({"data": *pages.3.lock().unwrap()})).into_response()
                }
                _ => {
                    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
                    let (reply, replied) = oneshot::channel();
                    let _ = sender.send(Call {
                        path: head.uri.to_string(),
                        headers: head.headers,
                        body,
                        reply,
                    });
                    replied.await.unwrap_or_else(|_| StatusCode::IM_A_TEAPOT.into_response())
                }
            }
        };
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(handler)).await });
        Self { url, health, metrics, health_delay, models, calls }
    }

    pub async fn next(&mut self) -> Call {
        tokio::time::timeout(PATIENCE, self.calls.recv())
            .await
            .expect("no request reached the backend")
            .unwrap()
    }

    /// The calls that have come and not been taken.
    pub fn pending(&mut self) -> Vec<Call> {
        std::iter::from_fn(|| self.calls.try_recv().ok()).collect()
    }

    /// Answers every further call with `answer`.
    pub fn automate<F: Future<Output = ()> + Send + 'static>(
        mut self,
        answer: impl Fn(Call) -> F + Send + 'static,
    ) {
        tokio::spawn(async move {
            while let Some(call) = self.calls.recv().await {
                tokio::spawn(answer(call));
            }
        });
    }
}

impl Call {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn respond(self, response: impl IntoResponse) {
        let _ = self.reply.send(response.into_response());
    }

    pub fn answer(self, status: u16, body: Value) {
        self.respond((StatusCode::from_u16(status).unwrap(), axum::Json(body)));
    }

    pub fn ok(self) {
        self.answer(200, json!({"usage": {"prompt_tokens": 37, "completion_tokens": 16}}));
    }

    pub fn stream(self) -> Stream {
        self.stream_as("text/event-stream")
    }

    pub fn stream_as(self, content_type: &'static str) -> Stream {
        let (sender, mut chunks) = mpsc::channel(1);
        let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
            chunks.poll_recv(context)
        }));
        self.respond(([("content-type", content_type)], body));
        Stream(sender)
    }

    /// Resolves when the gateway has closed the connection.
    pub async fn cancelled(&mut self) {
        tokio::time::timeout(PATIENCE, self.reply.closed())
            .await
            .expect("the backend saw no close");
    }
}

/// A reply under way; it ends when this is dropped.
pub struct Stream(mpsc::Sender<std::io::Result<Bytes>>);

impl Stream {
    /// Returns whether the gateway is still there.
    pub async fn send(&self, chunk: impl Into<Bytes>) -> bool {
        self.0.send(Ok(chunk.into())).await.is_ok()
    }

    pub async fn finish(self) {
        self.send([USAGE, DONE].concat()).await;
    }

    pub async fn crash(self) {
        let _ = self.0.send(Err(std::io::ErrorKind::Other.into())).await;
    }

    pub async fn cancelled(&self) {
        tokio::time::timeout(PATIENCE, self.0.closed()).await.expect("the backend saw no close");
    }
}
