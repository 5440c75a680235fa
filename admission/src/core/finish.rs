//! A running request: its tokens as they stream, and its end.

use super::Admission;
use crate::estimate::cost;
use crate::request::{Legs, Request, Run};
use crate::{Ending, Health, Reason, Refusal, Seconds, Settlement, Ticket, Usage, Verdict};

/// How long a backend that refused work gets nothing, unless one of its requests ends first.
const OVERLOAD_BACKOFF: Seconds = 0.25;

impl Admission {
    /// A stream has delivered `tokens` more output tokens, or is estimated to have.
    pub fn progress(&mut self, now: Seconds, ticket: Ticket, tokens: u64) {
        self.note_time(now);
        let request =
            self.requests.get_mut(ticket.slot).filter(|found| found.serial == ticket.serial);
        let Some(Request {
            run: Some(run),
            pool: id,
            entry,
            estimate,
            paid,
            arrived,
            legs,
            resumable,
            is_pinned,
            ..
        }) = request
        else {
            return;
        };
        let is_first = run.streamed.is_none();
        *is_pinned |= !*resumable;
        run.seen += tokens as f64;
        run.streamed = Some((run.streamed.map_or(now, |(first, _)| first), now));
        if let Some(paid) = paid {
            self.accounts.top_up(now, entry.key, paid, estimate.prompt + legs.kept + run.seen);
        }
        let (id, pool) = (*id, &mut self.pools[*id]);
        pool.backend_at(now, run.backend).pacer.progress(run.in_flight, tokens as f64);
        if self.dry_run {
            pool.throughput.add(is_first.then_some(&run.job), tokens as f64);
        }
        if pool.roles[entry.class].yields && run.seen > run.guaranteed {
            pool.queue.delivered(entry.class, cost(0.0, 0.0, tokens as f64));
        }
        if is_first {
            pool.backends[run.backend].occupancy.end_prefill(ticket);
            if legs.first_token.is_none() {
                legs.first_token = Some(now);
                pool.traffic.add(&run.job);
                pool.totals[entry.class]
                    .first_token(now - *arrived, pool.objectives[entry.class].ttft);
            }
            self.dispatch(now, id);
        }
    }

    /// The backend said that it is overloaded. Slows the pace; the request still has to end.
    pub fn overloaded(&mut self, now: Seconds, ticket: Ticket) {
        let Some(&Request { run: Some(run), pool, .. }) = self.request(ticket) else { return };
        let backend = self.pools[pool].backend_at(now, run.backend);
        backend.pacer.overloaded(run.in_flight);
        backend.backoff_until = Some(now + OVERLOAD_BACKOFF);
    }

    /// The backend did not take the request. Decides on it anew, in its old place in the queue.
    pub fn retry(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        if self.recall_light(ticket) {
            return self.admit_light(now, ticket);
        }
        let Some(&Request { run: Some(run), pool, .. }) = self.request(ticket) else {
            return Verdict::Refuse(Refusal::forever(Reason::PoolRemoved));
        };
        let reopened = self.undo_dispatch(now, ticket, run);
        self.pools[pool].advance(now);
        let verdict = match self.why_removed(ticket) {
            Some(reason) => Verdict::Refuse(self.refuse(now, ticket, reason)),
            None if self.requests[ticket.slot].entry.pause.is_some() => self.readmit(now, ticket),
            None if self.dry_run => self.admit_dry_run(now, ticket),
            None => self.admit(now, ticket),
        };
        self.dispatch_after_release(now, pool, reopened);
        verdict
    }

    /// No backend would take the request. Refunds it, and says when to try again.
    pub fn give_up(&mut self, now: Seconds, ticket: Ticket, reason: Reason) -> Refusal {
        if self.recall_light(ticket) {
            return self.refuse(now, ticket, reason);
        }
        let Some(&Request { run: Some(run), pool, .. }) = self.request(ticket) else {
            return Refusal::forever(reason);
        };
        let reopened = self.undo_dispatch(now, ticket, run);
        let refusal = self.refuse(now, ticket, reason);
        self.dispatch_after_release(now, pool, reopened);
        refusal
    }

