//! What the gateway's and the controller's operators see in common: the admin token's guard, the dashboard,
//! and log output.

mod output;
mod page;

use std::sync::Arc;

use anteroom_config::Digest;
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn, map_request};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};

pub use self::output::{Output, STDERR};
pub use self::page::Page;

const METRICS: &str = "/metrics";

/// The token in an `Authorization` header.
pub fn bearer(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

/// A configured token is required wherever the port listens. With none, only loopback is open.
#[derive(Clone)]
pub struct Guard {
    pub token: Arc<dyn Fn() -> Option<Digest> + Send + Sync>,
    pub is_loopback: bool,
    /// Whether the operator has opened `/metrics` to anyone.
    pub has_public_metrics: Arc<dyn Fn() -> bool + Send + Sync>,
    /// The flag or field that sets a token, named in the error message.
    pub setting: &'static str,
}

impl Guard {
    fn rejection(&self, headers: &HeaderMap) -> Option<String> {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| bearer(value.as_bytes()));
        match (self.token)() {
            Some(token) if given.map(Digest::of) == Some(token) => None,
            Some(_) => Some("Send the admin token as `Authorization: Bearer`.\n".to_owned()),
            None if self.is_loopback => None,
            None => Some(format!("Off loopback this needs a token. Set {}.\n", self.setting)),
        }
    }

    /// Guards routes that need the token on loopback too, since any local program or web page could call them.
    pub fn always<S: Clone + Send + Sync + 'static>(self, routes: Router<S>) -> Router<S> {
        routes.route_layer(map_request(move |request: Request| {
            let rejection = match (self.token)() {
                Some(_) => self.rejection(request.headers()),
                None => Some(format!("This always needs a token. Set {}.\n", self.setting)),
            };
            async { rejection.map_or(Ok(request), |message| Err(unauthorized(message))) }
        }))
    }

    /// Guards the routes of `data` and, off loopback, `metrics`. Adds the dashboard and `/healthz`.
    pub fn around<S: Clone + Send + Sync + 'static>(
        self,
        data: Router<S>,
        metrics: MethodRouter<S>,
        page: Page,
    ) -> Router<S> {
        let (own, document) = (self.clone(), page.document());
        let check = move |request: Request, next: Next| {
            let is_open =
                request.uri().path() == METRICS && (own.is_loopback || (own.has_public_metrics)());
            let rejection = own.rejection(request.headers()).filter(|_| !is_open);
            async move {
                match rejection {
                    Some(message) => unauthorized(message),
                    None => next.run(request).await,
                }
            }
        };
        // A browser cannot send a token with its first request. The page holds no data, so it is
        // also the body of the refusal, and asks for the token itself.
        let dashboard = async move |headers: HeaderMap| match self.rejection(&headers) {
            Some(_) => unauthorized(document),
            None => document.into_response(),
        };
        data.route(METRICS, metrics)
            .route_layer(from_fn(check))
            .route("/", get(dashboard))
            .route("/healthz", get(async || "ok\n"))
    }
}

fn unauthorized(body: impl IntoResponse) -> Response {
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response()
}

/// The reply of `/metrics`.
pub fn metrics(page: Result<String, std::fmt::Error>) -> Response {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    match page {
        Ok(page) => ([(header::CONTENT_TYPE, OPEN_METRICS)], page).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
