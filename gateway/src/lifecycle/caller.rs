//! Whoever holds one key, and what they may use.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_config::{Config, Digest, Tenant};
use foldhash::fast::FixedState;

use super::BodyMemory;
use crate::scheduler::KeyHandle;
use crate::telemetry::{Identity, Telemetry};
use crate::upstream::Client;

pub struct Caller {
    pub identity: Arc<Identity>,
    pub(super) key: KeyHandle,
    /// Shared by all keys of the tenant.
    pub(super) body_memory: Arc<BodyMemory>,
    /// The highest class that it may use.
    pub(super) class: usize,
    /// Its tenant, or the key itself if there is one tenant.
    pub(super) client: Client,
    /// The tenant's list and the key's. Each that is there must allow a model.
    model_lists: [Option<Arc<[String]>>; 2],
    /// For requests that name no model.
    pub(super) pool: Option<String>,
}

impl Caller {
    /// A caller for each of the tenant's keys that is not revoked, with the digest of the key's secret.
    pub fn all_of<'a>(
        tenant: &'a Tenant,
        handles: Vec<KeyHandle>,
        config: &'a Config,
        telemetry: &'a Telemetry,
    ) -> impl Iterator<Item = (Option<Digest>, Self)> {
        let (name, body_memory) = (Arc::from(tenant.name.as_str()), Arc::<BodyMemory>::default());
        let (models, is_only_tenant) =
            (tenant.models.as_deref().map(Arc::from), config.tenants.len() == 1);
        tenant.keys.iter().zip(handles).filter(|(key, _)| !key.is_revoked()).map(
            move |(key, handle)| {
                let class = key.class.as_ref().or(tenant.class.as_ref());
                let caller = Self {
                    class: class
                        .and_then(|name| config.class_index(name))
                        .unwrap_or(config.default_class()),
                    client: Client {
                        id: FixedState::default().hash_one(if is_only_tenant {
                            &key.name
                        } else {
                            &tenant.name
                        }),
                        is_sole: is_only_tenant && tenant.keys.len() == 1,
                    },
                    pool: key.pool.clone(),
                    identity: telemetry.identity(&name, key.name.clone()),
                    key: handle,
                    body_memory: body_memory.clone(),
                    model_lists: [models.clone(), key.models.as_deref().map(Arc::from)],
                };
                (key.sha256, caller)
            },
        )
    }

    pub(super) fn has_model_list(&self) -> bool {
        self.model_lists.iter().any(Option::is_some)
    }

    /// Whether it may use a model that goes by any of these names.
    pub(super) fn may_use(&self, names: &[&str]) -> bool {
        self.model_lists
            .iter()
            .flatten()
            .all(|list| list.iter().any(|it| names.contains(&it.as_str())))
    }

    /// A token that stands for `name` in an engine's state, and that no other tenant can produce.
    pub(super) fn scope(&self, name: &[u8]) -> String {
        Digest::of(&[self.identity.tenant.as_bytes(), b"\n", name].concat()).to_string()
    }
}
