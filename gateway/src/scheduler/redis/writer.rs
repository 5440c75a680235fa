//! Settles, releases and renews in the background. One task does all three in turn, so that a
//! renewal cannot bring back a lease that has been released.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::SharedLimits;
use super::accounts::{Account, Action, Update, UpdateResult};

/// Updates that wait, about 20 MB. Further ones are dropped: their leases expire, and their
/// reservations stand as the charge.
const MAX_UPDATES: usize = 65_536;
const BATCH: usize = 256;
/// Renewing also restores leases that Redis has lost.
const RENEWAL: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

pub struct Writer {
    updates: mpsc::Sender<Update>,
    unfinished: AtomicUsize,
    /// By lease: the accounts in which a running request holds it.
    leases: Mutex<HashMap<String, Vec<Account>>>,
}

impl Writer {
    pub fn new() -> (Self, mpsc::Receiver<Update>) {
        let (updates, receiver) = mpsc::channel(MAX_UPDATES);
        (Self { updates, unfinished: 0.into(), leases: Mutex::default() }, receiver)
    }

    pub fn submit(&self, update: Update) {
        self.unfinished.fetch_add(1, Relaxed);
        if self.updates.try_send(update).is_err() {
            self.unfinished.fetch_sub(1, Relaxed);
        }
    }

    /// Renews this lease until it is forgotten.
    pub fn renew(&self, lease: &str, accounts: &[Account]) {
        self.leases.lock().insert(lease.to_owned(), accounts.to_vec());
    }

    pub fn forget(&self, lease: &str) {
        self.leases.lock().remove(lease);
    }

    pub fn leases_held(&self) -> usize {
        self.leases.lock().len()
    }

    pub async fn flushed(&self, shared: &SharedLimits) {
        while self.unfinished.load(Relaxed) > 0 && shared.is_connected() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// One update for each account, with all its leases.
    fn renewals(&self) -> Vec<Update> {
        let mut by_account = HashMap::<Arc<str>, Update>::default();
        for (lease, accounts) in &*self.leases.lock() {
            for account in accounts.iter().filter(|account| account.cap.is_some()) {
                let new = || Update::lease_only(Action::Keep, "", std::slice::from_ref(account));
                by_account
                    .entry(account.leases.clone())
                    .or_insert_with(new)
                    .lease
                    .extend([" ", lease]);
            }
        }
        by_account.into_values().collect()
    }
}

pub async fn run(shared: Arc<SharedLimits>, mut updates: mpsc::Receiver<Update>) {
    let (writer, mut batch, mut renew_at) = (&shared.writer, Vec::new(), Instant::now());
    let send = async |update: &Update| {
        let result = shared.run(&update.call(&shared.names, None)).await.map(UpdateResult);
        let has_charge = update.accounts.iter().all(|(_, charge)| charge.is_some());
        if let Some((key, result)) = update.key.zip(result.as_ref()).filter(|_| has_charge) {
            shared.sync_buckets(key, update, result);
        }
        result.is_some()
    };
    loop {
        while !shared.is_connected() {
            renew_at = Instant::now();
            tokio::time::sleep(POLL).await;
        }
        if renew_at <= Instant::now() {
            renew_at = Instant::now() + RENEWAL;
            for renewals in writer.renewals().chunks(BATCH) {
                join_all(renewals.iter().map(send)).await;
            }
        }
        let _ = tokio::time::timeout_at(renew_at, updates.recv_many(&mut batch, BATCH)).await;
        let was_connected = shared.is_connected();
        let sent = join_all(batch.iter().map(send)).await;
        for (mut update, _) in batch.drain(..).zip(&sent).filter(|(_, sent)| !**sent) {
            // A charge that timed out may have been made, so only the release is repeated.
            update
                .accounts
                .iter_mut()
                .for_each(|(_, charge)| *charge = charge.filter(|_| !was_connected));
            if !update.lease.is_empty() || !was_connected {
                writer.submit(update);
            }
        }
        writer.unfinished.fetch_sub(sent.len(), Relaxed);
    }
}
