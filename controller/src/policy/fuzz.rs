//! What must hold for any serving arguments. `make fuzz` searches for some where it does not.

use anteroom_config::policy::{InventorySettings, Shape};
use serde_json::json;

use super::vram::VramEstimate;
use crate::inventory::{EngineArgs, Pod};

const MODEL: Shape = Shape {
    parameters: 8e9,
    embedding_parameters: 1e9,
    layers: 32,
    heads: Some(32),
    kv_heads: 8,
    head_size: 128,
    latent_size: None,
    sliding: Some((4096, Some(6))),
    context_length: None,
    weight_bits: 16,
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
    let estimate =
        VramEstimate::new(&MODEL, &EngineArgs::of(&pod, &InventorySettings::default()), 2);
    assert!((1.0..1e18).contains(&estimate.min_device_memory()), "{estimate}");
}
