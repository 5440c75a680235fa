//! Makes quotas race-free. A pod is admitted only once its GPUs are written to a ConfigMap that
//! all replicas share, and that write fails if the ConfigMap has changed since the pod was judged.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use chrono::TimeDelta;

use super::Cluster;
use crate::inventory::Pod;
use crate::policy::{Finding, PolicyContext, Reservation, ReviewKind, Verdict};

/// The API server times a write out after 34 s, so by then the pod is stored or never will be.
/// Nothing tells a webhook that a pod was refused later on, so entries go only by expiring.
const TTL: TimeDelta = TimeDelta::seconds(40);
/// Under the API server's webhook timeout of 10 s, so that `failClosed` decides a slow reservation.
const DEADLINE: Duration = Duration::from_secs(8);
/// About as many as fit in a ConfigMap's 1 MiB.
const MAX_RESERVATIONS: usize = 4000;

/// Judges a new pod against others' reservations, and unless `dry_run` makes its own.
pub async fn validate_and_reserve(
    cluster: &Cluster,
    pod: &Pod,
    groups: &[String],
    dry_run: bool,
) -> Verdict {
    let validate = |reservations: &_| {
        cluster.with_context(|context| {
            PolicyContext { groups, reservations, ..context }.validate(pod, ReviewKind::Create)
        })
    };
    let mut unreserved = validate(&BTreeMap::new());
    if unreserved.reservation.is_none() || unreserved.denials().next().is_some() {
        return unreserved;
    }
    let reserved = tokio::time::timeout(DEADLINE, reserve(cluster, pod, validate, dry_run)).await;
    reserved.map_err(Into::into).flatten().unwrap_or_else(|error: anyhow::Error| {
        let message = format!("its GPUs could not be reserved: {error:#}");
        unreserved.unjudged.extend(
            unreserved.counting.drain(..).map(|rule| Finding { message: message.clone(), ..rule }),
        );
        unreserved
    })
}

async fn reserve(
    cluster: &Cluster,
    pod: &Pod,
    validate: impl Fn(&BTreeMap<String, Reservation>) -> Verdict,
    dry_run: bool,
) -> anyhow::Result<Verdict> {
    let mut stored = cluster.reservations.lock().await;
    if dry_run {
        stored.read().await?;
    }
    loop {
        // A copy that is out of date only lacks entries, so a denial on it stands.
        let verdict = validate(&stored.value);
        let Some(own) =
            verdict.reservation.clone().filter(|_| !dry_run && verdict.denials().next().is_none())
        else {
            return Ok(verdict);
        };
        let mut next = stored.value.clone();
        next.retain(|_, other| other.expires > own.expires);
        ensure!(
            next.len() < MAX_RESERVATIONS,
            "{MAX_RESERVATIONS} pods have been admitted in the last {} s",
            TTL.num_seconds()
        );
        next.insert(pod.metadata.uid.clone(), Reservation { expires: own.expires + TTL, ..own });
        if stored.replace(next).await? {
            return Ok(verdict);
        }
    }
}
