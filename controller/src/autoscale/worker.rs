//! One autoscaler's round: read the signals, decide, check that the pods fit, scale, and report.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_autoscaler::{Fleet, INTERVAL, ScaleReason, Scaler};
use anteroom_config::autoscaler::{Autoscaler, InferenceAutoscaler};
use anteroom_config::resource::Validated;
use anyhow::Context;
use foldhash::HashSet;
use serde_json::Value;
use tokio::time::MissedTickBehavior;

use super::gateways::{Gateways, Scrape};
use super::status::{Rescale, StatusUpdate};
use super::target::{Target, TargetState, older_duplicate};
use super::writer::StatusWriter;
use super::{ScaleUp, Shared};
use crate::kube::condition::Condition;
use crate::policy::capacity::{CapacityQuery, ReplicaLimit};

const ROUND_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon a target that could not be used is tried again.
const RETRY: Duration = Duration::from_secs(5);
const HPA_INTERVAL: Duration = Duration::from_secs(30);
/// `Limited` stays true for this long after a limit last applied, so that it does not flap.
const LIMITED_HOLD_TIME: Duration = Duration::from_secs(30);
/// Pods that have not appeared after this long are being refused, so their GPUs are released.
const SCALE_UP_TTL: Duration = Duration::from_secs(60);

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
    last_limited: Option<Instant>,
    hpas_listed: Option<Instant>,
}

fn inactive(reason: &'static str, message: String) -> StatusUpdate {
    let conditions = vec![Condition { kind: "Active", holds: false, reason, message }];
    StatusUpdate { conditions, ..StatusUpdate::default() }
}

