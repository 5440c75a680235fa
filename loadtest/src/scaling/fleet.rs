//! One run: pods that take time to start and to drain, asked for by one policy.

use std::fmt;

use anteroom_admission::Seconds;
use anteroom_autoscaler::{Fleet, INTERVAL, Scaler};
use anteroom_config::autoscaler::{Autoscaler, TargetRef};

use super::hpa::{self, Hpa};
use super::scenario::{PEAK, Scenario};
use crate::score::{Scorer, samples};
use crate::sim::Simulation;
use crate::suite::engine;
use crate::suite::trial::{self, INTER_TOKEN, TTFT};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    Anteroom,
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
            Self::Fixed => write!(f, "Fixed {PEAK}"),
            Self::GpuUse(target) => write!(f, "HPA, GPU use {target}"),
            Self::QueueDepth(target) => write!(f, "HPA, queue {target}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct RunResult {
    pub policy: Policy,
    /// Of offered requests, the part that met both objectives.
    pub attainment: f64,
    /// A pod counts from when it is asked for until it has drained.
    pub gpu_hours: f64,
    /// The replicas at each second.
    pub replicas: Vec<u32>,
}

#[derive(Default)]
struct Pods {
    /// When each will be ready, soonest first.
    starting: Vec<Seconds>,
    /// Each server's index, and its busy time when the HPA last looked.
    ready: Vec<(usize, Seconds)>,
    draining: Vec<usize>,
}

impl Pods {
    fn fleet(&self) -> Fleet {
        let ready = self.ready.len() as u32;
        Fleet { replicas: ready + self.starting.len() as u32, ready }
    }

    /// Like a ReplicaSet, it removes those that are starting first, then the newest.
    fn scale(
        &mut self,
        simulation: &mut Simulation,
        now: Seconds,
        startup: Seconds,
        replicas: usize,
    ) {
        let before = self.ready.clone();
        let kept = replicas.min(self.ready.len());
        self.draining.extend(self.ready.drain(kept..).map(|pod| pod.0));
        self.draining.retain(|&server| !simulation.server(server).is_empty());
        self.starting.resize(replicas - kept, now + startup);
        let started = self.starting.partition_point(|&at| at <= now);
        self.ready
            .extend(self.starting.drain(..started).map(|_| (simulation.add_server(engine()), 0.0)));
        if self.ready != before {
            simulation.set_backends(&self.ready.iter().map(|pod| pod.0).collect::<Vec<_>>());
        }
    }

    /// The sum of the ready pods' GPU use since the last call, which was one HPA period ago.
    fn gpu_use(&mut self, simulation: &Simulation) -> f64 {
        let since = |(server, last): &mut (usize, Seconds)| {
            let busy = simulation.server(*server).busy_time();
            ((busy - std::mem::replace(last, busy)) / hpa::PERIOD).min(1.0)
        };
        self.ready.iter_mut().map(since).sum()
    }
}

/// Every policy may have from 1 to [`PEAK`] replicas, and all but the fixed fleet start with what
/// the first minute needs.
pub fn run(scenario: &Scenario, policy: Policy, startup: Seconds) -> RunResult {
    let first = if policy == Policy::Fixed { PEAK } else { scenario.first_need() };
    let setup = trial::setup(vec![engine(); first as usize]);
    let mut simulation = Simulation::new(&setup, &scenario.planned);
    let ready = (0..first as usize).map(|server| (server, 0.0)).collect();
    let mut pods = Pods { ready, ..Pods::default() };
    let target = TargetRef { api_version: String::new(), kind: String::new(), name: "pool".into() };
    let (spec, mut scaler, mut hpa) =
        (Autoscaler::new(target, 1, PEAK), Scaler::default(), Hpa::new(first));
    let (mut replicas, mut gpu_seconds) = (Vec::new(), 0.0);
    for tick in 1..=(scenario.length / INTERVAL) as u32 {
        let (now, fleet) = (f64::from(tick) * INTERVAL, pods.fleet());
        gpu_seconds += INTERVAL * f64::from(fleet.replicas + pods.draining.len() as u32);
        replicas.push(fleet.replicas);
        simulation.run_until(now);
        let is_due = now % hpa::PERIOD == 0.0;
        let wanted = match policy {
            Policy::Anteroom => scaler.decide(now, &spec, fleet, &simulation.signals()).replicas,
            Policy::GpuUse(target) if is_due => {
                hpa.by_pods(now, fleet.replicas, fleet.ready, pods.gpu_use(&simulation) / target)
            }
            Policy::QueueDepth(target) if is_due => {
                let pools =
                    simulation.signals().into_iter().flatten().flat_map(|signals| signals.pools);
                let depth: u64 =
                    pools.flat_map(|pool| pool.classes).map(|class| class.queue_depth).sum();
                hpa.by_total(now, fleet.replicas, depth as f64 / target)
            }
            _ => fleet.replicas,
        };
        pods.scale(&mut simulation, now, startup, wanted.clamp(1, PEAK) as usize);
    }
    let window = 0.0..scenario.length;
    let scorer =
        Scorer { ttft: TTFT, inter_token: INTER_TOKEN, profile: engine(), servers: 1, window };
    let records = simulation.finish();
    let attainment = scorer.summarize(samples(&scenario.planned, &records).iter()).success_rate();
    RunResult { policy, attainment, gpu_hours: gpu_seconds / 3600.0, replicas }
}
