//! Everything that talks to the API server: the caches that watches fill, and the state that
//! controller replicas share.

pub mod certificate;
pub mod condition;
mod config_map;
pub mod dcgm;
pub mod fetch;
pub mod leader;
mod object;
pub mod policies;
pub mod reservations;
pub mod spend;
pub mod tenancy;
mod token;
pub mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anteroom_config::policy::Policy;
use anyhow::Context;
use chrono::Utc;
use kube::api::ApiResource;
use kube::{Api, Resource};
use parking_lot::{Mutex, RwLock};

use self::config_map::SharedConfigMap;
pub use self::object::Object;
pub use self::token::TokenFile;
use crate::inventory::{Inventory, Kind};
use crate::policy::{PolicyContext, Reservation};

/// The inventory is stale once the API server has been out of reach for this long.
const STALE_AFTER: Duration = Duration::from_secs(15);

/// The connection to the cluster, shared by the webhook, the admin port and every task.
pub struct Cluster {
    /// The controller's own namespace.
    pub namespace: String,
    pub client: kube::Client,
    /// For requests to pods.
    pub http: reqwest::Client,
    pub cache: RwLock<Cache>,
    /// By pod UID.
    reservations: tokio::sync::Mutex<SharedConfigMap<BTreeMap<String, Reservation>>>,
    leads_until: Mutex<Option<Instant>>,
    /// When the API server last answered.
    last_contact: Mutex<Instant>,
    last_watch_error: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub struct Cache {
    pub policies: BTreeMap<String, Policy>,
    pub inventory: Inventory,
    /// This month's, by namespace.
    pub spend: BTreeMap<String, f64>,
    /// By namespace and name, as the API server holds them.
    pub autoscalers: BTreeMap<String, serde_json::Value>,
    /// What has not been read in full yet. The controller is ready once this is empty.
    pub unsynced: BTreeSet<&'static str>,
}

impl Cluster {
    pub async fn connect(namespace: &str) -> anyhow::Result<Self> {
        let client =
            kube::Client::try_default().await.context("no cluster was found; set KUBECONFIG")?;
        let mut unsynced = BTreeSet::from(Kind::ALL.map(|(_, name)| name));
        unsynced.extend([policies::SYNC_NAME, spend::SYNC_NAME, certificate::SYNC_NAME]);
        Ok(Self {
            reservations: SharedConfigMap::new(&client, namespace, "anteroom-reservations").into(),
            namespace: namespace.to_owned(),
            client,
            http: fetch::client()?,
            cache: Cache { unsynced, ..Cache::default() }.into(),
            leads_until: None.into(),
            last_contact: Instant::now().into(),
            last_watch_error: None.into(),
        })
    }

    /// The objects of kind `K` as JSON, in one namespace or in all.
    pub fn api<K: Resource<DynamicType = ()>>(&self, namespace: Option<&str>) -> Api<Object> {
        let (client, resource) = (self.client.clone(), ApiResource::erase::<K>(&()));
        match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.cache.read().unsynced.is_empty()
    }

    pub fn is_leader(&self) -> bool {
        self.leads_until.lock().is_some_and(|until| Instant::now() < until)
    }

    pub fn is_stale(&self) -> bool {
        let is_failing =
            self.last_watch_error.lock().is_some_and(|at| at.elapsed() < STALE_AFTER / 3);
        is_failing || self.last_contact.lock().elapsed() > STALE_AFTER
    }

    /// Runs `work` on the policies and the inventory, which cannot change meanwhile.
    pub fn with_context<T>(&self, work: impl FnOnce(PolicyContext) -> T) -> T {
        let (is_stale, cache) = (self.is_stale(), self.cache.read());
        let is_live = !is_stale && cache.unsynced.is_empty();
        let context = PolicyContext::new(&cache.policies, &cache.inventory, Utc::now());
        work(PolicyContext { spend: &cache.spend, is_live, ..context })
    }
}
