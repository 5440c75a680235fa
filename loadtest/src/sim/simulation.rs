//! The event loop that joins clients, gateways and servers.

use std::ops::Range;

use anteroom_admission::{
    self as admission, Ending, Health, Interruption, Refusal, Seconds, Signals, Summary, Ticket,
    Usage, Verdict,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::gateway::Gateway;
use super::progress::Progress;
use super::{Delivery, Setup};
use crate::engine::{self, Profile, Server, Token};
use crate::event_queue::EventQueue;
use crate::score::{Outcome, Record, Sample};
use crate::stable_hash;
use crate::traffic::Planned;

/// The gateway reads a server's metrics every so many ticks, and at each while admission asks.
const SCRAPE_TICK: Seconds = 0.025;
const SCRAPE_TICKS: u64 = 20;
/// How often it publishes its summary to other gateways.
const PUBLISH_INTERVAL: Seconds = 0.25;
/// After the last arrival a run waits this long for replies, and `DRAIN_PER_TOKEN` more for each
/// token of the longest.
const DRAIN: Seconds = 180.0;
const DRAIN_PER_TOKEN: Seconds = 0.2;
/// A sequence's id is its request's index, shifted by this, plus its place in the request.
const SEQUENCE_BITS: u32 = 16;

pub(super) enum Event {
    /// A client sends this request again.
    Retry(usize),
    /// This server has something due.
    Wake(usize),
    /// This gateway may read its backends' metrics, at this tick.
    Scrape(usize, u64),
    /// This gateway publishes its summary and reads the others'.
    Publish(usize),
    Slowdown(f64),
    /// This server restarts, or is back.
    Restart(usize),
    Recover(usize),
}

/// The state of a request that has been given a server.
#[derive(Clone, Default)]
pub(super) struct Running {
    pub ticket: Option<Ticket>,
    /// Where its present leg runs, and as which sequences.
    pub server: Option<usize>,
    pub ids: Range<u64>,
    pub is_resumed: bool,
    /// The output that its present leg carries as prompt, and the tokens that the server had
    /// computed for the leg before.
    pub kept: u32,
    pub dropped: u32,
    parts_done: usize,
    sequences_left: usize,
    progress: Progress,
}

pub struct Simulation<'a> {
    pub(super) setup: &'a Setup,
    planned: &'a [Planned],
    /// By request.
    pub(super) records: Vec<Record>,
    pub(super) running: Vec<Running>,
    arrived: usize,
    /// How many of the requests scheduled before the window's end have yet to end.
    unfinished: usize,
    pub(super) now: Seconds,
    pub(super) events: EventQueue<Event>,
    pub(super) gateways: Vec<Gateway>,
    /// What each gateway last published.
    summaries: Vec<Summary>,
    pub(super) servers: Vec<Server>,
    /// By server, the time of its next [`Event::Wake`].
    wakes: Vec<Option<Seconds>>,
    /// A buffer that is reused for each step's tokens.
    tokens: Vec<Token>,
    random: StdRng,
}

impl<'a> Simulation<'a> {
    pub fn new(setup: &'a Setup, planned: &'a [Planned]) -> Self {
        let gateways = setup
            .config
            .iter()
            .flat_map(|config| (0..setup.gateways).map(|_| Gateway::new(config, setup)));
        let (mut gateways, mut events) = (gateways.collect::<Vec<_>>(), EventQueue::default());
        for (at, gateway) in gateways.iter_mut().enumerate() {
            gateway.set_servers(0.0, &(0..setup.servers.len()).collect::<Vec<_>>());
            events.push(0.0, Event::Scrape(at, 0));
            if setup.gateways > 1 {
                events
                    .push(PUBLISH_INTERVAL * at as f64 / setup.gateways as f64, Event::Publish(at));
            }
        }
        if let Some((at, factor)) = setup.slowdown {
            events.push(at, Event::Slowdown(factor));
        }
        if let Some(interval) = setup.restart_every {
            events.push(interval, Event::Restart(0));
        }
        let mut simulation = Self {
            setup,
            planned,
            records: vec![Record::default(); planned.len()],
            running: vec![Running::default(); planned.len()],
            arrived: 0,
            unfinished: planned.partition_point(|request| request.at < setup.window.end),
            now: 0.0,
            events,
            summaries: vec![Summary::default(); gateways.len()],
            gateways,
            servers: Vec::new(),
            wakes: Vec::new(),
            tokens: Vec::new(),
            random: StdRng::seed_from_u64(setup.seed),
        };
        setup.servers.iter().for_each(|profile| _ = simulation.add_server(profile.clone()));
        simulation
    }

