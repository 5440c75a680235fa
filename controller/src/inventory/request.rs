//! What a pod asks for, in resource units and in physical GPUs, and which nodes could run it.

use std::collections::BTreeMap;

use serde_json::json;

use super::dra::DeviceRequest;
use super::pod::ClaimReference;
use super::pod::affinity::Constraints;
use super::pod::resources::{NVIDIA_GPU, Share, fraction};
use super::{DRA, Inventory, Kind, Node, Pod};

/// The GPUs that a pod asks for.
#[derive(Clone, Debug, Default)]
pub struct GpuRequest {
    /// By resource name. All DRA devices are under [`DRA`].
    pub units: BTreeMap<String, f64>,
    pub share: Option<Share>,
    /// Physical GPUs in DRA devices that are this pod's alone.
    pub claimed_gpus: f64,
    /// Named claims, which count once however many pods use them.
    pub shared_claims: Vec<(String, f64)>,
    /// Every device class that it could be given.
    pub classes: Vec<String>,
    /// Claims and templates that do not exist yet.
    pub missing_claims: Vec<String>,
    /// Device classes that do not exist yet, and may or may not be GPUs.
    pub missing_classes: Vec<String>,
    /// Whether it asks for an extended resource that is not known to be a GPU.
    pub has_other_resources: bool,
}

impl GpuRequest {
    /// Whether it depends on an object that does not exist yet.
    pub fn is_incomplete(&self) -> bool {
        !self.missing_claims.is_empty() || !self.missing_classes.is_empty()
    }
}

impl Node {
    /// Whether it has this many units when it is empty.
    pub fn offers(&self, units: &BTreeMap<String, f64>) -> bool {
        let has = |(resource, units): (&String, &f64)| {
            self.allocatable.get(resource).is_some_and(|gpu| gpu.units >= *units)
        };
        self.exists && units.iter().all(has)
    }
}

