//! A small engine with continuous batching behind one paced backend.

use std::collections::{HashMap, VecDeque};

use anteroom_admission::*;

use crate::rig::*;

/// As a rule, and while admission asks for more.
const SCRAPE_INTERVALS: [f64; 2] = [0.5, 0.025];

#[derive(Clone, Copy)]
pub struct Speed {
    pub slots: usize,
    /// Seconds per step, per sequence in a step, and per prompt token.
    pub step: f64,
    pub sequence: f64,
    pub prefill: f64,
    pub has_metrics: bool,
}

pub const GPU: Speed =
    Speed { slots: 256, step: 0.02, sequence: 1e-4, prefill: 2e-5, has_metrics: true };

struct Sequence {
    ticket: Ticket,
    ask: Ask,
    generated: u64,
    reported: u64,
}

pub struct Bench {
    pub rig: Rig,
    speed: Speed,
    queued: HashMap<Ticket, Ask>,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// Refused requests, and when their clients will send them again.
    sleeping: Vec<(f64, Ask)>,
    scraped: f64,
    pub served: usize,
    pub refusals: Vec<Refusal>,
}

impl Bench {
    /// `pool` is more of the pool's fields, and `classes` the whole list.
    pub fn new(speed: Speed, pool: &str, classes: &str) -> Self {
        let rig = Rig::new(&format!(
            "classes: [{classes}]
pools: [{{name: p, backends: ['http://a'], {pool}}}]
tenants: [{{name: a, keys: [{{name: k, KEY}}]}}, {{name: b, keys: [{{name: k, KEY}}]}}]"
        ));
        let (queued, waiting, running, sleeping, refusals) = Default::default();
        let mut bench = Self {
            rig,
            speed,
            queued,
            waiting,
            running,
            sleeping,
            scraped: -1.0,
            served: 0,
            refusals,
        };
        bench.scrape();
        bench
    }

    /// Returns whether the request went to the engine at once.
    pub fn ask(&mut self, ask: Ask) -> bool {
        let verdict = self.rig.ask(ask);
        self.follow(ask, verdict);
        matches!(verdict, Verdict::Run(_))
    }

    pub fn state_kv_tokens(&mut self, tokens: f64) {
        self.report(EngineReport { kv_tokens: Some(tokens), ..EngineReport::default() });
    }

    /// The requests in the engine's own queue.
    pub fn engine_queue(&self) -> usize {
        (self.running.len() + self.waiting.len()).saturating_sub(self.speed.slots)
    }

    pub fn run_for(&mut self, seconds: f64) {
        let end = self.rig.now + seconds;
        while self.rig.now < end {
            self.step(true);
        }
    }

    /// The engine goes on while the gateway gets no CPU. It hears of everything afterwards.
    pub fn freeze_gateway_for(&mut self, seconds: f64) {
        let end = self.rig.now + seconds;
        while self.rig.now < end {
            self.step(false);
        }
        self.rig.admission.tick(self.rig.now);
    }

    /// Runs until nothing is left, and returns how long that took.
    pub fn drain(&mut self) -> f64 {
        let start = self.rig.now;
        while self.rig.admission.outstanding() + self.sleeping.len() > 0 {
            self.step(true);
        }
        self.rig.now - start
    }

    fn follow(&mut self, ask: Ask, verdict: Verdict) {
        match verdict {
            Verdict::Run(Grant { ticket, .. }) => {
                self.waiting.push_back(Sequence { ticket, ask, generated: 0, reported: 0 })
            }
            Verdict::Wait(ticket) => _ = self.queued.insert(ticket, ask),
            Verdict::Refuse(refusal) => {
                self.refusals.push(refusal);
                if let Some(retries) = ask.retries.checked_sub(1) {
                    self.sleeping
                        .push((self.rig.now + refusal.retry_after, Ask { retries, ..ask }));
                }
            }
        }
    }

    fn step(&mut self, is_heard: bool) {
        let is_active = |sequence: &&mut Sequence| sequence.generated < sequence.ask.output;
        let mut takes = self.speed.step;
        while self.running.len() < self.speed.slots
            && let Some(next) = self.waiting.pop_front()
        {
            takes += self.speed.prefill * next.ask.prompt as f64;
            self.running.push(next);
        }
        for sequence in self.running.iter_mut().filter(is_active) {
            takes += self.speed.sequence;
            sequence.generated += 1;
        }
        if !is_heard {
            self.rig.now += takes;
            return;
        }
        self.rig.pass(takes);
        self.deliver();
        self.scrape();
        let now = self.rig.now;
        for (_, ask) in self.sleeping.extract_if(.., |it| it.0 <= now).collect::<Vec<_>>() {
            self.ask(ask);
        }
        for event in self.rig.events() {
            let (ticket, verdict) = decision(event);
            let ask = self.queued.remove(&ticket).unwrap();
            self.follow(ask, verdict);
        }
    }

    fn deliver(&mut self) {
        self.running.retain_mut(|Sequence { ticket, ask, generated, reported }| {
            let is_done = *generated == ask.output;
            if ask.reply == Reply::Streamed || (ask.reply == Reply::Silent && is_done) {
                let tokens = *generated - std::mem::replace(reported, *generated);
                self.rig.admission.progress(self.rig.now, *ticket, tokens);
            }
            if is_done {
                self.rig.finish(*ticket, ask.served());
                self.served += 1;
            }
            !is_done
        });
    }

    fn scrape(&mut self) {
        let interval =
            SCRAPE_INTERVALS[usize::from(self.rig.admission.wants_reports(self.rig.ids.pools[0]))];
        if self.speed.has_metrics && self.rig.now >= self.scraped + interval {
            self.scraped = self.rig.now;
            let report = EngineReport {
                running: Some(self.running.len() as f64),
                waiting: Some(self.waiting.len() as f64),
                activity: self.rig.now,
                ..EngineReport::default()
            };
            self.report(report);
        }
    }

    pub fn report(&mut self, report: EngineReport) {
        let (pool, backend) = (self.rig.ids.pools[0], self.rig.backends[0][0]);
        self.rig.admission.report(self.rig.now, pool, backend, report);
    }
}
