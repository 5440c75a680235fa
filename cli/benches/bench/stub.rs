//! A backend that costs next to nothing, so that a proxy's own work shows.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use crate::harness::{CHAT, DONE, json};

pub const CHUNKS: usize = 200;
const CHUNK_GAP: Duration = Duration::from_millis(10);
const CHUNK: &str = concat!(
    r#"data: {"id":"chatcmpl-b7311ecaf130c7c0","object":"chat.completion.chunk","created":1798188315,"model":"m","choices":"#,
    r#"[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null,"token_ids":null}],"kv_transfer_params":null}"#,
    "\n\n"
);
/// A token for each chunk, or the gateway would take the backend's steps to be that much slower.
const USAGE: &str = concat!(
    r#"data: {"choices":[],"usage":{"prompt_tokens":500,"completion_tokens":200}}"#,
    "\n\n"
);

/// Returns its address. `x-stub: stream` asks for a stream, `x-stub: hold` for one that stays open
/// after its first chunk, and `x-stub: endless` for one that goes on as fast as it is read.
pub async fn start() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let router =
        (axum::Router::new().route(CHAT, post(answer))).route("/health", get(async || ())).route(
            "/v1/models",
            get(async || {
                axum::Json(json!({"object": "list", "data": [{"id": "m", "object": "model"}]}))
            }),
        );
    tokio::spawn(async {
        axum::serve(listener.tap_io(|stream| stream.set_nodelay(true).unwrap()), router).await
    });
    address
}

async fn answer(headers: HeaderMap, body: Bytes) -> Response {
    let events = match headers.get("x-stub").map(HeaderValue::as_bytes) {
        None => {
            let choice = json!({"index": 0, "message": {"role": "assistant", "content": " word".repeat(80)}, "finish_reason": "stop"});
            let usage = json!({"prompt_tokens": body.len() / 4, "completion_tokens": 80, "total_tokens": body.len() / 4 + 80});
            return axum::Json(json!({"id": "chatcmpl-1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage})).into_response();
        }
        Some(b"endless") => stream::repeat(CHUNK).boxed(),
        Some(b"hold") => stream::iter([CHUNK]).chain(stream::pending()).boxed(),
        Some(_) => {
            let paced = stream::repeat(CHUNK).take(CHUNKS).then(async |chunk| {
                tokio::time::sleep(CHUNK_GAP).await;
                chunk
            });
            paced.chain(stream::iter([USAGE, DONE])).boxed()
        }
    };
    ([("content-type", "text/event-stream")], Body::from_stream(events.map(Ok::<_, Infallible>)))
        .into_response()
}
