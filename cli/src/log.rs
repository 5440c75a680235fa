//! The process's own log: JSON lines on standard error, with a rate limit on each message.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Mutex, PoisonError};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// Lines that one log statement may write: a burst that covers a large pool's backends all
/// failing at once, then one a second.
const BURST: NonZeroU32 = NonZeroU32::new(200).unwrap();
const PER_SECOND: NonZeroU32 = NonZeroU32::MIN;
/// The target of the line that says how many were dropped.
const DROPPED: &str = "anteroom::dropped";

pub fn start(level: Level) {
    let ours = Targets::new().with_target("anteroom", level).with_default(Level::WARN);
    let lines = tracing_subscriber::fmt::layer().json().flatten_event(true).with_target(false);
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false).with_writer(anteroom_admin::STDERR.writer()))
        .with(FloodLimit::default())
        .with(ours)
        .init();
}

/// A limiter and a count of dropped lines for each log statement in the program.
#[derive(Default)]
struct FloodLimit(Mutex<HashMap<Identifier, (DefaultDirectRateLimiter, u64)>>);

impl<S: Subscriber> Layer<S> for FloodLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if event.metadata().target() == DROPPED {
            return true;
        }
        let mut statements = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (limiter, dropped) =
            statements.entry(event.metadata().callsite()).or_insert_with(|| {
                (RateLimiter::direct(Quota::per_second(PER_SECOND).allow_burst(BURST)), 0)
            });
        if limiter.check().is_err() {
            *dropped += 1;
            return false;
        }
        let lines = std::mem::take(dropped);
        drop(statements);
        if lines > 0 {
            tracing::warn!(target: DROPPED, lines, "lines like the next were too frequent, and were dropped");
        }
        true
    }
}
