//! A model in the catalogue: enough of its shape to size its weights and its KV cache.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::config_json::ConfigJson;
use crate::ByteSize;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[serde(expecting = "a model with `parameters` and its shape")]
pub struct Model {
    /// Other names for it, such as a path or a label's value.
    pub aliases: Vec<String>,
    /// In billions, with all experts and any vision tower.
    pub parameters: Option<f64>,
    /// The text of its `config.json`. The fields below are read from it unless given.
    pub config_json: Option<String>,
    /// Transformer layers.
    pub layers: Option<u32>,
    /// Attention heads.
    pub heads: Option<u32>,
    /// Key and value heads; `heads` if omitted.
    pub kv_heads: Option<u32>,
    /// The size of a head; `hiddenSize` over `heads` if omitted.
    pub head_size: Option<u32>,
    /// The width of the model.
    pub hidden_size: Option<u32>,
    /// The size of its vocabulary. Embeddings stay at 16 bits when the rest is quantised.
    pub vocabulary: Option<u32>,
    /// Whether the output head shares the embeddings.
    pub tied_embeddings: Option<bool>,
    /// For latent attention (MLA): `kv_lora_rank` plus `qk_rope_head_dim`.
    pub latent_size: Option<u32>,
    /// The window of its sliding-window layers.
    pub sliding_window: Option<u32>,
    /// With a window: one layer in this many attends to everything.
    pub full_attention_every: Option<u32>,
    /// The context that it is served with unless a pod says otherwise.
    pub context_length: Option<u32>,
    /// The bits of its stored weights; 16 if omitted.
    pub weight_bits: Option<u32>,
    /// Memory that must stay free on a shared GPU that runs it.
    #[schemars(with = "Option<IntOrString>")]
    pub min_headroom: Option<ByteSize>,
    /// The most of its instances on one shared GPU.
    pub max_instances_per_gpu: Option<u32>,
    #[serde(skip)]
    pub(super) shape: Option<Shape>,
}

/// A model with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub parameters: f64,
    pub embedding_parameters: f64,
    pub weight_bits: u32,
    pub has_experts: bool,
    /// `None` for a `config.json` whose attention is not understood.
    pub cache: Option<KvCache>,
    pub context_length: Option<u32>,
}

/// The layers that keep keys and values for each token. Linear and state-space layers keep none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvCache {
    pub full: Layers,
    pub sliding: Layers,
    /// The tokens that a sliding layer attends to.
    pub window: u32,
    /// With latent attention, the values kept for a token in place of its heads.
    pub latent_size: Option<u32>,
    pub bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layers {
    pub count: u32,
    pub kv_heads: u32,
    pub head_size: u32,
}

impl Model {
    /// `None` for an entry with no `parameters`, which only sets limits.
    pub fn shape(&self) -> Option<&Shape> {
        self.shape.as_ref()
    }

    pub(super) fn resolve_shape(&self) -> Result<Option<Shape>, String> {
        let Some(billions) = self.parameters else {
            let is_sized = self.config_json.is_some() || self.layers.is_some();
            return if is_sized {
                Err("needs `parameters`, which a config.json does not hold".to_owned())
            } else {
                Ok(None)
            };
        };
        if !(1e-3..=1e5).contains(&billions) {
            return Err("`parameters` is in billions, as in 8.03".to_owned());
        }
        let config = ConfigJson::parse(self.config_json.as_deref().unwrap_or("{}"))
            .map_err(|error| format!("`configJson`: {error}"))?;
        let cache = match self.kv_cache(&config) {
            Err(missing) if self.config_json.is_none() => return Err(format!("needs {missing}")),
            cache => cache.ok(),
        };
        // A config.json may leave out that its embeddings are tied, but always says if they are not.
        let is_tied = self.tied_embeddings.or(config.flag("tie_word_embeddings"));
        let tables = if is_tied.unwrap_or(self.config_json.is_some()) { 1.0 } else { 2.0 };
        let table = (positive(self.vocabulary).or(config.number(&["vocab_size"])))
            .zip(positive(self.hidden_size).or(config.hidden_size()))
            .map_or(0.0, |(words, width)| f64::from(words) * f64::from(width));
        Ok(Some(Shape {
            parameters: billions * 1e9,
            embedding_parameters: (tables * table).min(billions * 1e9),
            weight_bits: positive(self.weight_bits).or(config.weight_bits()).unwrap_or(16),
            has_experts: config.has_experts(),
            cache,
            context_length: positive(self.context_length).or(config.context_length()),
        }))
    }

    /// The error names the field that is missing.
    fn kv_cache(&self, config: &ConfigJson) -> Result<KvCache, &'static str> {
        let window = positive(self.sliding_window).or(config.window());
        let every = positive(self.full_attention_every);
        let layout = config.layout(positive(self.layers), window.is_some(), every);
        let (full, sliding) = layout.ok_or("`layers`")?;
        let heads = positive(self.heads).or(config.heads());
        let hidden = positive(self.hidden_size).or(config.hidden_size());
        let latent_size = positive(self.latent_size).or(config.latent_size());
        let unless_latent = |size: Option<u32>| size.or(latent_size.map(|_| 1));
        let kv_heads = positive(self.kv_heads).or(config.kv_heads()).or(heads);
        let kv_heads = unless_latent(kv_heads).ok_or("`kvHeads`")?;
        let by_width = hidden.zip(heads).map(|(width, heads)| width / heads);
        let head_size = positive(self.head_size).or(config.head_size()).or(by_width);
        let head_size = unless_latent(head_size).ok_or("`headSize`")?;
        Ok(KvCache {
            full: Layers {
                count: full,
                kv_heads: config.number(&["num_global_key_value_heads"]).unwrap_or(kv_heads),
                head_size: config.number(&["global_head_dim"]).unwrap_or(head_size),
            },
            sliding: Layers { count: sliding, kv_heads, head_size },
            window: window.unwrap_or(0),
            latent_size,
            bits: config.kv_bits(),
        })
    }
}

fn positive(given: Option<u32>) -> Option<u32> {
    given.filter(|&number| number > 0)
}
