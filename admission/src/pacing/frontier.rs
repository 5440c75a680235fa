//! A limit inside the engine that only shows when it is passed: its slots, or its KV cache.

use crate::Seconds;

const FIRST_HOLD: Seconds = 2.0;
const LONGEST_HOLD: Seconds = 60.0;

/// Load may double past what the engine has been seen to run, until a request gets stuck in
/// it. From then on it stays at what is proven, and tries a little more at growing intervals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Frontier {
    proven: f64,
    wall: Option<Wall>,
}

#[derive(Clone, Copy, Debug)]
struct Wall {
    at: f64,
    hold: Seconds,
    until: Seconds,
}

impl Frontier {
    pub fn proven(&self) -> f64 {
        self.proven
    }

    /// The engine's limit, if it has shown one.
    pub fn limit(&self) -> Option<f64> {
        self.wall.map(|_| self.proven)
    }

    /// The load allowed now, if a limit is known.
    pub fn allowed(&self, now: Seconds) -> Option<f64> {
        self.wall.map(|wall| if now < wall.until { self.proven } else { self.proven * 1.1 + 1.0 })
    }

    pub fn prove(&mut self, load: f64) {
        if load > self.proven {
            self.proven = load;
            // Well past the wall: it has moved, or was never there.
            self.wall = self.wall.filter(|wall| load < wall.at * 1.25 + 1.0);
        }
    }

    /// The engine would run no more than `load`.
    pub fn hit(&mut self, now: Seconds, load: f64) {
        self.proven = load;
        let hold = match self.wall {
            Some(wall) if now < wall.until => wall.hold,
            Some(wall) => (wall.hold * 2.0).min(LONGEST_HOLD),
            None => FIRST_HOLD,
        };
        self.wall = Some(Wall { at: load, hold, until: now + hold });
    }
}
