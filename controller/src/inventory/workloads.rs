//! What each workload runs now, and the size that it has reached. That tells a replacement from
//! growth, and a rollout's surge from either.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pod::workload::Membership;
use super::{GpuPod, Pod};

/// How long a workload is remembered after its last pod, unless it is known to want replicas.
const IDLE_RETENTION: TimeDelta = TimeDelta::hours(1);
/// Totals of GPUs are rounded to this, so that the order of a sum does not show.
const PRECISION: f64 = 1.0 / 1024.0;

/// The most that one revision of a workload has run, since it was last scaled down or made smaller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub pods: u32,
    /// What they asked for together.
    #[serde(default)]
    pub gpus: f64,
    /// The most that one of them asked for.
    pub gpus_each: f64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub job_uid: String,
}

/// A workload's pods of one template.
#[derive(Default)]
struct Revision {
    /// The GPUs of each, by its UID.
    gpus: HashMap<String, f64>,
    /// Those that are not terminating, what they ask for together, and the most that one has.
    live: u32,
    live_gpus: f64,
    gpus_each: f64,
    /// By UID: those that wait for the scheduler and are expected on no particular node.
    unplaced: BTreeMap<String, Arc<Pod>>,
}

#[derive(Default)]
pub struct Workload {
    /// The UID and `spec.replicas` of a Deployment or a StatefulSet.
    pub uid: Option<String>,
    replicas: Option<u32>,
    /// The pods that its rollout keeps ready.
    min_available: u32,
    /// Whether it has a controller of its own, which may delete it and make it again.
    is_owned: bool,
    pub size: Size,
    revisions: BTreeMap<Option<String>, Revision>,
    idle_since: Option<DateTime<Utc>>,
}

/// A rolling update's `maxSurge` or `maxUnavailable` in pods, before rounding. Both default to 25%.
pub fn rolling_pods(workload: &Value, field: &str) -> f64 {
    let spec = &workload["spec"];
    let (amount, replicas) = (&spec["strategy"]["rollingUpdate"][field], &spec["replicas"]);
    let percent = amount.as_str().and_then(|text| text.strip_suffix('%')?.parse().ok());
    amount.as_f64().unwrap_or(percent.unwrap_or(25.0) * replicas.as_f64().unwrap_or(1.0) / 100.0)
}

impl Workload {
    /// Its pods that are not terminating.
    pub fn live_pods(&self) -> u32 {
        self.revisions.values().map(|revision| revision.live).sum()
    }

    pub fn has_terminating_pods(&self) -> bool {
        self.revisions.values().any(|revision| revision.gpus.len() > revision.live as usize)
    }

    pub fn gpus_by_revision(&self) -> impl Iterator<Item = (&Option<String>, f64)> {
        self.revisions.iter().map(|(name, revision)| (name, revision.gpus.values().sum()))
    }

    pub fn gpus(&self) -> f64 {
        self.gpus_by_revision().map(|(_, gpus)| gpus).sum()
    }

    /// A pod of this revision that waits for the scheduler and is expected on no particular node.
    pub fn unplaced_pod(&self, revision: &Option<String>) -> Option<&Pod> {
        self.revisions.get(revision)?.unplaced.values().next().map(Arc::as_ref)
    }

    /// Whether one more pod of `gpus` is no growth. `reserved` are its pods that are not seen yet.
    pub fn has_room_for(&self, pod: &Membership, gpus: f64, reserved: &[&Membership]) -> bool {
        let (size, own) = (&self.size, self.revisions.get(&pod.revision));
        let fits = |live: u32, live_gpus: f64, more: usize, times: u32| {
            let most = (size.gpus + PRECISION) * f64::from(times);
            live as usize + more <= size.pods as usize * times as usize
                && live_gpus + more as f64 * gpus <= most
        };
        let alike = reserved.iter().filter(|other| **other == pod).count();
        let (live, live_gpus) = own.map_or((0, 0.0), |own| (own.live, own.live_gpus));
        let all_gpus = self.revisions.values().map(|revision| revision.live_gpus).sum();
        // A rollout may run new pods beside the old, but only if it will then stop the old. It will
        // not while it has fewer pods than it keeps ready.
        let times = if size.pods >= self.min_available { 2 } else { 1 };
        gpus <= size.gpus_each
            && fits(live, live_gpus, alike + 1, 1)
            && fits(self.live_pods(), all_gpus, reserved.len() + 1, times)
    }

    fn resize(&mut self) {
        let size = &mut self.size;
        let live = self.revisions.values().filter(|revision| revision.live > 0);
        // Once a rollout is complete, the size of earlier revisions' pods is forgotten.
        let is_complete = |only: &Revision| self.replicas.is_some_and(|all| only.live >= all);
        if live.clone().count() == 1 && live.clone().all(is_complete) {
            (size.gpus, size.gpus_each) = (0.0, 0.0);
        }
        for revision in live {
            size.pods = size.pods.max(revision.live);
            size.gpus = size.gpus.max(revision.live_gpus);
            size.gpus_each = size.gpus_each.max(revision.gpus_each);
        }
        size.pods = size.pods.min(self.replicas.unwrap_or(u32::MAX));
        let gpus = size.gpus.min(f64::from(size.pods) * size.gpus_each);
        size.gpus = (gpus / PRECISION).round() * PRECISION;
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
        workload.uid =
            object.and_then(|object| object["metadata"]["uid"].as_str()).map(str::to_owned);
        if let Some(object) = object {
            let replicas = object["spec"]["replicas"].as_u64().unwrap_or(1) as u32;
            let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            workload.replicas = Some(replicas);
            workload.min_available =
                replicas.saturating_sub(rolling_pods(object, "maxUnavailable") as u32);
            workload.is_owned = owners.any(|owner| owner["controller"] == true);
        } else if !workload.is_owned {
            workload.replicas = Some(0);
        }
        workload.resize();
    }

    pub(super) fn add(&mut self, pod: &GpuPod) {
        let Some(Membership { key, revision }) = &pod.membership else { return };
        let workload = self.0.entry(key.clone()).or_default();
        if workload.size.job_uid != pod.job_uid {
            let kept = if pod.is_restart { workload.size.clone() } else { Size::default() };
            workload.size = Size { job_uid: pod.job_uid.clone(), ..kept };
        }
        let revision = workload.revisions.entry(revision.clone()).or_default();
        revision.gpus.insert(pod.uid.clone(), pod.own_gpus);
        if pod.deletion.is_none() {
            revision.live += 1;
            revision.live_gpus += pod.nominal_gpus;
            revision.gpus_each = revision.gpus_each.max(pod.nominal_gpus);
            revision.unplaced.extend(pod.unplaced().map(|whole| (pod.uid.clone(), whole.clone())));
        }
        workload.idle_since = None;
        workload.resize();
    }

    pub(super) fn subtract(&mut self, pod: &GpuPod) {
        let Some(Membership { key, revision: name }) = &pod.membership else { return };
        let Some(workload) = self.0.get_mut(key) else { return };
        let Some(revision) = workload.revisions.get_mut(name) else { return };
        if pod.deletion.is_none() {
            revision.live -= 1;
            revision.live_gpus -= pod.nominal_gpus;
        }
        revision.gpus.remove(&pod.uid);
        revision.unplaced.remove(&pod.uid);
        if revision.gpus.is_empty() {
            workload.revisions.remove(name);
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
                *size = Size { pods, gpus: size.gpus.max(recorded.gpus), gpus_each, ..recorded };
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
                || !workload.revisions.is_empty()
                || now - *workload.idle_since.get_or_insert(now) < IDLE_RETENTION
        });
    }
}
