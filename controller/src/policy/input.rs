//! What every rule and mutation is given.

use std::cell::OnceCell;

use anteroom_config::policy::{Model, Policy};

use super::vram::VramEstimate;
use super::{PolicyContext, Reservation};
use crate::inventory::{EngineArgs, GpuRequest, Node, Pod};

/// One pod under one policy.
pub struct RuleInput<'a> {
    pub context: PolicyContext<'a>,
    pub policy: &'a Policy,
    pub pod: &'a Pod,
    pub namespace: &'a str,
    pub request: GpuRequest,
    pub engine: EngineArgs,
    pub model: Option<(&'a str, &'a Model)>,
    pub estimate: Option<VramEstimate>,
    candidates: OnceCell<Vec<(&'a str, &'a Node)>>,
    /// The tenants with `reservedHeadroom`, and its bytes.
    pub reserved_headroom: Vec<(&'a str, f64)>,
}

impl<'a> RuleInput<'a> {
    pub fn new(context: PolicyContext<'a>, policy: &'a Policy, pod: &'a Pod) -> Self {
        let request = context.inventory.request(pod);
        let engine = EngineArgs::of(pod, &context.inventory.settings);
        let model = engine.names.iter().find_map(|name| policy.model(name));
        let shape = model.and_then(|(_, model)| model.shape());
        let devices = request.units.values().sum::<f64>() as u32;
        let reserved_headroom = policy.namespaces.iter().filter_map(|(name, own)| {
            Some((policy.tenant_of(name), own.reserved_headroom?.0 as f64))
        });
        Self {
            context,
            policy,
            pod,
            namespace: &pod.metadata.namespace,
            estimate: shape.map(|shape| VramEstimate::new(shape, &engine, devices)),
            request,
            engine,
            model,
            candidates: OnceCell::new(),
            reserved_headroom: reserved_headroom.collect(),
        }
    }

    pub fn wants_gpu(&self) -> bool {
        !self.request.units.is_empty()
    }

    /// Whether it wants a GPU and the scheduler is free to choose its node.
    pub fn is_steerable(&self) -> bool {
        self.wants_gpu() && !self.pod.is_pinned()
    }

    /// The nodes that it could land on.
    pub fn candidates(&self) -> &[(&'a str, &'a Node)] {
        self.candidates
            .get_or_init(|| self.context.inventory.candidates(self.pod, &self.request.units))
    }

    fn own_gpus(&self) -> f64 {
        let nodes = self.candidates().iter().map(|(_, node)| *node);
        self.context.inventory.physical_gpus(&self.request.units, nodes) + self.request.claimed_gpus
    }

    pub fn gpus(&self) -> f64 {
        self.own_gpus() + self.request.shared_claims.iter().map(|claim| claim.1).sum::<f64>()
    }

    /// The GPUs that it adds to what is held: a claim that others use already is not among them.
    pub fn added_gpus(&self) -> f64 {
        let is_unused = |claim: &str| self.context.inventory.usage.users_of(claim) == 0.0;
        let new = self.request.shared_claims.iter().filter(|claim| is_unused(&claim.0));
        self.own_gpus() + new.map(|claim| claim.1).sum::<f64>()
    }

    /// The unexpired reservations of other pods that the inventory has not seen yet.
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        let is_open = |(uid, reservation): &(&String, &Reservation)| {
            reservation.expires > self.context.now
                && **uid != self.pod.metadata.uid
                && !self.context.inventory.has_seen(uid)
        };
        self.context.reservations.iter().filter(is_open).map(|(_, reservation)| reservation)
    }

    /// Whether `name` is one of this pod's model's names.
    pub fn is_same_model(&self, name: &str) -> bool {
        self.model_names().any(|own| own == name)
    }

    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        let aliases = self.model.into_iter().flat_map(|(_, model)| &model.aliases);
        let name = self.model.map(|(name, _)| name).or(self.engine.names.first().map(|n| &**n));
        aliases.map(String::as_str).chain(name)
    }
}
