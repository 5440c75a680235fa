//! Lets pages from the configured origins call the gateway.

use std::time::Duration;

use anteroom_config::Http;
use http::Method;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::lifecycle::exposed_headers;

/// How long a browser may remember a preflight, and so how long a removed origin may still send requests.
const MAX_AGE: Duration = Duration::from_secs(600);

/// `None` if no origin is allowed.
pub fn layer(origins: &[String]) -> Option<CorsLayer> {
    let allowed = match origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().filter_map(|it| Http::origin(it)?.parse().ok())),
    };
    let layer = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // `*` would not cover `authorization`, and SDKs keep adding headers of their own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(exposed_headers())
        .max_age(MAX_AGE);
    (!origins.is_empty()).then_some(layer)
}
