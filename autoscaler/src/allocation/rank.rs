//! The order in which replicas get room: minimums, then interactive work, then best-effort work.
//! Within each, by the pods' priority, and then by the requests that a GPU would serve.

use std::cmp::Ordering;

use super::Pool;
use crate::Demand;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    BestEffort,
    /// The first replica of a pool that has only best-effort work, so that no such pool starves.
    FirstBestEffort,
    Interactive,
    Minimum,
}

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    pub tier: Tier,
    pub priority: i32,
    /// The requests a second that the replica serves. Infinite for a pool's first replica.
    pub requests: f64,
    pub gpus: f64,
    /// Its place in its pool, counted from 1.
    pub number: u32,
}

impl Rank {
    /// Of a replica that the pool wants. `interactive` is how many it needs for interactive work.
    pub fn wanted(pool: &Pool, interactive: u32, number: u32) -> Self {
        Self::new(pool, interactive, number, Demand::gain)
    }

    /// Of a replica that it has. Its last one, and the first `kept`, rank as interactive work's.
    pub fn held(pool: &Pool, kept: u32, number: u32) -> Self {
        Self::new(pool, pool.forecast.interactive.max(kept).max(1), number, Demand::loss)
    }

    fn new(pool: &Pool, interactive: u32, number: u32, served: fn(Demand, u32) -> f64) -> Self {
        let tier = match number {
            _ if number <= pool.min_replicas => Tier::Minimum,
            _ if number <= interactive => Tier::Interactive,
            1 => Tier::FirstBestEffort,
            _ => Tier::BestEffort,
        };
        let requests = if number == 1 { f64::INFINITY } else { served(tier.demand(pool), number) };
        // Pools with no GPU may still share a quota, and are compared by the replica.
        let gpus = if pool.gpus > 0.0 { pool.gpus } else { 1.0 };
        Self { tier, priority: pool.priority, requests, gpus, number }
    }

    /// Replicas that are equal in this are compared by what they serve.
    pub fn level(&self) -> (Tier, i32) {
        (self.tier, self.priority)
    }

    pub fn requests_per_gpu(&self) -> f64 {
        self.requests / self.gpus
    }

    /// A tie goes to the smaller pool.
    pub fn compare(&self, other: &Self) -> Ordering {
        (self.level().cmp(&other.level()))
            .then(self.requests_per_gpu().total_cmp(&other.requests_per_gpu()))
            .then(other.number.cmp(&self.number))
    }
}

impl Tier {
    /// The demand by which the pool's replicas of this tier are valued.
    pub fn demand(self, pool: &Pool) -> Demand {
        match self >= Self::Interactive {
            true => pool.forecast.interactive_demand,
            false => pool.forecast.total_demand,
        }
    }
}
