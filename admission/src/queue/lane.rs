//! One class's waiters, shared between tenants by weighted cost.
//!
//! Each tenant has a counter that grows by cost / weight with every dispatch, and the lowest
//! counter goes next. The cost is an estimate, corrected when the request ends. A tenant that
//! returns is lifted to the counter last served, so idle time earns nothing.
//!
//! Within a tenant each key has its own line. A key or tenant at its concurrency cap is taken
//! out of the ranking whole, so it blocks nobody and costs nothing to skip.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::drain::Drain;
use super::returns::Returns;
use crate::heap::Heap;
use crate::request::Claim;
use crate::tickets::Tickets;
use crate::{KeyId, Seconds, Ticket};

#[derive(Default)]
pub(crate) struct Lane {
    pub min_share: f64,
    /// Work due to this class under its minimum share.
    pub owed: f64,
    pub count: u64,
    pub bytes: u64,
    pub drain: Drain,
    returns: Returns,
    /// The counter of the tenant last served.
    clock: f64,
    /// One flow per tenant and one line per key that has used the lane since the last reload.
    flows: Vec<Flow>,
    /// By the tenant's slot, which only a reload gives to another. That also makes new lanes.
    flow_of: Vec<Option<u32>>,
    later_lines: HashMap<KeyId, Line>,
    /// Flows with a request that may run, by counter.
    ready: Heap<(f64, u64)>,
    ready_work: f64,
    ready_weight: f64,
    /// Flows with waiters, by waiting heft per weight, negated.
    loads: Heap<f64>,
}

#[derive(Default)]
struct Flow {
    weight: f64,
    counter: f64,
    open: bool,
    /// The first key's line is kept here. Many tenants have no other, and among thousands of
    /// them a decision costs as much as the places in memory that it visits.
    first_key: Option<KeyId>,
    first_line: Line,
    /// The waiters of its other keys, oldest first.
    later_waiters: Tickets,
    /// The [`heft`] of all its waiters.
    heft: f64,
    /// The first waiter of each line that is open, newest first, and those lines' cost.
    heads: SmallVec<[Ticket; 1]>,
    open_work: f64,
    /// What it now adds to the lane's `ready_work`.
    counted: f64,
}

#[derive(Default)]
struct Line {
    tickets: Tickets,
    work: f64,
    open: bool,
}

impl Flow {
    fn newest(&self) -> Option<Ticket> {
        self.first_line.tickets.back().max(self.later_waiters.back()).copied()
    }
}

/// How much of the queue a request takes. Its bytes count as if they were prompt, or a padded
/// body could push others out and never be the one to go.
fn heft(claim: &Claim) -> f64 {
    claim.cost + claim.bytes as f64 / 4.0
}

impl Lane {
    pub fn new(min_share: f64) -> Self {
        Self { min_share, ..Self::default() }
    }

    pub fn next(&self) -> Option<Ticket> {
        self.flows[self.ready.first()?.1].heads.last().copied()
    }

    pub fn ready_work(&self) -> f64 {
        self.ready_work.max(0.0)
    }

    /// `open` says whether the key's cap and the tenant's allow it to run.
    pub fn push(&mut self, now: Seconds, ticket: Ticket, claim: &Claim, open: [bool; 2]) {
        self.count += 1;
        self.bytes += claim.bytes;
        if let Some(waiters) = self.later_waiters(claim) {
            waiters.insert(ticket);
        }
        self.edit(now, claim, heft(claim), |line, flow_open| {
            line.tickets.insert(ticket);
            line.work += claim.cost;
            [line.open, *flow_open] = open;
        });
    }

    pub fn remove(&mut self, now: Seconds, ticket: Ticket, claim: &Claim) {
        self.count -= 1;
        self.bytes -= claim.bytes;
        if let Some(waiters) = self.later_waiters(claim) {
            waiters.remove(ticket);
        }
        self.edit(now, claim, -heft(claim), |line, _| {
            line.tickets.remove(ticket);
            line.work -= claim.cost;
        });
    }

    /// Follows a change in whether the claim's key and tenant may run more.
    pub fn set_open(&mut self, now: Seconds, claim: &Claim, open: [bool; 2]) {
        if self.flow(claim).and_then(Flow::newest).is_some() {
            self.edit(now, claim, 0.0, |line, flow_open| [line.open, *flow_open] = open);
        }
    }