    /// Runs to the end, and returns a record for each planned request.
    pub fn finish(mut self) -> Vec<Record> {
        let longest = self.planned.iter().map(|request| request.output).max().unwrap_or(0);
        let last_arrival = self.planned.last().map_or(0.0, |last| last.at);
        self.run_until(last_arrival + DRAIN + DRAIN_PER_TOKEN * f64::from(longest));
        self.records
    }

    /// Runs until `end`, or until every request that counts has ended.
    pub fn run_until(&mut self, end: Seconds) {
        while self.unfinished > 0 {
            let arrival = self.planned.get(self.arrived).map(|planned| planned.at);
            let ticks = self.gateways.iter().filter_map(|gateway| gateway.admission.next_wake());
            let event = self.events.next_time();
            let next = ticks.chain(arrival).chain(event).reduce(f64::min);
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            if event == Some(next) {
                self.handle_event();
            } else if arrival == Some(next) {
                self.arrived += 1;
                self.attempt(self.arrived - 1);
            } else {
                self.gateways.iter_mut().for_each(|gateway| gateway.admission.tick(self.now));
            }
            self.apply_decisions();
        }
        self.now = self.now.max(end);
    }

    /// Starts another server and returns its index. It gets no work until it is made a backend.
    pub fn add_server(&mut self, profile: Profile) -> usize {
        let index = self.servers.len();
        self.servers.push(Server::new(profile, stable_hash((self.setup.seed, index))));
        self.wakes.push(None);
        index
    }

    /// Makes these servers the pool's backends. The others finish the requests they have.
    pub fn set_backends(&mut self, servers: &[usize]) {
        self.gateways.iter_mut().for_each(|gateway| gateway.set_servers(self.now, servers));
        self.apply_decisions();
    }

    pub fn server(&self, index: usize) -> &Server {
        &self.servers[index]
    }

    pub fn signals(&self) -> Vec<Option<Signals>> {
        let of = |(at, gateway): (usize, &Gateway)| {
            let pools = gateway.admission.signals();
            Some(Signals { instance: at.to_string(), uptime: self.now, pools })
        };
        self.gateways.iter().enumerate().map(of).collect()
    }

    fn handle_event(&mut self) {
        match self.events.pop() {
            Some(Event::Retry(request)) => self.attempt(request),
            Some(Event::Wake(server)) => self.wake(server),
            Some(Event::Scrape(at, tick)) => {
                let gateway = &mut self.gateways[at];
                if tick % SCRAPE_TICKS == 0 || gateway.admission.wants_reports(gateway.pool) {
                    gateway.scrape(self.now, &self.servers);
                }
                self.events.push(self.now + SCRAPE_TICK, Event::Scrape(at, tick + 1));
            }
            Some(Event::Publish(at)) => {
                let admission = &mut self.gateways[at].admission;
                self.summaries[at] = admission.summarize(self.now);
                let others = [&self.summaries[..at], &self.summaries[at + 1..]].concat();
                admission.apply_summaries(self.now, &self.summaries[at], &others);
                self.events.push(self.now + PUBLISH_INTERVAL, Event::Publish(at));
            }
            Some(Event::Slowdown(factor)) => {
                self.servers.iter_mut().for_each(|server| server.slow_down(factor));
            }
            Some(Event::Restart(server)) => {
                self.restart(server);
                let next = self.now + self.setup.restart_every.unwrap_or(f64::INFINITY);
                self.events.push(next, Event::Restart((server + 1) % self.servers.len()));
            }
            Some(Event::Recover(server)) => self.set_health(server, Health::Up),
            None => {}
        }
    }

