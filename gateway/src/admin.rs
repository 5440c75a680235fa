//! The admin port: health, metrics and signals.

use std::net::SocketAddr;
use std::sync::Arc;

use anteroom_admission::Signals;
use anteroom_config::Digest;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};

use crate::inbound::headers::bearer;
use crate::observe;
use crate::process::Phase;
use crate::state::Gateway;

type Shared = State<Arc<Gateway>>;

pub fn router(gateway: Arc<Gateway>, address: SocketAddr) -> Router {
    let guard =
        middleware::from_fn_with_state((gateway.clone(), address.ip().is_loopback()), guard);
    Router::new()
        .route("/signals", get(signals))
        .layer(guard)
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(gateway)
}

/// A configured token is required wherever the port listens. With none, only loopback is open.
async fn guard(
    State((gateway, is_loopback)): State<(Arc<Gateway>, bool)>,
    request: Request,
    next: Next,
) -> Response {
    let message = match gateway.plan.load().admin_token {
        Some(token) if bearer(request.headers()).map(Digest::of) == Some(token) => None,
        Some(_) => Some("Send the admin token as `Authorization: Bearer`.\n"),
        None if is_loopback => None,
        None => Some("Off loopback this needs a token. Set `admin.token` in the configuration.\n"),
    };
    match message {
        Some(message) => {
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message)
                .into_response()
        }
        None => next.run(request).await,
    }
}

async fn ready(State(gateway): Shared) -> (StatusCode, &'static str) {
    match gateway.lifecycle.phase() {
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Serving | Phase::HandingOver => (StatusCode::OK, "ok\n"),
        Phase::Leaving | Phase::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

async fn metrics(State(gateway): Shared) -> Response {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    match observe::render(&gateway) {
        Ok(page) => ([(header::CONTENT_TYPE, OPEN_METRICS)], page).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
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
