//! Gives each refused request its own time to come back.
//!
//! SDKs add no jitter to a `Retry-After`, so one value for all would bring every client back at
//! once. Instead each refusal reserves the next free interval of the class's future capacity. A
//! tenant with few reservations does not wait behind a flood: it gets its fair share of the rate.

use crate::heap::Heap;
use crate::{Refusal, Seconds};

#[derive(Default)]
pub(crate) struct RetrySchedule {
    /// When all reservations end, first come first served.
    booked_until: Seconds,
    /// By flow: when its own reservations end, and its weight.
    flows: Vec<(Seconds, f64)>,
    /// The flows with reservations outstanding, and their total weight.
    live: Heap<Seconds>,
    live_weight: f64,
    /// A low-discrepancy sequence in 0 to 1. It spreads waits that would exceed `LONGEST_OBEYED`.
    scatter: f64,
}

impl RetrySchedule {
    /// The `Retry-After` for a request that uses `takes` of the class's capacity and cannot start
    /// sooner than `first` from now.
    pub fn book(
        &mut self,
        now: Seconds,
        flow: usize,
        weight: f64,
        first: Seconds,
        takes: Seconds,
    ) -> Seconds {
        self.expire(now);
        if flow >= self.flows.len() {
            self.flows.resize(flow + 1, (0.0, 0.0));
        }
        let earliest = now + first;
        let (own, others_weight) = match self.live.contains(flow) {
            true => (self.flows[flow].0.max(earliest), self.live_weight - self.flows[flow].1),
            false => (earliest, self.live_weight),
        };
        let in_turn = self.booked_until.max(earliest);
        let at = in_turn.min(own + takes * others_weight.max(0.0) / weight);
        if at - now > Refusal::LONGEST_OBEYED {
            const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
            self.scatter = (self.scatter + GOLDEN_RATIO).fract();
            return Refusal::LONGEST_OBEYED * (1.0 - self.scatter / 2.0);
        }
        let horizon = now + 2.0 * Refusal::LONGEST_OBEYED;
        self.booked_until = (in_turn + takes).min(horizon);
        self.flows[flow] = ((at + takes).min(horizon), weight);
        self.live.set(flow, Some(self.flows[flow].0));
        self.live_weight = others_weight + weight;
        at - now
    }

    /// Forgets all reservations. Called when the pool is idle, so their capacity is free again.
    pub fn clear(&mut self) {
        self.expire(f64::INFINITY);
        self.booked_until = 0.0;
    }

    fn expire(&mut self, now: Seconds) {
        while let Some((_, flow)) = self.live.first().filter(|&(until, _)| until <= now) {
            self.live.set(flow, None);
            self.live_weight -= self.flows[flow].1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RetrySchedule;

    #[test]
    fn a_flood_is_spread_out_and_does_not_delay_a_quiet_tenant() {
        let mut retries = RetrySchedule::default();
        let flood: Vec<f64> = (0..200).map(|_| retries.book(0.0, 0, 1.0, 2.0, 0.5)).collect();
        assert_eq!(flood[..3], [2.0, 2.5, 3.0]);
        assert!(flood.iter().all(|&wait| wait <= 60.0));
        assert!(flood.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(retries.book(0.0, 1, 1.0, 2.0, 0.5), 2.5);
    }

    #[test]
    fn many_tenants_refused_once_each_get_different_times() {
        let mut retries = RetrySchedule::default();
        let waits: Vec<f64> = (0..4).map(|flow| retries.book(0.0, flow, 1.0, 1.0, 0.5)).collect();
        assert_eq!(waits, [1.0, 1.5, 2.0, 2.5]);
    }
}
