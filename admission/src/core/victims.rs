//! Which running requests may be cut, and in what order.

use super::Admission;
use crate::backend::Backend;
use crate::estimate::cost;
use crate::pacing::InFlightId;
use crate::pool::Pool;
use crate::priority::POLICY;
use crate::request::{Request, Run};
use crate::{BackendId, Seconds, Ticket};

/// The most bisections in one choice of victims, which bounds the time that it takes.
const SEARCHES: usize = 4;

/// The requests that one backend could be relieved of.
#[derive(Default)]
pub(super) struct Victims {
    /// First those that have been revoked and are about to leave, then the `candidates`.
    ids: Vec<InFlightId>,
    /// Best first, each with what cutting it loses.
    candidates: Vec<(Ticket, f64)>,
}

impl Victims {
    pub fn leaving(&self) -> &[InFlightId] {
        &self.ids[..self.ids.len() - self.candidates.len()]
    }

    pub fn all(&self) -> &[InFlightId] {
        &self.ids
    }

    pub fn each(&self) -> impl Iterator<Item = (Ticket, InFlightId)> + Clone {
        let ids = self.ids[self.leaving().len()..].iter().copied();
        self.candidates.iter().map(|candidate| candidate.0).zip(ids)
    }

    /// The cheapest candidates whose removal `is_enough`, or all if none is, and their loss.
    pub fn fewest(&self, is_enough: impl Fn(&[InFlightId]) -> bool) -> (Vec<Ticket>, f64) {
        if is_enough(self.leaving()) {
            return Default::default();
        }
        let leaving = self.leaving().len();
        let ends: Vec<usize> = (leaving..self.ids.len()).collect();
        let (mut end, mut needed, mut chosen) = (self.ids.len(), Vec::new(), Vec::new());
        // The last of the shortest run that is enough is needed. If it is large, it can make the
        // smaller ones before it needless, so the search is repeated among those.
        for _ in 0..SEARCHES {
            let falls_short = |&end: &usize| !is_enough(&[&self.ids[..end], &needed].concat());
            end = leaving + ends[..end - leaving].partition_point(falls_short);
            if end == leaving {
                break;
            }
            end -= 1;
            needed.push(self.ids[end]);
            chosen.push(self.candidates[end - leaving]);
        }
        chosen.extend(self.candidates[..end - leaving].iter().rev());
        (chosen.iter().map(|it| it.0).collect(), chosen.iter().map(|it| it.1).sum())
    }
}

impl Admission {
    /// The backend's victims in `from_class` and below: the lowest class first, and within a class
    /// those that lose the least for each sequence freed.
    ///
    /// If it `spreads_cuts`, each earlier cut makes a victim dearer. Requests that take turns within
    /// a class do without that: the small ones then keep swapping, which is cheap, and the large ones
    /// complete.
    pub(super) fn victims(
        &self,
        now: Seconds,
        pool: &Pool,
        id: BackendId,
        from_class: usize,
        spreads_cuts: bool,
    ) -> Victims {
        let (mut victims, mut candidates) = (Victims::default(), Vec::new());
        for (ticket, request, run) in self.preemptible(pool, &pool.backends[id], from_class) {
            if run.revoked_at.is_some_and(|at| now < at + POLICY.answer_time) {
                victims.ids.push(run.in_flight);
            } else if request.may_be_cut(run) {
                let cuts = if spreads_cuts { f64::from(request.legs.preemptions) } else { 0.0 };
                let loss = (self.lost_work(now, request, run) + 1.0) * (1.0 + cuts).powi(2);
                let rank = (request.entry.class, loss / run.job.sequences);
                candidates.push((rank, ticket, run.in_flight, loss));
            }
        }
        candidates.sort_by(|(a, older, ..), (b, newer, ..)| {
            b.0.cmp(&a.0).then(a.1.total_cmp(&b.1)).then(newer.cmp(older))
        });
        for (_, ticket, id, loss) in candidates {
            victims.ids.push(id);
            victims.candidates.push((ticket, loss));
        }
        victims
    }

