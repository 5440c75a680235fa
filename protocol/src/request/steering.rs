//! Fields that steer an engine past the gateway. None reaches a backend.

use super::Fields;
use crate::InvalidRequest;
use crate::json::{Kind, Node};

const CHOOSES_WEIGHTS: &str = "is not allowed: name the adapter in `model`";
const IS_UNCOUNTED: &str = "is not allowed: give the prompt as text, or as token ids in `prompt`";
const RUNS_IN_THE_ENGINE: &str = "is not allowed through this gateway; leave it out";

/// Why a field is refused, if leaving it out would change the answer.
fn objection(name: &[u8]) -> Option<&'static str> {
    Some(match name {
        b"lora" | b"lora_path" | b"lora_id" | b"lora_request" => CHOOSES_WEIGHTS,
        b"prompt_embeds" | b"input_ids" | b"input_embeds" | b"mm_payload" => IS_UNCOUNTED,
        b"background" => {
            "is not allowed, since the work would outlive its request; ask for a stream"
        }
        b"session_params"
        | b"custom_logit_processor"
        | b"logits_processors"
        | b"vllm_xargs"
        | b"response_fields" => RUNS_IN_THE_ENGINE,
        _ => return None,
    })
}

/// Whether a field only says when or where the engine should run the request. With these a client could jump
/// the engine's queue or reach other clients' state.
fn is_scheduling_hint(name: &[u8]) -> bool {
    name.starts_with(b"bootstrap_")
        || matches!(
            name,
            // vLLM
            b"priority" | b"request_id" | b"session_id" | b"kv_transfer_params" | b"ec_transfer_params"
            // SGLang
            | b"rid" | b"extra_key" | b"routed_dp_rank" | b"data_parallel_rank" | b"disagg_prefill_dp_rank"
            // llama.cpp
            | b"id_slot"
        )
}

pub fn steers_the_engine(name: &[u8]) -> bool {
    is_scheduling_hint(name) || objection(name).is_some()
}

/// SDKs send such values for what the caller left out.
fn is_unset(node: &Node) -> bool {
    match node.kind {
        Kind::Null | Kind::Bool => node.raw != b"true",
        Kind::Number => false,
        _ => node.raw[1..node.raw.len() - 1].trim_ascii().is_empty(),
    }
}

/// Refuses a request that has a field which changes its answer and cannot be passed on.
pub fn check(fields: &Fields) -> Result<(), InvalidRequest> {
    for field in fields.list.iter().filter(|field| !is_unset(&field.node)) {
        let has_prompt = *field.name == *b"kv_transfer_params"
            && Fields::parse("", field.node.raw).is_ok_and(|it| it.has("prompt_token_ids"));
        if let Some(why) = objection(&field.name).or(has_prompt.then_some(IS_UNCOUNTED)) {
            return Err(fields.invalid(&String::from_utf8_lossy(&field.name), why));
        }
    }
    Ok(())
}