    pub(super) fn delivery(&self, request: usize) -> Delivery {
        let gateway = self.gateways.get(self.gateway_of(request));
        gateway.map_or(Delivery::Unresumable, |it| it.delivery(self.setup, &self.planned[request]))
    }

    pub(super) fn gateway_of(&self, request: usize) -> usize {
        self.planned[request].client % self.setup.gateways
    }

    fn attempt(&mut self, request: usize) {
        self.records[request].sent = self.now;
        let is_retry = self.records[request].retries > 0;
        let at = self.gateway_of(request);
        match self.gateways.get_mut(at) {
            Some(gateway) => {
                let verdict =
                    gateway.arrive(self.now, self.setup, &self.planned[request], is_retry);
                self.apply(request, verdict);
            }
            None => {
                let emptiest = (0..self.servers.len()).min_by_key(|&at| self.servers[at].len());
                self.send(request, emptiest.unwrap_or(0), None);
            }
        }
    }

    /// Acts on what the gateways have decided about requests that wait or run.
    fn apply_decisions(&mut self) {
        while let Some((gateway, event)) = self
            .gateways
            .iter_mut()
            .find_map(|gateway| gateway.admission.poll_event().map(|event| (gateway, event)))
        {
            let (ticket, verdict) = match event {
                admission::Event::Run(grant) => (grant.ticket, Some(Verdict::Run(grant))),
                admission::Event::Refuse(ticket, refusal) => {
                    (ticket, Some(Verdict::Refuse(refusal)))
                }
                admission::Event::Revoke(ticket) => (ticket, None),
            };
            match (gateway.requests.get(&ticket), verdict) {
                (Some(&request), Some(verdict)) => self.apply(request, verdict),
                (Some(&request), None) => self.revoke(request),
                (None, _) => {}
            }
        }
    }

    pub(super) fn apply(&mut self, request: usize, verdict: Verdict) {
        let at = self.gateway_of(request);
        let gateway = &mut self.gateways[at];
        match verdict {
            Verdict::Wait(ticket) => {
                gateway.requests.insert(ticket, request);
                self.running[request].ticket = Some(ticket);
            }
            Verdict::Refuse(Refusal { reason, retry_after, .. }) => {
                if let Some(ticket) = self.running[request].ticket.take() {
                    gateway.finish(self.now, ticket, Ending::Interrupted(None));
                }
                match self.running[request].is_resumed {
                    true => self
                        .end(request, Outcome::Failed(format!("paused, then {}", reason.code()))),
                    false => self.refused(request, reason.code(), Some(retry_after)),
                }
            }
            Verdict::Run(grant) => {
                gateway.requests.insert(grant.ticket, request);
                self.records[request].predict(grant.dry_run);
                let server = gateway.backends.iter().find(|backend| backend.0 == grant.backend);
                let server = server.map_or(0, |backend| backend.1);
                self.send(request, server, Some(grant.ticket));
            }
        }
    }

    fn refused(&mut self, request: usize, code: &str, wait: Option<Seconds>) {
        let record = &mut self.records[request];
        let should_retry = wait.is_none_or(|wait| wait <= Refusal::LONGEST_OBEYED);
        match self.setup.retry.delay(record.retries, should_retry, wait, self.random.random()) {
            Some(delay) => {
                record.retries += 1;
                record.outcome = Outcome::Refused(code.to_owned());
                self.events.push(self.now + delay, Event::Retry(request));
            }
            None => self.end(request, Outcome::Refused(code.to_owned())),
        }
    }

    pub(super) fn end(&mut self, request: usize, outcome: Outcome) {
        (self.records[request].outcome, self.records[request].ended) = (outcome, Some(self.now));
        self.unfinished -= usize::from(self.planned[request].at < self.setup.window.end);
    }

