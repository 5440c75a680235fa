//! The event loop that joins clients, gateway and engines.

use anteroom_admission::{Ending, Refusal, Seconds, Signals, Summary, Ticket, Usage, Verdict};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::Setup;
use super::agenda::Agenda;
use super::gateway::Gateway;
use crate::engine::{self, Engine, Profile, Token};
use crate::score::{Fate, Record};
use crate::stable_hash;
use crate::traffic::{BLOCK_TOKENS, Planned};

/// As often as the gateway reads an engine's metrics.
const SCRAPE_INTERVAL: Seconds = 0.5;
/// As often as it publishes its summary.
const EXCHANGE_INTERVAL: Seconds = 0.25;
/// How long after the last arrival a run waits for replies.
const PATIENCE: Seconds = 180.0;

enum Happening {
    Retry(usize),
    StepEnd(usize),
    Scrape,
    Exchange(usize),
    Slowdown(f64),
}

struct Machine {
    engine: Engine,
    is_stepping: bool,
    /// The length of all the steps that it has begun.
    busy: Seconds,
}

impl Machine {
    fn new(profile: Profile) -> Self {
        Self { engine: Engine::new(profile), is_stepping: false, busy: 0.0 }
    }
}

pub struct World<'a> {
    setup: &'a Setup,
    planned: &'a [Planned],
    records: Vec<Record>,
    /// By request, while it runs.
    tickets: Vec<Option<Ticket>>,
    arrived: usize,
    ended: usize,
    now: Seconds,
    agenda: Agenda<Happening>,
    gateways: Vec<Gateway>,
    /// What each gateway last published.
    summaries: Vec<Summary>,
    machines: Vec<Machine>,
    tokens: Vec<Token>,
    random: StdRng,
}

impl<'a> World<'a> {
    pub fn new(setup: &'a Setup, planned: &'a [Planned]) -> Self {
        let gateways = setup
            .config
            .iter()
            .flat_map(|config| (0..setup.gateways).map(|_| Gateway::new(config, setup)));
        let (mut gateways, mut agenda) = (gateways.collect::<Vec<_>>(), Agenda::default());
        agenda.book(0.0, Happening::Scrape);
        for (at, gateway) in gateways.iter_mut().enumerate() {
            gateway.set_engines(0.0, &(0..setup.engines.len()).collect::<Vec<_>>());
            if setup.gateways > 1 {
                agenda.book(
                    EXCHANGE_INTERVAL * at as f64 / setup.gateways as f64,
                    Happening::Exchange(at),
                );
            }
        }
        if let Some((at, factor)) = setup.slowdown {
            agenda.book(at, Happening::Slowdown(factor));
        }
        Self {
            setup,
            planned,
            records: vec![Record::default(); planned.len()],
            tickets: vec![None; planned.len()],
            arrived: 0,
            ended: 0,
            now: 0.0,
            agenda,
            summaries: vec![Summary::default(); gateways.len()],
            gateways,
            machines: setup.engines.iter().copied().map(Machine::new).collect(),
            tokens: Vec::new(),
            random: StdRng::seed_from_u64(setup.seed),
        }
    }

    /// Runs to the end, and returns a record for each planned request.
    pub fn finish(mut self) -> Vec<Record> {
        self.run_until(self.planned.last().map_or(0.0, |last| last.at) + PATIENCE);
        self.records
    }

    /// Runs until `end`, or until every request has ended.
    pub fn run_until(&mut self, end: Seconds) {
        while self.ended < self.planned.len() {
            let arrival = self.planned.get(self.arrived).map(|planned| planned.at);
            let wake = self
                .gateways
                .iter()
                .filter_map(|gateway| gateway.admission.next_wake())
                .reduce(f64::min);
            let booked = self.agenda.next_time();
            let next = [arrival, wake, booked].into_iter().flatten().reduce(f64::min);
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            if booked == Some(next) {
                self.handle_booked();
            } else if arrival == Some(next) {
                self.arrived += 1;
                self.attempt(self.arrived - 1);
            } else {
                self.gateways.iter_mut().for_each(|gateway| gateway.admission.tick(self.now));
            }
            self.follow_decisions();
        }
        self.now = self.now.max(end);
    }

