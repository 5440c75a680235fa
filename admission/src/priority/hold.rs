//! When a class that yields may start a request on a backend that would take it.

use super::{Need, POLICY};
use crate::backend::Backend;
use crate::pacing::{Bottleneck, Gate, Job, Load, Pacer};
use crate::pool::Pool;
use crate::request::Request;
use crate::{BackendId, Seconds, Ticket};

/// The mean step that keeps replies within an inter-token `objective`, or within a sensible one.
fn aimed_step(pacer: &Pacer, objective: Option<Seconds>) -> Seconds {
    let alone = pacer.step_time_at(Load { sequences: 1.0, tokens: 0.0 });
    let (sensible, [least, most]) = (POLICY.default_inter_token, POLICY.default_slowdown);
    pacer.target_step(objective.unwrap_or(sensible.max(least * alone).min(most * alone)))
}

/// Whether a stream that starts now should gain clearly more than it loses when it is next cut.
fn fits_in_gap(now: Seconds, backend: &Backend, request: &Request, job: &Job) -> bool {
    let (pacer, [gain, margin]) = (&backend.pacer, POLICY.worthwhile_gap);
    let load = pacer.load_without(&[]) + job.load();
    let step = pacer.step_time_at(load);
    // Its prefill holds up every sequence on the engine, while only one gains.
    let cost = pacer.prefill_time(job) * load.sequences + step;
    let guaranteed =
        if request.legs.is_cut_often() { POLICY.guaranteed_tokens * step } else { 0.0 };
    let gap = backend.occupancy.expected_gap_above(now, request.entry.class);
    request.streamed && request.resumable && gap > (gain * cost).max(margin * guaranteed)
}

fn prefill_gate(wait: Seconds) -> Gate {
    if wait > 1e-6 { Gate::Closed(Bottleneck::Prefill, wait) } else { Gate::Open }
}

impl Pool {
    /// Closed while `job` would take what a higher class is about to need.
    pub(crate) fn hold(&self, now: Seconds, id: BackendId, request: &Request, job: &Job) -> Gate {
        let (class, backend) = (request.entry.class, &self.backends[id]);
        if !self.roles[class].yields {
            return Gate::Open;
        }
        let is_long = self.excess_stall(backend, class, job) > 0.0;
        let belongs_elsewhere = is_long && self.set_aside.is_some_and(|aside| aside != id);
        if request.is_owed {
            return if belongs_elsewhere { Gate::full(Bottleneck::Prefill) } else { Gate::Open };
        }
        let is_urgent = request.is_urgent(now);
        if !is_urgent && let Some(bottleneck) = self.lack_of_room(now, backend, request, job) {
            return Gate::full(bottleneck);
        }
        let higher = backend.occupancy.peak_above(now, class, POLICY.active_for);
        let is_drained = is_long && self.is_drained(now, id, class);
        let stall = backend.pacer.prefill_time(job);
        // Its prefill is paid for in advance, from the part of the time that is spare.
        let paid = |spare: f64| backend.occupancy.last_refill.map_or(now, |at| at + stall / spare);
        let (least_urgent, most_urgent) = POLICY.urgent_prefill;
        if higher.load.sequences == 0.0 || is_drained {
            return prefill_gate(if is_urgent { paid(most_urgent) - now } else { 0.0 });
        }
        if belongs_elsewhere {
            return Gate::full(Bottleneck::Prefill);
        }
        let spare = self.spare_time(backend, class, job.load(), higher.prefill);
        let spare = if is_urgent { spare.max(least_urgent) } else { spare };
        if spare <= 0.0 {
            return Gate::full(Bottleneck::StepTime);
        }
        let is_shared = backend.occupancy.peers(class).running[0] > 0.0;
        let spare = if is_shared { spare * self.share.work } else { spare };

        let prefill = backend.pacer.prefill_wait(job);
        let behind = backend.pacer.backlog() - (self.roles[class].longest_stall - prefill).max(0.0);
        let tolerated = if is_urgent { now } else { self.tolerated_at(backend, request, job) };
        prefill_gate(behind.max(paid(spare).max(tolerated) - now))
    }

    /// When the request will have waited long enough for higher classes to bear its stall.
    fn tolerated_at(&self, backend: &Backend, request: &Request, job: &Job) -> Seconds {
        let excess = self.excess_stall(backend, request.entry.class, job);
        request.waiting_since().max(self.last_long_prefill) + excess / POLICY.stall_share
    }

