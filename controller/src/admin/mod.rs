//! The controller's admin port.

mod gauges;
mod inventory;

use std::sync::Arc;

use anteroom_admin::{Guard, Page};
use anteroom_config::Digest;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::state::Controller;
use crate::token::TokenFile;

type Shared = State<Arc<Controller>>;

pub fn router(controller: Arc<Controller>, token: Option<TokenFile>, is_loopback: bool) -> Router {
    let data = Router::new()
        .route(
            "/inventory",
            get(async |State(controller): Shared| Json(inventory::describe(&controller))),
        )
        .route(
            "/denials",
            get(async |State(controller): Shared| Json(controller.observer.recent.lock().clone())),
        )
        .route("/autoscalers", get(autoscalers))
        .route("/autoscalers/{namespace}/{name}", get(autoscaler));
    // While the file cannot be read, no token matches.
    let digest = |file: &TokenFile| {
        file.read().map_or(Digest([0; 32]), |token| Digest::of(token.as_bytes()))
    };
    Guard {
        token: Arc::new(move || token.as_ref().map(digest)),
        is_loopback,
        setting: "--admin-token-file",
    }
    .around(data, Page::Controller)
    .route("/readyz", get(ready))
    .route(
        "/metrics",
        get(async |State(controller): Shared| anteroom_admin::metrics(gauges::render(&controller))),
    )
    .with_state(controller)
}

async fn ready(State(controller): Shared) -> (StatusCode, String) {
    match controller.view.read().awaited.first() {
        Some(awaited) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for: {awaited}\n")),
        None => (StatusCode::OK, "ok\n".to_owned()),
    }
}

async fn autoscalers(State(controller): Shared) -> Json<Value> {
    let describe = |object: &Value| {
        let meta = &object["metadata"];
        json!({"namespace": meta["namespace"], "name": meta["name"], "spec": object["spec"], "status": object["status"]})
    };
    Json(controller.view.read().autoscalers.values().map(describe).collect())
}

/// Its status, once that has a count: KEDA must see an error rather than none.
async fn autoscaler(
    State(controller): Shared,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<Value>, (StatusCode, &'static str)> {
    let view = controller.view.read();
    let status =
        view.autoscalers.get(&format!("{namespace}/{name}")).map(|object| &object["status"]);
    match status {
        Some(status) if status["recommendedReplicas"].is_number() => Ok(Json(status.clone())),
        Some(_) => Err((
            StatusCode::SERVICE_UNAVAILABLE,
            "It has recommended nothing yet; see its conditions.\n",
        )),
        None => Err((StatusCode::NOT_FOUND, "No such InferenceAutoscaler.\n")),
    }
}
