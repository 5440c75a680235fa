//! Future events, ordered by time. Events at the same time keep the order they were pushed in.

use std::collections::BTreeMap;

use anteroom_admission::Seconds;

pub struct EventQueue<T> {
    /// Keyed by the time's bits, which sort like the time because it is never negative.
    events: BTreeMap<(u64, u64), T>,
    pushed: u64,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        Self { events: BTreeMap::new(), pushed: 0 }
    }
}

impl<T> EventQueue<T> {
    pub fn len(&self) -> usize {
        self.events.len()
    }

    pub fn push(&mut self, at: Seconds, event: T) {
        self.pushed += 1;
        self.events.insert((at.to_bits(), self.pushed), event);
    }

    pub fn next_time(&self) -> Option<Seconds> {
        self.events.first_key_value().map(|((at, _), _)| f64::from_bits(*at))
    }

    pub fn pop(&mut self) -> Option<T> {
        self.events.pop_first().map(|(_, event)| event)
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.events.retain(|_, event| keep(event));
    }
}
