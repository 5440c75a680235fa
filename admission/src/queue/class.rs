//! One class's waiters, shared between tenants by weighted cost.
//!
//! Each tenant has a counter that grows by cost / weight with every dispatch, and the lowest
//! counter goes next. The cost is an estimate, corrected when the request ends. A tenant that was
//! idle starts from the counter last served, so idle time earns no credit.
//!
//! Within a tenant each key has its own queue. A key or tenant at its concurrency cap leaves the
//! ranking, so it blocks nobody and costs nothing to skip.
//!
//! Paused requests go before all others, the longest paused first. They take no part of the queue's
//! bounds, since no more can be paused than once ran. The next part of a split request takes
//! none either, but it waits for its tenant's turn.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::drain_rate::DrainRate;
use super::lanes::Lanes;
use super::retries::RetrySchedule;
use super::turn::{Rank, Turn};
use crate::heap::Heap;
use crate::registry::TenantId;
use crate::request::QueueEntry;
use crate::tickets::TicketSet;
use crate::{KeyId, Seconds, Ticket};

/// How many tenants, and waiters of each, are looked at for one that may pass a held request.
const LOOKAHEAD: (usize, usize) = (32, 8);

#[derive(Default)]
pub(crate) struct ClassQueue {
    pub min_share: f64,
    /// Work due to this class under its minimum share.
    pub owed: f64,
    pub count: u64,
    pub bytes: u64,
    pub drain: DrainRate,
    retries: RetrySchedule,
    /// The counter of the tenant last served.
    clock: f64,
    /// One flow per tenant that has used the class.
    flows: Vec<Flow>,
    /// The index of each tenant's flow, by the tenant's slot in the registry.
    flow_of: Vec<Option<u32>>,
    other_key_queues: HashMap<KeyId, KeyQueue>,
    /// Flows with a request that may run, by counter.
    ready: Heap<Rank>,
    ready_work: f64,
    ready_weight: f64,
    /// Flows with new waiters, largest footprint per weight first.
    loads: Heap<f64>,
    lanes: Lanes,
}

#[derive(Default)]
struct Flow {
    tenant: Option<TenantId>,
    weight: f64,
    counter: f64,
    open: bool,
    /// The first key's queue is stored inline. Most tenants have one key, and with thousands of
    /// tenants a decision's cost is mostly cache misses.
    first_key: Option<KeyId>,
    first_key_queue: KeyQueue,
    /// The waiters of its other keys, oldest first.
    other_keys_waiters: TicketSet<Turn>,
    /// The [`footprint`] of all its waiters.
    footprint: f64,
    /// The first waiter of each key that is under its cap, newest first, and those keys' queued
    /// work.
    heads: SmallVec<[Turn; 1]>,
    open_work: f64,
    /// Its present part of the class's `ready_work`.
    counted: f64,
}

#[derive(Default)]
struct KeyQueue {
    tickets: TicketSet<Turn>,
    work: f64,
    open: bool,
}

impl Flow {
    fn newest(&self) -> Option<Turn> {
        self.first_key_queue.tickets.back().max(self.other_keys_waiters.back()).copied()
    }
}

/// How much of the queue a request takes. Its bytes count as prompt tokens; otherwise a padded body
/// could push others out and never be dropped itself.
fn footprint(entry: &QueueEntry) -> f64 {
    if entry.pause.is_some() { 0.0 } else { entry.cost + entry.bytes as f64 / 4.0 }
}

impl ClassQueue {
    /// Follows a reload, during which nothing waits. Counters and reservations stay.
    pub fn reconfigure(&mut self, min_share: f64) {
        self.min_share = min_share;
        self.owed = if min_share > 0.0 { self.owed } else { 0.0 };
        self.other_key_queues.clear();
        self.flows.iter_mut().for_each(|flow| flow.first_key = None);
    }

    pub fn next(&self) -> Option<Ticket> {
        self.flows[self.ready.first()?.1].heads.last().map(|head| head.ticket())
    }

