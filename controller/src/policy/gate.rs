//! Decides whether a new pod goes through the queue.
//!
//! A mutating webhook cannot know that room will still be there when the pod is stored. So every
//! pod that may lack room is gated, and one that has room is released at once.

use anteroom_config::policy::{Mode, WhenFull};
use serde_json::{Value, json};

use super::json::{append, ensure_path};
use super::{Finding, PolicyContext, ReviewKind, RuleInput, Verdict, rules};
use crate::inventory::pod::{GATE, HELD_REASON};
use crate::inventory::{Kind, Pod};

fn must_queue(input: &RuleInput) -> bool {
    let (pod, policy, gaps) = (input.pod, input.policy, input.context.gaps);
    // The scheduler would wait for its claim anyway, so even a bare pod loses nothing.
    let awaits_claim = input.request.is_incomplete()
        && !gaps.lacks_claims()
        && rules::sizing_rules(input).any(|rule| input.is_enforced(rule));
    let may_wait =
        policy.when_full == WhenFull::Hold && (pod.controller().is_some() || pod.is_gated());
    // While pods cannot be watched, none is released.
    let is_served = !gaps.lacks(Kind::Pod) || policy.fail_closed;
    is_served && (awaits_claim || (may_wait && rules::may_lack_room(input)))
}

impl PolicyContext<'_> {
    /// Gates a new pod that has been mutated, or else chooses its node.
    pub fn gate_or_place(&self, json: &mut Value) -> Result<(), String> {
        let pod = Pod::read(json)?;
        if !pod.spec.node_name.is_empty() {
            return Ok(());
        } else if !self.inputs(&pod).iter().any(must_queue) {
            if !pod.is_held() {
                self.place(&pod, json);
            }
            return Ok(());
        }
        append(ensure_path(json, &["spec", "schedulingGates"]), json!({"name": GATE}));
        // Given here, the reason costs no write of its own.
        let pod = Pod::read(json)?;
        let verdict = self.validate(&pod, ReviewKind::Release);
        if let Some(reason) = self.reason_to_hold(&verdict).filter(|_| pod.foreign_gate().is_none())
        {
            *ensure_path(json, &["metadata", "annotations", HELD_REASON]) = reason.into();
        }
        Ok(())
    }

    /// Each enforced rule that is violated, or that lacks its data in a policy with `failClosed`.
    pub fn obstacles<'v>(&self, verdict: &'v Verdict) -> impl Iterator<Item = &'v Finding> {
        let fails_closed = |finding: &&Finding| {
            let policy = self.policies.get(&finding.policy);
            finding.mode == Mode::Enforce
                && finding.wait.is_some()
                && policy.is_some_and(|policy| policy.fail_closed)
        };
        verdict.denials().chain(verdict.unjudged.iter().filter(fails_closed))
    }

    /// What a held pod is told; `None` if nothing stands in its way.
    pub fn reason_to_hold(&self, verdict: &Verdict) -> Option<String> {
        let reasons: Vec<String> = self.obstacles(verdict).map(Finding::reason).collect();
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }
}
