//! One autoscaler's round: read, decide, find the room, scale, and say so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_autoscaler::{Fleet, INTERVAL, Scaler, Why};
use anteroom_config::autoscaler::{Autoscaler, InferenceAutoscaler};
use anyhow::Context;
use foldhash::HashSet;
use kube::ResourceExt;
use serde_json::Value;
use tokio::time::MissedTickBehavior;

use super::gateways::{Gateways, Reading};
use super::publish::Publisher;
use super::status::{Change, Findings};
use super::target::{State, Target, elder};
use super::{Promise, pods};
use crate::cluster::condition::Condition;
use crate::room::{Ceiling, Question};
use crate::state::Controller;

const ROUND_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon a target that could not be used is tried again.
const RETRY: Duration = Duration::from_secs(5);
const HPA_INTERVAL: Duration = Duration::from_secs(30);
/// Pressure comes and goes, and a limit is reported for this long after it last held it back.
const LIMIT_LASTS: Duration = Duration::from_secs(30);
/// Pods that have not appeared by then are being refused, and keep no GPU from others.
const PROMISE_LIFE: Duration = Duration::from_secs(60);

struct Worker {
    controller: Arc<Controller>,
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

fn inactive(reason: &'static str, message: String) -> Findings {
    let conditions = vec![Condition { kind: "Active", holds: false, reason, message }];
    Findings { conditions, ..Findings::default() }
}

pub async fn run(controller: Arc<Controller>, key: String, object: Value) {
    let mut publisher = Publisher::new(&controller, &object);
    let mut worker = Worker::new(controller, key, object);
    let mut ticks = tokio::time::interval(Duration::from_secs_f64(INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let findings = match &mut worker {
            Ok(worker) => {
                let round = tokio::time::timeout(ROUND_TIMEOUT, worker.round()).await;
                round.context("the API server is too slow").flatten().unwrap_or_else(|error| {
                    ticks.reset_after(RETRY);
                    inactive("TargetUnavailable", format!("{error:#}"))
                })
            }
            Err(error) => inactive("Invalid", format!("{error:#}")),
        };
        publisher.publish(&findings).await;
    }
}

impl Worker {
    fn new(controller: Arc<Controller>, key: String, object: Value) -> anyhow::Result<Self> {
        let spec = InferenceAutoscaler::read_spec(&object["spec"]).map_err(anyhow::Error::msg)?;
        Ok(Self {
            gateways: Gateways::new(&controller, namespace(&object), spec.gateways.as_ref())?,
            scaler: Scaler::new(object["status"]["startupSeconds"].as_f64()),
            recommended: object["status"]["recommendedReplicas"].as_u64().map(|count| count as u32),
            began: Instant::now(),
            target: None,
            last_limited: None,
            hpas_listed: None,
            controller,
            key,
            object,
            spec,
        })
    }

    async fn round(&mut self) -> anyhow::Result<Findings> {
        let elder =
            elder(self.controller.view.read().autoscalers.values(), &self.object, &self.spec);
        if let Some(name) = elder {
            return Ok(inactive(
                "DuplicateTarget",
                format!("InferenceAutoscaler `{name}` already scales it"),
            ));
        }
        let mut target = match self.target.take() {
            Some(target) => target,
            None => {
                Target::find(
                    &self.controller.client,
                    namespace(&self.object),
                    &self.spec.target_ref,
                )
                .await?
            }
        };
        let findings = self.steer(&mut target).await;
        self.target = Some(target);
        findings
    }

    async fn steer(&mut self, target: &mut Target) -> anyhow::Result<Findings> {
        let reading = self.gateways.read(&self.controller.http).await;
        let state = target.read().await?;
        let ready = state.pods.iter().filter(|pod| pods::is_ready(pod)).count() as u32;
        let mut fleet = Fleet { replicas: state.replicas, ready: ready.min(state.replicas) };
        let now = self.began.elapsed().as_secs_f64();
        let decision = self.scaler.decide(now, &self.spec, fleet, &reading.reports);
        let (replicas, ceiling) = self.fit(target, &state, decision.replicas).await?;
        let ceiling = ceiling.or((decision.needed > self.spec.max_replicas
            && decision.why != Why::Bounds)
            .then(|| Ceiling {
                replicas,
                reason: "MaxReplicas",
                message: format!("maxReplicas is {}", self.spec.max_replicas),
            }));

        let before = if self.spec.recommend_only {
            self.recommended.unwrap_or(state.replicas)
        } else {
            state.replicas
        };
        let mut is_changed = replicas != before;
        if is_changed && !self.spec.recommend_only {
            if (1..before).contains(&replicas) {
                target.rank_for_removal(&state, self.spec.pool(), &reading.reports).await;
            }
            is_changed = self.controller.is_leader() && target.scale(&state, replicas).await?;
            fleet.replicas = if is_changed { replicas } else { before };
        }
        self.recommended = Some(replicas);
        let active = self.activity(&reading, decision.why);
        let conditions = [
            Some(active),
            self.limit(ceiling.as_ref(), decision.needed),
            self.conflict(target).await,
        ];
        Ok(Findings {
            conditions: conditions.into_iter().flatten().collect(),
            fleet: Some(fleet),
            recommended: self.recommended,
            startup: self.scaler.startup(),
            change: is_changed.then(|| Change::new(before, replicas, &decision, ceiling.as_ref())),
        })
    }

    /// As many of `wanted` as there is room for, which are then promised to this autoscaler.
    /// A lack of room removes only pods that have no node.
    async fn fit(
        &self,
        target: &mut Target,
        state: &State,
        wanted: u32,
    ) -> anyhow::Result<(u32, Option<Ceiling>)> {
        let own: HashSet<String> = state.pods.iter().filter_map(|pod| pod.uid()).collect();
        let unseen = |replicas: u32| {
            let view = self.controller.view.read();
            replicas.saturating_sub(own.iter().filter(|uid| view.inventory.has_seen(uid)).count() as u32)
        };
        if let Some(promise) = self.controller.promises.lock().get_mut(&self.key) {
            promise.count = unseen(state.replicas);
        }
        let unschedulable =
            state.pods.iter().filter(|pod| pods::is_unschedulable(pod)).count() as u32;
        let stuck = unschedulable.saturating_sub(self.spec.max_pending_pods);
        if wanted <= state.replicas && stuck == 0 {
            return Ok((wanted, None));
        }
        let prospect = target.prospect(state).await?;
        let hold = |replicas, reason, message: &str| {
            Some(Ceiling { replicas, reason, message: message.to_owned() })
        };

        // One lock covers finding the room and taking it.
        let mut promises = self.controller.promises.lock();
        promises.retain(|_, promise| promise.count > 0 && promise.until > Instant::now());
        let others = promises.iter().filter(|(key, _)| **key != self.key);
        let promised: Vec<_> = others.map(|(_, promise)| (&promise.pod, promise.count)).collect();
        let found =
            self.controller.with_world(&[], &Default::default(), |world| match &prospect.pod {
                _ if !world.is_live => Ok(hold(
                    state.replicas,
                    "InventoryStale",
                    "the inventory of GPUs is not current",
                )),
                None => {
                    Ok(hold(1, "NoTemplate", "what a pod asks for is unknown until it has one"))
                }
                Some(pod) => world.ceiling(&Question {
                    pod,
                    own: &own,
                    wanted,
                    replicas_per_gpu: self.spec.replicas_per_gpu.get(),
                    max_pending: self.spec.max_pending_pods,
                    promised: &promised,
                    quotas: (&prospect.quotas, prospect.existing),
                }),
            });
        // The inventory knows only GPUs, so the scheduler has the last word.
        let by_scheduler = hold(
            state.replicas,
            "Unschedulable",
            "the scheduler finds no node for pods that it has; see their events",
        );
        let all = found
            .map_err(anyhow::Error::msg)?
            .into_iter()
            .chain(by_scheduler.filter(|_| stuck > 0));
        let ceiling =
            all.filter(|ceiling| ceiling.replicas < wanted).min_by_key(|ceiling| ceiling.replicas);
        // In a rollout, each replica less would let it stop one more of the old pods that serve.
        let removable = if state.is_rolling { 0 } else { stuck };
        let least = state
            .replicas
            .saturating_sub(removable)
            .max(self.spec.min_replicas.min(state.replicas));
        let replicas =
            ceiling.as_ref().map_or(wanted, |ceiling| ceiling.replicas.max(least).min(wanted));
        if let Some(pod) =
            prospect.pod.clone().filter(|_| replicas > state.replicas && !self.spec.recommend_only)
        {
            let promise =
                Promise { pod, count: unseen(replicas), until: Instant::now() + PROMISE_LIFE };
            promises.insert(self.key.clone(), promise);
        }
        Ok((replicas, ceiling))
    }

    fn activity(&self, reading: &Reading, why: Why) -> Condition {
        let (pool, count) = (self.spec.pool(), reading.reports.len());
        let (reason, message) = match (why, &reading.failure) {
            (Why::NoSignals, Some(failure)) => {
                ("NoSignals", format!("holding, with no signals: {failure}"))
            }
            (Why::NoSignals, None) => {
                ("NoSuchPool", format!("holding: no gateway has a pool `{pool}`; set `spec.pool`"))
            }
            (Why::NoBackends, _) => (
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

    fn limit(&mut self, ceiling: Option<&Ceiling>, needed: u32) -> Option<Condition> {
        let (reason, message) = match ceiling {
            Some(ceiling) => {
                self.last_limited = Some(Instant::now());
                (
                    ceiling.reason,
                    format!(
                        "it needs {} replicas, but {}",
                        needed.max(self.spec.min_replicas),
                        ceiling.message
                    ),
                )
            }
            // A new leader has yet to see whether the limit that the last one met still binds.
            None if self.last_limited.unwrap_or(self.began).elapsed() < LIMIT_LASTS => return None,
            None => ("WithinLimits", "nothing holds it back".to_owned()),
        };
        Some(Condition { kind: "Limited", holds: ceiling.is_some(), reason, message })
    }

    async fn conflict(&mut self, target: &Target) -> Option<Condition> {
        if self.hpas_listed.is_some_and(|at| at.elapsed() < HPA_INTERVAL) {
            return None;
        }
        self.hpas_listed = Some(Instant::now());
        let listed = target
            .rival_hpa()
            .await
            .inspect_err(|error| tracing::warn!(%error, "HPAs cannot be listed"));
        let rival = listed.ok()?.filter(|_| !self.spec.recommend_only);
        let (reason, message) = match &rival {
            Some(name) => (
                "HorizontalPodAutoscaler",
                format!(
                    "HPA `{name}` scales the same target, and the two will fight; delete it, or set `recommendOnly`"
                ),
            ),
            None => ("NoConflict", "nothing else scales the target".to_owned()),
        };
        Some(Condition { kind: "Conflict", holds: rival.is_some(), reason, message })
    }
}

pub fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or_default()
}
