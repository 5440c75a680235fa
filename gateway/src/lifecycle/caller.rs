//! Whoever holds one key, and what they may use.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::KeyId;
use anteroom_config::{Budget, Config, Digest, Key, Limits, Tenant};
use foldhash::fast::FixedState;
use tokio::sync::Semaphore;

use super::BodyMemory;
use crate::scheduler::KeyHandle;
use crate::telemetry::{Identity, Telemetry};
use crate::upstream::Client;

/// The files that one tenant may be uploading to a gateway at once. Further ones wait.
const MAX_UPLOADS: usize = 8;

/// What all the keys of one tenant share.
pub struct Tenancy {
    pub name: Arc<str>,
    /// Without its keys.
    pub config: Tenant,
    pub uploads: Semaphore,
    pub(super) body_memory: Arc<BodyMemory>,
    is_only_tenant: bool,
    /// It has one key, and can get no more before a reload.
    has_one_key: bool,
}

/// Where a key comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    File,
    Issued,
    /// It is the subject of a token.
    Token,
}

impl Origin {
    /// As the store has it.
    pub fn name(self) -> &'static str {
        ["file", "issued", "token"][self as usize]
    }

    pub fn named(name: &str) -> Self {
        [Self::Issued, Self::Token].into_iter().find(|it| it.name() == name).unwrap_or(Self::File)
    }
}

pub struct Caller {
    pub identity: Arc<Identity>,
    pub tenant: Arc<Tenancy>,
    pub origin: Origin,
    /// The key's own, both.
    pub limits: Limits,
    pub budgets: Box<[Budget]>,
    pub(super) key: KeyHandle,
    /// The highest class that it may use.
    pub(super) class: usize,
    /// Its tenant, or the key itself if there is one tenant.
    pub(super) client: Client,
    models: Option<Vec<String>>,
    /// For requests that name no model.
    pub(super) pool: Option<String>,
}

impl Tenancy {
    pub fn new(tenant: &Tenant, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            name: tenant.name.as_str().into(),
            config: Tenant { keys: Vec::new(), ..tenant.clone() },
            uploads: Semaphore::new(MAX_UPLOADS),
            body_memory: Arc::default(),
            is_only_tenant: config.tenants.len() == 1,
            has_one_key: tenant.keys.len() == 1 && config.store.is_none() && config.jwt.is_none(),
        })
    }
}

impl Caller {
    pub fn new(
        tenant: &Arc<Tenancy>,
        key: Key,
        origin: Origin,
        handle: KeyHandle,
        config: &Config,
        telemetry: &Telemetry,
    ) -> Self {
        let class = key.class.as_ref().or(tenant.config.class.as_ref());
        let client = if tenant.is_only_tenant { &key.name } else { &tenant.config.name };
        Self {
            class: class.and_then(|it| config.class_index(it)).unwrap_or(config.default_class()),
            client: Client {
                id: FixedState::default().hash_one(client),
                is_sole: tenant.is_only_tenant && tenant.has_one_key,
            },
            identity: telemetry.identity(&tenant.name, key.name.into()),
            tenant: tenant.clone(),
            origin,
            limits: key.limits,
            budgets: key.budgets.into(),
            key: handle,
            models: key.models,
            pool: key.pool,
        }
    }

    pub fn key_id(&self) -> KeyId {
        self.key.id()
    }

    /// The tenant's list and the key's. Each that is there must allow a model.
    fn model_lists(&self) -> impl Iterator<Item = &Vec<String>> {
        self.tenant.config.models.iter().chain(&self.models)
    }

    pub(super) fn has_model_list(&self) -> bool {
        self.model_lists().next().is_some()
    }

    /// Whether it may use a model that goes by any of these names.
    pub(super) fn may_use(&self, names: &[&str]) -> bool {
        self.model_lists().all(|list| list.iter().any(|it| names.contains(&it.as_str())))
    }

    /// A token that stands for `name` in an engine's state, and that no other tenant can produce.
    pub(super) fn scope(&self, name: &[u8]) -> String {
        Digest::of(&[self.identity.tenant.as_bytes(), b"\n", name].concat()).to_string()
    }
}
