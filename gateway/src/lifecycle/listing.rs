//! The models that a key may use, as `/v1/models` describes them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::routing::Choice;
use super::{Caller, RoutingTable};

impl RoutingTable {
    /// Public names first, then the served models.
    pub fn list_models(&self, caller: &Caller) -> Vec<Value> {
        let public = self.names.models.iter().map(|model| model.name.as_str().into());
        let names = public.chain(self.pools.iter().flat_map(|pool| pool.models()));
        let mut seen = BTreeSet::new();
        names
            .filter(|name| seen.insert(name.clone()))
            .filter_map(|name| self.describe_model(caller, &name))
            .collect()
    }

    /// It has whatever the engine says of the model, or of a public name's first target.
    pub fn describe_model(&self, caller: &Caller, name: &str) -> Option<Value> {
        let served = self.served(name);
        let public = self
            .names
            .exact(name)
            .or_else(|| self.names.by_pattern(name).filter(|_| served.is_none()));
        let choices: Vec<Choice> = match public {
            Some(public) => {
                public.weighted_targets().filter_map(|(name, _)| self.target(name)).collect()
            }
            None => vec![served?],
        };
        let reported: Vec<_> = choices
            .iter()
            .filter_map(|it| it.pool.backends.models().get(it.model.as_ref()?).cloned())
            .collect();
        let owner = choices.first().map_or("anteroom", |choice| &choice.pool.name);
        let mut entry = json!({"id": name, "object": "model", "created": 0, "owned_by": owner});
        let own = reported.first().and_then(|model| model.entry.as_object()).into_iter().flatten();
        own.filter(|(field, _)| *field != "id")
            .for_each(|(field, value)| entry[field] = value.clone());
        // An adapter's `root` is a path on the engine's disk, and its `parent` may be outside the key's list.
        if let Some(parent) = entry["parent"].as_str() {
            entry["parent"] = Some(parent).filter(|it| caller.may_use(&[it])).into();
            entry["root"] = name.into();
        }
        // A prompt must fit whichever target and backend it gets.
        if let Some(length) = reported.iter().filter_map(|model| model.max_length).min() {
            entry["max_model_len"] = length.into();
        }
        caller.may_use(&[name, public.map_or(name, |public| &public.name)]).then_some(entry)
    }
}
