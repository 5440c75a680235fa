//! Leader election by a Lease. Only the autoscaler and the pod queue need it: every replica answers reviews.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use super::Cluster;

const NAME: &str = "anteroom-autoscaler";
/// A leader that cannot renew stops well before another may take over.
const DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct LeaderElector {
    cluster: Arc<Cluster>,
    api: Api<Lease>,
    identity: String,
    /// The Lease as last read, and when it last changed. Expiry is timed on our own clock.
    seen: (LeaseSpec, Instant),
}

impl LeaderElector {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "anteroom".to_owned());
        Self {
            api: Api::namespaced(cluster.client.clone(), &cluster.namespace),
            identity: format!("{host}_{:08x}", rand::random::<u32>()),
            seen: (LeaseSpec::default(), Instant::now()),
            cluster,
        }
    }

    /// Takes or renews the lease, for ever.
    pub async fn run(&mut self) {
        loop {
            let (began, was_leading) = (Instant::now(), self.cluster.is_leader());
            let claimed = tokio::time::timeout(RENEW_DEADLINE / 2, self.claim()).await;
            match claimed.map_err(Into::into).flatten() {
                Ok(won) => *self.cluster.leads_until.lock() = won.then(|| began + RENEW_DEADLINE),
                Err(error) => tracing::warn!(
                    error = format!("{error:#}"),
                    "the lease cannot be read or written"
                ),
            }
            if self.cluster.is_leader() && !was_leading {
                tracing::info!(identity = self.identity, "leading");
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn claim(&mut self) -> anyhow::Result<bool> {
        let stored = self.api.get_opt(NAME).await?;
        let before = stored.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        if before != self.seen.0 {
            self.seen = (before.clone(), Instant::now());
        }
        let holder = before.holder_identity.as_deref().unwrap_or_default();
        let is_ours = holder == self.identity;
        if !is_ours && !holder.is_empty() && self.seen.1.elapsed() < DURATION {
            return Ok(false);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: if is_ours { before.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                before.lease_transitions.map_or(0, |count| count.saturating_add((!is_ours).into())),
            ),
            ..LeaseSpec::default()
        });
        let written = match stored {
            Some(lease) => {
                self.api.replace(NAME, &PostParams::default(), &Lease { spec, ..lease }).await
            }
            None => {
                let metadata = ObjectMeta { name: Some(NAME.to_owned()), ..ObjectMeta::default() };
                self.api.create(&PostParams::default(), &Lease { metadata, spec }).await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }

    /// Gives the lease up, so that another replica can take over at once.
    pub async fn release(&self) -> kube::Result<()> {
        *self.cluster.leads_until.lock() = None;
        let mut lease = self.api.get(NAME).await?;
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.take_if(|holder| *holder == self.identity).is_some() {
            spec.lease_duration_seconds = Some(1);
            self.api.replace(NAME, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }
}
