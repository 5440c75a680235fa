//! Which models each of a pool's backends has, by its own `/v1/models`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anteroom_admission::BackendId;
use anteroom_protocol::Api;
use serde_json::Value;

const MAX_MODELS: usize = 4096;
/// A larger entry is passed on without the engine's own fields.
const MAX_ENTRY_BYTES: usize = 8 << 10;

pub type Models = BTreeMap<Arc<str>, Model>;
/// `None` stands for any model.
pub type Served = Option<BTreeSet<Arc<str>>>;

#[derive(Clone)]
pub struct Model {
    /// As the engine wrote it.
    pub entry: Arc<Value>,
    pub max_length: Option<u64>,
    /// It is neither an adapter nor another name for a model.
    pub is_base: bool,
}

/// An engine, as its models' `owned_by` tells.
#[derive(Clone, Copy, Default, PartialEq)]
enum Engine {
    Vllm,
    Sglang,
    /// It lists its base model, and none of its adapters.
    Tgi,
    #[default]
    Other,
}

/// One backend's answer. It is empty if the backend has no such list.
#[derive(Default)]
pub struct Listing {
    models: Models,
    engine: Engine,
}

impl Listing {
    pub fn parse(page: &[u8]) -> Option<Self> {
        let (page, mut listing) = (serde_json::from_slice::<Value>(page).ok()?, Self::default());
        for entry in page["data"].as_array()? {
            let Some(id) = entry["id"].as_str() else { continue };
            match entry["owned_by"].as_str() {
                Some("vllm") => listing.engine = Engine::Vllm,
                Some("sglang") => listing.engine = Engine::Sglang,
                Some(owner) if owner == id => listing.engine = Engine::Tgi,
                _ => {}
            }
            let kept = (entry.to_string().len() <= MAX_ENTRY_BYTES).then(|| entry.clone());
            let (max_length, kept) =
                (entry["max_model_len"].as_u64(), Arc::new(kept.unwrap_or_default()));
            let aliases =
                entry["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let qualified = entry["parent"]
                .as_str()
                .filter(|_| listing.engine == Engine::Sglang)
                .map(|base| format!("{base}:{id}"));
            for name in aliases
                .chain([id])
                .chain(qualified.as_deref())
                .take(MAX_MODELS.saturating_sub(listing.models.len()))
            {
                let is_base = name == id && entry["parent"].is_null();
                listing
                    .models
                    .insert(name.into(), Model { entry: kept.clone(), max_length, is_base });
            }
        }
        Some(listing)
    }

    /// From TEI's `/info`. It has no list of models, and answers to any name.
    pub fn of_info(page: &[u8]) -> Option<Self> {
        let page = serde_json::from_slice::<Value>(page).ok()?;
        let name = page["served_model_name"].as_str().or(page["model_id"].as_str())?;
        let model = Model {
            entry: Arc::default(),
            max_length: page["max_input_length"].as_u64(),
            is_base: true,
        };
        Some(Self { models: [(name.into(), model)].into(), engine: Engine::Other })
    }

    /// Engines put the present time in every entry, so those are not compared.
    fn says_the_same(&self, other: &Self) -> bool {
        let facts =
            |(name, model): (&Arc<str>, &Model)| (name.clone(), model.max_length, model.is_base);
        self.engine == other.engine
            && self.models.iter().map(facts).eq(other.models.iter().map(facts))
    }
}

struct Member {
    id: BackendId,
    /// `None` until it has been asked.
    listing: Option<Listing>,
    served: Served,
}

#[derive(Default)]
pub struct Catalog {
    members: BTreeMap<Arc<str>, Member>,
    /// The pool's `models`, each with whether a backend has ever listed it.
    configured: BTreeMap<Arc<str>, bool>,
    /// All listings together. It stands while no member has given one, so a pool at zero keeps its models.
    pub models: Arc<Models>,
}

/// Each method that changes it returns the backends whose models have changed.
impl Catalog {
    pub fn configure(&mut self, models: &[String]) -> Vec<(BackendId, Served)> {
        let was_listed = |name: &str| self.configured.get(name) == Some(&true);
        self.configured =
            models.iter().map(|name| (name.as_str().into(), was_listed(name))).collect();
        self.update()
    }

    pub fn set_members(
        &mut self,
        members: impl Iterator<Item = (Arc<str>, BackendId)>,
    ) -> Vec<(BackendId, Served)> {
        let (mut old, mut added) = (std::mem::take(&mut self.members), Vec::new());
        for (name, id) in members {
            let member = old.remove(&name).unwrap_or_else(|| {
                added.push((id, None));
                Member { id, listing: None, served: None }
            });
            self.members.insert(name, member);
        }
        added.extend(self.update());
        added
    }

    pub fn learn(&mut self, backend: &str, listing: Listing) -> Vec<(BackendId, Served)> {
        let Some(member) = self.members.get_mut(backend) else { return Vec::new() };
        if member.listing.as_ref().is_some_and(|old| old.says_the_same(&listing)) {
            return Vec::new();
        }
        member.listing = Some(listing);
        self.update()
    }

    fn update(&mut self) -> Vec<(BackendId, Served)> {
        let mut all = Models::new();
        for (name, model) in
            self.members.values().flat_map(|it| &it.listing).flat_map(|it| &it.models)
        {
            let known = all.entry(name.clone()).or_insert_with(|| model.clone());
            known.max_length = known.max_length.into_iter().chain(model.max_length).min();
        }
        self.configured
            .iter_mut()
            .for_each(|(name, is_listed)| *is_listed |= all.contains_key(name));
        if self.members.values().any(|member| member.listing.is_some()) {
            self.models = Arc::new(all);
        }
        let mut changed = Vec::new();
        for member in self.members.values_mut() {
            let listing = member.listing.as_ref().filter(|listing| !listing.models.is_empty());
            let served = listing.map(|Listing { models, engine }| {
                // For a name that no backend lists, the operator is believed, as for a llama.cpp with no alias.
                // A backend that lists another of the pool's names has shown that it would list this one.
                let is_complete = *engine != Engine::Tgi
                    && self.configured.keys().any(|it| models.contains_key(it));
                let unlisted =
                    self.configured.iter().filter(|(_, is_listed)| !**is_listed && !is_complete);
                models.keys().chain(unlisted.map(|(name, _)| name)).cloned().collect()
            });
            if member.served != served {
                changed.push((member.id, served.clone()));
                member.served = served;
            }
        }
        changed
    }

    pub fn is_unread(&self, backend: &str) -> bool {
        self.members.get(backend).is_some_and(|member| member.listing.is_none())
    }

    /// True unless the backend is known not to.
    pub fn may_have(&self, backend: &str, model: &str) -> bool {
        let served = self.members.get(backend).and_then(|member| member.served.as_ref());
        served.is_none_or(|models| models.contains(model))
    }

    /// Whether the backend is known to keep prompts with different `cache_salt` apart on this API.
    pub fn honours_salt(&self, backend: &str, api: Api) -> bool {
        match self.members.get(backend).and_then(|it| it.listing.as_ref()).map(|it| it.engine) {
            Some(Engine::Vllm) => api.takes_salt(),
            Some(Engine::Sglang) => matches!(api, Api::Chat | Api::Completions | Api::Responses),
            _ => false,
        }
    }
}
