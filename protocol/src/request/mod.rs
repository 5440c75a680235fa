//! Reading and editing a request's body.

mod fields;
mod inspect;
mod rewrite;

pub use fields::Fields;
pub use inspect::{Inspection, LIMIT_FIELDS, RequestSize, inspect};
pub use rewrite::rewrite;
#[cfg(feature = "fuzz")]
pub use rewrite::steers_the_engine;
