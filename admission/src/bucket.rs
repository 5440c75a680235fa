//! A token bucket that can be refunded and can go into debt.

use crate::Seconds;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub per_minute: f64,
    pub burst: f64,
}

impl Rate {
    /// A rate of 0 allows nothing, whatever the burst.
    pub fn new(per_minute: Option<u64>, burst: Option<u64>) -> Option<Self> {
        let per_minute = per_minute?;
        let burst = if per_minute == 0 { 0 } else { burst.unwrap_or(per_minute) };
        Some(Self { per_minute: per_minute as f64, burst: burst as f64 })
    }

    /// One gateway's share, rounded up.
    pub(crate) fn shared_by(self, gateways: u32) -> Self {
        let share = |whole: f64| (whole / f64::from(gateways)).ceil();
        Self { per_minute: share(self.per_minute), burst: share(self.burst) }
    }

    /// How long a bucket at `level` needs to hold `amount`.
    pub fn wait(self, level: f64, amount: f64) -> Seconds {
        if amount > self.burst {
            f64::INFINITY
        } else if amount > level {
            (amount - level) * 60.0 / self.per_minute
        } else {
            0.0
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    rate: Rate,
    level: f64,
    updated: Seconds,
    largest_burst: f64,
}

impl Bucket {
    pub fn full(now: Seconds, rate: Rate) -> Self {
        Self { rate, level: rate.burst, updated: now, largest_burst: rate.burst }
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    pub fn level(&self, now: Seconds) -> f64 {
        (self.level + (now - self.updated) * self.rate.per_minute / 60.0).min(self.rate.burst)
    }

    /// Takes `amount` whether it is there or not; a negative amount is a refund.
    pub fn charge(&mut self, now: Seconds, amount: f64) {
        self.level = (self.level(now) - amount).min(self.rate.burst);
        self.updated = now;
    }

    /// Changes the rate. A bucket that is larger than ever gains the extra room at once, so that
    /// raising a limit helps without delay, and changing it back and forth earns nothing.
    pub fn resize(&mut self, now: Seconds, rate: Rate) {
        let level = self.level(now) + (rate.burst - self.largest_burst).max(0.0);
        *self = Self {
            rate,
            level: level.min(rate.burst),
            updated: now,
            largest_burst: self.largest_burst.max(rate.burst),
        };
    }
}
