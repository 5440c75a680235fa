//! The queue as it would be under enforcement, for a dry run's predictions.
//!
//! In a dry run the engines get everything, so their real load says little about who would have waited. This
//! plays the same arrivals against slots and caps, with each request's time taken from the learned costs. What
//! it refuses takes no room from those that follow. Each verdict is given on arrival, from the work ahead.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::registry::TenantId;
use crate::{KeyId, PoolId, Reason, Seconds, Ticket};

/// The load of each class is averaged over this long.
const LOAD_MEMORY: Seconds = 10.0;
/// Each decision reads a whole queue, so a longer one is not modelled.
const MAX_WAITERS: usize = 2048;

/// A request, and its pool as that is known when it arrives.
#[derive(Clone, Copy)]
pub(crate) struct Entrant {
    pub ticket: Ticket,
    pub pool: PoolId,
    pub key: KeyId,
    pub tenant: TenantId,
    pub weight: f64,
    pub class: usize,
    pub min_share: f64,
    pub is_preemptible: bool,
    /// The key's and the tenant's.
    pub caps: [Option<u32>; 2],
    /// The longest that it may wait.
    pub patience: Seconds,
    /// The same behind other waiters, once its class has been refused and its queue has not emptied since.
    pub standing: Seconds,
    /// How long it runs on an idle pool, and on a full one.
    pub alone: Seconds,
    pub crowded: Seconds,
    pub slots: usize,
    pub max_queue: usize,
    pub bytes: u64,
    pub max_queue_bytes: u64,
}

pub(crate) enum Fate {
    Runs,
    Waits,
    Unknown,
    /// With the index of the cap that is to blame, if one is.
    Refused(Reason, Option<usize>),
}

#[derive(Default)]
struct PoolState {
    running: usize,
    /// In order of arrival. Bounded by [`MAX_WAITERS`] and the slots.
    waiting: Vec<Entrant>,
    /// The work that each class and tenant has been given while others waited, over its weight.
    counters: HashMap<(usize, TenantId), f64>,
    /// The classes that have been refused, and have had waiters ever since.
    shedding: BTreeSet<usize>,
    /// By class: the slots that it has lately used, and when that was last worked out.
    loads: Vec<(f64, Seconds)>,
}

#[derive(Default)]
pub(crate) struct Rehearsal {
    pools: HashMap<PoolId, PoolState>,
    /// By the bits of the time at which each ends, which sort as that does, and a serial number.
    running: BTreeMap<(u64, u64), Entrant>,
    serial: u64,
    by_key: HashMap<KeyId, u32>,
    by_tenant: HashMap<TenantId, u32>,
}

impl Rehearsal {
    pub fn arrive(&mut self, now: Seconds, entrant: Entrant) -> Fate {
        self.advance(now);
        let full_cap = self.full_cap(&entrant);
        let has_slot = self.pools.entry(entrant.pool).or_default().running < entrant.slots;
        if full_cap.is_none() && (has_slot || self.preempt(now, &entrant)) {
            self.admit(now, &entrant);
            self.start(now, entrant);
            return Fate::Runs;
        }
        let waiting = &self.pools[&entrant.pool].waiting;
        let own = waiting.iter().filter(|it| it.tenant == entrant.tenant).count();
        if let Some(cap) = full_cap
            && (self.wait_for_cap(now, &entrant, cap) > entrant.patience
                || own >= entrant.max_queue.div_ceil(2))
        {
            return Fate::Refused(Reason::Concurrency, Some(cap));
        }
        // In a full queue, the lowest class and the tenant with the most waiters make way.
        let is_ahead =
            |it: &&Entrant| it.class < entrant.class || (it.class == entrant.class && own > 0);
        let (ahead, bytes) = waiting
            .iter()
            .filter(is_ahead)
            .fold((0, entrant.bytes), |(count, bytes), it| (count + 1, bytes + it.bytes));
        if ahead >= entrant.max_queue
            || bytes > entrant.max_queue_bytes
            || waiting.len() >= 2 * entrant.max_queue
        {
            return Fate::Refused(Reason::QueueFull, None);
        }
        if waiting.len() >= MAX_WAITERS {
            return Fate::Unknown;
        }
        let has_queue = waiting.iter().any(|it| it.class == entrant.class);
        let is_shedding = has_queue && self.pools[&entrant.pool].shedding.contains(&entrant.class);
        let patience =
            if is_shedding { entrant.standing.min(entrant.patience) } else { entrant.patience };
        let is_late = !has_slot && self.wait_for_slot(now, &entrant) > patience;
        let shedding = &mut self.pools.entry(entrant.pool).or_default().shedding;
        if !is_late && !has_queue {
            shedding.remove(&entrant.class);
        }
        if is_late {
            shedding.insert(entrant.class);
            return Fate::Refused(
                if entrant.patience > 0.0 { Reason::Overloaded } else { Reason::QueueTimeout },
                None,
            );
        }
        self.admit(now, &entrant);
        self.pools.entry(entrant.pool).or_default().waiting.push(entrant);
        Fate::Waits
    }

