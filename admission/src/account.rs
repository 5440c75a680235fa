//! Keys and tenants: their buckets and their concurrency caps.

use anteroom_config::Limits;

use crate::estimate::MeanOutput;
use crate::registry::{Registry, TenantId};
use crate::tickets::TicketSet;
use crate::{Bucket, KeyId, Limit, Rate, Reason, Refusal, Seconds, Sharing, Ticket};

#[derive(Default)]
pub struct Account {
    /// Boxed to keep the account small: only a reload or a change in the number of gateways reads
    /// it.
    pub limits: Box<Limits>,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    pub cap: Option<u32>,
    /// Free slots under a cap that is shared with other gateways, if known.
    pub shared_slots: Option<u32>,
    pub running: u32,
    /// The running requests that started under a cap, to predict when a slot will be free.
    pub(crate) capped: TicketSet,
    pub waiting: u32,
}

impl Account {
    /// Puts `limits` into effect. With several gateways the buckets here hold this one's share, and
    /// are used only while Redis is unreachable.
    pub fn apply(&mut self, now: Seconds, sharing: Sharing) {
        let limits = *self.limits;
        let requests = Rate::new(limits.requests_per_minute, limits.burst_requests);
        let tokens = Rate::new(limits.tokens_per_minute, limits.burst_tokens);
        for (bucket, rate) in [(&mut self.requests, requests), (&mut self.tokens, tokens)] {
            match (bucket.as_mut(), rate.map(|rate| rate.shared_by(sharing.gateways()))) {
                (Some(bucket), Some(rate)) => bucket.resize(now, rate),
                (_, rate) => *bucket = rate.map(|rate| Bucket::full(now, rate)),
            }
        }
        self.cap = limits.max_concurrency.map(|cap| sharing.cap(cap));
        self.shared_slots = None;
    }

    /// Sets the local buckets to this gateway's share of what the shared ones hold.
    pub fn sync_buckets(&mut self, now: Seconds, shared: Quota, gateways: f64) {
        for (bucket, meter) in
            [(&mut self.requests, shared.requests), (&mut self.tokens, shared.tokens)]
        {
            if let Some((bucket, meter)) = bucket.as_mut().zip(meter) {
                bucket.charge(now, bucket.level(now) - meter.level / gateways);
            }
        }
    }

    /// How many more of its requests may run.
    pub fn free_slots(&self) -> usize {
        let own =
            self.cap.map_or(usize::MAX, |cap| (cap as usize).saturating_sub(self.running as usize));
        self.shared_slots.map_or(own, |spare| own.min(spare as usize))
    }

    pub fn start(&mut self, ticket: Ticket) {
        self.running += 1;
        if self.cap.is_some() {
            self.capped.insert(ticket);
        }
        self.shared_slots = self.shared_slots.map(|spare| spare.saturating_sub(1));
    }

    pub fn end(&mut self, ticket: Ticket) {
        self.running -= 1;
        self.capped.remove(ticket);
    }

    pub fn in_use(&self) -> bool {
        self.waiting > 0 || self.running > 0
    }

    /// The buckets of all `gateways` together, of which this one's are a share.
    pub fn whole_quota(&self, now: Seconds, gateways: u32) -> Quota {
        let (limits, own) = (*self.limits, self.quota(now));
        let whole = |own: Option<BucketLevel>, rate: Option<Rate>| {
            let (own, rate) = own.zip(rate)?;
            Some(BucketLevel { rate, level: (own.level * f64::from(gateways)).min(rate.burst) })
        };
        Quota {
            requests: whole(
                own.requests,
                Rate::new(limits.requests_per_minute, limits.burst_requests),
            ),
            tokens: whole(own.tokens, Rate::new(limits.tokens_per_minute, limits.burst_tokens)),
        }
    }

    pub fn quota(&self, now: Seconds) -> Quota {
        let meter = |bucket: &Bucket| BucketLevel { rate: bucket.rate(), level: bucket.level(now) };
        Quota {
            requests: self.requests.as_ref().map(meter),
            tokens: self.tokens.as_ref().map(meter),
        }
    }
}

pub struct Key {
    pub name: String,
    pub tenant: TenantId,
    pub account: Account,
    pub mean_output: MeanOutput,
}

impl Key {
    pub fn new(tenant: TenantId, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            tenant,
            account: Account::default(),
            mean_output: MeanOutput::default(),
        }
    }
}

#[derive(Default)]
pub struct Tenant {
    pub name: String,
    pub weight: f64,
    pub account: Account,
}

/// A reading of one bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BucketLevel {
    pub rate: Rate,
    pub level: f64,
}

impl BucketLevel {
    pub fn full_in(&self) -> Seconds {
        match self.rate.burst > 0.0 {
            true => self.rate.wait(self.level, self.rate.burst),
            false => 0.0,
        }
    }
}

/// A reading of an account's buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    pub requests: Option<BucketLevel>,
    pub tokens: Option<BucketLevel>,
}

impl Quota {
    /// For each kind, the bucket that has less left.
    pub fn tighter(self, other: Self) -> Self {
        let pick = |a: Option<BucketLevel>, b: Option<BucketLevel>| match (a, b) {
            (Some(first), Some(second)) if second.level < first.level => b,
            _ => a.or(b),
        };
        Self {
            requests: pick(self.requests, other.requests),
            tokens: pick(self.tokens, other.tokens),
        }
    }

