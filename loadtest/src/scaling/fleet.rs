//! One run: pods that take time to start and to drain, asked for by one policy.

use std::fmt;

use anteroom_admission::Seconds;
use anteroom_autoscaler::{Fleet, INTERVAL, Scaler};
use anteroom_config::autoscaler::{Autoscaler, TargetRef};

use super::hpa::{self, Hpa};
use super::scenario::{PEAK, Scenario};
use crate::score::Yardstick;
use crate::sim::World;
use crate::suite::ENGINE;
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
pub struct Outcome {
    pub policy: Policy,
    /// Of offered requests, the part that met both objectives.
    pub attainment: f64,
    /// From when a pod is asked for until it has drained.
    pub gpu_hours: f64,
    /// At each second.
    pub replicas: Vec<u32>,
}

#[derive(Default)]
struct Pods {
    /// When each will be ready, soonest first.
    starting: Vec<Seconds>,
    /// Engines, each with its busy time when the HPA last looked.
    ready: Vec<(usize, Seconds)>,
    draining: Vec<usize>,
}

impl Pods {
    fn fleet(&self) -> Fleet {
        let ready = self.ready.len() as u32;
        Fleet { replicas: ready + self.starting.len() as u32, ready }
    }

    /// Like a ReplicaSet, it removes those that are starting first, then the newest.
    fn scale(&mut self, world: &mut World, now: Seconds, startup: Seconds, replicas: usize) {
        let before = self.ready.clone();
        let kept = replicas.min(self.ready.len());
        self.draining.extend(self.ready.drain(kept..).map(|pod| pod.0));
        self.draining.retain(|&engine| !world.is_drained(engine));
        self.starting.resize(replicas - kept, now + startup);
        let started = self.starting.partition_point(|&at| at <= now);
        self.ready.extend(self.starting.drain(..started).map(|_| (world.add_engine(ENGINE), 0.0)));
        if self.ready != before {
            world.serve(&self.ready.iter().map(|pod| pod.0).collect::<Vec<_>>());
        }
    }

    /// The sum of their use since the last call, one period ago.
    fn gpu_use(&mut self, world: &World) -> f64 {
        let since = |(engine, last): &mut (usize, Seconds)| {
            let busy = world.busy_time(*engine);
            ((busy - std::mem::replace(last, busy)) / hpa::PERIOD).min(1.0)
        };
        self.ready.iter_mut().map(since).sum()
    }
}

/// Every policy may have from 1 to [`PEAK`] replicas, and all but the fixed fleet start with what
/// the first minute needs.
pub fn run(scenario: &Scenario, policy: Policy, startup: Seconds) -> Outcome {
    let first = if policy == Policy::Fixed { PEAK } else { scenario.first_need() };
    let setup = trial::setup(vec![ENGINE; first as usize]);
    let mut world = World::new(&setup, &scenario.planned);
    let ready = (0..first as usize).map(|engine| (engine, 0.0)).collect();
    let mut pods = Pods { ready, ..Pods::default() };
    let target = TargetRef { api_version: String::new(), kind: String::new(), name: "pool".into() };
    let (spec, mut scaler, mut hpa) =
        (Autoscaler::new(target, 1, PEAK), Scaler::default(), Hpa::new(first));
    let (mut replicas, mut gpu_seconds) = (Vec::new(), 0.0);
    for tick in 1..=(scenario.length / INTERVAL) as u32 {
        let (now, fleet) = (f64::from(tick) * INTERVAL, pods.fleet());
        gpu_seconds += INTERVAL * f64::from(fleet.replicas + pods.draining.len() as u32);
        replicas.push(fleet.replicas);
        world.run_until(now);
        let is_due = now % hpa::PERIOD == 0.0;
        let wanted = match policy {
            Policy::Anteroom => scaler.decide(now, &spec, fleet, &world.signals()).replicas,
            Policy::GpuUse(target) if is_due => {
                hpa.by_pods(now, fleet.replicas, fleet.ready, pods.gpu_use(&world) / target)
            }
            Policy::QueueDepth(target) if is_due => {
                let pools = world.signals().into_iter().flatten().flat_map(|signals| signals.pools);
                let depth: u64 =
                    pools.flat_map(|pool| pool.classes).map(|class| class.queue_depth).sum();
                hpa.by_total(now, fleet.replicas, depth as f64 / target)
            }
            _ => fleet.replicas,
        };
        pods.scale(&mut world, now, startup, wanted.clamp(1, PEAK) as usize);
    }
    let window = 0.0..scenario.length;
    let yardstick =
        Yardstick { ttft: TTFT, inter_token: INTER_TOKEN, profile: ENGINE, engines: 1, window };
    let records = world.finish();
    let attainment =
        yardstick.summarize(yardstick.cases(&scenario.planned, &records).iter()).success_rate();
    Outcome { policy, attainment, gpu_hours: gpu_seconds / 3600.0, replicas }
}
