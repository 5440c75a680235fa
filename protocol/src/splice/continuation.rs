//! Which requests can be continued, and the request that continues one.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::json::{self, Kind};
use crate::request::{Fields, LIMIT_FIELDS};
use crate::{Api, Inspection, inspect};

/// With any of these set, a second request would not go on where the first left off. A grammar starts
/// again at its root, the prompt is echoed or truncated, or there is more to the reply than its text.
const NOT_CONTINUABLE: [&str; 24] = [
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
    "output_config",
    "output_format",
    "function_call",
    "echo",
    "suffix",
    "return_full_text",
    "decoder_input_details",
    "return_token_ids",
    "prompt_logprobs",
    "truncate",
    "truncate_prompt_tokens",
    "use_beam_search",
    "chat_template",
    "audio",
];
/// Engines count these from the start of each request, so a cut changes the rest of the answer a little.
const PENALTIES: [&str; 2] = ["frequency_penalty", "presence_penalty"];
/// Bounds the work of looking for stop strings across a seam.
const MAX_STOP_BYTES: usize = 4096;

/// A request whose answer, while it is plain text, can be continued.
pub struct Continuation {
    api: Api,
    stops: Vec<String>,
    limit: Option<u64>,
    /// Whether continuing keeps the request's meaning. If not, it is done only after a backend fails.
    pub is_exact: bool,
    /// Whether the unstreamed reply can be rebuilt from a stream.
    pub can_be_assembled: bool,
}

/// A request that continues an answer.
pub struct Leg {
    pub body: Bytes,
    /// The output tokens of earlier legs, which this one counts as prompt.
    pub(super) kept: u64,
    pub(super) stops: Vec<String>,
    pub(super) limit: Option<u64>,
    /// Set if the answer is already over. The leg then asks for one token, which the client does not get,
    /// so that the engine writes the closing events and the usage.
    pub(super) end: Option<End>,
}

#[derive(Clone)]
pub(super) enum End {
    Length,
    Stop(String),
}

impl Continuation {
    pub fn of(request: &Inspection) -> Option<Self> {
        let (api, top) = (request.api, &request.fields);
        let parameters = top.object("parameters").ok()?;
        let fields =
            if matches!(api, Api::Generate | Api::GenerateStream) { &parameters } else { top };
        let is_set = |name: &str| {
            let value = fields.value(name);
            !(value.is_null() || value == false || value == 0.0 || value["type"] == "text")
        };
        let (limit, has_tools) = (request.size.output_limit, request.has_tools());
        // TGI's `/` repeats the prompt unless it is told not to.
        let is_plain = request.size.sequences == 1
            && api != Api::Audio
            && (!request.is_compat || fields.value("return_full_text") == false)
            && !NOT_CONTINUABLE.into_iter().any(is_set)
            && fields.value("include_reasoning") != false
            && fields.largest(&["best_of"]).ok()? <= Some(1)
            && match api {
                Api::Chat => {
                    matches!(top.value("tool_choice").as_str(), Some("auto" | "none"))
                        || !top.has("tool_choice")
                }
                // A tool call would take the number of the text block that the client has open.
                Api::Messages => !has_tools,
                Api::Responses => {
                    let text = top.value("text");
                    !has_tools
                        && !text.is_boolean()
                        && (text["format"].is_null() || text["format"]["type"] == "text")
                }
                // Engines have different default limits, and would give each leg a new one.
                _ => limit.is_some() && !top.has("logprobs"),
            };
        let stops: Vec<String> =
            match fields.value(if api == Api::Messages { "stop_sequences" } else { "stop" }) {
                Value::Null => Vec::new(),
                Value::String(stop) => vec![stop],
                list => serde_json::from_value(list).ok()?,
            };
        let is_possible =
            is_plain && stops.iter().map(String::len).sum::<usize>() <= MAX_STOP_BYTES;
        (is_possible && prompt_with(api, top, "-").is_some()).then(|| Self {
            api,
            stops,
            limit,
            // Of a stored response, the engine would keep only the last leg.
            is_exact: !request.is_stored() && !PENALTIES.into_iter().any(is_set),
            can_be_assembled: !has_tools
                && !request.is_compat
                && !["logprobs", "details", "stream_options"].into_iter().any(is_set),
        })
    }

