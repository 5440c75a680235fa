//! The backends of one pool. It outlives reloads, and so do their connections, health and models.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{BackendId, PoolId};
use anteroom_config::{BackendUrl, Pool};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::backend::Backend;
use super::catalog::Models;
use super::context::PoolContext;
use super::{Client, Prefill, RequestKind, Settings, discovery, probe};
use crate::scheduler::Scheduler;
use crate::telemetry::BackendEvent;

/// How long readiness waits for discovery to answer at all.
const FIRST_LISTING: Duration = Duration::from_secs(5);

struct Member {
    backend: Arc<Backend>,
    probed: watch::Receiver<bool>,
    _probe: AbortOnDropHandle<()>,
}

pub struct BackendSet {
    context: Arc<PoolContext>,
    /// By name, which is the URL as text.
    members: RwLock<BTreeMap<Arc<str>, Member>>,
    discovery: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Whether the members have been looked for at least once.
    listed: watch::Sender<bool>,
}

impl BackendSet {
    pub fn start(pool: PoolId, scheduler: Arc<Scheduler>, settings: Settings) -> Arc<Self> {
        let set = Arc::new(Self {
            context: Arc::new(PoolContext::new(pool, scheduler, settings)),
            members: RwLock::default(),
            discovery: Mutex::default(),
            listed: watch::Sender::new(false),
        });
        set.configure_catalog();
        set.discover();
        set
    }

    pub fn reconfigured(self: Arc<Self>, settings: Settings) -> Arc<Self> {
        let source = |pool: &Pool| {
            (pool.backends.clone(), pool.dns.clone(), pool.kubernetes.clone(), pool.drain.clone())
        };
        let new = source(&settings.pool);
        if source(&self.context.settings.swap(Arc::new(settings)).pool) != new {
            self.discover();
        }
        self.configure_catalog();
        self
    }

    fn configure_catalog(&self) {
        let models = self.context.settings.load().pool.models.clone().unwrap_or_default();
        self.context.change_catalog(|catalog| catalog.configure(&models));
    }

    pub fn clear(&self) {
        self.discovery.lock().take();
        self.set_members(Vec::new());
    }

    /// Waits for a change of members that is under way, so it finds any backend that the scheduler
    /// has granted, unless that has since been removed.
    pub fn get(&self, name: &str) -> Option<Arc<Backend>> {
        self.members.read().get(name).map(|member| member.backend.clone())
    }

    pub fn has_several(&self) -> bool {
        self.members.read().len() > 1
    }

    /// False if a backend is known to ignore a prefix in such requests.
    pub fn may_continue(&self, kind: &RequestKind) -> bool {
        let members = self.members.read();
        members.values().all(|member| member.backend.findings.get(kind) != Some(Prefill::Ignores))
    }

    /// The latest changes in its backends' health and membership, oldest first.
    pub fn events(&self) -> Vec<BackendEvent> {
        self.context.events.lock().iter().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.members.read().is_empty()
    }

    /// What its backends say that they serve.
    pub fn models(&self) -> Arc<Models> {
        self.context.catalog.read().models.clone()
    }

    /// Some backend that is `wanted`.
    pub fn find(&self, wanted: impl Fn(&Backend) -> bool) -> Option<Arc<Backend>> {
        self.members.read().values().find(|it| wanted(&it.backend)).map(|it| it.backend.clone())
    }

    /// The backends that have been failing this client.
    pub fn avoided_by(&self, client: Client) -> Vec<BackendId> {
        self.context.avoided_by(client)
    }

    /// Resolves when each present backend has been probed once, whatever that found.
    pub async fn probed(&self) {
        let _ =
            tokio::time::timeout(FIRST_LISTING, self.listed.subscribe().wait_for(|&listed| listed))
                .await;
        let flags: Vec<_> =
            self.members.read().values().map(|member| member.probed.clone()).collect();
        for mut flag in flags {
            let _ = flag.wait_for(|&probed| probed).await;
        }
    }

    fn discover(self: &Arc<Self>) {
        // The old source stops first, or its last report could replace the new list.
        self.discovery.lock().take();
        let (pool, set) = (self.context.settings.load().pool.clone(), Arc::downgrade(self));
        let report = move |found| set.upgrade().map_or((), |set| set.found(found));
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

    /// If discovery failed, the last list stands. Under DNS, backends that have stopped answering are
    /// dropped from it, because a name with no addresses left looks the same as a failed lookup.
    fn found(&self, found: discovery::Found) {
        let members: Vec<_> =
            self.members.read().values().map(|member| member.backend.clone()).collect();
        let pool = &self.context.settings.load_full().pool;
        let is_dns = pool.dns.is_some();
        let kept = members.iter().filter(|backend| !is_dns || backend.is_up());
        let mut wanted = found.unwrap_or_else(|| {
            kept.map(|backend| (backend.server_name.clone(), backend.url.clone())).collect()
        });
        wanted.retain(|(_, url)| !pool.drain.contains(url));
        let is_member = |url: &BackendUrl| self.get(&url.to_string()).is_some();
        if wanted.len() != members.len() || !wanted.iter().all(|(_, url)| is_member(url)) {
            tracing::info!(pool = pool.name, backends = wanted.len(), "backends changed");
            self.set_members(wanted);
        }
        self.listed.send_replace(true);
    }

    /// Takes each backend's server name and its URL.
    fn set_members(&self, wanted: Vec<(String, BackendUrl)>) {
        let mut members = self.members.write();
        let mut old = std::mem::take(&mut *members);
        let backends: Vec<Arc<Backend>> = (wanted.into_iter())
            .map(|(server_name, url)| match old.get(&*url.to_string()) {
                Some(member) => member.backend.clone(),
                None => Arc::new(Backend::new(url, server_name, self.context.clone())),
            })
            .collect();
        let names: Vec<_> = backends.iter().map(|backend| backend.name.clone()).collect();
        let ids = self.context.scheduler.set_backends(self.context.pool, &names);
        backends.iter().zip(&ids).for_each(|(backend, &id)| backend.set_id(Some(id)));
        self.context.change_catalog(|catalog| catalog.set_members(names.into_iter().zip(ids)));
        for backend in backends {
            let member = old.remove(&backend.name).unwrap_or_else(|| {
                let (done, probed) = watch::channel(false);
                let probe =
                    AbortOnDropHandle::new(tokio::spawn(probe::watch(backend.clone(), done)));
                Member { backend: backend.clone(), probed, _probe: probe }
            });
            members.insert(backend.name.clone(), member);
        }
        let pool = &self.context.settings.load().pool;
        for Member { backend, .. } in old.values() {
            backend.set_id(None);
            let why = match pool.drain.contains(&backend.url) {
                true => "the configuration drains it",
                false if pool.is_discovered() => "discovery no longer finds it ready",
                false => "the configuration no longer lists it",
            };
            self.context.note_event(&backend.name, None, why);
        }
    }
}
