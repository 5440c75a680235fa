//! Edits a request's body by splicing, so that everything else passes byte for byte.

use bytes::Bytes;
use serde_json::Value;

use super::fields::{Field, Fields};
use super::inspect::{Inspection, UsageSwitch};
use super::steering::steers_the_engine;
use crate::Dialect;

/// The body for the backend, in pieces that are mostly slices of the client's. It has the top-level fields of
/// `set`, and no `cache_salt` but one of those. Each media id is replaced by what `scope` makes of it.
pub fn rewrite(
    body: &Bytes,
    inspection: &Inspection,
    set: &[(&str, String)],
    scope: impl Fn(&[u8]) -> String,
) -> Vec<Bytes> {
    let switch = inspection.usage_switch.as_ref().filter(|switch| !switch.is_on);
    let mut added: Vec<Vec<u8>> = switch.iter().map(|switch| switched_on(switch)).collect();
    let quoted = |text: &str| Value::from(text).to_string();
    added.extend(set.iter().map(|(name, value)| format!(r#""{name}":{}"#, quoted(value)).into()));
    let is_removed = |name: &[u8]| {
        steers_the_engine(name)
            || name == b"cache_salt"
            || set.iter().any(|(own, _)| own.as_bytes() == name)
            || switch.is_some_and(|switch| switch.object.as_bytes() == name)
    };
    let Fields { list: fields, contents, .. } = &inspection.fields;
    let ids_of = |field: &Field| &contents.media_ids[field.content.media_ids.clone()];
    // Anthropic's parts have no such ids.
    let has_ids = inspection.api.dialect() != Dialect::Anthropic;
    let mut ids: Vec<_> = inspection.prompt_fields().filter(|_| has_ids).flat_map(ids_of).collect();
    if added.is_empty() && ids.is_empty() && !fields.iter().any(|field| is_removed(&field.name)) {
        return vec![body.clone()];
    }
    ids.sort_by_key(|id| id.value().start);

    let mut pieces = vec![Bytes::from_static(b"{")];
    let separate =
        |pieces: &mut Vec<_>| pieces.extend((pieces.len() > 1).then_some(Bytes::from_static(b",")));
    for run in fields.split(|field| is_removed(&field.name)) {
        let (Some(first), Some(last)) = (run.first(), run.last()) else { continue };
        let mut rest = first.node.member().start..last.node.member().end;
        separate(&mut pieces);
        for id in &ids {
            if rest.contains(&id.value().start) {
                let given = if id.text().is_empty() { id.raw.into() } else { id.canonical_text() };
                pieces.extend([
                    body.slice(rest.start..id.value().start),
                    quoted(&scope(&given)).into(),
                ]);
                rest.start = id.value().end;
            }
        }
        pieces.push(body.slice(rest));
    }
    for member in added {
        separate(&mut pieces);
        pieces.push(member.into());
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

/// A request to one of TGI's own routes, with another `adapter_id` or none.
pub fn with_adapter(body: &[u8], adapter: Option<&str>) -> Vec<u8> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(body).unwrap_or_default();
    let mut parameters =
        fields.remove("parameters").filter(|it| it.is_object()).unwrap_or_default();
    parameters["adapter_id"] = adapter.into();
    fields.insert("parameters".to_owned(), parameters);
    serde_json::Value::from(fields).to_string().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{Api, inspect};

    fn rewritten(body: &str) -> Option<String> {
        let body = Bytes::from(body.to_owned());
        let pieces = rewrite(&body, &inspect(Api::Chat, &body).ok()?, &[], |id| {
            format!("t/{}", id.escape_ascii())
        });
        Some(String::from_utf8(pieces.concat()).unwrap())
    }

    #[test]
    fn an_escaped_name_is_still_stripped_and_the_rest_is_untouched() {
        let body = r#"{"pri\u006frity":-9, "seed" : 12345678901234567890123, "x":1.50,"rid":"a"}"#;
        assert_eq!(rewritten(body).unwrap(), r#"{"seed" : 12345678901234567890123, "x":1.50}"#);
    }

    #[test]
    fn only_the_ids_of_message_parts_are_scoped() {
        let body = r#"{"priority":1,"messages":[{"uuid":"a","content":[{"uu\u0069d":"b","x":{"uuid":"c"}},{"uuid":7}]}],"uuid":"d"}"#;
        let scoped = r#"{"messages":[{"uuid":"a","content":[{"uu\u0069d":"t/b","x":{"uuid":"c"}},{"uuid":"t/7"}]}],"uuid":"d"}"#;
        assert_eq!(rewritten(body).unwrap(), scoped);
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
