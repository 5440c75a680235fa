//! Describes the cluster and the autoscalers' targets to the allocator, and words its answers.
//! It does no I/O.

mod ceiling;
mod resources;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anteroom_admission::Seconds;
use anteroom_autoscaler::allocation::{Allocation, Allocator, Limit, Pool, Resource, Role};
use serde_json::Value;

use self::resources::Resources;
use super::arbiter::{Grant, Obstacle, Request};
use super::replicas::Replica;
use crate::inventory::{Inventory, Pod};
use crate::policy::PolicyContext;

/// Bounds the other workloads for whose pods, on their way to a node, room is set aside.
const MAX_ARRIVING: usize = 100;
const UNSCHEDULABLE: &str =
    "the scheduler finds no node for more of its pods; see the FailedScheduling events";

/// One autoscaler in one round.
pub struct Party {
    pub key: String,
    pub role: Role,
    /// The count that its target has.
    pub asked: u32,
    /// Whether its request may be long out of date. Its pods are then only spared from preemption.
    pub is_absent: bool,
    pub request: Arc<Request>,
}

/// So many equal pods, after our own mutations.
struct Member {
    pod: Pod,
    json: Value,
    count: u32,
}

/// What is needed to word a pool's allocation.
#[derive(Default)]
struct Notes {
    /// For each of `Pool::placed`, its index in `Replicas::all`.
    placed: Vec<usize>,
    ceiling: Option<Obstacle>,
    /// Why its pod could only be estimated.
    fault: Option<String>,
}

/// All that the allocator needs, so that it can run with the inventory unlocked.
#[derive(Default)]
pub struct Round {
    /// The parties' pools, and then one for each other workload with pods on their way to a node.
    pools: Vec<Pool>,
    notes: Vec<Notes>,
    resources: Vec<Resource>,
    /// What a status says of each quota, and of each node's CPU and memory, when it runs out.
    descriptions: Vec<String>,
}

impl Party {
    /// Whether it lacks replicas that have nodes.
    fn is_short(&self, allocator: &Allocator) -> bool {
        let wanted = self.asked.max(self.request.decision.replicas);
        let bound = self.request.replicas.count(Replica::is_bound);
        !self.is_absent && (wanted > bound || allocator.is_promised(&self.key))
    }

    fn members(&self, context: PolicyContext) -> Result<Vec<Member>, String> {
        let read = |member: &super::template::Member| {
            let mut json = member.pod.clone();
            // It is judged as it will be once no gate holds it.
            json["spec"]["schedulingGates"] = Value::Array(Vec::new());
            context.mutate(&mut json)?;
            Ok(Member { pod: Pod::read(&json)?, json, count: member.count })
        };
        self.request.template.members.iter().map(read).collect()
    }

    fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.request.replicas.all.iter().flat_map(|replica| &replica.pods)
    }

    /// A pool that takes no resource, and so always fits.
    fn pool(&self) -> Pool {
        let Request { spec, decision, replicas, template, is_overdue, .. } = &*self.request;
        // During a rollout, lowering the count would let the workload stop old pods that serve.
        let unless_rolling = |count| if replicas.is_rolling { 0 } else { count };
        let keeping = replicas.count_that_keeps(decision.replicas).min(self.asked);
        Pool {
            name: self.key.clone(),
            role: self.role,
            replicas: self.asked,
            min_replicas: spec.min_replicas,
            wanted: decision.replicas.max(keeping.min(spec.max_replicas)),
            is_refused: template.is_refused(),
            forecast: decision.forecast,
            ceiling: spec.max_replicas,
            max_pending: spec.max_pending_pods / template.size(),
            unready: self.asked - replicas.fleet(self.asked).ready,
            unschedulable: unless_rolling(replicas.unschedulable()),
            removable: unless_rolling(replicas.removable(self.asked, *is_overdue)),
            buried: replicas.buried(),
            is_ordered: replicas.is_ordered,
            ..Pool::default()
        }
    }
}

/// Whether the inventory counts the pod on a node. It may be a moment ahead of `pod`, or behind.
fn is_on_a_node(inventory: &Inventory, pod: &Pod) -> bool {
    match inventory.pods.get(&pod.metadata.uid) {
        Some(counted) => counted.node.is_some(),
        None => !pod.spec.node_name.is_empty() && inventory.request(pod).units.is_empty(),
    }
}

/// `is_complete` says whether every autoscaler is among the parties. Until then no pod counts as
/// preemptible, since it might be one of another autoscaler's minimum.
pub fn survey(
    context: PolicyContext,
    parties: &[Party],
    allocator: &Allocator,
    is_complete: bool,
) -> Round {
    let pools = parties.iter().map(Party::pool).collect();
    let notes = parties.iter().map(|_| Notes::default()).collect();
    let mut round = Round { pools, notes, ..Round::default() };
    if !context.is_live() {
        let message = "the inventory of GPUs is not current".to_owned();
        for (pool, notes) in round.pools.iter_mut().zip(&mut round.notes) {
            pool.ceiling = pool.replicas;
            notes.ceiling = Some(Obstacle { reason: "InventoryStale", message: message.clone() });
        }
    } else if parties.iter().any(|party| party.is_short(allocator)) {
        let mut resources = Resources::new(context, parties);
        for ((party, pool), notes) in parties.iter().zip(&mut round.pools).zip(&mut round.notes) {
            if party.is_absent {
                continue;
            }
            let members = party.members(context).unwrap_or_default();
            describe_replicas(&mut resources, party, &members, pool, notes);
            if party.is_short(allocator) {
                let kind = |member: &Member| {
                    resources.pod_kind(&member.pod, member.count, Some(party), is_complete)
                };
                pool.pods = members.iter().filter_map(kind).collect();
                if let Some((most, obstacle)) =
                    ceiling::lowest(context, party, &members).filter(|it| it.0 < pool.ceiling)
                {
                    (pool.ceiling, notes.ceiling) = (most, Some(obstacle));
                }
                notes.fault = party.request.template.fault().map(str::to_owned);
            }
        }
        round.pools.extend(arriving(&mut resources));
        (round.resources, round.descriptions) = resources.finish();
    }
    round
}

