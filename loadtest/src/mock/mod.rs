//! The simulated engine behind vLLM's routes.

mod driver;
mod metrics;
mod prompt;
mod wire;

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use bytes::Bytes;
use serde_json::json;
use tokio::net::TcpListener;

use self::driver::{Driver, Generation};
use self::prompt::Body;
use self::wire::{Api, Reply};
use crate::engine::{Profile, Refusal};

const MAX_BODY: usize = 64 << 20;

struct Mock {
    model: String,
    profile: Profile,
    driver: Arc<Driver>,
}

/// Serves until `stop` resolves and the requests under way have finished.
pub async fn serve(
    listener: TcpListener,
    model: String,
    profile: Profile,
    stop: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let driver = Arc::new(Driver::new(profile));
    let routes = [
        ("/v1/chat/completions", Api::Chat),
        ("/v1/completions", Api::Completions),
        ("/v1/responses", Api::Responses),
        ("/v1/messages", Api::Messages),
        ("/v1/embeddings", Api::Embeddings),
        ("/v1/rerank", Api::Rerank),
        ("/v2/rerank", Api::Rerank),
        ("/rerank", Api::Rerank),
    ];
    let router = (routes.into_iter())
        .fold(Router::new(), |router, (path, api)| {
            router.route(path, post(move |State(mock), body| infer(mock, api, body)))
        })
        .route("/health", get(async || ()))
        .route("/v1/models", get(models))
        .route(
            "/metrics",
            get(async |State(mock): State<Arc<Mock>>| {
                metrics::render(&mock.driver.state.lock(), &mock.model)
            }),
        )
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(Arc::new(Mock { model, profile, driver: driver.clone() }));
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::select! {
        result = axum::serve(listener, router).with_graceful_shutdown(stop) => result,
        () = driver.run() => Ok(()),
    }
}

async fn models(State(mock): State<Arc<Mock>>) -> Response {
    let length = mock.profile.longest_sequence();
    let model = json!({"id": mock.model, "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": length});
    Json(json!({"object": "list", "data": [model]})).into_response()
}

fn error(status: StatusCode, kind: &str, message: &str) -> Response {
    let error = json!({"message": message, "type": kind, "param": null, "code": status.as_u16()});
    (status, Json(json!({"error": error}))).into_response()
}

async fn infer(mock: Arc<Mock>, api: Api, body: Bytes) -> Response {
    let bad = |message: &str| error(StatusCode::BAD_REQUEST, "BadRequestError", message);
    let body: Body = match serde_json::from_slice(&body) {
        Ok(body) => body,
        Err(mistake) => return bad(&mistake.to_string()),
    };
    if body.model.as_ref().is_some_and(|model| *model != mock.model) {
        return error(StatusCode::NOT_FOUND, "NotFoundError", "The model does not exist.");
    }
    let generates = !matches!(api, Api::Embeddings | Api::Rerank);
    let streamed = generates && body.stream == Some(true);
    let include_usage = body.stream_options.as_ref().and_then(|options| options.include_usage);
    if include_usage.is_some() && !streamed {
        return bad("Stream options can only be defined when `stream=True`.");
    }
    let limit =
        if generates { body.limit().or((api == Api::Completions).then_some(16)) } else { Some(1) };
    let sequences = body.sequences(
        !generates || api == Api::Completions,
        limit,
        mock.profile.block_size as usize,
    );
    if sequences.is_empty() {
        return bad("The request has no prompt.");
    }
    let mut reply = Reply {
        api,
        id: format!("mock-{:016x}", rand::random::<u64>()),
        model: mock.model.clone(),
        created: chrono::Utc::now().timestamp(),
        include_usage: include_usage == Some(true),
        is_limited: limit.is_some(),
        prompt_tokens: sequences
            .iter()
            .step_by(body.copies())
            .map(|request| u64::from(request.prompt))
            .sum(),
        cached_tokens: 0,
        lengths: vec![0; sequences.len()],
    };
    let mut generation = match mock.driver.submit(sequences) {
        Ok(generation) => generation,
        Err(Refusal::TooLong) => {
            return bad("The prompt exceeds this model's maximum context length.");
        }
        Err(Refusal::QueueFull) => {
            return error(
                StatusCode::SERVICE_UNAVAILABLE,
                "Service Unavailable",
                "The engine is busy.",
            );
        }
    };
    if !streamed {
        while advance(&mut generation, &mut reply).await.is_some() {}
        return Json(reply.whole()).into_response();
    }
    // Like vLLM, it sends its headers before the request has left the queue.
    let events = futures_util::stream::unfold(Some((generation, reply)), async |state| {
        let (mut generation, mut reply) = state?;
        Some(match advance(&mut generation, &mut reply).await {
            Some((index, token)) => {
                (Ok::<_, Infallible>(reply.events(index, token)), Some((generation, reply)))
            }
            None => (Ok(reply.closing()), None),
        })
    });
    (
        [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8")],
        axum::body::Body::from_stream(events),
    )
        .into_response()
}

/// Counts the next token into the reply, and says which sequence it belongs to.
async fn advance(
    generation: &mut Generation,
    reply: &mut Reply,
) -> Option<(usize, crate::engine::Token)> {
    let token = generation.tokens.recv().await?;
    let index = (token.id - generation.ids.start) as usize;
    reply.lengths[index] = token.number;
    if index == 0 {
        reply.cached_tokens = token.cached.into();
    }
    Some((index, token))
}
