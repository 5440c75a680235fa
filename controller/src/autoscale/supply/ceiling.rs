//! The limits on one target that no other workload could lift by shrinking.

use super::{Member, Party, UNSCHEDULABLE};
use crate::autoscale::arbiter::{Obstacle, Request};
use crate::policy::PolicyContext;

/// Bounds the search for how many more pods would be admitted.
const MAX_NEW_PODS: u32 = 10_000;

/// The most replicas by the lowest such limit, and that limit.
pub fn lowest(
    context: PolicyContext,
    party: &Party,
    members: &[Member],
) -> Option<(u32, Obstacle)> {
    let Request { spec, replicas, template, is_overdue, .. } = &*party.request;
    let (inventory, mut all) = (context.inventory, Vec::new());
    let mut limit =
        |most: u32, reason, message: String| all.push((most, Obstacle { reason, message }));
    let requests: Vec<_> = members.iter().map(|member| inventory.request(&member.pod)).collect();

    let with_gpus = members.iter().zip(&requests).filter(|(_, request)| !request.units.is_empty());
    let pods_each: u32 = with_gpus.clone().map(|(member, _)| member.count).sum();
    let counted =
        party.pods().filter(|pod| inventory.pods.contains_key(&pod.metadata.uid)).count() as u32;
    let wanted = party.asked.max(party.request.decision.replicas).saturating_mul(pods_each);
    for (member, _) in with_gpus {
        if let Some((more, finding)) =
            context.admissible(&member.pod, wanted.saturating_sub(counted).min(MAX_NEW_PODS))
        {
            let reason = match finding.rule {
                "namespaceQuota" | "clusterCap" => "Quota",
                "budget" => "Budget",
                _ => "Policy",
            };
            let (policy, rule, why) = (finding.policy, finding.rule, finding.message);
            limit(
                (counted + more) / pods_each,
                reason,
                format!("GpuPolicy `{policy}` has no room for one more by `{rule}`: {why}"),
            );
        }
    }
    if members.is_empty() {
        limit(
            party.asked.max(1),
            "NoTemplate",
            "what a pod asks for is unknown until it has one".to_owned(),
        );
    }
    if let Some(name) = requests.iter().flat_map(|request| &request.missing_claims).next() {
        limit(
            party.asked.max(1),
            "NoTemplate",
            format!("its resource claim `{name}` does not exist"),
        );
    }
    if let Some(fault) = template.fault().filter(|_| *is_overdue) {
        limit(
            replicas.count(|replica| replica.is_whole),
            "PodsRefused",
            format!("its pods are not created: {fault}"),
        );
    }
    // The scheduler knows more than the inventory, such as volumes and pod affinity.
    if replicas.unschedulable() > spec.max_pending_pods / template.size() {
        limit(party.asked, "Unschedulable", UNSCHEDULABLE.to_owned());
    }
    all.into_iter().min_by_key(|(most, _)| *most)
}
