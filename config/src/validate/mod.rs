//! The mistakes in a gateway configuration that its types cannot rule out.

mod accounts;
mod models;

use std::collections::{HashMap, HashSet};

pub(crate) use self::models::unserved_in_lists;
use crate::{ANONYMOUS, Config, Http, Key, Limits, Objectives, Pool, Problem, Span};

/// Each class adds metric series, and a step to every search for the next request.
const MOST_CLASSES: usize = 16;

pub(crate) fn check(config: &Config) -> Vec<Problem> {
    let mut checker = Checker { config, problems: Vec::new() };
    checker.process();
    checker.redis();
    checker.store();
    checker.jwt();
    checker.classes();
    checker.pools();
    checker.models();
    checker.tenants();
    checker.problems
}

fn is_one(given: [bool; 3]) -> bool {
    given.into_iter().filter(|&given| given).count() == 1
}

struct Checker<'a> {
    config: &'a Config,
    problems: Vec<Problem>,
}

impl<'a> Checker<'a> {
    fn require(&mut self, holds: bool, at: &str, field: &str, message: &str) {
        if !holds {
            self.problems.push(Problem::new(format!("{at}{field}"), message));
        }
    }

    fn positive(&mut self, at: &str, spans: &[(&str, Option<Span>)]) {
        for (field, span) in spans {
            self.require(*span != Some(Span::default()), at, field, "must be longer than 0s");
        }
    }

    fn name(&mut self, at: &str, name: &'a str, seen: &mut HashSet<&'a str>) {
        let plain = (1..=128).contains(&name.len()) && !name.contains(char::is_control);
        self.require(plain, at, ".name", "must be 1 to 128 bytes, with no control characters");
        self.require(seen.insert(name), at, ".name", "an earlier entry has the same name");
    }

    fn process(&mut self) {
        let Config { http, admin, listen, .. } = self.config;
        let apart = admin.listen != Some(*listen) || listen.port() == 0;
        self.require(apart, "admin", ".listen", "must differ from `listen`");
        let fits = http.max_body_bytes <= http.max_buffered_bytes;
        self.require(fits, "http", ".max_body_bytes", "must not exceed `max_buffered_bytes`");
        let timeouts = [
            (".idle_timeout", Some(http.idle_timeout)),
            (".body_timeout", Some(http.body_timeout)),
            (".write_timeout", Some(http.write_timeout)),
        ];
        self.positive("http", &timeouts);
        for (o, origin) in http.cors_origins.iter().enumerate() {
            let is_valid = origin == "*" || Http::origin(origin).is_some();
            let message =
                "expected an origin with no path, such as https://app.example, or `*` alone";
            self.require(is_valid, "http", &format!(".cors_origins[{o}]"), message);
        }
    }

    fn redis(&mut self) {
        let Some(redis) = &self.config.redis else { return };
        let given = [redis.url.is_some(), redis.sentinel.is_some(), redis.cluster.is_some()];
        self.require(
            is_one(given),
            "redis",
            "",
            "give exactly one of `url`, `sentinel` and `cluster`",
        );
        let lists = [
            (".url", redis.url.as_ref().map(std::slice::from_ref)),
            (".sentinel.urls", redis.sentinel.as_ref().map(|sentinel| sentinel.urls.as_slice())),
            (".cluster", redis.cluster.as_deref()),
        ];
        for (field, urls) in lists {
            let is_url = |url: &String| {
                ["redis://", "rediss://", "valkey://", "valkeys://", "unix://"]
                    .iter()
                    .any(|scheme| url.starts_with(scheme))
            };
            let valid = urls.is_none_or(|urls| !urls.is_empty() && urls.iter().all(is_url));
            self.require(valid, "redis", field, "expected a URL such as redis://127.0.0.1:6379");
        }
        let plain = !redis.key_prefix.is_empty() && !redis.key_prefix.contains(['{', '}']);
        self.require(plain, "redis", ".key_prefix", "must not be empty or hold braces");
        self.positive("redis", &[(".timeout", Some(redis.timeout))]);
    }

    fn classes(&mut self) {
        let classes = &self.config.classes;
        let count = (1..=MOST_CLASSES).contains(&classes.len());
        self.require(count, "classes", "", &format!("list 1 to {MOST_CLASSES} classes"));
        let (mut names, mut shares) = (HashSet::new(), 0.0);
        for (c, class) in classes.iter().enumerate() {
            let at = format!("classes[{c}]");
            self.name(&at, &class.name, &mut names);
            let fits = class.min_share >= 0.0 && shares + class.min_share <= 1.0 + 1e-9;
            let message = "must be a fraction such as 0.05, and all shares together at most 1";
            self.require(fits, &at, ".min_share", message);
            shares += if fits { class.min_share } else { 0.0 };
            self.objectives(&at, class.objectives);
        }
    }

    fn objectives(&mut self, at: &str, Objectives { ttft, inter_token }: Objectives) {
        self.positive(at, &[(".objectives.ttft", ttft), (".objectives.inter_token", inter_token)]);
    }

