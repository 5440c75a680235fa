//! The monthly budget. Once it is spent, workloads keep the size that they have and do not grow.

use super::{Outcome, given};
use crate::inventory::Kind;
use crate::policy::spend::OVERRIDE;
use crate::policy::{RuleInput, Wait};

fn spent(input: &RuleInput) -> f64 {
    input.context.spend.of(input.namespace, input.context.now)
}

pub(super) fn is_spent(input: &RuleInput) -> bool {
    input
        .policy
        .namespace(input.namespace)
        .monthly_budget
        .is_some_and(|budget| spent(input) >= budget)
}

/// The reason given by a member of `overrideGroups`, on the pod's workload or on a bare pod.
fn override_reason<'a>(input: &'a RuleInput) -> Option<&'a String> {
    let context = &input.context;
    let (reason, groups) = match context.spend.override_for(input.pod, context.now) {
        Some(recorded) => (&recorded.reason, &recorded.groups[..]),
        None if input.membership.is_some() => return None,
        None => (input.pod.metadata.annotations.get(OVERRIDE)?, context.groups),
    };
    groups.iter().any(|group| input.policy.budget.override_groups.contains(group)).then_some(reason)
}

pub fn budget(input: &RuleInput) -> Option<Outcome> {
    let (budget, namespace) =
        (input.policy.namespace(input.namespace).monthly_budget?, input.namespace);
    if !is_spent(input) {
        return input
            .context
            .gaps
            .spend
            .then(|| Outcome::Unavailable("the spend ledger".to_owned()));
    }
    if let Some(reason) = override_reason(input) {
        return Some(Outcome::Overridden(format!(
            "the budget of namespace `{namespace}` was overridden: {reason}"
        )));
    }
    given(input, &[Kind::Pod], || {
        let groups = input.policy.budget.override_groups.join(" or ");
        let or_override = match (groups.is_empty(), &input.membership) {
            (true, _) => String::new(),
            (false, Some(_)) => {
                format!(", or for a member of {groups} to annotate its workload with `{OVERRIDE}`")
            }
            (false, None) => format!(
                ", or for a member of {groups} to create it with the annotation `{OVERRIDE}`"
            ),
        };
        let message = format!(
            "namespace `{namespace}` has spent {:.2} of this month's budget of {budget}; wait for next month{or_override}",
            spent(input)
        );
        let wait = Wait::until(format!(
            "next month, since namespace `{namespace}` has spent its budget of {budget}{or_override}"
        ));
        (!input.is_replacement()).then_some(Outcome::Full(message, wait))
    })
}