pub async fn run(shared: Arc<Shared>, key: String, object: Value) {
    let mut writer = StatusWriter::new(&shared.cluster, &object);
    let mut worker = Worker::new(shared, key, object);
    let mut ticks = tokio::time::interval(Duration::from_secs_f64(INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let update = match &mut worker {
            Ok(worker) => {
                let round = tokio::time::timeout(ROUND_TIMEOUT, worker.round()).await;
                round.context("the API server is too slow").flatten().unwrap_or_else(|error| {
                    ticks.reset_after(RETRY);
                    inactive("TargetUnavailable", format!("{error:#}"))
                })
            }
            Err(error) => inactive("Invalid", format!("{error:#}")),
        };
        writer.publish(&update).await;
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
            last_limited: None,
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
        let scrape = self.gateways.read(&self.shared.cluster.http).await;
        let state = target.read().await?;
        let ready = state.pods.iter().filter(|pod| pod.is_ready()).count() as u32;
        let mut fleet = Fleet { replicas: state.replicas, ready: ready.min(state.replicas) };
        let now = self.began.elapsed().as_secs_f64();
        let decision = self.scaler.decide(now, &self.spec, fleet, &scrape.reports);
        let (replicas, limit) = self.limit_to_capacity(target, &state, decision.replicas).await?;
        let max = self.spec.max_replicas;
        let is_capped = decision.needed > max && decision.reason != ScaleReason::Bounds;
        let message = format!("maxReplicas is {max}");
        let at_max = ReplicaLimit { replicas, reason: "MaxReplicas", message };
        let limit = limit.or(is_capped.then_some(at_max));

        let before =
            self.recommended.filter(|_| self.spec.recommend_only).unwrap_or(state.replicas);
        let mut is_changed = replicas != before;
        if is_changed && !self.spec.recommend_only {
            if (1..before).contains(&replicas) {
                target.set_deletion_costs(&state, self.spec.pool(), &scrape.reports).await;
            }
            is_changed = self.shared.cluster.is_leader() && target.scale(&state, replicas).await?;
            fleet.replicas = if is_changed { replicas } else { before };
        }
        self.recommended = Some(replicas);
        let active = self.active_condition(&scrape, decision.reason);
        let conditions = [
            Some(active),
            self.limited_condition(limit.as_ref(), decision.needed),
            self.conflict_condition(target).await,
        ];
        Ok(StatusUpdate {
            conditions: conditions.into_iter().flatten().collect(),
            fleet: Some(fleet),
            recommended: self.recommended,
            startup: self.scaler.startup(),
            rescale: is_changed.then(|| Rescale::new(before, replicas, &decision, limit.as_ref())),
        })
    }

    /// Lowers `wanted` to what fits and would be admitted, and records the [`ScaleUp`]. A lack of
    /// GPUs never removes a pod that has a node.
    async fn limit_to_capacity(
        &self,
        target: &mut Target,
        state: &TargetState,
        wanted: u32,
    ) -> anyhow::Result<(u32, Option<ReplicaLimit>)> {
        let own: HashSet<String> = state.pods.iter().map(|pod| pod.metadata.uid.clone()).collect();
        let unseen = |replicas: u32| {
            let cache = self.shared.cluster.cache.read();
            let seen = own.iter().filter(|uid| cache.inventory.has_seen(uid)).count();
            replicas.saturating_sub(seen as u32)
        };
        if let Some(scale_up) = self.shared.scale_ups.lock().get_mut(&self.key) {
            scale_up.count = unseen(state.replicas);
        }
        let unschedulable = state.pods.iter().filter(|pod| pod.is_unschedulable()).count() as u32;
        let excess_pending = unschedulable.saturating_sub(self.spec.max_pending_pods);
        if wanted <= state.replicas && excess_pending == 0 {
            return Ok((wanted, None));
        }
        let next = target.next_pod(state).await?;
        let limit_at = |replicas, reason, message: &str| {
            Some(ReplicaLimit { replicas, reason, message: message.to_owned() })
        };

        // Hold the lock until the scale-up is recorded, so that no two workers take the same GPUs.
        let mut scale_ups = self.shared.scale_ups.lock();
        scale_ups.retain(|_, scale_up| scale_up.count > 0 && scale_up.until > Instant::now());
        let others = scale_ups.iter().filter(|(key, _)| **key != self.key);
        let others: Vec<_> = others.map(|(_, scale_up)| (&scale_up.pod, scale_up.count)).collect();
        let found = self.shared.cluster.with_context(|context| match &next.pod {
            _ if !context.is_live() => Ok(limit_at(
                state.replicas,
                "InventoryStale",
                "the inventory of GPUs is not current",
            )),
            None => {
                Ok(limit_at(1, "NoTemplate", "what a pod asks for is unknown until it has one"))
            }
            Some(pod) => context.replica_limit(&CapacityQuery {
                pod,
                own: &own,
                wanted,
                replicas_per_gpu: self.spec.replicas_per_gpu.get(),
                max_pending: self.spec.max_pending_pods,
                scale_ups: &others,
                quotas: (&next.quotas, next.existing),
            }),
        });
        // The inventory knows only GPUs, so pods that the scheduler cannot place also stop growth.
        let why = "the scheduler finds no node for pods that it has; see their events";
        let by_scheduler =
            limit_at(state.replicas, "Unschedulable", why).filter(|_| excess_pending > 0);
        let all = found.map_err(anyhow::Error::msg)?.into_iter().chain(by_scheduler);
        let limit = all.filter(|one| one.replicas < wanted).min_by_key(|one| one.replicas);
        // During a rollout, lowering the count would let the Deployment stop old pods that serve.
        let removable = if state.is_rolling { 0 } else { excess_pending };
        let least = state.replicas.saturating_sub(removable);
        let least = least.max(self.spec.min_replicas.min(state.replicas));
        let replicas = limit.as_ref().map_or(wanted, |limit| limit.replicas.max(least).min(wanted));
        if let Some(pod) =
            next.pod.clone().filter(|_| replicas > state.replicas && !self.spec.recommend_only)
        {
            let scale_up =
                ScaleUp { pod, count: unseen(replicas), until: Instant::now() + SCALE_UP_TTL };
            scale_ups.insert(self.key.clone(), scale_up);
        }
        Ok((replicas, limit))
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

    fn limited_condition(
        &mut self,
        limit: Option<&ReplicaLimit>,
        needed: u32,
    ) -> Option<Condition> {
        let (reason, message) = match limit {
            Some(limit) => {
                self.last_limited = Some(Instant::now());
                let needed = needed.max(self.spec.min_replicas);
                (limit.reason, format!("it needs {needed} replicas, but {}", limit.message))
            }
            // `Limited` stays as it is for the hold time, also after a change of leader.
            None if self.last_limited.unwrap_or(self.began).elapsed() < LIMITED_HOLD_TIME => {
                return None;
            }
            None => ("WithinLimits", "nothing holds it back".to_owned()),
        };
        Some(Condition { kind: "Limited", holds: limit.is_some(), reason, message })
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
