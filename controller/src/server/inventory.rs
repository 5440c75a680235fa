//! The body of `/inventory`.

use std::collections::BTreeSet;

use anteroom_config::policy::Policy;
use serde_json::{Value, json};

use crate::inventory::Node;
use crate::kube::Cluster;

fn node(name: &str, node: &Node) -> Value {
    let resources = node.allocatable.iter().map(|(resource, gpu)| {
        let shared = if gpu.shares > 1.0 { node.devices(resource) } else { Vec::new() };
        let devices = shared.iter().map(|device| {
            let headroom = gpu.memory.map(|memory| (memory - device.used).max(0.0));
            json!({"pods": device.pods.len(), "usedBytes": device.used, "headroomBytes": headroom})
        });
        json!({
            "name": resource, "allocatable": gpu.units, "used": gpu.units - node.free_units(resource),
            "gpusPerUnit": gpu.fraction, "deviceBytes": gpu.memory, "headroomBytes": node.headroom(resource),
            "sharedDevices": devices.collect::<Value>(),
        })
    });
    json!({
        "name": name, "product": node.product, "gpus": node.gpus(), "lastTenant": node.last_tenant,
        "resources": resources.collect::<Value>(),
    })
}

pub fn describe(cluster: &Cluster) -> Value {
    let (is_stale, cache) = (cluster.is_stale(), cluster.cache.read());
    let with_gpus = cache.inventory.nodes.iter().filter(|(_, node)| !node.allocatable.is_empty());
    // Every policy applies, so the lowest limit is the one that binds.
    let lowest = |limit: &dyn Fn(&Policy) -> Option<f64>| {
        cache.policies.values().filter_map(limit).reduce(f64::min)
    };
    let listed: BTreeSet<_> =
        cache.policies.values().flat_map(|policy| policy.namespaces.keys()).collect();
    let limits = listed.into_iter().map(|name| {
        let quota = lowest(&|policy| policy.namespace(name).gpu_quota);
        let budget = lowest(&|policy| policy.namespace(name).monthly_budget);
        (name, json!({"gpuQuota": quota, "monthlyBudget": budget}))
    });
    json!({
        "gpus": cache.inventory.gpus(),
        "stale": is_stale,
        "clusterGpuCap": lowest(&|policy| policy.cluster_gpu_cap),
        "modeByPolicy": cache.policies.iter().map(|(name, policy)| (name, json!(policy.mode))).collect::<Value>(),
        "heldByNamespace": cache.inventory.usage.namespaces().collect::<Value>(),
        "limitsByNamespace": limits.collect::<Value>(),
        "spendByNamespace": cache.spend,
        "nodes": with_gpus.map(|(name, one)| node(name, one)).collect::<Value>(),
    })
}
