//! What the backends of one pool have in common.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anteroom_admission::{BackendId, Health, PoolId};
use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::catalog::{Catalog, Served};
use super::health::Observation;
use super::outliers::{Client, Outliers};
use super::{Backend, Settings};
use crate::scheduler::Scheduler;
use crate::telemetry::BackendEvent;

const MAX_EVENTS: usize = 50;
/// The least time between two early readings of metrics in one pool. Each makes admission look at every backend.
const EARLY_READING_GAP: Duration = Duration::from_micros(2500);

pub struct PoolContext {
    pub pool: PoolId,
    pub scheduler: Arc<Scheduler>,
    pub settings: ArcSwap<Settings>,
    pub catalog: RwLock<Catalog>,
    /// Oldest first.
    pub events: Mutex<VecDeque<BackendEvent>>,
    outliers: Mutex<Outliers<Peer>>,
    /// Spares requests that lock while nothing fails.
    has_failures: AtomicBool,
    last_early_reading: tokio::sync::Mutex<Option<Instant>>,
}

/// A backend that equals only itself, and is not kept alive.
#[derive(Clone)]
struct Peer(Weak<Backend>);

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl PoolContext {
    pub fn new(pool: PoolId, scheduler: Arc<Scheduler>, settings: Settings) -> Self {
        let (settings, (catalog, events, outliers, has_failures, last_early_reading)) =
            (ArcSwap::from_pointee(settings), Default::default());
        Self {
            pool,
            scheduler,
            settings,
            catalog,
            events,
            outliers,
            has_failures,
            last_early_reading,
        }
    }

    /// Resolves when the scheduler wants metrics ahead of time, and it is the caller's turn to read its backend's.
    pub async fn turn_to_read_early(&self) {
        let mut last = self.last_early_reading.lock().await;
        self.scheduler.reports_wanted(self.pool).await;
        if let Some(last) = *last {
            tokio::time::sleep_until(last + EARLY_READING_GAP).await;
        }
        *last = Some(Instant::now());
    }

    /// Notes for the dashboard that a backend's health has changed, or with `None` that it has left.
    pub fn note_event(&self, backend: &Arc<str>, health: Option<Health>, why: &str) {
        let mut events = self.events.lock();
        if events.len() >= MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(BackendEvent {
            time: chrono::Utc::now(),
            backend: backend.clone(),
            health,
            why: why.to_owned(),
        });
    }

    /// Changes the catalog, and tells the scheduler under the same lock, so that it hears changes in their order.
    pub fn change_catalog(&self, change: impl FnOnce(&mut Catalog) -> Vec<(BackendId, Served)>) {
        let mut catalog = self.catalog.write();
        let changed = change(&mut catalog);
        if !changed.is_empty() {
            self.scheduler.set_models(self.pool, &changed);
        }
    }

    /// Counts how a request ended, and ejects the backends that this shows to be outliers.
    pub fn judge(&self, backend: &Arc<Backend>, client: Client, is_served: bool) {
        if is_served && !self.has_failures.load(Relaxed) {
            return;
        }
        let (now, peer) = (Instant::now().into_std(), Peer(Arc::downgrade(backend)));
        let mut outliers = self.outliers.lock();
        let ejected = match is_served {
            true => outliers.served(now, &peer, client),
            false => outliers.failed(now, peer, client),
        };
        self.has_failures.store(!outliers.is_empty(), Relaxed);
        drop(outliers);
        for backend in ejected.iter().filter_map(|peer| peer.0.upgrade()) {
            backend.observe(Observation::Ejected, "it fails requests that its peers serve");
        }
    }

    pub fn avoided_by(&self, client: Client) -> Vec<BackendId> {
        if !self.has_failures.load(Relaxed) {
            return Vec::new();
        }
        let outliers = self.outliers.lock();
        outliers
            .avoided(Instant::now().into_std(), client)
            .filter_map(|it| it.0.upgrade()?.id())
            .collect()
    }
}
