//! A set of requests in order of age.

use std::collections::VecDeque;
use std::ops::Deref;

use crate::Ticket;

/// Oldest first. Requests mostly join at the back and leave near the front, which is cheap; one
/// that a backend sent back resumes its old place.
pub(crate) struct TicketSet<T = Ticket>(VecDeque<T>);

impl<T> Default for TicketSet<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Copy + Ord> TicketSet<T> {
    pub fn insert(&mut self, ticket: T) {
        match self.0.back() {
            Some(&newest) if newest > ticket => {
                self.0.insert(self.0.partition_point(|&other| other < ticket), ticket);
            }
            _ => self.0.push_back(ticket),
        }
    }

    pub fn remove(&mut self, ticket: T) {
        if self.0.pop_front_if(|oldest| *oldest == ticket).is_none()
            && let Ok(at) = self.0.binary_search(&ticket)
        {
            self.0.remove(at);
        }
    }
}

impl<T> Deref for TicketSet<T> {
    type Target = VecDeque<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