    /// The first waiter that `may_pass` those before it, among a bounded number near the front.
    pub fn next_where(&self, may_pass: impl Fn(Ticket) -> bool) -> Option<Ticket> {
        let (tenants, each) = LOOKAHEAD;
        let mut near = Vec::new();
        for flow in self.ready.ids().take(tenants).map(|at| &self.flows[at]) {
            let line = &flow.first_key_queue;
            let behind = line.tickets.iter().skip(1).take(if line.open { each } else { 0 });
            let turns = flow.heads.iter().rev().take(each).chain(behind);
            near.extend(turns.map(|turn| (turn.rank(flow.counter), turn.ticket())));
        }
        near.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        near.into_iter().map(|(_, ticket)| ticket).find(|&ticket| may_pass(ticket))
    }

    /// The first waiter of each lane among those that `may_run`, in the queue's order.
    pub fn lane_heads(&self, may_run: impl Fn(Ticket) -> bool) -> Vec<Ticket> {
        self.lanes.heads(may_run)
    }

    pub fn ready_work(&self) -> f64 {
        self.ready_work.max(0.0)
    }

    /// `open` says whether the key's cap and the tenant's allow it to run.
    pub fn push(&mut self, now: Seconds, ticket: Ticket, entry: &QueueEntry, open: [bool; 2]) {
        if entry.pause.is_none() {
            self.count += 1;
            self.bytes += entry.bytes;
        }
        let ticket = Turn::of(ticket, entry);
        if let Some(waiters) = self.other_keys_waiters(entry) {
            waiters.insert(ticket);
        }
        let at = self.flow_index(entry);
        self.lanes.insert(at, entry.lane, ticket);
        self.edit(now, entry, footprint(entry), |line, flow_open| {
            line.tickets.insert(ticket);
            line.work += entry.cost;
            [line.open, *flow_open] = open;
        });
    }

    pub fn remove(&mut self, now: Seconds, ticket: Ticket, entry: &QueueEntry) {
        if entry.pause.is_none() {
            self.count -= 1;
            self.bytes -= entry.bytes;
        }
        let ticket = Turn::of(ticket, entry);
        if let Some(waiters) = self.other_keys_waiters(entry) {
            waiters.remove(ticket);
        }
        let at = self.flow_index(entry);
        self.lanes.remove(at, entry.lane, ticket);
        self.edit(now, entry, -footprint(entry), |line, _| {
            line.tickets.remove(ticket);
            line.work -= entry.cost;
        });
    }

    /// Follows a change in whether the entry's key and tenant may run more.
    pub fn set_open(&mut self, now: Seconds, entry: &QueueEntry, open: [bool; 2]) {
        if self.flow(entry).and_then(Flow::newest).is_some() {
            self.edit(now, entry, 0.0, |line, flow_open| [line.open, *flow_open] = open);
        }
    }

    pub fn served(&mut self, now: Seconds, entry: &QueueEntry, waited: bool) {
        let at = self.flow_index(entry);
        let flow = &mut self.flows[at];
        self.clock = self.clock.max(flow.counter);
        // A tenant that stayed in the queue keeps any refund from `correct`; one that was idle
        // starts from the clock.
        flow.counter = if waited { flow.counter } else { self.clock }
            + entry.cost / (entry.weight * entry.portion);
        self.rank(now, at);
        if waited {
            self.drain.dispatched(now, entry.cost);
        }
    }

    /// Corrects a tenant's counter by what a request cost beyond its estimate.
    pub fn correct(&mut self, now: Seconds, entry: &QueueEntry, extra_cost: f64) {
        let at = self.flow_index(entry);
        self.flows[at].counter += extra_cost / (entry.weight * entry.portion);
        self.rank(now, at);
    }

    /// The greatest waiting footprint per weight, and the newest request of the tenant that has it.
    pub fn heaviest(&self) -> Option<(f64, Ticket)> {
        let (negated, at) = self.loads.first()?;
        Some((-negated, self.flows[at].newest()?.ticket()))
    }

    /// The tenant's waiting footprint per weight, were `entry` added.
    pub fn load_with(&self, entry: &QueueEntry) -> f64 {
        (self.flow(entry).map_or(0.0, |flow| flow.footprint) + footprint(entry)) / entry.weight
    }

    /// The work dispatched before a new request of this tenant: its own waiters, and meanwhile the
    /// other tenants' weighted share, up to what they have queued.
    pub fn work_ahead(&self, entry: &QueueEntry) -> f64 {
        let own = self.flow(entry).map_or(0.0, |flow| flow.counted);
        (own * self.ready_weight / entry.weight).min(self.ready_work).max(0.0)
    }

