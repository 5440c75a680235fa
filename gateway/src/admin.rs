//! The admin port: health, metrics, signals and the dashboard.

use std::net::SocketAddr;
use std::sync::Arc;

use anteroom_admin::{Guard, Page};
use anteroom_admission::Signals;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};

use crate::observe::{self, overview};
use crate::process::Phase;
use crate::state::Gateway;

type Shared = State<Arc<Gateway>>;

pub fn router(gateway: Arc<Gateway>, address: SocketAddr) -> Router {
    let own = gateway.clone();
    let guard = Guard {
        token: Arc::new(move || own.plan.load().admin_token),
        is_loopback: address.ip().is_loopback(),
        setting: "`admin.token` in the configuration",
    };
    let of_pool =
        async |State(gateway): Shared, Path(pool): Path<String>| Json(overview(&gateway, &pool));
    let data = Router::new()
        .route("/signals", get(signals))
        .route("/overview/", get(async |State(gateway): Shared| Json(overview(&gateway, ""))))
        .route("/overview/{pool}", get(of_pool));
    guard
        .around(data, Page::Gateway)
        .route("/readyz", get(ready))
        .route(
            "/metrics",
            get(async |State(gateway): Shared| anteroom_admin::metrics(observe::render(&gateway))),
        )
        .with_state(gateway)
}

async fn ready(State(gateway): Shared) -> (StatusCode, &'static str) {
    match gateway.lifecycle.phase() {
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Serving | Phase::HandingOver => (StatusCode::OK, "ok\n"),
        Phase::Leaving | Phase::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

async fn signals(State(gateway): Shared) -> Json<Signals> {
    let instance = gateway.instance.clone();
    Json(gateway.desk.decide(|admission, now| Signals {
        instance,
        uptime: now,
        pools: admission.signals(),
    }))
}
