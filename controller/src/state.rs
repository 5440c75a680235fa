//! What the webhook, the admin port and the background tasks share.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anteroom_config::policy::Policy;
use chrono::Utc;
use parking_lot::{Mutex, RwLock};

use crate::autoscale::{OwnGateways, Promise};
use crate::cluster::Ledgers;
use crate::inventory::Inventory;
use crate::judge::{Reservation, World};
use crate::observe::Observer;

/// The inventory is stale once the API server has been out of reach for this long.
const STALE_AFTER: Duration = Duration::from_secs(15);

pub struct Controller {
    pub namespace: String,
    pub client: kube::Client,
    pub http: reqwest::Client,
    pub gateways: Option<OwnGateways>,
    /// By autoscaler. Where `view` is locked too, this comes first.
    pub promises: Mutex<BTreeMap<String, Promise>>,
    pub leads_until: Mutex<Option<Instant>>,
    pub view: RwLock<View>,
    pub ledgers: Ledgers,
    pub observer: Observer,
    /// When the API server last answered, and when a watch last failed.
    pub last_contact: Mutex<Instant>,
    pub last_watch_error: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub struct View {
    pub policies: BTreeMap<String, Policy>,
    pub inventory: Inventory,
    pub spend: BTreeMap<String, f64>,
    /// By namespace and name, as the API server holds them.
    pub autoscalers: BTreeMap<String, serde_json::Value>,
    /// What has yet to be read in full for the first time.
    pub awaited: BTreeSet<&'static str>,
}

impl Controller {
    pub fn is_ready(&self) -> bool {
        self.view.read().awaited.is_empty()
    }

    pub fn is_leader(&self) -> bool {
        self.leads_until.lock().is_some_and(|until| Instant::now() < until)
    }

    pub fn is_stale(&self) -> bool {
        let is_failing =
            self.last_watch_error.lock().is_some_and(|at| at.elapsed() < STALE_AFTER / 3);
        is_failing || self.last_contact.lock().elapsed() > STALE_AFTER
    }

    /// Runs `work` on one consistent view.
    pub fn with_world<T>(
        &self,
        groups: &[String],
        reservations: &BTreeMap<String, Reservation>,
        work: impl FnOnce(World) -> T,
    ) -> T {
        let (is_stale, view) = (self.is_stale(), self.view.read());
        let is_live = !is_stale && view.awaited.is_empty();
        work(World {
            policies: &view.policies,
            inventory: &view.inventory,
            reservations,
            spend: &view.spend,
            now: Utc::now(),
            groups,
            is_live,
        })
    }
}
