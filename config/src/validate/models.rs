//! The mistakes in public model names, and names that nothing serves.

use std::collections::HashSet;

use super::Checker;
use crate::{Config, Problem};

const UNSERVED: &str = "no pool serves a model of this name";

impl Config {
    /// False only if that is certain, which takes every pool listing its models.
    fn may_serve(&self, name: &str) -> bool {
        let mut lists = self.pools.iter().map(|pool| pool.models.as_ref());
        lists.any(|models| models.is_none_or(|models| models.iter().any(|model| model == name)))
    }

    /// The same for a name that a client may ask for.
    pub fn may_answer_to(&self, name: &str) -> bool {
        let is_public = |model: &crate::Model| {
            model.name == name || model.aliases.iter().any(|alias| alias == name)
        };
        self.may_serve(name) || self.models.iter().any(is_public)
    }
}

impl Checker<'_> {
    pub(super) fn models(&mut self) {
        let (config, mut names) = (self.config, HashSet::new());
        for (m, model) in config.models.iter().enumerate() {
            let at = format!("models[{m}]");
            self.name(&at, &model.name, &mut names);
            let is_plain = !model.name.contains('*');
            self.require(is_plain, &at, ".name", "cannot hold `*`; put patterns in `aliases`");
            let is_served = !model.targets.is_empty() || config.may_serve(&model.name);
            self.require(is_served, &at, ".name", &format!("{UNSERVED}; give it `targets`"));
            let mut targets = HashSet::new();
            for (t, target) in model.targets.iter().enumerate() {
                let at = format!("{at}.targets[{t}]");
                self.require(config.may_serve(&target.model), &at, ".model", UNSERVED);
                self.require(targets.insert(&target.model), &at, ".model", "is listed twice");
                let is_sane = (0.0..=1e6).contains(&target.weight);
                self.require(is_sane, &at, ".weight", "must be between 0 and 1000000");
            }
            let has_weight = model.weighted_targets().next().is_some();
            self.require(has_weight, &at, ".targets", "needs one with a weight above 0");
            for (f, fallback) in model.fallbacks.iter().enumerate() {
                let at = format!("{at}.fallbacks[{f}]");
                self.require(config.may_answer_to(fallback), &at, "", UNSERVED);
            }
        }
        for (m, model) in config.models.iter().enumerate() {
            for (a, alias) in model.aliases.iter().enumerate() {
                let at = format!("models[{m}].aliases[{a}]");
                self.require(!alias.is_empty(), &at, "", "is empty");
                self.require(names.insert(alias), &at, "", "is already a name or an alias");
            }
        }
    }
}

/// The entries of model lists that allow nothing. A gateway runs with them, since a list may outlive a model.
pub fn unserved_in_lists(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut check = |at: &dyn Fn() -> String, list: &Option<Vec<String>>| {
        let unserved = list.iter().flatten().enumerate().filter(|it| !config.may_answer_to(it.1));
        problems.extend(unserved.map(|(m, name)| {
            Problem::new(format!("{}.models[{m}]", at()), format!("nothing serves `{name}`"))
        }));
    };
    for (t, tenant) in config.tenants.iter().enumerate() {
        check(&|| format!("tenants[{t}]"), &tenant.models);
        for (k, key) in tenant.keys.iter().enumerate() {
            check(&|| format!("tenants[{t}].keys[{k}]"), &key.models);
        }
    }
    problems
}
