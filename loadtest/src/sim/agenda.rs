//! Things that will happen, in order of time and then of booking.

use std::collections::BTreeMap;

use anteroom_admission::Seconds;

pub struct Agenda<T> {
    /// The bits of a float that is not negative sort as it does.
    entries: BTreeMap<(u64, u64), T>,
    booked: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), booked: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn book(&mut self, at: Seconds, entry: T) {
        self.booked += 1;
        self.entries.insert((at.to_bits(), self.booked), entry);
    }

    pub fn next_time(&self) -> Option<Seconds> {
        self.entries.first_key_value().map(|((at, _), _)| f64::from_bits(*at))
    }

    pub fn pop(&mut self) -> Option<T> {
        self.entries.pop_first().map(|(_, entry)| entry)
    }
}
