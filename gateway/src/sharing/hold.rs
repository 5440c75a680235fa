//! What one request holds in Redis: a reservation, and leases on the caps that it counts against.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anteroom_admission::{CapScope, Grant, KeyId, Payment, Quota, Reason, Refusal, Settlement};
use anteroom_config::OnFailure;

use super::Store;
use super::ledger::{Account, Action, Answer, Entry};
use crate::rejection::Rejection;

/// A stream is charged whenever it is this many tokens past what it has paid.
const TOP_UP: f64 = 64.0;

pub struct Hold {
    store: Arc<Store>,
    key: KeyId,
    /// The key's and the tenant's.
    accounts: [Account; 2],
    /// In dry-run nothing is leased or refused.
    enforces: bool,
    /// The tokens that each has paid, once reserved; and those that the request has used.
    paid: Option<[f64; 2]>,
    used: f64,
    lease: Option<Lease>,
    backend_lease: Option<Lease>,
}

/// Renewed while it lives, and released when it is dropped. It exists from before Redis is
/// asked, so that a lease granted after a timeout, or to a client that has left, is released too.
struct Lease {
    store: Arc<Store>,
    id: String,
    accounts: Vec<Account>,
}

impl Lease {
    fn new(store: &Arc<Store>, accounts: &[Account]) -> Self {
        let id = format!("{}-{:x}", store.instance, store.next_lease.fetch_add(1, Relaxed));
        Self { store: store.clone(), id, accounts: accounts.to_vec() }
    }

    /// Keeps the lease if it was granted, or if Redis did not answer and the gateway's own
    /// share of the cap had to do.
    fn kept(mut self, answer: Option<&Answer>) -> Option<Self> {
        if answer.is_some_and(|answer| !answer.leased()) {
            self.accounts.clear();
            return None;
        }
        self.store.clerk.keep(&self.id, &self.accounts);
        Some(self)
    }

    /// Ends it, and returns the id that the caller must release.
    fn surrender(mut self) -> String {
        self.accounts.clear();
        self.store.clerk.forget(&self.id);
        std::mem::take(&mut self.id)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.accounts.is_empty() {
            self.store.clerk.forget(&self.id);
            self.store.clerk.submit(Entry::lease_only(Action::Give, &self.id, &self.accounts));
        }
    }
}

impl Hold {
    pub fn new(store: Arc<Store>, key: KeyId, accounts: [Account; 2], enforces: bool) -> Self {
        Self {
            store,
            key,
            accounts,
            enforces,
            paid: None,
            used: 0.0,
            lease: None,
            backend_lease: None,
        }
    }

    pub fn has_buckets(&self) -> bool {
        self.accounts.iter().any(Account::has_buckets)
    }

    fn needs_lease(&self) -> bool {
        self.enforces
            && self.lease.is_none()
            && self.accounts.iter().any(|account| account.cap.is_some())
    }

    async fn take(&self, entry: &Entry, scopes: &[CapScope]) -> Result<Option<Answer>, Rejection> {
        let (store, freed) = (&self.store, self.store.freed.load(Relaxed));
        let Some(answer) = store.run(&entry.call(&store.names, None)).await.map(Answer) else {
            let refuses = self.enforces && store.config.on_failure == OnFailure::Refuse;
            return if refuses { Err(Rejection::LimitsUnavailable) } else { Ok(None) };
        };
        if answer.charged() && !entry.lease.is_empty() {
            for (at, ((account, _), &scope)) in entry.accounts.iter().zip(scopes).enumerate() {
                // Where this request took the last slot, the next one finds that out for itself.
                store.note(account, scope, !answer.leased() && answer.is_full(at), freed);
            }
        }
        Ok(Some(answer))
    }

    fn scopes(&self) -> [CapScope; 2] {
        [CapScope::Key(self.key), CapScope::TenantOf(self.key)]
    }

    /// Reserves from the shared buckets, and in the same round trip leases the key's and the
    /// tenant's slots in case the request can run at once. Returns what is left, if Redis said.
    pub async fn reserve(
        &mut self,
        prompt: f64,
        reserve: f64,
    ) -> Result<(Payment, Option<Quota>), Rejection> {
        let full = self.accounts.each_ref().map(|account| account.quota(None));
        if let Some(never) = Quota::refusal(&full, prompt, reserve) {
            return Ok((Payment::Refused(never), None));
        }
        let amounts = self.accounts.each_ref().map(|account| account.at_most_full(reserve));
        let lease = self.needs_lease().then(|| Lease::new(&self.store, &self.accounts));
        let entry = Entry {
            action: Action::Take,
            lease: lease.as_ref().map_or(String::new(), |lease| lease.id.clone()),
            accounts: self
                .accounts
                .iter()
                .cloned()
                .zip(amounts.map(|tokens| Some([1.0, tokens])))
                .collect(),
        };
        let Some(answer) = self.take(&entry, &self.scopes()).await? else {
            return Ok((Payment::Local, None));
        };
        self.lease = lease.and_then(|lease| lease.kept(Some(&answer)));
        let quotas = [0, 1].map(|at| self.accounts[at].quota(Some(answer.levels(at))));
        self.store.desk.decide(|admission, now| admission.sync_buckets(now, self.key, quotas));
        let payment = if answer.charged() {
            (self.paid, self.used) = (Some(amounts), prompt);
            Payment::Shared
        } else {
            Payment::Refused(
                Quota::refusal(&quotas, prompt, reserve)
                    .unwrap_or(Refusal::forever(Reason::RateTokens)),
            )
        };
        Ok((payment, Some(quotas[0].tighter(quotas[1]))))
    }

    /// Leases what a granted request still needs. Returns false if a cap is full elsewhere.
    pub async fn lease(
        &mut self,
        grant: &Grant,
        backend: Option<Account>,
    ) -> Result<bool, Rejection> {
        let ask = async |accounts: Option<&[Account]>, scopes: &[CapScope]| {
            let Some(accounts) = accounts else { return Ok(Some(None)) };
            let lease = Lease::new(&self.store, accounts);
            let answer =
                self.take(&Entry::lease_only(Action::Take, &lease.id, accounts), scopes).await?;
            Ok::<_, Rejection>(lease.kept(answer.as_ref()).map(Some))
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
    pub fn release(&mut self) {
        (self.lease, self.backend_lease) = (None, None);
    }

    pub fn progress(&mut self, tokens: u64) {
        self.used += tokens as f64;
        let limited = self.accounts.iter().map(|account| account.tokens.is_some());
        let behind = |paid: &[f64; 2]| {
            paid.iter().zip(limited).any(|(paid, limited)| limited && self.used - paid >= TOP_UP)
        };
        if let Some(paid) = self.paid.filter(behind) {
            self.give(String::new(), paid.map(|paid| [0.0, (self.used - paid).max(0.0)]));
            self.paid = Some(paid.map(|paid| paid.max(self.used)));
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
        self.store.clerk.submit(Entry { action: Action::Give, lease, accounts });
    }
}
