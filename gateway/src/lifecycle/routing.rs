//! Which pools and models may answer a request, and which models a key may use.

use std::sync::Arc;

use anteroom_admission::PoolId;
use anteroom_config::{Config, Digest, Model, Price};
use anteroom_protocol::InvalidRequest;
use foldhash::HashMap;

use super::names::{Names, rank_targets};
use super::{Caller, Rejection};
use crate::upstream::BackendSet;

/// What Hugging Face's clients send when their user has named no model.
const TGI: &str = "tgi";
const PLACEHOLDERS: [&str; 2] = [TGI, "dummy"];

pub struct RoutingTable {
    /// Without its tenants, whose keys have become [`Caller`]s.
    pub config: Config,
    pub pools: Vec<Pool>,
    pub(super) tenants: usize,
    /// Their names, highest first.
    pub(super) classes: Vec<Arc<str>>,
    pub(super) names: Names,
    /// The pool of each model that the configuration lists.
    listed: HashMap<Arc<str>, usize>,
}

pub struct Pool {
    pub id: PoolId,
    pub name: Arc<str>,
    pub config: anteroom_config::Pool,
    pub backends: Arc<BackendSet>,
}

/// What a request says about where it should go.
pub struct Ask<'a> {
    pub model: Option<&'a str>,
    /// It is on one of TGI's own routes, where a model is named only as an adapter.
    pub is_native: bool,
    pub adapter: Option<&'a str>,
    /// It must go to the backend with this mark, whichever of the name's models that has.
    pub backend_mark: Option<&'a str>,
    pub conversation: &'a dyn Fn() -> Digest,
}

/// One place where a request may be served.
pub struct Choice<'a> {
    pub pool: &'a Pool,
    /// Set only for a name that a pool or the configuration has, which bounds the names in logs and estimates.
    pub model: Option<Arc<str>>,
    /// The public name that led to it.
    pub public: Option<&'a Model>,
    pub billed_as: Option<Arc<str>>,
    pub price: Option<Price>,
}

impl Pool {
    /// Its models; empty while they are still to be learned.
    pub(super) fn models(&self) -> Vec<Arc<str>> {
        match &self.config.models {
            Some(listed) => listed.iter().map(|model| model.as_str().into()).collect(),
            None => self.backends.models().keys().cloned().collect(),
        }
    }

    /// Whether a request for the model would be served, at once or when a backend has started.
    fn is_serving(&self, model: &str) -> bool {
        let is_starting = self.config.is_discovered() && self.backends.is_empty();
        is_starting
            || self.backends.find(|backend| backend.is_up() && backend.may_have(model)).is_some()
    }
}

