//! What the pacer knows of one request on its backend.

use super::job::{Job, Load};
use super::model::Work;
use super::tuning::TUNING;
use crate::Seconds;

pub type InFlightId = usize;

#[derive(Clone, Copy, Debug)]
pub struct InFlight {
    pub job: Job,
    /// The engine's totals when it was sent, and the sequences in flight with it.
    pub sent: Totals,
    pub sent_among: f64,
    /// The prefill that the engine had still to do when it was sent.
    pub backlog_ahead: Work,
    /// When its first token is predicted, and how far out such predictions then were.
    pub due: Seconds,
    pub due_error: Seconds,
    /// Whether the engine is known to have started it.
    pub is_started: bool,
    /// False if it waited in the engine's queue, or the gateway stalled while it ran. Its total
    /// time then says nothing of the engine's speed.
    pub is_timing_valid: bool,
    /// Whether the engine was seen to queue before this started.
    pub is_queued: bool,
    /// How long the gateway itself was held up while it awaited the start.
    pub stalled: Seconds,
    pub stream: Option<Stream>,
}

/// The output that a request has streamed so far.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub first_token: Seconds,
    pub tokens: f64,
    /// Whether it has reported more than once. A silent stream reports only at its end.
    pub is_live: bool,
    /// Where its next timing starts, and its tokens by then.
    pub timed_from: Option<(Totals, f64)>,
}

/// An engine's running totals at one moment. The difference of two is what it did in between.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub time: Seconds,
    /// Decoding steps, by the model.
    pub steps: f64,
    /// Load multiplied by seconds.
    pub load_time: Load,
    pub prefill: Work,
    /// How far `prefill` may be out, since what was under way may or may not have been done.
    pub uncertainty: Seconds,
}

impl InFlight {
    /// Whether a first token at `now` would be too late to be ordinary.
    pub fn is_overdue(&self, now: Seconds) -> bool {
        is_overdue(now - self.stalled - self.due_error - self.sent.time, self.due - self.sent.time)
    }
}

pub fn is_overdue(took: Seconds, predicted: Seconds) -> bool {
    let (factor, allowance) = TUNING.overdue;
    took > factor * predicted + allowance
}
