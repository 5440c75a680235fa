//! A pool's queue: one per class, in strict priority except for minimum shares.

mod class;
mod drain_rate;
mod lanes;
mod retries;
mod turn;

use anteroom_config::Class;

pub(crate) use self::class::ClassQueue;
pub(crate) use self::lanes::LaneId;
use crate::request::QueueEntry;
use crate::{Seconds, Ticket};

#[derive(Default)]
pub(crate) struct Queue {
    /// Highest class first.
    pub classes: Vec<ClassQueue>,
}

impl Queue {
    /// Follows a reload, during which nothing waits. `old_index` says where a class was before it.
    pub fn reconfigure(&mut self, classes: &[Class], old_index: impl Fn(&Class) -> Option<usize>) {
        let mut old = std::mem::take(&mut self.classes);
        for class in classes {
            let kept = old_index(class).and_then(|at| old.get_mut(at)).map(std::mem::take);
            let mut queue = kept.unwrap_or_default();
            queue.reconfigure(class.min_share);
            self.classes.push(queue);
        }
    }

    /// The requests and bytes that wait.
    pub fn size(&self) -> (u64, u64) {
        self.classes.iter().fold((0, 0), |sum, queue| (sum.0 + queue.count, sum.1 + queue.bytes))
    }

    /// The first request of the highest class, among those that their own caps allow.
    pub fn next(&self) -> Option<Ticket> {
        self.classes.iter().find_map(ClassQueue::next)
    }

    /// Whether a newcomer to this class would have a waiter before it.
    pub fn has_waiter_before(&self, class: usize) -> bool {
        self.classes[..=class].iter().any(|queue| queue.next().is_some())
    }

    /// Counts work that a running request has been given towards its class's minimum share.
    pub fn delivered(&mut self, class: usize, work: f64) {
        let owed = &mut self.classes[class].owed;
        *owed = (*owed - work).max(0.0);
    }

    /// Accounts for a dispatch, after the request has left the queue.
    pub fn served(&mut self, now: Seconds, entry: &QueueEntry, waited: bool) {
        for (class, queue) in self.classes.iter_mut().enumerate() {
            if class == entry.class {
                queue.served(now, entry, waited);
                queue.owed = (queue.owed + (queue.min_share - 1.0) * entry.cost).max(0.0);
            } else if queue.next().is_some() {
                queue.owed += queue.min_share * entry.cost;
            } else {
                queue.owed = 0.0;
            }
        }
    }

    /// The waiter to drop so that `entry` can join a full queue: the newest request of the tenant
    /// with the most queued, in the lowest class. `None` if that is the newcomer itself.
    pub fn victim(&self, entry: &QueueEntry) -> Option<Ticket> {
        let (class, queue) = self.classes.iter().enumerate().rfind(|(_, queue)| queue.count > 0)?;
        let (load, newest) = queue.heaviest()?;
        let displaces =
            class > entry.class || (class == entry.class && queue.load_with(entry) < load);
        displaces.then_some(newest)
    }

    /// The work that would be dispatched before `entry`, if nothing else arrived.
    pub fn work_ahead(&self, entry: &QueueEntry) -> f64 {
        let queue = &self.classes[entry.class];
        let own = queue.work_ahead(entry);
        let higher: f64 = self.classes[..entry.class].iter().map(ClassQueue::ready_work).sum();
        match queue.min_share > 0.0 {
            true => (own + higher).min((own + entry.cost) / queue.min_share),
            false => own + higher,
        }
    }
}