    pub fn served(&mut self, now: Seconds, claim: &Claim, waited: bool) {
        let at = self.flow_index(claim);
        let flow = &mut self.flows[at];
        self.clock = self.clock.max(flow.counter);
        // A tenant that stayed in the queue keeps what a correction gave back to it.
        flow.counter = if waited { flow.counter } else { self.clock }
            + claim.cost / (claim.weight * claim.portion);
        self.rank(now, at);
        if waited {
            self.drain.dispatched(now, claim.cost);
        }
    }

    /// Corrects a tenant's counter by what a request cost beyond its estimate.
    pub fn correct(&mut self, now: Seconds, claim: &Claim, extra_cost: f64) {
        let at = self.flow_index(claim);
        self.flows[at].counter += extra_cost / (claim.weight * claim.portion);
        self.rank(now, at);
    }

    /// The greatest waiting heft per weight, and the newest request of the tenant that has it.
    pub fn heaviest(&self) -> Option<(f64, Ticket)> {
        let (negated, at) = self.loads.first()?;
        Some((-negated, self.flows[at].newest()?))
    }

    /// The tenant's waiting heft per weight, were `claim` added.
    pub fn load_with(&self, claim: &Claim) -> f64 {
        (self.flow(claim).map_or(0.0, |flow| flow.heft) + heft(claim)) / claim.weight
    }

    /// While a tenant's own waiters are served, the others get their weights' worth, or all
    /// that they have queued if that is less.
    pub fn work_ahead(&self, claim: &Claim) -> f64 {
        let own = self.flow(claim).map_or(0.0, |flow| flow.counted);
        (own * self.ready_weight / claim.weight).min(self.ready_work).max(0.0)
    }

    /// Books a time at which a refused request should come back.
    pub fn book_return(
        &mut self,
        now: Seconds,
        claim: &Claim,
        first: Seconds,
        takes: Seconds,
    ) -> Seconds {
        let at = self.flow_index(claim);
        self.returns.book(now, at, claim.weight, first, takes)
    }

    pub fn cancel_returns(&mut self) {
        self.returns.clear();
    }

    fn flow(&self, claim: &Claim) -> Option<&Flow> {
        self.flow_of.get(claim.tenant.slot())?.map(|at| &self.flows[at as usize])
    }

    fn flow_index(&mut self, claim: &Claim) -> usize {
        let slot = claim.tenant.slot();
        if slot >= self.flow_of.len() {
            self.flow_of.resize(slot + 1, None);
        }
        *self.flow_of[slot].get_or_insert_with(|| {
            self.flows.push(Flow {
                weight: claim.weight,
                first_key: Some(claim.key),
                ..Flow::default()
            });
            self.flows.len() as u32 - 1
        }) as usize
    }

    /// Where the flow lists the claim's waiter, unless that is in its first line.
    fn later_waiters(&mut self, claim: &Claim) -> Option<&mut Tickets> {
        let at = self.flow_index(claim);
        let flow = &mut self.flows[at];
        (flow.first_key != Some(claim.key)).then_some(&mut flow.later_waiters)
    }

    /// Changes a line and whether its flow is open, and brings every index up to date.
    fn edit(
        &mut self,
        now: Seconds,
        claim: &Claim,
        more_heft: f64,
        change: impl FnOnce(&mut Line, &mut bool),
    ) {
        let at = self.flow_index(claim);
        let flow = &mut self.flows[at];
        let line = match flow.first_key == Some(claim.key) {
            true => &mut flow.first_line,
            false => self.later_lines.entry(claim.key).or_default(),
        };
        let offer =
            |line: &Line| line.tickets.front().filter(|_| line.open).map(|&head| (head, line.work));
        let before = offer(line);
        change(line, &mut flow.open);
        let after = offer(line);
        if before.map(|offer| offer.0) != after.map(|offer| offer.0) {
            let place = |heads: &[Ticket], head| heads.partition_point(|&other| other > head);
            before.inspect(|&(head, _)| _ = flow.heads.remove(place(&flow.heads, head)));
            after.inspect(|&(head, _)| flow.heads.insert(place(&flow.heads, head), head));
        }
        flow.heft += more_heft;
        flow.open_work += after.map_or(0.0, |offer| offer.1) - before.map_or(0.0, |offer| offer.1);
        self.loads.set(at, flow.newest().map(|_| -flow.heft / flow.weight));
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
        self.ready.set(at, head.map(|head| (flow.counter, head.serial)));
        let backlogged = self.ready.first().is_some();
        if !backlogged {
            // Sheds the rounding errors that the sums have gathered.
            (self.ready_work, self.ready_weight) = (0.0, 0.0);
        }
        self.drain.set_backlogged(now, backlogged);
    }
}
