//! An index of one class's waiters by *lane*: those that need the same backends. It finds each lane's first
//! waiter without reading the queue. It has at most one entry of each kind for a waiter.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use ordered_float::OrderedFloat;

use super::turn::Turn;
use crate::backend::ModelId;
use crate::tickets::TicketSet;
use crate::{Reach, Ticket};

/// A hash of what decides a request's backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct LaneId(u64);

impl LaneId {
    pub fn of(model: Option<ModelId>, reach: &Reach) -> Self {
        Self(FixedState::default().hash_one((model, reach)))
    }
}

type Place = (OrderedFloat<f64>, u64);

fn place(turn: Turn, counter: f64) -> Place {
    let (counter, serial) = turn.rank(counter);
    (OrderedFloat(counter), serial)
}

/// One flow's waiters in one lane.
struct Line {
    lane: LaneId,
    turns: TicketSet<Turn>,
    /// Its first waiter's, while it is in its lane's order.
    place: Option<Place>,
}

#[derive(Default)]
struct Flow {
    counter: f64,
    lines: Vec<Line>,
}

#[derive(Default)]
pub(super) struct Lanes {
    /// By the class's own index of flows.
    flows: Vec<Flow>,
    /// For each lane, the flows that may run, by their first waiter in it.
    orders: HashMap<LaneId, BTreeSet<(Place, usize)>>,
}

impl Lanes {
    /// Takes effect at the flow's next [`rank`](Self::rank), as does `remove`.
    pub fn insert(&mut self, flow: usize, lane: LaneId, turn: Turn) {
        self.flows.resize_with(self.flows.len().max(flow + 1), Flow::default);
        let lines = &mut self.flows[flow].lines;
        let at = lines.iter().position(|line| line.lane == lane).unwrap_or_else(|| {
            lines.push(Line { lane, turns: TicketSet::default(), place: None });
            lines.len() - 1
        });
        lines[at].turns.insert(turn);
    }

    pub fn remove(&mut self, flow: usize, lane: LaneId, turn: Turn) {
        let lines = &mut self.flows[flow].lines;
        lines.iter_mut().filter(|line| line.lane == lane).for_each(|line| line.turns.remove(turn));
        lines.retain(|line| !line.turns.is_empty() || line.place.is_some());
    }

    /// Orders the flow by this `counter`, or leaves it out if it has none because it may not run.
    pub fn rank(&mut self, at: usize, counter: Option<f64>) {
        let Some(flow) = self.flows.get_mut(at) else { return };
        flow.counter = counter.unwrap_or_default();
        flow.lines.retain_mut(|line| {
            let new = line.turns.front().zip(counter).map(|(&turn, counter)| place(turn, counter));
            let old = std::mem::replace(&mut line.place, new);
            if old != new {
                let order = self.orders.entry(line.lane).or_default();
                order.extend(new.map(|new| (new, at)));
                old.inspect(|&old| _ = order.remove(&(old, at)));
                if order.is_empty() {
                    self.orders.remove(&line.lane);
                }
            }
            !line.turns.is_empty()
        });
    }

    /// The first waiter of each lane among those that `may_run`, in order.
    pub fn heads(&self, may_run: impl Fn(Ticket) -> bool) -> Vec<Ticket> {
        let head = |(lane, order): (&LaneId, &BTreeSet<(Place, usize)>)| {
            let mut best = None::<(Place, Ticket)>;
            // A flow's first waiter may be held by its key's cap, so its place is only a lower bound.
            for &(bound, at) in order {
                if best.is_some_and(|(best, _)| best < bound) {
                    break;
                }
                let Flow { counter, lines } = &self.flows[at];
                let own = lines.iter().filter(|line| line.lane == *lane);
                let first = own.flat_map(|line| line.turns.iter()).find(|it| may_run(it.ticket()));
                let first = first.map(|&turn| (place(turn, *counter), turn.ticket()));
                best = best.into_iter().chain(first).min();
            }
            best
        };
        let mut heads = Vec::from_iter(self.orders.iter().filter_map(head));
        heads.sort();
        heads.into_iter().map(|(_, ticket)| ticket).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn turn(serial: u64) -> Turn {
        Turn::New(Ticket { serial, slot: 0 })
    }

    #[test]
    fn agrees_with_a_walk_over_all_waiters_and_keeps_nothing_of_those_that_left() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut lanes, mut counters) = (Lanes::default(), [Some(0.0); 6]);
        let mut waiters = Vec::<(usize, LaneId, Turn)>::new();
        for serial in 0..5000 {
            let mut flow = random.random_range(0..counters.len());
            match random.random_range(0..3) {
                0 if waiters.len() < 60 => {
                    let (lane, new) = (LaneId(random.random_range(0..4)), turn(serial));
                    let paused = Turn::Paused(serial, new.ticket());
                    let turn = if random.random_bool(0.1) { paused } else { new };
                    lanes.insert(flow, lane, turn);
                    waiters.push((flow, lane, turn));
                }
                1 if !waiters.is_empty() => {
                    let left = waiters.remove(random.random_range(0..waiters.len()));
                    flow = left.0;
                    lanes.remove(flow, left.1, left.2);
                }
                _ => {
                    let counter = f64::from(random.random_range(0..5));
                    counters[flow] = random.random_bool(0.8).then_some(counter);
                }
            }
            lanes.rank(flow, counters[flow]);
            let may_run = |ticket: Ticket| !(ticket.serial + serial).is_multiple_of(3);
            let mut open = Vec::from_iter(waiters.iter().filter_map(|&(flow, lane, turn)| {
                let counter = counters[flow].filter(|_| may_run(turn.ticket()))?;
                Some((place(turn, counter), lane.0, turn.ticket()))
            }));
            open.sort();
            let mut seen = BTreeSet::new();
            open.retain(|(_, lane, _)| seen.insert(*lane));
            assert_eq!(lanes.heads(may_run), Vec::from_iter(open.iter().map(|it| it.2)));
        }
        for (flow, lane, turn) in waiters {
            lanes.remove(flow, lane, turn);
            lanes.rank(flow, counters[flow]);
        }
        assert!(lanes.orders.is_empty() && lanes.flows.iter().all(|flow| flow.lines.is_empty()));
    }

    #[test]
    fn looks_at_one_waiter_for_each_lane_however_long_the_queue() {
        let (mut lanes, looks) = (Lanes::default(), Cell::new(0));
        for serial in 0..10_000 {
            let flow = serial as usize % 100;
            lanes.insert(flow, LaneId((serial == 9999).into()), turn(serial));
            lanes.rank(flow, Some(0.0));
        }
        let heads = lanes.heads(|_| {
            looks.set(looks.get() + 1);
            true
        });
        assert_eq!((heads, looks.get()), (vec![turn(0).ticket(), turn(9999).ticket()], 2));
    }
}
