//! Judges a pod by every policy's rules and mutations. It does no I/O and is told the time.

pub mod capacity;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gaps;
mod gate;
mod input;
pub mod json;
mod mutations;
pub mod offline;
mod placement;
mod rules;
pub mod spend;
mod steer;
pub mod templates;
#[cfg(test)]
pub mod tests;
mod verdict;
pub mod vram;

use std::collections::BTreeMap;

use anteroom_config::policy::{Mode, Policy, WhenFull};
use chrono::{DateTime, Utc};
use serde_json::Value;

pub use self::gaps::Gaps;
use self::input::RuleInput;
use self::rules::Outcome;
pub use self::rules::isolation;
use self::spend::Spend;
pub use self::verdict::{Finding, Place, Reservation, Verdict, Wait};
use crate::inventory::{Inventory, Kind, Pod};

/// Rounds a count of GPUs for display: `2`, `0.14`. Adding zero turns `-0` into `0`.
pub fn round_gpus(gpus: f64) -> f64 {
    (gpus * 100.0).round() / 100.0 + 0.0
}

/// Everything that a verdict depends on, apart from the object.
#[derive(Clone, Copy)]
pub struct PolicyContext<'a> {
    /// By name. All apply.
    pub policies: &'a BTreeMap<String, Policy>,
    pub inventory: &'a Inventory,
    /// By pod UID.
    pub reservations: &'a BTreeMap<String, Reservation>,
    pub spend: &'a Spend,
    pub now: DateTime<Utc>,
    /// The groups of the user who asks.
    pub groups: &'a [String],
    /// The rules that need any of this are left unjudged.
    pub gaps: Gaps,
}

/// Which rules apply.
#[derive(Clone, Copy)]
pub enum ReviewKind<'a> {
    Create,
    /// A pod that is to lose its last scheduling gate, and so is judged for room.
    Release,
    /// A workload's pod template, to which only the static rules apply.
    Template,
    /// An update, judged only for what differs from this old pod.
    Update(&'a Pod),
}

impl<'a> PolicyContext<'a> {
    /// A live context with no reservations, no spend and no user.
    pub fn new(
        policies: &'a BTreeMap<String, Policy>,
        inventory: &'a Inventory,
        now: DateTime<Utc>,
    ) -> Self {
        static NO_SPEND: Spend = Spend::EMPTY;
        let (reservations, spend) = (const { &BTreeMap::new() }, &NO_SPEND);
        Self { policies, inventory, reservations, spend, now, groups: &[], gaps: Gaps::default() }
    }

    /// Whether its nodes and pods are current.
    pub fn is_live(&self) -> bool {
        !self.gaps.lacks(Kind::Node) && !self.gaps.lacks(Kind::Pod)
    }

    /// The policies that do not exempt this namespace.
    fn policies_for(&self, namespace: &str) -> impl Iterator<Item = (&'a String, &'a Policy)> {
        self.policies.iter().filter(move |(_, policy)| {
            !policy.exempt_namespaces.iter().any(|exempt| exempt == namespace)
        })
    }

