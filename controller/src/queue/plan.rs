//! One pass over the held pods: which may go now, and why the others wait. It does no I/O.

use std::sync::Arc;

use chrono::TimeDelta;
use foldhash::{HashMap, HashSet};
use serde_json::{Value, json};

use super::turns::Turn;
use crate::inventory::pod::HELD_REASON;
use crate::inventory::{HeldPod, Kind};
use crate::kube::reservations::Reservations;
use crate::policy::json::ensure_path;
use crate::policy::{Finding, PolicyContext, Reservation, ReviewKind, Verdict};

/// The most pods that one pass releases. They share one write of the reservations.
const MAX_RELEASES: usize = 16;
/// Smaller pods of its own priority may pass a pod until it has waited this long.
pub const PATIENCE: TimeDelta = TimeDelta::minutes(1);

#[derive(Default)]
pub struct Plan {
    /// In order, each with the merge patch that releases it.
    pub releases: Vec<(Arc<HeldPod>, Value)>,
    /// Each with its reason. The list is whole only if nothing is released.
    pub waits: Vec<(Arc<HeldPod>, Arc<str>)>,
}

/// A limit that pods compete for: its policy, its rule, and the namespace of a quota.
type Limit = (String, &'static str, String);

fn limit_of(finding: &Finding, held: &HeldPod) -> Limit {
    let namespace = if finding.rule == "clusterCap" { "" } else { &held.pod.metadata.namespace };
    (finding.policy.clone(), finding.rule, namespace.to_owned())
}

/// The first pod that each limit has no room for, with its reason. The room that appears is kept
/// for that pod, or smaller ones would pass it for ever.
#[derive(Default)]
struct FirstInLine<'a>(HashMap<Limit, (&'a HeldPod, String)>);

impl<'a> FirstInLine<'a> {
    fn note(&mut self, held: &'a HeldPod, verdict: &Verdict) {
        // A pod that also waits for something else could not use the room.
        if verdict.denials().all(|one| one.wait.as_ref().is_some_and(|wait| wait.keeps_room))
            && let Some(first) = verdict.denials().min_by_key(|one| one.rule == "clusterCap")
        {
            self.0.entry(limit_of(first, held)).or_insert_with(|| (held, first.reason()));
        }
    }

    /// The reason of a pod that this one, which has room, must not pass.
    fn ahead_of(
        &self,
        context: &PolicyContext,
        held: &HeldPod,
        verdict: &Verdict,
    ) -> Option<String> {
        let mut firsts =
            verdict.counting.iter().filter_map(|rule| self.0.get(&limit_of(rule, held)));
        let (_, reason) = firsts.find(|(first, _)| {
            first.pod.spec.priority > held.pod.spec.priority
                || context.now - first.created > PATIENCE
        })?;
        // A service gets back the room that its own pod has left.
        let is_replacement = held.pod.job_uid().is_empty() && context.is_replacement(&held.pod);
        (!is_replacement).then(|| reason.clone())
    }
}

/// Takes our gate off, and fails if the pod has changed since it was read.
pub fn release_patch(pod: &Value, resource_version: &str, other_gates: Vec<&Value>) -> Value {
    let mut patch = pod.clone();
    *ensure_path(&mut patch, &["metadata", "resourceVersion"]) = resource_version.into();
    *ensure_path(&mut patch, &["metadata", "annotations", HELD_REASON]) = Value::Null;
    *ensure_path(&mut patch, &["spec", "schedulingGates"]) = json!(other_gates);
    patch
}

/// Pods for which `is_judged` is false are released whatever the policies say. Those for which
/// `is_due` is false are left out. Also returns the reservations that the releases need.
pub fn plan(
    context: PolicyContext,
    is_judged: impl Fn(&str) -> bool,
    is_due: impl Fn(&HeldPod) -> bool,
) -> (Plan, Reservations) {
    if context.gaps.lacks(Kind::Pod) {
        return Default::default();
    }
    let open = context
        .reservations
        .iter()
        .filter(|(uid, one)| one.expires > context.now && !context.inventory.has_seen(uid));
    let reservations = open.map(|(uid, one)| (uid.clone(), one.clone())).collect();
    let mut pass = Pass { reservations, ..Pass::default() };
    let mut queue = context.inventory.queue();
    queue.retain(|held| is_due(held) && held.pod.foreign_gate().is_none());
    for peers in queue.chunk_by(|a, b| a.pod.spec.priority == b.pod.spec.priority) {
        let mut peers = peers.to_vec();
        for turn in Turn::ALL {
            let waiting: Vec<&HeldPod> = peers.iter().map(|held| held.as_ref()).collect();
            let kept = turn.kept_room(&pass.context(context), &waiting);
            pass.reservations.extend(kept.clone());
            // Pods that are alike need not each be asked whether it is their turn.
            let mut later = HashSet::default();
            for held in std::mem::take(&mut peers) {
                if later.contains(&held.fingerprint) || !turn.includes(&pass.context(context), held)
                {
                    later.insert(held.fingerprint);
                    peers.push(held);
                    continue;
                }
                pass.decide(context, held, is_judged(&held.pod.metadata.namespace));
                if pass.plan.releases.len() == MAX_RELEASES {
                    return (pass.plan, pass.new);
                }
            }
            pass.reservations.retain(|uid, _| !kept.contains_key(uid));
        }
    }
    (pass.plan, pass.new)
}

#[derive(Default)]
struct Pass<'a> {
    plan: Plan,
    /// Those that are open, with `new`, and with the room that is kept in the current turn.
    reservations: Reservations,
    new: Reservations,
    line: FirstInLine<'a>,
    /// By fingerprint: why such a pod waits.
    blocked: HashMap<u64, Arc<str>>,
}

impl<'a> Pass<'a> {
    fn context<'c>(&'c self, context: PolicyContext<'c>) -> PolicyContext<'c> {
        PolicyContext { reservations: &self.reservations, ..context }
    }

    /// Releases one pod, or notes why it waits.
    fn decide(&mut self, context: PolicyContext, held: &'a Arc<HeldPod>, is_judged: bool) {
        let (pod, meta) = (&held.pod, &held.pod.metadata);
        // A pod has a reservation if an earlier release of it did not go through.
        let is_reserved = self.reservations.contains_key(&meta.uid);
        if let Some(reason) = self.blocked.get(&held.fingerprint).filter(|_| !is_reserved) {
            return self.plan.waits.push((held.clone(), reason.clone()));
        }
        let mut changed = json!({"spec": {"affinity": pod.spec.affinity}});
        if is_judged {
            let context = self.context(context);
            let verdict = context.validate(pod, ReviewKind::Release);
            let behind = || self.line.ahead_of(&context, held, &verdict).filter(|_| !is_reserved);
            if let Some(reason) = context.reason_to_hold(&verdict).or_else(behind) {
                self.line.note(held, &verdict);
                let reason = self.blocked.entry(held.fingerprint).or_insert(reason.into());
                return self.plan.waits.push((held.clone(), reason.clone()));
            }
            let placed =
                context.place(pod, &mut changed).and_then(|node| context.reservation_on(pod, node));
            if let Some(own) = placed.or(verdict.reservation) {
                let own = Reservation { expires: context.now + PATIENCE, ..own };
                self.reservations.insert(meta.uid.clone(), own.clone());
                self.new.insert(meta.uid.clone(), own);
            }
        }
        let patch = release_patch(&changed, &meta.resource_version, Vec::new());
        self.plan.releases.push((held.clone(), patch));
    }
}
