//! One configuration, indexed for the request path. A reload swaps it whole.

use std::sync::Arc;

use anteroom_admission::{Ids, KeyId, PoolId};
use anteroom_config::{Config, Digest};
use foldhash::HashMap;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::inbound::body::Buffered;
use crate::inbound::headers::Headers;
use crate::observe::{LatestSeries, Metrics};
use crate::rejection::Rejection;
use crate::sharing::{Account, Names};
use crate::upstream::Fleet;

pub struct Plan {
    /// Without its tenants, which live on as `callers`.
    pub config: Config,
    pub tenants: usize,
    pub classes: Vec<Arc<str>>,
    pub pools: Vec<Pool>,
    pub tls: Option<TlsAcceptor>,
    pub admin_token: Option<Digest>,
    callers: HashMap<Digest, Arc<Caller>>,
    anonymous: Option<Arc<Caller>>,
    /// The pool of each model that the configuration lists.
    listed: HashMap<Arc<str>, usize>,
}

/// Whoever holds one key.
pub struct Caller {
    pub id: KeyId,
    pub tenant: Arc<str>,
    /// The tenant as metrics name it.
    pub label: Arc<str>,
    pub series: LatestSeries,
    /// The tenant's request bodies in memory.
    pub buffered: Arc<Buffered>,
    pub key: String,
    pub class: usize,
    /// The key's and the tenant's accounts in Redis, if there is one.
    pub accounts: Option<Box<[Account; 2]>>,
    models: Option<Vec<String>>,
    pool: Option<usize>,
}

impl Caller {
    fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.iter().any(|allowed| allowed == model))
    }
}

pub struct Pool {
    pub id: PoolId,
    pub name: Arc<str>,
    pub config: anteroom_config::Pool,
    pub fleet: Arc<Fleet>,
}

impl Pool {
    /// Its models; `None` while they are still to be learned.
    fn models(&self) -> Option<Vec<Arc<str>>> {
        match &self.config.models {
            Some(listed) => Some(listed.iter().map(|model| model.as_str().into()).collect()),
            None => Some(self.fleet.models().keys().cloned().collect())
                .filter(|found: &Vec<_>| !found.is_empty()),
        }
    }
}

impl Plan {
    pub fn new(
        mut config: Config,
        ids: Ids,
        fleets: Vec<Arc<Fleet>>,
        tls: Option<TlsAcceptor>,
        metrics: &Metrics,
    ) -> Self {
        let names = config.redis.as_ref().map(|redis| Names::new(&redis.key_prefix));
        let (mut callers, mut anonymous, tenants) =
            (HashMap::default(), None, config.tenants.len());
        for (tenant, ids) in std::mem::take(&mut config.tenants).into_iter().zip(ids.keys) {
            let name: Arc<str> = tenant.name.into();
            let (label, buffered) = (metrics.tenant_label(&name), Arc::<Buffered>::default());
            for (key, id) in tenant.keys.into_iter().zip(ids) {
                let class = key.class.as_ref().or(tenant.class.as_ref());
                let accounts = names.as_ref().map(|names| {
                    Box::new(names.caller(&name, &key.name, [&key.limits, &tenant.limits]))
                });
                let caller = Arc::new(Caller {
                    id,
                    accounts,
                    tenant: name.clone(),
                    label: label.clone(),
                    series: LatestSeries::default(),
                    buffered: buffered.clone(),
                    key: key.name,
                    class: class
                        .and_then(|name| config.class_index(name))
                        .unwrap_or(config.default_class()),
                    models: key.models,
                    pool: key
                        .pool
                        .and_then(|name| config.pools.iter().position(|pool| pool.name == name)),
                });
                match key.sha256 {
                    Some(digest) => _ = callers.insert(digest, caller),
                    None => anonymous = Some(caller),
                }
            }
        }
        let pools: Vec<Pool> = (config.pools.iter().zip(ids.pools).zip(fleets))
            .map(|((pool, id), fleet)| Pool {
                id,
                name: pool.name.as_str().into(),
                config: pool.clone(),
                fleet,
            })
            .collect();
        let listed = (config.pools.iter().enumerate())
            .flat_map(|(at, pool)| {
                pool.models.iter().flatten().map(move |model| (model.as_str().into(), at))
            })
            .collect();
        Self {
            classes: config.classes.iter().map(|class| class.name.as_str().into()).collect(),
            admin_token: config
                .admin
                .token
                .as_ref()
                .map(|token| Digest::of(token.expose().as_bytes())),
            tenants,
            pools,
            tls,
            callers,
            anonymous,
            listed,
            config,
        }
    }

    /// SDKs insist on some key, so where none is configured any will do. Where some are, a
    /// wrong one is a mistake, not a wish to be anonymous.
    pub fn authenticate(&self, headers: &Headers) -> Option<&Arc<Caller>> {
        let known = headers.keys().find_map(|key| self.callers.get(&Digest::of(key)));
        let keyless = || self.callers.is_empty() || headers.keys().next().is_none();
        known.or_else(|| self.anonymous.as_ref().filter(|_| keyless()))
    }

    /// The pool for a request, and its model if that is one that the pool is known to serve.
    pub fn route(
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
            let learned = pool.fleet.models();
            if let Some((name, _)) = learned.get_key_value(model) {
                return caller
                    .may_use(model)
                    .then(|| (pool, Some(name.clone())))
                    .ok_or(Rejection::ModelNotAllowed);
            }
            unlearned = unlearned.or(learned.is_empty().then_some(pool));
        }
        // A pool that has not said what it serves may be the one, and can answer for itself.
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
            _ => Err(Rejection::invalid(
                Some("model".into()),
                "`model` is required, since several pools are served.",
            )),
        }
    }

    /// The pools that a request with this key could go to.
    pub fn reachable<'a>(&'a self, caller: &'a Caller) -> impl Iterator<Item = &'a Pool> {
        let pools = self.pools.iter().enumerate().filter(|(at, pool)| {
            let any = || {
                pool.models().is_none_or(|models| models.iter().any(|model| caller.may_use(model)))
            };
            caller.models.is_none() || caller.pool == Some(*at) || any()
        });
        pools.map(|(_, pool)| pool)
    }

    /// The entries of `/v1/models` for this key.
    pub fn models(&self, caller: &Caller) -> Vec<Value> {
        let mut entries = Vec::new();
        for pool in &self.pools {
            let learned = pool.fleet.models();
            let routed_here = |model: &Arc<str>| {
                self.route(caller, Some(model)).is_ok_and(|(to, _)| to.id == pool.id)
            };
            for model in pool.models().into_iter().flatten().filter(routed_here) {
                let mut entry =
                    json!({"id": model, "object": "model", "created": 0, "owned_by": pool.name});
                if let Some(Some(length)) = learned.get(&model) {
                    entry["max_model_len"] = (*length).into();
                }
                entries.push(entry);
            }
        }
        entries
    }
}
