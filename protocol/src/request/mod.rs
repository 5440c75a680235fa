//! Reading and editing a request's body.

mod fields;
mod inspect;
mod rewrite;

pub use inspect::{Inspection, RequestSize, inspect};
pub use rewrite::rewrite;
#[cfg(feature = "fuzz")]
pub use rewrite::steers_the_engine;
