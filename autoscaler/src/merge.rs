//! Turns the totals that each gateway reports into one pool's rates.

use std::collections::BTreeMap;

use anteroom_admission::{ClassSignals, Health, Histogram, PoolSignals, Seconds, Signals};

/// A gateway that has not answered for this long is forgotten.
const FORGET_AFTER: Seconds = 30.0;

/// The classes that a sample counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Classes {
    All,
    /// Those that are not best-effort.
    Interactive,
}

impl Classes {
    fn of(self, pool: &PoolSignals) -> impl Iterator<Item = &ClassSignals> {
        pool.classes.iter().filter(move |class| self == Self::All || !class.best_effort)
    }
}

/// One pool over the time since the last sample, through all gateways.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub at: Seconds,
    pub span: Seconds,
    /// Whether every gateway answered, and has an earlier report to take rates from.
    pub is_complete: bool,
    /// First attempts a second, whether they were sent, refused or left waiting; and their work.
    pub requests: f64,
    pub work: f64,
    /// First attempts a second that were refused for lack of capacity.
    pub refused: f64,
    /// Work a second sent to backends, retries included.
    pub dispatched: f64,
    pub queue_depth: f64,
    /// The part of the queue that is first attempts, and its work.
    pub waiting: f64,
    pub waiting_work: f64,
    pub in_flight: f64,
    /// Whether any gateway has a backend that is up.
    pub has_backend: bool,
    /// Of the classes that the objective applies to.
    pub ttft: Histogram,
    pub ttft_objective: Option<Seconds>,
    /// The gateways' mean estimate of the work a second that the pool can do, and one backend.
    pub capacity: Option<(f64, f64)>,
}

impl Sample {
    pub fn is_backed_up(&self) -> bool {
        self.queue_depth > 0.0 || self.waiting_work > 0.0 || self.refused > 0.0
    }

    pub fn is_idle(&self) -> bool {
        !self.is_backed_up() && self.in_flight == 0.0 && self.dispatched == 0.0
    }
}

/// The waiters that are not retries, and their work.
fn first_attempts(class: &ClassSignals) -> (f64, f64) {
    let work = class.waiting_work - class.waiting_retry_work;
    let part = if class.waiting_work > 0.0 { work / class.waiting_work } else { 0.0 };
    (class.queue_depth as f64 * part, work)
}

/// What one gateway has counted since it started.
#[derive(Default)]
struct Counts {
    last_seen: Seconds,
    uptime: Seconds,
    /// In the order of [`Sample`]'s rates.
    totals: [f64; 4],
    ttft: Histogram,
}

impl Counts {
    fn of(now: Seconds, uptime: Seconds, pool: &PoolSignals, classes: Classes) -> Self {
        let mut counts = Self { last_seen: now, uptime, ..Self::default() };
        for class in classes.of(pool) {
            // `offered_*` leaves out waiting requests, so they are added.
            let (waiting, new_work) = first_attempts(class);
            let own = [
                class.totals.offered_requests as f64 + waiting,
                class.totals.offered_work + new_work,
                class.totals.refused_requests as f64,
                class.totals.dispatched_work,
            ];
            counts.totals.iter_mut().zip(own).for_each(|(total, own)| *total += own);
            if !class.best_effort {
                counts.ttft.merge(&class.totals.ttft);
            }
        }
        counts
    }
}

#[derive(Default)]
pub struct Merger {
    /// By instance.
    gateways: BTreeMap<String, Counts>,
    last: Option<Seconds>,
}

impl Merger {
    /// `reports` has `None` for a gateway that did not answer. Returns `None` if none that did
    /// has the pool.
    pub fn merge(
        &mut self,
        now: Seconds,
        pool: &str,
        classes: Classes,
        reports: &[Option<Signals>],
    ) -> Option<Sample> {
        self.gateways.retain(|_, counts| now - counts.last_seen < FORGET_AFTER);
        let span = now - self.last.replace(now).unwrap_or(now);
        let is_complete = reports.iter().all(Option::is_some);
        let mut sample = Sample { at: now, span, is_complete, ..Sample::default() };
        // Two addresses may lead to one gateway.
        let answers: BTreeMap<&str, (Seconds, &PoolSignals)> = (reports.iter().flatten())
            .filter_map(|signals| {
                let own = signals.pools.iter().find(|own| own.name == pool)?;
                Some((signals.instance.as_str(), (signals.uptime, own)))
            })
            .collect();
        let mut estimates = Vec::new();
        for (&instance, &(uptime, pool)) in &answers {
            let counts = Counts::of(now, uptime, pool, classes);
            match self.gateways.get(instance).filter(|before| before.uptime < uptime) {
                Some(before) => {
                    let rate = |at: usize| {
                        (counts.totals[at] - before.totals[at]) / (uptime - before.uptime)
                    };
                    sample.requests += rate(0);
                    sample.work += rate(1);
                    sample.refused += rate(2).max(0.0);
                    sample.dispatched += rate(3).max(0.0);
                    sample.ttft.merge(&counts.ttft.since(&before.ttft));
                }
                None => sample.is_complete = false,
            }
            self.gateways.insert(instance.to_owned(), counts);
            for class in classes.of(pool) {
                sample.queue_depth += class.queue_depth as f64;
                let (waiting, work) = first_attempts(class);
                sample.waiting += waiting;
                sample.waiting_work += work;
            }
            // Backends do not count by class, so what they run may be best-effort if any ever was.
            let is_mixed =
                |class: &ClassSignals| class.best_effort && class.totals.dispatched_work > 0.0;
            if classes == Classes::All || !pool.classes.iter().any(is_mixed) {
                sample.in_flight +=
                    pool.backends.iter().map(|own| own.in_flight as f64).sum::<f64>();
            }
            sample.ttft_objective = sample.ttft_objective.or(pool.ttft_objective);
            let up = pool.backends.iter().filter(|backend| backend.health == Health::Up).count();
            sample.has_backend |= up > 0;
            let capacity = pool.capacity.filter(|capacity| *capacity > 0.0 && up > 0);
            estimates.extend(capacity.map(|capacity| (capacity, capacity / up as f64)));
        }
        let count = estimates.len() as f64;
        let shares = estimates.into_iter().map(|(all, each)| (all / count, each / count));
        sample.capacity = shares.reduce(|a, b| (a.0 + b.0, a.1 + b.1));
        (!answers.is_empty()).then_some(sample)
    }
}