    /// Takes out a request that its backend turned down at once.
    pub fn withdraw(&mut self, now: Seconds, pool: PoolId, ticket: Ticket) {
        self.advance(now);
        self.pools.entry(pool).or_default().waiting.retain(|it| it.ticket != ticket);
        if let Some((&place, _)) = self.running.iter().find(|(_, it)| it.ticket == ticket) {
            self.end_and_refill(now, place);
        }
    }

    fn full_cap(&self, entrant: &Entrant) -> Option<usize> {
        let running = [self.by_key.get(&entrant.key), self.by_tenant.get(&entrant.tenant)];
        (0..2).find(|&at| {
            entrant.caps[at].is_some_and(|cap| running[at].copied().unwrap_or(0) >= cap)
        })
    }

    /// How long until the first running request that is `wanted` ends.
    fn next_end(&self, now: Seconds, wanted: impl Fn(&Entrant) -> bool) -> Seconds {
        self.running
            .iter()
            .find(|(_, it)| wanted(it))
            .map_or(0.0, |((end, _), _)| f64::from_bits(*end) - now)
    }

    fn wait_for_cap(&self, now: Seconds, entrant: &Entrant, cap: usize) -> Seconds {
        let shares_it = |it: &Entrant| {
            if cap == 0 { it.key == entrant.key } else { it.tenant == entrant.tenant }
        };
        let ahead = self.pools.values().flat_map(|pool| &pool.waiting).filter(|it| shares_it(it));
        let work: Seconds = ahead.map(|it| self.duration(it)).sum();
        self.next_end(now, shares_it) + work / f64::from(entrant.caps[cap].unwrap_or(1))
    }

    /// Higher classes go first. Within its class, the other tenants get their weighted share while its own
    /// tenant's waiters are served.
    fn wait_for_slot(&self, now: Seconds, entrant: &Entrant) -> Seconds {
        let (pool, slots) = (&self.pools[&entrant.pool], entrant.slots as f64);
        let (mut higher, mut by_tenant) = (0.0, HashMap::<TenantId, (Seconds, f64)>::default());
        for waiter in pool
            .waiting
            .iter()
            .filter(|it| it.class <= entrant.class && self.full_cap(it).is_none())
        {
            match waiter.class < entrant.class {
                true => higher += waiter.crowded,
                false => {
                    by_tenant.entry(waiter.tenant).or_insert((0.0, waiter.weight)).0 +=
                        waiter.crowded
                }
            }
        }
        let own = by_tenant.get(&entrant.tenant).map_or(0.0, |it| it.0) / entrant.weight;
        let peers: Seconds = by_tenant.values().map(|(work, weight)| work.min(own * weight)).sum();
        let first = slots * self.next_end(now, |it| it.pool == entrant.pool);
        let taken: f64 = pool.loads.iter().take(entrant.class).map(|&load| faded(load, now)).sum();
        let in_turn = (first + higher + peers) / (slots - taken).max(f64::EPSILON);
        in_turn.min((first + peers + entrant.crowded) / (entrant.min_share * slots))
    }