    fn inputs<'p>(&self, pod: &'p Pod) -> Vec<RuleInput<'p>>
    where
        'a: 'p,
    {
        let policies = self.policies_for(&pod.metadata.namespace);
        policies.map(|(_, policy)| RuleInput::new(*self, policy, pod)).collect()
    }

    /// Applies the enforced mutations to a pod, whose namespace must be set.
    pub fn mutate(&self, json: &mut Value) -> Result<Vec<Finding>, String> {
        let (mut pod, mut changes) = (Pod::read(json)?, Vec::new());
        let namespace = pod.metadata.namespace.clone();
        for (name, policy) in self.policies_for(&namespace) {
            let mut rest = mutations::MUTATIONS.as_slice();
            // The rule input is rebuilt after each change, so later mutations see earlier ones.
            while !rest.is_empty() {
                let input = RuleInput::new(*self, policy, &pod);
                let mut is_changed = false;
                while let ([(rule, mutation), later @ ..], false) = (rest, is_changed) {
                    rest = later;
                    let mut changed = json.clone();
                    let Some(message) = mutation(&input, &mut changed).filter(|_| changed != *json)
                    else {
                        continue;
                    };
                    let mode = policy.mode_for(&namespace, rule);
                    changes.push(Finding { policy: name.clone(), rule, mode, message, wait: None });
                    if mode == Mode::Enforce {
                        (*json, is_changed) = (changed, true);
                    }
                }
                pod = Pod::read(json)?;
            }
        }
        Ok(changes)
    }

    pub fn validate(&self, pod: &Pod, kind: ReviewKind) -> Verdict {
        let mut verdict = Verdict::default();
        for (name, policy) in self.policies_for(&pod.metadata.namespace) {
            let input = RuleInput::new(*self, policy, pod);
            let finding = |rule, message, wait| Finding {
                policy: name.clone(),
                rule,
                mode: policy.mode_for(input.namespace, rule),
                message,
                wait,
            };
            // A new pod that is gated takes no room yet. It is judged for that at its release.
            let is_deferred = matches!(kind, ReviewKind::Create) && pod.is_gated();
            let may_wait = policy.when_full == WhenFull::Hold || input.request.is_incomplete();
            for (rule, outcome) in rules::judge(&input, kind) {
                match outcome {
                    Outcome::Full(..) if is_deferred && pod.foreign_gate().is_some() => {}
                    Outcome::Unavailable(_) if is_deferred => {}
                    Outcome::Full(why, wait)
                        if is_deferred && may_wait && input.is_enforced(rule) =>
                    {
                        verdict.waits.push(finding(rule, why, Some(wait)));
                    }
                    Outcome::Full(why, wait) => {
                        verdict.violations.push(finding(rule, why, Some(wait)))
                    }
                    Outcome::Violated(why) => verdict.violations.push(finding(rule, why, None)),
                    Outcome::Unavailable(what) => {
                        verdict.unjudged.push(finding(
                            rule,
                            format!("it needs {what}"),
                            Some(Wait::until(what)),
                        ));
                    }
                    Outcome::Unknown(why) => verdict.unjudged.push(finding(rule, why, None)),
                    Outcome::Overridden(note) => verdict.notes.push(note),
                }
            }
            if !input.wants_gpu() {
                continue;
            }
            verdict.gpus = input.gpus();
            verdict.estimate = verdict.estimate.or(input.estimate.and_then(Result::ok));
            verdict.model = verdict.model.or(input.model.map(|(name, _)| name.to_owned()));
            let takes_room =
                matches!(kind, ReviewKind::Create | ReviewKind::Release) && !is_deferred;
            if takes_room && !self.gaps.lacks(Kind::Pod) && verdict.denials().next().is_none() {
                verdict.counting.extend(
                    rules::reserving_rules(&input).map(|rule| finding(rule, String::new(), None)),
                );
                verdict.reservation =
                    (!verdict.counting.is_empty()).then(|| input.reservation(pod.expected_node()));
            }
        }
        verdict
    }

    /// Whether the pod only brings its workload back to a size that it has had.
    pub fn is_replacement(&self, pod: &Pod) -> bool {
        self.inputs(pod).first().is_some_and(RuleInput::is_replacement)
    }

    /// What a held pod reserves when it is released towards `node`.
    pub fn reservation_on(&self, pod: &Pod, node: String) -> Option<Reservation> {
        self.inputs(pod).first().map(|input| input.reservation(Some(node)))
    }

    /// A warning if `workload`, whose pod this is, could never start a pod or a rollout.
    pub fn rollout_warning(&self, workload: &Value, pod: &Pod) -> Option<String> {
        self.inputs(pod).iter().find_map(|input| rules::rollout::warning(input, workload))
    }

    /// The verdict on an object that could not be read: no policy has judged it.
    pub fn unjudged(&self, namespace: &str, error: &str) -> Verdict {
        let unjudged = self.policies_for(namespace).map(|(name, policy)| Finding {
            policy: name.clone(),
            rule: "error",
            mode: policy.mode_for(namespace, ""),
            message: error.to_owned(),
            wait: Some(Wait::until("it to be judged")),
        });
        Verdict { unjudged: unjudged.collect(), ..Verdict::default() }
    }

    /// What a refused pod is told.
    pub fn reasons_to_refuse(&self, verdict: &Verdict) -> Vec<String> {
        let describe = |one: &Finding| match verdict.violations.contains(one) {
            true => format!("{}: {}", one.rule, one.message),
            false => format!(
                "{}: cannot be judged now, since {}; try again shortly",
                one.rule, one.message
            ),
        };
        self.obstacles(verdict).map(describe).collect()
    }

    /// Judges a pod as it would be after our mutations, which are made to `json`.
    pub fn mutate_and_validate(
        &self,
        json: &mut Value,
        kind: ReviewKind,
    ) -> Result<Verdict, String> {
        let changes = self.mutate(json)?;
        Ok(Verdict { changes, ..self.validate(&Pod::read(json)?, kind) })
    }
}
