//! The verdict on a pod or a workload: every policy's rules and mutations, in their modes.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use anteroom_config::policy::{Mode, Model, Policy};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::inventory::{Ask, Inventory, Node};
use crate::pod::Pod;
use crate::vram::{Estimate, Serving};
use crate::{mutate, rules};

pub const BUDGET_OVERRIDE: &str = "anteroom.dev/budget-override";
/// Where workloads keep their pod, a CronJob last.
const TEMPLATES: [&str; 2] = ["/spec/template", "/spec/jobTemplate/spec/template"];

/// GPUs promised to a pod that has been admitted and may not have been stored yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub namespace: String,
    pub gpus: f64,
    pub priority: i32,
    pub model: Option<String>,
    pub expires: DateTime<Utc>,
}

/// Everything that a verdict depends on, apart from the object.
#[derive(Clone, Copy)]
pub struct World<'a> {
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
    /// Whether the inventory shows what runs in a cluster now.
    pub is_live: bool,
}

/// One pod under one policy.
pub struct Case<'a> {
    pub world: World<'a>,
    pub policy: &'a Policy,
    pub pod: &'a Pod,
    pub namespace: &'a str,
    pub ask: Ask,
    pub serving: Serving,
    pub model: Option<(&'a str, &'a Model)>,
    pub estimate: Option<Estimate>,
    candidates: OnceCell<Vec<(&'a str, &'a Node)>>,
    /// The tenants that have headroom set aside, and how many bytes.
    pub reserving: Vec<(&'a str, f64)>,
}

impl<'a> Case<'a> {
    pub fn new(world: World<'a>, policy: &'a Policy, pod: &'a Pod) -> Self {
        let (ask, serving) =
            (world.inventory.ask(pod), Serving::of(pod, &world.inventory.settings));
        let model = serving.names.iter().find_map(|name| policy.model(name));
        let devices = ask.units.values().sum::<f64>() as u32;
        let estimate = model
            .and_then(|(_, model)| model.shape())
            .map(|shape| Estimate::new(shape, &serving, devices));
        let candidates = OnceCell::new();
        let reserving = policy
            .namespaces
            .iter()
            .filter_map(|(name, own)| {
                Some((policy.tenant_of(name), own.reserved_headroom?.0 as f64))
            })
            .collect();
        Self {
            reserving,
            world,
            policy,
            pod,
            namespace: &pod.metadata.namespace,
            ask,
            serving,
            model,
            estimate,
            candidates,
        }
    }

    pub fn wants_gpu(&self) -> bool {
        !self.ask.units.is_empty()
    }

    /// The nodes that it could land on.
    pub fn candidates(&self) -> &[(&'a str, &'a Node)] {
        self.candidates.get_or_init(|| self.world.inventory.candidates(self.pod, &self.ask.units))
    }

    fn own_gpus(&self) -> f64 {
        self.world
            .inventory
            .physical(&self.ask.units, self.candidates().iter().map(|candidate| candidate.1))
            + self.ask.claimed_gpus
    }

    pub fn gpus(&self) -> f64 {
        self.own_gpus() + self.ask.shared_claims.iter().map(|claim| claim.1).sum::<f64>()
    }

    /// The GPUs that it adds to what is held: a claim that others use already is not among them.
    pub fn added_gpus(&self) -> f64 {
        let new = self
            .ask
            .shared_claims
            .iter()
            .filter(|claim| self.world.inventory.tally.users_of(&claim.0) == 0.0);
        self.own_gpus() + new.map(|claim| claim.1).sum::<f64>()
    }

    /// Other pods' reservations that the inventory does not cover.
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        let is_open = |(uid, reservation): &(&String, &Reservation)| {
            reservation.expires > self.world.now
                && **uid != self.pod.metadata.uid
                && !self.world.inventory.has_seen(uid)
        };
        self.world.reservations.iter().filter(is_open).map(|(_, reservation)| reservation)
    }

    /// Whether `name` is one of this pod's model's names.
    pub fn is_same_model(&self, name: &str) -> bool {
        self.model_names().any(|own| own == name)
    }

    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        let listed = self
            .model
            .into_iter()
            .flat_map(|(name, model)| model.aliases.iter().map(String::as_str).chain([name]));
        listed
            .chain(self.serving.names.first().map(String::as_str).filter(|_| self.model.is_none()))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub policy: String,
    pub rule: &'static str,
    pub mode: Mode,
    pub message: String,
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub violations: Vec<Finding>,
    /// Made only where their mode is `Enforce`.
    pub changes: Vec<Finding>,
    /// Rules that are on and could not be judged, with why.
    pub unjudged: Vec<Finding>,
    /// Notes for the log, such as an honoured override.
    pub remarks: Vec<String>,
    pub model: Option<String>,
    pub estimate: Option<Estimate>,
    pub gpus: f64,
    /// What to reserve, if an enforced rule counts pods. Its `expires` is the time of the verdict.
    pub reservation: Option<Reservation>,
    /// Those rules, which are not judged if the reservation fails.
    pub counting: Vec<Finding>,
}

