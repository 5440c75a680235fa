//! Public model names, and the choice between a name's targets.

use std::cmp::Reverse;

use anteroom_config::{Digest, Model, Price, alias_matches};
use foldhash::HashMap;

pub struct Names {
    pub models: Vec<Model>,
    /// The index of the model that has each name, and each alias with no `*`.
    exact: HashMap<String, usize>,
    /// The other aliases, the most specific first.
    patterns: Vec<(String, usize)>,
    /// Of served models: their own entry's price, or else that of the first entry that they answer for.
    prices: HashMap<String, Price>,
}

impl Names {
    pub fn new(models: &[Model]) -> Self {
        let names = models.iter().enumerate().flat_map(|(at, model)| {
            model.aliases.iter().chain([&model.name]).map(move |name| (name.clone(), at))
        });
        let (mut patterns, exact): (Vec<_>, Vec<_>) =
            names.partition(|(name, _)| name.contains('*'));
        patterns.sort_by_key(|(alias, _)| Reverse(alias.replace('*', "").len()));
        let priced = || models.iter().filter_map(|model| Some((model, model.price?)));
        let inherited = priced().rev().flat_map(|(model, price)| {
            model.targets.iter().map(move |target| (target.model.clone(), price))
        });
        let prices =
            inherited.chain(priced().map(|(model, price)| (model.name.clone(), price))).collect();
        Self { models: models.to_vec(), exact: exact.into_iter().collect(), patterns, prices }
    }

    pub fn exact(&self, name: &str) -> Option<&Model> {
        self.exact.get(name).map(|&at| &self.models[at])
    }

    pub fn by_pattern(&self, name: &str) -> Option<&Model> {
        self.patterns
            .iter()
            .find(|(alias, _)| alias_matches(alias, name))
            .map(|&(_, at)| &self.models[at])
    }

    pub fn price_of(&self, served: &str) -> Option<Price> {
        self.prices.get(served).copied()
    }
}

/// The model's targets in the order in which this conversation prefers them, by weighted rendezvous hashing.
/// So every gateway chooses alike, and a change of weights moves no more conversations than it must.
pub fn rank_targets(model: &Model, conversation: impl FnOnce() -> Digest) -> Vec<&str> {
    let mut targets: Vec<_> = model.weighted_targets().collect();
    if targets.len() > 1 {
        let conversation = conversation();
        for (target, weight) in &mut targets {
            let [a, b, c, d, ..] = Digest::of(&[&conversation.0, target.as_bytes()].concat()).0;
            let uniform = (f64::from(u32::from_be_bytes([a, b, c, d])) + 0.5) / 2f64.powi(32);
            *weight /= -uniform.ln();
        }
        targets.sort_by(|a, b| b.1.total_cmp(&a.1));
    }
    targets.into_iter().map(|(target, _)| target).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn conversations_divide_by_weight_and_a_growing_canary_loses_none() {
        let on_canary = |weight: u32| {
            let targets = json!([{"model": "old", "weight": 100 - weight}, {"model": "new", "weight": weight}]);
            let model = serde_json::from_value(json!({"name": "m", "targets": targets})).unwrap();
            let is_on =
                |id: &u32| rank_targets(&model, || Digest::of(&id.to_be_bytes()))[0] == "new";
            (0..4000).filter(is_on).collect::<Vec<_>>()
        };
        let (few, many) = (on_canary(5), on_canary(50));
        assert!((160..240).contains(&few.len()) && (1900..2100).contains(&many.len()));
        assert!(few.iter().all(|id| many.contains(id)) && on_canary(0).is_empty());
    }
}
