//! The callers that are not in the configuration file: issued keys, and the subjects of tokens.
//!
//! Each joins admission at its first request, so that adding one costs the same however many there are.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use anteroom_config::{Budget, Digest, Jwt, Key};
use anteroom_store::{IssuedKey, Store, Time};
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use super::Tables;
use super::auth::Listed;
use crate::lifecycle::{Caller, Origin, RoutingTable};
use crate::scheduler::Scheduler;
use crate::telemetry::Telemetry;

/// A subject that has sent nothing for this long may be forgotten to make room, in seconds.
const IDLE_SUBJECT: Time = 3600;

type Name = (String, String);

pub struct Directory {
    scheduler: Arc<Scheduler>,
    telemetry: Arc<Telemetry>,
    issued: RwLock<Issued>,
    /// The latest revision of the issued keys that has been read. 0 reads them all.
    revision: tokio::sync::Mutex<i64>,
    is_loaded: AtomicBool,
    /// By tenant, then name.
    subjects: RwLock<HashMap<String, HashMap<String, Arc<Entry>>>>,
    swept_at: AtomicI64,
}

/// The keys that have not been revoked.
#[derive(Default)]
struct Issued {
    by_digest: HashMap<Digest, Arc<Entry>>,
    by_name: HashMap<Name, Arc<Entry>>,
    /// By tenant, the name of every key that it was ever issued. A revoked key's usage is still under its name.
    names: HashMap<String, HashSet<String>>,
}

impl Issued {
    fn has_had(&self, tenant: &str, name: &str) -> bool {
        self.names.get(tenant).is_some_and(|names| names.contains(name))
    }
}

struct Entry {
    tenant: String,
    key: Key,
    expires_at: Time,
    used_at: AtomicI64,
    /// With the configuration that it was made for.
    caller: Mutex<Option<(Weak<RoutingTable>, Arc<Caller>)>>,
}

impl Entry {
    fn new(tenant: &str, key: Key, expires_at: Option<Time>) -> Arc<Self> {
        let (tenant, expires_at) = (tenant.to_owned(), expires_at.unwrap_or(Time::MAX));
        Arc::new(Self { tenant, key, expires_at, used_at: 0.into(), caller: Mutex::default() })
    }

    fn name(&self) -> Name {
        (self.tenant.clone(), self.key.name.clone())
    }
}

impl Directory {
    pub fn new(scheduler: Arc<Scheduler>, telemetry: Arc<Telemetry>) -> Self {
        Self {
            scheduler,
            telemetry,
            issued: RwLock::default(),
            revision: 0.into(),
            is_loaded: false.into(),
            subjects: RwLock::default(),
            swept_at: 0.into(),
        }
    }

