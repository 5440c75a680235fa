//! The backends of one pool. It outlives reloads, and so do its connections and its knowledge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{Health, PoolId};
use anteroom_config::{BackendUrl, Pool};
use anyhow::Context;
use arc_swap::{ArcSwap, Guard};
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::{Backend, discovery, probe};
use crate::desk::Desk;
use crate::tls;

/// How long readiness waits for discovery to answer at all.
const FIRST_LISTING: Duration = Duration::from_secs(5);

/// Each model with its context length, where the backend gives one.
pub type Models = BTreeMap<Arc<str>, Option<u64>>;

/// A pool's configuration, ready for use.
pub struct Settings {
    pub pool: Pool,
    pub authorization: Option<HeaderValue>,
    pub tls: Option<TlsConnector>,
}

impl Settings {
    pub fn new(pool: &Pool) -> anyhow::Result<Self> {
        let context = || format!("pool `{}`", pool.name);
        let needs_tls = pool.backends.iter().chain(&pool.dns).any(|url| url.tls);
        let tls = needs_tls
            .then(|| tls::connector(pool.ca_file.as_deref()))
            .transpose()
            .with_context(context)?;
        let bearer = pool
            .api_key
            .as_ref()
            .map(|key| HeaderValue::try_from(format!("Bearer {}", key.expose())));
        let mut authorization = bearer.transpose().with_context(context)?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self { pool: pool.clone(), authorization, tls })
    }
}

/// What a fleet's backends have in common.
pub struct Shared {
    pub pool: PoolId,
    pub desk: Arc<Desk>,
    pub settings: ArcSwap<Settings>,
    /// What each backend last said that it serves, and all of that together.
    said: Mutex<BTreeMap<Arc<str>, Models>>,
    models: ArcSwap<Models>,
}

impl Shared {
    pub fn learn_models(&self, backend: &Arc<str>, models: Models) {
        let mut said = self.said.lock();
        if said.insert(backend.clone(), models.clone()) != Some(models) {
            self.models.store(Arc::new(
                said.values().flatten().map(|(name, length)| (name.clone(), *length)).collect(),
            ));
        }
    }
}

struct Member {
    backend: Arc<Backend>,
    probed: watch::Receiver<bool>,
    _probe: AbortOnDropHandle<()>,
}

pub struct Fleet {
    shared: Arc<Shared>,
    members: Mutex<BTreeMap<BackendUrl, Member>>,
    discovery: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Whether the members have been looked for at least once.
    listed: watch::Sender<bool>,
}

impl Fleet {
    pub fn start(pool: PoolId, desk: Arc<Desk>, settings: Settings) -> Arc<Self> {
        let settings = ArcSwap::from_pointee(settings);
        let shared =
            Shared { pool, desk, settings, said: Mutex::default(), models: ArcSwap::default() };
        let fleet = Arc::new(Self {
            shared: Arc::new(shared),
            members: Mutex::default(),
            discovery: Mutex::default(),
            listed: watch::Sender::new(false),
        });
        fleet.enlist();
        fleet
    }

    pub fn reconfigured(self: Arc<Self>, settings: Settings) -> Arc<Self> {
        let source =
            |pool: &Pool| (pool.backends.clone(), pool.dns.clone(), pool.kubernetes.clone());
        let new = source(&settings.pool);
        if source(&self.shared.settings.swap(Arc::new(settings)).pool) != new {
            self.enlist();
        }
        self
    }

    pub fn disband(&self) {
        self.discovery.lock().take();
        self.set_members(Vec::new());
    }

    pub fn models(&self) -> Guard<Arc<Models>> {
        self.shared.models.load()
    }

    /// Resolves when each present backend has been probed once, whatever that found.
    pub async fn probed(&self) {
        let _ =
            tokio::time::timeout(FIRST_LISTING, self.listed.subscribe().wait_for(|&listed| listed))
                .await;
        let flags: Vec<_> =
            self.members.lock().values().map(|member| member.probed.clone()).collect();
        for mut flag in flags {
            let _ = flag.wait_for(|&probed| probed).await;
        }
    }

    fn enlist(self: &Arc<Self>) {
        let (pool, fleet) = (self.shared.settings.load().pool.clone(), Arc::downgrade(self));
        let report = move |found| fleet.upgrade().map_or((), |fleet| fleet.found(found));
        let task = match (pool.dns, pool.kubernetes) {
            (Some(url), _) => Some(tokio::spawn(discovery::follow_dns(url, report))),
            (_, Some(source)) => Some(tokio::spawn(discovery::follow_pods(source, report))),
            _ => {
                report(Some(
                    pool.backends.into_iter().map(|url| (url.host.clone(), url)).collect(),
                ));
                None
            }
        };
        *self.discovery.lock() = task.map(AbortOnDropHandle::new);
    }

    /// With no news the last list stands, less those that have stopped answering: a name with no
    /// addresses left cannot be told from a resolver that is down.
    fn found(&self, found: discovery::Found) {
        let members: Vec<_> =
            self.members.lock().values().map(|member| member.backend.clone()).collect();
        let is_dns = self.shared.settings.load().pool.dns.is_some();
        let kept = members.iter().filter(|backend| !is_dns || backend.health() == Health::Up);
        let wanted = found.unwrap_or_else(|| {
            kept.map(|backend| (backend.server_name.clone(), backend.url.clone())).collect()
        });
        let is_member = |url| members.binary_search_by(|backend| backend.url.cmp(url)).is_ok();
        if wanted.len() != members.len() || !wanted.iter().all(|(_, url)| is_member(url)) {
            tracing::info!(
                pool = self.shared.settings.load().pool.name,
                backends = wanted.len(),
                "backends changed"
            );
            self.set_members(wanted);
        }
        self.listed.send_replace(true);
    }

    /// Takes each backend's own name and its URL.
    fn set_members(&self, wanted: Vec<(String, BackendUrl)>) {
        let mut members = self.members.lock();
        let mut old = std::mem::take(&mut *members);
        let backends: Vec<Arc<Backend>> = (wanted.into_iter())
            .map(|(server_name, url)| match old.get(&url) {
                Some(member) => member.backend.clone(),
                None => Arc::new(Backend::new(url, server_name, self.shared.clone())),
            })
            .collect();
        self.shared.desk.set_backends(self.shared.pool, &backends);
        // The models stand until a backend next reports, so a pool that is briefly empty keeps them.
        self.shared
            .said
            .lock()
            .retain(|name, _| backends.iter().any(|backend| &backend.name == name));
        for backend in backends {
            let member = old.remove(&backend.url).unwrap_or_else(|| {
                let (done, probed) = watch::channel(false);
                let probe =
                    AbortOnDropHandle::new(tokio::spawn(probe::watch(backend.clone(), done)));
                Member { backend: backend.clone(), probed, _probe: probe }
            });
            members.insert(backend.url.clone(), member);
        }
    }
}