    /// Ends a waiting or running request. A ticket that has already ended is ignored.
    pub fn finish(&mut self, now: Seconds, ticket: Ticket, ending: Ending) -> Settlement {
        self.note_time(now);
        let Some(request) = self.request(ticket) else { return Settlement::default() };
        let (pool, entry, charged) = (request.pool, request.entry, request.legs.charged);
        let mut settlement = self.bill(now, request, ending);
        let reopened = match request.run {
            None => {
                if request.is_parked {
                    self.set_parked(ticket, false);
                } else {
                    self.dequeue(now, ticket);
                }
                if settlement.requests > 0 {
                    let work = cost(settlement.prompt as f64, 0.0, settlement.output as f64);
                    self.pools[pool].queue.classes[entry.class].correct(
                        now,
                        &entry,
                        work - charged,
                    );
                }
                false
            }
            Some(run) => {
                let (prompt, output) = (settlement.prompt as f64, settlement.output as f64);
                let cached = match ending {
                    Ending::Served(Some(Usage { cached: Some(cached), .. })) => cached as f64,
                    _ => run.job.cached,
                };
                if let Ending::Served(usage) = ending {
                    self.learn(now, ticket, run, usage);
                    self.rehearse(now, pool);
                }
                let extra = cost(prompt, cached.min(prompt), output) - entry.cost - charged;
                let ran = matches!(ending, Ending::Served(_) | Ending::Interrupted(_));
                self.release(now, ticket, run, extra, ran)
            }
        };
        if self.dry_run && matches!(ending, Ending::Rejected | Ending::Unsent) {
            self.rehearsal.withdraw(now, pool, ticket);
        }
        let request = self.requests.remove(ticket.slot);
        settlement.dry_run = request.dry_run;
        if let Some(paid) = request.paid {
            let tokens = settlement.prompt as f64 + settlement.output as f64;
            self.accounts.settle(now, entry.key, paid, settlement.requests as f64, tokens);
        }
        self.dispatch_after_release(now, pool, reopened);
        settlement
    }

    fn bill(&self, now: Seconds, request: &Request, ending: Ending) -> Settlement {
        let Legs { kept, first_token, preemptions, continuations, recomputed, .. } = request.legs;
        let unpaid = Settlement { preemptions, continuations, recomputed, ..Settlement::default() };
        let seen = kept + request.run.map_or(0.0, |run| run.seen);
        // Some replies count only their output.
        let prompt_of = |usage: Usage| {
            if usage.prompt > 0 { usage.prompt } else { request.estimate.prompt as u64 }
        };
        let has_been_sent =
            request.run.is_some() || request.entry.pause.is_some() || request.is_light;
        let is_down =
            |run: Run| self.pools[request.pool].backends[run.backend].health == Health::Down;
        let (prompt, output) = match ending {
            _ if !has_been_sent => return unpaid,
            Ending::Unsent => return unpaid,
            Ending::Rejected => (0, 0),
            // The client gave up on a backend that had stopped working.
            Ending::Interrupted(None) if seen == 0.0 && request.run.is_some_and(is_down) => (0, 0),
            Ending::Served(Some(usage)) => (prompt_of(usage), usage.output),
            // A stream that was cut may have gone on since it last reported.
            Ending::Interrupted(Some(usage)) => (prompt_of(usage), usage.output.max(seen as u64)),
            Ending::Served(None) | Ending::Interrupted(None) => {
                let output = match request.run.filter(|_| !request.streamed) {
                    Some(run) => self.output_by_time(now, request, run),
                    None => seen,
                };
                (request.estimate.prompt as u64, output as u64)
            }
        };
        let ttft = first_token.map(|first| first - request.arrived);
        let cached = match ending {
            Ending::Served(Some(usage)) | Ending::Interrupted(Some(usage)) => usage.cached,
            _ => None,
        };
        let cached = cached.unwrap_or(0).min(prompt);
        Settlement { requests: 1, prompt, cached, output, ttft, ..unpaid }
    }