/// The pods that no autoscaler scales and that are about to be given nodes, as pools by workload.
fn arriving(resources: &mut Resources) -> Vec<Pool> {
    let others =
        resources.context.inventory.pods.values().filter(|pod| !resources.is_scaled(&pod.uid));
    let mut by_workload = BTreeMap::<_, (&Pod, u32)>::new();
    for pod in others.filter_map(|pod| pod.awaiting_node()) {
        by_workload.entry((&pod.metadata.namespace, pod.workload())).or_insert((pod, 0)).1 += 1;
    }
    let pool = |(pod, count): (&Pod, u32)| Pool {
        role: Role::Fixed,
        priority: pod.spec.priority,
        replicas: count,
        ceiling: count,
        pods: resources.pod_kind(pod, 1, None, false).into_iter().collect(),
        ..Pool::default()
    };
    by_workload.into_values().take(MAX_ARRIVING).map(pool).collect()
}

/// Fills in what the pool's replicas take, and what those that exist hold.
fn describe_replicas<'a>(
    resources: &mut Resources<'a>,
    party: &'a Party,
    members: &[Member],
    pool: &mut Pool,
    notes: &mut Notes,
) {
    let (inventory, replicas) = (resources.context.inventory, &party.request.replicas);
    let gpus = |Member { pod, count, .. }: &Member| {
        inventory.own_gpus(pod, &inventory.request(pod)) * f64::from(*count)
    };
    pool.gpus = members.iter().map(gpus).sum();
    pool.priority = members.iter().map(|member| member.pod.spec.priority).min().unwrap_or(0);
    pool.never_preempts = members.iter().all(|it| it.pod.spec.preemption_policy == "Never");
    let (mut unplaced, mut leaving) = (Vec::new(), Vec::from_iter(&replicas.terminating));
    for (at, replica) in replicas.all.iter().enumerate() {
        let is_placed =
            replica.is_whole && replica.pods.iter().all(|pod| is_on_a_node(inventory, pod));
        let holding = resources.holding(party, &replica.pods);
        if at as u32 >= party.asked && !replicas.is_rolling {
            resources.release(&holding);
            leaving.extend(&replica.pods);
        } else if !is_placed {
            pool.partly_placed.extend(holding);
            unplaced.extend(&replica.pods);
        } else if (pool.placed.len() as u32) < party.asked {
            pool.placed.push(holding);
            notes.placed.push(at);
        }
    }
    pool.quotas = resources.quotas(party, members, pool, &unplaced, &leaving);
}

impl Round {
    /// One grant for each party.
    pub fn decide(self, now: Seconds, allocator: &mut Allocator) -> Vec<Grant> {
        let allocations = allocator.allocate(now, &self.resources, &self.pools);
        let grant = |((pool, notes), allocation): ((&Pool, &Notes), Allocation)| Grant {
            replicas: allocation.replicas,
            obstacle: self.obstacle(pool, notes, &allocation),
            removed: allocation.removed.iter().map(|&at| notes.placed[at]).collect(),
            gave_way_to: allocation
                .gave_way_to
                .iter()
                .map(|&at| self.pools[at].name.clone())
                .collect(),
        };
        self.pools.iter().zip(&self.notes).zip(allocations).map(grant).collect()
    }

    fn obstacle(&self, pool: &Pool, notes: &Notes, allocation: &Allocation) -> Option<Obstacle> {
        // A status is not rewritten for a new message, so the message has no count that could age.
        let no_room = |lack: &str| {
            let mut message = lack.to_owned();
            if allocation.would_preempt {
                message += "; it asks for no Pending pod, which could evict another autoscaler's";
            } else if pool.max_pending > 0 {
                message += &format!(", and {} may be Pending", pool.max_pending);
            }
            if let Some(fault) = &notes.fault {
                message += &format!("; its pod was estimated, since a dry run failed: {fault}");
            }
            message
        };
        let (reason, message) = match allocation.limit? {
            Limit::Ceiling => return notes.ceiling.clone(),
            Limit::Quota(resource) => ("Quota", self.descriptions[resource].clone()),
            Limit::Draining => {
                ("Draining", "the room for more is held by pods that are shutting down".to_owned())
            }
            Limit::Unschedulable => ("Unschedulable", UNSCHEDULABLE.to_owned()),
            Limit::BesideGpus(resource) if !self.descriptions[resource].is_empty() => {
                ("NodeResources", no_room(&self.descriptions[resource]))
            }
            Limit::Nodes | Limit::BesideGpus(_) => {
                ("FreeGpus", no_room("the GPUs that its pods could land on have no room for more"))
            }
        };
        Some(Obstacle { reason, message })
    }
}
