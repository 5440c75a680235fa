//! One model's gateway and pods, which take time to start and to drain.

use anteroom_admission::Seconds;
use anteroom_autoscaler::Fleet;

use super::gpus::Gpus;
use super::hpa;
use crate::engine::Profile;
use crate::sim::Simulation;

struct Pod {
    gpu: usize,
    ready_at: Seconds,
    /// Its index in the simulation, once it has started.
    server: Option<usize>,
    /// Its server's busy time when the HPA last looked.
    busy: Seconds,
}

pub struct Deployment<'a> {
    pub simulation: Simulation<'a>,
    engine: &'a Profile,
    model: usize,
    /// Those beyond `pods` are Pending.
    pub replicas: u32,
    /// Those that have a GPU, oldest first.
    pods: Vec<Pod>,
    draining: Vec<Pod>,
    backends: Vec<usize>,
}

impl<'a> Deployment<'a> {
    /// The simulation's first `replicas` servers are its pods.
    pub fn new(
        simulation: Simulation<'a>,
        engine: &'a Profile,
        model: usize,
        replicas: u32,
        gpus: &mut Gpus,
    ) -> Self {
        let backends = Vec::from_iter(0..replicas as usize);
        let pod = |&server: &usize| {
            Some(Pod {
                gpu: gpus.take(0.0, model)?,
                ready_at: 0.0,
                server: Some(server),
                busy: 0.0,
            })
        };
        let pods = backends.iter().filter_map(pod).collect();
        Self { simulation, engine, model, replicas, pods, draining: Vec::new(), backends }
    }

    pub fn fleet(&self) -> Fleet {
        Fleet { replicas: self.replicas, ready: self.backends.len() as u32, held: 0 }
    }

    pub fn placed(&self) -> usize {
        self.pods.len()
    }

    pub fn pending(&self) -> usize {
        (self.replicas as usize).saturating_sub(self.pods.len())
    }

    pub fn draining(&self) -> usize {
        self.draining.len()
    }

    /// Removes the newest pod, as a ReplicaSet would. Its streams finish.
    pub fn evict(&mut self) {
        self.draining.extend(self.pods.pop());
    }

    /// Removes the pods beyond `replicas`, and frees the GPUs of those that have drained.
    pub fn shrink(&mut self, gpus: &mut Gpus) {
        (self.replicas as usize..self.pods.len()).for_each(|_| self.evict());
        let is_empty = |pod: &mut Pod| {
            pod.server.is_none_or(|server| self.simulation.server(server).is_empty())
        };
        self.draining.extract_if(.., is_empty).for_each(|pod| gpus.give_back(pod.gpu));
    }

    /// Gives free GPUs to its Pending pods.
    pub fn schedule(&mut self, now: Seconds, startup: Seconds, gpus: &mut Gpus) {
        while self.pending() > 0
            && let Some(gpu) = gpus.take(now, self.model)
        {
            self.pods.push(Pod { gpu, ready_at: now + startup, server: None, busy: 0.0 });
        }
    }

    /// Tells the gateway which pods are ready.
    pub fn publish(&mut self, now: Seconds) {
        let ready = self.pods.iter_mut().filter(|pod| pod.ready_at <= now);
        let start = |pod: &mut Pod| {
            *pod.server.get_or_insert_with(|| self.simulation.add_server(self.engine.clone()))
        };
        let backends: Vec<usize> = ready.map(start).collect();
        if backends != self.backends {
            self.simulation.set_backends(&backends);
            self.backends = backends;
        }
    }

    /// The sum of the ready pods' GPU use since the last call, which was one HPA period ago.
    pub fn gpu_use(&mut self) -> f64 {
        let since = |pod: &mut Pod| {
            let busy = self.simulation.server(pod.server?).busy_time();
            Some(((busy - std::mem::replace(&mut pod.busy, busy)) / hpa::PERIOD).min(1.0))
        };
        self.pods.iter_mut().filter_map(since).sum()
    }

    pub fn queue_depth(&self) -> u64 {
        let pools =
            self.simulation.signals().into_iter().flatten().flat_map(|signals| signals.pools);
        pools.flat_map(|pool| pool.classes).map(|class| class.queue_depth).sum()
    }
}
