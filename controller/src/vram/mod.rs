//! The GPU memory that a served model needs, on each of its GPUs.

mod serving;

use std::fmt;

use anteroom_config::policy::Shape;

pub use self::serving::Serving;
use crate::GIB;

/// Activations measured 0.75 to 4 GiB across models and do not shrink with parallelism.
const ACTIVATIONS: f64 = 2.25 * GIB;
/// Outside PyTorch's allocator; NCCL's buffers add the rest when GPUs work together.
const OTHER_ALONE: f64 = 0.25 * GIB;
const OTHER_PARALLEL: f64 = 2.1 * GIB;
/// The CUDA context, which lies outside the engine's budget.
const CONTEXT: f64 = 0.5 * GIB;
/// The lower of the defaults that vLLM has had.
const DEFAULT_UTILIZATION: f64 = 0.9;
const DEFAULT_CONTEXT: u32 = 8192;
/// Tokens that a sliding layer holds beyond its window: one batch.
const BATCH_TOKENS: u32 = 8192;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub weights: f64,
    pub kv_per_token: f64,
    context: u32,
    /// For one request of the whole context, without which the engine does not start.
    kv: f64,
    overhead: f64,
    utilization: f64,
    pub ranks: u32,
}

impl Estimate {
    /// TGI shards over all its `gpus` unless told otherwise; vLLM is always told.
    pub fn new(shape: &Shape, serving: &Serving, gpus: u32) -> Self {
        let pipeline = serving.pipeline_parallel.unwrap_or(1);
        let tensor = serving.tensor_parallel.unwrap_or((gpus / pipeline).clamp(1, 4096));
        let bits = f64::from(serving.weight_bits.unwrap_or(shape.weight_bits));
        // Four-bit formats also store scales.
        let bytes = if bits < 8.0 { (bits + 0.16) / 8.0 } else { bits / 8.0 };
        let weights = (shape.parameters - shape.embedding_parameters) * bytes
            + shape.embedding_parameters * bytes.max(2.0);

        // Latent attention keeps a whole copy on each rank, and heads are copied once ranks outnumber them.
        let heads = (f64::from(shape.kv_heads) / f64::from(tensor)).max(1.0);
        let per_layer =
            shape.latent_size.map_or(2.0 * heads * f64::from(shape.head_size), f64::from)
                * f64::from(serving.kv_bytes.unwrap_or(2));
        let (full, sliding) = match shape.sliding {
            None => (shape.layers, 0),
            Some((_, None)) => (0, shape.layers),
            // vLLM pads the sliding layers to groups as large as the full ones'.
            Some((_, Some(every))) => {
                let full = shape.layers / every;
                (full, (shape.layers - full).checked_next_multiple_of(full).unwrap_or(shape.layers))
            }
        };
        let context = serving.context.or(shape.context_length).unwrap_or(DEFAULT_CONTEXT);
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
            utilization: serving.utilization.unwrap_or(DEFAULT_UTILIZATION),
            ranks: tensor * pipeline,
        }
    }

    /// The least memory of a device on which the engine starts.
    pub fn least_device(&self) -> f64 {
        (self.weights + self.kv + self.overhead) / self.utilization
    }
}

impl fmt::Display for Estimate {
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
            self.least_device() / GIB,
        )
    }
}