    /// Whether every backend holds the request back for the length of its prompt. Its class may
    /// then pass it. Once its time has come nothing passes, so the room that it needs can gather.
    pub(crate) fn is_held_for_length(&self, now: Seconds, request: &Request) -> bool {
        let class = request.entry.class;
        self.roles[class].yields
            && !request.is_urgent(now)
            && self.eligible(request).all(|(id, backend)| {
                let job = self.job(id, request);
                now < self.tolerated_at(backend, request, &job)
                    && !self.is_drained(now, id, class)
                    && self.hold(now, id, request, &job) != Gate::Open
            })
    }

    /// Notes that a leg starts on the backend. Returns the tokens for which it may not be cut.
    pub(crate) fn occupy(
        &mut self,
        now: Seconds,
        id: BackendId,
        ticket: Ticket,
        request: &mut Request,
        job: &Job,
    ) -> f64 {
        let (class, backend) = (request.entry.class, &self.backends[id]);
        let yields = self.roles[class].yields;
        let is_long = yields && self.excess_stall(backend, class, job) > 0.0;
        let is_tolerated = is_long
            && backend.occupancy.peak_above(now, class, POLICY.active_for).load.sequences > 0.0
            && !self.is_drained(now, id, class);
        let guaranteed = match std::mem::take(&mut request.is_owed) {
            true => (POLICY.owed_output * job.output).max(1.0),
            false if request.legs.is_cut_often() || request.is_urgent(now) => {
                POLICY.guaranteed_tokens
            }
            false => f64::from(is_tolerated),
        };

        let objective = self.objectives[class].inter_token;
        let Backend { pacer, occupancy, .. } = &mut self.backends[id];
        let memory = POLICY.rate_steps * aimed_step(pacer, objective);
        occupancy.add_prefill(now, class, pacer.prefill_time(job), memory);
        occupancy.add(now, class, job.load(), request.resumable);
        if yields {
            occupancy.last_refill = Some(now);
        }
        if is_long {
            let surely_over = now + POLICY.long_prefill_doubt * pacer.first_token_time(job);
            (occupancy.long_prefill, self.last_long_prefill) = (Some((ticket, surely_over)), now);
        }
        guaranteed
    }

    /// What would run short if `job` started and the higher classes returned to their recent peak.
    fn lack_of_room(
        &self,
        now: Seconds,
        backend: &Backend,
        request: &Request,
        job: &Job,
    ) -> Option<Bottleneck> {
        let (class, occupancy) = (request.entry.class, &backend.occupancy);
        let cap = self.settings.cap.map(f64::from);
        let own_share =
            cap.or(backend.pacer.slot_limit()).filter(|_| self.share.peers_are_saturated);
        if own_share.is_some_and(|slots| backend.running.len() as f64 >= slots * self.share.work) {
            return Some(Bottleneck::Slots);
        }
        let running = occupancy.running_above(now, class).load;
        // `in_the_way` is the load that could be cut to make room.
        let lacks = |Need { load, prefill }: Need, in_the_way: Load, may_probe: bool| {
            let extra = Load { sequences: 1.0, ..job.load() } + load - running - in_the_way;
            let total = backend.pacer.load_without(&[]) + extra;
            let exceeds = |slots: Option<f64>| slots.is_some_and(|slots| total.sequences > slots);
            // With nothing to leave free, the pacer alone judges, so that it can test its limits.
            // Work that cannot be cut makes no such test: it would get the next slot and keep it.
            let unguarded = if may_probe { running.sequences } else { 0.0 };
            if (load.sequences > 0.0 && exceeds(cap))
                || (load.sequences > unguarded && exceeds(backend.pacer.slot_limit()))
            {
                Some(Bottleneck::Slots)
            } else if load.tokens > running.tokens
                && backend.pacer.kv_limit().is_some_and(|most| total.tokens > most)
            {
                Some(Bottleneck::KvCache)
            } else {
                let is_slow = self.spare_time(backend, class, extra, prefill) <= 0.0;
                (load.sequences > running.sequences && is_slow).then_some(Bottleneck::StepTime)
            }
        };
        // A test beside a request that has yet to start would be cut for it at once.
        let may_probe = !backend.pacer.has_unstarted();
        let memory =
            match self.roles[class].is_preemptible && fits_in_gap(now, backend, request, job) {
                true => 0.0,
                false => occupancy.shortage_memory(now).max(request.legs.backoff()),
            };
        lacks(occupancy.peak_above(now, class, memory), Load::default(), may_probe).or_else(|| {
            // An idle pool takes one, or a pool with a single slot would take none.
            let may_be_pinned = request.may_run_to_its_end() && self.running > 0;
            let peak = may_be_pinned.then(|| occupancy.peak_above(now, class, POLICY.long_memory));
            // The same traffic takes more room on a fuller engine, since it runs for longer.
            let (peak, pacer) = (peak?, &backend.pacer);
            let slowdown = (pacer.step_time() / pacer.step_time_at(peak.load)).max(1.0);
            let load = peak.load * (slowdown * POLICY.peak_margin);
            let load = Load { sequences: load.sequences.floor(), ..load };
            lacks(Need { load, ..peak }, occupancy.resumable_from(class), false)
        })
    }

