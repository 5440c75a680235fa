//! How a pod serves its model, from its engine's arguments and variables, or from annotations.

use anteroom_config::policy::bits_of_format;

use super::command::CommandLine;
use super::pod::{Container, Pod};
use super::{GIB, Inventory, Setting};

const ANNOTATION: &str = "anteroom.dev/";
const MODEL_LABEL: &str = "model";
/// A model's name is cut to this length, since it is stored in the reservations' ConfigMap.
const MAX_NAME: usize = 256;
/// The CUDA context, which lies outside the engine's memory budget.
const CUDA_CONTEXT: f64 = 0.5 * GIB;
/// What a pod that states none is taken to use of a shared GPU: the default of most vLLM releases.
const USUAL_UTILIZATION: f64 = 0.92;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Engine {
    Vllm,
    Tgi,
    Sglang,
    Nim,
    /// llama.cpp, alone or in Ollama. It keeps in host memory whatever does not fit the GPU.
    LlamaCpp,
    #[default]
    Unknown,
}

/// Each engine's programs, a part of its image's name, and a flag that only it has.
const SIGNS: [(Engine, &[&str], &str, &str); 4] = [
    (Engine::Sglang, &["sglang"], "sglang", "model-path"),
    (Engine::Tgi, &["text-generation-launcher"], "text-generation-inference", "max-total-tokens"),
    (Engine::LlamaCpp, &["llama-server", "ollama"], "llama.cpp", "n-gpu-layers"),
    (Engine::Vllm, &["vllm"], "vllm", "max-model-len"),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineArgs {
    pub engine: Engine,
    /// Whether it may be given settings that the spec does not show, by a file or a script.
    pub is_opaque: bool,
    /// Why it is not known to load the model that it names.
    pub doubt: Option<&'static str>,
    /// Every name that the pod gives its model, in order of precedence.
    pub names: Vec<String>,
    pub weight_bits: Setting<u32>,
    pub kv_bits: Setting<u32>,
    pub tensor_parallel: Setting<u32>,
    pub pipeline_parallel: Setting<u32>,
    pub data_parallel: Setting<u32>,
    /// The ranks between which a request's KV cache is divided.
    pub context_parallel: Setting<u32>,
    pub is_expert_parallel: bool,
    pub is_multi_node: bool,
    /// 0 if the engine picks the longest that fits.
    pub context: Setting<u32>,
    /// The most tokens in one step.
    pub batch_tokens: Setting<u32>,
    /// The fraction of a device's memory that the engine takes at start-up.
    pub utilization: Setting<f64>,
    /// Whether the KV cache's size is stated, so that `utilization` does not bound it.
    pub has_fixed_cache: bool,
    /// The GiB of each GPU's weights that stay in host memory.
    pub offload: Setting<f64>,
}

/// The bytes that an engine uses of a shared device: its whole budget, however small the model.
pub fn memory_use(utilization: f64, device: f64) -> f64 {
    utilization * device + CUDA_CONTEXT
}

/// vLLM reads `32k` as 32,000 and `32K` as 32,768.
fn length(text: &str) -> Option<u32> {
    if matches!(text, "auto" | "-1") {
        return Some(0);
    }
    let scaled = [("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1_048_576.0)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)));
    let (number, scale) = scaled.unwrap_or((text, 1.0));
    Some((number.parse::<f64>().ok()? * scale) as u32).filter(|&length| length > 0)
}

/// The engine whose server a command starts. `vllm bench` and `pip install vllm` start none.
fn served_by(command: &[String]) -> Option<Engine> {
    // A path such as `/usr/bin/vllm`, or a module such as `sglang.launch_server`.
    let word = command.first()?;
    let file = if word.starts_with(['/', '.']) { word.rsplit('/').next()? } else { word };
    let (program, module) = file.split_once('.').unwrap_or((file, ""));
    let engine = SIGNS.iter().find(|sign| sign.1.contains(&program))?.0;
    let serves = !matches!(engine, Engine::Vllm | Engine::Sglang)
        || module.ends_with("server")
        || command.get(1).is_some_and(|word| word == "serve");
    serves.then_some(engine)
}

/// The engine that a container's image, variables or flags point to.
fn implied(container: &Container, line: &CommandLine) -> Engine {
    let image = &container.image;
    let by_image = SIGNS.iter().find(|sign| image.contains(sign.2));
    match by_image.or_else(|| SIGNS.iter().find(|sign| line.has_flag(sign.3))) {
        _ if image.contains("/nim/") || line.has_variable_starting("NIM_") => Engine::Nim,
        _ if image.contains("ollama") => Engine::LlamaCpp,
        Some(sign) => sign.0,
        None if line.has_flag("model-id") => Engine::Tgi,
        None => Engine::Unknown,
    }
}

impl EngineArgs {
    /// The fraction of a shared device's memory that it takes.
    pub fn share_of_device(&self) -> f64 {
        self.utilization.given().unwrap_or(USUAL_UTILIZATION)
    }

    pub fn of(pod: &Pod, inventory: &Inventory) -> Self {
        let none = Container::default();
        let container = pod.gpu_container(inventory).unwrap_or(&none);
        let mut line = CommandLine::of(container, "NIM_PASSTHROUGH_ARGS");
        let mut servers =
            (0..line.words.len()).filter_map(|at| Some((served_by(line.command_from(at))?, at)));
        let invoked = servers.next();
        let has_several = invoked.is_some_and(|(_, first)| {
            let command = line.command_from(first);
            servers.any(|(_, at)| at >= first + command.len() && line.command_from(at) != command)
        });
        let uses_ray = line.words.iter().any(|word| word == "ray" || word.ends_with("=ray"));
        invoked.into_iter().for_each(|(_, at)| line.narrow_to(at));
        let engine = invoked.map_or_else(|| implied(container, &line), |(engine, _)| engine);
        // The first name is also that of the annotation, which wins.
        let setting = |names: &[&str]| {
            let annotated = pod.metadata.annotations.get(&format!("{ANNOTATION}{}", names[0]));
            let annotated =
                annotated.map_or(Setting::Unset, |value| Setting::Given(value.as_str()));
            names.iter().fold(annotated, |found, name| found.or_else(|| line.setting(name)))
        };
        let ranks = |names: &[&str]| {
            setting(names)
                .parse(|text| text.parse().ok().filter(|ranks| (1..=4096).contains(ranks)))
        };

        let after_serve = line.words.iter().skip_while(|word| *word != "serve").nth(1);
        let first =
            line.words.first().filter(|_| container.command.is_empty() && invoked.is_none());
        let positional = after_serve.or(first).filter(|word| !word.starts_with(['-', '$']));
        let names = [
            setting(&["model", "model-id", "model-path", "nim-model-path", "nim-model-name"])
                .given(),
            positional.map(String::as_str),
            pod.metadata.labels.get(MODEL_LABEL).map(String::as_str),
        ];
        let names = names.into_iter().flatten().map(|name| name.trim_start_matches("hf://"));

        let bits = |names: &[&str]| match setting(names) {
            Setting::Given("auto" | "none" | "None" | "half" | "float16" | "bfloat16" | "bf16") => {
                Setting::Unset
            }
            Setting::Given("bitsandbytes") => {
                Setting::Given(if engine == Engine::Tgi { 8 } else { 4 })
            }
            format => format.parse(bits_of_format),
        };
        let wide = bits(&["dtype"]).given().map_or(Setting::Unset, Setting::Given);
        let tensor = [
            "tensor-parallel-size",
            "tensor-parallel",
            "tp",
            "tp-size",
            "num-shard",
            "nim-tensor-parallel-size",
        ];
        let utilization = [
            "gpu-memory-utilization",
            "cuda-memory-fraction",
            "mem-fraction-static",
            "nim-kvcache-percent",
        ];
        let is_wrapped = invoked.is_none() && !container.command.is_empty();
        let is_declared = pod.metadata.labels.contains_key(MODEL_LABEL)
            || pod.metadata.annotations.contains_key(&format!("{ANNOTATION}model"));
        let is_benchmark = invoked.is_none() && line.words.iter().any(|word| word == "bench");
        let doubt = if has_several {
            Some("its script has several commands that start a server")
        } else if is_benchmark || (!is_declared && (is_wrapped || engine == Engine::Unknown)) {
            Some(
                "it runs no engine that is known; if it serves the model, give it the label `model`",
            )
        } else {
            None
        };
        let loaded = match line.setting("load-format") {
            Setting::Given("bitsandbytes" | "gguf") => bits(&["load-format"]),
            _ => line.setting("nim-model-profile").parse(bits_of_format),
        };
        Self {
            engine,
            doubt,
            is_opaque: is_wrapped
                || (line.has_hidden_variables && matches!(engine, Engine::Tgi | Engine::Nim))
                || ["config", "hf-overrides"].iter().any(|flag| line.has_flag(flag))
                || line.may_hide_flags(),
            names: names
                .map(|name| name[..name.floor_char_boundary(MAX_NAME)].to_owned())
                .collect(),
            weight_bits: bits(&["quantization", "q", "quantize", "torchao-config"])
                .or_else(|| loaded)
                .or_else(|| wide),
            kv_bits: bits(&["kv-cache-dtype"]),
            tensor_parallel: match line.setting("sharded") {
                Setting::Given("false") => Setting::Given(1),
                _ => ranks(&tensor),
            },
            pipeline_parallel: ranks(&[
                "pipeline-parallel-size",
                "pipeline-parallel",
                "pp",
                "pp-size",
                "nim-pipeline-parallel-size",
            ]),
            data_parallel: ranks(&["data-parallel-size", "dp"]),
            context_parallel: ranks(&["decode-context-parallel-size", "dcp"]),
            is_expert_parallel: line.has_flag("enable-expert-parallel") || line.has_flag("ep"),
            is_multi_node: line.has_flag("nnodes") || uses_ray,
            context: setting(&[
                "max-model-len",
                "max-model",
                "max-total-tokens",
                "context-length",
                "nim-max-model-len",
            ])
            .parse(length),
            batch_tokens: setting(&["max-num-batched-tokens"]).parse(length),
            utilization: setting(&utilization)
                .parse(|part| part.parse().ok().filter(|part| (0.01..=1.0).contains(part))),
            has_fixed_cache: line.has_flag("kv-cache-memory-bytes")
                || line.has_flag("kv-cache-memory"),
            offload: match line.has_flag("offload-group-size") {
                true => Setting::Unreadable,
                false => setting(&["cpu-offload-gb"])
                    .parse(|gib| gib.parse().ok().filter(|gib| (0.0..1e6).contains(gib))),
            },
        }
    }
}
