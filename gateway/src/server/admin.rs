//! The admin port: health, metrics, signals, the dashboard, usage and keys.

use std::net::SocketAddr;
use std::sync::Arc;

use anteroom_admin::{Guard, Page};
use anteroom_admission::Signals;
use anteroom_config::Secret;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get};
use axum::{Json, Router};

use super::accounts;
use super::gateway::Gateway;
use super::shutdown::Phase;
use crate::frontend::check_head;
use crate::telemetry::Live;

type Shared = State<Arc<Gateway>>;

pub fn router(gateway: Arc<Gateway>, address: SocketAddr) -> Router {
    let (own, other) = (gateway.clone(), gateway.clone());
    let guard = Guard {
        token: Arc::new(move || {
            let routing = own.frontend.routing();
            routing.config.admin.token.as_ref().map(Secret::digest)
        }),
        is_loopback: address.ip().is_loopback(),
        has_public_metrics: Arc::new(move || other.frontend.routing().config.admin.public_metrics),
        setting: "`admin.token` in the configuration",
    };
    let of_pool =
        async |State(gateway): Shared, Path(pool): Path<String>| Json(overview(&gateway, &pool));
    let data = Router::new()
        .route("/signals", get(signals))
        .route("/usage", get(accounts::usage))
        .route("/requests/{id}", get(request))
        .route("/overview/", get(async |State(gateway): Shared| Json(overview(&gateway, ""))))
        .route("/overview/{pool}", get(of_pool));
    let keys = Router::new()
        .route("/keys", get(accounts::list_keys).post(accounts::create_key))
        .route("/keys/{tenant}/{name}", delete(accounts::revoke_key));
    let keys = guard.clone().always(keys);
    guard
        .around(data, get(metrics), Page::Gateway)
        .merge(keys)
        .route("/readyz", get(ready))
        .layer(map_request(async |request: Request| {
            let checked = check_head(request.version(), request.uri(), request.headers());
            checked.map(|()| request).map_err(|rejection| rejection.status())
        }))
        .with_state(gateway)
}

async fn ready(State(gateway): Shared) -> (StatusCode, &'static str) {
    match gateway.process.phase() {
        Phase::Starting if gateway.scheduler.redis_status().is_some_and(|it| it.is_fallback) => {
            (StatusCode::SERVICE_UNAVAILABLE, "starting; Redis has not answered\n")
        }
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Serving | Phase::HandingOver => (StatusCode::OK, "ok\n"),
        Phase::Leaving | Phase::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

async fn signals(State(gateway): Shared) -> Json<Signals> {
    let (instance, scheduler) = (gateway.instance.clone(), &gateway.scheduler);
    Json(Signals { instance, uptime: scheduler.uptime(), pools: scheduler.signals() })
}

async fn metrics(State(gateway): Shared) -> Response {
    let store = gateway.storage.as_ref().map(|storage| storage.status());
    anteroom_admin::metrics(gateway.telemetry.render(gateway.status(), store))
}

async fn request(State(gateway): Shared, Path(id): Path<String>) -> Response {
    let unknown =
        (StatusCode::NOT_FOUND, "No request with that id has lately ended on this gateway.\n");
    gateway.telemetry.find_request(&id).map(Json).ok_or(unknown).into_response()
}

fn overview(gateway: &Gateway, pool: &str) -> serde_json::Value {
    let (routing, status) = (gateway.frontend.routing(), gateway.status());
    let live = Live {
        is_draining: gateway.process.phase() > Phase::Serving,
        tenants: &|also| gateway.scheduler.tenants(also),
        predictions: gateway.scheduler.predictions(),
        events: &|name| {
            routing
                .pools
                .iter()
                .filter(|it| *it.name == *name)
                .flat_map(|it| it.backends.events())
                .collect()
        },
    };
    let mut overview = gateway.telemetry.overview(&routing.config, &status, &live, pool);
    (overview["usage"], overview["batches"]) =
        gateway.storage.as_ref().map(|storage| storage.overview()).unwrap_or_default();
    overview
}
