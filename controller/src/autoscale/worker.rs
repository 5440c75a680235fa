//! One autoscaler's round: read the signals, decide, ask the arbiter, scale, and report.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_autoscaler::{ScaleReason, Scaler};
use anteroom_config::autoscaler::{Autoscaler, InferenceAutoscaler};
use anteroom_config::resource::Validated;
use anyhow::Context;
use serde_json::Value;

use super::Shared;
use super::arbiter::{Obstacle, Request};
use super::gateways::{Gateways, Scrape};
use super::limited::Limited;
use super::replicas::{Replica, Replicas, in_flight_by_host};
use super::status::{Rescale, StatusUpdate};
use super::target::{Target, TargetState, older_duplicate};
use super::writer::StatusWriter;
use crate::kube::condition::Condition;

const ROUND_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon a target that could not be used is tried again.
const RETRY: Duration = Duration::from_secs(5);
const HPA_INTERVAL: Duration = Duration::from_secs(30);
/// Pods that have not appeared after this long are being refused.
const PODS_OVERDUE: Duration = Duration::from_secs(15);

struct Worker {
    shared: Arc<Shared>,
    key: String,
    object: Value,
    spec: Autoscaler,
    gateways: Gateways,
    target: Option<Target>,
    scaler: Scaler,
    began: Instant,
    recommended: Option<u32>,
    /// When it last had every pod of every replica.
    last_complete: Instant,
    limited: Limited,
    hpas_listed: Option<Instant>,
}

fn inactive(reason: &'static str, message: String) -> StatusUpdate {
    let conditions = vec![Condition { kind: "Active", holds: false, reason, message }];
    StatusUpdate { conditions, ..StatusUpdate::default() }
}