impl Inventory {
    /// The nodes that a pod could be given if they were empty.
    pub fn candidates<'a>(
        &'a self,
        pod: &Pod,
        units: &BTreeMap<String, f64>,
    ) -> Vec<(&'a str, &'a Node)> {
        let constraints = Constraints::of(pod);
        self.nodes_within(pod, &constraints, units, |_| true).collect()
    }

    /// The candidates that pass `test`, which is tried first and so should be quick.
    pub fn nodes_within<'a>(
        &'a self,
        pod: &Pod,
        constraints: &Constraints,
        units: &BTreeMap<String, f64>,
        test: impl Fn(&Node) -> bool + Clone,
    ) -> impl Iterator<Item = (&'a str, &'a Node)> + Clone {
        let nodes = match pod.only_node() {
            Some(name) => self.nodes.range(name.clone()..=name),
            None => self.nodes.range::<String, _>(..),
        };
        let suitable = nodes.filter(move |(name, node)| {
            test(node) && node.offers(units) && constraints.allow(name, node)
        });
        suitable.map(|(name, node)| (name.as_str(), node))
    }

    pub fn is_gpu_resource(&self, name: &str) -> bool {
        let by_class = || self.gpus_per_device(&self.device_request(name, 1.0)?);
        fraction(name, &self.settings).is_some() || by_class() > Some(0.0)
    }

    pub fn request(&self, pod: &Pod) -> GpuRequest {
        let mut request = GpuRequest { share: pod.share(), ..GpuRequest::default() };
        for (name, units) in pod.extended_requests() {
            if fraction(&name, &self.settings).is_some() {
                request.units.insert(name, units);
            } else if let Some(devices) = self.device_request(&name, units) {
                request.claimed_gpus += self.add_devices(&mut request, &[devices]);
            } else {
                request.has_other_resources = true;
            }
        }
        for reference in &pod.spec.resource_claims {
            self.add_claim(&mut request, pod, reference);
        }
        request
    }

    /// The devices of one class in the claims that are made for a pod, as a ResourceQuota counts them.
    pub fn templated_devices(&self, pod: &Pod, class: &str) -> f64 {
        let names = pod
            .spec
            .resource_claims
            .iter()
            .filter_map(|claim| claim.resource_claim_template_name.as_ref());
        let keys = names.map(|name| (Kind::Template, format!("{}/{name}", pod.metadata.namespace)));
        let requests = keys.filter_map(|key| self.claims.get(&key)).flat_map(|claim| &claim.0);
        let largest = |alternatives: &Vec<DeviceRequest>| {
            alternatives
                .iter()
                .filter(|choice| choice.class == class)
                .map(|choice| choice.count)
                .fold(0.0, f64::max)
        };
        requests.map(largest).sum()
    }

    pub(super) fn may_be_gpu_claim(&self, pod: &Pod, claim: &ClaimReference) -> bool {
        let mut request = GpuRequest::default();
        self.add_claim(&mut request, pod, claim);
        !request.units.is_empty() || request.is_incomplete()
    }

    fn add_claim(&self, request: &mut GpuRequest, pod: &Pod, reference: &ClaimReference) {
        let key = |name: &str| format!("{}/{name}", pod.metadata.namespace);
        let find = |kind, name: &Option<String>| self.claims.get(&(kind, key(name.as_ref()?)));
        let (named, template) =
            (&reference.resource_claim_name, &reference.resource_claim_template_name);
        let Some(name) = named.as_ref().or(template.as_ref()) else { return };
        // The claim that was made from a template outlives it.
        let made =
            pod.status.resource_claim_statuses.iter().find(|made| made.name == reference.name);
        let made = made.and_then(|made| find(Kind::Claim, &made.resource_claim_name));
        let Some(claim) = find(Kind::Claim, named).or(made).or(find(Kind::Template, template))
        else {
            return request.missing_claims.push(name.clone());
        };
        let gpus: f64 =
            claim.0.iter().map(|alternatives| self.add_devices(request, alternatives)).sum();
        match named {
            Some(name) if gpus > 0.0 => request.shared_claims.push((key(name), gpus)),
            _ => request.claimed_gpus += gpus,
        }
    }

    /// Adds the largest of these alternatives to `units`, and returns its physical GPUs.
    fn add_devices(&self, request: &mut GpuRequest, alternatives: &[DeviceRequest]) -> f64 {
        let (mut devices, mut gpus) = (0.0, 0.0);
        for choice in alternatives {
            request.classes.push(choice.class.clone());
            match self.gpus_per_device(choice) {
                Some(each) if each > 0.0 => {
                    (devices, gpus) = (choice.count.max(devices), (choice.count * each).max(gpus));
                }
                Some(_) => {}
                None => request.missing_classes.push(choice.class.clone()),
            }
        }
        if devices > 0.0 {
            *request.units.entry(DRA.to_owned()).or_default() += devices;
        }
        gpus
    }

    /// Converts resource units to physical GPUs. A unit's fraction of a GPU differs between nodes,
    /// so the largest fraction on any of `nodes` is used.
    pub(super) fn physical_gpus<'a>(
        &self,
        units: &BTreeMap<String, f64>,
        share: Option<Share>,
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> f64 {
        let each = |resource: &String| {
            let (whole, share) =
                (fraction(resource, &self.settings)?, share.filter(|_| resource == NVIDIA_GPU));
            let mut most = None::<f64>;
            for gpu in nodes.clone().filter_map(|node| node.allocatable.get(resource)) {
                let each = gpu.gpus_per_unit(share);
                if each >= whole {
                    return Some(whole);
                }
                most = Some(each.max(most.unwrap_or(0.0)));
            }
            most.or(share.map(|share| share.fraction_of(None))).or(Some(whole))
        };
        units.iter().filter_map(|(resource, units)| Some(units * each(resource)?)).sum()
    }

    /// A request's size whatever its node, by which two pods can be compared.
    pub fn nominal_gpus(&self, request: &GpuRequest) -> f64 {
        self.physical_gpus(&request.units, None, std::iter::empty()) + request.claimed_gpus
    }

    /// The physical GPUs that a pod holds, not counting named claims.
    pub fn own_gpus(&self, pod: &Pod, request: &GpuRequest) -> f64 {
        let (constraints, units) = (Constraints::of(pod), &request.units);
        let nodes = self.nodes_within(pod, &constraints, units, |_| true).map(|(_, node)| node);
        // With no node yet, the pod's selector shows how the nodes that it asks for are shared.
        let selected = nodes.clone().next().is_none().then(|| {
            let json = json!({"metadata": {"labels": pod.spec.node_selector}, "status": {"allocatable": units}});
            let mut node = Node::default();
            node.update(&json, &self.settings);
            node
        });
        let gpus = match &selected {
            Some(node) => self.physical_gpus(units, request.share, std::iter::once(node)),
            None => self.physical_gpus(units, request.share, nodes),
        };
        gpus + request.claimed_gpus
    }
}