    /// Starts another engine, which gets no work until it is served, and returns its number.
    pub fn add_engine(&mut self, profile: Profile) -> usize {
        self.machines.push(Machine::new(profile));
        self.machines.len() - 1
    }

    /// Makes these engines the pool's backends. The rest finish what they have.
    pub fn serve(&mut self, engines: &[usize]) {
        self.gateways.iter_mut().for_each(|gateway| gateway.set_engines(self.now, engines));
        self.follow_decisions();
    }

    pub fn is_drained(&self, engine: usize) -> bool {
        self.machines[engine].engine.is_empty()
    }

    /// For how long in all the engine has been running steps, which is what GPU use measures.
    pub fn busy_time(&self, engine: usize) -> Seconds {
        self.machines[engine].busy
    }

    pub fn signals(&self) -> Vec<Option<Signals>> {
        let of = |(at, gateway): (usize, &Gateway)| {
            let pools = gateway.admission.signals();
            Some(Signals { instance: at.to_string(), uptime: self.now, pools })
        };
        self.gateways.iter().enumerate().map(of).collect()
    }

    fn handle_booked(&mut self) {
        match self.agenda.pop() {
            Some(Happening::Retry(request)) => self.attempt(request),
            Some(Happening::StepEnd(machine)) => self.end_step(machine),
            Some(Happening::Scrape) => {
                for gateway in self.gateways.iter_mut().filter(|gateway| gateway.reads_metrics) {
                    for &(id, machine) in &gateway.engines {
                        gateway.admission.report(
                            self.now,
                            gateway.pool,
                            id,
                            self.machines[machine].engine.report(),
                        );
                    }
                }
                self.agenda.book(self.now + SCRAPE_INTERVAL, Happening::Scrape);
            }
            Some(Happening::Exchange(at)) => {
                let admission = &mut self.gateways[at].admission;
                self.summaries[at] = admission.summarize(self.now);
                let others = [&self.summaries[..at], &self.summaries[at + 1..]].concat();
                admission.apply_summaries(self.now, &self.summaries[at], &others);
                self.agenda.book(self.now + EXCHANGE_INTERVAL, Happening::Exchange(at));
            }
            Some(Happening::Slowdown(factor)) => {
                self.machines.iter_mut().for_each(|machine| {
                    machine.engine.profile = machine.engine.profile.slowed(factor)
                });
            }
            None => {}
        }
    }

