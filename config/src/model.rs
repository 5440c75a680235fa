//! Public model names: what clients ask for, and what answers.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Price;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a model with `name` and `targets`")]
pub struct Model {
    /// The name that clients ask for, and that model lists allow.
    pub name: String,
    /// Other names for it. `*` stands for any text, but never takes a name that a pool serves.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The served models that answer for it; the one called `name` if omitted.
    #[serde(default)]
    pub targets: Vec<Target>,
    /// Served models or public names to try in order, when the target lacks capacity or backends.
    #[serde(default)]
    pub fallbacks: Vec<String>,
    /// What a million tokens cost, in any one unit.
    pub price: Option<Price>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a target such as `{model: llama-70b, weight: 95}`")]
pub struct Target {
    /// A model that a pool serves.
    pub model: String,
    /// Its share of conversations; 0 gets none.
    #[serde(default = "crate::tenant::default_weight")]
    pub weight: f64,
}

impl Model {
    /// The served models that get its requests, each with its weight.
    pub fn weighted_targets(&self) -> impl Iterator<Item = (&str, f64)> + Clone {
        let listed = self.targets.iter().map(|target| (target.model.as_str(), target.weight));
        let itself = self.targets.is_empty().then_some((self.name.as_str(), 1.0));
        listed.filter(|(_, weight)| *weight > 0.0).chain(itself)
    }
}

/// Whether `name` fits an alias in which each `*` stands for any text.
pub fn alias_matches(alias: &str, name: &str) -> bool {
    let Some((first, rest)) = alias.split_once('*') else { return alias == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let after =
        |inner| middle.split('*').try_fold(inner, |it: &str, part| Some(it.split_once(part)?.1));
    inner.and_then(after).is_some()
}

#[cfg(test)]
mod tests {
    use super::alias_matches;

    #[test]
    fn a_star_stands_for_any_text_and_parts_do_not_overlap() {
        for (alias, name) in
            [("*", ""), ("claude-*", "claude-x"), ("*haiku*", "a-haiku-4"), ("a*b*c", "abc")]
        {
            assert!(alias_matches(alias, name), "{alias}");
        }
        for (alias, name) in [("tgi", "tgi2"), ("ab*ba", "aba"), ("a*c*b*", "abc"), ("é*", "e")] {
            assert!(!alias_matches(alias, name), "{alias}");
        }
    }
}
