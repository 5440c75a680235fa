//! The backends: who they are, whether they are well, and connections to them.

mod backend;
mod backend_set;
mod catalog;
mod client;
mod connector;
mod context;
mod discovery;
mod engine_metrics;
mod health;
mod outliers;
mod prefill;
mod probe;
mod response;
mod settings;

pub use backend::{Backend, Failure, Sender};
pub use backend_set::BackendSet;
pub use connector::read_certificates;
#[cfg(feature = "fuzz")]
pub use engine_metrics::fuzz_engine_metrics;
pub use outliers::Client;
pub use prefill::{Prefill, RequestKind};
pub use response::ResponseBody;
pub use settings::Settings;