    /// The refusal, if these buckets cannot pay for one request and `reserve` tokens. A reservation
    /// is capped at a full bucket. All buckets pay together, so the longest wait is the
    /// `Retry-After`. `quotas` are a key's and its tenant's.
    pub fn refusal(quotas: &[Self], prompt: f64, reserve: f64) -> Option<Refusal> {
        let mut worst: Option<Refusal> = None;
        for (account, quota) in quotas.iter().enumerate() {
            let mut consider = |reason, retry_after: Seconds, field, value| {
                if retry_after > worst.map_or(0.0, |worst| worst.retry_after) {
                    worst = Some(Refusal {
                        reason,
                        retry_after,
                        bottleneck: None,
                        limit: Limit::new(account, field, value),
                    });
                }
            };
            if let Some(BucketLevel { rate, level }) = quota.requests {
                consider(
                    Reason::RateRequests,
                    rate.wait(level, 1.0),
                    "requests_per_minute",
                    rate.per_minute,
                );
            }
            let Some(BucketLevel { rate, level }) = quota.tokens else { continue };
            let wait = if rate.burst == 0.0 {
                f64::INFINITY
            } else {
                rate.wait(level, reserve.min(rate.burst))
            };
            match prompt > rate.burst {
                true if rate.burst != rate.per_minute => {
                    consider(Reason::ExceedsLimit, f64::INFINITY, "burst_tokens", rate.burst)
                }
                true => {
                    consider(Reason::ExceedsLimit, f64::INFINITY, "tokens_per_minute", rate.burst)
                }
                false => consider(Reason::RateTokens, wait, "tokens_per_minute", rate.per_minute),
            }
        }
        worst
    }
}

#[derive(Default)]
pub struct Accounts {
    pub keys: Registry<Key>,
    pub tenants: Registry<Tenant>,
    /// The keys that are not in the configuration, by their names in `keys`.
    pub added: foldhash::HashMap<String, KeyId>,
}

impl Accounts {
    /// The key's account, then its tenant's.
    pub fn of(&self, key: KeyId) -> [&Account; 2] {
        let key = &self.keys[key];
        [&key.account, &self.tenants[key.tenant].account]
    }

    pub fn of_mut(&mut self, key: KeyId) -> [&mut Account; 2] {
        let key = &mut self.keys[key];
        [&mut key.account, &mut self.tenants[key.tenant].account]
    }

    /// Whether the key's cap and the tenant's each allow one more.
    pub fn open(&self, key: KeyId) -> [bool; 2] {
        self.of(key).map(|account| account.free_slots() > 0)
    }

    /// Whether the key or its tenant already runs as many requests as its cap allows.
    pub fn is_at_cap(&self, key: KeyId) -> bool {
        self.open(key).contains(&false)
    }

    /// The key's cap if `account` is 0, and its tenant's if that is 1.
    pub fn cap_of(&self, key: KeyId, account: usize) -> Option<Limit> {
        Limit::new(account, "max_concurrency", self.of(key)[account].limits.max_concurrency?.into())
    }

    pub fn full_cap(&self, key: KeyId) -> Option<Limit> {
        self.cap_of(key, self.open(key).iter().position(|is_open| !is_open)?)
    }

    /// Of the key's and the tenant's token buckets, over all gateways; infinite if there is none.
    pub fn smallest_burst(&self, key: KeyId) -> f64 {
        let rates = self.of(key).map(|account| {
            Rate::new(account.limits.tokens_per_minute, account.limits.burst_tokens)
        });
        rates.into_iter().flatten().map(|rate| rate.burst).fold(f64::INFINITY, f64::min)
    }

    pub fn quotas(&self, now: Seconds, key: KeyId) -> [Quota; 2] {
        self.of(key).map(|account| account.quota(now))
    }

    pub fn apply_limits(&mut self, now: Seconds, sharing: Sharing) {
        let keys = self.keys.all_mut().map(|key| &mut key.account);
        keys.chain(self.tenants.all_mut().map(|tenant| &mut tenant.account))
            .for_each(|account| account.apply(now, sharing));
    }

    pub fn has_zero_cap(&self, key: KeyId) -> bool {
        self.of(key).iter().any(|account| account.cap == Some(0))
    }

    /// Takes one request and `reserve` tokens, and returns what each token bucket paid.
    pub fn reserve(&mut self, now: Seconds, key: KeyId, reserve: f64) -> [f64; 2] {
        self.of_mut(key).map(|account| {
            account.requests.iter_mut().for_each(|bucket| bucket.charge(now, 1.0));
            account.tokens.as_mut().map_or(reserve, |bucket| {
                let amount = reserve.min(bucket.rate().burst);
                bucket.charge(now, amount);
                amount
            })
        })
    }

    /// Charges the tokens that a running request has `used` beyond those already `paid`.
    pub fn top_up(&mut self, now: Seconds, key: KeyId, paid: &mut [f64; 2], used: f64) {
        if paid.iter().all(|&paid| used <= paid) {
            return;
        }
        for (account, paid) in self.of_mut(key).into_iter().zip(paid) {
            let more = (used - *paid).max(0.0);
            account.tokens.iter_mut().for_each(|bucket| bucket.charge(now, more));
            *paid += more;
        }
    }

    /// Corrects a reservation to what was really used.
    pub fn settle(&mut self, now: Seconds, key: KeyId, paid: [f64; 2], requests: f64, tokens: f64) {
        for (account, paid) in self.of_mut(key).into_iter().zip(paid) {
            account.requests.iter_mut().for_each(|bucket| bucket.charge(now, requests - 1.0));
            account.tokens.iter_mut().for_each(|bucket| bucket.charge(now, tokens - paid));
        }
    }
}
