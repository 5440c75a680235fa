//! A model in the catalogue: enough of its shape to size its weights and its KV cache.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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
    pub layers: u32,
    pub heads: Option<u32>,
    pub kv_heads: u32,
    pub head_size: u32,
    pub latent_size: Option<u32>,
    /// The sliding window's size, and `full_attention_every`.
    pub sliding: Option<(u32, Option<u32>)>,
    pub context_length: Option<u32>,
    pub weight_bits: u32,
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
        let json: Value = serde_json::from_str(self.config_json.as_deref().unwrap_or("{}"))
            .map_err(|error| format!("`configJson`: {error}"))?;
        // A multimodal model keeps its language model's shape one level down.
        let field =
            |name: &str| json["text_config"].get(name).or(json.get(name)).unwrap_or(&Value::Null);
        let number = |given: Option<u32>, name: &str| {
            given.or(field(name).as_u64().and_then(|n| n.try_into().ok())).filter(|&n| n > 0)
        };
        let (heads, hidden) =
            (number(self.heads, "num_attention_heads"), number(self.hidden_size, "hidden_size"));
        let latent = number(None, "kv_lora_rank")
            .map(|rank| rank.saturating_add(number(None, "qk_rope_head_dim").unwrap_or(0)));
        let latent_size = self.latent_size.or(latent);
        let attention = |size: Option<u32>, missing: &str| {
            size.or(latent_size.map(|_| 1)).ok_or(format!("needs {missing}"))
        };
        let kinds = field("layer_types")
            .as_array()
            .and_then(|kinds| kinds.iter().position(|kind| kind == "full_attention"));
        let every = number(self.full_attention_every, "sliding_window_pattern")
            .or(kinds.map(|first| first as u32 + 1));
        let window = number(self.sliding_window, "sliding_window")
            .filter(|_| field("use_sliding_window") != false && every != Some(1));
        let tables =
            if self.tied_embeddings.or(field("tie_word_embeddings").as_bool()) == Some(true) {
                1.0
            } else {
                2.0
            };
        let table = number(self.vocabulary, "vocab_size")
            .zip(hidden)
            .map_or(0.0, |(words, width)| f64::from(words) * f64::from(width));
        Ok(Some(Shape {
            parameters: billions * 1e9,
            embedding_parameters: (tables * table).min(billions * 1e9),
            layers: number(self.layers, "num_hidden_layers").ok_or("needs `layers`")?,
            heads,
            kv_heads: attention(
                number(self.kv_heads, "num_key_value_heads").or(heads),
                "`kvHeads`",
            )?,
            head_size: attention(
                number(self.head_size, "head_dim")
                    .or(hidden.zip(heads).map(|(width, heads)| width / heads)),
                "`headSize`",
            )?,
            latent_size,
            sliding: window.map(|window| (window, every)),
            context_length: number(self.context_length, "max_position_embeddings"),
            weight_bits: self
                .weight_bits
                .or(stored_bits(&json["quantization_config"]))
                .unwrap_or(16),
        }))
    }
}

fn stored_bits(quantization: &Value) -> Option<u32> {
    let stated = quantization["bits"].as_u64().or(quantization
        .pointer("/config_groups/group_0/weights/num_bits")
        .and_then(Value::as_u64));
    let method = quantization["quant_method"].as_str()?;
    Some(stated.map_or(
        if method.contains('4') || quantization["load_in_4bit"] == true { 4 } else { 8 },
        |bits| bits.min(32) as u32,
    ))
}
