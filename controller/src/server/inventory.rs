//! The bodies of `/inventory` and `/held`.

use std::collections::BTreeSet;

use anteroom_config::policy::Policy;
use chrono::Utc;
use foldhash::HashMap;
use serde_json::{Value, json};

use crate::inventory::Node;
use crate::kube::Cluster;
use crate::policy::isolation;

/// `isolating` is the policy that names the tenants.
fn node(name: &str, node: &Node, isolating: Option<&Policy>) -> Value {
    let resources = node.allocatable.iter().map(|(resource, gpu)| {
        let shared = if gpu.is_time_sliced() { node.devices(resource, []) } else { Vec::new() };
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
        "name": name, "product": node.product, "gpus": node.summary.gpus, "lastTenant": node.last_tenant,
        "tenant": isolating.and_then(|policy| isolation::tenant_of_node(policy, node)),
        "breached": isolating.is_some_and(|policy| isolation::is_breached(policy, node)),
        "resources": resources.collect::<Value>(),
    })
}

fn policy(name: &str, policy: &Policy) -> Value {
    let modes = policy.namespaces.iter().filter_map(|(name, own)| Some((name, json!(own.mode?))));
    json!({
        "name": name, "mode": policy.mode, "whenFull": policy.when_full, "failClosed": policy.fail_closed,
        "ruleModes": policy.rule_modes, "namespaceModes": modes.collect::<Value>(),
    })
}

/// The held pods, grouped by workload and reason, in the order of each group's first pod.
pub fn held(cluster: &Cluster) -> Value {
    let cache = cluster.cache.read();
    let (mut groups, mut positions) = (Vec::new(), HashMap::default());
    for held in cache.inventory.queue() {
        let foreign = held.pod.foreign_gate().map(|gate| format!("waiting for the gate `{gate}`"));
        let reason = foreign.or(held.reason().map(str::to_owned));
        let at = *positions.entry((&held.workload, reason.clone())).or_insert(groups.len());
        if at == groups.len() {
            groups.push((held, reason, 0));
        }
        groups[at].2 += 1;
    }
    let describe = groups.into_iter().map(|(first, reason, pods)| {
        let pod = &first.pod;
        json!({
            "namespace": pod.metadata.namespace, "kind": pod.owner_kind().unwrap_or("Pod"), "name": pod.workload(),
            "pods": pods, "priority": pod.spec.priority, "since": first.created, "reason": reason,
        })
    });
    describe.collect()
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
    let isolating = cache.policies.values().find(|policy| policy.tenant_isolation);
    json!({
        "failing": cache.failing().collect::<Value>(),
        "policies": cache.policies.iter().map(|(name, one)| policy(name, one)).collect::<Value>(),
        "gpus": cache.inventory.gpus(),
        "stale": is_stale,
        "clusterGpuCap": lowest(&|policy| policy.cluster_gpu_cap),
        "modeByPolicy": cache.policies.iter().map(|(name, policy)| (name, json!(policy.mode))).collect::<Value>(),
        "heldByNamespace": cache.inventory.usage.namespaces().collect::<Value>(),
        "limitsByNamespace": limits.collect::<Value>(),
        "spendByNamespace": cache.spend.this_month(Utc::now()),
        "nodes": with_gpus.map(|(name, one)| node(name, one, isolating)).collect::<Value>(),
    })
}
