//! The controller's admin port.

use std::sync::Arc;

use anteroom_admin::{Guard, Page};
use anteroom_config::Digest;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{inventory, metrics};
use crate::kube::{Cluster, TokenFile};
use crate::webhook::DecisionLog;

type Shared = State<Arc<Cluster>>;

pub fn router(
    cluster: Arc<Cluster>,
    log: Arc<DecisionLog>,
    token: Option<TokenFile>,
    is_loopback: bool,
    has_public_metrics: bool,
) -> Router {
    let (denials, unjudged) = (log.clone(), log.clone());
    let metrics = async move |State(cluster): Shared| {
        anteroom_admin::metrics(metrics::render(&cluster, &log))
    };
    let data = Router::new()
        .route(
            "/inventory",
            get(async |State(cluster): Shared| Json(inventory::describe(&cluster))),
        )
        .route("/denials", get(async move || Json(denials.denials.list())))
        .route("/unjudged", get(async move || Json(unjudged.unjudged.list())))
        .route("/held", get(async |State(cluster): Shared| Json(inventory::held(&cluster))))
        .route("/autoscalers", get(autoscalers))
        .route("/autoscalers/{namespace}/{name}", get(autoscaler));
    // While the file cannot be read, no token matches.
    let digest = |file: &TokenFile| {
        file.read().map_or(Digest([0; 32]), |token| Digest::of(token.as_bytes()))
    };
    let token = Arc::new(move || token.as_ref().map(digest));
    let guard = Guard {
        token,
        is_loopback,
        has_public_metrics: Arc::new(move || has_public_metrics),
        setting: "--admin-token-file",
    };
    let guarded = guard.around(data, get(metrics), Page::Controller);
    guarded.route("/readyz", get(ready)).with_state(cluster)
}

async fn ready(State(cluster): Shared) -> (StatusCode, String) {
    match cluster.cache.read().unsynced.first() {
        Some(unsynced) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for: {unsynced}\n")),
        None => (StatusCode::OK, "ok\n".to_owned()),
    }
}

async fn autoscalers(State(cluster): Shared) -> Json<Value> {
    let describe = |object: &Value| {
        let meta = &object["metadata"];
        json!({"namespace": meta["namespace"], "name": meta["name"], "spec": object["spec"], "status": object["status"]})
    };
    Json(cluster.cache.read().autoscalers.values().map(describe).collect())
}

/// One autoscaler's status. Until it has a count this is an error, so that KEDA does not read 0.
async fn autoscaler(
    State(cluster): Shared,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<Value>, (StatusCode, &'static str)> {
    let cache = cluster.cache.read();
    let status =
        cache.autoscalers.get(&format!("{namespace}/{name}")).map(|object| &object["status"]);
    match status {
        Some(status) if status["recommendedReplicas"].is_number() => Ok(Json(status.clone())),
        Some(_) => Err((
            StatusCode::SERVICE_UNAVAILABLE,
            "It has recommended nothing yet; see its conditions.\n",
        )),
        None => Err((StatusCode::NOT_FOUND, "No such InferenceAutoscaler.\n")),
    }
}
