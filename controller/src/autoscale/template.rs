//! The pods of one more replica, as admission would leave them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::{ListParams, PostParams};
use serde_json::{Value, json};

use super::server_message;
use crate::inventory::Pod;
use crate::inventory::pod::PROBE;
use crate::kube::{Cluster, Object};
use crate::policy::json::{append, ensure_path};
use crate::policy::templates::{pod_of, pods_of};

/// Other admission webhooks may be slow, and a round must not wait for them.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(5);
const TIMED_OUT: &str = "it timed out";
/// Bounds the size of a LeaderWorkerSet's group.
const MAX_GROUP: u64 = 4096;

/// So many equal pods.
#[derive(Clone, PartialEq)]
pub struct Member {
    pub pod: Value,
    pub count: u32,
}

#[derive(Default)]
pub struct Template {
    /// Empty while nothing shows what the target's pods are like.
    pub members: Vec<Member>,
    /// Why a dry run failed. The members are then an earlier answer or an estimate.
    pub refusal: Option<String>,
}

/// The pods that the workload declares for one replica.
pub fn declared(workload: &Value, namespace: &str) -> Vec<Member> {
    let group = &workload["spec"]["leaderWorkerTemplate"];
    let mut members = Vec::new();
    if group.is_object() {
        let pods = pods_of(workload, namespace);
        let find = |name: &str| {
            pods.iter().find(|(path, _)| path.contains(name)).map(|(_, pod)| pod.clone())
        };
        let (leader, size) =
            (find(".leaderTemplate."), group["size"].as_u64().unwrap_or(1).clamp(1, MAX_GROUP));
        let count = size as u32 - u32::from(leader.is_some());
        members.extend(
            find(".workerTemplate.").filter(|_| count > 0).map(|pod| Member { pod, count }),
        );
        members.extend(leader.map(|pod| Member { pod, count: 1 }));
    } else {
        members.extend(pod_of(workload, namespace).map(|pod| Member { pod, count: 1 }));
    }
    members.iter_mut().for_each(|member| complete(&mut member.pod, workload));
    members
}

/// Adds what the workload's controller would, without which the API server finds a pod invalid.
fn complete(pod: &mut Value, workload: &Value) {
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    let meta = &mut pod["metadata"];
    (meta["name"], meta["generateName"]) = ("".into(), "anteroom-probe-".into());
    *ensure_path(meta, &["annotations", PROBE]) = "true".into();
    meta["ownerReferences"][0]["apiVersion"] = workload["apiVersion"].clone();
    meta["ownerReferences"][0]["uid"] = workload["metadata"]["uid"].clone();
    for claim in workload["spec"]["volumeClaimTemplates"].as_array().into_iter().flatten() {
        let name = &claim["metadata"]["name"];
        append(
            ensure_path(pod, &["spec", "volumes"]),
            json!({"name": name, "persistentVolumeClaim": {"claimName": name}}),
        );
    }
}

async fn dry_run(cluster: &Cluster, pod: &Value) -> anyhow::Result<Value> {
    let api = cluster.api::<v1::Pod>(pod["metadata"]["namespace"].as_str());
    let params = PostParams { dry_run: true, ..PostParams::default() };
    let request =
        kube::core::Request::new(api.resource_url()).create(&params, serde_json::to_vec(pod)?)?;
    let reply =
        tokio::time::timeout(DRY_RUN_TIMEOUT, cluster.client.request::<Object>(request)).await;
    Ok(reply.ok().context(TIMED_OUT)?.map_err(server_message)?.json)
}

/// What Kubernetes's own admission plugins would most likely make of a pod: it gets its priority,
/// and tolerates the taints that are named after its extended resources.
async fn estimate(cluster: &Cluster, mut pod: Value) -> anyhow::Result<Value> {
    let classes = cluster
        .api::<PriorityClass>(None)
        .list(&ListParams::default())
        .await
        .map_err(server_message)?;
    let class =
        classes.iter().map(|class| &class.json).find(
            |class| match pod["spec"]["priorityClassName"].as_str() {
                Some(name) if !name.is_empty() => class["metadata"]["name"] == name,
                _ => class["globalDefault"] == true,
            },
        );
    let resources = Pod::read(&pod).map_err(anyhow::Error::msg)?.extended_requests();
    let spec = ensure_path(&mut pod, &["spec"]);
    if let Some(class) = class {
        spec["priorityClassName"] = class["metadata"]["name"].clone();
        spec["priority"] = class["value"].as_i64().unwrap_or(0).into();
        spec["preemptionPolicy"] = class["preemptionPolicy"].as_str().unwrap_or_default().into();
    }
    for name in resources.keys() {
        append(
            &mut spec["tolerations"],
            json!({"key": name, "operator": "Exists", "effect": "NoSchedule"}),
        );
    }
    Ok(pod)
}

