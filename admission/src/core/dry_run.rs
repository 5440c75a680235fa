//! Dry-run: sends every request at once, and predicts what enforcing would have done with it.

use super::Admission;
use crate::pacing::Job;
use crate::pool::{Placement, Pool};
use crate::rehearsal::{Entrant, Fate};
use crate::request::Request;
use crate::{DryRun, Grant, PoolId, Reason, Refusal, Seconds, Ticket, Verdict};

/// With no objective nothing bounds a step's time, so a backend counts as full at this many times the load
/// at which its capacity is stated. It then does 95% of the most that it can.
const UNBOUNDED_LOAD: f64 = 4.0;

impl Admission {
    pub(super) fn admit_dry_run(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &self.requests[ticket.slot];
        let Placement::On(backend, job) = self.pools[request.pool].place(now, request, true, &[])
        else {
            return self.admit(now, ticket);
        };
        if let Request { is_rehearsed: false, pool, .. } = *request {
            let mut unrehearsed = std::mem::take(&mut self.pools[pool].unrehearsed);
            if unrehearsed.len() > 2 * self.requests.len() {
                unrehearsed.retain(|&(ticket, _)| self.request(ticket).is_some());
            }
            unrehearsed.push((ticket, job));
            self.pools[pool].unrehearsed = unrehearsed;
            self.rehearse(now, pool);
        }
        let request = &self.requests[ticket.slot];
        if matches!(request.dry_run, None | Some(DryRun::WouldWait)) {
            // Whatever the model says, and before it can say anything, this shows who would wait.
            let waits = !matches!(self.place_newcomer(now, request), Placement::On(..));
            // The model has all of a pool's slots, of which this request may be able to use only some.
            let pool = &self.pools[request.pool];
            let is_confined = pool.eligible(request).count() < pool.usable().count();
            let prediction = if is_confined { DryRun::CannotTell } else { DryRun::WouldWait };
            self.requests[ticket.slot].dry_run = waits.then_some(prediction).or(request.dry_run);
        }
        Verdict::Run(Grant {
            dry_run: self.requests[ticket.slot].dry_run,
            ..self.start(now, ticket, backend, job, false)
        })
    }

    /// Predicts the fate of the pool's requests that have none yet, if its backends have been timed.
    pub(super) fn rehearse(&mut self, now: Seconds, id: PoolId) {
        if self.pools[id].unrehearsed.is_empty() {
            return;
        }
        let slowdown = self.pools[id].slowdown(now).unwrap_or(1.0);
        let pool = &self.pools[id];
        let Some(mean_output) = pool.capacity().and(pool.traffic.output.get()) else { return };
        let running = self
            .requests
            .iter()
            .filter(|(_, it)| it.pool == id)
            .filter_map(|(_, it)| it.run.as_ref());
        let lengths = running.map(|run| run.seen / run.job.sequences);
        let correction = self.pools[id].lengths.correction(now, mean_output, lengths);
        for (ticket, job) in std::mem::take(&mut self.pools[id].unrehearsed) {
            let Some(request) = self.request(ticket).filter(|it| !it.is_rehearsed) else {
                continue;
            };
            let limit =
                request.estimate.shape.output_limit.map_or(f64::INFINITY, |limit| limit as f64);
            // One that came before any reply had ended has only a default for its length.
            let each = if request.arrived < now { mean_output } else { job.output / job.sequences };
            let output = (each * correction).min(limit) * job.sequences.min(job.output);
            // Costs that were learned wholly under overload may be out either way. The measured rate alone gives
            // the least that would be refused.
            let slowdown = if request.arrived < now { slowdown } else { slowdown.max(1.0) };
            let Some(entrant) = self.entrant(ticket, &Job { output, ..job }, slowdown) else {
                continue;
            };
            let (arrived, key) = (request.arrived, request.entry.key);
            let prediction = match self.rehearsal.arrive(arrived, entrant) {
                Fate::Runs => None,
                Fate::Waits if arrived < now => Some(DryRun::CannotTell),
                Fate::Unknown => Some(DryRun::CannotTell),
                Fate::Waits => Some(DryRun::WouldWait),
                Fate::Refused(reason, cap) => {
                    // Enforcing would not have charged its buckets.
                    if let Some(paid) = self.requests[ticket.slot].paid.take() {
                        self.accounts.settle(now, key, paid, 0.0, 0.0);
                    }
                    let limit = cap.and_then(|at| self.accounts.cap_of(key, at));
                    let bottleneck = self
                        .bottleneck_now(now, id)
                        .filter(|_| reason != Reason::Concurrency && arrived >= now);
                    Some(DryRun::WouldRefuse(Refusal {
                        limit,
                        bottleneck,
                        ..Refusal::forever(reason)
                    }))
                }
            };
            let request = &mut self.requests[ticket.slot];
            (request.dry_run, request.is_rehearsed) = (prediction.or(request.dry_run), true);
        }
    }

