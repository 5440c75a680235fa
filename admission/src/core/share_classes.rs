//! Priority across gateways. Each says what its classes run on every backend, and asks the others
//! to make room for waiters that it cannot make room for itself.

use anteroom_config::Class;
use foldhash::{HashMap, HashSet};

use super::Admission;
use crate::backend::Backend;
use crate::pool::Pool;
use crate::{Bottleneck, PeerClass, PoolId, PoolSummary, Seconds};

impl Admission {
    /// For [`PoolSummary::classes`].
    pub(super) fn summarize_classes(
        &self,
        now: Seconds,
        id: PoolId,
    ) -> Vec<(String, Vec<(String, PeerClass)>)> {
        let pool = &self.pools[id];
        if !pool.roles.iter().any(|role| role.yields) {
            return Vec::new();
        }
        let mut asked = self.room_to_ask_for(id);
        let lacks_slots =
            matches!(pool.bottleneck, Some(Bottleneck::Slots | Bottleneck::EngineQueue));
        let of_backend = |(at, backend): (_, &Backend)| {
            let of_class = |(class, Class { name, .. }): (usize, &Class)| {
                let waiting = asked.remove(&(at, class)).unwrap_or_default();
                let is_stuck = (lacks_slots && waiting[0] > 0.0) || self.is_stuck(backend, class);
                let figures =
                    PeerClass { waiting, is_stuck, ..backend.occupancy.summarize(now, class) };
                (figures != PeerClass::default()).then(|| (name.clone(), figures))
            };
            let classes: Vec<_> = self.classes.iter().enumerate().filter_map(of_class).collect();
            (!classes.is_empty()).then(|| (backend.name.clone(), classes))
        };
        pool.backends.listed().filter_map(of_backend).collect()
    }

    /// Deals the pool's waiters out to the backends on which other gateways run lower work.
    /// Returns their sequences and tokens, by backend and class.
    fn room_to_ask_for(&self, id: PoolId) -> HashMap<(crate::BackendId, usize), [f32; 2]> {
        let pool = &self.pools[id];
        let with_lower_work = |class: usize| {
            let lower =
                || (class + 1..pool.roles.len()).filter(|&at| pool.roles[at].is_preemptible);
            let has_any =
                |backend: &Backend| lower().any(|at| backend.occupancy.peers(at).running[0] > 0.0);
            pool.usable()
                .filter(|(_, backend)| has_any(backend))
                .map(|(id, _)| id)
                .collect::<Vec<_>>()
        };
        let mut turns: Vec<_> =
            (0..pool.roles.len()).map(|class| with_lower_work(class).into_iter().cycle()).collect();
        let mut asked = HashMap::<_, [f32; 2]>::default();
        for (ticket, is_held) in self.waiters() {
            let request = &self.requests[ticket.slot];
            if request.pool == id
                && !is_held
                && let Some(backend) = turns[request.entry.class].next()
            {
                let sum = asked.entry((backend, request.entry.class)).or_default();
                *sum = [
                    sum[0] + 1.0,
                    sum[1] + pool.job(backend, request).load().tokens.round() as f32,
                ];
            }
        }
        asked
    }

    /// For [`PoolSummary::avoided`].
    pub(super) fn avoided_backends(&self, now: Seconds, id: PoolId) -> Vec<String> {
        let pool = &self.pools[id];
        let avoided = pool.backends.listed().filter(|&(id, backend)| {
            pool.set_aside == Some(id) || backend.occupancy.has_long_prefill(now)
        });
        avoided.map(|(_, backend)| backend.name.clone()).collect()
    }
}

impl Pool {
    /// Takes in what the `others` have said of their classes.
    pub(super) fn apply_peer_classes(
        &mut self,
        now: Seconds,
        classes: &[Class],
        others: &[&PoolSummary],
    ) {
        let mut sums = HashMap::<(&str, &str), PeerClass>::default();
        for (backend, by_class) in others.iter().flat_map(|summary| &summary.classes) {
            for (class, figures) in by_class {
                sums.entry((backend, class)).or_default().add(figures);
            }
        }
        let avoided: HashSet<&String> =
            others.iter().flat_map(|summary| &summary.avoided).collect();
        for Backend { name, occupancy, .. } in self.backends.all_mut() {
            occupancy.is_avoided_by_peers = avoided.contains(name);
            for (at, class) in classes.iter().enumerate() {
                let sum = sums.get(&(name.as_str(), class.name.as_str()));
                occupancy.set_peers(now, at, sum.copied().unwrap_or_default());
            }
            if occupancy.waiting_above(classes.len()).sequences > 0.0 {
                occupancy.note_shortage(now);
            }
        }
    }
}
