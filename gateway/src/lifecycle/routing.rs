//! Which pool serves a request, and which models a key may use.

use std::sync::Arc;

use anteroom_admission::PoolId;
use anteroom_config::{Config, Digest, Tenant};
use anteroom_protocol::InvalidRequest;
use foldhash::HashMap;

use super::{BodyMemory, Rejection};
use crate::scheduler::KeyHandle;
use crate::telemetry::{Identity, Telemetry};
use crate::upstream::BackendSet;

pub struct RoutingTable {
    /// Without its tenants, whose keys have become [`Caller`]s.
    pub config: Config,
    pub pools: Vec<Pool>,
    pub(super) tenants: usize,
    /// Their names, highest first.
    pub(super) classes: Vec<Arc<str>>,
    /// The pool of each model that the configuration lists.
    listed: HashMap<Arc<str>, usize>,
}

/// Whoever holds one key.
pub struct Caller {
    pub identity: Arc<Identity>,
    pub(super) key: KeyHandle,
    /// Shared by all keys of the tenant.
    pub(super) body_memory: Arc<BodyMemory>,
    /// The highest class that it may use.
    pub(super) class: usize,
    models: Option<Vec<String>>,
    pool: Option<usize>,
}

impl Caller {
    /// A caller for each of the tenant's keys, with the digest of the key's secret.
    pub fn all_of(
        tenant: Tenant,
        handles: Vec<KeyHandle>,
        config: &Config,
        telemetry: &Telemetry,
    ) -> impl Iterator<Item = (Option<Digest>, Self)> {
        let (name, body_memory) = (Arc::from(tenant.name), Arc::<BodyMemory>::default());
        tenant.keys.into_iter().zip(handles).map(move |(key, handle)| {
            let class = key.class.as_ref().or(tenant.class.as_ref());
            let caller = Self {
                class: class
                    .and_then(|name| config.class_index(name))
                    .unwrap_or(config.default_class()),
                pool: key
                    .pool
                    .and_then(|name| config.pools.iter().position(|pool| pool.name == name)),
                identity: telemetry.identity(&name, key.name),
                key: handle,
                body_memory: body_memory.clone(),
                models: key.models,
            };
            (key.sha256, caller)
        })
    }

    fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.iter().any(|allowed| allowed == model))
    }
}

pub struct Pool {
    pub id: PoolId,
    pub name: Arc<str>,
    pub config: anteroom_config::Pool,
    pub backends: Arc<BackendSet>,
}

impl Pool {
    /// Its models; `None` while they are still to be learned.
    fn models(&self) -> Option<Vec<Arc<str>>> {
        match &self.config.models {
            Some(listed) => Some(listed.iter().map(|model| model.as_str().into()).collect()),
            None => Some(self.backends.models().keys().cloned().collect())
                .filter(|found: &Vec<_>| !found.is_empty()),
        }
    }
}

impl RoutingTable {
    /// `backends` has the id and the backends of each of the configuration's pools, in order.
    pub fn new(config: Config, tenants: usize, backends: Vec<(PoolId, Arc<BackendSet>)>) -> Self {
        let pools = config.pools.iter().zip(backends).map(|(pool, (id, backends))| Pool {
            id,
            name: pool.name.as_str().into(),
            config: pool.clone(),
            backends,
        });
        let listed = config.pools.iter().enumerate().flat_map(|(at, pool)| {
            pool.models.iter().flatten().map(move |model| (model.as_str().into(), at))
        });
        Self {
            classes: config.classes.iter().map(|class| class.name.as_str().into()).collect(),
            tenants,
            pools: pools.collect(),
            listed: listed.collect(),
            config,
        }
    }

    /// The pool for a request, and its model if that is one that the pool is known to serve.
    pub(super) fn route(
        &self,
        caller: &Caller,
        model: Option<&str>,
    ) -> Result<(&Pool, Option<Arc<str>>), Rejection> {
        let Some(model) = model else { return self.default_pool(caller).map(|pool| (pool, None)) };
        if let Some((name, &at)) = self.listed.get_key_value(model) {
            return caller
                .may_use(model)
                .then(|| (&self.pools[at], Some(name.clone())))
                .ok_or(Rejection::ModelNotAllowed);
        }
        let mut unlearned = None;
        for pool in self.pools.iter().filter(|pool| pool.config.models.is_none()) {
            let learned = pool.backends.models();
            if let Some((name, _)) = learned.get_key_value(model) {
                return caller
                    .may_use(model)
                    .then(|| (pool, Some(name.clone())))
                    .ok_or(Rejection::ModelNotAllowed);
            }
            unlearned = unlearned.or(learned.is_empty().then_some(pool));
        }
        // A pool whose models are not known yet may serve it. If not, its backend answers 404.
        unlearned
            .filter(|_| caller.may_use(model))
            .map(|pool| (pool, None))
            .ok_or(Rejection::ModelNotFound)
    }

    fn default_pool(&self, caller: &Caller) -> Result<&Pool, Rejection> {
        match (caller.pool, self.pools.as_slice()) {
            (Some(at), pools) => Ok(&pools[at]),
            (None, [only]) => {
                // The engine would choose the model, so the key must be allowed them all.
                let all = || {
                    only.models()
                        .is_some_and(|models| models.iter().all(|model| caller.may_use(model)))
                };
                (caller.models.is_none() || all()).then_some(only).ok_or(Rejection::ModelNotAllowed)
            }
            _ => Err(Rejection::Invalid(InvalidRequest::new(
                Some("model".into()),
                "`model` is required, since several pools are served.",
            ))),
        }
    }

    /// The pools that a request with this key could go to.
    pub(super) fn reachable_pools(&self, caller: &Caller) -> Vec<PoolId> {
        let pools = self.pools.iter().enumerate().filter(|(at, pool)| {
            let any = || {
                pool.models().is_none_or(|models| models.iter().any(|model| caller.may_use(model)))
            };
            caller.models.is_none() || caller.pool == Some(*at) || any()
        });
        pools.map(|(_, pool)| pool.id).collect()
    }

    /// The models that this key may use, each with the pool that its requests go to.
    pub fn models_of<'a>(
        &'a self,
        caller: &'a Caller,
    ) -> impl Iterator<Item = (&'a Pool, Arc<str>)> {
        let served = self
            .pools
            .iter()
            .flat_map(|pool| pool.models().into_iter().flatten().map(move |model| (pool, model)));
        served.filter(|(pool, model)| {
            self.route(caller, Some(model)).is_ok_and(|(to, _)| to.id == pool.id)
        })
    }
}
