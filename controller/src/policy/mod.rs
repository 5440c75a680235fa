//! Judges a pod by every policy's rules and mutations. It does no I/O and is told the time.

pub mod capacity;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod input;
pub mod json;
mod mutations;
pub mod offline;
mod rules;
pub mod spend;
mod steer;
#[cfg(test)]
mod tests;
mod verdict;
pub mod vram;

use std::collections::BTreeMap;

use anteroom_config::policy::{Mode, Policy};
use chrono::{DateTime, Utc};
use serde_json::Value;

use self::input::RuleInput;
use self::rules::Outcome;
pub use self::verdict::{Finding, Reservation, Verdict};
use crate::inventory::{Inventory, Pod};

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
    /// This month's, by namespace.
    pub spend: &'a BTreeMap<String, f64>,
    pub now: DateTime<Utc>,
    /// The groups of the user who asks.
    pub groups: &'a [String],
    /// Whether the inventory is current. If not, rules that depend on it are left unjudged.
    pub is_live: bool,
}

/// Which rules apply.
#[derive(Clone, Copy)]
pub enum ReviewKind<'a> {
    Create,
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
        let (reservations, spend) = (const { &BTreeMap::new() }, const { &BTreeMap::new() });
        Self { policies, inventory, reservations, spend, now, groups: &[], is_live: true }
    }

    /// The policies that do not exempt this namespace.
    fn policies_for(&self, namespace: &str) -> impl Iterator<Item = (&'a String, &'a Policy)> {
        self.policies.iter().filter(move |(_, policy)| {
            !policy.exempt_namespaces.iter().any(|exempt| exempt == namespace)
        })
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
                    changes.push(Finding { policy: name.clone(), rule, mode, message });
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
            let finding = |rule, message| Finding {
                policy: name.clone(),
                rule,
                mode: policy.mode_for(input.namespace, rule),
                message,
            };
            if matches!(kind, ReviewKind::Create) {
                for claim in &input.request.missing {
                    let why = format!("its resource claim `{claim}` does not exist yet");
                    verdict.unjudged.push(finding("deviceClasses", why));
                }
            }
            if !input.wants_gpu() {
                continue;
            }
            for (rule, outcome) in rules::judge(&input, kind) {
                match outcome {
                    Outcome::Violated(why) => verdict.violations.push(finding(rule, why)),
                    Outcome::Unjudged(why) => verdict.unjudged.push(finding(rule, why)),
                    Outcome::Overridden(note) => verdict.notes.push(note),
                }
            }
            verdict.gpus = input.gpus();
            verdict.estimate = verdict.estimate.or(input.estimate);
            verdict.model = verdict.model.or(input.model.map(|(name, _)| name.to_owned()));
            let counting = rules::reserving_rule(&input)
                .filter(|_| matches!(kind, ReviewKind::Create) && self.is_live);
            if let Some(rule) = counting {
                verdict.counting.push(finding(rule, String::new()));
                verdict.reservation = Some(Reservation {
                    namespace: input.namespace.to_owned(),
                    gpus: input.added_gpus(),
                    priority: pod.spec.priority,
                    model: input.engine.names.first().cloned(),
                    expires: self.now,
                });
            }
        }
        verdict
    }

    /// The verdict on an object that could not be read: no policy has judged it.
    pub fn unjudged(&self, namespace: &str, error: &str) -> Verdict {
        let unjudged = self.policies_for(namespace).map(|(name, policy)| Finding {
            policy: name.clone(),
            rule: "error",
            mode: policy.mode_for(namespace, ""),
            message: error.to_owned(),
        });
        Verdict { unjudged: unjudged.collect(), ..Verdict::default() }
    }

    /// Each enforced rule that is violated, or is unjudged in a policy with `failClosed`.
    pub fn reasons_to_refuse(&self, verdict: &Verdict) -> Vec<String> {
        let fails_closed = |finding: &&Finding| {
            let policy = self.policies.get(&finding.policy);
            finding.mode == Mode::Enforce && policy.is_some_and(|policy| policy.fail_closed)
        };
        let unjudged = verdict.unjudged.iter().filter(fails_closed).map(
            |Finding { rule, message, .. }| {
                format!("{rule}: cannot be judged now, since {message}; try again shortly")
            },
        );
        let denials = verdict.denials().map(|one| format!("{}: {}", one.rule, one.message));
        denials.chain(unjudged).collect()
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