    /// The part of the backend's time that is left for `class` to prefill in, with `extra` load on
    /// it and the part `higher_prefill` taken.
    fn spare_time(&self, backend: &Backend, class: usize, extra: Load, higher_prefill: f64) -> f64 {
        self.protected_step(backend, class).map_or(POLICY.capped_prefill, |step| {
            let load = backend.pacer.load_without(&[]) + extra;
            1.0 - backend.pacer.step_time_at(load) / (POLICY.refill_level * step) - higher_prefill
        })
    }

    /// The mean step that `class` must leave to the classes above it. A fixed cap with no
    /// objective allows any.
    pub(crate) fn protected_step(&self, backend: &Backend, class: usize) -> Option<Seconds> {
        let objective = self.roles[class].higher_inter_token;
        let is_remote = (0..class).any(|higher| backend.occupancy.peers(higher).running[0] > 0.0);
        let margin = if is_remote { POLICY.remote_margin } else { 0.0 };
        (objective.is_some() || self.settings.cap.is_none()).then(|| {
            let aim = aimed_step(&backend.pacer, objective);
            aim - margin * (aim - backend.pacer.step_time_at(Load::default())).max(0.0)
        })
    }

    /// By how much the prefill of `job` is longer than the classes above `class` can absorb.
    pub(crate) fn excess_stall(&self, backend: &Backend, class: usize, job: &Job) -> Seconds {
        let (role, pacer) = (self.roles[class], &backend.pacer);
        let by_streams = role.higher_inter_token.map_or(f64::INFINITY, |objective| {
            (POLICY.short_reply * (objective - pacer.step_time())).max(POLICY.longest_stall.1)
        });
        // Prices are learned from ordinary prompts, and a long one has far more to attend to.
        let attention = 1.0 + (job.cached + job.fresh / 2.0) / POLICY.attention_parity;
        let over_streams = attention * pacer.prefill_time(job) - by_streams;
        over_streams.max(attention * pacer.prefill_wait(job) - role.longest_stall).max(0.0)
    }

    /// Whether the backend is set aside, and the classes above `class` have left it.
    pub(crate) fn is_drained(&self, now: Seconds, id: BackendId, class: usize) -> bool {
        self.set_aside == Some(id)
            && self.backends[id].occupancy.running_above(now, class).load.sequences == 0.0
    }

    /// Whether classes that do not yield should go to another backend if they can.
    pub(crate) fn is_avoided(&self, now: Seconds, id: BackendId) -> bool {
        let occupancy = &self.backends[id].occupancy;
        self.set_aside == Some(id)
            || occupancy.has_long_prefill(now)
            || occupancy.is_avoided_by_peers
    }

    /// The backend to clear of higher classes for a waiter with a long prompt, if the others can
    /// carry them meanwhile.
    pub(crate) fn backend_to_set_aside(
        &self,
        now: Seconds,
        request: &Request,
    ) -> Option<BackendId> {
        let class = request.entry.class;
        if !self.roles[class].yields {
            return None;
        }
        let higher = |backend: &Backend| backend.occupancy.running_above(now, class);
        let free = || self.usable().filter(|(_, backend)| !backend.occupancy.has_long_prefill(now));
        let rank = |&(id, backend): &(BackendId, &Backend)| {
            let is_new = self.set_aside != Some(id) && !backend.occupancy.is_avoided_by_peers;
            (higher(backend).load.sequences as u64, is_new)
        };
        let (id, backend) =
            free().filter(|(id, it)| it.can_serve(*id, request)).min_by_key(rank)?;
        if self.excess_stall(backend, class, &self.job(id, request)) == 0.0 {
            return None;
        }
        let others = free().filter(|(it, other)| *it != id && !other.occupancy.is_avoided_by_peers);
        let prefill: f64 = self.usable().map(|(_, backend)| higher(backend).prefill).sum();
        (prefill < POLICY.set_aside_below * others.count() as f64).then_some(id)
    }
}
