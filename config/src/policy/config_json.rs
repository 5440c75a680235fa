//! Reads a model's shape from its Hugging Face `config.json`.
//!
//! Families name the same thing differently, and a saved file may leave out whatever equals its
//! family's default. Where a figure is in doubt, the one that needs less memory is taken.

use serde_json::{Value, json};

/// Where a multimodal model keeps its language model.
const TEXT_MODEL: [&str; 4] =
    ["/text_config", "/llm_config", "/language_config", "/thinker_config/text_config"];
const MAX_LAYERS: u32 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Attention {
    Full,
    Sliding,
    /// Linear attention, a state-space model, a convolution or a feed-forward layer.
    Uncached,
}

pub struct ConfigJson {
    /// The language model's fields, the file's own, and its family's defaults, in that order.
    levels: [Value; 3],
}

/// The defaults of transformers 5.25, for the families whose files rely on them.
fn defaults(family: &str) -> Value {
    let gemma = |context: u32, pattern: u32| {
        json!({
            "hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "sliding_window": 4096, "sliding_window_pattern": pattern, "max_position_embeddings": context,
        })
    };
    let llama = |kv_heads: Option<u32>| json!({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": kv_heads});
    match family.trim_end_matches("_text") {
        "gemma2" => gemma(8192, 2),
        "gemma3" => gemma(131_072, 6),
        "llama" => llama(None),
        "mistral" => llama(Some(8)),
        "gemma" => json!({"head_dim": 256}),
        "gpt_oss" => json!({"sliding_window": 128, "sliding_window_pattern": 2}),
        "cohere2" | "exaone4" | "olmo3" => {
            json!({"sliding_window": 4096, "sliding_window_pattern": 4})
        }
        "llama4" => json!({"attention_chunk_size": 8192, "sliding_window_pattern": 4}),
        "qwen3_next" | "qwen3_5" | "qwen3_5_moe" => json!({"full_attention_interval": 4}),
        "jamba" => json!({"attn_layer_period": 8}),
        "falcon" => json!({"multi_query": true}),
        qwen if qwen.starts_with("qwen") => json!({"use_sliding_window": false}),
        _ => Value::Null,
    }
}

/// The bits of a number in a format such as `fp8_e4m3`, `NVFP4` or `awq_marlin`.
pub fn bits_of_format(name: &str) -> Option<u32> {
    let formats: [(u32, &[&str]); 4] = [
        (2, &["aqlm", "bitnet", "vptq", "gguf", "exl2"]),
        (4, &["awq", "gptq", "marlin", "nf4", "fp4", "int4", "w4"]),
        (8, &["fp8", "int8", "eetq", "w8"]),
        (32, &["float32", "fp32"]),
    ];
    let name = name.to_ascii_lowercase();
    let found = formats.into_iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part)));
    found.map(|(bits, _)| bits)
}

fn count(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok().filter(|&number| number > 0)
}

