//! Random arrivals, endings, cancels, retries, revocations, outages and reloads, checked after
//! every step against books kept here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anteroom_admission::*;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom, seq::IteratorRandom};

use crate::rig::*;

const TENANTS: usize = 3;
/// So large and so slow that it never fills up or runs dry, and every token can be accounted for.
const BUCKET: &str = "tokens_per_minute: 1, burst_tokens: 100000000";
const FIRST_DRAW: u64 = 1_000_000;

fn random_config(random: &mut StdRng, paced: bool) -> String {
    let mut maybe = |name: &str| {
        if random.random_bool(0.6) {
            format!("{name}: {},", random.random_range(1..4))
        } else {
            String::new()
        }
    };
    let tenants: String = (0..TENANTS)
        .map(|t| {
            let keys: String = (0..2)
                .map(|k| format!("{{name: k{k}, KEY, limits: {{{}}}}},", maybe("max_concurrency")))
                .collect();
            format!(
                "{{name: t{t}, {} limits: {{{} {BUCKET}}}, keys: [{keys}]}},",
                maybe("weight"),
                maybe("max_concurrency")
            )
        })
        .collect();
    let pools: String = (0..2)
        .map(|p| {
            let backends = ["'http://a'", "'http://a', 'http://b'", "'http://b', 'http://c'"]
                .choose(random)
                .unwrap();
            let cap = format!("max_concurrency_per_backend: {}", random.random_range(1..4));
            let limit = if paced { "objectives: {ttft: 3s, inter_token: 50ms}" } else { &cap };
            format!(
                "{{name: p{p}, backends: [{backends}], max_queue: {}, {limit}}},",
                random.random_range(0..12)
            )
        })
        .collect();
    let classes = [
        "",
        "classes: [{name: batch, queue_timeout: 3s}, {name: standard, queue_timeout: 1s, min_share: 0.3}]",
        "classes: [{name: interactive, queue_timeout: 0s}, {name: standard, queue_timeout: 1s, preemptible: true},
          {name: batch, queue_timeout: 3s, best_effort: true}]",
    ];
    format!("{}\npools: [{pools}]\ntenants: [{tenants}]", classes.choose(random).unwrap())
}

const CLASSES: [&str; 3] = ["interactive", "standard", "batch"];

