//! Requests that do not run the model. They are answered by an engine's front end, beside its slots.

use super::Admission;
use crate::{Grant, Reason, Seconds, Ticket, Verdict};

/// How many may be under way for each backend. Tokenizing takes CPU that the engine's streams need too.
const MAX_PER_BACKEND: usize = 64;

impl Admission {
    /// Decides on a light request that has no backend.
    pub(super) fn admit_light(&mut self, now: Seconds, ticket: Ticket) -> Verdict {
        let request = &self.requests[ticket.slot];
        let (id, pool) = (request.pool, &self.pools[request.pool]);
        let backends: Vec<_> = pool.eligible(request).map(|(id, _)| id).collect();
        let in_turn = backends.get(ticket.serial as usize % backends.len().max(1));
        let reason = match in_turn {
            None => Reason::NoBackend,
            Some(_) if pool.light >= MAX_PER_BACKEND * backends.len() && !self.dry_run => {
                Reason::Overloaded
            }
            Some(&backend) => {
                self.set_parked(ticket, true);
                return Verdict::Run(Grant {
                    ticket,
                    pool: id,
                    backend,
                    dry_run: self.requests[ticket.slot].dry_run,
                });
            }
        };
        Verdict::Refuse(self.refuse(now, ticket, reason))
    }

    /// Takes a light request off its backend. Returns false for any other.
    pub(super) fn recall_light(&mut self, ticket: Ticket) -> bool {
        let is_light = self.request(ticket).is_some_and(|request| request.is_light);
        if is_light {
            self.set_parked(ticket, false);
        }
        is_light
    }
}
