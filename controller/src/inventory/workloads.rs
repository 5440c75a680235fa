//! What each workload runs now, and the size that it has reached. That tells a replacement from
//! growth, and a rollout's surge from either.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::GpuPod;
use super::pod::workload::Membership;

/// How long a workload is remembered after its last pod, unless it is known to want replicas.
const IDLE_RETENTION: TimeDelta = TimeDelta::hours(1);

/// The most pods that a workload has had since it was last scaled down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub pods: u32,
    /// The most that one of them asked for.
    pub gpus_each: f64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub job_uid: String,
}

#[derive(Default)]
pub struct Workload {
    /// The UID and `spec.replicas` of a Deployment or a StatefulSet.
    pub uid: Option<String>,
    replicas: Option<u32>,
    pub size: Size,
    /// By revision: the GPUs of each pod, by its UID.
    gpus: BTreeMap<Option<String>, HashMap<String, f64>>,
    /// By revision: the pods that are not terminating.
    live: BTreeMap<Option<String>, u32>,
    idle_since: Option<DateTime<Utc>>,
}

impl Workload {
    /// Its pods that are not terminating: those of this revision, or with `None` all.
    pub fn live_pods(&self, revision: &Option<String>) -> u32 {
        let counted = self.live.iter().filter(|(own, _)| revision.is_none() || *own == revision);
        counted.map(|(_, pods)| pods).sum()
    }

    pub fn gpus_by_revision(&self) -> impl Iterator<Item = (&Option<String>, f64)> {
        self.gpus.iter().map(|(revision, pods)| (revision, pods.values().sum()))
    }

    pub fn gpus(&self) -> f64 {
        self.gpus_by_revision().map(|(_, gpus)| gpus).sum()
    }

    fn resize(&mut self) {
        let reached = self.size.pods.max(self.live_pods(&None));
        self.size.pods = reached.min(self.replicas.unwrap_or(u32::MAX));
    }
}

/// By [`Membership::key`].
#[derive(Default)]
pub struct Workloads(BTreeMap<String, Workload>);

impl Workloads {
    pub fn get(&self, key: &str) -> Option<&Workload> {
        self.0.get(key)
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (&String, &Workload)> {
        // `0` is the character after `/`.
        self.0.range(format!("{namespace}/")..format!("{namespace}0"))
    }

    /// The keys of the Deployments or the StatefulSets that exist.
    pub(super) fn listed(&self, kind: &str) -> impl Iterator<Item = &String> {
        let all = self.0.iter().filter(|(_, workload)| workload.uid.is_some());
        all.map(|(key, _)| key).filter(move |key| key.split('/').nth(1) == Some(kind))
    }

    /// Takes a Deployment or a StatefulSet, or `None` once it is deleted.
    pub(super) fn apply(&mut self, key: String, object: Option<&Value>) {
        let workload = self.0.entry(key).or_default();
        let replicas = object.map_or(0, |object| object["spec"]["replicas"].as_u64().unwrap_or(1));
        workload.uid =
            object.and_then(|object| object["metadata"]["uid"].as_str()).map(str::to_owned);
        workload.replicas = Some(replicas as u32);
        workload.resize();
    }

    pub(super) fn add(&mut self, pod: &GpuPod) {
        let Some(Membership { key, revision }) = &pod.membership else { return };
        let workload = self.0.entry(key.clone()).or_default();
        if workload.size.job_uid != pod.job_uid {
            workload.size = Size { job_uid: pod.job_uid.clone(), ..Size::default() };
        }
        workload.gpus.entry(revision.clone()).or_default().insert(pod.uid.clone(), pod.own_gpus);
        *workload.live.entry(revision.clone()).or_default() += u32::from(pod.deletion.is_none());
        workload.size.gpus_each = workload.size.gpus_each.max(pod.nominal_gpus);
        workload.idle_since = None;
        workload.resize();
    }

    pub(super) fn subtract(&mut self, pod: &GpuPod) {
        let Some(Membership { key, revision }) = &pod.membership else { return };
        let Some(workload) = self.0.get_mut(key) else { return };
        workload
            .live
            .entry(revision.clone())
            .and_modify(|live| *live -= u32::from(pod.deletion.is_none()));
        let pods = workload.gpus.entry(revision.clone()).or_default();
        pods.remove(&pod.uid);
        if pods.is_empty() {
            workload.gpus.remove(revision);
            workload.live.remove(revision);
        }
    }

    /// Takes up the sizes that were recorded before this process, or this inventory, began.
    pub fn restore(&mut self, sizes: impl IntoIterator<Item = (String, Size)>) {
        for (key, recorded) in sizes {
            let workload = self.0.entry(key).or_default();
            let size = &mut workload.size;
            if size.pods == 0 || size.job_uid == recorded.job_uid {
                let (pods, gpus_each) =
                    (size.pods.max(recorded.pods), size.gpus_each.max(recorded.gpus_each));
                *size = Size { pods, gpus_each, ..recorded };
                workload.resize();
            }
        }
    }

    pub(super) fn into_sizes(self) -> impl Iterator<Item = (String, Size)> {
        self.0
            .into_iter()
            .map(|(key, workload)| (key, workload.size))
            .filter(|(_, size)| size.pods > 0)
    }

    pub(super) fn forget_idle(&mut self, now: DateTime<Utc>) {
        self.0.retain(|_, workload| {
            workload.uid.is_some()
                || !workload.gpus.is_empty()
                || now - *workload.idle_since.get_or_insert(now) < IDLE_RETENTION
        });
    }
}