    /// Frees a slot of the lowest preemptible class below the entrant's, if there is one.
    fn preempt(&mut self, now: Seconds, entrant: &Entrant) -> bool {
        let gives_way =
            |it: &Entrant| it.pool == entrant.pool && it.is_preemptible && it.class > entrant.class;
        let victim =
            self.running.iter().filter(|(_, it)| gives_way(it)).max_by_key(|(_, it)| it.class);
        let Some((&place, &victim)) = victim else { return false };
        self.end(place);
        let left = ((f64::from_bits(place.0) - now) / victim.crowded).min(1.0);
        let rest = Entrant { alone: victim.alone * left, crowded: victim.crowded * left, ..victim };
        self.pools.entry(victim.pool).or_default().waiting.insert(0, rest);
        true
    }

    fn admit(&mut self, now: Seconds, entrant: &Entrant) {
        let loads = &mut self.pools.entry(entrant.pool).or_default().loads;
        loads.resize(loads.len().max(entrant.class + 1), (0.0, now));
        loads[entrant.class] =
            (faded(loads[entrant.class], now) + entrant.crowded / LOAD_MEMORY, now);
    }

    /// At the pool's present load.
    fn duration(&self, entrant: &Entrant) -> Seconds {
        let others = self.pools.get(&entrant.pool).map_or(0, |pool| pool.running);
        let fullness = if others + 1 >= entrant.slots {
            1.0
        } else {
            others as f64 / (entrant.slots - 1) as f64
        };
        entrant.alone + (entrant.crowded - entrant.alone) * fullness
    }

    fn start(&mut self, now: Seconds, entrant: Entrant) {
        self.serial += 1;
        self.running
            .insert(((now + self.duration(&entrant)).max(0.0).to_bits(), self.serial), entrant);
        self.pools.entry(entrant.pool).or_default().running += 1;
        *self.by_key.entry(entrant.key).or_default() += 1;
        *self.by_tenant.entry(entrant.tenant).or_default() += 1;
    }

    fn end(&mut self, place: (u64, u64)) {
        let Some(entrant) = self.running.remove(&place) else { return };
        self.pools.entry(entrant.pool).or_default().running -= 1;
        count_down(&mut self.by_key, entrant.key);
        count_down(&mut self.by_tenant, entrant.tenant);
    }

    fn end_and_refill(&mut self, now: Seconds, place: (u64, u64)) {
        self.end(place);
        while let Some(next) = self.take_next() {
            self.start(now, next);
        }
    }

    /// Ends what has run its time, and starts waiters in the room that this leaves.
    fn advance(&mut self, now: Seconds) {
        while let Some(&place) = self.running.keys().next().filter(|it| f64::from_bits(it.0) <= now)
        {
            self.end_and_refill(f64::from_bits(place.0), place);
        }
        self.pools.retain(|_, pool| pool.running > 0 || !pool.waiting.is_empty());
    }

    /// Takes from some pool's queue the waiter whose turn it is.
    fn take_next(&mut self) -> Option<Entrant> {
        let (id, at) = self.pools.iter().find_map(|(&id, pool)| {
            let least = pool.counters.values().copied().reduce(f64::min).unwrap_or(0.0);
            let rank = |it: &Entrant| {
                (it.class, pool.counters.get(&(it.class, it.tenant)).copied().unwrap_or(least))
            };
            let may_run = |(_, it): &(usize, &Entrant)| {
                pool.running < it.slots && self.full_cap(it).is_none()
            };
            let ranked =
                pool.waiting.iter().enumerate().filter(may_run).map(|(at, it)| (rank(it), at));
            Some((id, ranked.min_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?.1))
        })?;
        let PoolState { waiting, counters, .. } = self.pools.get_mut(&id)?;
        let (next, least) =
            (waiting.remove(at), counters.values().copied().reduce(f64::min).unwrap_or(0.0));
        let flow = (next.class, next.tenant);
        *counters.entry(flow).or_insert(least) += next.crowded / next.weight;
        if waiting.iter().all(|it| (it.class, it.tenant) != flow) {
            counters.remove(&flow);
        }
        Some(next)
    }
}

fn faded((load, at): (f64, Seconds), now: Seconds) -> f64 {
    load * ((at - now).min(0.0) / LOAD_MEMORY).exp()
}

fn count_down<K: Eq + std::hash::Hash>(counts: &mut HashMap<K, u32>, key: K) {
    if let Some(count) = counts.remove(&key).filter(|&count| count > 1) {
        counts.insert(key, count - 1);
    }
}
