//! Everything that talks to the API server: the caches that watches fill, and the state that
//! controller replicas share.

pub mod address;
pub mod certificate;
pub mod condition;
mod config_map;
pub mod dcgm;
pub mod events;
pub mod fetch;
pub mod leader;
mod object;
pub mod policies;
pub mod registration;
pub mod reservations;
pub mod secret;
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
use self::registration::Registration;
pub use self::token::TokenFile;
use crate::inventory::{Inventory, Kind};
use crate::policy::spend::Spend;
use crate::policy::{Gaps, PolicyContext, Reservation};

/// The inventory is stale once the API server has been out of reach for this long.
const STALE_AFTER: Duration = Duration::from_secs(15);
/// A watch counts as failing for this long after an error. It is tried again sooner than that.
const FAILING_FOR: Duration = Duration::from_secs(5);

/// The connection to the cluster, shared by the webhook, the admin port and every task.
pub struct Cluster {
    /// The controller's own namespace.
    pub namespace: String,
    pub client: kube::Client,
    /// For requests to pods.
    pub http: fetch::Fetcher,
    pub cache: RwLock<Cache>,
    /// By pod UID.
    reservations: tokio::sync::Mutex<SharedConfigMap<BTreeMap<String, Reservation>>>,
    ledger: tokio::sync::Mutex<SharedConfigMap<Spend>>,
    leads_until: Mutex<Option<Instant>>,
    /// When the API server last answered.
    last_contact: Mutex<Instant>,
}

#[derive(Default)]
pub struct Cache {
    pub policies: BTreeMap<String, Policy>,
    pub inventory: Inventory,
    pub spend: Spend,
    pub registration: Registration,
    /// By namespace and name, as the API server holds them.
    pub autoscalers: BTreeMap<String, serde_json::Value>,
    /// What has not been read in full yet. The controller is ready once this is empty.
    pub unsynced: BTreeSet<&'static str>,
    /// When each watch, or the ledger, last failed.
    failures: BTreeMap<&'static str, Instant>,
}

impl Cache {
    /// Notes a failure. The controller can start without anything but its policies and the pods.
    fn fail(&mut self, name: &'static str) {
        self.failures.insert(name, Instant::now());
        if ![policies::SYNC_NAME, Kind::Pod.name()].contains(&name) {
            self.unsynced.remove(name);
        }
    }

    /// What cannot be read at the moment.
    pub fn failing(&self) -> impl Iterator<Item = &'static str> {
        self.failures.iter().filter(|(_, at)| at.elapsed() < FAILING_FOR).map(|(name, _)| *name)
    }
}

pub async fn client() -> anyhow::Result<kube::Client> {
    kube::Client::try_default().await.context("no cluster was found; set KUBECONFIG")
}

impl Cluster {
    pub async fn connect(namespace: &str) -> anyhow::Result<Self> {
        let client = client().await?;
        let mut unsynced = BTreeSet::from(Kind::ALL.map(Kind::name));
        unsynced.extend([policies::SYNC_NAME, spend::SYNC_NAME, certificate::SYNC_NAME]);
        Ok(Self {
            reservations: SharedConfigMap::new(&client, namespace, "anteroom-reservations").into(),
            ledger: SharedConfigMap::new(&client, namespace, "anteroom-spend").into(),
            namespace: namespace.to_owned(),
            client,
            // It fetches only from pods that the operator chose.
            http: fetch::Fetcher::new(address::AddressRule {
                networks: Vec::new(),
                allows_loopback: true,
            })?,
            cache: Cache { unsynced, ..Cache::default() }.into(),
            leads_until: None.into(),
            last_contact: Instant::now().into(),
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

    fn is_out_of_reach(&self) -> bool {
        self.last_contact.lock().elapsed() > STALE_AFTER
    }

    /// Whether anything that it watches is out of date.
    pub fn is_stale(&self) -> bool {
        self.is_out_of_reach() || self.cache.read().failing().next().is_some()
    }

    /// Whether no pod of this namespace is judged, whatever the policies say. The controller's own
    /// is one, so that its pods can start while none runs.
    pub fn is_exempt(&self, namespace: &str) -> bool {
        namespace == self.namespace || namespace == "kube-system"
    }

    /// Runs `work` on the policies and the inventory, which cannot change meanwhile.
    pub fn with_context<T>(&self, work: impl FnOnce(PolicyContext) -> T) -> T {
        let (is_out_of_reach, cache) = (self.is_out_of_reach(), self.cache.read());
        let lacks = |name| {
            is_out_of_reach
                || cache.unsynced.contains(name)
                || cache.failing().any(|one| one == name)
        };
        let gaps = Gaps::of(
            Kind::ALL.into_iter().filter(|kind| lacks(kind.name())),
            lacks(spend::SYNC_NAME),
        );
        let context = PolicyContext::new(&cache.policies, &cache.inventory, Utc::now());
        work(PolicyContext { spend: &cache.spend, gaps, ..context })
    }
}
