//! A pool's waiting room: one lane per class, in strict priority except for minimum shares.

mod drain;
mod lane;
mod returns;

use anteroom_config::Class;

pub(crate) use self::lane::Lane;
use crate::request::Claim;
use crate::{Seconds, Ticket};

#[derive(Default)]
pub(crate) struct Queue {
    /// Highest class first.
    pub lanes: Vec<Lane>,
}

impl Queue {
    pub fn new(classes: &[Class]) -> Self {
        Self { lanes: classes.iter().map(|class| Lane::new(class.min_share)).collect() }
    }

    /// The requests and bytes that wait.
    pub fn size(&self) -> (u64, u64) {
        self.lanes.iter().fold((0, 0), |sum, lane| (sum.0 + lane.count, sum.1 + lane.bytes))
    }

    /// The request to run next, among those that their own caps allow.
    pub fn next(&self) -> Option<Ticket> {
        let owed = self.lanes.iter().filter(|lane| lane.owed > 0.0);
        owed.chain(&self.lanes).find_map(Lane::next)
    }

    /// Accounts for a dispatch, after the request has left its lane.
    pub fn served(&mut self, now: Seconds, claim: &Claim, waited: bool) {
        for (class, lane) in self.lanes.iter_mut().enumerate() {
            if class == claim.class {
                lane.served(now, claim, waited);
                // Service that a class wins by priority is not held against it for long.
                lane.owed = (lane.owed + (lane.min_share - 1.0) * claim.cost).max(-claim.cost);
            } else if lane.next().is_some() {
                lane.owed += lane.min_share * claim.cost;
            } else {
                lane.owed = lane.owed.min(0.0);
            }
        }
    }

    /// Who must go if `claim` is to enter a full queue: the newest request of the heaviest
    /// tenant in the lowest class. `None` if that is the newcomer itself.
    pub fn victim(&self, claim: &Claim) -> Option<Ticket> {
        let (class, lane) = self.lanes.iter().enumerate().rfind(|(_, lane)| lane.count > 0)?;
        let (load, newest) = lane.heaviest()?;
        let displaces =
            class > claim.class || (class == claim.class && lane.load_with(claim) < load);
        displaces.then_some(newest)
    }

    /// The work that would be dispatched before `claim`, if nothing else arrived.
    pub fn work_ahead(&self, claim: &Claim) -> f64 {
        let lane = &self.lanes[claim.class];
        let own = lane.work_ahead(claim);
        let higher: f64 = self.lanes[..claim.class].iter().map(Lane::ready_work).sum();
        match lane.min_share > 0.0 {
            true => (own + higher).min((own + claim.cost) / lane.min_share),
            false => own + higher,
        }
    }
}
