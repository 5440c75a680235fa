//! What must hold of each parser for any input. `make fuzz` searches for an input where it does not.

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::request::steers_the_engine;
use crate::{
    Api, Edits, EventMeter, ROUTES, ReplyEditor, ResponseTrail, UsageScanner, inspect, rewrite,
};

/// The input's length picks the API, so that any captured file works as a seed.
fn api(input: &[u8]) -> Api {
    ROUTES[input.len() % ROUTES.len()].api
}

/// What is accepted is JSON, and reaches the backend as it came but for the fields that we edit.
pub fn request(input: &[u8]) {
    let (api, body) = (api(input), Bytes::copy_from_slice(input));
    let Ok(found) = inspect(api, &body) else { return };
    assert!(serde_json::from_slice::<IgnoredAny>(input).is_ok());
    let sent = rewrite(&body, &found, &[], |id| String::from_utf8_lossy(id).into_owned()).concat();
    found.conversation();
    let Ok(mut before) = serde_json::from_slice::<Value>(input) else { return };
    assert_eq!(found.model.as_deref(), before["model"].as_str().filter(|model| !model.is_empty()));
    if let Some(switch) = &found.usage_switch {
        before[switch.object][switch.name] = true.into();
    }
    if let Some(fields) = before.as_object_mut() {
        fields.retain(|name, _| name != "cache_salt" && !steers_the_engine(name.as_bytes()));
    }
    let sent = serde_json::from_slice::<Value>(&sent).ok();
    assert!(
        sent.is_some() && (sent == Some(before) || !found.fields.contents.media_ids.is_empty())
    );
}

/// However a reply is cut into pieces, the same bytes pass and the same is charged.
pub fn stream(input: &[u8]) {
    let relay = |size: usize, hide_usage: bool| {
        let (mut meter, mut scanner) =
            (EventMeter::new(api(input), hide_usage), UsageScanner::default());
        let mut passed = Vec::new();
        for piece in input.chunks(size) {
            scanner.feed(piece);
            passed.extend_from_slice(&meter.feed(Bytes::copy_from_slice(piece)));
        }
        passed.extend_from_slice(&meter.flush());
        (passed, meter.tokens(), meter.usage(), meter.error, meter.is_complete, scanner.usage())
    };
    assert_eq!(relay(usize::MAX, false).0, input);
    let edits = Edits { model: Some("public".to_owned()), hides_cache: true, ..Edits::default() };
    ResponseTrail::default().feed(&edits.events(Bytes::copy_from_slice(input)));
    let mut editor = ReplyEditor::default();
    let edited: Vec<u8> = input.chunks(3).flat_map(|piece| editor.feed(&edits, piece)).collect();
    assert_eq!(edited, edits.whole(Bytes::copy_from_slice(input)));
    assert_eq!(relay(1 + input.len() % 7, true), relay(usize::MAX, true));
}
