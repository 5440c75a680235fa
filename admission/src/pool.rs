//! A group of backends with one queue, and the choice between them.

use anteroom_config::Span;
use foldhash::HashMap;

use crate::average::Average;
use crate::backend::Backend;
use crate::estimate::Estimator;
use crate::pacing::{Bottleneck, Gate, Job, Pacer};
use crate::priority::Role;
use crate::queue::Queue;
use crate::registry::{Registry, TenantId};
use crate::rehearsal::{Lengths, Throughput};
use crate::request::Request;
use crate::{BackendId, Health, Seconds, Sharing, Ticket, Totals};

/// How often a full backend is checked again, since its limits also relax with time.
const RECHECK: Seconds = 0.1;
/// A request may wait at the backend that caches its prefix for this many times the prefill that it
/// saves. The wait costs one request some latency; the saving is capacity for everyone.
const PREFIX_WAIT_RATIO: f64 = 6.0;

#[derive(Default)]
pub struct Pool {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) backends: Registry<Backend>,
    pub(crate) queue: Queue,
    pub(crate) estimator: Estimator,
    pub(crate) traffic: Traffic,
    /// By class.
    pub(crate) objectives: Vec<Objectives>,
    pub(crate) roles: Vec<Role>,
    pub(crate) totals: Vec<Totals>,
    pub(crate) running: u64,
    /// Requests that are between two legs and not in the queue.
    pub(crate) parked: u64,
    /// The part of those that is light requests.
    pub(crate) light: usize,
    /// Whether its backends differ in their models.
    pub(crate) is_mixed: bool,
    /// Waiters with a [`Reach`](crate::Reach) of their own.
    pub(crate) narrow_waiters: u64,
    /// In dry-run: the requests whose fate cannot be told until its backends have been timed. Up to half have ended.
    pub(crate) unrehearsed: Vec<(Ticket, Job)>,
    pub(crate) lengths: Lengths,
    pub(crate) throughput: Throughput,
    /// Since when it has refused requests for want of a backend, and started none.
    pub(crate) unserved_since: Option<Seconds>,
    /// The backend that higher classes are kept off, so that a long prefill can start on it.
    pub(crate) set_aside: Option<BackendId>,
    /// When a long prefill last started.
    pub(crate) last_long_prefill: Seconds,
    /// When a gate may open by itself, while something waits.
    pub(crate) wake_at: Option<Seconds>,
    /// The waiter that last found every backend closed, and when.
    pub(crate) blocked: Option<(Ticket, Seconds)>,
    /// Why the latest request that had to wait could not start.
    pub(crate) bottleneck: Option<Bottleneck>,
    pub(crate) sharing: Sharing,
    pub(crate) share: Share,
    /// With several gateways: recently requested work by class and tenant, decaying with time.
    pub(crate) demand: HashMap<(usize, TenantId), f64>,
}

/// This gateway's part of the pool.
pub(crate) struct Share {
    pub work: f64,
    /// Whether another gateway wants more than it gets, and whether that is for work which need
    /// not yield to this gateway's.
    pub peers_are_saturated: bool,
    pub is_contested: bool,
    pub portions: HashMap<TenantId, f64>,
}

