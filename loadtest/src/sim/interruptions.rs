//! Legs that end before their request does: preemptions, and servers that restart.

use anteroom_admission::{Ending, Health, Interruption, Seconds};

use super::Delivery;
use super::simulation::{Event, Simulation};
use crate::engine::Server;
use crate::score::Outcome;

/// How long a server is down when it restarts.
const DOWNTIME: Seconds = 10.0;

impl Simulation<'_> {
    /// Answers a revocation as the gateway would.
    pub(super) fn revoke(&mut self, request: usize) {
        let at = self.gateway_of(request);
        match self.running[request].ticket {
            _ if self.running[request].server.is_none() => {}
            Some(ticket) if !self.can_go_on(request) => {
                self.gateways[at].admission.pin(self.now, ticket)
            }
            _ => {
                self.records[request].preemptions += 1;
                self.abort_leg(request);
                self.resume(request, Interruption::Revoked);
            }
        }
    }

    /// The server drops all that it holds, and is down for a while.
    pub(super) fn restart(&mut self, server: usize) {
        self.set_health(server, Health::Down);
        for request in 0..self.running.len() {
            if self.running[request].server != Some(server) {
                continue;
            }
            self.abort_leg(request);
            let (gateway, ticket) = (self.gateway_of(request), self.running[request].ticket);
            let pool = self.setup.config.as_ref().map(|config| &config.pools[self.setup.pool]);
            let may_continue =
                pool.is_some_and(|pool| pool.continue_streams || self.records[request].tokens == 0);
            if may_continue && self.can_go_on(request) {
                self.records[request].continuations += 1;
                self.resume(request, Interruption::BackendFailed);
            } else {
                ticket.inspect(|&it| {
                    self.gateways[gateway].finish(self.now, it, Ending::Interrupted(None));
                });
                self.end(request, Outcome::Failed("backend lost".to_owned()));
            }
        }
        self.servers[server] = Server::new(self.servers[server].profile().clone(), self.setup.seed);
        self.events.push(self.now + DOWNTIME, Event::Recover(server));
    }

    pub(super) fn set_health(&mut self, server: usize, health: Health) {
        for gateway in &mut self.gateways {
            for &(id, _) in gateway.backends.iter().filter(|backend| backend.1 == server) {
                gateway.admission.set_health(self.now, gateway.pool, id, health);
            }
        }
    }

    fn can_go_on(&self, request: usize) -> bool {
        self.delivery(request) != Delivery::Unresumable || self.records[request].tokens == 0
    }

    /// Takes the request off its server, and keeps the output that the gateway would have.
    fn abort_leg(&mut self, request: usize) {
        let is_whole = self.delivery(request) == Delivery::Whole;
        let (running, record) = (&mut self.running[request], &mut self.records[request]);
        let Some(server) = running.server.take() else { return };
        running.dropped = running.ids.clone().map(|id| self.servers[server].abort(id)).sum();
        record.recomputed += running.dropped;
        running.kept = if is_whole { 0 } else { record.tokens };
    }

    pub(super) fn resume(&mut self, request: usize, why: Interruption) {
        let (at, running) = (self.gateway_of(request), &mut self.running[request]);
        let Some(ticket) = running.ticket else { return };
        running.is_resumed = true;
        let verdict =
            self.gateways[at].admission.resume(self.now, ticket, why, running.kept.into());
        self.apply(request, verdict);
    }
}
