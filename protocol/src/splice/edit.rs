//! Rewrites the events of a later leg so that they belong to the first leg's answer.

use serde_json::{Value, json};

use super::continuation::{End, Leg};
use crate::Api;

/// The first leg's ids and creation time.
#[derive(Default)]
pub struct Identity {
    id: Value,
    created: Value,
    /// Of the Responses API's message item.
    item_id: Value,
}

impl Identity {
    pub fn learn(&mut self, event: &Value) {
        let response = &event["response"];
        let places = [
            (&mut self.id, [&event["id"], &response["id"]]),
            (&mut self.created, [&event["created"], &response["created_at"]]),
            (&mut self.item_id, [&event["item_id"], &event["item"]["id"]]),
        ];
        for (known, given) in places.into_iter().filter(|(known, _)| known.is_null()) {
            *known = given.into_iter().find(|value| !value.is_null()).cloned().unwrap_or_default();
        }
    }
}

/// The values that are written into a later leg's events.
pub struct Context<'a> {
    pub identity: &'a Identity,
    pub leg: &'a Leg,
    /// The event's place in the joined stream.
    pub number: u64,
    /// The answer's whole text, up to and with this event.
    pub text: &'a dyn Fn() -> String,
}

pub fn join(api: Api, event: &mut Value, context: &Context) {
    let Context { identity, leg, number, text } = context;
    // A leg that ends at once has no item for the text of earlier legs.
    if let Some(output) =
        event.pointer_mut("/response/output").filter(|output| **output == json!([]))
    {
        let part = json!({"type": "output_text", "text": "", "annotations": []});
        *output = json!([{"id": "", "type": "message", "role": "assistant", "status": "completed", "content": [part]}]);
    }
    let is_message_delta = event["type"] == "message_delta";
    let mut set = |pointer: &str, value: &dyn Fn() -> Value| {
        if let Some(place) = event.pointer_mut(pointer).filter(|place| !place.is_null()) {
            *place = value();
        }
    };
    let reason = |length: &'static str, stop: &'static str| {
        leg.end.as_ref().map(|end| if matches!(end, End::Length) { length } else { stop })
    };
    let stop = if let Some(End::Stop(stop)) = &leg.end { json!(stop) } else { Value::Null };
    match api {
        Api::Responses => {
            set("/sequence_number", &|| json!(number));
            set("/response/id", &|| identity.id.clone());
            set("/response/created_at", &|| identity.created.clone());
            set("/response/max_output_tokens", &|| json!(leg.limit));
            for item_id in ["/item_id", "/item/id", "/response/output/0/id"] {
                set(item_id, &|| identity.item_id.clone());
            }
            for whole in
                ["/text", "/part/text", "/item/content/0/text", "/response/output/0/content/0/text"]
            {
                set(whole, &|| text().into());
            }
            join_usage(
                event.pointer_mut("/response/usage"),
                ["input_tokens", "output_tokens"],
                leg,
            );
        }
        Api::Messages if is_message_delta => {
            if let Some(reason) = reason("max_tokens", "stop_sequence") {
                event["delta"] = json!({"stop_reason": reason, "stop_sequence": stop});
            }
            // The first leg's `message_start` has already given the true input.
            if let Some(usage) = event["usage"].as_object_mut() {
                usage.retain(|name, _| !name.ends_with("input_tokens"));
            }
            join_usage(event.get_mut("usage"), ["input_tokens", "output_tokens"], leg);
        }
        Api::Messages => {}
        Api::GenerateStream => {
            set("/index", &|| json!(number));
            set("/generated_text", &|| text().into());
            reason("length", "stop_sequence")
                .inspect(|reason| set("/details/finish_reason", &|| json!(reason)));
            join_usage(event.get_mut("details"), ["input_length", "generated_tokens"], leg);
        }
        _ => {
            set("/id", &|| identity.id.clone());
            set("/created", &|| identity.created.clone());
            reason("length", "stop")
                .inspect(|reason| set("/choices/0/finish_reason", &|| json!(reason)));
            if let Some(delta) =
                event.pointer_mut("/choices/0/delta").and_then(Value::as_object_mut)
            {
                delta.remove("role");
            }
            join_usage(event.get_mut("usage"), ["prompt_tokens", "completion_tokens"], leg);
        }
    }
}

/// Moves the kept tokens from the leg's prompt back to its output.
fn join_usage(usage: Option<&mut Value>, [prompt_name, output_name]: [&str; 2], leg: &Leg) {
    let Some(usage) = usage.filter(|usage| usage.is_object()) else { return };
    let prompt = usage[prompt_name].as_u64().unwrap_or(0).saturating_sub(leg.kept);
    let output = match leg.end {
        None => leg.kept.saturating_add(usage[output_name].as_u64().unwrap_or(0)),
        Some(_) => leg.kept.min(leg.limit.unwrap_or(u64::MAX)),
    };
    let cached = format!("/{prompt_name}_details/cached_tokens");
    let cached_tokens = usage.pointer(&cached).and_then(Value::as_u64).unwrap_or(0).min(prompt);
    let counts = [
        (format!("/{prompt_name}"), prompt),
        (format!("/{output_name}"), output),
        ("/total_tokens".to_owned(), prompt.saturating_add(output)),
        (cached, cached_tokens),
    ];
    for (pointer, count) in counts {
        if let Some(place) = usage.pointer_mut(&pointer).filter(|place| place.is_number()) {
            *place = count.into();
        }
    }
}
