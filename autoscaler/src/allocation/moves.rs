//! Chooses the replicas that give way to one that has no room.

use std::ops::Range;

use super::Limit;
use super::plan::{Plan, State};
use super::rank::{Rank, Tier};
use crate::allocation::Role;

/// A moved GPU serves nobody for a start-up. A move between equals must have made up for that
/// this many start-ups later.
const PAYBACK_STARTUPS: f64 = 3.0;
/// It must also gain this part of what a full replica serves, since demand and capacity are
/// estimates. Together the two keep a GPU from moving back under the same load.
const LEAST_GAIN: f64 = 0.1;

/// A replica that could give way.
#[derive(Clone, Copy)]
struct Victim {
    pool: usize,
    /// Its index in the pool's share.
    index: usize,
    rank: Rank,
}

impl Plan<'_> {
    /// Finds room for the pool's next replica by removing others, and returns their pools. Like
    /// Kubernetes's scheduler, it removes the lowest ranks until the replica fits, and then spares
    /// those that were not in its way.
    pub fn take_from_others(&mut self, taker: usize) -> Option<Vec<usize>> {
        let rank = self.next_rank(taker);
        let candidates = self.candidates(taker, &rank);
        let holding = |victim: &Victim| &self.shares[victim.pool].replicas[victim.index].holding;
        let without = |victims: &[Victim]| {
            let mut supply = self.supply.clone();
            victims.iter().for_each(|victim| supply.release(holding(victim)));
            supply
        };
        let fits_without =
            |victims: &[Victim]| self.find_room(&mut without(victims), taker).is_ok();
        let counts = Vec::from_iter(1..=candidates.len());
        let enough =
            *counts.get(counts.partition_point(|&count| !fits_without(&candidates[..count])))?;

        let (mut supply, mut victims) = (without(&candidates[..enough]), Vec::<Victim>::new());
        for victim in candidates[..enough].iter().rev() {
            let goes_first =
                self.is_ordered(victim.pool) && victims.iter().any(|it| it.pool == victim.pool);
            supply.keep(holding(victim));
            if goes_first || self.find_room(&mut supply.clone(), taker).is_err() {
                supply.release(holding(victim));
                victims.push(*victim);
            }
        }
        let replica = self.find_room(&mut supply, taker).ok()?;
        if !self.is_worth_it(taker, &rank, &victims) {
            return None;
        }
        self.supply = supply;
        self.add(taker, replica);
        victims.sort_by_key(|victim| std::cmp::Reverse(victim.index));
        for &Victim { pool, index, .. } in &victims {
            let share = &mut self.shares[pool];
            share.remove(index);
            share.given += 1;
            if !share.allocation.gave_way_to.contains(&taker) {
                share.allocation.gave_way_to.push(taker);
            }
            self.stop(pool, Limit::Nodes);
        }
        Some(victims.iter().map(|victim| victim.pool).collect())
    }

    /// A workload always removes the replicas that have no node first.
    fn is_ordered(&self, at: usize) -> bool {
        let last = self.shares[at].replicas.last();
        self.pools[at].is_ordered
            || last.is_some_and(|last| !matches!(last.state, State::Placed(_)))
    }

    fn held_rank(&self, at: usize, number: u32) -> Rank {
        Rank::held(&self.pools[at], self.shares[at].terms.kept, number)
    }

    /// The indices of the replicas that a lower count would really remove, the last first.
    fn within_reach(&self, at: usize) -> Range<usize> {
        let (pool, share) = (&self.pools[at], &self.shares[at]);
        let (all, placed) = (share.replicas.len(), pool.placed.len());
        let on_top = (pool.replicas.saturating_sub(pool.buried) as usize).saturating_sub(placed);
        match pool.buried {
            0 => 0..all,
            _ if share.given > 0 || share.wanted < pool.replicas => 0..0,
            _ if on_top > 0 => all.saturating_sub(on_top).max(placed)..all,
            _ => placed.saturating_sub(1)..placed.min(all),
        }
    }

    /// The replicas that could give way to one of this rank, the lowest first.
    fn candidates(&self, taker: usize, rank: &Rank) -> Vec<Victim> {
        let is_lasting = rank.tier != Tier::Interactive
            || rank.number <= self.pools[taker].forecast.lasting.max(1);
        let gives_way = |Victim { pool, rank: held, .. }: &Victim| {
            let ready = self.pools[*pool].replicas.saturating_sub(self.pools[*pool].unready);
            let serves_nobody = held.requests == 0.0 || held.number > ready.max(1);
            let is_kept = held.number <= self.shares[*pool].terms.kept && rank.number > 1;
            match held.level() == rank.level() {
                _ if held.tier == Tier::Minimum => false,
                _ if held.tier != rank.tier => held.tier < rank.tier,
                true => !is_kept && held.requests_per_gpu() < rank.requests_per_gpu(),
                false => held.priority < rank.priority && (is_lasting || serves_nobody),
            }
        };
        let mut all = Vec::new();
        for (at, (pool, share)) in self.pools.iter().zip(&self.shares).enumerate() {
            if at != taker && pool.role == Role::Scaled && !share.has_grown {
                let own = self.within_reach(at).rev().map(|index| Victim {
                    pool: at,
                    index,
                    rank: self.held_rank(at, index as u32 + 1),
                });
                all.extend(own.take_while(gives_way));
            }
        }
        all.sort_by(|a, b| a.rank.compare(&b.rank));
        all
    }

    /// Whether the taker gains more than the victims that are its equals lose.
    fn is_worth_it(&self, taker: usize, rank: &Rank, victims: &[Victim]) -> bool {
        let (mut loss, mut gpus) = (0.0, 0.0);
        for (at, victim) in
            victims.iter().enumerate().filter(|(_, it)| it.rank.level() == rank.level())
        {
            // Whichever replica goes, its pool loses what its last one serves.
            let gone = victims[..at].iter().filter(|other| other.pool == victim.pool).count();
            let number = self.shares[victim.pool].replicas.len() - gone;
            loss += self.held_rank(victim.pool, number as u32).requests;
            gpus += victim.rank.gpus;
        }
        if gpus == 0.0 || rank.requests.is_infinite() {
            return true;
        }
        // A large victim makes room for several small replicas.
        let (pool, demand) = (&self.pools[taker], rank.tier.demand(&self.pools[taker]));
        let numbers = rank.number..=self.shares[taker].wanted.min(pool.ceiling);
        let gain: f64 =
            numbers.take(((gpus / rank.gpus) as usize).max(1)).map(|it| demand.gain(it)).sum();
        gain > loss * (1.0 + 1.0 / PAYBACK_STARTUPS) + LEAST_GAIN * demand.requests_each
    }
}
