//! One gateway in the simulation: admission, and what it would have read from each request.

use std::io;
use std::path::Path;

use anteroom_admission::{
    Admission, Arrival, BackendId, Ending, KeyId, Payment, PoolId, Prefix, Seconds, Settlement,
    Shape, Ticket, Verdict,
};
use anteroom_config::{Class, Config, Host, Source, Span};
use anyhow::{Context, ensure};
use foldhash::HashMap;

use super::aimd::Aimd;
use super::{Delivery, Setup};
use crate::engine::Server;
use crate::score::Sample;
use crate::stable_hash;
use crate::traffic::{BLOCK_TOKENS, Client, Planned};

/// It differs from the figure that admission starts from, so that admission has to calibrate.
/// Prompts that share no prefix also vary by up to a fifth either way.
pub const BYTES_PER_TOKEN: f64 = 3.6;
/// The gateway sends a preemptible call for embeddings in parts of about this many inputs.
const INPUTS_PER_PART: u32 = 4;

/// Reads a configuration for simulation, where its secrets are not needed.
pub fn config_from(text: &str, path: &Path) -> anyhow::Result<Config> {
    struct AnySecret;
    impl Source for AnySecret {
        fn read(&self, path: &Path) -> io::Result<String> {
            Ok(Host.read(path).unwrap_or_else(|_| stable_hash(path).to_string()))
        }

        fn var(&self, name: &str) -> Option<String> {
            Some(stable_hash(name).to_string())
        }
    }
    Ok(anteroom_config::parse(text, path, &AnySecret)?)
}

/// Checks the `asked` clients against the configuration. With none, makes one for each tenant.
pub fn resolve_clients(asked: Vec<Client>, config: &Config) -> anyhow::Result<Vec<Client>> {
    let with_keys = || config.tenants.iter().filter(|tenant| !tenant.keys.is_empty());
    for client in &asked {
        let known = with_keys().any(|tenant| tenant.name == client.tenant);
        ensure!(known, "the configuration has no tenant `{}` with a key", client.tenant);
        if let Some(class) = &client.class {
            config
                .class_index(class)
                .with_context(|| format!("the configuration has no class `{class}`"))?;
        }
    }
    let clients = if asked.is_empty() {
        with_keys().map(|tenant| Client::new(&tenant.name, 1.0)).collect()
    } else {
        asked
    };
    ensure!(!clients.is_empty(), "the configuration has no key");
    Ok(clients)
}

pub struct Gateway {
    pub admission: Admission,
    pub pool: PoolId,
    /// Each backend, with the index of its server.
    pub backends: Vec<(BackendId, usize)>,
    /// The request behind each ticket.
    pub requests: HashMap<Ticket, usize>,
    reads_metrics: bool,
    /// The limiter, and the configuration through which it sets the cap.
    aimd: Option<(Aimd, Config)>,
    pool_index: usize,
    /// By client: its tenant's first key, and its class.
    callers: Vec<(KeyId, Class)>,
}

impl Gateway {
    /// The clients must have passed [`resolve_clients`].
    pub fn new(config: &Config, setup: &Setup) -> Self {
        let mut admission = Admission::default();
        let ids = admission.configure(0.0, config);
        let caller = |client: &Client| {
            let at = config.tenants.iter().position(|tenant| tenant.name == client.tenant)?;
            let tenant = &config.tenants[at];
            let class = client
                .class
                .as_ref()
                .or(tenant.keys.first()?.class.as_ref())
                .or(tenant.class.as_ref());
            let class = class.and_then(|name| config.class_index(name));
            Some((ids.keys[at][0], config.classes[class.unwrap_or(config.default_class())].clone()))
        };
        let pool = &config.pools[setup.pool];
        Self {
            callers: setup.clients.iter().filter_map(caller).collect(),
            admission,
            pool: ids.pools[setup.pool],
            backends: Vec::new(),
            requests: HashMap::default(),
            reads_metrics: pool.engine_metrics && pool.max_concurrency_per_backend.is_none(),
            aimd: setup.aimd.then(|| (Aimd::default(), config.clone())),
            pool_index: setup.pool,
        }
    }

