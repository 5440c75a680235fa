//! The body of `/inventory`.

use std::collections::BTreeSet;

use anteroom_config::policy::Policy;
use serde_json::{Value, json};

use crate::inventory::Node;
use crate::state::Controller;

fn node(name: &str, node: &Node) -> Value {
    let resources = node.offers.iter().map(|(resource, offer)| {
        let shared = if offer.shares > 1.0 { node.devices(resource) } else { Vec::new() };
        let devices = shared.iter().map(|device| {
            let headroom = offer.memory.map(|memory| (memory - device.used).max(0.0));
            json!({"pods": device.residents.len(), "usedBytes": device.used, "headroomBytes": headroom})
        });
        json!({
            "name": resource, "allocatable": offer.units, "used": offer.units - node.free_units(resource),
            "gpusPerUnit": offer.fraction, "deviceBytes": offer.memory, "headroomBytes": node.headroom(resource),
            "sharedDevices": devices.collect::<Value>(),
        })
    });
    json!({
        "name": name, "product": node.product, "gpus": node.gpus(), "lastTenant": node.last_tenant,
        "resources": resources.collect::<Value>(),
    })
}

pub fn describe(controller: &Controller) -> Value {
    let (is_stale, view) = (controller.is_stale(), controller.view.read());
    let with_gpus = view.inventory.nodes.iter().filter(|(_, node)| !node.offers.is_empty());
    // Every policy applies, so the lowest limit is the one that binds.
    let lowest = |limit: &dyn Fn(&Policy) -> Option<f64>| {
        view.policies.values().filter_map(limit).reduce(f64::min)
    };
    let listed: BTreeSet<_> =
        view.policies.values().flat_map(|policy| policy.namespaces.keys()).collect();
    let limits = listed.into_iter().map(|name| {
        let quota = lowest(&|policy| policy.namespace(name).gpu_quota);
        let budget = lowest(&|policy| policy.namespace(name).monthly_budget);
        (name, json!({"gpuQuota": quota, "monthlyBudget": budget}))
    });
    json!({
        "gpus": view.inventory.gpus(),
        "stale": is_stale,
        "clusterGpuCap": lowest(&|policy| policy.cluster_gpu_cap),
        "modeByPolicy": view.policies.iter().map(|(name, policy)| (name, json!(policy.mode))).collect::<Value>(),
        "heldByNamespace": view.inventory.tally.namespaces().collect::<Value>(),
        "limitsByNamespace": limits.collect::<Value>(),
        "spendByNamespace": view.spend,
        "nodes": with_gpus.map(|(name, one)| node(name, one)).collect::<Value>(),
    })
}
