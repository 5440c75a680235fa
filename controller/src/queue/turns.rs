//! Who goes first among the held pods of one priority, and the room that the others must leave.

use super::plan::PATIENCE;
use crate::inventory::load::Load;
use crate::inventory::{GpuPod, HeldPod};
use crate::kube::reservations::Reservations;
use crate::policy::{Place, PolicyContext, Reservation};

#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// A pod of a service that has fewer pods than it had.
    Refill,
    /// A pod of a service's rollout, which will give its room back.
    Surge,
    Rest,
}

/// How many pods a workload lacks of its size, after those that are reserved.
fn missing(context: &PolicyContext, key: &str) -> usize {
    let workload = context.inventory.workloads.get(key);
    let reserved = context.reservations.values().filter_map(|one| one.workload.as_ref());
    let unseen = workload.map_or(0, |one| one.size.pods.saturating_sub(one.live_pods()));
    (unseen as usize).saturating_sub(reserved.filter(|one| one.key == key).count())
}

impl Turn {
    pub const ALL: [Self; 3] = [Self::Refill, Self::Surge, Self::Rest];

    pub fn includes(self, context: &PolicyContext, held: &HeldPod) -> bool {
        match self {
            Self::Rest => true,
            _ if !held.pod.job_uid().is_empty() => false,
            Self::Refill => missing(context, &held.workload) > 0,
            Self::Surge => context.is_replacement(&held.pod),
        }
    }

    /// The room that `peers`, which have one priority, must leave in this turn for replacements
    /// that may not have been created yet. It is never stored.
    pub fn kept_room(self, context: &PolicyContext, peers: &[&HeldPod]) -> Reservations {
        let priority = peers.first().map_or(0, |held| held.pod.spec.priority);
        let is_kept = |gone: &&GpuPod| match (self, &gone.membership) {
            (Self::Refill, Some(own)) => {
                gone.priority > priority && peers.iter().all(|held| held.workload != own.key)
            }
            _ => gone.priority >= priority,
        };
        let reserve = |gone: &GpuPod| {
            // A pod that is terminating still holds its GPUs itself.
            let is_free = !context.inventory.pods.contains_key(&gone.uid);
            let place = gone.node.clone().filter(|_| is_free).map(|node| Place {
                node,
                units: gone.units.values().sum(),
                utilization: gone.engine.share_of_device(),
                load: Load::default(),
            });
            let reservation = Reservation {
                namespace: gone.namespace.clone(),
                gpus: if is_free { gone.own_gpus } else { 0.0 },
                priority: gone.priority,
                model: gone.engine.names.first().cloned(),
                expires: context.now + PATIENCE,
                workload: None,
                place,
            };
            (format!("after {}", gone.uid), reservation)
        };
        let vacancies = context.inventory.vacancies(context.now, |key| missing(context, key));
        vacancies.filter(is_kept).map(reserve).collect()
    }
}
