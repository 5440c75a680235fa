//! Running totals of what pods hold, so that a review need not visit them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::GpuPod;

/// GPUs are summed as integers, in parts divisible by 1 to 16, so that no rounding error builds up.
const PARTS_PER_GPU: f64 = 720_720.0;
/// One pod counts for at most this many GPUs, so that no sum overflows.
const MAX_GPUS: f64 = 1e6;

#[derive(Default)]
pub struct Usage {
    by_namespace: BTreeMap<String, i64>,
    by_priority: BTreeMap<i32, i64>,
    /// By namespace: what is held by pods that will not end by themselves.
    lasting: BTreeMap<String, i64>,
    /// The number of pods that are not terminating, by namespace and by the name they give their model.
    replicas: BTreeMap<(String, String), i64>,
    /// For each named claim: its users, and the parts, priority and `is_lasting` that it was counted with.
    claims: HashMap<String, (i64, (i64, i32, bool))>,
}

fn adjust<K: Ord + Clone>(totals: &mut BTreeMap<K, i64>, key: K, change: i64) {
    *totals.entry(key.clone()).or_default() += change;
    if totals[&key] == 0 {
        totals.remove(&key);
    }
}

impl Usage {
    pub(super) fn add(&mut self, gpu_pod: &GpuPod) {
        self.change(gpu_pod, 1);
    }

    pub(super) fn subtract(&mut self, gpu_pod: &GpuPod) {
        self.change(gpu_pod, -1);
    }

    fn change(&mut self, gpu_pod: &GpuPod, sign: i64) {
        if gpu_pod.is_stuck {
            return;
        }
        let parts = |gpus: f64| (gpus.min(MAX_GPUS) * PARTS_PER_GPU).round() as i64;
        let entry = |gpus: f64| (parts(gpus), gpu_pod.priority, gpu_pod.is_lasting);
        let mut counted = vec![entry(gpu_pod.own_gpus)];
        for (name, gpus) in &gpu_pod.shared_claims {
            let (users, first) = self.claims.entry(name.clone()).or_insert((0, entry(*gpus)));
            *users += sign;
            counted.extend((*users == sign.max(0)).then_some(*first));
            if *users == 0 {
                self.claims.remove(name);
            }
        }
        for (parts, priority, is_lasting) in counted {
            adjust(
                &mut self.lasting,
                gpu_pod.namespace.clone(),
                sign * parts * i64::from(is_lasting),
            );
            adjust(&mut self.by_namespace, gpu_pod.namespace.clone(), sign * parts);
            adjust(&mut self.by_priority, priority, sign * parts);
        }
        if let Some(model) = gpu_pod.engine.names.first().filter(|_| gpu_pod.deletion.is_none()) {
            adjust(&mut self.replicas, (gpu_pod.namespace.clone(), model.clone()), sign);
        }
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (&str, f64)> {
        self.by_namespace.iter().map(|(name, parts)| (name.as_str(), *parts as f64 / PARTS_PER_GPU))
    }

    pub fn in_namespace(&self, namespace: &str) -> f64 {
        self.by_namespace.get(namespace).map_or(0.0, |parts| *parts as f64 / PARTS_PER_GPU)
    }

    /// Held by pods that will not end by themselves, in one namespace or in all.
    pub fn lasting(&self, namespace: Option<&str>) -> f64 {
        let parts = match namespace {
            Some(name) => self.lasting.get(name).copied().unwrap_or(0),
            None => self.lasting.values().sum(),
        };
        parts as f64 / PARTS_PER_GPU
    }

    /// Held by pods of this priority or higher.
    pub fn at_least_priority(&self, priority: i32) -> f64 {
        self.by_priority.range(priority..).map(|(_, parts)| *parts).sum::<i64>() as f64
            / PARTS_PER_GPU
    }

    pub fn replicas(&self, namespace: &str, model: &str) -> u32 {
        self.replicas
            .get(&(namespace.to_owned(), model.to_owned()))
            .map_or(0, |&count| count as u32)
    }

    pub fn users_of(&self, claim: &str) -> f64 {
        self.claims.get(claim).map_or(0.0, |counted| counted.0 as f64)
    }
}
