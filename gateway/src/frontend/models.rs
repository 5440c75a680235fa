//! `GET /v1/models` and `/v1/models/{id}`, answered from what the caller's key may use.

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::lifecycle::{Caller, Rejection, RoutingTable};

pub fn answer(
    routing: &RoutingTable,
    caller: &Caller,
    id: Option<&str>,
) -> Result<Value, Rejection> {
    let mut entries = routing.models_of(caller).map(|(pool, model)| {
        let mut entry =
            json!({"id": model, "object": "model", "created": 0, "owned_by": pool.name});
        if let Some(Some(length)) = pool.backends.models().get(&model) {
            entry["max_model_len"] = (*length).into();
        }
        entry
    });
    let Some(id) = id else {
        return Ok(json!({"object": "list", "data": entries.collect::<Value>()}));
    };
    let id = percent_decode_str(id).decode_utf8_lossy();
    entries.find(|entry| entry["id"] == *id).ok_or(Rejection::ModelNotFound)
}
