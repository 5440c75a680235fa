//! A gateway's usage in memory: what it has yet to write, and what each key and tenant has spent.

use std::sync::Arc;

use anteroom_config::Period;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Serialize;

use crate::usage::{Total, WHOLE_TENANT};
use crate::{Account, Charge, DAY, Result, Span, Store, Tally, Time};

/// The most accounts that wait for the store, about 20 MB. Further charges keep only their tenant and hour, up
/// to as many accounts again. Beyond that they are dropped and counted.
pub(crate) const MAX_UNWRITTEN: usize = 100_000;
const OTHER: &str = "(other)";
/// The most accounts in one transaction.
const MAX_DELIVERY: usize = 1000;

#[derive(Default)]
pub struct Ledger {
    state: Mutex<State>,
    exchange: tokio::sync::Mutex<Exchange>,
}

#[derive(Default)]
struct State {
    pending: HashMap<Account, Tally>,
    /// Taken from `pending`, and sent unchanged until the store has confirmed it.
    delivery: Arc<[Charge]>,
    /// By tenant, then key. It has an entry for each that was used this month.
    balances: HashMap<Arc<str>, HashMap<Arc<str>, [Balance; 2]>>,
    dropped: u64,
}

#[derive(Default)]
struct Exchange {
    /// The number of the latest delivery.
    number: i64,
    /// The latest revision of the totals that has been read.
    revision: i64,
    month: Time,
}

/// One key's or tenant's latest day or month.
#[derive(Clone, Copy, Default)]
struct Balance {
    start: Time,
    stored: Tally,
    unwritten: Tally,
}

/// What a key or a tenant has used today and this month.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Spent {
    pub day: Tally,
    pub month: Tally,
}

fn starts(time: Time) -> [Time; 2] {
    [Span::Day.start(time), Span::Month.start(time)]
}

impl Balance {
    /// Moves on to the period that begins at `start`. `None` if that one is over.
    fn at(&mut self, start: Time) -> Option<&mut Self> {
        if start > self.start {
            *self = Self { start, ..Self::default() };
        }
        (start == self.start).then_some(self)
    }
}

impl Spent {
    fn of(balances: &[Balance; 2], starts: [Time; 2]) -> Self {
        let [day, month] = [0, 1].map(|at| {
            let Balance { start, mut stored, unwritten } = balances[at];
            stored.add(&unwritten);
            if start >= starts[at] { stored } else { Tally::default() }
        });
        Self { day, month }
    }
}

impl State {
    fn balances(&mut self, tenant: &str, key: &str) -> Option<&mut [Balance; 2]> {
        if !self.balances.get(tenant).is_some_and(|keys| keys.contains_key(key)) {
            self.balances.entry(tenant.into()).or_default().insert(key.into(), Default::default());
        }
        self.balances.get_mut(tenant)?.get_mut(key)
    }

    fn change_unwritten(&mut self, account: &Account, change: impl Fn(&mut Tally)) {
        let starts = starts(account.hour);
        for key in [&*account.key, WHOLE_TENANT] {
            let periods = self.balances(&account.tenant, key).into_iter().flatten().zip(starts);
            periods.filter_map(|(it, start)| it.at(start)).for_each(|it| change(&mut it.unwritten));
        }
    }

    /// The delivery has been written, and these totals include it.
    fn confirm(&mut self, totals: Vec<Total>) {
        for (account, tally) in &*std::mem::take(&mut self.delivery) {
            self.change_unwritten(account, |unwritten| unwritten.subtract(tally));
        }
        for Total { period, start, tenant, key, tally, .. } in totals {
            let at = usize::from(period == Period::Month);
            if let Some(balance) = self.balances(&tenant, &key).and_then(|it| it[at].at(start)) {
                balance.stored = tally;
            }
        }
    }
}

impl Ledger {
    pub fn charge(&self, (mut account, tally): Charge) {
        let mut state = self.state.lock();
        let is_over = |state: &State, account: &Account, bound| {
            state.pending.len() >= bound && !state.pending.contains_key(account)
        };
        if is_over(&state, &account, MAX_UNWRITTEN) {
            (account.key, account.model) = (OTHER.into(), OTHER.into());
        }
        if is_over(&state, &account, 2 * MAX_UNWRITTEN) {
            state.dropped += 1;
            return;
        }
        state.change_unwritten(&account, |unwritten| unwritten.add(&tally));
        state.pending.entry(account).or_default().add(&tally);
    }

    /// Of one key, or with none, of the whole tenant.
    pub fn spent(&self, now: Time, tenant: &str, key: Option<&str>) -> Spent {
        let (starts, state) = (starts(now), self.state.lock());
        let own = state.balances.get(tenant).and_then(|keys| keys.get(key.unwrap_or(WHOLE_TENANT)));
        own.map(|balances| Spent::of(balances, starts)).unwrap_or_default()
    }

    /// Each tenant that has used anything lately.
    pub fn tenants(&self, now: Time) -> Vec<(Arc<str>, Spent)> {
        let (starts, state) = (starts(now), self.state.lock());
        let spent = state.balances.iter().filter_map(|(tenant, keys)| {
            Some((tenant.clone(), Spent::of(keys.get(WHOLE_TENANT)?, starts)))
        });
        spent.collect()
    }

    /// How many accounts wait for the store, and how many charges have been dropped.
    pub fn backlog(&self) -> (usize, u64) {
        let state = self.state.lock();
        (state.pending.len() + state.delivery.len(), state.dropped)
    }

    /// All that the store has not confirmed.
    pub fn unwritten(&self) -> Vec<Charge> {
        let state = self.state.lock();
        state.delivery.iter().cloned().chain(state.pending.clone()).collect()
    }

    /// Writes a delivery of charges, and reads what all gateways have written. It may fail or be cancelled at
    /// any point, and nothing is lost or counted twice. Returns whether charges from before the call are left.
    pub async fn exchange(&self, now: Time, store: &Store) -> Result<bool> {
        let mut exchange = self.exchange.lock().await;
        let (delivery, is_repeat) = {
            let state = &mut *self.state.lock();
            let is_repeat = !state.delivery.is_empty();
            if !is_repeat {
                state.delivery = state.pending.extract_if(|_, _| true).take(MAX_DELIVERY).collect();
                exchange.number += 1;
            }
            (state.delivery.clone(), is_repeat)
        };
        if !delivery.is_empty() {
            store.deliver(now, exchange.number, &delivery).await?;
        }
        let totals = store.totals(now, exchange.revision).await?;
        exchange.revision = totals.iter().fold(exchange.revision, |most, it| most.max(it.revision));
        let mut state = self.state.lock();
        state.confirm(totals);
        // A day late, so that a gateway whose clock is behind still finds its month.
        let month = Span::Month.start(now - DAY);
        if std::mem::replace(&mut exchange.month, month) != month {
            state.balances.values_mut().for_each(|keys| keys.retain(|_, it| it[1].start >= month));
            state.balances.retain(|_, keys| !keys.is_empty());
        }
        Ok(!state.pending.is_empty() && (is_repeat || delivery.len() == MAX_DELIVERY))
    }

    /// Reads every total again at the next exchange. A database that has been away may be a restored one,
    /// whose revisions have gone back.
    pub async fn reread(&self) {
        self.exchange.lock().await.revision = 0;
    }
}
