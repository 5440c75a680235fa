//! The GPU memory that a served model needs, on each of its GPUs.
//!
//! A pod is denied only on the least that it can need. It is given a smaller GPU than it asked for
//! only on what it is likely to need.

use std::fmt;

use anteroom_config::policy::{KvCache, Layers, Shape};

use crate::inventory::engine::Engine;
use crate::inventory::{EngineArgs, GIB, Setting};

/// vLLM's activations and its memory outside PyTorch: the least that was measured on any model,
/// and the usual amounts alone and with NCCL's buffers.
const LEAST_OVERHEAD: f64 = 1.0 * GIB;
const USUAL_OVERHEAD: f64 = 2.5 * GIB;
const USUAL_PARALLEL_OVERHEAD: f64 = 4.35 * GIB;
/// The lowest of the defaults that vLLM has had.
const USUAL_UTILIZATION: f64 = 0.9;
const USUAL_CONTEXT: u32 = 8192;
/// A sliding layer holds one step's tokens beyond its window. These are vLLM's defaults for a
/// step; the larger applies from [`LARGE_DEVICE`] up, except on the A100.
const STEP_TOKENS: [u32; 2] = [2048, 8192];
const LARGE_DEVICE: f64 = 70.0 * GIB;
/// Assumed where a precision may be set but cannot be read.
const FEWEST_BITS: u32 = 4;
/// NIM picks a profile by itself, which may be in FP8.
const NIM_BITS: u32 = 8;

/// The GPU or MIG instance that a pod would get.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// The bytes that the engine sees, and those that it may use.
    pub total: f64,
    pub usable: f64,
    pub is_a100: bool,
}

/// In bytes. All but `likely` are lower bounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VramEstimate {
    pub weights: f64,
    pub kv_per_token: f64,
    /// The tokens of the one request without room for which the engine does not start.
    context: u32,
    /// That request's KV cache, for each of [`STEP_TOKENS`].
    kv: [f64; 2],
    overhead: f64,
    utilization: f64,
    pub ranks: u32,
    /// The size of device that it is likely to need, unless some setting is hidden.
    pub likely: Option<f64>,
    /// What is left out of the estimate, and why.
    pub omitted: Option<&'static str>,
}

/// The bytes that one token takes in one layer, on each of `tensor` ranks.
fn layer_bytes(cache: &KvCache, layers: Layers, tensor: u32, bits: u32) -> f64 {
    // Latent attention keeps a whole copy on each rank, and heads are copied once ranks outnumber them.
    let heads = (f64::from(layers.kv_heads) / f64::from(tensor)).max(1.0);
    cache.latent_size.map_or(2.0 * heads * f64::from(layers.head_size), f64::from) * f64::from(bits)
        / 8.0
}

/// The lowest precision that the weights may be loaded in. A `--dtype` does not rule out a hidden
/// quantisation.
fn fewest_bits(engine: &EngineArgs) -> Setting<u32> {
    match engine.weight_bits {
        Setting::Given(..16) | Setting::Unreadable => engine.weight_bits,
        _ if engine.is_opaque => Setting::Unreadable,
        Setting::Unset if engine.engine == Engine::Unknown => Setting::Unreadable,
        _ if engine.engine == Engine::Nim => Setting::Given(NIM_BITS),
        stated => stated,
    }
}

fn weight_bytes(shape: &Shape, bits: Setting<u32>) -> f64 {
    let bits = f64::from(match bits {
        Setting::Unset => shape.weight_bits,
        Setting::Unreadable => FEWEST_BITS.min(shape.weight_bits),
        Setting::Given(bits) if shape.weight_bits < 16 => bits.min(shape.weight_bits),
        Setting::Given(bits) => bits,
    });
    // Formats of under 8 bits also store scales.
    let bytes = if bits < 8.0 { (bits + 0.16) / 8.0 } else { bits / 8.0 };
    (shape.parameters - shape.embedding_parameters) * bytes
        + shape.embedding_parameters * bytes.max(2.0)
}

/// The context that must fit for the engine to start. The error says why it is not known.
fn required_context(shape: &Shape, engine: &EngineArgs) -> Result<u32, &'static str> {
    match (engine.engine, engine.context) {
        // SGLang starts with whatever cache is left, and so does TGI unless it is given a length.
        (Engine::Sglang, _) | (_, Setting::Given(0)) => Ok(0),
        (_, Setting::Unreadable) => {
            Err("only the weights are judged: its context length is not in its spec")
        }
        (_, Setting::Unset) if engine.is_opaque => {
            Err("only the weights are judged: a file or a script may set its context length")
        }
        (Engine::Tgi, Setting::Unset) => Ok(0),
        _ if shape.cache.is_none() => {
            Err("only the weights are judged: the catalogue does not give its KV cache's shape")
        }
        (_, Setting::Given(tokens)) => Ok(tokens),
        (Engine::Vllm, _) => shape
            .context_length
            .ok_or("only the weights are judged: the catalogue gives no `contextLength`"),
        _ => Err(
            "only the weights are judged: it states no context length, and its engine's default is not known",
        ),
    }
}

