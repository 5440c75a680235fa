//! Keys and tenants: their buckets and their concurrency caps.

use anteroom_config::Limits;

use crate::estimate::UsualOutput;
use crate::registry::{Registry, TenantId};
use crate::tickets::Tickets;
use crate::{Bucket, KeyId, Rate, Reason, Refusal, Seconds, Sharing, Ticket};

#[derive(Default)]
pub struct Account {
    /// Read only when they or the number of gateways change, so kept out of a decision's way.
    pub limits: Box<Limits>,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    pub cap: Option<u32>,
    /// What a cap shared with other gateways has room for, where that is known.
    pub spare: Option<u32>,
    pub running: u32,
    /// Those of them that started under a cap, to tell when it will next have room.
    pub(crate) capped: Tickets,
    pub waiting: u32,
}

impl Account {
    /// Puts `limits` into effect. Beside other gateways the buckets here are this one's share,
    /// kept for when it has to do without them.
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
        self.spare = None;
    }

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
    pub fn room(&self) -> usize {
        let own =
            self.cap.map_or(usize::MAX, |cap| (cap as usize).saturating_sub(self.running as usize));
        self.spare.map_or(own, |spare| own.min(spare as usize))
    }

    pub fn start(&mut self, ticket: Ticket) {
        self.running += 1;
        if self.cap.is_some() {
            self.capped.insert(ticket);
        }
        self.spare = self.spare.map(|spare| spare.saturating_sub(1));
    }

    pub fn end(&mut self, ticket: Ticket) {
        self.running -= 1;
        self.capped.remove(ticket);
    }

    pub fn in_use(&self) -> bool {
        self.waiting > 0 || self.running > 0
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
    pub tenant: TenantId,
    pub account: Account,
    pub usual_output: UsualOutput,
}

#[derive(Default)]
pub struct Tenant {
    pub name: String,
    pub weight: f64,
    pub account: Account,
}

/// One bucket at one moment.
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

/// What is left to an account.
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

    /// Why these buckets cannot pay for one request that reserves `reserve` tokens, at most a
    /// full bucket. The longest wait decides, since all must pay at once.
    pub fn refusal(quotas: &[Self], prompt: f64, reserve: f64) -> Option<Refusal> {
        let mut worst: Option<Refusal> = None;
        let mut consider = |reason, retry_after: Seconds| {
            if retry_after > worst.map_or(0.0, |worst| worst.retry_after) {
                worst = Some(Refusal { reason, retry_after });
            }
        };
        for quota in quotas {
            if let Some(BucketLevel { rate, level }) = quota.requests {
                consider(Reason::RateRequests, rate.wait(level, 1.0));
            }
            match quota.tokens {
                Some(BucketLevel { rate, .. }) if prompt > rate.burst => {
                    consider(Reason::ExceedsLimit, f64::INFINITY);
                }
                Some(BucketLevel { rate, .. }) if rate.burst == 0.0 => {
                    consider(Reason::RateTokens, f64::INFINITY);
                }
                Some(BucketLevel { rate, level }) => {
                    consider(Reason::RateTokens, rate.wait(level, reserve.min(rate.burst)));
                }
                None => {}
            }
        }
        worst
    }
}

#[derive(Default)]
pub struct Accounts {
    pub keys: Registry<Key>,
    pub tenants: Registry<Tenant>,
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
        self.of(key).map(|account| account.room() > 0)
    }

    pub fn quotas(&self, now: Seconds, key: KeyId) -> [Quota; 2] {
        self.of(key).map(|account| account.quota(now))
    }

    pub fn share(&mut self, now: Seconds, sharing: Sharing) {
        let keys = self.keys.all_mut().map(|key| &mut key.account);
        keys.chain(self.tenants.all_mut().map(|tenant| &mut tenant.account))
            .for_each(|account| account.apply(now, sharing));
    }

    pub fn is_barred(&self, key: KeyId) -> bool {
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

    /// Charges what `used` exceeds the amounts `paid` by.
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
