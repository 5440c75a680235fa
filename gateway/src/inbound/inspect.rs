//! Reads from a request's body what admission needs: the model, and how large it is.

use std::borrow::Cow;

use anteroom_admission::Shape;
use smallvec::SmallVec;

use super::route::{Api, Dialect};
use crate::json::{self, Kind, Node};
use crate::rejection::Rejection;

/// Bounds the work and memory spent on an object's members. No API has a fifth as many.
const MAX_FIELDS: usize = 512;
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
const LIMIT_FIELDS: [&str; 4] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];

pub struct Inspection<'a> {
    pub fields: Fields<'a>,
    pub model: Option<Cow<'a, str>>,
    pub cache_salt: Option<Cow<'a, str>>,
    pub streamed: bool,
    pub shape: Shape,
    /// The prompt's fields as written.
    pub prompt: SmallVec<[&'a [u8]; 2]>,
    /// For a stream that reports usage only when asked.
    pub usage_switch: Option<UsageSwitch<'a>>,
}

pub struct UsageSwitch<'a> {
    /// The object that holds the switch, and the switch's name within it.
    pub object: &'static str,
    pub name: &'static str,
    pub siblings: Fields<'a>,
    pub is_on: bool,
}

/// An object's members.
#[derive(Default)]
pub struct Fields<'a> {
    /// Put before a name in an error.
    parent: &'static str,
    pub source: &'a [u8],
    pub list: Vec<Field<'a>>,
    /// The [`bit`] of each name. Most of the names that are asked for are absent.
    present: u64,
}

fn bit(name: &[u8]) -> u64 {
    1 << ((name.len() + 7 * usize::from(name.first().copied().unwrap_or(0))) % 64)
}

pub struct Field<'a> {
    pub name: Cow<'a, [u8]>,
    pub node: Node<'a>,
    content: Content,
}

/// What lies within a field.
#[derive(Clone, Copy, Default)]
struct Content {
    text_bytes: u64,
    media: u64,
    /// Numbers in lists: token ids, in a prompt.
    numbers: u64,
    /// Items of the field's own list that are not numbers: prompts, in a batch.
    items: u64,
}

impl Content {
    fn add(&mut self, node: &Node) {
        match node.kind {
            Kind::String if is_media(node) => self.media += 1,
            Kind::String => self.text_bytes += node.text().len() as u64,
            Kind::Number if node.key.is_empty() => self.numbers += 1,
            _ => {}
        }
        self.items +=
            u64::from(node.depth == 2 && node.key.is_empty() && node.kind != Kind::Number);
    }
}

/// An image or a clip, inline or by URL, whose length says nothing of its tokens.
fn is_media(node: &Node) -> bool {
    let text = node.text();
    let unbroken = || memchr::memchr(b' ', text).is_none();
    match node.key {
        b"url" | b"image_url" | b"video_url" | b"audio_url" => {
            [b"data:", b"http:", b"https", b"file:"].iter().any(|start| text.starts_with(*start))
                && unbroken()
        }
        b"data" | b"file_data" => node.depth > 1 && text.len() > 64 && unbroken(),
        _ => false,
    }
}

impl<'a> Fields<'a> {
    fn parse(parent: &'static str, source: &'a [u8]) -> Result<Self, Rejection> {
        let (mut list, mut content, mut root) = (Vec::new(), Content::default(), Kind::Null);
        json::walk(source, |node| {
            content.add(&node);
            match node.depth {
                0 => root = node.kind,
                1 if list.len() <= MAX_FIELDS => {
                    list.push(Field {
                        name: node.name(),
                        node,
                        content: std::mem::take(&mut content),
                    });
                }
                _ => {}
            }
        })
        .map_err(|error| {
            Rejection::invalid(None, format!("The body is not valid JSON: {error}."))
        })?;
        if root != Kind::Object {
            return Err(Rejection::invalid(None, "The body must be a JSON object."));
        }
        if list.len() > MAX_FIELDS {
            return Err(Rejection::invalid(
                None,
                format!("An object has over {MAX_FIELDS} fields."),
            ));
        }
        let present = list.iter().fold(0, |present, field| present | bit(&field.name));
        Ok(Self { parent, source, list, present })
    }

