//! What one request holds in Redis: a reservation, and leases on the caps that it counts against.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anteroom_admission::{
    Arrival, CapScope, Grant, KeyId, Payment, Quota, Reason, Refusal, Settlement,
};

use super::SharedLimits;
use super::accounts::{Account, Action, Update, UpdateResult};
use crate::scheduler::Denial;

/// A stream is charged whenever it is this many tokens past what it has paid, or this part of a small bucket.
const TOP_UP: f64 = 64.0;
const TOP_UP_OF_BURST: f64 = 0.001;

pub struct Reservation {
    shared: Arc<SharedLimits>,
    key: KeyId,
    /// The key's and the tenant's.
    accounts: [Account; 2],
    /// In dry-run nothing is leased or refused.
    enforces: bool,
    /// The tokens that each account has paid; `None` until they have reserved.
    paid: Option<[f64; 2]>,
    /// On the key's and the tenant's caps.
    lease: Option<Lease>,
    backend_lease: Option<Lease>,
}

/// Renewed while it lives, and released when it is dropped. It exists from before Redis is
/// asked, so that a lease granted after a timeout, or to a client that has left, is released too.
struct Lease {
    shared: Arc<SharedLimits>,
    id: String,
    accounts: Vec<Account>,
}

/// What Redis has taken for a request. It is given back if it is dropped with its `result` unread.
struct Unclaimed {
    shared: Arc<SharedLimits>,
    update: Update,
    key: KeyId,
    result: Option<UpdateResult>,
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if self.result.as_ref().is_some_and(UpdateResult::charged) {
            let mut refund = Update { action: Action::Give, ..self.update.clone() };
            for amounts in refund.accounts.iter_mut().filter_map(|(_, amounts)| amounts.as_mut()) {
                (*amounts, refund.key) = (amounts.map(|amount| -amount), Some(self.key));
            }
            self.shared.writer.submit(refund);
        }
    }
}

impl Lease {
    fn new(shared: &Arc<SharedLimits>, accounts: &[Account]) -> Self {
        let id = format!("{}-{:x}", shared.instance, shared.next_lease.fetch_add(1, Relaxed));
        Self { shared: shared.clone(), id, accounts: accounts.to_vec() }
    }

    /// Keeps the lease if it was granted. With no answer from Redis it is kept too: the request runs
    /// on this gateway's share of the cap, and a renewal records it when Redis is back.
    fn kept(mut self, result: Option<&UpdateResult>) -> Option<Self> {
        if result.is_some_and(|result| !result.leased()) {
            self.accounts.clear();
            return None;
        }
        self.shared.writer.renew(&self.id, &self.accounts);
        Some(self)
    }

    /// Ends it, and returns the id that the caller must release.
    fn surrender(mut self) -> String {
        self.accounts.clear();
        self.shared.writer.forget(&self.id);
        std::mem::take(&mut self.id)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.accounts.is_empty() {
            self.shared.writer.forget(&self.id);
            self.shared.writer.submit(Update::lease_only(Action::Give, &self.id, &self.accounts));
        }
    }
}

impl Reservation {
    pub fn new(
        shared: Arc<SharedLimits>,
        key: KeyId,
        accounts: [Account; 2],
        enforces: bool,
    ) -> Self {
        Self { shared, key, accounts, enforces, paid: None, lease: None, backend_lease: None }
    }

    fn has_buckets(&self) -> bool {
        self.accounts.iter().any(Account::has_buckets)
    }

    fn needs_lease(&self) -> bool {
        self.enforces
            && self.lease.is_none()
            && self.accounts.iter().any(|account| account.cap.is_some())
    }

    async fn take(
        &self,
        update: &Update,
        scopes: &[CapScope],
    ) -> Result<Option<UpdateResult>, Denial> {
        let (shared, announced) = (&self.shared, self.shared.announcements.load(Relaxed));
        // In a task of its own, so that Redis's answer is still read if the client leaves.
        let mut charge = Unclaimed {
            shared: shared.clone(),
            update: update.clone(),
            key: self.key,
            result: None,
        };
        let call = tokio::spawn(async move {
            let Unclaimed { shared, update, .. } = &charge;
            charge.result = shared.run(&update.call(&shared.names, None)).await.map(UpdateResult);
            charge
        });
        let Some(result) = call.await.ok().and_then(|mut charge| charge.result.take()) else {
            let refuses = self.enforces && shared.refuses_alone();
            return if refuses { Err(Denial::LimitsUnavailable) } else { Ok(None) };
        };
        if result.charged() && !update.lease.is_empty() {
            for (at, ((account, _), &scope)) in update.accounts.iter().zip(scopes).enumerate() {
                // A cap counts as full only once it has refused a lease.
                shared.note_cap(account, scope, !result.leased() && result.is_full(at), announced);
            }
        }
        Ok(Some(result))
    }