    fn pools(&mut self) {
        self.require(!self.config.pools.is_empty(), "pools", "", "list at least one pool");
        let (mut names, mut owners) = (HashSet::new(), HashMap::new());
        for (p, pool) in self.config.pools.iter().enumerate() {
            let at = format!("pools[{p}]");
            self.name(&at, &pool.name, &mut names);
            self.backends(&at, pool);
            let listed = pool.models.as_ref().is_none_or(|models| !models.is_empty());
            self.require(listed, &at, ".models", "list a model, or omit this to learn them");
            for (m, model) in pool.models.iter().flatten().enumerate() {
                if let Some(owner) = owners.insert(model, &pool.name) {
                    let message = format!("pool `{owner}` already serves `{model}`");
                    self.require(false, &at, &format!(".models[{m}]"), &message);
                }
            }
            let path = &pool.health.path;
            let routable = path.starts_with('/') && path.parse::<http::uri::PathAndQuery>().is_ok();
            self.require(routable, &at, ".health.path", "must be a path such as /health");
            self.objectives(&at, pool.objectives);
            let spans = [
                (".health.interval", Some(pool.health.interval)),
                (".health.timeout", Some(pool.health.timeout)),
                (".timeouts.connect", Some(pool.timeouts.connect)),
                (".timeouts.response", Some(pool.timeouts.response)),
                (".timeouts.silence", Some(pool.timeouts.silence)),
            ];
            self.positive(&at, &spans);
        }
    }

    fn backends(&mut self, at: &str, pool: &Pool) {
        let sources = [!pool.backends.is_empty(), pool.dns.is_some(), pool.kubernetes.is_some()];
        self.require(
            is_one(sources),
            at,
            "",
            "give exactly one of `backends`, `dns` and `kubernetes`",
        );
        let selects = pool
            .kubernetes
            .as_ref()
            .is_none_or(|pods| !pods.selector.to_string().trim().is_empty());
        self.require(selects, at, ".kubernetes.selector", "is empty, which would match every pod");
        let mut seen = HashSet::new();
        for (b, url) in pool.backends.iter().enumerate() {
            self.require(seen.insert(url), at, &format!(".backends[{b}]"), "is listed twice");
        }
        for (d, url) in pool.drain.iter().enumerate() {
            let is_known = pool.is_discovered() || seen.contains(url);
            self.require(is_known, at, &format!(".drain[{d}]"), "is not one of `backends`");
        }
    }

    fn tenants(&mut self) {
        let config = self.config;
        let usable = config.anonymous || !config.tenants.is_empty();
        let message = "list tenants with their keys, or set `anonymous: true` to need no key";
        self.require(usable, "tenants", "", message);
        let (mut names, mut digests) = (HashSet::new(), HashMap::new());
        for (t, tenant) in config.tenants.iter().enumerate() {
            let at = format!("tenants[{t}]");
            self.name(&at, &tenant.name, &mut names);
            let sane = (1e-3..=1e6).contains(&tenant.weight);
            self.require(sane, &at, ".weight", "must be between 0.001 and 1000000");
            self.entitlement(&at, tenant.class.as_deref(), &tenant.limits);
            self.budgets(&at, &tenant.budgets);
            let mut key_names = HashSet::new();
            if config.anonymous && tenant.name == ANONYMOUS {
                key_names.insert(ANONYMOUS);
            }
            for (k, key) in tenant.keys.iter().enumerate() {
                let at = format!("{at}.keys[{k}]");
                self.key(&at, key, &mut key_names);
                if let Some(twin) = key.sha256.and_then(|digest| digests.insert(digest, (t, k))) {
                    let message =
                        format!("is the same key as tenants[{}].keys[{}]", twin.0, twin.1);
                    self.require(false, &at, "", &message);
                }
            }
        }
    }

    fn key(&mut self, at: &str, key: &'a Key, names: &mut HashSet<&'a str>) {
        self.name(at, &key.name, names);
        let has_accounts = self.config.jwt.is_some() || self.config.store.is_some();
        let message = "`(other)` and names that begin with `jwt:` are reserved";
        self.require(!(has_accounts && crate::Jwt::reserves(&key.name)), at, ".name", message);
        self.entitlement(at, key.class.as_deref(), &key.limits);
        self.budgets(at, &key.budgets);
        let known = |name| self.config.pools.iter().any(|pool| &pool.name == name);
        self.require(key.pool.as_ref().is_none_or(known), at, ".pool", "names no pool");
    }

    fn entitlement(&mut self, at: &str, class: Option<&str>, limits: &Limits) {
        if class.is_some_and(|name| self.config.class_index(name).is_none()) {
            let names: Vec<&str> = self.config.classes.iter().map(|c| c.name.as_str()).collect();
            self.require(false, at, ".class", &format!("must be one of {}", names.join(", ")));
        }
        let refilled = limits.burst_requests.is_none() || limits.requests_per_minute.is_some();
        self.require(refilled, at, ".limits.burst_requests", "needs `requests_per_minute`");
        let refilled = limits.burst_tokens.is_none() || limits.tokens_per_minute.is_some();
        self.require(refilled, at, ".limits.burst_tokens", "needs `tokens_per_minute`");
    }
}
