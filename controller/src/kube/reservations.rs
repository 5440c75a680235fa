//! Makes quotas race-free. A pod is admitted or released only once its GPUs are written to a
//! ConfigMap that all replicas share, and that write fails if the ConfigMap has changed since the
//! pod was judged.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use chrono::{TimeDelta, Utc};

use super::Cluster;
use crate::inventory::Pod;
use crate::policy::{Finding, PolicyContext, Reservation, ReviewKind, Verdict, Wait};

/// The API server times a write out after 34 s, so by then the pod is stored or never will be.
/// Nothing tells a webhook that a pod was refused later on, so entries go only by expiring.
const TTL: TimeDelta = TimeDelta::seconds(40);
/// Under the API server's webhook timeout of 10 s, so that `failClosed` decides a slow reservation.
const DEADLINE: Duration = Duration::from_secs(8);
/// About as many as fit in a ConfigMap's 1 MiB.
const MAX_RESERVATIONS: usize = 2500;

/// By pod UID.
pub type Reservations = BTreeMap<String, Reservation>;

/// Runs `decide` on the reservations and stores the new ones that it returns, again and again until
/// no other replica has written in between. A copy that is out of date only lacks entries, so a
/// decision to reserve nothing stands. With `is_exact`, the copy is read afresh.
pub async fn reserve<T>(
    cluster: &Cluster,
    is_exact: bool,
    mut decide: impl FnMut(PolicyContext) -> (T, Reservations),
) -> anyhow::Result<T> {
    let attempts = async {
        let mut stored = cluster.reservations.lock().await;
        if is_exact {
            stored.read().await?;
        }
        loop {
            let reservations = &stored.value;
            let (decision, new) =
                cluster.with_context(|context| decide(PolicyContext { reservations, ..context }));
            if new.is_empty() {
                return Ok(decision);
            }
            let (mut next, now) = (stored.value.clone(), Utc::now());
            next.retain(|_, other| other.expires > now);
            let seconds = TTL.num_seconds();
            ensure!(
                next.len() < MAX_RESERVATIONS,
                "{MAX_RESERVATIONS} pods have been admitted in the last {seconds} s"
            );
            next.extend(
                new.into_iter().map(|(uid, own)| (uid, Reservation { expires: now + TTL, ..own })),
            );
            if stored.replace(next).await? {
                return Ok(decision);
            }
        }
    };
    tokio::time::timeout(DEADLINE, attempts).await?
}

/// Judges a pod that is being created or released against others' reservations, and unless
/// `dry_run` makes its own.
pub async fn validate_and_reserve(
    cluster: &Cluster,
    pod: &Pod,
    kind: ReviewKind<'_>,
    groups: &[String],
    dry_run: bool,
) -> Verdict {
    let validate = |context: PolicyContext| PolicyContext { groups, ..context }.validate(pod, kind);
    let mut unreserved = cluster.with_context(validate);
    let (is_refused, is_release) =
        (unreserved.denials().next().is_some(), matches!(kind, ReviewKind::Release));
    if (is_refused && !is_release) || (!is_refused && unreserved.reservation.is_none()) {
        return unreserved;
    }
    let reserved = reserve(cluster, dry_run || is_release, |context| {
        // The leader reserves for a pod before it releases it, and its decision stands.
        let own = context.reservations.get(&pod.metadata.uid);
        if is_release && own.is_some_and(|own| own.expires > context.now) {
            return (Verdict::default(), Reservations::new());
        }
        let verdict = validate(context);
        let own =
            verdict.reservation.clone().filter(|_| !dry_run && verdict.denials().next().is_none());
        (verdict, own.map(|own| (pod.metadata.uid.clone(), own)).into_iter().collect())
    });
    reserved.await.unwrap_or_else(|error| {
        let (message, wait) = (
            format!("its GPUs could not be reserved: {error:#}"),
            Some(Wait::until("a reservation")),
        );
        let unjudged = |rule| Finding { message: message.clone(), wait: wait.clone(), ..rule };
        unreserved.unjudged.extend(unreserved.counting.drain(..).map(unjudged));
        unreserved
    })
}