    fn bottleneck_now(&self, now: Seconds, id: PoolId) -> Option<crate::Bottleneck> {
        let pool = &self.pools[id];
        pool.usable().find_map(|(_, backend)| {
            backend.gate(now, pool.own_cap(), &pool.typical(), &[]).bottleneck()
        })
    }

    fn entrant(&self, ticket: Ticket, job: &Job, slowdown: f64) -> Option<Entrant> {
        let request = self.request(ticket)?;
        let (pool, entry) = (&self.pools[request.pool], request.entry);
        let (slots, per_second, alone) = pool.pace_of(job)?;
        let (class, gateways) = (&self.classes[entry.class], self.sharing.gateways());
        let ttft = pool.usable().filter_map(|(_, backend)| {
            Some(self.ttft_for(request, backend, job)? - backend.pacer.best_first_token_time(job))
        });
        let slots = slots.round().max(1.0);
        Some(Entrant {
            ticket,
            pool: request.pool,
            key: entry.key,
            tenant: entry.tenant,
            weight: entry.weight,
            class: entry.class,
            min_share: class.min_share,
            is_preemptible: pool.roles[entry.class].is_preemptible,
            caps: self
                .accounts
                .of(entry.key)
                .map(|it| it.limits.max_concurrency.map(|cap| cap.div_ceil(gateways))),
            patience: ttft.fold(request.timeout_at - request.arrived, f64::min),
            standing: self.standing_wait(pool, entry.class),
            alone: alone.min(slowdown * slots / per_second),
            crowded: slowdown * slots / per_second,
            slots: slots as usize,
            max_queue: pool.settings.max_queue as usize,
            bytes: entry.bytes,
            max_queue_bytes: pool.settings.max_queue_bytes,
        })
    }
}

impl Pool {
    /// How many times slower it is seen to be than the learned costs say, if that can be told.
    fn slowdown(&mut self, now: Seconds) -> Option<f64> {
        let typical = self.typical();
        let running: usize = self.usable().map(|(_, backend)| backend.running.len()).sum();
        let is_overfull = running as f64 > self.pace_of(&typical)?.0;
        let (served, per_second) = self.throughput.measure(now, is_overfull, typical)?;
        Some(self.pace_of(&served)?.1 / per_second)
    }

    /// This gateway's slots when the pool is full, how many requests like `job` those end a second, and how long
    /// one takes alone. Backends that have not been timed count as the mean of the rest.
    fn pace_of(&self, job: &Job) -> Option<(f64, f64, Seconds)> {
        let (typical, mut all) = (self.typical(), 0.0);
        let (mut timed, mut slots, mut per_second, mut alone) = (0.0, 0.0, 0.0, 0.0);
        for (_, backend) in self.usable() {
            all += 1.0;
            let Some(pacer) = Some(&backend.pacer).filter(|pacer| pacer.is_trained()) else {
                continue;
            };
            let load = if typical.inter_token.is_finite() { 1.0 } else { UNBOUNDED_LOAD };
            let cap = self
                .settings
                .cap
                .unwrap_or_else(|| (load * pacer.capacity(&typical, None).0).round() as u32);
            timed += 1.0;
            slots += pacer.capacity(&typical, Some(cap)).0;
            per_second += pacer.capacity(job, Some(cap)).1;
            alone += pacer.capacity(job, Some(1)).1.recip();
        }
        let scale = self.share.work * all / timed;
        (per_second > 0.0 && scale > 0.0)
            .then(|| (slots * scale, per_second * scale, alone / timed))
    }
}
