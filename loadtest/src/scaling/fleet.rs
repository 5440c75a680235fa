//! One run: models that share a cluster's GPUs, scaled by one policy.

use std::cmp::Reverse;
use std::fmt;

use anteroom_admission::Seconds;
use anteroom_autoscaler::allocation::{Allocator, Need, PodKind, Pool, Resource};
use anteroom_autoscaler::{INTERVAL, Scaler};
use anteroom_config::autoscaler::{Autoscaler, TargetRef};

use super::deployment::Deployment;
use super::gpus::Gpus;
use super::hpa::{self, Hpa};
use super::scenario::Scenario;
use crate::score::{Scorer, Summary, samples};
use crate::sim::Simulation;
use crate::suite::trial::TTFT;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    Anteroom,
    /// The GPUs, split evenly.
    Fixed,
    /// An HPA on the part of the time that each GPU is busy.
    GpuUse(f64),
    /// An HPA on the gateway's queue, with this many waiters for each replica.
    QueueDepth(f64),
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anteroom => write!(f, "Anteroom"),
            Self::Fixed => write!(f, "Fixed"),
            Self::GpuUse(target) => write!(f, "HPA, GPU use {target}"),
            Self::QueueDepth(target) => write!(f, "HPA, queue {target}"),
        }
    }
}

/// A model's traffic, with its pods' priority. Each replica takes one GPU.
#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub scenario: &'a Scenario,
    pub priority: i32,
}

#[derive(Clone, Debug)]
pub struct RunResult {
    pub policy: Policy,
    /// By model.
    pub summaries: Vec<Summary>,
    /// A pod counts from when it is given a GPU until it has drained.
    pub gpu_hours: f64,
    /// The first model's replicas at each second.
    pub replicas: Vec<u32>,
    /// See [`Gpus::handovers`].
    pub handovers: Vec<Seconds>,
}

impl RunResult {
    fn total(&self, count: impl Fn(&Summary) -> usize) -> f64 {
        self.summaries.iter().map(count).sum::<usize>() as f64
    }

    /// Of all offered requests, the part that met both objectives.
    pub fn attainment(&self) -> f64 {
        self.total(|run| run.met_objectives) / self.total(|run| run.requests)
    }

    pub fn refused(&self) -> f64 {
        self.total(|run| run.refused.values().sum()) / self.total(|run| run.requests)
    }
}

/// Anteroom's own decisions, for a cluster of one node.
struct Controller {
    spec: Autoscaler,
    scalers: Vec<Scaler>,
    allocator: Allocator,
}

impl Controller {
    fn scale(&mut self, now: Seconds, models: &[Model], all: &mut [Deployment], gpus: &Gpus) {
        let pool = |(at, (one, scaler)): (usize, (&Deployment, &mut Scaler))| {
            let decision = scaler.decide(now, &self.spec, one.fleet(), &one.simulation.signals());
            let nodes = vec![vec![Need { resource: 0, amount: 1.0, preemptible: 0.0 }]];
            Pool {
                name: at.to_string(),
                priority: models[at].priority,
                gpus: 1.0,
                replicas: one.replicas,
                min_replicas: self.spec.min_replicas,
                wanted: decision.replicas,
                forecast: decision.forecast,
                ceiling: self.spec.max_replicas,
                unready: one.replicas.saturating_sub(one.fleet().ready),
                unschedulable: one.pending() as u32,
                removable: one.pending() as u32,
                placed: vec![vec![(0, 1.0)]; one.placed()],
                is_ordered: true,
                pods: vec![PodKind { count: 1, nodes }],
                ..Pool::default()
            }
        };
        let pools: Vec<_> = all.iter().zip(&mut self.scalers).enumerate().map(pool).collect();
        let releasing = all.iter().map(Deployment::draining).sum::<usize>() as f64;
        let node = Resource { free: gpus.free() as f64, releasing };
        for (one, allocation) in all.iter_mut().zip(self.allocator.allocate(now, &[node], &pools)) {
            one.replicas = allocation.replicas;
        }
    }
}

