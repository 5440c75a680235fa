//! What every rule and mutation is given.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use anteroom_config::policy::{Mode, Model, Policy};
use foldhash::HashMap;

use super::vram::VramEstimate;
use super::{Place, PolicyContext, Reservation};
use crate::inventory::load::Load;
use crate::inventory::pod::affinity::Constraints;
use crate::inventory::pod::workload::Membership;
use crate::inventory::workloads::Workload;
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
    /// For a model whose size is catalogued. The error says why nothing can be told.
    pub estimate: Option<Result<VramEstimate, &'static str>>,
    pub membership: Option<Membership>,
    /// The CPU and memory that it asks for.
    pub load: Load,
    constraints: Constraints<'a>,
    own_gpus: OnceCell<f64>,
    reservations: OnceCell<Vec<&'a Reservation>>,
    reservations_by_node: OnceCell<HashMap<&'a str, Vec<(&'a Reservation, &'a Place)>>>,
    unplaced_sibling: OnceCell<Option<Constraints<'a>>>,
    avoided: Option<&'a BTreeSet<String>>,
    /// The tenants with `reservedHeadroom`, and its bytes.
    pub reserved_headroom: Vec<(&'a str, f64)>,
}

impl<'a> RuleInput<'a> {
    pub fn new(context: PolicyContext<'a>, policy: &'a Policy, pod: &'a Pod) -> Self {
        let request = context.inventory.request(pod);
        let engine = EngineArgs::of(pod, context.inventory);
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
            membership: pod.membership(),
            load: Load::of(pod),
            constraints: Constraints::of(pod),
            own_gpus: OnceCell::new(),
            reservations: OnceCell::new(),
            reservations_by_node: OnceCell::new(),
            unplaced_sibling: OnceCell::new(),
            avoided: context.inventory.avoided_by(pod),
            reserved_headroom: reserved_headroom.collect(),
        }
    }

    pub fn is_enforced(&self, rule: &str) -> bool {
        self.policy.mode_for(self.namespace, rule) == Mode::Enforce
    }

    pub fn wants_gpu(&self) -> bool {
        !self.request.units.is_empty()
    }

    /// Whether it wants a GPU and the scheduler is free to choose its node.
    pub fn is_steerable(&self) -> bool {
        self.wants_gpu() && !self.pod.is_pinned()
    }

    /// The nodes that pass `test` and that it could land on, found one by one.
    pub fn candidates_with(
        &self,
        test: impl Fn(&Node) -> bool + Clone,
    ) -> impl Iterator<Item = (&'a str, &'a Node)> + Clone {
        self.context.inventory.nodes_within(self.pod, &self.constraints, &self.request.units, test)
    }

    /// The same, with those that are cordoned or not ready.
    pub fn later_candidates_with(
        &self,
        test: impl Fn(&Node) -> bool + Clone,
    ) -> impl Iterator<Item = (&'a str, &'a Node)> + Clone {
        let suitable = self.context.inventory.nodes.iter().filter(move |(name, node)| {
            test(node)
                && node.offers(&self.request.units)
                && self.constraints.allow_later(name, node)
        });
        suitable.map(|(name, node)| (name.as_str(), node))
    }

    fn own_gpus(&self) -> f64 {
        *self.own_gpus.get_or_init(|| self.context.inventory.own_gpus(self.pod, &self.request))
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
    pub fn reservations(&self) -> impl Iterator<Item = &'a Reservation> {
        let is_open = |(uid, reservation): &(&String, &Reservation)| {
            reservation.expires > self.context.now
                && **uid != self.pod.metadata.uid
                && !self.context.inventory.has_seen(uid)
        };
        let open =
            || self.context.reservations.iter().filter(is_open).map(|(_, one)| one).collect();
        self.reservations.get_or_init(open).iter().copied()
    }

    /// Those of them that name this node.
    pub fn reservations_on(&self, node: &str) -> &[(&'a Reservation, &'a Place)] {
        let by_node = self.reservations_by_node.get_or_init(|| {
            let mut all = HashMap::<_, Vec<_>>::default();
            for (one, place) in
                self.reservations().filter_map(|one| Some((one, one.place.as_ref()?)))
            {
                all.entry(place.node.as_str()).or_default().push((one, place));
            }
            all
        });
        by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// What this pod would reserve, if it is expected on `node`. It expires now.
    pub fn reservation(&self, node: Option<String>) -> Reservation {
        let (units, utilization) =
            (self.request.units.values().sum(), self.engine.share_of_device());
        Reservation {
            namespace: self.namespace.to_owned(),
            gpus: self.added_gpus(),
            priority: self.pod.spec.priority,
            model: self.engine.names.first().cloned(),
            expires: self.context.now,
            workload: self.membership.clone(),
            place: node.map(|node| Place { node, units, utilization, load: self.load }),
        }
    }

    pub fn workload(&self) -> Option<&'a Workload> {
        self.context.inventory.workloads.get(&self.membership.as_ref()?.key)
    }

    /// Whether its workload has had this many pods of this size before, so that it is not growth.
    /// The pods of a rollout are replacements too.
    pub fn is_replacement(&self) -> bool {
        let Some((own, workload)) = self.membership.as_ref().zip(self.workload()) else {
            return false;
        };
        let reserved = self.reservations().filter_map(|other| other.workload.as_ref());
        let reserved: Vec<_> = reserved.filter(|other| other.key == own.key).collect();
        let gpus = self.context.inventory.nominal_gpus(&self.request);
        (workload.size.job_uid == self.pod.job_uid() || self.pod.is_restart())
            && workload.has_room_for(own, gpus, &reserved)
    }

    /// The constraints of a pod like it that is free to be scheduled and was given no node.
    pub fn unplaced_sibling(&self) -> Option<&Constraints<'a>> {
        let find = || self.workload()?.unplaced_pod(&self.membership.as_ref()?.revision);
        self.unplaced_sibling.get_or_init(|| find().map(Constraints::of)).as_ref()
    }

    /// Whether a pod that it replaces was sent to this node and could not use it.
    pub fn avoids(&self, node: &str) -> bool {
        self.avoided.is_some_and(|nodes| nodes.contains(node))
    }

    /// Whether the node has free units, CPU and memory for it, after the pods on their way there.
    pub fn has_space(&self, name: &str, node: &Node) -> bool {
        let reserved = self.reservations_on(name).iter().map(|(_, place)| place);
        let has_units = |(resource, asked): (&String, &f64)| {
            let expected = node.expected.iter().filter_map(|pod| pod.units.get(resource));
            let taken: f64 = expected.chain(reserved.clone().map(|place| &place.units)).sum();
            node.free_units(resource) - taken >= *asked
        };
        let loads = || {
            reserved
                .clone()
                .map(|place| place.load)
                .chain([self.context.inventory.loads.on(name), self.load])
        };
        self.request.units.iter().all(has_units) && node.capacity.holds(loads())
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