impl Default for Share {
    fn default() -> Self {
        Self {
            work: 1.0,
            peers_are_saturated: false,
            is_contested: false,
            portions: HashMap::default(),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub cap: Option<u32>,
    /// The pool's own, which a class may override.
    pub objectives: Objectives,
    pub max_queue: u64,
    pub max_queue_bytes: u64,
    pub probe_interval: Seconds,
    pub cold_start_timeout: Seconds,
    pub ease_in: Seconds,
}

impl Settings {
    pub fn new(config: &anteroom_config::Pool) -> Self {
        Self {
            cap: config.max_concurrency_per_backend,
            objectives: Objectives::default().overridden_by(config.objectives),
            max_queue: config.max_queue.into(),
            max_queue_bytes: config.max_queue_bytes.0,
            probe_interval: config.health.interval.seconds(),
            cold_start_timeout: config.cold_start_timeout.seconds(),
            ease_in: if config.is_discovered() { config.ease_in.seconds() } else { 0.0 },
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Objectives {
    pub ttft: Option<Seconds>,
    pub inter_token: Option<Seconds>,
}

impl Objectives {
    pub fn overridden_by(self, config: anteroom_config::Objectives) -> Self {
        Self {
            ttft: config.ttft.map(Span::seconds).or(self.ttft),
            inter_token: config.inter_token.map(Span::seconds).or(self.inter_token),
        }
    }
}

/// The pool's recent traffic. A request counts once an engine has accepted it.
#[derive(Default)]
pub(crate) struct Traffic {
    fresh: Average<128>,
    cached: Average<128>,
    /// Output per sequence: as expected, which stands in until replies have ended, and as it was.
    expected_output: Average<128>,
    pub output: Average<128>,
    /// Of served requests: the mean time on a backend, and the mean output per sequence.
    pub run_time: Average<32>,
    pub run_tokens: Average<32>,
}

impl Traffic {
    pub fn add(&mut self, job: &Job) {
        self.fresh.add(job.fresh);
        self.cached.add(job.cached);
        self.expected_output.add(job.output / job.sequences);
    }
}

pub(crate) enum Placement {
    On(BackendId, Job),
    /// Nothing is open: why the backend that is nearest to it is not, and when to look again.
    Later(Bottleneck, Seconds),
    /// No backend is in a state to serve.
    Nowhere,
}

impl Pool {
    /// The request as this backend would see it.
    pub(crate) fn job(&self, id: BackendId, request: &Request) -> Job {
        let ((prompt, output), backend) = (request.leg_tokens(), &self.backends[id]);
        let cached = match request.legs.home {
            Some((home, written)) if home == id && backend.still_caches(written) => prompt,
            _ if request.parts > 1.0 => 0.0,
            _ => backend.cached_tokens(request.estimate.prompt, &request.prefix),
        };
        Job {
            fresh: prompt - cached,
            cached,
            sequences: request.estimate.shape.sequences.max(1) as f64,
            output,
            streamed: request.streamed,
            inter_token: self.objectives[request.entry.class].inter_token.unwrap_or(f64::INFINITY),
        }
    }

    /// The mean recent request, held to the strictest objective of any class.
    pub(crate) fn typical(&self) -> Job {
        let Traffic { fresh, cached, expected_output, output, .. } = self.traffic;
        let objectives = self.objectives.iter().filter_map(|objectives| objectives.inter_token);
        Job {
            fresh: fresh.or(0.0),
            cached: cached.or(0.0),
            sequences: 1.0,
            output: output.or(expected_output.or(0.0)),
            streamed: true,
            inter_token: objectives.fold(f64::INFINITY, f64::min),
        }
    }

    /// The backends that may be given work: those that are up, or else the suspect ones.
    pub(crate) fn usable(&self) -> impl Iterator<Item = (BackendId, &Backend)> {
        let best = self.backends.listed().map(|(_, backend)| backend.health).min();
        let best = best.filter(|&health| health != Health::Down && self.settings.cap != Some(0));
        self.backends.listed().filter(move |(_, backend)| Some(backend.health) == best)
    }

    /// Why the next waiter cannot start, if there is one.
    pub(crate) fn holding_back(&self) -> Option<Bottleneck> {
        self.queue.next().and(self.bottleneck)
    }

    /// The healthiest of the backends that can serve the request, less those that have been failing it if
    /// there is another.
    pub(crate) fn eligible<'a>(
        &'a self,
        request: &'a Request,
    ) -> impl Iterator<Item = (BackendId, &'a Backend)> {
        let able =
            || self.backends.listed().filter(|(id, backend)| backend.can_serve(*id, request));
        let rank = |&(id, backend): &(BackendId, &Backend)| {
            (
                backend.health,
                request.legs.failed_on == Some(id) || request.reach.avoided.contains(&id),
            )
        };
        let best = able().map(|backend| rank(&backend)).min();
        let best = best.filter(|best| best.0 != Health::Down && self.settings.cap != Some(0));
        able().filter(move |backend| Some(rank(backend)) == best)
    }

    /// Whether a waiter may be held up by backends that others do not need.
    pub(crate) fn is_divided(&self) -> bool {
        self.is_mixed || self.narrow_waiters > 0
    }

    /// Whether it has backends, and none that could serve the request even when healthy.
    pub(crate) fn lacks_backend_for(&self, request: &Request) -> bool {
        !self.is_cold() && !self.backends.listed().any(|(id, it)| it.can_serve(id, request))
    }

    /// Call when its backends or their models have changed.
    pub(crate) fn compare_models(&mut self) {
        let mut lists = self.backends.listed().map(|(_, backend)| &backend.models);
        let first = lists.next();
        self.is_mixed = lists.any(|models| Some(models) != first);
    }

    /// The preemptible classes that this gateway runs on the backend beside a higher one, lowest
    /// first.
    pub(crate) fn classes_in_the_way(
        &self,
        now: Seconds,
        id: BackendId,
    ) -> impl Iterator<Item = usize> {
        let occupancy = &self.backends[id].occupancy;
        (0..self.roles.len()).rev().filter(move |&class| {
            self.roles[class].is_preemptible
                && occupancy.own_sequences(class) > 0.0
                && occupancy.peak_above(now, class, 0.0).load.sequences > 0.0
        })
    }

    pub(crate) fn is_cold(&self) -> bool {
        self.backends.listed().next().is_none() && self.settings.cap != Some(0)
    }

    /// How much of each backend's fixed cap this gateway may use.
    pub(crate) fn own_cap(&self) -> Option<u32> {
        let cap = self.sharing.cap(self.settings.cap?);
        Some(if self.share.is_contested {
            (f64::from(cap) * self.share.work).ceil() as u32
        } else {
            cap
        })
    }

    /// Whether a waiter of this size would break the bounds even of an empty queue.
    pub(crate) fn never_fits(&self, bytes: u64) -> bool {
        self.settings.max_queue == 0 || bytes > self.settings.max_queue_bytes
    }

    /// Whether one more waiter of this size would break the queue's bounds.
    pub(crate) fn is_overfull_with(&self, bytes: u64) -> bool {
        let (waiting, waiting_bytes) = self.queue.size();
        waiting >= self.settings.max_queue
            || waiting_bytes.saturating_add(bytes) > self.settings.max_queue_bytes
    }

    pub(crate) fn advance(&mut self, now: Seconds) {
        self.backends.all_mut().for_each(|backend| backend.pacer.advance(now));
    }

    /// The backend, with its pacer advanced to `now`.
    pub(crate) fn backend_at(&mut self, now: Seconds, id: BackendId) -> &mut Backend {
        let backend = &mut self.backends[id];
        backend.pacer.advance(now);
        backend
    }

    /// Chooses the least loaded open backend, or one that holds the prompt's prefix if that
    /// saves more than it costs to wait there. `forced` takes every gate for open. The backends
    /// `reserved` for earlier waiters are left out.
    pub(crate) fn place(
        &self,
        now: Seconds,
        request: &Request,
        forced: bool,
        reserved: &[BackendId],
    ) -> Placement {
        struct Choice<'a> {
            id: BackendId,
            backend: &'a Backend,
            job: Job,
            wait: Seconds,
        }
        let (cap, ttft) = (self.own_cap(), self.objectives[request.entry.class].ttft);
        let since = request.waiting_since();
        let deadline = request.timeout_at.min(since + ttft.unwrap_or(f64::INFINITY));
        let halftime = since.midpoint(deadline);
        let yields = self.roles[request.entry.class].yields;
        let is_avoided = |id| !yields && self.is_avoided(now, id);
        let load = |choice: &Choice| match cap {
            Some(_) => {
                (choice.backend.running.len() as f64 + choice.backend.pacer.peer_sequences(), 0.0)
            }
            // An idle backend ranks first whatever its speed, so a new one gets tried.
            None if choice.backend.pacer.is_idle() => (0.0, 0.0),
            None => (choice.backend.pacer.latency(), choice.backend.running.len() as f64),
        };
        let rank = |choice: &Choice| (is_avoided(choice.id), load(choice));
        let (mut least, mut holder, mut soonest) = (None::<Choice>, None::<Choice>, None::<Gate>);
        for (id, backend) in self.eligible(request).filter(|(id, _)| !reserved.contains(id)) {
            let job = self.job(id, request);
            let gate = match backend.gate(now, cap, &job, &[]) {
                _ if forced => Gate::Open,
                // Unproven room is no reason to refuse, so it may take only half of a request's time.
                // An engine that already has waiters would only make a stream wait there.
                Gate::Closed(Bottleneck::Unproven, _)
                    if now >= halftime && !(job.streamed && backend.pacer.reports_waiters()) =>
                {
                    Gate::Open
                }
                gate => gate,
            };
            let hold = if forced { Gate::Open } else { self.hold(now, id, request, &job) };
            let gate = if hold.wait() > gate.wait() { hold } else { gate };
            let wait = gate.wait();
            soonest = soonest.filter(|soonest| soonest.wait() <= wait).or(Some(gate));
            let choice = || Choice { id, backend, job, wait };
            if wait == 0.0 && least.as_ref().is_none_or(|least| rank(&choice()) < rank(least)) {
                least = Some(choice());
            }
            let better = |other: &Choice| (job.cached, -wait) > (other.job.cached, -other.wait);
            let may_wait = hold == Gate::Open
                && !is_avoided(id)
                && wait.is_finite()
                && backend.backoff_until.is_none_or(|until| until <= now);
            if job.cached > 0.0 && may_wait && holder.as_ref().is_none_or(better) {
                holder = Some(choice());
            }
        }
        let Some(least) = least else {
            return match soonest {
                Some(Gate::Closed(bottleneck, wait)) => {
                    Placement::Later(bottleneck, wait.min(RECHECK))
                }
                _ => Placement::Nowhere,
            };
        };
        // If the backend that caches the prefix wins, it gets the request at once, even through a
        // gate that is about to open, so that nobody queues behind it.
        let holder = holder.filter(|holder| {
            let pacer = &holder.backend.pacer;
            let saved = pacer.prefill_time(&Job {
                cached: 0.0,
                fresh: holder.job.cached - least.job.cached,
                ..holder.job
            });
            let lost = holder.wait.max(pacer.latency() - least.backend.pacer.latency());
            let in_time =
                ttft.is_none_or(|ttft| now + pacer.first_token_time(&holder.job) <= since + ttft);
            let balanced = cap.is_none_or(|cap| {
                holder.backend.running.len() <= least.backend.running.len() + cap as usize / 4
            });
            saved > 0.0 && lost <= PREFIX_WAIT_RATIO * saved && in_time && balanced
        });
        let chosen = holder.unwrap_or(least);
        Placement::On(chosen.id, chosen.job)
    }

    /// The work that one backend gets through in a second, once something is known of it.
    pub(crate) fn capacity_of(&self, backend: &Backend, typical: &Job) -> Option<f64> {
        let requests = || backend.pacer.capacity(typical, self.settings.cap).1;
        backend.pacer.is_trained().then(|| requests() * typical.cost())
    }

    /// The same for all usable backends. Those still unknown count as the mean of the rest.
    pub(crate) fn capacity(&self) -> Option<f64> {
        self.capacity_by(Pacer::is_trained)
    }

    /// The capacity that is published to the autoscaler. It leaves out first estimates, which can
    /// be out by a factor of 100.
    pub(crate) fn settled_capacity(&self) -> Option<f64> {
        self.capacity_by(Pacer::is_settled)
    }

    fn capacity_by(&self, is_known: impl Fn(&Pacer) -> bool) -> Option<f64> {
        let typical = self.typical();
        let (mut all, mut known, mut sum) = (0.0, 0.0, 0.0);
        for (_, backend) in self.usable() {
            all += 1.0;
            if is_known(&backend.pacer)
                && let Some(capacity) = self.capacity_of(backend, &typical)
            {
                known += 1.0;
                sum += capacity;
            }
        }
        (sum > 0.0).then(|| sum * all / known)
    }
}
