//! The simulated engine behind vLLM's routes.

mod choice;
mod driver;
mod metrics;
mod model;
mod prompt;
#[cfg(test)]
mod tests;
mod wire;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use bytes::Bytes;
use serde_json::json;
use tokio::net::TcpListener;

use self::choice::Finish;
use self::driver::{Driver, Generation};
use self::model::BYTES_PER_TOKEN;
use self::prompt::Body;
use self::wire::{Api, Reply};
use crate::engine::{Profile, Refusal};

const MAX_BODY: usize = 64 << 20;

pub struct Options {
    /// The name that it serves.
    pub model: String,
    pub profile: Profile,
    /// Answers from the beginning when asked to continue a message, as some models' templates do.
    pub ignore_prefill: bool,
    /// How long requests may go on once the mock is told to stop. Then they are aborted.
    pub shutdown_timeout: Duration,
}

impl Options {
    pub fn new(model: &str, profile: Profile) -> Self {
        let model = model.to_owned();
        Self { model, profile, ignore_prefill: false, shutdown_timeout: Duration::ZERO }
    }
}

struct Mock {
    options: Options,
    driver: Arc<Driver>,
}

/// Serves until `stop` resolves and the requests under way have finished or been aborted.
pub async fn serve(
    listener: TcpListener,
    options: Options,
    stop: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let driver = Arc::new(Driver::new(options.profile.clone()));
    let (stopping, timeout) = (driver.clone(), options.shutdown_timeout);
    let stop = async move {
        stop.await;
        tokio::spawn(async move {
            tokio::time::sleep(timeout).await;
            stopping.shut_down();
        });
    };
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
        .route("/tokenize", post(tokenize))
        .route(
            "/metrics",
            get(async |State(mock): State<Arc<Mock>>| {
                metrics::render(&mock.driver.state.lock(), &mock.options.model)
            }),
        )
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(Arc::new(Mock { options, driver: driver.clone() }));
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::select! {
        result = axum::serve(listener, router).with_graceful_shutdown(stop) => result,
        () = driver.run() => Ok(()),
    }
}

async fn models(State(mock): State<Arc<Mock>>) -> Response {
    let length = mock.options.profile.longest_sequence();
    let model = json!({"id": mock.options.model, "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": length});
    Json(json!({"object": "list", "data": [model]})).into_response()
}

async fn tokenize(Json(body): Json<serde_json::Value>) -> Response {
    let count = body["prompt"].as_str().map_or(0, |text| text.len() / BYTES_PER_TOKEN);
    Json(json!({"count": count, "tokens": vec![0; count]})).into_response()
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
    if body.model.as_ref().is_some_and(|model| *model != mock.options.model) {
        return error(StatusCode::NOT_FOUND, "NotFoundError", "The model does not exist.");
    }
    if let Err(mistake) = body.check(api) {
        return bad(mistake);
    }
    let too_long = || bad("The prompt exceeds this model's maximum context length.");
    let Options { model, profile, ignore_prefill, .. } = &mock.options;
    let Some((sequences, choices)) = body.sequences(api, profile, *ignore_prefill) else {
        return too_long();
    };
    let prompts = sequences.iter().step_by(body.copies());
    let stream_options = body.stream_options.unwrap_or_default();
    let include_usage = stream_options.include_usage == Some(true);
    let reply = Reply {
        api,
        id: format!("mock-{:016x}", rand::random::<u64>()),
        model: model.clone(),
        created: chrono::Utc::now().timestamp(),
        include_usage,
        continuous_usage: include_usage && stream_options.continuous_usage_stats == Some(true),
        prompt_tokens: prompts.map(|request| u64::from(request.prompt)).sum(),
        cached_tokens: 0,
        is_open: vec![false; choices.len()],
        choices,
        stops: body.stops(),
    };
    match mock.driver.submit(sequences) {
        Ok(generation) if api.generates() && body.stream == Some(true) => stream(generation, reply),
        Ok(generation) => whole(generation, reply).await,
        Err(Refusal::TooLong) => too_long(),
        Err(Refusal::QueueFull) => {
            error(StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable", "The engine is busy.")
        }
    }
}

async fn whole(mut generation: Generation, mut reply: Reply) -> Response {
    while next_chunk(&mut generation, &mut reply).await.is_some() {}
    Json(reply.whole()).into_response()
}

/// Like vLLM, it sends its headers before the request has left the queue.
fn stream(generation: Generation, reply: Reply) -> Response {
    let events = futures_util::stream::unfold(Some((generation, reply)), async |state| {
        let (mut generation, mut reply) = state?;
        Some(match next_chunk(&mut generation, &mut reply).await {
            Some(index) => (Ok::<_, Infallible>(reply.events(index)), Some((generation, reply))),
            None => (Ok(reply.closing()), None),
        })
    });
    let body = axum::body::Body::from_stream(events);
    ([(header::CONTENT_TYPE, "text/event-stream; charset=utf-8")], body).into_response()
}

/// Adds tokens to the reply until a choice has a chunk to send, and returns that choice's index.
/// Returns `None` once every choice has ended.
async fn next_chunk(generation: &mut Generation, reply: &mut Reply) -> Option<usize> {
    while let Some((index, token)) = generation.next().await {
        let choice = &mut reply.choices[index];
        if choice.finish.is_some() {
            // The engine made this token before it heard that a stop string had matched.
            continue;
        }
        choice.push(token, &reply.stops);
        if index == 0 {
            reply.cached_tokens = token.cached.into();
        }
        if choice.finish.is_some() {
            generation.abort(index);
        }
        if token.ends_chunk || choice.finish.is_some() {
            return Some(index);
        }
    }
    let aborted = reply.choices.iter().position(|choice| choice.finish.is_none())?;
    reply.choices[aborted].finish = Some(Finish::Abort);
    Some(aborted)
}