impl Choice<'_> {
    /// On TGI's own routes, which ignore `model`: what `adapter_id` must be changed to, if it must.
    pub(super) fn adapter_id(&self, ask: &Ask) -> Option<Option<&str>> {
        let model = self.model.as_deref().filter(|_| ask.is_native)?;
        let is_base = self.pool.backends.models().get(model).is_some_and(|it| it.is_base);
        let wanted = Some(model).filter(|_| !is_base);
        let is_named = match ask.adapter {
            Some(adapter) => self
                .public
                .is_some_and(|it| it.name == adapter || it.aliases.iter().any(|it| it == adapter)),
            None => self.public.is_some() || ask.model == Some(model),
        };
        (is_named && wanted != ask.adapter).then_some(wanted)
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
            names: Names::new(&config.models),
            listed: listed.collect(),
            config,
        }
    }

    /// Resolves when every backend has been probed once.
    pub async fn probed(&self) {
        for pool in &self.pools {
            pool.backends.probed().await;
        }
    }

    /// Where the request may go, the first choice first. There is at least one.
    pub(super) fn choices(&self, caller: &Caller, ask: &Ask) -> Result<Vec<Choice<'_>>, Rejection> {
        let mut choices = match ask.adapter {
            Some(adapter) if self.names.exact(adapter).is_some() => {
                self.by_name(caller, &Ask { model: Some(adapter), ..*ask })?
            }
            Some(adapter) if !caller.may_use(&[adapter]) => return Err(Rejection::ModelNotAllowed),
            // TGI does not list its adapters, so one that no pool lists may still be there.
            Some(adapter) => match self.served(adapter) {
                Some(choice) => vec![choice],
                None => self.by_name(caller, ask)?,
            },
            None => self.by_name(caller, ask)?,
        };
        if let Some(mark) = ask.backend_mark {
            choices.retain(|Choice { pool, model, .. }| {
                let holder = pool.backends.find(|backend| backend.mark == mark);
                holder.is_some_and(|it| model.as_ref().is_none_or(|model| it.may_have(model)))
            });
            return Ok(vec![choices.into_iter().next().ok_or(Rejection::ResponseNotFound)?]);
        }
        Some(choices).filter(|choices| !choices.is_empty()).ok_or(Rejection::Unserved)
    }

    fn by_name(&self, caller: &Caller, ask: &Ask) -> Result<Vec<Choice<'_>>, Rejection> {
        let unnamed = |names_one: bool| {
            let public = self
                .names
                .exact(TGI)
                .filter(|_| caller.pool.is_none() && (names_one || ask.is_native));
            match public {
                Some(public) => self.by_public_name(caller, ask, public, TGI),
                None => self.by_default(caller, names_one).map(|choice| vec![choice]),
            }
        };
        let Some(name) = ask.model else { return unnamed(false) };
        if let Some(public) = self.names.exact(name) {
            return self.by_public_name(caller, ask, public, name);
        }
        if let Some(choice) = self.served(name) {
            return caller.may_use(&[name]).then(|| vec![choice]).ok_or(Rejection::ModelNotAllowed);
        }
        if let Some(public) = self.names.by_pattern(name) {
            return self.by_public_name(caller, ask, public, name);
        }
        if PLACEHOLDERS.contains(&name) {
            return unnamed(true);
        }
        // A pool whose models are not known yet may serve it. If not, its backend answers 404.
        let unlearned = self.unlearned().filter(|_| caller.may_use(&[name]));
        unlearned.map(|pool| vec![self.choice(pool, None)]).ok_or(Rejection::ModelNotFound)
    }

    /// One of the targets, then each fallback that the caller may use.
    fn by_public_name<'a>(
        &'a self,
        caller: &Caller,
        ask: &Ask,
        public: &'a Model,
        asked: &str,
    ) -> Result<Vec<Choice<'a>>, Rejection> {
        if !caller.may_use(&[&public.name, asked]) {
            return Err(Rejection::ModelNotAllowed);
        }
        let mut choices = self.targets(public, ask);
        for name in &public.fallbacks {
            match self.names.exact(name).filter(|other| other.name != public.name) {
                Some(other) if caller.may_use(&[&other.name, name]) => {
                    choices.extend(self.targets(other, ask))
                }
                None if caller.may_use(&[name]) => choices.extend(self.target(name)),
                _ => {}
            }
        }
        for choice in &mut choices {
            choice.public = Some(public);
            if choice.price.is_none() && public.price.is_some() {
                (choice.billed_as, choice.price) =
                    (Some(public.name.as_str().into()), public.price);
            }
        }
        Ok(choices)
    }

    /// The conversation's target, or the next if that is not serving. For a stored response, all of them.
    fn targets(&self, public: &Model, ask: &Ask) -> Vec<Choice<'_>> {
        let mut names = rank_targets(public, ask.conversation);
        names.extend(
            ask.backend_mark.iter().flat_map(|_| &public.targets).map(|it| it.model.as_str()),
        );
        let billed = |choice| Choice { billed_as: Some(public.name.as_str().into()), ..choice };
        let mut choices: Vec<_> =
            names.into_iter().filter_map(|name| self.target(name)).map(billed).collect();
        choices.iter_mut().for_each(|choice| choice.price = public.price.or(choice.price));
        if ask.backend_mark.is_none() && choices.len() > 1 {
            let is_serving =
                |it: &Choice| it.model.as_ref().is_some_and(|model| it.pool.is_serving(model));
            choices = vec![choices.swap_remove(choices.iter().position(is_serving).unwrap_or(0))];
        }
        choices
    }

    /// For a model that the configuration says is served.
    pub(super) fn target(&self, name: &str) -> Option<Choice<'_>> {
        self.served(name).or_else(|| Some(self.choice(self.unlearned()?, Some(name.into()))))
    }

    /// For a model that a pool is known to serve.
    pub(super) fn served(&self, name: &str) -> Option<Choice<'_>> {
        let listed =
            self.listed.get_key_value(name).map(|(name, &at)| (&self.pools[at], name.clone()));
        let (pool, name) = listed.or_else(|| {
            let mut learning = self.pools.iter().filter(|pool| pool.config.models.is_none());
            learning.find_map(|pool| {
                Some((pool, pool.backends.models().get_key_value(name)?.0.clone()))
            })
        })?;
        Some(self.choice(pool, Some(name)))
    }

    fn unlearned(&self) -> Option<&Pool> {
        self.pools
            .iter()
            .find(|pool| pool.config.models.is_none() && pool.backends.models().is_empty())
    }

    fn choice<'a>(&self, pool: &'a Pool, model: Option<Arc<str>>) -> Choice<'a> {
        let price = model.as_ref().and_then(|model| self.names.price_of(model));
        Choice { pool, billed_as: model.clone(), model, public: None, price }
    }

    /// The key's pool or the only one, and its base model. If `names_one`, the engine will insist on a name.
    fn by_default(&self, caller: &Caller, names_one: bool) -> Result<Choice<'_>, Rejection> {
        let own = self.pools.iter().find(|pool| caller.pool.as_deref() == Some(&pool.name));
        let pool =
            own.or(self.pools.first().filter(|_| self.pools.len() == 1)).ok_or_else(|| {
                InvalidRequest::new(
                    Some("model".into()),
                    "`model` is required, since several pools are served.",
                )
            })?;
        let (all, reported) = (pool.models(), pool.backends.models());
        let bases: Vec<_> =
            all.iter().filter(|name| reported.get(*name).is_some_and(|it| it.is_base)).collect();
        let model = match bases.iter().find(|name| caller.may_use(&[name])) {
            Some(&base) if bases.len() == 1 || names_one || caller.has_model_list() => Some(base),
            // The engine chooses, so the key must be allowed whatever that may be.
            _ if !caller.has_model_list() || (own.is_some() && all.is_empty()) => {
                all.first().filter(|_| all.len() == 1)
            }
            _ if !all.is_empty() && all.iter().all(|name| caller.may_use(&[name])) => {
                all.first().filter(|_| all.len() == 1)
            }
            _ => return Err(Rejection::ModelNotAllowed),
        };
        Ok(self.choice(pool, model.cloned()))
    }

    /// The pools that a request with this key could go to.
    pub(super) fn reachable_pools(&self, caller: &Caller) -> Vec<PoolId> {
        let is_unrestricted = !caller.has_model_list() || !self.names.models.is_empty();
        let is_reachable = |pool: &&Pool| {
            let has_any = |models: Vec<Arc<str>>| {
                models.is_empty() || models.iter().any(|it| caller.may_use(&[it]))
            };
            is_unrestricted || caller.pool.as_deref() == Some(&pool.name) || has_any(pool.models())
        };
        self.pools.iter().filter(is_reachable).map(|pool| pool.id).collect()
    }
}
