//! Decides for all pools together how many replicas each gets.
//!
//! Replicas are handed out one at a time, in the order of their [`rank`]. One that does not fit may
//! take the place of replicas of a lower rank. Their pools shrink at once, and its own pool grows
//! in a later round, when their pods have gone.

mod moves;
mod plan;
mod rank;
mod setback;
mod supply;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anteroom_admission::Seconds;

use self::plan::{Plan, Terms};
use self::setback::Setback;
pub use self::supply::{Holding, Need, PodKind, Resource};
use crate::{Forecast, INTERVAL};

/// A replica must have lacked room for this long before another is removed for it. The cluster is
/// read through several watches, which may briefly count one pod twice.
const SETTLE: Seconds = 3.0;
/// The time that it has lacked room is summed across pauses in the pressure of up to this long.
const LULL: Seconds = 30.0;
/// A replica that was gained from another pool is kept for this many start-ups.
const KEEP_STARTUPS: f64 = 10.0;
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
    /// Whether its pods have `preemptionPolicy: Never`.
    pub never_preempts: bool,
    /// Whether admission refuses its pods for a reason other than room. Nobody shrinks for those.
    pub is_refused: bool,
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
    /// How many replicas are not ready.
    pub unready: u32,
    /// For how many replicas the scheduler has found no node.
    pub unschedulable: u32,
    /// How many replicas have failed to get nodes and are the first that a lower count removes.
    /// Only those are taken back.
    pub removable: u32,
    /// How many replicas without nodes would be removed only after one that has them.
    pub buried: u32,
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
    /// No node has the GPUs.
    Nodes,
    /// A node has the GPUs, but too little of the resource with this index.
    BesideGpus(usize),
    /// The scheduler could not place the last replica that it was given room for.
    Unschedulable,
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
    /// Whether a Pending pod was not asked for, because it could evict another pool's pod.
    pub would_preempt: bool,
}

/// A move that is under way.
#[derive(Clone, Debug)]
struct Promise {
    /// The count that the taker is to reach.
    replicas: u32,
    givers: Vec<String>,
    until: Seconds,
}

/// The replica for which a pool has found no room.
#[derive(Clone, Copy)]
struct Blocked {
    number: u32,
    duration: Seconds,
    last: Seconds,
}

/// Remembers, for the pools of the latest round only, the moves that are under way, that have
/// ended and that have failed.
#[derive(Clone, Default)]
pub struct Allocator {
    promises: BTreeMap<String, Promise>,
    blocked: BTreeMap<String, Blocked>,
    /// The count that each pool reached by its last move, and until when it keeps that.
    gains: BTreeMap<String, (u32, Seconds)>,
    setbacks: BTreeMap<String, Setback>,
}

impl Allocator {
    /// Whether room is being freed for this pool, which may therefore grow without wanting to.
    pub fn is_promised(&self, name: &str) -> bool {
        self.promises.contains_key(name)
    }

    fn is_giver(&self, name: &String) -> bool {
        self.promises.values().any(|promise| promise.givers.contains(name))
    }

    /// Takes over from `before` what still holds for this pool.
    fn carry_over(&mut self, before: &mut Self, now: Seconds, pool: &Pool) -> Terms {
        let Pool { name, forecast, .. } = pool;
        let mut setback = before.setbacks.remove(name).unwrap_or_default();
        setback.review(pool);
        self.setbacks.insert(name.clone(), setback);
        self.blocked.extend(before.blocked.remove_entry(name).filter(|it| now - it.1.last <= LULL));
        let mut terms = Terms { promised: 0, kept: 0, schedulable: setback.schedulable(now) };
        let mut gain = before.gains.remove(name).filter(|(_, until)| now < *until);
        if let Some(mut promise) = before.promises.remove(name) {
            // The promise outlives a lull in the pressure, but not the demand.
            let demand = (forecast.total_demand.most.ceil() as u32).max(pool.wanted);
            promise.replicas =
                promise.replicas.min(demand).min(pool.ceiling).min(terms.schedulable);
            if pool.placed.len() as u32 >= promise.replicas {
                gain = Some((promise.replicas, now + KEEP_STARTUPS * forecast.startup));
            } else if now < promise.until {
                terms.promised = promise.replicas;
                self.promises.insert(name.clone(), promise);
            }
        }
        if let Some((replicas, until)) = gain.filter(|_| forecast.interactive > 0) {
            let in_use = forecast.interactive_demand.most.ceil() as u32;
            let replicas = replicas.min(pool.replicas).min(pool.ceiling);
            terms.kept = replicas.min(in_use);
            self.gains.insert(name.clone(), (replicas, until));
        }
        terms
    }

    /// Returns an allocation for each pool. Every index in `pools` must be one of `resources`.
    pub fn allocate(
        &mut self,
        now: Seconds,
        resources: &[Resource],
        pools: &[Pool],
    ) -> Vec<Allocation> {
        let mut before = std::mem::take(self);
        let terms = Vec::from_iter(pools.iter().map(|it| self.carry_over(&mut before, now, it)));
        let mut plan = Plan::new(resources, pools, &terms);
        for (pool, share) in pools.iter().zip(&plan.shares) {
            if let Some(setback) = self.setbacks.get_mut(&pool.name) {
                setback.observe(now, pool, share.asked_with_room);
            }
        }
        let (mut is_settled, mut has_failed) = (vec![false; pools.len()], vec![false; pools.len()]);
        while let Some(taker) = plan.next_to_grow() {
            let (name, number) = (&pools[taker].name, plan.next_number(taker));
            // The scheduler might put a giver's new pod in the very room that it has freed.
            if self.is_giver(name) && number > terms[taker].promised.max(pools[taker].min_replicas)
            {
                plan.stop(taker, Limit::Nodes);
                continue;
            }
            let Err(limit) = plan.grow(taker) else { continue };
            let earlier = self.blocked.get(name).filter(|earlier| earlier.number == number);
            let duration = earlier.map_or(0.0, |it| it.duration + (now - it.last).min(INTERVAL));
            is_settled[taker] |= duration >= SETTLE;
            let may_take = is_settled[taker]
                && !pools[taker].is_refused
                && self.setbacks[name].allows_move(now, number);
            match may_take.then(|| plan.take_from_others(taker)).flatten() {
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
                    has_failed[taker] = is_settled[taker];
                    self.blocked.insert(name.clone(), Blocked { number, duration, last: now });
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
            if self.blocked.get(&pool.name).is_some_and(|it| it.number < plan.next_number(at)) {
                self.blocked.remove(&pool.name);
            }
        }
        // A Pending pod of a giver would get the freed GPU, and one of the taker might preempt a
        // third pool's pod, so neither asks for one until the move is over.
        plan.finish(&has_failed, |pool| self.is_promised(&pool.name) || self.is_giver(&pool.name))
    }
}