    /// The request that goes on after `prefix`, which is `kept` tokens. `body` is the first leg's.
    pub(super) fn leg(
        &self,
        body: &[u8],
        prefix: &str,
        kept: u64,
        stop: Option<String>,
    ) -> Option<Leg> {
        let top = inspect(self.api, body).ok()?.fields;
        let is_spent = self.limit.is_some_and(|limit| kept >= limit);
        let end = stop.map(End::Stop).or(is_spent.then_some(End::Length));
        let left = if end.is_some() { Some(1) } else { self.limit.map(|limit| limit - kept) };

        let mut edits =
            if prefix.is_empty() { Vec::new() } else { prompt_with(self.api, &top, prefix)? };
        let text = |value: Value| value.to_string().into_bytes();
        if self.api == Api::GenerateStream {
            let parameters = top.object("parameters").ok()?;
            edits.push(("parameters", parameters.with(&[("max_new_tokens", text(left.into()))])));
        } else if let Some(left) = left {
            let standard =
                if self.api == Api::Responses { "max_output_tokens" } else { "max_tokens" };
            let has_any = LIMIT_FIELDS.into_iter().any(|name| top.has(name));
            for name in LIMIT_FIELDS
                .into_iter()
                .filter(|&name| top.has(name) || (!has_any && name == standard))
            {
                let own = top.largest(&[name]).ok()?.filter(|_| end.is_none());
                edits.push((
                    name,
                    text(own.map_or(left, |own| own.saturating_sub(kept).max(1)).into()),
                ));
            }
        }
        if let Some(least) = top.largest(&["min_tokens"]).ok()? {
            edits.push((
                "min_tokens",
                text(least.saturating_sub(kept).min(left.unwrap_or(least)).into()),
            ));
        }
        Some(Leg {
            body: top.with(&edits).into(),
            kept,
            stops: self.stops.clone(),
            limit: self.limit,
            end,
        })
    }
}

/// The fields to replace so that the prompt ends with `prefix`, as the start of the answer.
fn prompt_with(api: Api, top: &Fields, prefix: &str) -> Option<Vec<(&'static str, Vec<u8>)>> {
    let quoted = Value::from(prefix).to_string();
    let escaped = &quoted.as_bytes()[1..quoted.len() - 1];
    let name = match api {
        Api::Chat | Api::Messages => "messages",
        Api::Completions => "prompt",
        Api::Responses => "input",
        _ => "inputs",
    };
    let node = top.get(name, &[Kind::String, Kind::Array], "").ok()??.node;
    let insert = |at: usize, text: &[u8]| [&node.raw[..at], text, &node.raw[at..]].concat();
    let append = |item: Value| insert(node.raw.len() - 1, format!(",{item}").as_bytes());
    let (mut role, mut content_end, mut last) = (&b""[..], None, None);
    json::walk(node.raw, |inner| match (inner.depth, inner.key) {
        (2, b"role") => role = inner.text(),
        (2, b"content") => {
            content_end = (inner.kind == Kind::String).then(|| inner.value().end - 1)
        }
        (1, _) => last = Some((std::mem::take(&mut role) == b"assistant", content_end.take())),
        _ => {}
    })
    .ok()?;

    let message = json!({"role": "assistant", "content": prefix});
    let item = json!({
        "type": "message", "role": "assistant", "id": "msg_0", "status": "in_progress",
        "content": [{"type": "output_text", "text": prefix, "annotations": []}],
    });
    let is_prefilled = top.value("continue_final_message") == true;
    let prompt = match (api, node.kind, last) {
        (Api::Completions | Api::Generate | Api::GenerateStream, Kind::String, _) => {
            insert(node.raw.len() - 1, escaped)
        }
        (Api::Chat, _, Some((true, Some(end)))) if is_prefilled => insert(end, escaped),
        (Api::Chat | Api::Messages, _, Some((false, _)))
            if !is_prefilled && top.value("add_generation_prompt") != false =>
        {
            append(message)
        }
        (Api::Responses, Kind::String, _) => {
            [br#"[{"role":"user","content":"#, node.raw, format!("}},{item}]").as_bytes()].concat()
        }
        (Api::Responses, _, Some((false, _))) => append(item),
        // Engines differ on whether the client's own last assistant message is open or closed.
        _ => return None,
    };
    let mut edits = vec![(name, prompt)];
    if api == Api::Chat {
        edits.push(("continue_final_message", b"true".into()));
        edits.push(("add_generation_prompt", b"false".into()));
    }
    Some(edits)
}

/// The same request, asking for a stream.
pub fn as_stream(request: &Inspection) -> Bytes {
    let flag = (request.api != Api::Generate).then(|| ("stream", b"true".to_vec()));
    request.fields.with(flag.as_slice()).into()
}
