//! What must hold for any serving arguments. `make fuzz` searches for some where it does not.

use anteroom_config::policy::{KvCache, Layers, Shape};
use serde_json::json;

use super::vram::VramEstimate;
use crate::inventory::{EngineArgs, Inventory, Pod};

const MODEL: Shape = Shape {
    parameters: 8e9,
    embedding_parameters: 1e9,
    weight_bits: 16,
    has_experts: true,
    cache: Some(KvCache {
        full: Layers { count: 5, kv_heads: 8, head_size: 128 },
        sliding: Layers { count: 27, kv_heads: 8, head_size: 128 },
        window: 4096,
        latent_size: None,
        bits: 16,
    }),
    context_length: None,
};

/// Each line is an argument, or as `env NAME=VALUE` a variable. The estimate is always a size.
pub fn arguments(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let variables = text.lines().filter_map(|line| line.strip_prefix("env ")?.split_once('='));
    let env: Vec<_> =
        variables.map(|(name, value)| json!({"name": name, "value": value})).collect();
    let args: Vec<_> = text.lines().filter(|line| !line.starts_with("env ")).collect();
    let container =
        json!({"args": args, "env": env, "resources": {"limits": {"nvidia.com/gpu": 2}}});
    let pod =
        Pod::read(&json!({"spec": {"containers": [container]}})).expect("any text is an argument");
    if let Ok(estimate) = VramEstimate::new(&MODEL, &EngineArgs::of(&pod, &Inventory::default()), 2)
    {
        assert!((0.0..1e18).contains(&estimate.min_device_memory()), "{estimate}");
    }
}
