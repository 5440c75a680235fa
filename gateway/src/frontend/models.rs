//! `GET /v1/models` and `/v1/models/{id}`, answered from what the caller's key may use.

use anteroom_protocol::Dialect;
use chrono::DateTime;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::lifecycle::{Caller, Rejection, RoutingTable};

pub fn answer(
    routing: &RoutingTable,
    caller: &Caller,
    id: Option<&str>,
    dialect: Dialect,
) -> Result<Value, Rejection> {
    let shaped = |mut entry: Value| {
        if dialect == Dialect::Anthropic {
            let created = entry["created"].as_i64().and_then(DateTime::from_timestamp_secs);
            (entry["type"], entry["display_name"]) = ("model".into(), entry["id"].clone());
            entry["created_at"] = json!(created.unwrap_or_default());
        }
        entry
    };
    match id.map(|id| percent_decode_str(id).decode_utf8_lossy()) {
        Some(id) => routing.describe_model(caller, &id).map(shaped).ok_or(Rejection::ModelNotFound),
        None => {
            let data: Value = routing.list_models(caller).into_iter().map(shaped).collect();
            let mut list = json!({"object": "list", "data": data});
            if dialect == Dialect::Anthropic {
                list["has_more"] = false.into();
            }
            Ok(list)
        }
    }
}
