//! One round's working state: the replicas that each pool has been given, and what is left.

use std::cmp::Reverse;

use super::rank::{Rank, Tier};
use super::supply::{Holding, Reach, Supply};
use super::{Allocation, Limit, Pool, Resource, Role};

const FREE_NOW: Reach = Reach { releasing: false, preemptible: false };

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// It has its nodes, and this index in `Pool::placed`.
    Placed(usize),
    /// There is room for it now.
    Fits,
    /// There will be, once other pods have gone.
    FitsLater,
    /// It has been asked for and there is no node for it. It holds quota, and perhaps some GPUs.
    Pending,
}

#[derive(Clone)]
pub struct Replica {
    pub state: State,
    pub holding: Holding,
}

/// What earlier rounds mean for one pool. Each is a count of replicas.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// What a move that is under way is to bring it to.
    pub promised: u32,
    /// What a recent move brought it to, as far as it uses them. They yield only to a higher level.
    pub kept: u32,
    /// The most that are given room.
    pub schedulable: u32,
}

/// One pool's part of the plan.
#[derive(Clone, Default)]
pub struct Share {
    /// The last is the first to be removed. Those that are `Pending` come last.
    pub replicas: Vec<Replica>,
    pub wanted: u32,
    pub terms: Terms,
    /// How many of the replicas that were asked for before this round have room.
    pub asked_with_room: u32,
    /// How many replicas it gives to other pools in this round.
    pub given: u32,
    pub has_grown: bool,
    pub allocation: Allocation,
}

#[derive(Clone)]
pub struct Plan<'a> {
    pub pools: &'a [Pool],
    pub shares: Vec<Share>,
    pub supply: Supply,
}

impl Share {
    fn count(&self, is_counted: impl Fn(State) -> bool) -> u32 {
        self.replicas.iter().filter(|replica| is_counted(replica.state)).count() as u32
    }

    fn with_room(&self) -> usize {
        self.replicas.partition_point(|replica| replica.state != State::Pending)
    }

    pub fn remove(&mut self, at: usize) -> Holding {
        let replica = self.replicas.remove(at);
        if let State::Placed(index) = replica.state {
            self.allocation.removed.push(index);
        }
        replica.holding
    }
}

impl<'a> Plan<'a> {
    /// Starts from what has been asked for, less what is no longer wanted.
    pub fn new(resources: &[Resource], pools: &'a [Pool], terms: &[Terms]) -> Self {
        let share = |(pool, &terms): (&Pool, &Terms)| {
            let quotas = pool.quotas.iter().map(|need| (need.resource, need.amount));
            let placed = pool.placed.iter().enumerate().map(|(index, on_nodes)| Replica {
                state: State::Placed(index),
                holding: on_nodes.iter().copied().chain(quotas.clone()).collect(),
            });
            let wanted = if pool.role == Role::Fixed {
                pool.replicas
            } else {
                pool.wanted.max(terms.promised).max(terms.kept)
            };
            Share { replicas: placed.collect(), wanted, terms, ..Share::default() }
        };
        let shares = pools.iter().zip(terms).map(share).collect();
        let mut plan = Self { pools, shares, supply: Supply(resources.to_vec()) };
        for at in plan.by_priority() {
            plan.place_asked_for(at);
        }
        for (pool, share) in pools.iter().zip(&mut plan.shares) {
            while pool.role == Role::Scaled && share.replicas.len() as u32 > share.wanted {
                plan.supply.release(&share.remove(share.replicas.len() - 1));
            }
        }
        plan
    }

