//! Holds rows back while those under way could use up what is left of a budget. A budget is only checked as a
//! request starts, and a batch starts hundreds before the first is charged.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anteroom_config::{Config, Mode, Price};
use anteroom_protocol::{RequestSize, Route, inspect};
use anteroom_store::{Ledger, Tally, now};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::lane::Lane;
use crate::lifecycle::{Caller, Origin};
use crate::telemetry::Record;

/// These err on the high side. A reservation that is too large only slows a batch near the end of its budget.
const BYTES_PER_TOKEN: u64 = 3;
const TOKENS_PER_MEDIA: u64 = 1000;
const TEMPLATE_TOKENS: u64 = 32;
/// Of a row that sets no limit, until one has been longer.
const UNLIMITED_OUTPUT: u64 = 4096;
/// Budgets also change through reloads, other traffic and the calendar.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A tenant, with one of its keys or for all of them.
type Owner = (Arc<str>, Option<Arc<str>>);

/// What this gateway's rows may yet be charged, beyond what the ledger shows.
#[derive(Default)]
pub struct Reservations {
    /// Only owners that have rows under way.
    reserved: Mutex<HashMap<Owner, Tally>>,
    released: Notify,
    /// How many gateways run batches. Each reserves up to an equal part of what is left.
    pub gateways: AtomicU64,
}

/// Drop it once the ledger shows the row's charge.
pub struct Reservation {
    all: Arc<Reservations>,
    owners: [Owner; 2],
    most: Tally,
}

/// What a batch's rows have shown of the charges to come.
#[derive(Default)]
pub struct Forecast {
    price: Option<Price>,
    longest_output: u64,
}

impl Forecast {
    pub fn learn(&mut self, record: &Record) {
        self.price = Some(record.price.unwrap_or_default());
        self.longest_output = self.longest_output.max(record.settlement.output);
    }

    /// The most that a row is likely to be charged. Until a row has started, that is at the highest price.
    fn most(&self, size: RequestSize, config: &Config) -> Tally {
        let input =
            size.text_bytes / BYTES_PER_TOKEN + size.token_ids + size.media * TOKENS_PER_MEDIA;
        let each = size.output_limit.unwrap_or(self.longest_output.max(UNLIMITED_OUTPUT));
        let tokens = [input + TEMPLATE_TOKENS, 0, each.saturating_mul(size.sequences)];
        let at = |price| Tally::of_request(tokens, price);
        let highest = || config.models.iter().map(|it| at(it.price)).max_by_key(|it| it.cost);
        self.price.map_or_else(highest, |price| Some(at(Some(price)))).unwrap_or(at(None))
    }
}

impl Reservations {
    /// Once a budget is used up, rows are let through, to be refused.
    fn try_reserve(
        self: &Arc<Self>,
        ledger: &Ledger,
        caller: &Caller,
        most: Tally,
    ) -> Option<Reservation> {
        let (tenant, gateways) = (&caller.tenant.name, self.gateways.load(Relaxed).max(1));
        let owners = [(tenant.clone(), Some(caller.identity.key.clone())), (tenant.clone(), None)];
        let (mut reserved, mut is_covered, mut is_exhausted) = (self.reserved.lock(), false, false);
        for (owner, budgets) in
            owners.iter().zip([&*caller.budgets, &*caller.tenant.config.budgets])
        {
            let own = reserved.get(owner).copied().unwrap_or_default();
            for standing in ledger.standings(now(), (tenant, owner.1.as_deref()), budgets) {
                is_covered |= standing.is_exhausted_after(&own, gateways);
                is_exhausted |= standing.is_exhausted();
            }
        }
        if is_covered && !is_exhausted {
            return None;
        }
        owners.iter().for_each(|owner| reserved.entry(owner.clone()).or_default().add(&most));
        Some(Reservation { all: self.clone(), owners, most })
    }
}

/// Waits until the row may go on. `None` if no budget holds for it.
pub async fn reserve(lane: &Lane, route: Route, body: &[u8]) -> Option<Reservation> {
    let (frontend, all, batch) = (&lane.runner.frontend, &lane.runner.reservations, &lane.batch);
    let (ledger, mut size) = (frontend.telemetry.ledger()?, None);
    loop {
        let released = all.released.notified();
        let (caller, routing) =
            frontend.caller_named(Origin::named(&batch.key_origin), (&batch.tenant, &batch.key))?;
        let has_budgets = !(caller.budgets.is_empty() && caller.tenant.config.budgets.is_empty());
        if !has_budgets || routing.config.mode == Mode::DryRun {
            return None;
        }
        // A body that cannot be inspected is refused, and costs nothing.
        size = size.or_else(|| inspect(route.api, body).ok().map(|request| request.size));
        let most = lane.forecast.lock().most(size?, &routing.config);
        if let Some(reservation) = all.try_reserve(ledger, &caller, most) {
            return Some(reservation);
        }
        let _ = timeout(RECHECK_INTERVAL, released).await;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reserved = self.all.reserved.lock();
        for owner in &self.owners {
            let mut left = reserved.remove(owner).unwrap_or_default();
            left.subtract(&self.most);
            reserved.extend((left.requests > 0).then(|| (owner.clone(), left)));
        }
        self.all.released.notify_waiters();
    }
}
