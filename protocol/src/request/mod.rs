//! Reading and editing a request's body.

mod content;
mod fields;
mod form;
mod inspect;
mod prompt;
mod rewrite;
mod steering;

pub use fields::Fields;
pub use form::{Form, TOKENS_PER_SECOND};
pub use inspect::{Inspection, LIMIT_FIELDS, RequestSize, inspect};
pub use rewrite::{rewrite, with_adapter};
#[cfg(feature = "fuzz")]
pub use steering::steers_the_engine;
