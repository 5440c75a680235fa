//! Makes one answer of several requests to engines.
//!
//! No engine can resume a generation. A cut answer is continued by a new request, a *leg*, whose prompt
//! ends with the text so far ([`Continuation`]). The [`Splicer`] joins the legs' streams into one. For a
//! client that asked for no stream, the [`Assembler`] turns that into a whole reply.

mod assembler;
mod continuation;
mod edit;
mod embeddings;
mod event;
mod probe;
mod seam;
mod splicer;
#[cfg(test)]
mod tests;

pub use assembler::Assembler;
pub use continuation::{Continuation, as_stream};
pub use embeddings::EmbeddingParts;
pub use probe::PrefillProbe;
pub use splicer::{Break, Delivered, Splicer};
