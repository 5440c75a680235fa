//! Gives each refused request its own time to come back.
//!
//! SDKs add no jitter to a `Retry-After`, so one value for all would bring the herd back
//! together. Each refusal books the next free stretch of the lane's future instead. A tenant
//! with few bookings does not queue behind a flood: it books at its fair share of the rate.

use crate::heap::Heap;
use crate::{Refusal, Seconds};

#[derive(Default)]
pub(crate) struct Returns {
    /// When everything booked would be through, first come first served.
    booked_until: Seconds,
    /// By flow: when its own bookings end, and its weight.
    flows: Vec<(Seconds, f64)>,
    /// The flows whose bookings have not ended, and their total weight.
    live: Heap<Seconds>,
    live_weight: f64,
    /// Steps round the unit interval to spread what does not fit the horizon.
    scatter: f64,
}

impl Returns {
    /// The wait for a request that `takes` so long of the lane, which has room in `first`.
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
            true => (self.flows[flow].0.max(earliest), self.live_weight - weight),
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

    /// Forgets bookings: the pool has run dry, so those who hold them are not coming.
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
    use super::Returns;

    #[test]
    fn a_flood_is_spread_out_and_does_not_delay_a_quiet_tenant() {
        let mut returns = Returns::default();
        let flood: Vec<f64> = (0..200).map(|_| returns.book(0.0, 0, 1.0, 2.0, 0.5)).collect();
        assert_eq!(flood[..3], [2.0, 2.5, 3.0]);
        assert!(flood.iter().all(|&wait| wait <= 60.0));
        assert!(flood.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(returns.book(0.0, 1, 1.0, 2.0, 0.5), 2.5);
    }

    #[test]
    fn many_tenants_refused_once_each_get_different_times() {
        let mut returns = Returns::default();
        let waits: Vec<f64> = (0..4).map(|flow| returns.book(0.0, flow, 1.0, 1.0, 0.5)).collect();
        assert_eq!(waits, [1.0, 1.5, 2.0, 2.5]);
    }
}
