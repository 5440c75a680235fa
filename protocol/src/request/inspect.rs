//! Reads from a request's body what admission needs: the model, and how large it is.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::fields::{Field, Fields};
use crate::json::Kind;
use crate::{Api, Dialect, InvalidRequest};

/// The most sequences that one request counts as; vLLM allows no more.
const MAX_SEQUENCES: u64 = 16_384;

/// Fields that become prompt, in the order that chat templates put them.
const PROMPT_FIELDS: [&str; 12] = [
    "tools",
    "functions",
    "system",
    "instructions",
    "query",
    "messages",
    "prompt",
    "input",
    "inputs",
    "documents",
    "texts",
    "suffix",
];
/// Engines differ on which of these wins, so the largest is assumed.
pub const LIMIT_FIELDS: [&str; 4] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];

/// What a request's body shows of the work that it asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestSize {
    /// Bytes of prompt text.
    pub text_bytes: u64,
    /// Prompt tokens given as ids.
    pub token_ids: u64,
    /// Images and clips.
    pub media: u64,
    /// The limit on each sequence's output.
    pub output_limit: Option<u64>,
    /// Prompts times `n`; 0 where nothing is generated.
    pub sequences: u64,
}

pub struct Inspection<'a> {
    pub(crate) api: Api,
    pub(crate) fields: Fields<'a>,
    pub model: Option<Cow<'a, str>>,
    pub cache_salt: Option<Cow<'a, str>>,
    pub streamed: bool,
    pub size: RequestSize,
    /// The prompt's fields as written.
    pub prompt: SmallVec<[&'a [u8]; 2]>,
    /// Present for a stream that reports usage only when asked.
    pub(crate) usage_switch: Option<UsageSwitch<'a>>,
}

impl Inspection<'_> {
    pub fn has_tools(&self) -> bool {
        self.fields.has("tools") || self.fields.has("functions")
    }

    /// Whether the rewritten request asks for usage that the client did not ask for.
    pub fn adds_usage(&self) -> bool {
        self.usage_switch.as_ref().is_some_and(|switch| !switch.is_on)
    }
}

/// The flag that makes a stream report its usage.
pub struct UsageSwitch<'a> {
    /// The object that holds the switch, and the switch's name within it.
    pub object: &'static str,
    pub name: &'static str,
    pub siblings: Fields<'a>,
    pub is_on: bool,
}

pub fn inspect(api: Api, body: &[u8]) -> Result<Inspection<'_>, InvalidRequest> {
    if let Err(error) = simdutf8::compat::from_utf8(body) {
        let at = error.valid_up_to();
        return Err(InvalidRequest::new(None, format!("The body is not UTF-8 at byte {at}.")));
    }
    let fields = Fields::parse("", body)?;
    let (mut size, mut prompt, mut prompts) = (RequestSize::default(), SmallVec::new(), 1);
    for name in PROMPT_FIELDS {
        let (kinds, wanted): (&[Kind], _) = match name {
            "messages" | "tools" | "functions" => (&[Kind::Array], "must be a list"),
            _ => (&[Kind::String, Kind::Array, Kind::Object], "must be a string or a list"),
        };
        let Some(Field { node, content, .. }) = fields.get(name, kinds, wanted)? else { continue };
        prompt.push(node.raw);
        match name {
            // Templates print these as JSON, names and all.
            "tools" | "functions" => size.text_bytes += node.raw.len() as u64,
            "inputs" => add_markdown(&mut size, node.raw),
            _ => {
                size.text_bytes += content.text_bytes;
                size.token_ids += content.numbers;
                size.media += content.media;
            }
        }
        if name == "prompt" && api == Api::Completions {
            prompts = content.items.max(1);
        }
    }

    let mut limit = fields.largest(&LIMIT_FIELDS)?;
    let mut copies = fields.largest(&["n", "n_cmpl"])?;
    let streamed = api == Api::GenerateStream
        || (fields.flag("stream")? && api.generates() && api != Api::Generate);
    let mut switch = None;
    if api.dialect() == Dialect::Tgi {
        // SGLang has a route of the same name, whose batches and limits would go uncounted.
        fields.get(
            "text",
            &[],
            "belongs to SGLang's own API, which is not served; use /v1/completions",
        )?;
        let parameters = fields.object("parameters")?;
        (limit, copies) =
            (parameters.largest(&["max_new_tokens"])?, parameters.largest(&["best_of"])?);
        switch = (api == Api::GenerateStream).then_some(("parameters", "details", parameters));
    } else if matches!(api, Api::Chat | Api::Completions) {
        let options = fields.object("stream_options")?;
        switch = streamed.then_some(("stream_options", "include_usage", options));
    }
    if api.generates() {
        size.output_limit = limit;
        size.sequences = prompts.saturating_mul(copies.unwrap_or(1)).clamp(1, MAX_SEQUENCES);
    }
    let usage_switch = switch.map(|(object, name, siblings)| {
        siblings.flag(name).map(|is_on| UsageSwitch { object, name, siblings, is_on })
    });
    Ok(Inspection {
        api,
        model: fields.text("model")?.filter(|model| !model.is_empty()),
        cache_salt: fields.text("cache_salt")?,
        streamed,
        size,
        prompt,
        usage_switch: usage_switch.transpose()?,
        fields,
    })
}

/// TGI takes images inside the text, as `![](data:image/png;base64,...)`.
fn add_markdown(size: &mut RequestSize, mut text: &[u8]) {
    while let Some(at) = memchr::memmem::find(text, b"![](data:") {
        let Some(end) = memchr::memchr2(b')', b' ', &text[at..]) else { break };
        size.text_bytes += at as u64;
        size.media += 1;
        text = &text[at + end..];
    }
    size.text_bytes += text.len() as u64;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(api: Api, body: &str) -> RequestSize {
        inspect(api, body.as_bytes()).ok().unwrap().size
    }

    #[test]
    fn an_image_is_not_its_base64_length() {
        let image = "A".repeat(100_000);
        let bodies = [
            (
                Api::Chat,
                format!(
                    r#"{{"messages":[{{"content":[{{"image_url":{{"url":"data:image/png;base64,{image}"}}}}]}}]}}"#
                ),
            ),
            (
                Api::Messages,
                format!(r#"{{"messages":[{{"content":[{{"source":{{"data":"{image}"}}}}]}}]}}"#),
            ),
            (
                Api::Generate,
                format!(r#"{{"inputs":"see ![](data:image/png;base64,{image}) here"}}"#),
            ),
        ];
        for (api, body) in bodies {
            let found = size(api, &body);
            assert!(found.media == 1 && found.text_bytes < 20, "{found:?}");
        }
    }

    #[test]
    fn output_counts_every_prompt_every_copy_and_the_largest_limit() {
        let found = size(
            Api::Completions,
            r#"{"prompt":[[1,2],[3]],"n":3,"max_tokens":5,"n_predict":900.0}"#,
        );
        assert_eq!((found.token_ids, found.sequences, found.output_limit), (3, 6, Some(900)));
        assert_eq!(size(Api::Completions, r#"{"prompt":[1,2,3]}"#).sequences, 1);
        assert_eq!(size(Api::Chat, r#"{"max_tokens":5,"n_predict":-1}"#).output_limit, None);
        assert_eq!(
            size(Api::Embeddings, r#"{"input":["ab","cd"]}"#),
            RequestSize { text_bytes: 4, ..RequestSize::default() }
        );
    }
}