    fn gateway_of(&self, request: usize) -> usize {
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
                self.follow(request, verdict);
            }
            None => {
                let machines = 0..self.machines.len();
                self.send(
                    request,
                    machines.min_by_key(|&at| self.machines[at].engine.len()).unwrap_or(0),
                );
            }
        }
    }

    fn follow_decisions(&mut self) {
        while let Some((gateway, event)) = self
            .gateways
            .iter_mut()
            .find_map(|gateway| gateway.admission.poll_event().map(|event| (gateway, event)))
        {
            let (ticket, verdict) = event.into();
            if let Some(request) = gateway.requests.remove(&ticket) {
                self.follow(request, verdict);
            }
        }
    }

    fn follow(&mut self, request: usize, verdict: Verdict) {
        let at = self.gateway_of(request);
        let gateway = &mut self.gateways[at];
        match verdict {
            Verdict::Wait(ticket) => _ = gateway.requests.insert(ticket, request),
            Verdict::Refuse(Refusal { reason, retry_after }) => {
                self.refused(request, reason.code(), Some(retry_after))
            }
            Verdict::Run(grant) => {
                let machine = gateway
                    .engines
                    .iter()
                    .find(|engine| engine.0 == grant.backend)
                    .map_or(0, |engine| engine.1);
                self.tickets[request] = Some(grant.ticket);
                self.send(request, machine);
            }
        }
    }

    fn refused(&mut self, request: usize, code: &str, wait: Option<Seconds>) {
        let record = &mut self.records[request];
        let should_retry = wait.is_none_or(|wait| wait <= Refusal::LONGEST_OBEYED);
        match self.setup.retry.delay(record.retries, should_retry, wait, self.random.random()) {
            Some(delay) => {
                record.retries += 1;
                record.fate = Fate::Refused(code.to_owned());
                self.agenda.book(self.now + delay, Happening::Retry(request));
            }
            None => self.end(request, Fate::Refused(code.to_owned())),
        }
    }

    fn end(&mut self, request: usize, fate: Fate) {
        (self.records[request].fate, self.records[request].ended) = (fate, Some(self.now));
        self.ended += 1;
    }

    fn send(&mut self, request: usize, machine: usize) {
        let (planned, engine) = (&self.planned[request], &mut self.machines[machine].engine);
        let mut hashes = Vec::new();
        if planned.shares_prefixes() && engine.profile.prefix_cache {
            let (chain, size) = (planned.chain(), engine.profile.block_size as u32);
            let hash = |block: u32| {
                stable_hash((chain[((block * size - 1) / BLOCK_TOKENS) as usize], block))
            };
            hashes.extend((1..=planned.prompt / size).map(hash));
        }
        self.records[request].fate = Fate::Unfinished;
        let added = engine.add(engine::Request {
            id: request as u64,
            prompt: planned.prompt,
            output: planned.output,
            hashes,
        });
        let Err(refusal) = added else { return self.begin_step(machine) };
        let at = self.gateway_of(request);
        match (refusal, self.gateways.get_mut(at).zip(self.tickets[request].take())) {
            (engine::Refusal::QueueFull, Some((gateway, ticket))) => {
                gateway.admission.overloaded(self.now, ticket);
                let verdict = gateway.admission.retry(self.now, ticket);
                self.follow(request, verdict);
            }
            (engine::Refusal::QueueFull, None) => self.refused(request, "503", None),
            (engine::Refusal::TooLong, held) => {
                if let Some((gateway, ticket)) = held {
                    gateway.admission.finish(self.now, ticket, Ending::Rejected);
                }
                self.end(request, Fate::Failed("longer than the context".to_owned()));
            }
        }
    }

    fn begin_step(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        if machine.is_stepping {
            return;
        }
        if let Some(takes) = machine.engine.begin_step() {
            machine.is_stepping = true;
            machine.busy += takes;
            self.agenda.book(self.now + takes, Happening::StepEnd(at));
        }
    }

    /// The next step begins before the gateway hears of this one, as with a real engine.
    fn end_step(&mut self, machine: usize) {
        let mut tokens = std::mem::take(&mut self.tokens);
        self.machines[machine].engine.end_step(&mut tokens);
        self.machines[machine].is_stepping = false;
        self.begin_step(machine);
        for token in tokens.drain(..) {
            let request = token.id as usize;
            let at = self.gateway_of(request);
            let record = &mut self.records[request];
            record.first_token.get_or_insert(self.now);
            (record.tokens, record.cached) = (token.number, token.cached);
            if let Some((gateway, ticket)) = self.gateways.get_mut(at).zip(self.tickets[request]) {
                if self.setup.streamed {
                    gateway.admission.progress(self.now, ticket, 1);
                }
                if token.is_last {
                    // Like vLLM by default, the engine does not say what it found cached.
                    let usage = Usage {
                        prompt: self.planned[request].prompt.into(),
                        output: token.number.into(),
                        cached: None,
                    };
                    gateway.admission.finish(self.now, ticket, Ending::Served(Some(usage)));
                }
            }
            if token.is_last {
                self.end(request, Fate::Served);
            }
        }
        self.tokens = tokens;
    }
}