    fn scopes(&self) -> [CapScope; 2] {
        [CapScope::Key(self.key), CapScope::TenantOf(self.key)]
    }

    /// Reserves from the shared buckets, and in the same round trip leases the key's and the
    /// tenant's slots in case the request can run at once. Sets the arrival's `payment`, and returns
    /// what is left in the buckets if Redis said.
    pub async fn reserve(&mut self, arrival: &mut Arrival<'_>) -> Result<Option<Quota>, Denial> {
        let estimate = (self.has_buckets() && arrival.payment == Payment::Local)
            .then(|| self.shared.driver.token_estimate(arrival));
        let Some((prompt, reserve)) = estimate.flatten() else { return Ok(None) };
        let full = self.accounts.each_ref().map(|account| account.quota(None));
        if let Some(never) = Quota::refusal(&full, prompt, reserve) {
            arrival.payment = Payment::Refused(never);
            return Ok(None);
        }
        let amounts = self.accounts.each_ref().map(|account| account.payable(reserve));
        let lease = (self.needs_lease() && !arrival.is_light)
            .then(|| Lease::new(&self.shared, &self.accounts));
        let update = Update {
            action: Action::Take,
            key: None,
            lease: lease.as_ref().map_or(String::new(), |lease| lease.id.clone()),
            accounts: self
                .accounts
                .iter()
                .cloned()
                .zip(amounts.map(|tokens| Some([1.0, tokens])))
                .collect(),
        };
        let Some(result) = self.take(&update, &self.scopes()).await? else {
            return Ok(None);
        };
        self.lease = lease.and_then(|lease| lease.kept(Some(&result)));
        let quotas = self.shared.sync_buckets(self.key, &update, &result);
        arrival.payment = if result.charged() {
            self.paid = Some(amounts);
            Payment::Shared
        } else {
            Payment::Refused(
                Quota::refusal(&quotas, prompt, reserve)
                    .unwrap_or(Refusal::forever(Reason::RateTokens)),
            )
        };
        Ok(Some(quotas[0].tighter(quotas[1])))
    }

    /// Leases what a granted request still needs. Returns false if a cap is full elsewhere.
    pub async fn lease_slots(&mut self, grant: &Grant, backend: &str) -> Result<bool, Denial> {
        let backend = self.shared.backend_account(grant.pool, backend);
        // `None` if the cap is full; `Some(None)` if no lease is needed.
        let ask = async |accounts: Option<&[Account]>, scopes: &[CapScope]| {
            let Some(accounts) = accounts else { return Ok(Some(None)) };
            let lease = Lease::new(&self.shared, accounts);
            let result =
                self.take(&Update::lease_only(Action::Take, &lease.id, accounts), scopes).await?;
            Ok::<_, Denial>(lease.kept(result.as_ref()).map(Some))
        };
        let (scopes, backend_scope) =
            (self.scopes(), [CapScope::Backend(grant.pool, grant.backend)]);
        let backend = backend.as_ref().filter(|_| self.enforces).map(std::slice::from_ref);
        let (own, backend) = tokio::join!(
            ask(self.needs_lease().then_some(&self.accounts), &scopes),
            ask(backend, &backend_scope)
        );
        let (Some(own), Some(backend)) = (own?, backend?) else { return Ok(false) };
        self.lease = self.lease.take().or(own);
        self.backend_lease = backend;
        Ok(true)
    }

    /// A request that waits holds no slot.
    pub fn release_slots(&mut self) {
        (self.lease, self.backend_lease) = (None, None);
    }

    /// Charges the accounts, in the background, once `used` tokens are well past what they have paid.
    pub fn top_up(&mut self, used: f64) {
        let steps = self
            .accounts
            .each_ref()
            .map(|account| Some(TOP_UP.min(account.tokens?.burst * TOP_UP_OF_BURST)));
        let behind = |paid: &[f64; 2]| {
            paid.iter().zip(steps).any(|(paid, step)| step.is_some_and(|step| used - paid > step))
        };
        if let Some(paid) = self.paid.filter(behind) {
            self.give(String::new(), paid.map(|paid| [0.0, (used - paid).max(0.0)]));
            self.paid = Some(paid.map(|paid| paid.max(used)));
        }
    }

    pub fn settle(mut self, settlement: &Settlement) {
        if let Some(paid) = self.paid {
            let tokens = settlement.prompt as f64 + settlement.output as f64;
            let lease = self.lease.take().map(Lease::surrender).unwrap_or_default();
            self.give(lease, paid.map(|paid| [settlement.requests as f64 - 1.0, tokens - paid]));
        }
    }

    fn give(&self, lease: String, charges: [[f64; 2]; 2]) {
        let accounts = self.accounts.iter().cloned().zip(charges.map(Some)).collect();
        self.shared.writer.submit(Update {
            action: Action::Give,
            lease,
            accounts,
            key: Some(self.key),
        });
    }
}
