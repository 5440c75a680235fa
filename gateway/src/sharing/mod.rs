//! Several gateways acting as one, through Redis.
//!
//! A request's path touches Redis to reserve and to lease (`hold`). Everything else is off that
//! path: settling and renewing (`clerk`), and connecting and exchanging summaries (`session`).

mod clerk;
mod hold;
mod ledger;
mod link;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anteroom_admission::{CapScope, Sharing};
use anteroom_config::Redis;
use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{FromRedisValue, ScriptInvocation};
use tokio::sync::watch;

use self::clerk::Clerk;
pub use self::hold::Hold;
pub use self::ledger::{Account, Names};
pub use self::link::Address;
use self::link::Link;
use crate::desk::Desk;

pub struct Store {
    pub names: Names,
    config: Redis,
    instance: String,
    desk: Arc<Desk>,
    /// `None` while the gateway does without.
    link: ArcSwapOption<Link>,
    clerk: Clerk,
    /// The caps found full, by the name under which a freed slot is announced.
    full: Mutex<HashMap<Arc<str>, CapScope>>,
    /// Counts those announcements.
    freed: AtomicU64,
    next_lease: AtomicU64,
    attempted: watch::Sender<bool>,
    pub calls: AtomicU64,
    pub failures: AtomicU64,
}

impl Store {
    /// Returns at once; the gateway is in fallback until Redis answers.
    pub fn start(config: &Redis, instance: &str, desk: Arc<Desk>) -> anyhow::Result<Arc<Self>> {
        let address = Address::new(config)?;
        desk.decide(|admission, now| {
            admission.set_sharing(now, Sharing::Disconnected(config.replicas.get().into()))
        });
        let (clerk, entries) = Clerk::new();
        let store = Arc::new(Self {
            names: Names::new(&config.key_prefix),
            config: config.clone(),
            instance: instance.to_owned(),
            desk,
            link: ArcSwapOption::empty(),
            clerk,
            full: Mutex::default(),
            freed: 0.into(),
            next_lease: 0.into(),
            attempted: watch::Sender::new(false),
            calls: 0.into(),
            failures: 0.into(),
        });
        tokio::spawn(session::run(store.clone(), address));
        tokio::spawn(clerk::run(store.clone(), entries));
        Ok(store)
    }

    pub fn is_joined(&self) -> bool {
        self.link.load().is_some()
    }

    pub fn leases_held(&self) -> usize {
        self.clerk.leases_held()
    }

    /// Resolves when the first attempt to connect is over, whatever came of it.
    pub async fn attempted(&self) {
        let _ = self.attempted.subscribe().wait_for(|&attempted| attempted).await;
    }

    /// Hands in what is still to be settled, and stops counting as a replica.
    pub async fn leave(&self) {
        self.clerk.emptied(self).await;
        let _: Option<Vec<String>> = self.run(&session::publication(self, "", 0)).await;
    }

    /// Runs a script within the timeout. A failure starts the fallback.
    async fn run<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> Option<T> {
        let link = self.link.load_full()?;
        self.calls.fetch_add(1, Relaxed);
        let why = match tokio::time::timeout(self.config.timeout.0, link.run(call)).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {}", self.config.timeout),
        };
        self.failures.fetch_add(1, Relaxed);
        self.desk.decide(|admission, now| {
            // A late failure of an old connection must not end its successor.
            if self.link.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, &link)) {
                self.link.store(None);
                let replicas = admission.sharing().gateways();
                admission.set_sharing(now, Sharing::Disconnected(replicas));
                tracing::warn!(why, replicas, on_failure = ?self.config.on_failure, "Redis is lost; falling back");
            }
        });
        None
    }

    /// Notes whether a cap is full. `freed_before` is the count of announcements when Redis was
    /// asked: if it has moved, the one for this cap may have come ahead of the answer.
    fn note(&self, account: &Account, scope: CapScope, is_full: bool, freed_before: u64) {
        if account.cap.is_none() {
            return;
        }
        self.desk.decide(|admission, now| {
            let mut full = self.full.lock();
            if is_full {
                full.insert(account.leases.clone(), scope);
            } else {
                full.remove(&account.leases);
            }
            admission.set_free_slots(
                now,
                scope,
                is_full.then(|| u32::from(self.freed.load(Relaxed) != freed_before)),
            );
        });
    }

    /// A slot of this cap has been freed somewhere.
    fn wake(&self, leases: &str) {
        self.freed.fetch_add(1, Relaxed);
        self.desk.decide(|admission, now| {
            if let Some(&scope) = self.full.lock().get(leases) {
                admission.set_free_slots(now, scope, Some(1));
            }
        });
    }

    /// Nobody announces a lease that expires, so every full cap is tried again now and then.
    fn wake_all(&self) {
        self.desk.decide(|admission, now| {
            self.full
                .lock()
                .drain()
                .for_each(|(_, scope)| admission.set_free_slots(now, scope, None));
        });
    }
}
