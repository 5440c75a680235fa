//! Makes quotas race-free. A pod is admitted only once its GPUs are written to a record that all
//! replicas share, and that write fails if the record has changed since the pod was judged.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use chrono::TimeDelta;

use crate::judge::{Finding, Occasion, Reservation, Verdict};
use crate::pod::Pod;
use crate::state::Controller;

/// The API server gives a write 34 s, after which the pod is in every watch or never will be.
/// Nothing tells a webhook that a pod was refused later on, so entries go only by expiring.
const LIFE: TimeDelta = TimeDelta::seconds(40);
/// Within the API server's default of 10 s, so that a slow reservation is our decision.
const DEADLINE: Duration = Duration::from_secs(8);
/// What fits in a ConfigMap.
const MAX_RESERVATIONS: usize = 4000;

/// Judges a new pod against others' reservations, and unless `dry_run` makes its own.
pub async fn judge(
    controller: &Controller,
    pod: &Pod,
    groups: &[String],
    dry_run: bool,
) -> Verdict {
    let validate = |reservations: &_| {
        controller.with_world(groups, reservations, |world| world.validate(pod, Occasion::Create))
    };
    let mut alone = validate(&BTreeMap::new());
    if alone.reservation.is_none() || alone.denials().next().is_some() {
        return alone;
    }
    let reserved =
        tokio::time::timeout(DEADLINE, reserve(controller, pod, validate, dry_run)).await;
    reserved.map_err(Into::into).flatten().unwrap_or_else(|error: anyhow::Error| {
        let message = format!("its GPUs could not be reserved: {error:#}");
        alone.unjudged.extend(
            alone.counting.drain(..).map(|rule| Finding { message: message.clone(), ..rule }),
        );
        alone
    })
}

async fn reserve(
    controller: &Controller,
    pod: &Pod,
    validate: impl Fn(&BTreeMap<String, Reservation>) -> Verdict,
    dry_run: bool,
) -> anyhow::Result<Verdict> {
    let mut record = controller.ledgers.reservations.lock().await;
    if dry_run {
        record.read().await?;
    }
    loop {
        // A copy that is out of date only lacks entries, so a denial on it stands.
        let verdict = validate(&record.value);
        let Some(own) =
            verdict.reservation.clone().filter(|_| !dry_run && verdict.denials().next().is_none())
        else {
            return Ok(verdict);
        };
        let mut next = record.value.clone();
        next.retain(|_, other| other.expires > own.expires);
        ensure!(
            next.len() < MAX_RESERVATIONS,
            "{MAX_RESERVATIONS} pods have been admitted in the last {} s",
            LIFE.num_seconds()
        );
        next.insert(pod.metadata.uid.clone(), Reservation { expires: own.expires + LIFE, ..own });
        if record.replace(next).await? {
            return Ok(verdict);
        }
    }
}
