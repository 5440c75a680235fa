//! Decides a backend's health from its probes and from what its engine does. It is told the time.

use std::time::{Duration, Instant};

use anteroom_admission::Health;

/// Unanswered probes that take a backend down, if nothing else is heard from it meanwhile.
const TIMEOUTS_TO_GO_DOWN: u32 = 2;
/// An ejection lasts this long, doubling each time until a request succeeds.
const FIRST_EJECTION: Duration = Duration::from_secs(5);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);
/// How long requests may wait on an engine that shows no progress before it is suspect: with counters that
/// move at every step, and without. A prefill can be this long, and the engine is busy then anyway.
const STALL_WITH_COUNTERS: Duration = Duration::from_secs(5);
const STALL_WITHOUT_COUNTERS: Duration = Duration::from_secs(10);
/// No single step takes this long.
const STALL_TO_GO_DOWN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    ProbePassed,
    /// It answered that it is not ready.
    ProbeFailed,
    ProbeTimedOut,
    Unreachable,
    Served,
    /// It fails requests that its peers serve.
    Ejected,
    /// What its metrics say of vLLM's sleep mode.
    Asleep(bool),
    /// One of the next three comes every second. A reply or a counter has moved on.
    Progressed,
    /// Requests have waited on it for this much longer, and nothing has moved.
    Stalled {
        time: Duration,
        has_counters: bool,
    },
    Idle,
}

#[derive(Default)]
pub struct HealthTracker {
    pub health: Health,
    /// What the latest probe or connection found.
    probed: Health,
    timeouts: u32,
    is_asleep: bool,
    /// When the latest ejection began, and its length.
    ejection: Option<(Instant, Duration)>,
    /// How long requests have waited since the engine last moved, and until when that makes it suspect.
    stall: Duration,
    stalled_until: Option<Instant>,
    is_frozen: bool,
}

impl HealthTracker {
    /// Whether its requests have no hope of an answer.
    pub fn is_unresponsive(&self) -> bool {
        self.timeouts >= TIMEOUTS_TO_GO_DOWN || self.is_asleep
    }

    pub fn observe(&mut self, now: Instant, observation: Observation) {
        let is_ejected =
            |this: &Self| this.ejection.is_some_and(|(since, length)| now < since + length);
        match observation {
            Observation::ProbePassed => (self.probed, self.timeouts) = (Health::Up, 0),
            Observation::ProbeFailed => (self.probed, self.timeouts) = (Health::Down, 0),
            Observation::Unreachable => (self.probed, self.timeouts) = (Health::Suspect, 0),
            Observation::ProbeTimedOut => self.timeouts = self.timeouts.saturating_add(1),
            Observation::Served | Observation::Progressed => {
                (self.timeouts, self.stall, self.stalled_until, self.is_frozen) =
                    Default::default();
                if observation == Observation::Served {
                    self.ejection = None;
                    // A server that is shutting down fails its probe while it finishes its streams.
                    self.probed =
                        if self.probed == Health::Down { Health::Down } else { Health::Up };
                }
            }
            Observation::Ejected if is_ejected(self) => {}
            Observation::Ejected => {
                let doubled = self.ejection.map(|(_, last)| (last * 2).min(LONGEST_EJECTION));
                self.ejection = Some((now, doubled.unwrap_or(FIRST_EJECTION)));
            }
            Observation::Asleep(is_asleep) => {
                if std::mem::replace(&mut self.is_asleep, is_asleep) && !is_asleep {
                    (self.stall, self.stalled_until) = Default::default();
                }
            }
            Observation::Stalled { time, has_counters } => {
                self.stall += time;
                if self.stall
                    >= if has_counters { STALL_WITH_COUNTERS } else { STALL_WITHOUT_COUNTERS }
                {
                    // Once its requests have left, only a new one can tell whether it works again.
                    self.stalled_until = Some(now + self.stall.min(LONGEST_EJECTION));
                }
                self.is_frozen = has_counters && self.stall >= STALL_TO_GO_DOWN;
            }
            Observation::Idle => self.is_frozen = false,
        }
        let is_doubted =
            self.timeouts > 0 || is_ejected(self) || self.stalled_until.is_some_and(|it| now < it);
        self.health = match self.is_unresponsive() || self.is_frozen {
            true => Health::Down,
            false if is_doubted => self.probed.max(Health::Suspect),
            false => self.probed,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, Observation::*, *};

    fn tracker() -> impl FnMut(u64, Observation) -> Health {
        let (start, mut tracker) = (Instant::now(), HealthTracker::default());
        move |second, observation| {
            tracker.observe(start + Duration::from_secs(second), observation);
            tracker.health
        }
    }

    #[test]
    fn an_ejected_backend_stays_out_longer_each_time_until_it_serves() {
        let mut see = tracker();
        assert_eq!([see(0, Ejected), see(4, ProbePassed), see(5, Idle)], [Suspect, Suspect, Up]);
        assert_eq!(
            [see(6, Ejected), see(15, ProbePassed), see(15, Served)],
            [Suspect, Suspect, Up]
        );
        assert_eq!([see(16, Ejected), see(21, Idle)], [Suspect, Up]);
    }

    #[test]
    fn progress_outweighs_a_silent_probe_and_a_stall_outweighs_a_passing_one() {
        let mut see = tracker();
        assert_eq!(
            [see(5, ProbeTimedOut), see(10, ProbeTimedOut), see(11, Progressed)],
            [Suspect, Down, Up]
        );
        let stalled = |seconds| Stalled { time: Duration::from_secs(seconds), has_counters: true };
        assert_eq!(
            [see(15, stalled(4)), see(16, stalled(1)), see(17, ProbePassed)],
            [Up, Suspect, Suspect]
        );
        assert_eq!([see(41, stalled(25)), see(42, Idle), see(71, Idle)], [Down, Suspect, Up]);
        assert_eq!([see(72, stalled(1)), see(73, Progressed)], [Down, Up]);
        assert_eq!(
            [see(74, Asleep(true)), see(75, ProbePassed), see(76, Asleep(false))],
            [Down, Down, Up]
        );
    }
}
