//! Notices pods that the scheduler cannot place although there seems to be room. It knows more than
//! the allocator does, such as pod affinity, host ports and volumes.

use anteroom_admission::Seconds;

use super::Pool;

/// How long the scheduler has to place a pod that has room. It backs off for up to 10 s.
const PATIENCE: Seconds = 20.0;
/// After a failure, one more replica is tried in free room this much later.
const RETRY: Seconds = 60.0;
/// Another pool's replica is removed for that try only this much later.
const RETRY_BY_MOVE: Seconds = 1800.0;

/// Each field is a count of placed replicas, and a time.
#[derive(Clone, Copy, Default)]
pub struct Setback {
    /// Since when a further replica has had room and no node.
    suspected: Option<(u32, Seconds)>,
    /// When that last went on for too long.
    failed: Option<(u32, Seconds)>,
}

impl Setback {
    /// Forgets a failure once the pool has got past it.
    pub fn review(&mut self, pool: &Pool) {
        // A pool that needs nothing of nodes is not told which of its replicas have one.
        let placed = if pool.pods.is_empty() { pool.replicas } else { pool.placed.len() as u32 };
        self.failed.take_if(|(most, _)| placed > *most);
    }

    /// `with_room` is how many of the replicas that were asked for seem to have room.
    pub fn observe(&mut self, now: Seconds, pool: &Pool, with_room: u32) {
        let placed = pool.placed.len() as u32;
        let is_stuck =
            !pool.pods.is_empty() && pool.unschedulable > pool.replicas.saturating_sub(with_room);
        let earlier = self.suspected.filter(|(count, _)| *count == placed);
        self.suspected = earlier.or(Some((placed, now))).filter(|_| is_stuck);
        if self.suspected.take_if(|(_, since)| now - *since >= PATIENCE).is_some() {
            self.failed = Some((placed, now));
        }
    }

    /// The most replicas that may be given room.
    pub fn schedulable(&self, now: Seconds) -> u32 {
        self.failed.map_or(u32::MAX, |(most, at)| most + u32::from(now - at >= RETRY))
    }

    /// Whether others may shrink for replica `number`, counted from 1.
    pub fn allows_move(&self, now: Seconds, number: u32) -> bool {
        self.failed.is_none_or(|(most, at)| number <= most || now - at >= RETRY_BY_MOVE)
    }
}
