//! Edits a request's body by splicing, so that everything else passes byte for byte.

use std::ops::Range;

use bytes::Bytes;

use super::inspect::{Inspection, UsageSwitch};

/// Fields by which a client could jump an engine's queue, reach other clients' state, give a
/// prompt that is not counted, hide the token counts, or have work outlive its request.
pub fn steers_the_engine(name: &[u8]) -> bool {
    matches!(
        name,
        // vLLM, and the Responses API
        b"priority" | b"request_id" | b"kv_transfer_params" | b"ec_transfer_params" | b"vllm_xargs"
        | b"prompt_embeds" | b"background"
        // SGLang
        | b"rid" | b"lora_path" | b"session_params" | b"custom_logit_processor" | b"extra_key" | b"input_ids"
        // llama.cpp
        | b"id_slot" | b"lora" | b"response_fields"
    )
}

/// The body for the backend, in pieces that are mostly slices of the client's. It has `salt`, which
/// must need no escaping, as its `cache_salt`.
pub fn rewrite(body: &Bytes, inspection: &Inspection, salt: Option<&str>) -> Vec<Bytes> {
    let switch = inspection.usage_switch.as_ref().filter(|switch| !switch.is_on);
    let mut added: Vec<Vec<u8>> = switch.iter().map(|switch| switched_on(switch)).collect();
    added.extend(salt.map(|salt| format!(r#""cache_salt":"{salt}""#).into_bytes()));
    let is_removed = |name: &[u8]| {
        steers_the_engine(name)
            || name == b"cache_salt"
            || switch.is_some_and(|switch| switch.object.as_bytes() == name)
    };
    let fields = &inspection.fields.list;
    if added.is_empty() && !fields.iter().any(|field| is_removed(&field.name)) {
        return vec![body.clone()];
    }
    let runs = fields.split(|field| is_removed(&field.name)).filter_map(|run| {
        let span: Range<usize> = run.first()?.node.member().start..run.last()?.node.member().end;
        Some(body.slice(span))
    });
    let mut pieces = vec![Bytes::from_static(b"{")];
    for member in runs.chain(added.into_iter().map(Bytes::from)) {
        pieces.extend((pieces.len() > 1).then_some(Bytes::from_static(b",")));
        pieces.push(member);
    }
    pieces.push(Bytes::from_static(b"}"));
    pieces
}

fn switched_on(switch: &UsageSwitch) -> Vec<u8> {
    let mut member = format!(r#""{}":{{"{}":true"#, switch.object, switch.name).into_bytes();
    for sibling in switch.siblings.list.iter().filter(|field| field.name != switch.name.as_bytes())
    {
        member.push(b',');
        member.extend_from_slice(&switch.siblings.source[sibling.node.member()]);
    }
    member.push(b'}');
    member
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{Api, inspect};

    fn rewritten(body: &str) -> Option<String> {
        let body = Bytes::from(body.to_owned());
        let pieces = rewrite(&body, &inspect(Api::Chat, &body).ok()?, None);
        Some(String::from_utf8(pieces.concat()).unwrap())
    }

    #[test]
    fn an_escaped_name_is_still_stripped_and_the_rest_is_untouched() {
        let body = r#"{"pri\u006frity":-9, "seed" : 12345678901234567890123, "x":1.50,"rid":"a"}"#;
        assert_eq!(rewritten(body).unwrap(), r#"{"seed" : 12345678901234567890123, "x":1.50}"#);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn any_mix_of_fields_stays_valid(chosen in prop::sample::subsequence(vec![
            r#""priority":1"#, r#""a":[{"priority":2}]"#, r#""stream":true"#, r#""lora":[]"#,
            r#""stream_options":{"x":1,"include_usage":false}"#, r#""b":null"#,
        ], 0..=6).prop_shuffle()) {
            let body = format!("{{ {} }}", chosen.join(" , "));
            let mut expected: Value = serde_json::from_str(&body).unwrap();
            expected.as_object_mut().unwrap().retain(|name, _| name != "priority" && name != "lora");
            if expected["stream"] == json!(true) {
                expected["stream_options"]["include_usage"] = json!(true);
            }
            prop_assert_eq!(serde_json::from_str::<Value>(&rewritten(&body).unwrap()).unwrap(), expected);
        }
    }
}