    fn send(&mut self, request: usize, server: usize, ticket: Option<Ticket>) {
        let first_id = (request as u64) << SEQUENCE_BITS;
        let mut sequences =
            self.planned[request].sequences(first_id, self.servers[server].profile());
        let (parts, running) = (self.parts(request), &mut self.running[request]);
        let [from, to] = [0, 1].map(|more| sequences.len() * (running.parts_done + more) / parts);
        sequences.truncate(to);
        sequences.drain(..from);
        for sequence in &mut sequences {
            sequence.prompt += running.kept;
            sequence.output -= running.kept;
        }
        self.records[request].outcome = Outcome::Unfinished;
        (running.ticket, running.ids) = (ticket, first_id + from as u64..first_id + to as u64);
        (running.sequences_left, running.progress) = (sequences.len(), Progress::default());
        let Err(refusal) = self.servers[server].submit(self.now, sequences) else {
            running.server = Some(server);
            return self.schedule_wake(server);
        };
        let at = self.gateway_of(request);
        match (refusal, self.gateways.get_mut(at).zip(ticket)) {
            (engine::Refusal::QueueFull, Some((gateway, ticket))) => {
                gateway.admission.overloaded(self.now, ticket);
                let verdict = gateway.admission.retry(self.now, ticket);
                self.apply(request, verdict);
            }
            (engine::Refusal::QueueFull, None) => self.refused(request, "503", None),
            (engine::Refusal::TooLong, held) => {
                if let Some((gateway, ticket)) = held {
                    gateway.finish(self.now, ticket, Ending::Rejected);
                }
                self.end(request, Outcome::Failed("longer than the context".to_owned()));
            }
        }
    }

    fn parts(&self, request: usize) -> usize {
        let gateway = self.gateways.get(self.gateway_of(request));
        gateway.map_or(1, |gateway| gateway.parts(&self.planned[request]) as usize)
    }

    fn schedule_wake(&mut self, server: usize) {
        if let Some(at) = self.servers[server].next_event()
            && self.wakes[server].is_none_or(|scheduled| at < scheduled)
        {
            self.wakes[server] = Some(at);
            self.events.push(at, Event::Wake(server));
        }
    }

    fn wake(&mut self, server: usize) {
        if self.wakes[server].take_if(|at| *at <= self.now).is_none() {
            return;
        }
        let mut tokens = std::mem::take(&mut self.tokens);
        let held = self.servers[server].len();
        self.servers[server].advance(self.now, &mut tokens);
        self.schedule_wake(server);
        tokens.drain(..).for_each(|token| self.deliver(token, held));
        self.tokens = tokens;
    }

    /// Records a token at the time the engine made it, and tells the gateway what it would see.
    /// `held` is how many sequences the server had.
    fn deliver(&mut self, token: Token, held: usize) {
        let request = (token.id >> SEQUENCE_BITS) as usize;
        let (planned, at) = (&self.planned[request], self.gateway_of(request));
        let is_streamed = self.delivery(request) != Delivery::Whole;
        let (record, running) = (&mut self.records[request], &mut self.running[request]);
        running.sequences_left -= usize::from(token.is_last);
        let is_done = running.sequences_left == 0;
        if planned.is_embedding() && !is_done {
            return;
        }
        // What the server still had in its cache was not computed again after all.
        record.recomputed -= std::mem::take(&mut running.dropped).min(token.cached);
        let (output, ticket) = ((running.kept + token.number).min(planned.output), running.ticket);
        if record.first_token.is_none() {
            record.cached = token.cached;
        }
        if !planned.is_embedding() && output > record.tokens {
            record.progress(self.now, output, &self.setup.window);
        }
        if let Some(ticket) = ticket
            && is_streamed
            && token.ends_chunk
            && let Some(more) = running.progress.on_chunk(self.now, token.number, is_done)
        {
            self.gateways[at].admission.progress(self.now, ticket, more);
        }
        if !is_done {
            return;
        }
        (running.server, running.parts_done) = (None, running.parts_done + 1);
        if running.parts_done < self.parts(request) {
            return self.resume(request, Interruption::PartDone);
        }
        self.records[request].progress(self.now, output, &self.setup.window);
        self.end(request, Outcome::Served);
        if let Some(ticket) = ticket {
            // Like vLLM by default, the server does not say what it found cached.
            let usage =
                Usage { prompt: planned.prompt.into(), output: output.into(), cached: None };
            let gateway = &mut self.gateways[at];
            self.records[request]
                .predict(gateway.finish(self.now, ticket, Ending::Served(Some(usage))).dry_run);
            gateway.adjust_aimd(&Sample { planned, record: &self.records[request] }, held);
        }
    }
}
