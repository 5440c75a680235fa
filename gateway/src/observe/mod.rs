//! What operators see of requests: metrics and the access log.

mod access_log;
mod gauges;
mod metrics;

pub use access_log::AccessLog;
pub use gauges::render;
pub use metrics::Metrics;