/// A class that the configuration lacks counts as its lowest.
fn known_class(rig: &Rig, name: &'static str) -> &'static str {
    let is_lowest = |known: &&str| *known == rig.config.classes.last().unwrap().name;
    rig.config.class_index(name).map_or(CLASSES.into_iter().find(is_lowest).unwrap(), |_| name)
}

struct Books {
    rig: Rig,
    waiting: BTreeMap<Ticket, Ask>,
    running: BTreeMap<Ticket, (Ask, BackendId)>,
    /// Refused between two legs, and not yet finished.
    refused: BTreeMap<Ticket, Ask>,
    health: HashMap<(usize, BackendId), Health>,
    charged: [u64; TENANTS],
    /// Running requests that have been revoked, and those that must never be.
    revoked: BTreeSet<Ticket>,
    pinned: BTreeSet<Ticket>,
    /// For each request that has been resumed: when it last was, and how often it was preempted.
    resumed: HashMap<Ticket, (f64, u32)>,
    preemptions: u32,
}

impl Books {
    /// The class's place in the configuration, and whether it yields to a higher one.
    fn class(&self, ask: &Ask) -> (usize, bool) {
        let at = self.rig.config.class_index(ask.class).unwrap();
        (at, at > 0 && self.rig.config.classes[at].is_preemptible())
    }

    fn pin(&mut self, ticket: Ticket) {
        self.pinned.insert(ticket);
        self.revoked.remove(&ticket);
        self.rig.admission.pin(self.rig.now, ticket);
    }

    fn resume_unless_pinned(&mut self, ticket: Ticket, why: Interruption) {
        if self.pinned.contains(&ticket) {
            return self.pin(ticket);
        }
        let (ask, _) = self.running.remove(&ticket).unwrap();
        self.revoked.remove(&ticket);
        let (paused, cuts) = self.resumed.entry(ticket).or_default();
        (*paused, *cuts) = (self.rig.now, *cuts + u32::from(why == Interruption::Revoked));
        let verdict = self.rig.admission.resume(self.rig.now, ticket, why, 3);
        self.decided(ticket, ask, verdict);
    }

    /// Follows the decision on a request that already has a ticket.
    fn decided(&mut self, ticket: Ticket, ask: Ask, verdict: Verdict) {
        if let Verdict::Refuse(refusal) = verdict
            && self.resumed.contains_key(&ticket)
        {
            assert!(![Reason::QueueFull, Reason::Overloaded].contains(&refusal.reason));
            self.refused.insert(ticket, ask);
        }
        self.follow(ask, verdict);
    }

    fn count(&self, matches: impl Fn(&Ask, BackendId) -> bool) -> u32 {
        self.running.values().filter(|(ask, backend)| matches(ask, *backend)).count() as u32
    }

    fn own_caps_allow(&self, ask: &Ask) -> bool {
        let tenant = &self.rig.config.tenants[ask.tenant];
        let (tenant_cap, key_cap) =
            (tenant.limits.max_concurrency, tenant.keys[ask.key].limits.max_concurrency);
        tenant_cap.is_none_or(|cap| self.count(|other, _| other.tenant == ask.tenant) < cap)
            && key_cap.is_none_or(|cap| {
                self.count(|other, _| (other.tenant, other.key) == (ask.tenant, ask.key)) < cap
            })
    }

    fn load(&self, pool: usize, backend: BackendId) -> u32 {
        self.count(|other, on| (other.pool, on) == (pool, backend))
    }

    fn follow(&mut self, ask: Ask, verdict: Verdict) {
        match verdict {
            Verdict::Run(grant) => {
                assert!(self.own_caps_allow(&ask), "a key's or tenant's cap is exceeded");
                let cap = self.rig.config.pools[ask.pool].max_concurrency_per_backend;
                assert!(
                    cap.is_none_or(|cap| self.load(ask.pool, grant.backend) < cap),
                    "a backend's cap is exceeded"
                );
                assert_ne!(self.health.get(&(ask.pool, grant.backend)), Some(&Health::Down));
                self.running.insert(grant.ticket, (ask, grant.backend));
            }
            Verdict::Wait(ticket) => _ = self.waiting.insert(ticket, ask),
            Verdict::Refuse(refusal) => {
                assert!(refusal.retry_after > 0.0 && refusal.retry_after <= 60.0, "{refusal:?}")
            }
        }
    }

    fn check(&mut self) {
        for event in self.rig.events() {
            if let Event::Revoke(ticket) = event {
                let (ask, _) = self.running[&ticket];
                assert!(self.class(&ask).1 && !self.pinned.contains(&ticket), "it may not be cut");
                assert!(self.revoked.insert(ticket), "it was revoked twice");
                continue;
            }
            let (ticket, verdict) = decision(event);
            let ask =
                self.waiting.remove(&ticket).expect("an event for a request that was not waiting");
            self.decided(ticket, ask, verdict);
        }
        let live = self.waiting.len() + self.running.len() + self.refused.len();
        assert_eq!(self.rig.admission.outstanding(), live);
        let pauses = self.waiting.keys().filter_map(|ticket| self.resumed.get(ticket));
        assert!(
            pauses.into_iter().all(|pause| self.rig.now <= pause.0 + 120.0),
            "a pause has no end"
        );
        // A class that yields may be held, and with it those below.
        let unheld = |ask: &Ask| {
            let classes = &self.rig.config.classes[..=self.class(ask).0];
            !classes.iter().skip(1).any(|class| class.is_preemptible())
        };
        for ask in self.waiting.values().filter(|ask| self.own_caps_allow(ask) && unheld(ask)) {
            // A paced backend may hold back, but never while it has nothing to do.
            let cap = self.rig.config.pools[ask.pool].max_concurrency_per_backend.unwrap_or(1);
            let up = self.rig.backends[ask.pool]
                .iter()
                .filter(|&&id| self.health.get(&(ask.pool, id)) != Some(&Health::Down));
            // The first waiter may be keeping off a backend that has just failed it.
            let excused = self.waiting.keys().any(|ticket| self.resumed.contains_key(ticket));
            assert!(
                up.filter(|&&id| self.load(ask.pool, id) < cap).count() <= usize::from(excused),
                "a backend is idle while a request waits"
            );
        }
    }

    fn end(&mut self, ticket: Ticket, ending: Ending) {
        let ask = self.running.remove(&ticket).map(|run| run.0).or(self.waiting.remove(&ticket));
        let ask = ask.or(self.refused.remove(&ticket)).unwrap();
        self.revoked.remove(&ticket);
        let paid = self.rig.finish(ticket, ending);
        assert_eq!(paid.preemptions, self.resumed.remove(&ticket).map_or(0, |pause| pause.1));
        assert!([0, ask.prompt].contains(&paid.prompt), "the prompt is not paid for once");
        self.preemptions += paid.preemptions;
        self.charged[ask.tenant] += paid.prompt + paid.output;
    }

    fn step(&mut self, random: &mut StdRng, paced: bool) {
        let some_running =
            self.running.iter().choose(random).map(|(&ticket, &(ask, _))| (ticket, ask));
        let now = self.rig.now;
        match (random.random_range(0..120), some_running) {
            (0..40, _) => {
                let class = known_class(&self.rig, CLASSES.choose(random).unwrap());
                let [tenant, key, pool] =
                    [TENANTS, 2, 2].map(|count| random.random_range(0..count));
                let (prompt, resumable) = (random.random_range(1..900), random.random_bool(0.8));
                let ask = Ask { tenant, key, pool, class, prompt, resumable, ..ASK };
                let verdict = self.rig.ask(ask);
                self.follow(ask, verdict);
            }
            (40..58, Some((ticket, ask))) => {
                self.end(
                    ticket,
                    *[
                        ask.served(),
                        ask.served(),
                        Ending::Interrupted(None),
                        Ending::Rejected,
                        Ending::Unsent,
                    ]
                    .choose(random)
                    .unwrap(),
                );
            }
            (58..70, Some((ticket, ask))) => {
                self.pinned.extend(Some(ticket).filter(|_| !ask.resumable));
                self.rig.admission.progress(now, ticket, random.random_range(1..20))
            }
            (70..74, Some((ticket, ask))) => {
                self.running.remove(&ticket);
                self.revoked.remove(&ticket);
                let verdict = self.rig.admission.retry(now, ticket);
                self.decided(ticket, ask, verdict);
            }
            (74..80, _) => self
                .waiting
                .keys()
                .choose(random)
                .copied()
                .into_iter()
                .for_each(|ticket| self.end(ticket, Ending::Unsent)),
            (80..82, _) => {
                self.rig.reload(&random_config(random, paced));
                let running = self.running.values_mut().map(|run| &mut run.0);
                for ask in running.chain(self.waiting.values_mut()) {
                    ask.class = known_class(&self.rig, ask.class);
                }
                self.health.retain(|(pool, id), _| self.rig.backends[*pool].contains(id));
            }
            (82..86, _) => {
                let pool = random.random_range(0..2);
                let (id, health) = (
                    *self.rig.backends[pool].choose(random).unwrap(),
                    *[Health::Up, Health::Up, Health::Down].choose(random).unwrap(),
                );
                self.health.insert((pool, id), health);
                self.rig.admission.set_health(now, self.rig.ids.pools[pool], id, health);
            }
            (100..112, _) => {
                if let Some(&ticket) = self.revoked.iter().choose(random) {
                    self.resume_unless_pinned(ticket, Interruption::Revoked);
                }
            }
            (112..115, Some((ticket, _))) => {
                let whys =
                    [Interruption::Revoked, Interruption::BackendFailed, Interruption::PartDone];
                self.resume_unless_pinned(ticket, *whys.choose(random).unwrap());
            }
            (115, Some((ticket, _))) => self.pin(ticket),
            (116..120, _) => {
                if let Some(&ticket) = self.refused.keys().next() {
                    self.end(ticket, Ending::Interrupted(None));
                }
            }
            _ => self.rig.pass(random.random_range(0.0..0.4)),
        }
        self.check();
    }
}

/// Returns how many preemptions there were.
fn run(seed: u64, paced: bool) -> u32 {
    let mut random = StdRng::seed_from_u64(seed);
    let rig = Rig::new(&random_config(&mut random, paced));
    let mut books = Books {
        rig,
        waiting: BTreeMap::new(),
        running: BTreeMap::new(),
        health: HashMap::new(),
        charged: [0; TENANTS],
        refused: BTreeMap::new(),
        revoked: BTreeSet::new(),
        pinned: BTreeSet::new(),
        resumed: HashMap::new(),
        preemptions: 0,
    };
    for tenant in 0..TENANTS {
        let ticket = books.rig.run(Ask { tenant, ..ASK });
        books.rig.finish(
            ticket,
            Ending::Interrupted(Some(Usage { prompt: FIRST_DRAW, output: 0, cached: None })),
        );
    }
    (0..1500).for_each(|_| books.step(&mut random, paced));
    while let Some(&ticket) =
        books.waiting.keys().chain(books.running.keys()).chain(books.refused.keys()).next()
    {
        books.end(ticket, Ending::Interrupted(None));
        books.check();
    }
    assert_eq!((books.rig.admission.outstanding(), books.rig.admission.next_wake()), (0, None));
    assert!(
        books.rig.admission.tenants(books.rig.now, |_| true).iter().all(|tenant| tenant
            .account
            .running
            + tenant.account.waiting
            == 0)
    );
    assert!(
        books
            .rig
            .admission
            .signals()
            .iter()
            .flat_map(|pool| &pool.backends)
            .all(|backend| backend.in_flight == 0)
    );
    for tenant in 0..TENANTS {
        let expected = 1e8 - (FIRST_DRAW + books.charged[tenant]) as f64 + books.rig.now / 60.0;
        assert!(
            (books.rig.tokens_left(tenant, 0) - expected).abs() < 0.01,
            "seed {seed}: tokens leaked"
        );
    }
    books.preemptions
}

#[test]
fn fixed_caps_hold_and_nothing_leaks_or_idles() {
    assert!((0..40).map(|seed| run(seed, false)).sum::<u32>() > 400);
}

#[test]
fn the_same_holds_with_pacing() {
    assert!((0..20).map(|seed| run(seed, true)).sum::<u32>() > 200);
}