    fn by_priority(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.pools.len());
        order.sort_by_key(|&at| Reverse(self.pools[at].priority));
        order
    }

    /// Places the replicas that have been asked for and have no nodes yet, as the scheduler will.
    /// The GPUs of a pool's incomplete groups are pooled, to complete as many as they can.
    fn place_asked_for(&mut self, at: usize) {
        let (pool, share, supply) = (&self.pools[at], &mut self.shares[at], &mut self.supply);
        let unplaced =
            |share: &Share| (share.replicas.len() as u32) < pool.replicas.min(pool.ceiling);
        supply.refund(&pool.partly_placed);
        while unplaced(share)
            && (share.replicas.len() as u32) < share.terms.schedulable
            && let Ok(holding) = (supply.place(&pool.quotas, &pool.pods, FREE_NOW)).or_else(|_| {
                supply.place(&pool.quotas, &pool.pods, Reach { preemptible: true, ..FREE_NOW })
            })
        {
            share.replicas.push(Replica { state: State::Fits, holding });
        }
        share.asked_with_room = share.replicas.len() as u32;
        let mut stranded = Holding::new();
        for &(resource, amount) in pool.partly_placed.iter().filter(|_| unplaced(share)) {
            stranded.push((resource, amount.min(supply.0[resource].free.max(0.0))));
            supply.take(&stranded[stranded.len() - 1..]);
        }
        while unplaced(share)
            && let Ok(mut holding) = supply.place(&pool.quotas, &[], FREE_NOW)
        {
            holding.append(&mut stranded);
            share.replicas.push(Replica { state: State::Pending, holding });
        }
    }

    /// The place in its pool, counted from 1, of the first replica that has no room.
    pub fn next_number(&self, at: usize) -> u32 {
        self.shares[at].with_room() as u32 + 1
    }

    pub fn next_rank(&self, at: usize) -> Rank {
        let (pool, promised, number) =
            (&self.pools[at], self.shares[at].terms.promised, self.next_number(at));
        let in_demand = pool.forecast.interactive_demand.most.ceil() as u32;
        let interactive = pool.forecast.interactive.max(promised.min(in_demand));
        Rank::wanted(pool, interactive, number)
    }

    /// Whether one of the pool's replicas waits for pods to shut down.
    pub fn is_waiting(&self, at: usize) -> bool {
        self.shares[at].count(|it| it == State::FitsLater) > 0
    }

    fn wants_more(&self, at: usize) -> bool {
        let share = &self.shares[at];
        self.next_number(at) <= share.wanted.min(self.pools[at].ceiling)
            && share.allocation.limit.is_none()
    }

    /// The pool whose next replica ranks highest. Among equals, room that was freed for a pool
    /// goes to it.
    pub fn next_to_grow(&self) -> Option<usize> {
        let open = (0..self.pools.len())
            .filter(|&at| self.pools[at].role == Role::Scaled && self.wants_more(at));
        let ranked = open.map(|at| {
            let rank = self.next_rank(at);
            ((rank.level(), rank.number <= self.shares[at].terms.promised), rank, at)
        });
        ranked.max_by(|a, b| a.0.cmp(&b.0).then(a.1.compare(&b.1))).map(|best| best.2)
    }

    /// Takes room for the pool's next replica out of `supply`. What that replica already holds
    /// counts as room.
    pub fn find_room(&self, supply: &mut Supply, at: usize) -> Result<Replica, Limit> {
        let (pool, share) = (&self.pools[at], &self.shares[at]);
        if self.next_number(at) > share.terms.schedulable {
            return Err(Limit::Unschedulable);
        }
        let own = share.replicas.get(share.with_room()).map_or(&[][..], |pending| &pending.holding);
        let may_preempt = self.next_rank(at).tier >= Tier::Interactive;
        supply.refund(own);
        let mut attempt = |releasing, preemptible| {
            let holding =
                supply.place(&pool.quotas, &pool.pods, Reach { releasing, preemptible })?;
            Ok(Replica { state: if releasing { State::FitsLater } else { State::Fits }, holding })
        };
        let found = (attempt(false, false))
            .or_else(|_: Limit| attempt(false, may_preempt))
            .or_else(|_| attempt(true, may_preempt));
        found.inspect_err(|_| supply.take(own))
    }

    pub fn grow(&mut self, at: usize) -> Result<(), Limit> {
        let mut supply = Supply(std::mem::take(&mut self.supply.0));
        let found = self.find_room(&mut supply, at);
        self.supply = supply;
        found.map(|replica| self.add(at, replica))
    }

    pub fn add(&mut self, at: usize, replica: Replica) {
        let share = &mut self.shares[at];
        let index = share.with_room();
        share.replicas.splice(index..(index + 1).min(share.replicas.len()), [replica]);
        share.has_grown = true;
    }

    /// The pool gets no more in this round.
    pub fn stop(&mut self, at: usize, limit: Limit) {
        self.shares[at].allocation.limit = Some(limit);
    }

    /// Whether the scheduler could evict another pool's replica for a Pending pod of this one.
    fn could_preempt(&self, at: usize) -> bool {
        let (pool, reach) = (&self.pools[at], Reach { releasing: true, preemptible: true });
        let lower = (self.pools.iter().zip(&self.shares))
            .filter(|(other, _)| other.priority < pool.priority && other.role != Role::Advised)
            .flat_map(|(_, share)| &share.replicas);
        let mut emptied = self.supply.clone();
        lower.for_each(|replica| emptied.refund(&replica.holding));
        // The scheduler preempts for one pod at a time, even if its group cannot be completed.
        let mut nodes = pool.pods.iter().flat_map(|kind| &kind.nodes);
        !pool.never_preempts
            && nodes.any(|needs| emptied.pods(needs, reach) > self.supply.pods(needs, reach))
            && self.supply.clone().place(&[], &pool.pods, FREE_NOW).is_err()
    }

    /// Adds the replicas that are asked for without room, unless the pool `is_in_a_move`.
    /// `has_tried` says for each pool whether it has tried in vain to take room from others.
    pub fn finish(
        mut self,
        has_tried: &[bool],
        is_in_a_move: impl Fn(&Pool) -> bool,
    ) -> Vec<Allocation> {
        let mut allocations = vec![Allocation::default(); self.pools.len()];
        for at in self.by_priority() {
            let pool = &self.pools[at];
            allocations[at] = match pool.role {
                Role::Scaled => self.conclude(at, is_in_a_move(pool), has_tried[at]),
                Role::Fixed => Allocation { replicas: pool.replicas, ..Allocation::default() },
                Role::Advised => {
                    let before = self.supply.clone();
                    while self.wants_more(at) {
                        self.grow(at).unwrap_or_else(|limit| self.stop(at, limit));
                    }
                    let advice = self.conclude(at, false, true);
                    self.supply = before;
                    advice
                }
            };
        }
        allocations
    }

    fn conclude(&mut self, at: usize, is_in_a_move: bool, has_tried: bool) -> Allocation {
        let is_short = self.next_number(at) <= self.shares[at].wanted;
        let could_preempt = is_short && self.could_preempt(at);
        let (pool, share) = (&self.pools[at], &mut self.shares[at]);
        let (with_room, later) =
            (share.with_room() as u32, share.count(|it| it == State::FitsLater));
        let max_pending = if could_preempt { 0 } else { pool.max_pending };
        let most = share.wanted.min(pool.ceiling).min(with_room.saturating_add(max_pending));
        while !is_in_a_move && (share.replicas.len() as u32) < most {
            match self.supply.place(&pool.quotas, &[], FREE_NOW) {
                Ok(holding) => share.replicas.push(Replica { state: State::Pending, holding }),
                Err(limit) => {
                    share.allocation.limit = Some(limit);
                    break;
                }
            }
        }
        let planned = (share.replicas.len() as u32).min(most.max(with_room));
        // A replica that was asked for earlier may wait for its room as a Pending pod.
        let startable =
            if later > 0 { (with_room - later).max(planned.min(pool.replicas)) } else { planned };
        // Only a minimum may evict a pod of another pool, and only after a graceful move has failed.
        // Any other replica would lose its place to that pool again, and so on for ever.
        let always = pool.min_replicas.max((!could_preempt).into());
        let is_deferred = is_in_a_move || (could_preempt && !has_tried);
        let staying = pool.replicas.saturating_sub(pool.removable);
        let least = match share.given {
            0 if is_deferred => always.min(pool.replicas).max(staying),
            0 => always.max(staying),
            given if pool.buried > 0 => pool.replicas.saturating_sub(given),
            _ => pool.min_replicas,
        };
        let mut allocation = std::mem::take(&mut share.allocation);
        allocation.would_preempt = could_preempt && (pool.max_pending > 0 || with_room == 0);
        allocation.replicas = startable.max(least).min(share.wanted);
        if later > 0 {
            allocation.limit = Some(Limit::Draining);
        } else if planned >= share.wanted {
            allocation.limit = None;
        } else if planned >= pool.ceiling {
            allocation.limit = Some(Limit::Ceiling);
        }
        allocation
    }
}