impl VramEstimate {
    /// `gpus` are the pod's devices. The error says why there is no lower bound at all.
    pub fn new(shape: &Shape, engine: &EngineArgs, gpus: u32) -> Result<Self, &'static str> {
        let is_vllm = engine.engine == Engine::Vllm;
        let shards_experts = shape.has_experts || engine.is_expert_parallel;
        let data_parallel = if shards_experts { engine.data_parallel } else { Setting::Unset };
        let is_hidden = |ranks: Setting<u32>| {
            ranks == Setting::Unreadable || (engine.is_opaque && ranks == Setting::Unset)
        };
        if let Some(doubt) = engine.doubt {
            return Err(doubt);
        } else if engine.engine == Engine::LlamaCpp || engine.offload == Setting::Unreadable {
            return Err("it keeps an unknown part of its weights in host memory");
        } else if [engine.pipeline_parallel, data_parallel].contains(&Setting::Unreadable)
            || (engine.is_multi_node && is_hidden(engine.tensor_parallel))
        {
            return Err("it may be spread over an unknown number of GPUs in other pods");
        }
        let pipeline = engine.pipeline_parallel.given().unwrap_or(1);
        // vLLM and SGLang use one GPU unless told otherwise. The others use all that they see.
        let uses_one =
            (is_vllm || engine.engine == Engine::Sglang) && !is_hidden(engine.tensor_parallel);
        let all = (gpus / pipeline).clamp(1, 4096);
        let tensor = engine.tensor_parallel.given().unwrap_or(if uses_one { 1 } else { all });
        let ranks = (tensor * pipeline).saturating_mul(data_parallel.given().unwrap_or(1));
        let offloaded = engine.offload.given().unwrap_or(0.0) * GIB;
        let [weights, usual_weights] = [fewest_bits(engine), engine.weight_bits]
            .map(|bits| (weight_bytes(shape, bits) / f64::from(ranks) - offloaded).max(0.0));

        let [full, sliding] = shape.cache.map_or([(0, 0.0); 2], |cache| {
            let unstated = if is_hidden(engine.kv_bits) { cache.bits.min(8) } else { cache.bits };
            let bits = engine.kv_bits.given().unwrap_or(unstated);
            let unread = if engine.context_parallel == Setting::Unreadable { tensor } else { 1 };
            let shards = f64::from(pipeline * engine.context_parallel.given().unwrap_or(unread));
            [cache.full, cache.sliding]
                .map(|layers| (layers.count, layer_bytes(&cache, layers, tensor, bits) / shards))
        });
        let kv = |context: u32, step: u32, sliding_layers: u32| {
            let window = shape.cache.map_or(0, |cache| cache.window).saturating_add(step);
            full.1 * f64::from(full.0) * f64::from(context)
                + sliding.1 * f64::from(sliding_layers) * f64::from(context.min(window))
        };
        // vLLM pads the sliding layers to groups as large as the full ones'.
        let padded = sliding.0.checked_next_multiple_of(full.0).unwrap_or(sliding.0);
        let has_steps = is_vllm && !is_hidden(engine.batch_tokens);
        let steps = STEP_TOKENS
            .map(|usual| if has_steps { engine.batch_tokens.given().unwrap_or(usual) } else { 0 });

        let is_plain = !engine.is_opaque
            && shape.cache.is_some()
            && ![engine.context, engine.weight_bits, engine.tensor_parallel]
                .contains(&Setting::Unreadable);
        let likely = is_plain.then(|| {
            let stated = engine.context.given().filter(|&tokens| tokens > 0);
            let context = stated.or(shape.context_length).unwrap_or(USUAL_CONTEXT);
            let overhead = if tensor > 1 { USUAL_PARALLEL_OVERHEAD } else { USUAL_OVERHEAD };
            (usual_weights + kv(context, STEP_TOKENS[1], padded) + overhead)
                / engine.utilization.given().unwrap_or(USUAL_UTILIZATION)
        });
        let context = required_context(shape, engine);
        let unread_bits = fewest_bits(engine) == Setting::Unreadable;
        Ok(Self {
            weights,
            kv_per_token: kv(1, 1, padded),
            context: context.unwrap_or(0),
            kv: steps.map(|step| kv(context.unwrap_or(0), step, sliding.0)),
            overhead: if is_vllm { LEAST_OVERHEAD } else { 0.0 },
            // Every engine may default to the whole device, as vLLM 0.35 does.
            utilization: engine
                .utilization
                .given()
                .filter(|_| !engine.has_fixed_cache)
                .unwrap_or(1.0),
            ranks,
            likely,
            omitted: context.err().or(unread_bits
                .then_some("its weights' precision is not in its spec, and counts as 4 bits")),
        })
    }

    /// The estimate with the defaults that the engine has on this device.
    pub fn on(self, device: DeviceMemory) -> Self {
        let is_large = device.total >= LARGE_DEVICE && !device.is_a100;
        Self { kv: [self.kv[usize::from(is_large)]; 2], ..self }
    }

    /// No engine starts on a device of less than this.
    pub fn min_device_memory(&self) -> f64 {
        (self.weights + self.kv[0] + self.overhead) / self.utilization
    }

    /// False only if it is certain not to start.
    pub fn may_fit(&self, device: DeviceMemory) -> bool {
        let least = self.on(device).min_device_memory();
        least <= device.total && least * self.utilization <= device.usable
    }

    /// The likely size, where vLLM must start with the whole of a known context.
    pub fn likely_to_start(&self) -> Option<f64> {
        self.likely.filter(|_| self.overhead > 0.0 && self.context > 0)
    }
}

impl fmt::Display for VramEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, kv, overhead] =
            [self.weights, self.kv[0], self.overhead].map(|bytes| bytes / GIB);
        write!(
            f,
            "at least weights {weights:.2} + KV cache {kv:.2} ({} tokens, up to {:.0} bytes each) + overhead {overhead:.2} = {:.2} GiB on each of {} GPU(s); at utilization {} that takes a device of {:.2} GiB",
            self.context,
            self.kv_per_token,
            weights + kv + overhead,
            self.ranks,
            self.utilization,
            self.min_device_memory() / GIB,
        )
    }
}
