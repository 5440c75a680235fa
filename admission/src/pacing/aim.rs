//! How close to the inter-token objective the mean step may go.

use crate::Seconds;

const LOWEST: f64 = 0.6;
const HIGHEST: f64 = 0.9;
const STEP: f64 = 0.015;
/// The part of requests that may miss the objective.
const MISS_RATE: f64 = 0.03;
/// Requests that run together miss together, and are one piece of news: they lower the aim by
/// no more than this.
const LARGEST_DROP: f64 = 0.04;
/// Per second. On a busy engine successes pile up faster than a rise can show its effect.
const FASTEST_RISE: f64 = 0.02;

/// Short replies feel a single long prefill and need more margin than long ones, so the aim is
/// found from the misses: it settles where `MISS_RATE` of requests miss.
pub struct Aim {
    pub fraction: f64,
    /// When the latest run of misses began, and how far it may lower the aim.
    drop_began: Seconds,
    floor: f64,
    updated: Seconds,
}

impl Default for Aim {
    fn default() -> Self {
        Self { fraction: 0.8, drop_began: 0.0, floor: LOWEST, updated: 0.0 }
    }
}

impl Aim {
    pub fn learn(&mut self, now: Seconds, sent: Seconds, missed: bool) {
        if missed && sent >= self.drop_began {
            (self.drop_began, self.floor) = (now, LOWEST.max(self.fraction - LARGEST_DROP));
        }
        let rise = (STEP * MISS_RATE).min(FASTEST_RISE * (now - self.updated));
        let change = if missed { -STEP * (1.0 - MISS_RATE) } else { rise };
        self.updated = now;
        self.fraction = (self.fraction + change).clamp(self.floor, HIGHEST);
    }
}