/// Like Kubernetes's scheduler, it places the highest priority first, and preempts the lowest for
/// pods that find no GPU.
fn schedule(
    now: Seconds,
    startup: Seconds,
    models: &[Model],
    all: &mut [Deployment],
    gpus: &mut Gpus,
) {
    all.iter_mut().for_each(|one| one.shrink(gpus));
    let mut order = Vec::from_iter(0..all.len());
    order.sort_by_key(|&at| (Reverse(models[at].priority), all[at].placed()));
    for &at in &order {
        all[at].schedule(now, startup, gpus);
        while all[at].pending() > all.iter().map(Deployment::draining).sum() {
            let lower = order.iter().filter(|&&other| models[other].priority < models[at].priority);
            let victim = lower.filter(|&&other| all[other].placed() > 0);
            match victim
                .max_by_key(|&&other| (Reverse(models[other].priority), all[other].placed()))
            {
                Some(&victim) => all[victim].evict(),
                None => break,
            }
        }
    }
    all.iter_mut().for_each(|one| one.publish(now));
}

/// Each model may have from one replica to all the GPUs. It starts with what its first minute
/// needs, up to an even share.
pub fn run(models: &[Model], gpu_count: u32, policy: Policy, startup: Seconds) -> RunResult {
    let (share, mut gpus) = (gpu_count / models.len() as u32, Gpus::new(gpu_count));
    let first = |model: &Model| {
        if policy == Policy::Fixed { share } else { model.scenario.first_need().min(share) }
    };
    let setups: Vec<_> = models.iter().map(|model| model.scenario.setup(first(model))).collect();
    let mut all =
        Vec::from_iter(models.iter().zip(&setups).enumerate().map(|(at, (model, setup))| {
            let simulation = Simulation::new(setup, &model.scenario.planned);
            Deployment::new(simulation, &model.scenario.engine.profile, at, first(model), &mut gpus)
        }));
    let target = TargetRef { api_version: String::new(), kind: String::new(), name: "pool".into() };
    let mut controller = Controller {
        spec: Autoscaler::new(target, 1, gpu_count),
        scalers: models.iter().map(|_| Scaler::default()).collect(),
        allocator: Allocator::default(),
    };
    let mut hpas: Vec<_> = models.iter().map(|model| Hpa::new(first(model))).collect();
    let (length, mut replicas, mut gpu_seconds) = (models[0].scenario.length, Vec::new(), 0.0);
    for tick in 1..=(length / INTERVAL) as u32 {
        let now = f64::from(tick) * INTERVAL;
        gpu_seconds += INTERVAL * (gpu_count as usize - gpus.free()) as f64;
        replicas.push(all[0].replicas);
        all.iter_mut().for_each(|one| one.simulation.run_until(now));
        if policy == Policy::Anteroom {
            controller.scale(now, models, &mut all, &gpus);
        }
        for (one, hpa) in all.iter_mut().zip(&mut hpas).filter(|_| now % hpa::PERIOD == 0.0) {
            let fleet = one.fleet();
            let wanted = match policy {
                Policy::GpuUse(target) => {
                    hpa.by_pods(now, fleet.replicas, fleet.ready, one.gpu_use() / target)
                }
                Policy::QueueDepth(target) => {
                    hpa.by_total(now, fleet.replicas, one.queue_depth() as f64 / target)
                }
                Policy::Anteroom | Policy::Fixed => fleet.replicas,
            };
            one.replicas = wanted.clamp(1, gpu_count);
        }
        schedule(now, startup, models, &mut all, &mut gpus);
    }
    let summarize = |(one, Model { scenario, .. }): (Deployment, &Model)| {
        let (inter_token, profile) =
            (scenario.engine.inter_token.seconds(), scenario.engine.profile.clone());
        let scorer = Scorer { ttft: TTFT, inter_token, profile, servers: 1, window: 0.0..length };
        scorer.summarize(samples(&scenario.planned, &one.simulation.finish()).iter())
    };
    let summaries = all.into_iter().zip(models).map(summarize).collect();
    RunResult {
        policy,
        summaries,
        gpu_hours: gpu_seconds / 3600.0,
        replicas,
        handovers: gpus.handovers,
    }
}
