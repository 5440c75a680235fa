//! What replicas use up, and the search for room for one more.

use super::Limit;

/// Amounts are sums of fractions, such as sevenths of a GPU.
const EPSILON: f64 = 1e-4;

/// Anything that runs out: one node's GPUs or memory, or one line of a quota.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resource {
    pub free: f64,
    /// What pods that are shutting down still hold. It is not part of `free`.
    pub releasing: f64,
}

/// Amounts, each with the index of its resource.
pub type Holding = Vec<(usize, f64)>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Need {
    pub resource: usize,
    pub amount: f64,
    /// How much of the resource is held by pods that the scheduler would preempt for this one.
    pub preemptible: f64,
}

/// So many equal pods.
#[derive(Clone, Debug, Default)]
pub struct PodKind {
    pub count: u32,
    /// For each node that they could land on, what one of them needs there, GPUs first.
    pub nodes: Vec<Vec<Need>>,
}

/// What a search may count on, beside what is free.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    pub releasing: bool,
    pub preemptible: bool,
}

#[derive(Clone)]
pub(super) struct Supply(pub Vec<Resource>);

impl Supply {
    /// How many times the need can be met.
    fn times(&self, need: &Need, reach: Reach) -> u32 {
        let Resource { free, releasing } = self.0[need.resource];
        let releasing = if reach.releasing { releasing } else { 0.0 };
        let preemptible = if reach.preemptible { need.preemptible } else { 0.0 };
        ((free + releasing + preemptible + EPSILON) / need.amount) as u32
    }

    /// How many pods with these needs fit on their node.
    pub fn pods(&self, needs: &[Need], reach: Reach) -> u32 {
        needs.iter().map(|need| self.times(need, reach)).fold(u32::MAX, u32::min)
    }

    /// Why no more such pods fit.
    fn lack(&self, kind: &PodKind, reach: Reach) -> Limit {
        let spent = |need: &&Need| self.times(need, reach) == 0;
        let nodes = kind.nodes.iter().filter_map(|needs| needs.split_first());
        let mut with_gpus = nodes.filter(|(gpus, _)| !spent(gpus));
        let other = with_gpus.find_map(|(_, others)| others.iter().find(spent));
        other.map_or(Limit::Nodes, |need| Limit::BesideGpus(need.resource))
    }

    pub fn take(&mut self, holding: &[(usize, f64)]) {
        holding.iter().for_each(|&(resource, amount)| self.0[resource].free -= amount);
    }

    /// Undoes [`Self::take`].
    pub fn refund(&mut self, holding: &[(usize, f64)]) {
        holding.iter().for_each(|&(resource, amount)| self.0[resource].free += amount);
    }

    /// For a replica that is removed: what it holds is free once its pods have gone.
    pub fn release(&mut self, holding: &[(usize, f64)]) {
        holding.iter().for_each(|&(resource, amount)| self.0[resource].releasing += amount);
    }

    /// Undoes [`Self::release`].
    pub fn keep(&mut self, holding: &[(usize, f64)]) {
        holding.iter().for_each(|&(resource, amount)| self.0[resource].releasing -= amount);
    }

    /// Takes what one replica needs, all of it or nothing. Each pod goes to the first node that
    /// has room.
    pub fn place(
        &mut self,
        quotas: &[Need],
        pods: &[PodKind],
        reach: Reach,
    ) -> Result<Holding, Limit> {
        if let Some(spent) = quotas.iter().find(|need| self.times(need, reach) == 0) {
            return Err(Limit::Quota(spent.resource));
        }
        let mut holding = Holding::new();
        let mut take = |supply: &mut Self, needs: &[Need], times: u32| {
            let from = holding.len();
            holding
                .extend(needs.iter().map(|need| (need.resource, need.amount * f64::from(times))));
            supply.take(&holding[from..]);
        };
        take(self, quotas, 1);
        let unplaced = pods.iter().find(|kind| {
            let mut left = kind.count;
            for needs in &kind.nodes {
                let here = self.pods(needs, reach).min(left);
                if here > 0 {
                    take(self, needs, here);
                    left -= here;
                }
                if left == 0 {
                    break;
                }
            }
            left > 0
        });
        let Some(kind) = unplaced else { return Ok(holding) };
        let limit = self.lack(kind, reach);
        self.refund(&holding);
        Err(limit)
    }
}
