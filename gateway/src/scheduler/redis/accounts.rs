//! Accounts as Redis holds them: their key names, and calls to the script that changes them.

use std::sync::{Arc, LazyLock};

use anteroom_admission::{BucketLevel, KeyId, Quota, Rate, Seconds};
use anteroom_config::Limits;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{Script, ScriptInvocation};

/// Part of every key's name. A release that changes what is stored under a key must raise it.
const FORMAT: &str = "v1";
/// A lease that is not renewed ends after this long.
pub const LEASE_LIFE: Seconds = 10.0;
/// Keeps braces, which choose a cluster's slot, and colons out of names.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("accounts.lua")));

/// The names of everything under one key prefix.
#[derive(Clone)]
pub struct KeyNames {
    root: String,
    pub channel: String,
}

impl KeyNames {
    pub fn new(prefix: &str) -> Self {
        Self { root: format!("{prefix}:{FORMAT}"), channel: format!("{prefix}:{FORMAT}:freed") }
    }

    pub fn gateways(&self) -> String {
        format!("{}:gateways", self.root)
    }

    /// A key's account and its tenant's, which share a cluster slot.
    pub fn caller(&self, tenant: &str, key: &str, limits: [&Limits; 2]) -> [Account; 2] {
        let tenant = format!("{}:tenant:{{{}}}", self.root, utf8_percent_encode(tenant, ESCAPED));
        let key = format!("{tenant}:key:{}", utf8_percent_encode(key, ESCAPED));
        [Account::new(&key, limits[0]), Account::new(&tenant, limits[1])]
    }

    pub fn backend(&self, pool: &str, backend: &str, cap: u32) -> Account {
        let [pool, backend] = [pool, backend].map(|name| utf8_percent_encode(name, ESCAPED));
        let limits = Limits { max_concurrency: Some(cap), ..Limits::default() };
        Account::new(&format!("{}:backend:{{{pool}:{backend}}}", self.root), &limits)
    }
}

#[derive(Clone, Debug)]
pub struct Account {
    buckets: Arc<str>,
    pub leases: Arc<str>,
    pub requests: Option<Rate>,
    pub tokens: Option<Rate>,
    pub cap: Option<u32>,
}

impl Account {
    fn new(name: &str, limits: &Limits) -> Self {
        Self {
            buckets: format!("{name}:buckets").into(),
            leases: format!("{name}:leases").into(),
            requests: Rate::new(limits.requests_per_minute, limits.burst_requests),
            tokens: Rate::new(limits.tokens_per_minute, limits.burst_tokens),
            cap: limits.max_concurrency,
        }
    }

    pub fn has_buckets(&self) -> bool {
        self.requests.is_some() || self.tokens.is_some()
    }

    /// Its buckets at these levels, or full if there are none.
    pub fn quota(&self, levels: Option<[f64; 2]>) -> Quota {
        let meter = |rate: Option<Rate>, at: usize| {
            rate.map(|rate| BucketLevel {
                rate,
                level: levels.map_or(rate.burst, |levels| levels[at]),
            })
        };
        Quota { requests: meter(self.requests, 0), tokens: meter(self.tokens, 1) }
    }

    /// What it pays of a reservation of `tokens`: at most a full bucket.
    pub fn payable(&self, tokens: f64) -> f64 {
        self.tokens.map_or(tokens, |rate| tokens.min(rate.burst))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Charges and leases, if every limit allows.
    Take,
    /// Charges or refunds regardless of limits, and ends the lease.
    Give,
    /// Renews leases.
    Keep,
}

/// One call of `accounts.lua`, which says what the parts mean.
#[derive(Clone, Debug)]
pub struct Update {
    pub action: Action,
    pub lease: String,
    /// Each with the requests and tokens to charge it; `None` leaves its buckets alone.
    pub accounts: Vec<(Account, Option<[f64; 2]>)>,
    /// The key whose local buckets are set from Redis's reply.
    pub key: Option<KeyId>,
}

impl Update {
    pub fn lease_only(action: Action, lease: &str, accounts: &[Account]) -> Self {
        Self {
            action,
            key: None,
            lease: lease.to_owned(),
            accounts: accounts.iter().map(|account| (account.clone(), None)).collect(),
        }
    }

    /// `now` is for tests; otherwise Redis's clock is used.
    pub fn call(&self, names: &KeyNames, now: Option<Seconds>) -> ScriptInvocation<'static> {
        fn optional(call: &mut ScriptInvocation, number: Option<f64>) {
            match number {
                Some(number) => call.arg(number),
                None => call.arg(""),
            };
        }
        let mut call = SCRIPT.prepare_invoke();
        call.arg(["take", "give", "keep"][self.action as usize]);
        optional(&mut call, now);
        call.arg(&self.lease).arg(LEASE_LIFE).arg(&names.channel);
        for (account, charge) in &self.accounts {
            call.key(&*account.buckets).key(&*account.leases);
            for rate in
                [account.requests, account.tokens].map(|rate| rate.filter(|_| charge.is_some()))
            {
                optional(&mut call, rate.map(|rate| rate.per_minute));
                optional(&mut call, rate.map(|rate| rate.burst));
            }
            optional(&mut call, account.cap.map(f64::from));
            call.arg(&charge.unwrap_or_default()[..]);
        }
        call
    }
}

/// The script's reply.
pub struct UpdateResult(pub Vec<f64>);

impl UpdateResult {
    fn at(&self, index: usize) -> f64 {
        self.0.get(index).copied().unwrap_or(0.0)
    }

    pub fn charged(&self) -> bool {
        self.at(0) > 0.0
    }

    pub fn leased(&self) -> bool {
        self.at(1) > 0.0
    }

    pub fn levels(&self, account: usize) -> [f64; 2] {
        [self.at(2 + 3 * account), self.at(3 + 3 * account)]
    }

    pub fn is_full(&self, account: usize) -> bool {
        self.at(4 + 3 * account) <= 0.0
    }
}
