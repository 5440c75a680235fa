//! Decides a backend's health from its probes and from how its requests end. It is told the time.

use std::time::{Duration, Instant};

use anteroom_admission::Health;

/// Failed requests in a row that eject a backend, and unanswered probes that take it down.
const FAILURES_TO_EJECT: u32 = 3;
const TIMEOUTS_TO_GO_DOWN: u32 = 2;
/// An ejection lasts this long, doubling each time until a request succeeds.
const FIRST_EJECTION: Duration = Duration::from_secs(5);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    ProbePassed,
    /// It answered that it is not ready.
    ProbeFailed,
    ProbeTimedOut,
    Unreachable,
    Served,
    Failed,
}

#[derive(Default)]
pub struct HealthTracker {
    pub health: Health,
    failures: u32,
    timeouts: u32,
    /// When the latest ejection began, and its length.
    ejection: Option<(Instant, Duration)>,
}

impl HealthTracker {
    pub fn is_unresponsive(&self) -> bool {
        self.timeouts >= TIMEOUTS_TO_GO_DOWN
    }

    pub fn observe(&mut self, now: Instant, observation: Observation) {
        let ejected = self.ejection.is_some_and(|(since, length)| now < since + length);
        self.timeouts = match observation {
            Observation::ProbeTimedOut => self.timeouts.saturating_add(1),
            Observation::Failed => self.timeouts,
            _ => 0,
        };
        self.health = match observation {
            Observation::ProbePassed if ejected => Health::Suspect,
            Observation::ProbePassed => Health::Up,
            Observation::ProbeFailed => Health::Down,
            Observation::ProbeTimedOut if self.timeouts >= TIMEOUTS_TO_GO_DOWN => Health::Down,
            Observation::ProbeTimedOut => self.health,
            Observation::Unreachable => Health::Suspect,
            Observation::Served => {
                (self.failures, self.ejection) = (0, None);
                // A server that is shutting down fails its probe while it finishes its streams.
                if self.health == Health::Down { Health::Down } else { Health::Up }
            }
            Observation::Failed => {
                self.failures = self.failures.saturating_add(1);
                if self.failures < FAILURES_TO_EJECT || ejected {
                    return;
                }
                let length = self
                    .ejection
                    .map_or(FIRST_EJECTION, |(_, last)| (last * 2).min(LONGEST_EJECTION));
                self.ejection = Some((now, length));
                self.health.max(Health::Suspect)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{Observation::*, *};

    #[test]
    fn a_backend_that_passes_probes_but_fails_requests_stays_out_longer_each_time() {
        let (start, mut tracker) = (Instant::now(), HealthTracker::default());
        let mut see = |second, observation| {
            tracker.observe(start + Duration::from_secs(second), observation);
            tracker.health
        };
        assert_eq!(
            [see(0, Failed), see(0, Failed), see(0, Failed)],
            [Health::Up, Health::Up, Health::Suspect]
        );
        assert_eq!([see(4, ProbePassed), see(5, ProbePassed)], [Health::Suspect, Health::Up]);
        assert_eq!([see(6, Failed), see(15, ProbePassed)], [Health::Suspect, Health::Suspect]);
        assert_eq!([see(16, ProbePassed), see(17, Served), see(18, Failed)], [Health::Up; 3]);
        assert_eq!([see(19, ProbeTimedOut), see(20, ProbeTimedOut)], [Health::Up, Health::Down]);
    }
}
