//! Decides for all pools together how many replicas each gets.
//!
//! Replicas are handed out one at a time, in the order of their [`rank`]. One that does not fit may
//! take the place of replicas of a lower rank. Their pools shrink at once, and its own pool grows
//! in a later round, when their pods have gone.

mod moves;
mod plan;
mod rank;
mod supply;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anteroom_admission::Seconds;

use self::plan::Plan;
pub use self::supply::{Holding, Need, PodKind, Resource};
use crate::Forecast;

/// A replica must have lacked room for this long before another is removed for it. The cluster is
/// read through several watches, which may briefly count one pod twice.
const SETTLE: Seconds = 3.0;
/// How long a taker's pods have to reach the room that was freed for them, once it is free.
const PROMISE_TTL: Seconds = 60.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Scaled,
    /// It is told what would fit, but neither takes room nor gives any.
    Advised,
    /// Its count cannot be changed in this round.
    Fixed,
}

/// One autoscaler's target.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    /// Identifies it from one round to the next.
    pub name: String,
    pub role: Role,
    /// Its pods' priority.
    pub priority: i32,
    /// The GPUs in one replica.
    pub gpus: f64,
    /// The count that has been asked for so far.
    pub replicas: u32,
    pub min_replicas: u32,
    /// What its scaler decided.
    pub wanted: u32,
    pub forecast: Forecast,
    /// The most that rules which concern it alone allow.
    pub ceiling: u32,
    /// How many replicas may wait for a node that does not exist yet.
    pub max_pending: u32,
    /// How many replicas have failed to get nodes. Only those are taken back.
    pub unschedulable: u32,
    /// What each replica whose pods all have nodes holds there. The last is the first to be removed.
    pub placed: Vec<Holding>,
    /// Whether replicas can be removed only in that order.
    pub is_ordered: bool,
    /// What the pods of its other replicas hold on nodes.
    pub partly_placed: Holding,
    /// The pods of one replica.
    pub pods: Vec<PodKind>,
    /// What one replica takes of each quota. `Resource::free` counts only those in `placed`.
    pub quotas: Vec<Need>,
}

/// Why a pool gets less than it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The nodes have room for this many of its replicas.
    Nodes(u32),
    /// The resource with this index is used up.
    Quota(usize),
    Ceiling,
    /// The room for its next replica is held by pods that are shutting down.
    Draining,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub replicas: u32,
    pub limit: Option<Limit>,
    /// The replicas to remove, as indices into `Pool::placed`.
    pub removed: Vec<usize>,
    /// The pools that it shrinks for in this round, as indices.
    pub gave_way_to: Vec<usize>,
}

/// A move that is under way.
#[derive(Clone, Debug)]
struct Promise {
    /// The count that the taker is to reach.
    replicas: u32,
    givers: Vec<String>,
    until: Seconds,
}

/// Remembers, for the pools of the latest round only, the moves that are under way.
#[derive(Clone, Default)]
pub struct Allocator {
    promises: BTreeMap<String, Promise>,
    /// The replica for which each pool has found no room, and since when.
    blocked: BTreeMap<String, (u32, Seconds)>,
}

impl Allocator {
    /// Whether room is being freed for this pool, which may therefore grow without wanting to.
    pub fn is_promised(&self, name: &str) -> bool {
        self.promises.contains_key(name)
    }

    fn is_giver(&self, name: &String) -> bool {
        self.promises.values().any(|promise| promise.givers.contains(name))
    }

    /// Returns an allocation for each pool. Every index in `pools` must be one of `resources`.
    pub fn allocate(
        &mut self,
        now: Seconds,
        resources: &[Resource],
        pools: &[Pool],
    ) -> Vec<Allocation> {
        let mut before = std::mem::take(self);
        let promised = Vec::from_iter(pools.iter().map(|pool| {
            let Some(mut promise) = before.promises.remove(&pool.name) else { return 0 };
            // The promise outlives a lull in the pressure, but not the demand.
            let demand = pool.forecast.total_demand.most.ceil() as u32;
            promise.replicas = promise.replicas.min(demand.max(pool.wanted)).min(pool.ceiling);
            let replicas = promise.replicas;
            if now >= promise.until || pool.placed.len() as u32 >= replicas {
                return 0;
            }
            self.promises.insert(pool.name.clone(), promise);
            replicas
        }));
        let mut plan = Plan::new(resources, pools, &promised);
        let (mut may_take, mut has_failed) = (vec![false; pools.len()], vec![false; pools.len()]);
        while let Some(taker) = plan.next_to_grow() {
            let (name, number) = (&pools[taker].name, plan.next_number(taker));
            // The scheduler might put a giver's new pod in the very room that it has freed.
            if self.is_giver(name) && number > promised[taker].max(pools[taker].min_replicas) {
                plan.stop(taker, Limit::Nodes(0));
                continue;
            }
            let Err(limit) = plan.grow(taker) else { continue };
            let earlier = before.blocked.get(name).filter(|earlier| earlier.0 == number);
            let since = earlier.map_or(now, |earlier| earlier.1);
            may_take[taker] |= now - since >= SETTLE;
            match may_take[taker].then(|| plan.take_from_others(taker)).flatten() {
                Some(givers) => {
                    let new = Promise { replicas: 0, givers: Vec::new(), until: 0.0 };
                    let promise = self.promises.entry(name.clone()).or_insert(new);
                    promise
                        .givers
                        .extend(givers.into_iter().map(|giver| pools[giver].name.clone()));
                    promise.givers.sort();
                    promise.givers.dedup();
                }
                None => {
                    has_failed[taker] = may_take[taker];
                    self.blocked.insert(name.clone(), (number, since));
                    plan.stop(taker, limit);
                }
            }
        }
        let is_draining = (0..pools.len()).any(|at| plan.is_waiting(at));
        for (at, pool) in pools.iter().enumerate() {
            if let Some(promise) = self.promises.get_mut(&pool.name) {
                // Room that has gone to a higher rank is given up, but only once that pool has it.
                let kept = if has_failed[at] && !is_draining { 0 } else { promise.replicas };
                promise.replicas = kept.max(plan.next_number(at) - 1);
                if plan.is_waiting(at) {
                    promise.until = now + PROMISE_TTL;
                }
            }
            if pool.role == Role::Fixed {
                self.blocked.extend(before.blocked.remove_entry(&pool.name));
            }
        }
        // A Pending pod of a giver would get the freed GPU, and one of the taker might preempt a
        // third pool's pod, so neither asks for one until the move is over.
        plan.finish(|pool| self.is_promised(&pool.name) || self.is_giver(&pool.name))
    }
}
