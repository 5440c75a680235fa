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

use super::Store;
use super::ledger::{Account, Action, Entry};

/// Entries that wait, about 20 MB. Further ones are dropped: their leases expire, and their
/// reservations stand as the charge.
const MAX_ENTRIES: usize = 65_536;
const BATCH: usize = 256;
/// Renewing also restores leases that Redis has lost.
const RENEWAL: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

pub struct Clerk {
    entries: mpsc::Sender<Entry>,
    unfinished: AtomicUsize,
    /// By lease: the accounts in which a running request holds it.
    leases: Mutex<HashMap<String, Vec<Account>>>,
}

impl Clerk {
    pub fn new() -> (Self, mpsc::Receiver<Entry>) {
        let (entries, receiver) = mpsc::channel(MAX_ENTRIES);
        (Self { entries, unfinished: 0.into(), leases: Mutex::default() }, receiver)
    }

    pub fn submit(&self, entry: Entry) {
        self.unfinished.fetch_add(1, Relaxed);
        if self.entries.try_send(entry).is_err() {
            self.unfinished.fetch_sub(1, Relaxed);
        }
    }

    pub fn keep(&self, lease: &str, accounts: &[Account]) {
        self.leases.lock().insert(lease.to_owned(), accounts.to_vec());
    }

    pub fn forget(&self, lease: &str) {
        self.leases.lock().remove(lease);
    }

    pub fn leases_held(&self) -> usize {
        self.leases.lock().len()
    }

    pub async fn emptied(&self, store: &Store) {
        while self.unfinished.load(Relaxed) > 0 && store.is_joined() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// One entry for each account, with all its leases.
    fn renewals(&self) -> Vec<Entry> {
        let mut by_account = HashMap::<Arc<str>, Entry>::default();
        for (lease, accounts) in &*self.leases.lock() {
            for account in accounts.iter().filter(|account| account.cap.is_some()) {
                let new = || Entry::lease_only(Action::Keep, "", std::slice::from_ref(account));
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

pub async fn run(store: Arc<Store>, mut entries: mpsc::Receiver<Entry>) {
    let (clerk, mut batch, mut renew_at) = (&store.clerk, Vec::new(), Instant::now());
    let send = async |entry: &Entry| {
        store.run::<Vec<f64>>(&entry.call(&store.names, None)).await.is_some()
    };
    loop {
        while !store.is_joined() {
            renew_at = Instant::now();
            tokio::time::sleep(POLL).await;
        }
        if renew_at <= Instant::now() {
            renew_at = Instant::now() + RENEWAL;
            for renewals in clerk.renewals().chunks(BATCH) {
                join_all(renewals.iter().map(send)).await;
            }
        }
        let _ = tokio::time::timeout_at(renew_at, entries.recv_many(&mut batch, BATCH)).await;
        let was_joined = store.is_joined();
        let sent = join_all(batch.iter().map(send)).await;
        for (mut entry, _) in batch.drain(..).zip(&sent).filter(|(_, sent)| !**sent) {
            // A charge that timed out may have been made, so only the release is repeated.
            entry
                .accounts
                .iter_mut()
                .for_each(|(_, charge)| *charge = charge.filter(|_| !was_joined));
            if !entry.lease.is_empty() || !was_joined {
                clerk.submit(entry);
            }
        }
        clerk.unfinished.fetch_sub(sent.len(), Relaxed);
    }
}
