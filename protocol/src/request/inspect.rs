//! Reads from a request's body what admission needs: the model, and how large it is.

use std::borrow::Cow;

use super::content::MAX_MEDIA_IDS;
use super::fields::Fields;
use super::{prompt, steering};
use crate::{Api, InvalidRequest};

/// The most sequences that one request counts as; vLLM allows no more.
const MAX_SEQUENCES: u64 = 16_384;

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
    /// Never [`Api::Compat`]: the body says which of TGI's two APIs that stands for.
    pub api: Api,
    pub(crate) is_compat: bool,
    pub(crate) fields: Fields<'a>,
    pub model: Option<Cow<'a, str>>,
    /// The LoRA adapter that a request to TGI's own routes picks.
    pub adapter: Option<Cow<'a, str>>,
    pub cache_salt: Option<Cow<'a, str>>,
    pub previous_response_id: Option<Cow<'a, str>>,
    /// The sequences that each prompt gets.
    pub copies: u64,
    pub streamed: bool,
    pub size: RequestSize,
    /// As [`prompt::find`] gives it.
    pub(super) prompt: Vec<(usize, usize)>,
    /// Present for a stream that reports usage only when asked.
    pub(crate) usage_switch: Option<UsageSwitch<'a>>,
}

impl Inspection<'_> {
    pub fn has_tools(&self) -> bool {
        self.fields.has("tools") || self.fields.has("functions")
    }

    /// Whether the engine may keep the reply, for a later request to name.
    pub fn is_stored(&self) -> bool {
        self.api == Api::Responses && self.fields.value("store") != false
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
    steering::check(&fields)?;
    if fields.contents.has_too_many_ids {
        let message = format!("The body has over {MAX_MEDIA_IDS} `uuid` fields.");
        return Err(InvalidRequest::new(None, message));
    }
    let is_compat = api == Api::Compat;
    let api = match api {
        Api::Compat if fields.flag("stream")? => Api::GenerateStream,
        Api::Compat => Api::Generate,
        api => api,
    };
    let prompt = prompt::find(&fields)?;
    let mut size = prompt::measure(api, &fields, &prompt);
    let listed = fields.list.iter().find(|field| *field.name == *b"prompt");
    let prompts =
        listed.filter(|_| api == Api::Completions).map_or(1, |it| it.content.items.max(1));

    let mut limit = fields.largest(&LIMIT_FIELDS)?;
    let mut copies = fields.largest(&["n", "n_cmpl"])?;
    let streamed = api == Api::GenerateStream
        || (fields.flag("stream")? && api.generates() && api != Api::Generate);
    let (mut switch, mut adapter) = (None, None);
    if matches!(api, Api::Generate | Api::GenerateStream) {
        // SGLang has a route of the same name, whose batches and limits would go uncounted.
        fields.get(
            "text",
            &[],
            "belongs to SGLang's own API, which is not served; use /v1/completions",
        )?;
        let parameters = fields.object("parameters")?;
        (limit, copies) =
            (parameters.largest(&["max_new_tokens"])?, parameters.largest(&["best_of"])?);
        adapter = parameters.text("adapter_id")?.filter(|adapter| !adapter.is_empty());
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
        is_compat,
        adapter,
        // SGLang's own name for it.
        cache_salt: fields.text("cache_salt")?.or(fields.text("extra_key").ok().flatten()),
        previous_response_id: match api {
            Api::Responses => fields.text("previous_response_id")?,
            _ => None,
        },
        copies: copies.unwrap_or(1).clamp(1, MAX_SEQUENCES),
        streamed,
        size,
        prompt,
        usage_switch: usage_switch.transpose()?,
        fields,
    })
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
    fn text_counts_wherever_the_engine_would_print_it() {
        let text = "я".repeat(5000);
        let places = [
            r#""chat_template_kwargs":{"a":"TEXT"}"#,
            r#""chat_template_kwargs":{"TEXT":1}"#,
            r#""chat_template":"TEXT""#,
            r#""tool_prompt":"TEXT""#,
            r#""documents":[{"TEXT":""}]"#,
            r#""previous_input_messages":[{"content":"TEXT"}]"#,
            r#""messages":[{"content":[{"type":"tool_use","input":{"data":"TEXT"}}]}]"#,
            r#""messages":[{"content":[{"type":"tool_use","input":{"TEXT":null}}]}]"#,
            r#""messages":[{"content":[{"source":{"data":"TEXT","type":"text"}}]}]"#,
            r#""messages":[{"content":[{"input":{"url":"https://TEXT"}}]}]"#,
        ];
        for (place, text) in
            places.iter().flat_map(|it| [(it, text.clone()), (it, "\\u044f".repeat(5000))])
        {
            let found = size(Api::Chat, &format!("{{{}}}", place.replace("TEXT", &text)));
            assert!(
                (10_000..10_100).contains(&found.text_bytes) && found.media == 0,
                "{place}: {found:?}"
            );
        }
        assert_eq!(size(Api::Pooling, r#"{"text_1":"abc","text_2":["d","e"]}"#).text_bytes, 8);
    }

    #[test]
    fn a_prompt_and_its_conversation_are_known_however_they_are_written() {
        let plain =
            r#"{"messages":[{"role":"system","content":"s"},{"role":"user","content":"я"}]}"#;
        let other = r#"{"messages": [{"content": "s", "role": "system"}, {"role": "user", "content":
            [{"type": "text", "text": "\u044f", "cache_control": {"type": "ephemeral"}}]}]}"#;
        let later = plain.replace(
            "]}",
            r#",{"role":"assistant","content":"a"},{"role":"user","content":"b"}]}"#,
        );
        let [plain, other, later] =
            [plain, other, &later].map(|it| inspect(Api::Chat, it.as_bytes()).ok().unwrap());
        assert_eq!(plain.prompt_text(), other.prompt_text());
        assert_eq!([plain, other, later].map(|it| it.conversation()), ["я".as_bytes(); 3]);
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