    /// Reserves a time for a refused request to come back, and returns the wait.
    pub fn schedule_retry(
        &mut self,
        now: Seconds,
        entry: &QueueEntry,
        first: Seconds,
        takes: Seconds,
    ) -> Seconds {
        let at = self.flow_index(entry);
        self.retries.book(now, at, entry.weight, first, takes)
    }

    pub fn clear_retries(&mut self) {
        self.retries.clear();
    }

    fn flow(&self, entry: &QueueEntry) -> Option<&Flow> {
        let flow = self.flow_of.get(entry.tenant.slot())?.map(|at| &self.flows[at as usize]);
        flow.filter(|flow| flow.tenant == Some(entry.tenant))
    }

    fn flow_index(&mut self, entry: &QueueEntry) -> usize {
        let slot = entry.tenant.slot();
        if slot >= self.flow_of.len() {
            self.flow_of.resize(slot + 1, None);
        }
        let at = *self.flow_of[slot].get_or_insert_with(|| {
            self.flows.push(Flow::default());
            self.flows.len() as u32 - 1
        }) as usize;
        let flow = &mut self.flows[at];
        if flow.tenant != Some(entry.tenant) {
            // The flow is new, or a reload has given a removed tenant's slot to this one.
            *flow = Flow { tenant: Some(entry.tenant), ..Flow::default() };
        }
        flow.weight = entry.weight;
        flow.first_key.get_or_insert(entry.key);
        at
    }

    /// The flow's list of waiters for the entry's key, unless that is its first key.
    fn other_keys_waiters(&mut self, entry: &QueueEntry) -> Option<&mut TicketSet<Turn>> {
        let at = self.flow_index(entry);
        let flow = &mut self.flows[at];
        (flow.first_key != Some(entry.key)).then_some(&mut flow.other_keys_waiters)
    }

    /// Changes a key's queue and whether its tenant is under its cap, then updates every index.
    fn edit(
        &mut self,
        now: Seconds,
        entry: &QueueEntry,
        added_footprint: f64,
        change: impl FnOnce(&mut KeyQueue, &mut bool),
    ) {
        let at = self.flow_index(entry);
        let flow = &mut self.flows[at];
        let line = match flow.first_key == Some(entry.key) {
            true => &mut flow.first_key_queue,
            false => self.other_key_queues.entry(entry.key).or_default(),
        };
        let offer = |line: &KeyQueue| {
            line.tickets.front().filter(|_| line.open).map(|&head| (head, line.work))
        };
        let before = offer(line);
        change(line, &mut flow.open);
        let after = offer(line);
        if before.map(|offer| offer.0) != after.map(|offer| offer.0) {
            let place = |heads: &[Turn], head| heads.partition_point(|&other| other > head);
            before.inspect(|&(head, _)| _ = flow.heads.remove(place(&flow.heads, head)));
            after.inspect(|&(head, _)| flow.heads.insert(place(&flow.heads, head), head));
        }
        flow.footprint += added_footprint;
        flow.open_work += after.map_or(0.0, |offer| offer.1) - before.map_or(0.0, |offer| offer.1);
        let may_be_dropped = matches!(flow.newest(), Some(Turn::New(_)));
        self.loads.set(at, may_be_dropped.then(|| -flow.footprint / flow.weight));
        self.rank(now, at);
    }

    fn rank(&mut self, now: Seconds, at: usize) {
        let flow = &mut self.flows[at];
        let head = flow.heads.last().filter(|_| flow.open);
        match (self.ready.contains(at), head.is_some()) {
            (false, false) => return,
            (false, true) => {
                flow.counter = flow.counter.max(self.clock);
                self.ready_weight += flow.weight;
            }
            (true, false) => self.ready_weight -= flow.weight,
            (true, true) => {}
        }
        let counted = if head.is_some() { flow.open_work } else { 0.0 };
        self.ready_work += counted - std::mem::replace(&mut flow.counted, counted);
        self.ready.set(at, head.map(|head| head.rank(flow.counter)));
        self.lanes.rank(at, head.map(|_| flow.counter));
        let backlogged = self.ready.first().is_some();
        if !backlogged {
            // Resets the sums, which gather rounding errors.
            (self.ready_work, self.ready_weight) = (0.0, 0.0);
        }
        self.drain.set_backlogged(now, backlogged);
    }
}