impl ConfigJson {
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        let file: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let inner = TEXT_MODEL.iter().find_map(|at| file.pointer(at)).cloned().unwrap_or_default();
        let family = inner["model_type"].as_str().or(file["model_type"].as_str());
        let defaults = defaults(family.unwrap_or_default());
        Ok(Self { levels: [inner, file, defaults] })
    }

    /// The field of any of these names. An explicit null hides the family's default.
    fn field(&self, names: &[&str]) -> &Value {
        let within = |level| {
            let all = names.iter().filter_map(|name| Value::get(level, name));
            all.min_by_key(|value| value.is_null())
        };
        self.levels.iter().find_map(within).unwrap_or(&Value::Null)
    }

    pub fn number(&self, names: &[&str]) -> Option<u32> {
        count(self.field(names))
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.field(&[name]).as_bool()
    }

    pub fn hidden_size(&self) -> Option<u32> {
        self.number(&["hidden_size", "n_embd", "d_model"])
    }

    pub fn heads(&self) -> Option<u32> {
        self.number(&["num_attention_heads", "n_head", "n_heads"])
    }

    pub fn kv_heads(&self) -> Option<u32> {
        if self.flag("multi_query") == Some(true)
            && self.flag("new_decoder_architecture") != Some(true)
        {
            return Some(1);
        }
        let names = [
            "num_key_value_heads",
            "num_kv_heads",
            "n_head_kv",
            "multi_query_group_num",
            "num_attention_groups",
        ];
        let by_blocks = || {
            let blocks = self.field(&["block_configs"]).as_array()?.iter();
            let groups = blocks.filter_map(|block| count(&block["attention"]["n_heads_in_group"]));
            Some((self.heads()? / groups.max()?).max(1))
        };
        self.number(&names)
            .or(count(&self.field(&["attn_config"])["kv_n_heads"]))
            .or_else(by_blocks)
    }

    /// The mean of a key's size and a value's.
    pub fn head_size(&self) -> Option<u32> {
        let key = self.number(&["head_dim", "attention_head_dim", "kv_channels"])?;
        Some(key.midpoint(self.number(&["v_head_dim"]).unwrap_or(key)))
    }

    pub fn latent_size(&self) -> Option<u32> {
        let rank = self.number(&["kv_lora_rank"])?;
        Some(rank.saturating_add(self.number(&["qk_rope_head_dim"]).unwrap_or(0)))
    }

    pub fn context_length(&self) -> Option<u32> {
        self.number(&["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"])
    }

    pub fn has_experts(&self) -> bool {
        self.number(&["num_experts", "num_local_experts", "n_routed_experts"]) > Some(1)
    }

    pub fn window(&self) -> Option<u32> {
        let window = self.number(&["sliding_window", "attention_window_size"]);
        let window = window.filter(|_| self.flag("use_sliding_window") != Some(false));
        window.or(self.number(&["attention_chunk_size"]))
    }

    /// Each layer's attention, where the file lists them.
    fn listed_layers(&self, has_window: bool) -> Option<Vec<Attention>> {
        let local = if has_window { Attention::Sliding } else { Attention::Uncached };
        let by_name = |kind: &Value| match kind.as_str() {
            Some("full_attention" | "attention" | "hybrid") => Attention::Full,
            Some("sliding_attention" | "chunked_attention") => local,
            None if *kind == 1 || kind["attention"]["n_heads_in_group"].is_number() => {
                Attention::Full
            }
            _ => Attention::Uncached,
        };
        let by_letter = |letter| if letter == '*' { Attention::Full } else { Attention::Uncached };
        let list =
            self.field(&["layer_types", "layers_block_type", "attn_type_list", "block_configs"]);
        let pattern = self.field(&["hybrid_override_pattern"]).as_str();
        let listed = list.as_array().map(|kinds| kinds.iter().map(by_name).collect());
        listed.or(pattern.map(|pattern| pattern.chars().map(by_letter).collect()))
    }

    /// How many of `layers` are attention layers, in a model that mixes them with other kinds.
    fn hybrid_layers(&self, layers: u32) -> Option<u32> {
        let indices = self.field(&["attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids"]);
        let nested = &self.field(&["linear_attn_config"])["full_attn_layers"];
        let listed = indices.as_array().or(nested.as_array()).map(|all| all.len() as u32);
        let period =
            self.number(&["full_attention_interval", "attn_layer_period", "layer_group_size"]);
        listed.or(period.map(|period| layers / period))
    }

    fn has_uncached_layers(&self) -> bool {
        let signs =
            ["mamba", "ssm_", "linear_attn", "linear_key", "state_size", "lru_width", "conv_"];
        let mut names =
            self.levels.iter().filter_map(Value::as_object).flat_map(|level| level.keys());
        names.any(|name| signs.iter().any(|sign| name.starts_with(sign)))
    }

    /// An encoder reads its input in one pass, and keeps no cache.
    fn is_encoder(&self) -> bool {
        let family = self.field(&["model_type"]).as_str().unwrap_or_default();
        family.contains("bert")
            || ["mpnet", "electra", "gte", "new"].contains(&family)
            || self.flag("is_causal") == Some(false)
            || self.flag("use_bidirectional_attention") == Some(true)
    }

    /// The number of full and of sliding attention layers that keep a cache of their own. `layers`
    /// and `every` are the catalogue's, and win over the file.
    pub fn layout(
        &self,
        layers: Option<u32>,
        has_window: bool,
        every: Option<u32>,
    ) -> Option<(u32, u32)> {
        if self.is_encoder() {
            return Some((0, 0));
        }
        let mut kinds = match self.listed_layers(has_window).filter(|_| every.is_none()) {
            Some(listed) => listed,
            None => {
                let stated =
                    self.number(&["num_hidden_layers", "num_layers", "n_layer", "n_layers"]);
                let layers = layers.or(stated)?.min(MAX_LAYERS);
                if let Some(full) = self.hybrid_layers(layers) {
                    return Some(if has_window { (0, full) } else { (full, 0) });
                } else if self.has_uncached_layers() {
                    return None;
                }
                // A pattern is a period, or letters such as `LLLG`.
                let pattern = self.field(&["sliding_window_pattern", "_sliding_window_pattern"]);
                let period =
                    count(pattern).or(pattern.as_str().map(|letters| letters.len() as u32));
                let period = if has_window { every.or(period) } else { Some(1) };
                let is_full =
                    |layer: u32| period.is_some_and(|period| layer.is_multiple_of(period));
                let kind =
                    |layer| if is_full(layer) { Attention::Full } else { Attention::Sliding };
                (1..=layers).map(kind).collect()
            }
        };
        // The last layers may reuse earlier ones' cache, and cross-attention caches no text.
        let shared = self.number(&["num_kv_shared_layers"]).unwrap_or(0) as usize;
        let cross = self.field(&["cross_attention_layers"]).as_array().map_or(0, Vec::len);
        kinds.truncate(kinds.len().saturating_sub(shared + cross));
        let of = |wanted| kinds.iter().filter(|kind| **kind == wanted).count() as u32;
        Some((of(Attention::Full), of(Attention::Sliding)))
    }

    fn quantization(&self) -> Option<&Value> {
        let names = ["quantization_config", "compression_config", "quantization"];
        let mut all = self.levels.iter().flat_map(|level| names.map(|name| &level[name]));
        let found = all.find(|one| one.as_object().is_some_and(|fields| !fields.is_empty()))?;
        // ModelOpt's own file has one more level.
        Some(found.get("quantization").unwrap_or(found))
    }

    /// The bits of the stored weights, if they are quantised.
    pub fn weight_bits(&self) -> Option<u32> {
        let scheme = self.quantization()?;
        let groups = scheme["config_groups"].as_object().into_iter().flat_map(|all| all.values());
        let stated = groups.map(|group| &group["weights"]["num_bits"]);
        let stated = stated.chain(["bits", "w_bit", "weight_bits"].map(|name| &scheme[name]));
        let loaded = [("load_in_4bit", 4), ("load_in_8bit", 8)].into_iter();
        let loaded = loaded.filter(|(name, _)| scheme[name] == true).map(|(_, bits)| bits);
        let formats = [
            self.field(&["expert_dtype"]),
            &scheme["quant_algo"],
            &scheme["global_quant_config"]["weight"]["dtype"],
            &scheme["quant_method"],
        ];
        let named = formats.into_iter().find_map(|format| bits_of_format(format.as_str()?));
        Some(stated.filter_map(count).chain(loaded).min().or(named).unwrap_or(4).min(32))
    }

    pub fn kv_bits(&self) -> u32 {
        let stated = self.quantization().and_then(|scheme| {
            let named = scheme["kv_cache_quant_algo"].as_str().and_then(bits_of_format);
            count(&scheme["kv_cache_scheme"]["num_bits"]).or(named)
        });
        stated.unwrap_or(16).min(16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(json: &Value) -> ConfigJson {
        ConfigJson::parse(&json.to_string()).unwrap()
    }

    #[test]
    fn only_layers_that_keep_a_cache_are_counted() {
        let blocks =
            json!([{"attention": {"n_heads_in_group": 8}}, {"attention": {"no_op": true}}]);
        let cases = [
            (json!({"num_hidden_layers": 32}), Some((32, 0))),
            (json!({"n_layer": 12, "sliding_window": 4096}), Some((0, 12))),
            (
                json!({"model_type": "qwen2", "num_hidden_layers": 28, "sliding_window": 9}),
                Some((28, 0)),
            ),
            (json!({"model_type": "gemma2", "num_hidden_layers": 42}), Some((21, 21))),
            (
                json!({"model_type": "exaone4", "num_hidden_layers": 30, "sliding_window": null}),
                Some((30, 0)),
            ),
            (
                json!({"num_hidden_layers": 64, "sliding_window": 9, "sliding_window_pattern": "LLLG"}),
                Some((16, 48)),
            ),
            (
                json!({"text_config": {"model_type": "llama4_text", "num_hidden_layers": 48}}),
                Some((12, 36)),
            ),
            (json!({"text_config": {"model_type": "llama"}}), Some((32, 0))),
            (
                json!({"llm_config": {"num_hidden_layers": 40, "cross_attention_layers": [3, 8]}}),
                Some((38, 0)),
            ),
            (json!({"model_type": "qwen3_next", "num_hidden_layers": 48}), Some((12, 0))),
            (
                json!({"model_type": "jamba", "num_hidden_layers": 32, "mamba_d_state": 16}),
                Some((4, 0)),
            ),
            (json!({"hybrid_override_pattern": "M-M*-M*"}), Some((2, 0))),
            (json!({"layer_types": ["mamba", "attention", "conv"]}), Some((1, 0))),
            (json!({"attn_type_list": [0, 0, 0, 1]}), Some((1, 0))),
            (json!({"block_configs": blocks}), Some((1, 0))),
            (
                json!({"num_hidden_layers": 27, "linear_attn_config": {"full_attn_layers": [4, 8]}}),
                Some((2, 0)),
            ),
            (json!({"num_hidden_layers": 35, "num_kv_shared_layers": 15}), Some((20, 0))),
            (json!({"num_hidden_layers": 64, "state_size": 16}), None),
            (json!({"model_type": "xlm-roberta", "num_hidden_layers": 24}), Some((0, 0))),
        ];
        for (json, expected) in cases {
            let config = config(&json);
            assert_eq!(config.layout(None, config.window().is_some(), None), expected, "{json}");
        }
    }

    #[test]
    fn every_way_to_state_a_quantisation_gives_its_bits() {
        let groups = json!({"a": {"weights": {"num_bits": 8}}, "b": {"weights": {"num_bits": 4}}});
        let cases = [
            (json!({}), None),
            (json!({"quant_method": "gptq", "bits": 8}), Some(8)),
            (json!({"quant_method": "mxfp4"}), Some(4)),
            (json!({"quant_method": "fp8"}), Some(8)),
            (
                json!({"quant_method": "bitsandbytes", "load_in_4bit": false, "load_in_8bit": true}),
                Some(8),
            ),
            (json!({"quant_method": "compressed-tensors", "config_groups": groups}), Some(4)),
            (json!({"quantization": {"quant_algo": "W4A8_AWQ"}}), Some(4)),
            (json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}), Some(4)),
        ];
        for (scheme, expected) in cases {
            let outer = json!({"quantization_config": scheme});
            for json in [json!({"text_config": outer}), outer] {
                assert_eq!(config(&json).weight_bits(), expected, "{json}");
            }
        }
    }
}
