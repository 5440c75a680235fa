//! How a pod serves its model, from vLLM's or TGI's arguments, or from annotations.

use anteroom_config::policy::InventorySettings;

use super::GIB;
use super::pod::{Container, Pod};

const ANNOTATION: &str = "anteroom.dev/";
const MODEL_LABEL: &str = "model";
/// Only so much of a command line is read, since variables can multiply its size.
const MAX_WORD: usize = 1 << 16;
const MAX_WORDS: usize = 4096;
/// A model's name is cut to this length, since it is stored in the reservations' ConfigMap.
const MAX_NAME: usize = 256;
/// The CUDA context, which lies outside the engine's memory budget.
const CUDA_CONTEXT: f64 = 0.5 * GIB;
/// The lower of the defaults that vLLM has had.
pub const DEFAULT_UTILIZATION: f64 = 0.9;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineArgs {
    /// Every name that the pod gives its model, in order of precedence.
    pub names: Vec<String>,
    pub weight_bits: Option<u32>,
    pub kv_bytes: Option<u32>,
    pub tensor_parallel: Option<u32>,
    pub pipeline_parallel: Option<u32>,
    pub context: Option<u32>,
    /// The fraction of a device's memory that the engine takes at start-up.
    pub utilization: Option<f64>,
}

/// A container's command line as words, with `$(NAME)` filled in and `sh -c` scripts split.
fn words(container: &Container) -> Vec<String> {
    let is_short = |word: &String| word.len() <= MAX_WORD;
    let fill = |word: &String| {
        let variables =
            container.env.iter().filter(|variable| variable.value.len() <= 256).take(64);
        // Values that hold references themselves are left alone, or they could grow without end.
        variables.filter(|variable| !variable.value.contains('$')).try_fold(
            word.clone(),
            |word, variable| {
                let filled = ["$(N)", "${N}"].iter().fold(word, |word, form| {
                    word.replace(&form.replace('N', &variable.name), &variable.value)
                });
                Some(filled).filter(is_short)
            },
        )
    };
    let all = container.command.iter().chain(&container.args).take(MAX_WORDS);
    let all = all.filter(|word| is_short(word)).filter_map(fill);
    all.flat_map(|word| shlex::split(&word).unwrap_or_else(|| vec![word.clone()]))
        .take(MAX_WORDS)
        .collect()
}

fn bits_of(name: &str) -> Option<u32> {
    let has = |parts: &[&str]| parts.iter().any(|part| name.to_ascii_lowercase().contains(part));
    let formats: [(u32, &[&str]); 3] = [
        (4, &["awq", "gptq", "marlin", "exl2", "nf4", "fp4", "int4", "w4"]),
        (8, &["fp8", "int8", "eetq", "w8", "bitsandbytes"]),
        (32, &["float32", "fp32"]),
    ];
    formats.into_iter().find(|(_, parts)| has(parts)).map(|(bits, _)| bits)
}

/// vLLM reads `32k` as 32,000 and `32K` as 32,768.
fn length(text: &str) -> Option<u32> {
    let scaled = [("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1_048_576.0)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)));
    let (number, scale) = scaled.unwrap_or((text, 1.0));
    Some((number.parse::<f64>().ok()? * scale) as u32).filter(|&length| length > 0)
}

impl EngineArgs {
    /// The bytes that it uses of a shared device: its whole memory budget, however small the model.
    pub fn memory_use(&self, device: f64) -> f64 {
        self.utilization.unwrap_or(DEFAULT_UTILIZATION) * device + CUDA_CONTEXT
    }

    pub fn of(pod: &Pod, settings: &InventorySettings) -> Self {
        let container = pod.gpu_container(settings);
        let words = container.map(words).unwrap_or_default();
        // The last flag wins. TGI also reads each from the variable of the same name.
        let flag = |name: &str| {
            let given = words.iter().enumerate().rev().find_map(|(at, word)| {
                let (flag, value) = word
                    .split_once('=')
                    .map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
                let is_named =
                    flag.starts_with('-') && flag.trim_start_matches('-').replace('_', "-") == name;
                is_named.then(|| value.or(words.get(at + 1).map(String::as_str))).flatten()
            });
            let variable = || {
                let name = name.to_ascii_uppercase().replace('-', "_");
                container?.env.iter().find(|variable| variable.name == name)
            };
            given.or_else(|| Some(variable()?.value.as_str()))
        };
        let setting = |names: &[&str]| {
            let annotated = pod.metadata.annotations.get(&format!("{ANNOTATION}{}", names[0]));
            annotated.map(String::as_str).or_else(|| names.iter().find_map(|name| flag(name)))
        };
        let positional = words
            .iter()
            .skip_while(|word| *word != "serve")
            .nth(1)
            .or(words.first().filter(|_| container.is_some_and(|own| own.command.is_empty())));
        let names = [
            setting(&["model", "model-id"]),
            positional.map(String::as_str).filter(|word| !word.starts_with('-')),
            pod.metadata.labels.get(MODEL_LABEL).map(String::as_str),
        ];
        let ranks = |names: &[&str]| {
            setting(names)?.parse().ok().filter(|ranks| (1..=4096).contains(ranks))
        };
        let shorten = |name: &str| name[..name.floor_char_boundary(MAX_NAME)].to_owned();
        Self {
            names: names.into_iter().flatten().map(shorten).collect(),
            weight_bits: setting(&["quantization", "q", "quantize"])
                .and_then(bits_of)
                .or_else(|| bits_of(setting(&["dtype"])?)),
            kv_bytes: setting(&["kv-cache-dtype"]).and_then(bits_of).map(|bits| (bits / 8).max(1)),
            tensor_parallel: ranks(&["tensor-parallel-size", "tp", "num-shard"]),
            pipeline_parallel: ranks(&["pipeline-parallel-size", "pp"]),
            context: setting(&["max-model-len", "max-total-tokens"]).and_then(length),
            utilization: setting(&["gpu-memory-utilization", "cuda-memory-fraction"])
                .and_then(|part| part.parse().ok())
                .filter(|part| (0.01..=1.0).contains(part)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn variables_cannot_multiply_a_command_line_without_bound() {
        let (env, word) =
            (json!([{"name": "A", "value": "a ".repeat(128)}]), |count| "$(A)".repeat(count));
        let container = json!({"args": [word(16_000), "kept", word(200), word(200)], "env": env});
        let words = words(&serde_json::from_value(container).unwrap());
        assert_eq!((words[0].as_str(), words.len()), ("kept", MAX_WORDS));
    }
}