pub async fn run(shared: Arc<Shared>, key: String, object: Value) {
    let mut writer = StatusWriter::new(&shared.cluster, &object);
    let mut worker = Worker::new(shared.clone(), key.clone(), object);
    loop {
        shared.arbiter.next_round().await;
        let round = match &mut worker {
            Ok(worker) => {
                let round = tokio::time::timeout(ROUND_TIMEOUT, worker.round()).await;
                round
                    .context("the API server is too slow")
                    .flatten()
                    .map_err(|error| ("TargetUnavailable", format!("{error:#}")))
            }
            Err(error) => Err(("Invalid", format!("{error:#}"))),
        };
        match round {
            Ok(update) => writer.publish(&update).await,
            Err((reason, message)) => {
                shared.arbiter.excuse(&key);
                writer.publish(&inactive(reason, message)).await;
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

impl Worker {
    fn new(shared: Arc<Shared>, key: String, object: Value) -> anyhow::Result<Self> {
        let spec = InferenceAutoscaler::read_spec(&object["spec"]).map_err(anyhow::Error::msg)?;
        Ok(Self {
            gateways: Gateways::new(&shared, namespace(&object), spec.gateways.as_ref())?,
            scaler: Scaler::new(object["status"]["startupSeconds"].as_f64()),
            recommended: object["status"]["recommendedReplicas"].as_u64().map(|count| count as u32),
            began: Instant::now(),
            target: None,
            last_complete: Instant::now(),
            limited: Limited::new(&object["status"]),
            hpas_listed: None,
            shared,
            key,
            object,
            spec,
        })
    }

    async fn round(&mut self) -> anyhow::Result<StatusUpdate> {
        let (cluster, object) = (&self.shared.cluster, &self.object);
        if let Some(name) =
            older_duplicate(cluster.cache.read().autoscalers.values(), object, &self.spec)
        {
            let message = format!("InferenceAutoscaler `{name}` already scales it");
            self.shared.arbiter.excuse(&self.key);
            return Ok(inactive("DuplicateTarget", message));
        }
        let mut target = match self.target.take() {
            Some(target) => target,
            None => Target::find(cluster, namespace(object), &self.spec.target_ref).await?,
        };
        let update = self.reconcile(&mut target).await;
        self.target = Some(target);
        update
    }

    async fn reconcile(&mut self, target: &mut Target) -> anyhow::Result<StatusUpdate> {
        let scrape = self.gateways.read(&self.shared).await;
        let mut state = target.read().await?;
        let request = Arc::new(self.assess(target, &mut state, &scrape).await?);
        let grant = self.shared.arbiter.request(&self.key, request.clone()).await;
        let (mut grant, decision) =
            (grant.context("this controller no longer scales it")?, &request.decision);
        let max = self.spec.max_replicas;
        if decision.needed > max && decision.reason != ScaleReason::Bounds {
            grant.obstacle.get_or_insert(Obstacle {
                reason: "MaxReplicas",
                message: format!("maxReplicas is {max}"),
            });
        }

        let mut fleet = request.replicas.fleet(state.replicas);
        let before =
            self.recommended.filter(|_| self.spec.recommend_only).unwrap_or(state.replicas);
        let mut is_changed = grant.replicas != before;
        if is_changed && !self.spec.recommend_only {
            if (1..before).contains(&grant.replicas) {
                target.set_deletion_costs(&request.replicas, &grant.removed).await;
            }
            is_changed =
                self.shared.cluster.is_leader() && target.scale(&state, grant.replicas).await?;
            fleet.replicas = if is_changed { grant.replicas } else { before };
        }
        self.recommended = Some(grant.replicas);
        self.limited.gave_way(&grant.gave_way_to, before);
        let needed = decision.needed.max(self.spec.min_replicas);
        let conditions = [
            Some(self.active_condition(&scrape, decision.reason)),
            self.limited.condition(grant.obstacle.as_ref(), fleet.replicas, needed),
            self.conflict_condition(target).await,
        ];
        Ok(StatusUpdate {
            conditions: conditions.into_iter().flatten().collect(),
            fleet: Some(fleet),
            recommended: self.recommended,
            startup: self.scaler.startup(),
            gave_way_to: Some(self.limited.gave_way_to.clone()),
            rescale: is_changed.then(|| Rescale::new(before, &grant, decision)),
        })
    }

    /// Decides how many replicas are needed. It takes the pods out of `state`.
    async fn assess(
        &mut self,
        target: &mut Target,
        state: &mut TargetState,
        scrape: &Scrape,
    ) -> anyhow::Result<Request> {
        let now = self.began.elapsed().as_secs_f64();
        let template = target.template(state, false).await?;
        let in_flight = in_flight_by_host(self.spec.pool(), &scrape.reports);
        let replicas =
            Replicas::new(std::mem::take(&mut state.pods), template.size() as usize, &in_flight);
        let decision =
            self.scaler.decide(now, &self.spec, replicas.fleet(state.replicas), &scrape.reports);
        let is_short = decision.replicas > replicas.count(Replica::is_bound);
        if replicas.count(|replica| replica.is_whole) >= state.replicas {
            self.last_complete = Instant::now();
        }
        Ok(Request {
            namespace: namespace(&self.object).to_owned(),
            spec: self.spec.clone(),
            asked: state.replicas,
            decision,
            replicas,
            template: target.template(state, is_short).await?,
            is_overdue: self.last_complete.elapsed() > PODS_OVERDUE,
            quotas: state.quotas.clone(),
        })
    }

    fn active_condition(&self, scrape: &Scrape, why: ScaleReason) -> Condition {
        let (pool, count) = (self.spec.pool(), scrape.reports.len());
        let (reason, message) = match (why, &scrape.failure) {
            (ScaleReason::NoSignals, Some(failure)) => {
                ("NoSignals", format!("holding, with no signals: {failure}"))
            }
            (ScaleReason::NoSignals, None) => {
                ("NoSuchPool", format!("holding: no gateway has a pool `{pool}`; set `spec.pool`"))
            }
            (ScaleReason::NoBackends, _) => (
                "NoBackends",
                format!(
                    "holding: pods are ready, but no backend of the pool `{pool}` is up; check its selector, port and health path"
                ),
            ),
            (_, Some(failure)) => (
                "PartialSignals",
                format!("it will not scale down while a gateway is silent: {failure}"),
            ),
            (_, None) => ("Signals", format!("reading the pool `{pool}` from {count} gateway(s)")),
        };
        Condition { kind: "Active", holds: !why.is_holding(), reason, message }
    }

    async fn conflict_condition(&mut self, target: &Target) -> Option<Condition> {
        if self.hpas_listed.is_some_and(|at| at.elapsed() < HPA_INTERVAL) {
            return None;
        }
        self.hpas_listed = Some(Instant::now());
        let listed = target.conflicting_hpa().await;
        let listed = listed.inspect_err(|error| tracing::warn!(%error, "HPAs cannot be listed"));
        let hpa = listed.ok()?.filter(|_| !self.spec.recommend_only);
        let (reason, message) = match &hpa {
            Some(name) => (
                "HorizontalPodAutoscaler",
                format!(
                    "HPA `{name}` scales the same target, and the two will fight; delete it, or set `recommendOnly`"
                ),
            ),
            None => ("NoConflict", "nothing else scales the target".to_owned()),
        };
        Some(Condition { kind: "Conflict", holds: hpa.is_some(), reason, message })
    }
}

pub fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or_default()
}
