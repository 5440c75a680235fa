//! The GPU memory that a served model needs, on each of its GPUs.

use std::fmt;

use anteroom_config::policy::Shape;

use crate::inventory::engine::DEFAULT_UTILIZATION;
use crate::inventory::{EngineArgs, GIB};

/// Activations measured 0.75 to 4 GiB across models and do not shrink with parallelism.
const ACTIVATIONS: f64 = 2.25 * GIB;
/// Memory outside PyTorch's allocator; NCCL's buffers add the rest when GPUs work together.
const OTHER_ALONE: f64 = 0.25 * GIB;
const OTHER_PARALLEL: f64 = 2.1 * GIB;
const DEFAULT_CONTEXT: u32 = 8192;
/// Tokens that a sliding layer holds beyond its window: one batch.
const BATCH_TOKENS: u32 = 8192;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VramEstimate {
    pub weights: f64,
    pub kv_per_token: f64,
    context: u32,
    /// The KV cache for one request of the whole context. The engine does not start with less.
    kv: f64,
    overhead: f64,
    utilization: f64,
    pub ranks: u32,
}

impl VramEstimate {
    /// Tensor parallelism defaults to all `gpus`, as in TGI. vLLM pods always state theirs.
    pub fn new(shape: &Shape, engine: &EngineArgs, gpus: u32) -> Self {
        let pipeline = engine.pipeline_parallel.unwrap_or(1);
        let tensor = engine.tensor_parallel.unwrap_or((gpus / pipeline).clamp(1, 4096));
        let bits = f64::from(engine.weight_bits.unwrap_or(shape.weight_bits));
        // Four-bit formats also store scales.
        let bytes = if bits < 8.0 { (bits + 0.16) / 8.0 } else { bits / 8.0 };
        let weights = (shape.parameters - shape.embedding_parameters) * bytes
            + shape.embedding_parameters * bytes.max(2.0);

        // Latent attention keeps a whole copy on each rank, and heads are copied once ranks outnumber them.
        let heads = (f64::from(shape.kv_heads) / f64::from(tensor)).max(1.0);
        let per_layer =
            shape.latent_size.map_or(2.0 * heads * f64::from(shape.head_size), f64::from)
                * f64::from(engine.kv_bytes.unwrap_or(2));
        let (full, sliding) = match shape.sliding {
            None => (shape.layers, 0),
            Some((_, None)) => (0, shape.layers),
            // vLLM pads the sliding layers to groups as large as the full ones'.
            Some((_, Some(every))) => {
                let full = shape.layers / every;
                (full, (shape.layers - full).checked_next_multiple_of(full).unwrap_or(shape.layers))
            }
        };
        let context = engine.context.or(shape.context_length).unwrap_or(DEFAULT_CONTEXT);
        let windowed = shape
            .sliding
            .map_or(context, |(window, _)| context.min(window.saturating_add(BATCH_TOKENS)));
        let (per_layer, full, sliding) =
            (per_layer / f64::from(pipeline), f64::from(full), f64::from(sliding));
        Self {
            weights: weights / f64::from(tensor * pipeline),
            kv_per_token: per_layer * (full + sliding),
            context,
            kv: per_layer * (full * f64::from(context) + sliding * f64::from(windowed)),
            overhead: ACTIVATIONS + if tensor > 1 { OTHER_PARALLEL } else { OTHER_ALONE },
            utilization: engine.utilization.unwrap_or(DEFAULT_UTILIZATION),
            ranks: tensor * pipeline,
        }
    }

    /// The least memory of a device on which the engine starts.
    pub fn min_device_memory(&self) -> f64 {
        (self.weights + self.kv + self.overhead) / self.utilization
    }
}

impl fmt::Display for VramEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, kv, overhead] =
            [self.weights, self.kv, self.overhead].map(|bytes| bytes / GIB);
        write!(
            f,
            "weights {weights:.2} + KV cache {kv:.2} ({} tokens, up to {:.0} bytes each) + overhead {overhead:.2} = {:.2} GiB on each of {} GPU(s); at utilization {} that takes a device of {:.2} GiB",
            self.context,
            self.kv_per_token,
            weights + kv + overhead,
            self.ranks,
            self.utilization,
            self.min_device_memory() / GIB,
        )
    }
}
