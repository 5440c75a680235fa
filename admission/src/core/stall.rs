//! Notices when the gateway itself was held up, so that the delay is not put down to the engines.
//!
//! While requests are outstanding, admission asks to be woken at a steady pace. A call that comes
//! much later than it asked for means that the process was starved of CPU, or frozen.

use super::Admission;
use crate::Seconds;

pub(super) const HEARTBEAT: Seconds = 0.25;
/// A wake-up this late is a stall. Timers on a busy but healthy host are late by milliseconds.
const STALL: Seconds = 0.25;

impl Admission {
    /// Call first in every method that is told the time and learns from it.
    pub(super) fn note_time(&mut self, now: Seconds) {
        let since = std::mem::replace(&mut self.last_called, now);
        if self.requests.is_empty() || now - since < HEARTBEAT + STALL {
            return;
        }
        self.last_stall = Some(now);
        for pool in self.pools.all_mut() {
            pool.backends.all_mut().for_each(|backend| backend.pacer.discard_timings(now - since));
            pool.queue.classes.iter_mut().for_each(|queue| queue.drain.skip(since, now));
        }
    }
}