    /// An estimate, from elapsed time, of the output of a reply that was never seen.
    pub(super) fn output_by_time(&self, now: Seconds, request: &Request, run: Run) -> f64 {
        let shape = request.estimate.shape;
        let steps =
            (now - run.sent) / self.pools[request.pool].backends[run.backend].pacer.step_time();
        let each = shape.output_limit.map_or(steps, |limit| steps.min(limit as f64));
        (each * shape.sequences as f64).ceil()
    }

    fn learn(&mut self, now: Seconds, ticket: Ticket, run: Run, usage: Option<Usage>) {
        let request = &self.requests[ticket.slot];
        let (estimate, entry) = (request.estimate, request.entry);
        let pool = &mut self.pools[request.pool];
        let sequences = estimate.shape.sequences.max(1) as f64;
        let (kept, is_whole) = (request.legs.kept, entry.pause.is_none());
        let counted =
            usage.map(|usage| usage.output as f64).or(run.streamed.map(|_| kept + run.seen));
        let output = counted.unwrap_or(estimate.output);
        if let Some(usage) = usage {
            pool.estimator.learn(&estimate, usage.prompt);
        }
        if counted.is_some() && estimate.shape.sequences > 0 {
            self.accounts.keys[entry.key].mean_output.add(output / sequences);
        }
        if run.streamed.is_none() {
            pool.traffic.add(&run.job);
        }
        pool.traffic.output.add(output / sequences);
        if self.dry_run {
            pool.lengths.add(output / sequences);
            pool.throughput.add(run.streamed.is_none().then_some(&run.job), output - run.seen);
        }
        let output = (output - kept).max(0.0);
        if is_whole && self.last_stall.is_none_or(|stall| stall <= run.sent) {
            pool.traffic.run_time.add(now - run.sent);
            pool.traffic.run_tokens.add((output / sequences).max(1.0));
        }
        let gaps = output / sequences - 1.0;
        let gap = run.streamed.filter(|_| gaps >= 1.0).map(|(first, last)| (last - first) / gaps);
        let objective = pool.objectives[entry.class].inter_token;
        gap.inspect(|&gap| pool.totals[entry.class].stream_ended(gap, objective));
        let backend = pool.backend_at(now, run.backend);
        backend.backoff_until = None;
        backend.pacer.completed(run.in_flight, output);
        // The engine's cache starts to age a prefix only when the request ends.
        backend.prefixes.touch(&request.prefix, run.job.fresh + output);
    }

    /// Undoes a dispatch that the backend did not accept. Returns whether that reopened a cap.
    fn undo_dispatch(&mut self, now: Seconds, ticket: Ticket, run: Run) -> bool {
        self.release(now, ticket, run, -self.requests[ticket.slot].entry.cost, false)
    }

    /// Takes a request off its backend, which `ran` it or turned it down. Returns whether that
    /// reopened a cap.
    pub(super) fn release(
        &mut self,
        now: Seconds,
        ticket: Ticket,
        run: Run,
        extra_cost: f64,
        ran: bool,
    ) -> bool {
        let request = &mut self.requests[ticket.slot];
        request.run = None;
        let (entry, pool) = (request.entry, &mut self.pools[request.pool]);
        let backend = pool.backend_at(now, run.backend);
        backend.running.remove(ticket);
        backend.occupancy.remove(now, entry.class, run.job.load(), request.resumable);
        backend.occupancy.end_prefill(ticket);
        backend.pacer.remove(run.in_flight, ran);
        pool.running -= 1;
        pool.queue.classes[entry.class].correct(now, &entry, extra_cost);
        self.change_accounts(now, &entry, |accounts| {
            accounts.into_iter().for_each(|account| account.end(ticket))
        })
    }

    pub(super) fn dispatch_after_release(
        &mut self,
        now: Seconds,
        id: crate::PoolId,
        reopened: bool,
    ) {
        if reopened {
            self.dispatch_all(now);
        }
        self.dispatch(now, id);
        let pool = &mut self.pools[id];
        if pool.running == 0 {
            pool.queue.classes.iter_mut().for_each(|queue| queue.clear_retries());
        }
    }
}