impl Verdict {
    pub fn denials(&self) -> impl Iterator<Item = &Finding> {
        self.violations.iter().filter(|finding| finding.mode == Mode::Enforce)
    }
}

/// Which rules apply.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    Create,
    /// A workload's template, of which only the static rules can be asked.
    Template,
    /// Only what has changed from this pod.
    Update(&'a Pod),
}

impl<'a> World<'a> {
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
            let mut rest = mutate::MUTATIONS.as_slice();
            // Each sees the pod as the ones before have left it.
            while !rest.is_empty() {
                let case = Case::new(*self, policy, &pod);
                let mut is_changed = false;
                while let ([(rule, mutation), later @ ..], false) = (rest, is_changed) {
                    rest = later;
                    let mut changed = json.clone();
                    let Some(message) = mutation(&case, &mut changed).filter(|_| changed != *json)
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

    pub fn validate(&self, pod: &Pod, occasion: Occasion) -> Verdict {
        let mut verdict = Verdict::default();
        for (name, policy) in self.policies_for(&pod.metadata.namespace) {
            let case = Case::new(*self, policy, pod);
            let finding = |rule, message| Finding {
                policy: name.clone(),
                rule,
                mode: policy.mode_for(case.namespace, rule),
                message,
            };
            if matches!(occasion, Occasion::Create) {
                let missing = case
                    .ask
                    .missing
                    .iter()
                    .map(|claim| format!("its resource claim `{claim}` does not exist yet"));
                verdict.unjudged.extend(missing.map(|why| finding("deviceClasses", why)));
            }
            if !case.wants_gpu() {
                continue;
            }
            for (rule, outcome) in rules::judge(&case, occasion) {
                match outcome {
                    rules::Outcome::Broken(message) => {
                        verdict.violations.push(finding(rule, message))
                    }
                    rules::Outcome::Unjudged(why) => verdict.unjudged.push(finding(rule, why)),
                    rules::Outcome::Excused(remark) => verdict.remarks.push(remark),
                }
            }
            verdict.gpus = case.gpus();
            verdict.estimate = verdict.estimate.or(case.estimate);
            verdict.model = verdict.model.or(case.model.map(|(name, _)| name.to_owned()));
            let counting = rules::counting_rule(&case)
                .filter(|_| matches!(occasion, Occasion::Create) && self.is_live);
            if let Some(rule) = counting {
                verdict.counting.push(finding(rule, String::new()));
                let (namespace, model) =
                    (case.namespace.to_owned(), case.serving.names.first().cloned());
                verdict.reservation = Some(Reservation {
                    namespace,
                    gpus: case.added_gpus(),
                    priority: pod.spec.priority,
                    model,
                    expires: self.now,
                });
            }
        }
        verdict
    }

    /// Judges a pod as it would be after our mutations, which are made to `json`.
    pub fn foresee(&self, json: &mut Value, occasion: Occasion) -> Result<Verdict, String> {
        let changes = self.mutate(json)?;
        Ok(Verdict { changes, ..self.validate(&Pod::read(json)?, occasion) })
    }
}

/// The pod that a workload would make, if `object` is one.
pub fn pod_of(object: &Value, namespace: &str) -> Option<Value> {
    let templates = TEMPLATES.into_iter().filter_map(|at| object.pointer(at));
    let mut pod =
        templates.into_iter().find(|template| template["spec"]["containers"].is_array())?.clone();
    let kind = object["kind"].as_str()?;
    let owner = json!({"kind": if kind == "CronJob" { "Job" } else { kind }, "name": object["metadata"]["name"].as_str().unwrap_or_default()});
    *mutate::place(&mut pod, &["metadata", "ownerReferences"]) = json!([owner]);
    *mutate::place(&mut pod, &["metadata", "namespace"]) = namespace.into();
    Some(pod)
}
