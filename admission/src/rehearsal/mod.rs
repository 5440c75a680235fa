//! What a dry run predicts with: a model of the queue, and two corrections to what is learned from engines that
//! nothing protects from overload.

mod lengths;
mod queue;
mod throughput;

pub(crate) use self::lengths::Lengths;
pub(crate) use self::queue::{Entrant, Fate, Rehearsal};
pub(crate) use self::throughput::Throughput;
