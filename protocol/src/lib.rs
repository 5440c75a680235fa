//! The shapes of the OpenAI, Anthropic and TGI APIs: bytes in, bytes out, with no I/O and no clock.
//!
//! - [`Route`] lists what is served.
//! - [`inspect`] reads a request, and [`rewrite`] edits it for the backend.
//! - [`EventMeter`] counts the tokens of a streamed reply, and [`UsageScanner`] of a whole one.
//! - [`Edits`] says what is changed in a reply on its way out.
//! - [`Splicer`] joins the streams of an answer that was cut and continued.
//! - [`ApiError`] writes an error in the shape of the API that was called.

mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod json;
mod reply;
mod request;
mod route;
mod splice;

pub use error::{ApiError, InvalidRequest};
pub use reply::{
    Edits, EventMeter, ReplyEditor, ResponseTrail, Status, StreamError, Uncounted, Usage,
    UsageScanner, error_message, fault_of, usage_of_route,
};
pub use request::{Form, Inspection, RequestSize, inspect, rewrite, with_adapter};
pub use route::{Api, Dialect, MODELS, ROUTES, Route};
pub use splice::{
    Assembler, Break, Continuation, Delivered, EmbeddingParts, PrefillProbe, Splicer, as_stream,
};

/// Settings for a property test that runs the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
