//! The controller's admin port.

use std::sync::Arc;

use anteroom_config::Digest;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::inventory::Node;
use crate::state::Controller;

type Shared = State<Arc<Controller>>;

/// Everything but health and metrics needs the token if there is one, and off loopback is closed
/// without.
pub fn router(controller: Arc<Controller>, token: Option<Digest>, is_loopback: bool) -> Router {
    let guard = move |request: Request, next: Next| async move {
        let given = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        match token.map_or(is_loopback, |token| given.map(Digest::of) == Some(token)) {
            true => next.run(request).await,
            false => (
                StatusCode::UNAUTHORIZED,
                "Send the token from --admin-token-file as `Authorization: Bearer`.\n",
            )
                .into_response(),
        }
    };
    Router::new()
        .route("/inventory", get(inventory))
        .route(
            "/denials",
            get(async |State(controller): Shared| Json(controller.observer.recent.lock().clone())),
        )
        .layer(from_fn(guard))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(controller)
}

async fn ready(State(controller): Shared) -> (StatusCode, String) {
    match controller.view.read().awaited.first() {
        Some(awaited) => (StatusCode::SERVICE_UNAVAILABLE, format!("waiting for: {awaited}\n")),
        None => (StatusCode::OK, "ok\n".to_owned()),
    }
}

async fn metrics(State(controller): Shared) -> impl IntoResponse {
    let page = controller
        .observer
        .render(&controller.view.read(), controller.is_stale())
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page)
}

fn describe(name: &str, node: &Node) -> Value {
    let resources = node.offers.iter().map(|(resource, offer)| {
        let shared = if offer.shares > 1.0 { node.devices(resource) } else { Vec::new() };
        let devices = shared.iter().map(|device| {
            json!({"pods": device.residents.len(), "usedBytes": device.used, "headroomBytes": offer.memory.map(|memory| (memory - device.used).max(0.0))})
        });
        json!({
            "name": resource, "allocatable": offer.units, "used": offer.units - node.free_units(resource), "gpusPerUnit": offer.fraction,
            "deviceBytes": offer.memory, "headroomBytes": node.headroom(resource), "sharedDevices": devices.collect::<Value>(),
        })
    });
    json!({"name": name, "product": node.product, "gpus": node.gpus(), "lastTenant": node.last_tenant, "resources": resources.collect::<Value>()})
}

async fn inventory(State(controller): Shared) -> Json<Value> {
    let view = controller.view.read();
    let nodes = view
        .inventory
        .nodes
        .iter()
        .filter(|(_, node)| !node.offers.is_empty())
        .map(|(name, node)| describe(name, node));
    let held: Value = view.inventory.tally.namespaces().collect();
    Json(
        json!({"gpus": view.inventory.gpus(), "heldByNamespace": held, "spendByNamespace": view.spend, "nodes": nodes.collect::<Value>()}),
    )
}
