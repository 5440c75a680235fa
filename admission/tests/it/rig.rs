use std::path::Path;

use anteroom_admission::*;
use anteroom_config::{Config, Host};

/// A configuration in which `KEY` stands for a fresh digest.
pub fn config(yaml: &str) -> Config {
    let mut parts = yaml.split("KEY");
    let first = parts.next().unwrap().to_owned();
    let text =
        parts.enumerate().fold(first, |text, (n, part)| format!("{text}sha256: '{n:064x}'{part}"));
    anteroom_config::parse(&text, Path::new("test"), &Host).unwrap()
}

pub struct Rig {
    pub admission: Admission,
    pub config: Config,
    pub ids: Ids,
    pub backends: Vec<Vec<BackendId>>,
    pub now: f64,
}

#[derive(Clone, Copy)]
pub struct Ask {
    pub tenant: usize,
    pub key: usize,
    pub pool: usize,
    pub class: &'static str,
    pub prompt: u64,
    pub output: u64,
    pub bytes: u64,
    pub reply: Reply,
    pub resumable: bool,
    pub parts: u32,
    /// How often its client obeys a `Retry-After`.
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Streamed,
    /// A stream that shows nothing until its end.
    Silent,
    Whole,
}

pub const ASK: Ask = Ask {
    tenant: 0,
    key: 0,
    pool: 0,
    class: "standard",
    prompt: 10,
    output: 10,
    bytes: 100,
    reply: Reply::Streamed,
    resumable: true,
    parts: 1,
    retries: 0,
};

/// The decision that an event brings to a waiter.
pub fn decision(event: Event) -> (Ticket, Verdict) {
    match event {
        Event::Run(grant) => (grant.ticket, Verdict::Run(grant)),
        Event::Refuse(ticket, refusal) => (ticket, Verdict::Refuse(refusal)),
        Event::Revoke(_) => panic!("{event:?}"),
    }
}

impl Ask {
    pub fn served(&self) -> Ending {
        Ending::Served(Some(Usage { prompt: self.prompt, output: self.output, cached: None }))
    }
}

impl Rig {
    pub fn new(yaml: &str) -> Self {
        let ids = Ids { keys: vec![], pools: vec![] };
        let mut rig = Self {
            admission: Admission::default(),
            config: config(yaml),
            ids,
            backends: vec![],
            now: 0.0,
        };
        rig.reload(yaml);
        rig
    }

    pub fn reload(&mut self, yaml: &str) {
        self.config = config(yaml);
        self.ids = self.admission.configure(self.now, &self.config);
        self.backends = (self.config.pools.iter().zip(&self.ids.pools))
            .map(|(pool, &id)| {
                let names: Vec<String> = pool.backends.iter().map(ToString::to_string).collect();
                self.admission.set_backends(self.now, id, &names)
            })
            .collect();
    }

    pub fn ask(&mut self, ask: Ask) -> Verdict {
        let arrival = Arrival {
            key: self.ids.keys[ask.tenant][ask.key],
            pool: self.ids.pools[ask.pool],
            class: ask.class,
            model: "m",
            shape: Shape {
                token_ids: ask.prompt,
                output_limit: Some(ask.output),
                sequences: 1,
                ..Shape::default()
            },
            prefix: Prefix::default(),
            bytes: ask.bytes,
            streamed: ask.reply != Reply::Whole,
            resumable: ask.resumable,
            parts: ask.parts,
            max_wait: None,
            is_retry: false,
            reach: Default::default(),
            is_light: false,
            payment: Payment::Local,
        };
        self.admission.arrive(self.now, arrival)
    }

    pub fn run(&mut self, ask: Ask) -> Ticket {
        match self.ask(ask) {
            Verdict::Run(grant) => grant.ticket,
            other => panic!("{other:?}"),
        }
    }

    pub fn wait(&mut self, ask: Ask) -> Ticket {
        match self.ask(ask) {
            Verdict::Wait(ticket) => ticket,
            other => panic!("{other:?}"),
        }
    }

    pub fn refused(&mut self, ask: Ask) -> Refusal {
        match self.ask(ask) {
            Verdict::Refuse(refusal) => refusal,
            other => panic!("{other:?}"),
        }
    }

    pub fn finish(&mut self, ticket: Ticket, ending: Ending) -> Settlement {
        self.admission.finish(self.now, ticket, ending)
    }

    /// Lets time pass, with every timer on time.
    pub fn pass(&mut self, seconds: f64) {
        self.now += seconds;
        while let Some(wake) = self.admission.next_wake().filter(|&wake| wake <= self.now) {
            self.admission.tick(wake);
        }
    }

    pub fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.admission.poll_event()).collect()
    }

    pub fn tokens_left(&self, tenant: usize, key: usize) -> f64 {
        self.admission.quota(self.now, self.ids.keys[tenant][key]).tokens.unwrap().level
    }
}