    /// Whether the issued keys have been read since the gateway started.
    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Relaxed)
    }

    /// Whether a key has ever been issued.
    pub fn has_issued(&self) -> bool {
        !self.issued.read().names.is_empty()
    }

    /// Reads the keys that have been issued or revoked since the last call.
    pub async fn refresh(&self, store: &Store) -> anteroom_store::Result<()> {
        let mut revision = self.revision.lock().await;
        // After a failure all are read again: the database may have been restored from a backup.
        let since = std::mem::take(&mut *revision);
        let changed = store.keys(since).await?;
        *revision = changed.last().map_or(since, |key| key.revision);
        if since == 0 || !changed.is_empty() {
            self.apply(changed, since == 0);
        }
        self.is_loaded.store(true, Relaxed);
        Ok(())
    }

    fn apply(&self, changed: Vec<IssuedKey>, is_all: bool) {
        let names =
            Vec::from_iter(changed.iter().map(|key| (key.tenant.clone(), key.name.clone())));
        let (valid, revoked): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|key| key.revoked_at.is_none());
        let mut ended = Vec::from_iter(revoked.iter().map(|key| key.digest));
        let valid: HashMap<_, _> =
            valid.iter().filter_map(|key| Some((key.digest, entry(key)?))).collect();
        if is_all {
            ended.extend(self.issued.read().by_digest.keys().filter(|it| !valid.contains_key(it)));
        }
        let mut issued = self.issued.write();
        for (tenant, name) in names {
            issued.names.entry(tenant).or_default().insert(name);
        }
        let ended = Vec::from_iter(ended.iter().filter_map(|it| issued.by_digest.remove(it)));
        ended.iter().for_each(|entry| _ = issued.by_name.remove(&entry.name()));
        // Under the lock, so that it cannot remove a new key of the same name.
        self.remove(&ended, Origin::Issued);
        for (digest, entry) in valid {
            let entry = issued.by_digest.entry(digest).or_insert(entry).clone();
            issued.by_name.insert(entry.name(), entry);
        }
    }

    fn remove(&self, entries: &[Arc<Entry>], origin: Origin) {
        let names = entries.iter().map(|entry| (&*entry.tenant, &*entry.key.name));
        if !entries.is_empty() {
            self.scheduler.remove_keys(origin.name(), &Vec::from_iter(names));
        }
    }

    /// `None` if it has expired, or its tenant is not in the configuration.
    fn caller(
        &self,
        now: Time,
        tables: &Tables,
        entry: &Entry,
        origin: Origin,
    ) -> Option<Arc<Caller>> {
        if now >= entry.expires_at {
            return None;
        }
        entry.used_at.store(now, Relaxed);
        let mut kept = entry.caller.lock();
        let current = kept.as_ref().filter(|it| it.0.as_ptr() == Arc::as_ptr(&tables.routing));
        if let Some((_, caller)) = current {
            return Some(caller.clone());
        }
        let caller = self.new_caller(tables, entry, origin, &entry.key.name)?;
        *kept = Some((Arc::downgrade(&tables.routing), caller.clone()));
        Some(caller)
    }

    /// It has the entry's rate limits, and its usage is counted under `name`.
    fn new_caller(
        &self,
        tables: &Tables,
        entry: &Entry,
        origin: Origin,
        name: &str,
    ) -> Option<Arc<Caller>> {
        let (tenant, config) = (&tables.keys.tenant(&entry.tenant)?.shared, &tables.routing.config);
        let mut key = entry.key.clone();
        if origin == Origin::Token {
            let Jwt { limits, budgets, .. } = config.jwt.as_ref()?;
            (key.limits, key.budgets) = (*limits, budgets.clone());
        }
        let handle = self.scheduler.add_key(origin.name(), &tenant.config, &key)?;
        key.name = name.to_owned();
        Some(Arc::new(Caller::new(tenant, key, origin, handle, config, &self.telemetry)))
    }

    pub fn issued(&self, now: Time, tables: &Tables, digest: &Digest) -> Option<Arc<Caller>> {
        self.caller(now, tables, self.issued.read().by_digest.get(digest)?, Origin::Issued)
    }

    /// Usage and budgets follow names, so a subject never gets one that a key has, or has had.
    pub fn name_of_subject<'a>(&self, tenant: &Listed, subject: &'a str) -> Cow<'a, str> {
        let is_taken = Jwt::reserves(subject)
            || tenant.callers.contains_key(subject)
            || tenant.revoked.contains(subject)
            || self.issued.read().has_had(&tenant.shared.name, subject);
        if is_taken { format!("{}{subject}", Jwt::PREFIX).into() } else { subject.into() }
    }

    /// Whether the name is in use, and not because a key was issued under it.
    pub fn may_be_subject(&self, now: Time, tenant: &str, name: &str) -> bool {
        let is_tracked = self.subjects.read().get(tenant).is_some_and(|it| it.contains_key(name));
        (is_tracked || self.has_usage(now, tenant, name))
            && !self.issued.read().has_had(tenant, name)
    }

    /// In this month.
    fn has_usage(&self, now: Time, tenant: &str, name: &str) -> bool {
        self.telemetry
            .ledger()
            .is_some_and(|it| it.spent(now, tenant, Some(name)).month.requests > 0)
    }

    fn subject(&self, now: Time, tables: &Tables, tenant: &str, name: &str) -> Option<Arc<Caller>> {
        if let Some(entry) = self.subjects.read().get(tenant).and_then(|own| own.get(name)) {
            return self.caller(now, tables, entry, Origin::Token);
        }
        let most = tables.routing.config.jwt.as_ref()?.max_subjects as usize;
        let mut subjects = self.subjects.write();
        let is_full = subjects.get(tenant).is_some_and(|own| own.len() >= most);
        if is_full && self.swept_at.swap(now / 60, Relaxed) != now / 60 {
            let idle = subjects.values_mut().flat_map(|own| {
                own.extract_if(move |_, it| now - it.used_at.load(Relaxed) >= IDLE_SUBJECT)
            });
            self.remove(&Vec::from_iter(idle.map(|(_, entry)| entry)), Origin::Token);
        }
        let own = subjects.entry(tenant.to_owned()).or_default();
        let tracked = if own.len() < most || own.contains_key(name) { name } else { Jwt::OTHER };
        let key = Key { name: tracked.to_owned(), ..Key::default() };
        let entry = own.entry(tracked.to_owned()).or_insert_with(|| Entry::new(tenant, key, None));
        let caller = self.caller(now, tables, entry, Origin::Token)?;
        // One that has been charged under its own name keeps that name, or it would escape its budgets.
        if tracked != name && self.has_usage(now, tenant, name) {
            return self.new_caller(tables, entry, Origin::Token, name);
        }
        Some(caller)
    }

    /// The caller that has this name now, whatever its secret.
    pub fn named(
        &self,
        now: Time,
        tables: &Tables,
        origin: Origin,
        (tenant, name): (&str, &str),
    ) -> Option<Arc<Caller>> {
        match origin {
            Origin::File => tables.keys.tenant(tenant)?.callers.get(name).cloned(),
            Origin::Issued => {
                let issued = self.issued.read();
                self.caller(now, tables, issued.by_name.get(&(tenant.into(), name.into()))?, origin)
            }
            Origin::Token => self.subject(now, tables, tenant, name),
        }
    }

    /// Visits each tenant and each key that has budgets, once for each name.
    pub fn each_budget(
        &self,
        now: Time,
        tables: &Tables,
        mut visit: impl FnMut((&str, Option<&str>), &[Budget]),
    ) {
        let of_subjects = tables.routing.config.jwt.as_ref().map_or(&[][..], |jwt| &jwt.budgets);
        // Copied, so that no request waits for these locks meanwhile.
        let has_budgets = |it: &&Arc<Entry>| !it.key.budgets.is_empty() && now < it.expires_at;
        let issued =
            Vec::from_iter(self.issued.read().by_name.values().filter(has_budgets).cloned());
        let subjects =
            Vec::from_iter(self.subjects.read().values().flat_map(HashMap::values).cloned());
        let listed = tables.keys.tenants().flat_map(|tenant| {
            let name = &*tenant.shared.name;
            let keys =
                tenant.callers.iter().map(move |(key, it)| ((name, Some(&**key)), &*it.budgets));
            keys.chain([((name, None), &*tenant.shared.config.budgets)])
        });
        let issued = issued.iter().map(|it| (it, &*it.key.budgets));
        let added = issued.chain(subjects.iter().map(|it| (it, of_subjects)));
        let added = added.map(|(it, budgets)| ((&*it.tenant, Some(&*it.key.name)), budgets));
        let mut seen = HashSet::default();
        for (owner, budgets) in listed.chain(added) {
            if !budgets.is_empty() && seen.insert(owner) {
                visit(owner, budgets);
            }
        }
    }
}

fn entry(issued: &IssuedKey) -> Option<Arc<Entry>> {
    let IssuedKey { tenant, name, settings, expires_at, .. } = issued;
    let key = serde_json::from_str(settings).map_err(|error| {
        tracing::error!(tenant, name, %error, "an issued key has settings that this release cannot apply");
    });
    Some(Entry::new(tenant, key.ok()?, *expires_at))
}