    pub fn set_servers(&mut self, now: Seconds, servers: &[usize]) {
        let names: Vec<String> = servers.iter().map(|server| format!("engine-{server}")).collect();
        let ids = self.admission.set_backends(now, self.pool, &names);
        self.backends = ids.into_iter().zip(servers.iter().copied()).collect();
    }

    /// Reads the backends' metrics, or under AIMD applies the current limit.
    pub fn scrape(&mut self, now: Seconds, servers: &[Server]) {
        if let Some((aimd, config)) = &mut self.aimd {
            config.pools[self.pool_index].max_concurrency_per_backend = Some(aimd.limit());
            self.admission.configure(now, config);
        } else if self.reads_metrics {
            for &(id, server) in &self.backends {
                self.admission.report(now, self.pool, id, servers[server].report());
            }
        }
    }

    /// Tells the AIMD limiter, if there is one, of a request that has ended beside `running`.
    pub fn adjust_aimd(&mut self, sample: &Sample, running: usize) {
        let Some((aimd, config)) = &mut self.aimd else { return };
        let objectives = config.pools[self.pool_index].objectives;
        let seconds = |objective: Option<Span>| objective.map_or(f64::INFINITY, Span::seconds);
        let is_met = sample.meets(seconds(objectives.ttft), seconds(objectives.inter_token));
        aimd.observe(is_met, running as f64);
    }

    /// In a preemptible class, even a reply that is wanted whole is streamed from the engine.
    pub fn delivery(&self, setup: &Setup, planned: &Planned) -> Delivery {
        let is_streamed = setup.streamed || self.callers[planned.client].1.is_preemptible();
        match setup.deliveries.get(planned.client) {
            _ if planned.is_embedding() => Delivery::Whole,
            Some(&delivery) => delivery,
            None if is_streamed => Delivery::Resumable,
            None => Delivery::Whole,
        }
    }

    pub fn parts(&self, planned: &Planned) -> u32 {
        let is_split = planned.is_embedding() && self.callers[planned.client].1.is_preemptible();
        if is_split { planned.prompt.div_ceil(INPUTS_PER_PART * BLOCK_TOKENS) } else { 1 }
    }

    pub fn finish(&mut self, now: Seconds, ticket: Ticket, ending: Ending) -> Settlement {
        self.requests.remove(&ticket);
        self.admission.finish(now, ticket, ending)
    }

    pub fn arrive(
        &mut self,
        now: Seconds,
        setup: &Setup,
        planned: &Planned,
        is_retry: bool,
    ) -> Verdict {
        let mut bytes = f64::from(planned.prompt) * BYTES_PER_TOKEN;
        let mut prefix = Prefix::default();
        if !planned.shares_prefixes() {
            bytes *= 0.8 + (stable_hash(planned.at.to_bits()) % 400) as f64 / 1000.0;
        } else if !setup.hide_prefixes {
            let chain = planned.chain();
            let block_of =
                |end: u64| ((end - 1) as f64 / BYTES_PER_TOKEN) as usize / BLOCK_TOKENS as usize;
            prefix = Prefix::from_hashes(bytes as u64, |end| {
                Some(stable_hash((chain.get(block_of(end))?, end)))
            });
        }
        let (key, class) = &self.callers[planned.client];
        // It states no output limit, so admission cannot know a reply's length in advance.
        let sequences = u64::from(!planned.is_embedding());
        let shape = Shape { text_bytes: bytes as u64, sequences, ..Shape::default() };
        let arrival = Arrival {
            key: *key,
            pool: self.pool,
            class: &class.name,
            model: "",
            shape,
            prefix,
            bytes: shape.text_bytes,
            streamed: self.delivery(setup, planned) != Delivery::Whole,
            resumable: self.delivery(setup, planned) != Delivery::Unresumable,
            parts: self.parts(planned),
            max_wait: None,
            is_retry,
            reach: Default::default(),
            is_light: false,
            payment: Payment::Local,
        };
        self.admission.arrive(now, arrival)
    }
}
