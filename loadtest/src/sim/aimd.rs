//! A plain additive-increase, multiplicative-decrease concurrency limit, to compare pacing with.
//! A request that meets its objectives raises it by one, and one that misses cuts it by a tenth.

const INITIAL_LIMIT: f64 = 20.0;
const BACKOFF: f64 = 0.9;

pub struct Aimd {
    limit: f64,
}

impl Default for Aimd {
    fn default() -> Self {
        Self { limit: INITIAL_LIMIT }
    }
}

impl Aimd {
    pub fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// A request has ended, while `running` were on each backend.
    pub fn observe(&mut self, met_objectives: bool, running: f64) {
        if !met_objectives {
            self.limit = (self.limit * BACKOFF).max(1.0);
        } else if 2.0 * running >= self.limit {
            self.limit += 1.0;
        }
    }
}