    #[cold]
    fn mistake(&self, name: &str, what: &str) -> Rejection {
        let path = if self.parent.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.parent)
        };
        Rejection::invalid(Some(path.clone()), format!("`{path}` {what}."))
    }

    /// Null counts as absent. A repeat is refused, since engines would read the other one.
    #[inline]
    fn get(
        &self,
        name: &str,
        kinds: &[Kind],
        wanted: &str,
    ) -> Result<Option<&Field<'a>>, Rejection> {
        if self.present & bit(name.as_bytes()) == 0 {
            Ok(None)
        } else {
            self.find(name, kinds, wanted)
        }
    }

    #[inline(never)]
    fn find(
        &self,
        name: &str,
        kinds: &[Kind],
        wanted: &str,
    ) -> Result<Option<&Field<'a>>, Rejection> {
        let mut matches = self.list.iter().filter(|field| field.name == name.as_bytes());
        match (matches.next(), matches.next()) {
            (_, Some(_)) => Err(self.mistake(name, "is given twice")),
            (Some(field), _) if kinds.contains(&field.node.kind) => Ok(Some(field)),
            (Some(field), _) if field.node.kind != Kind::Null => Err(self.mistake(name, wanted)),
            _ => Ok(None),
        }
    }

    fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>, Rejection> {
        let field = self.get(name, &[Kind::String], "must be a string")?;
        Ok(field.map(|field| match json::unescape(field.node.text()) {
            Cow::Borrowed(text) => String::from_utf8_lossy(text),
            Cow::Owned(text) => String::from_utf8_lossy(&text).into_owned().into(),
        }))
    }

    fn flag(&self, name: &str) -> Result<bool, Rejection> {
        let field = self.get(name, &[Kind::Bool], "must be true or false")?;
        Ok(field.is_some_and(|field| field.node.raw == b"true"))
    }

    fn object(&self, name: &'static str) -> Result<Self, Rejection> {
        let field = self.get(name, &[Kind::Object], "must be an object")?;
        field.map_or(Ok(Self::default()), |field| Self::parse(name, field.node.raw))
    }

    /// The largest of these fields. A negative one, which means "no limit", makes it absent.
    fn largest(&self, names: &[&str]) -> Result<Option<u64>, Rejection> {
        const WANTED: &str = "must be a whole number";
        let (mut largest, mut unlimited) = (None, false);
        for name in names {
            let Some(field) = self.get(name, &[Kind::Number], WANTED)? else { continue };
            let number =
                serde_json::from_slice::<f64>(field.node.raw).ok().filter(|n| n.fract() == 0.0);
            let number = number.ok_or_else(|| self.mistake(name, WANTED))?;
            unlimited |= number < 0.0;
            largest = largest.max(Some(u64::from(number as u32)));
        }
        Ok(largest.filter(|_| !unlimited))
    }
}

pub fn inspect(api: Api, body: &[u8]) -> Result<Inspection<'_>, Rejection> {
    if let Err(error) = simdutf8::compat::from_utf8(body) {
        let at = error.valid_up_to();
        return Err(Rejection::invalid(None, format!("The body is not UTF-8 at byte {at}.")));
    }
    let fields = Fields::parse("", body)?;
    let (mut shape, mut prompt, mut prompts) = (Shape::default(), SmallVec::new(), 1);
    for name in PROMPT_FIELDS {
        let (kinds, wanted): (&[Kind], _) = match name {
            "messages" | "tools" | "functions" => (&[Kind::Array], "must be a list"),
            _ => (&[Kind::String, Kind::Array, Kind::Object], "must be a string or a list"),
        };
        let Some(Field { node, content, .. }) = fields.get(name, kinds, wanted)? else { continue };
        prompt.push(node.raw);
        match name {
            // Templates print these as JSON, names and all.
            "tools" | "functions" => shape.text_bytes += node.raw.len() as u64,
            "inputs" => add_markdown(&mut shape, node.raw),
            _ => {
                shape.text_bytes += content.text_bytes;
                shape.token_ids += content.numbers;
                shape.media += content.media;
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
        shape.output_limit = limit;
        shape.sequences = prompts.saturating_mul(copies.unwrap_or(1)).clamp(1, MAX_SEQUENCES);
    }
    let usage_switch = switch.map(|(object, name, siblings)| {
        siblings.flag(name).map(|is_on| UsageSwitch { object, name, siblings, is_on })
    });
    Ok(Inspection {
        model: fields.text("model")?.filter(|model| !model.is_empty()),
        cache_salt: fields.text("cache_salt")?,
        streamed,
        shape,
        prompt,
        usage_switch: usage_switch.transpose()?,
        fields,
    })
}

/// TGI takes images inside the text, as `![](data:image/png;base64,...)`.
fn add_markdown(shape: &mut Shape, mut text: &[u8]) {
    while let Some(at) = memchr::memmem::find(text, b"![](data:") {
        let Some(end) = memchr::memchr2(b')', b' ', &text[at..]) else { break };
        shape.text_bytes += at as u64;
        shape.media += 1;
        text = &text[at + end..];
    }
    shape.text_bytes += text.len() as u64;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(api: Api, body: &str) -> Shape {
        inspect(api, body.as_bytes()).ok().unwrap().shape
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
            let found = shape(api, &body);
            assert!(found.media == 1 && found.text_bytes < 20, "{found:?}");
        }
    }

    #[test]
    fn output_counts_every_prompt_every_copy_and_the_largest_limit() {
        let found = shape(
            Api::Completions,
            r#"{"prompt":[[1,2],[3]],"n":3,"max_tokens":5,"n_predict":900.0}"#,
        );
        assert_eq!((found.token_ids, found.sequences, found.output_limit), (3, 6, Some(900)));
        assert_eq!(shape(Api::Completions, r#"{"prompt":[1,2,3]}"#).sequences, 1);
        assert_eq!(shape(Api::Chat, r#"{"max_tokens":5,"n_predict":-1}"#).output_limit, None);
        assert_eq!(
            shape(Api::Embeddings, r#"{"input":["ab","cd"]}"#),
            Shape { text_bytes: 4, ..Shape::default() }
        );
    }
}
