//! What operators see of requests: metrics, the access log, and what the dashboard shows.

mod access_log;
mod activity;
mod gauges;
mod metrics;
mod overview;
mod timeline;

pub use access_log::AccessLog;
pub use activity::Activity;
pub use gauges::render;
pub use metrics::{LatestSeries, Metrics};
pub use overview::overview;
pub use timeline::{Timeline, keep_timeline};