/// The declared pod with the spec of a real one, if that asks for the same GPUs, nodes and priority.
fn as_admitted(declared: &Value, real: &Value) -> Option<Value> {
    let (wanted, made) = (Pod::read(declared).ok()?, Pod::read(real).ok()?);
    let (own, other) = (&wanted.spec, &made.spec);
    let is_alike = wanted.extended_requests() == made.extended_requests()
        && own.node_selector.iter().all(|(key, value)| other.node_selector.get(key) == Some(value))
        && ["", other.priority_class_name.as_str()].contains(&own.priority_class_name.as_str());
    is_alike.then(|| {
        let mut pod = declared.clone();
        pod["spec"] = real["spec"].clone();
        // The webhook may have tied the real pod to its node.
        pod["spec"]["affinity"] = declared["spec"]["affinity"].clone();
        pod["spec"]["nodeName"] = "".into();
        pod
    })
}

impl Template {
    /// Asks the API server. A full ResourceQuota refuses a dry run too, so then the answer is
    /// `earlier`, which must be for the same declared pods; or else the first of the `real` pods
    /// that is like them; or else an estimate.
    pub async fn admit(
        cluster: &Cluster,
        declared: &[Member],
        earlier: Option<&Self>,
        real: &[Arc<Object>],
    ) -> anyhow::Result<Self> {
        let mut template = Self::default();
        for (at, Member { pod, count }) in declared.iter().enumerate() {
            let pod = match dry_run(cluster, pod).await {
                Ok(admitted) => admitted,
                Err(error) => {
                    if template.fault().is_none() {
                        template.refusal = Some(format!("{error:#}"));
                    }
                    let known =
                        earlier.and_then(|earlier| Some(earlier.members.get(at)?.pod.clone()));
                    match known.or_else(|| real.iter().find_map(|it| as_admitted(pod, &it.json))) {
                        Some(known) => known,
                        None => estimate(cluster, pod.clone()).await?,
                    }
                }
            };
            template.members.push(Member { pod, count: *count });
        }
        Ok(template)
    }

    /// For a workload that declares no pod: one like this pod of its own.
    pub fn like(pod: Option<&Value>) -> Self {
        let member = pod.cloned().map(|mut pod| {
            (pod["spec"]["nodeName"], pod["metadata"]["uid"]) = ("".into(), "".into());
            Member { pod, count: 1 }
        });
        Self { members: member.into_iter().collect(), refusal: None }
    }

    /// The pods in one replica.
    pub fn size(&self) -> u32 {
        self.members.iter().map(|member| member.count).sum::<u32>().max(1)
    }

    /// The refusal, unless it is only a ResourceQuota's, which is counted separately.
    pub fn fault(&self) -> Option<&str> {
        self.refusal.as_deref().filter(|why| !why.contains("exceeded quota"))
    }

    /// Whether the pod itself was refused. A dry run that was slow, or that the controller has no
    /// right to make, says nothing of the pod.
    pub fn is_refused(&self) -> bool {
        self.fault().is_some_and(|why| why != TIMED_OUT && !why.contains("cannot create resource"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::tests::{gpus, pod};

    #[test]
    fn a_real_pod_stands_in_for_a_dry_run_unless_the_template_has_changed() {
        let spec = json!({"containers": [gpus(1), {"name": "proxy"}], "nodeName": "a", "affinity": {"nodeAffinity": {}}});
        let judged = |count| {
            as_admitted(&pod("", json!({"containers": [gpus(count)]})), &pod("real", spec.clone()))
        };
        let Pod { spec: same, .. } = Pod::read(&judged(1).unwrap()).unwrap();
        assert_eq!(
            (same.containers.len(), same.node_name.as_str(), same.affinity),
            (2, "", Value::Null)
        );
        assert_eq!(judged(2), None);
    }

    #[test]
    fn only_a_verdict_on_the_pod_counts_as_its_refusal() {
        for (why, expected) in [
            ("pod rejected: RuntimeClass \"absent\" not found", true),
            ("exceeded quota: q", false),
            ("User \"u\" cannot create resource \"pods\"", false),
            (TIMED_OUT, false),
        ] {
            assert_eq!(
                Template { members: vec![], refusal: Some(why.into()) }.is_refused(),
                expected,
                "{why}"
            );
        }
    }
}