    /// The backend's requests of preemptible classes, from `from_class` down.
    fn preemptible<'a>(
        &'a self,
        pool: &'a Pool,
        backend: &'a Backend,
        from_class: usize,
    ) -> impl Iterator<Item = (Ticket, &'a Request, &'a Run)> {
        let counts = move |class: usize| class >= from_class && pool.roles[class].is_preemptible;
        let has_any = (0..pool.roles.len())
            .any(|class| counts(class) && backend.occupancy.own_sequences(class) > 0.0);
        let running = (has_any && !self.dry_run).then(|| self.running_on(backend));
        running.into_iter().flatten().filter(move |(_, request, _)| counts(request.entry.class))
    }

    pub(super) fn running_on<'a>(
        &'a self,
        backend: &'a Backend,
    ) -> impl Iterator<Item = (Ticket, &'a Request, &'a Run)> {
        backend.running.iter().filter_map(|&ticket| {
            let request = &self.requests[ticket.slot];
            Some((ticket, request, request.run.as_ref()?))
        })
    }

    /// The work that would have to be done again if the leg were cut now.
    fn lost_work(&self, now: Seconds, request: &Request, run: &Run) -> f64 {
        let pacer = &self.pools[request.pool].backends[run.backend].pacer;
        let prompt = run.job.prompt();
        if run.streamed.is_some() {
            return prompt + run.seen;
        }
        let left = pacer.prefill_left(run.in_flight);
        match left > 0.0 {
            true => prompt * (1.0 - left / pacer.prefill_wait(&run.job)),
            false if pacer.is_stuck(run.in_flight) && request.streamed => 0.0,
            false => cost(prompt, 0.0, self.output_by_time(now, request, *run)),
        }
    }

    /// Whether a request of this class seems to wait in the backend's own queue.
    pub(super) fn is_stuck(&self, backend: &Backend, class: usize) -> bool {
        backend.occupancy.own_sequences(class) > 0.0
            && self.running_on(backend).any(|(_, request, run)| {
                request.entry.class == class && backend.pacer.is_stuck(run.in_flight)
            })
    }

    /// Whether a request of a class above `class` has been sent and is not known to have started.
    pub(super) fn has_unstarted_above(&self, backend: &Backend, class: usize) -> bool {
        self.running_on(backend).any(|(_, request, run)| {
            request.entry.class < class && !backend.pacer.is_started(run.in_flight)
        })
    }

    /// Whether, on any gateway, lower work could give way to one more waiter of this class.
    pub(super) fn can_displace(&self, pool: &Pool, class: usize) -> bool {
        let lower = || (class + 1..pool.roles.len()).filter(|&at| pool.roles[at].is_preemptible);
        let ahead: u64 = pool.queue.classes[..=class].iter().map(|queue| queue.count).sum();
        let on_each = pool.usable().map(|(_, backend)| {
            let own = self.preemptible(pool, backend, class + 1);
            let own =
                own.filter(|(_, request, run)| run.revoked_at.is_some() || request.may_be_cut(run));
            let peers: f32 = lower().map(|at| backend.occupancy.peers(at).resumable).sum();
            own.count() as u64 + peers as u64
        });
        let mut sums = on_each.scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        lower().next().is_some() && sums.any(|sum| sum > ahead)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn victims_are_found_in_few_trials_and_a_large_one_spares_the_small() {
        let candidates = (0..1000).map(|slot| (Ticket { serial: 0, slot }, 1.0)).collect();
        let (victims, trials) = (Victims { ids: (0..1000).collect(), candidates }, Cell::new(0));
        let (chosen, _) = victims.fewest(|ids| {
            trials.set(trials.get() + 1);
            ids.len() >= 600
        });
        assert!(chosen.len() == 600 && trials.get() < 50);
        let (chosen, _) = victims.fewest(|ids| ids.contains(&700) && ids.len() >= 2);
        assert_eq!(chosen.iter().map(|ticket| ticket.slot).collect::<Vec<_>>(), [700, 0]);
    }
}
