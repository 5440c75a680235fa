//! The fields that become a request's prompt: their size, and the text that identifies them.

use super::fields::{Field, Fields};
use super::{Inspection, RequestSize};
use crate::json::{self, Kind};
use crate::{Api, InvalidRequest};

/// How a field reaches the model.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Text,
    /// A template prints it as JSON, names and all.
    Printed,
    /// It is paired with each of the documents.
    Query,
    Documents,
}

/// In the order that chat templates put them.
const FIELDS: [(&str, Use); 30] = [
    ("chat_template", Use::Text),
    ("chat_template_kwargs", Use::Printed),
    ("tools", Use::Printed),
    ("functions", Use::Printed),
    ("tool_prompt", Use::Text),
    ("guideline", Use::Text),
    ("response_format", Use::Printed),
    ("reasoning_effort", Use::Text),
    ("system", Use::Text),
    ("instructions", Use::Text),
    ("instruction", Use::Query),
    ("query", Use::Query),
    ("queries", Use::Query),
    ("text_1", Use::Query),
    ("data_1", Use::Query),
    ("previous_input_messages", Use::Text),
    ("messages", Use::Text),
    ("prompt", Use::Text),
    ("input", Use::Text),
    ("inputs", Use::Text),
    ("content", Use::Text),
    ("data", Use::Text),
    ("tokens", Use::Text),
    ("ids", Use::Text),
    ("documents", Use::Documents),
    ("texts", Use::Documents),
    ("items", Use::Documents),
    ("text_2", Use::Documents),
    ("data_2", Use::Documents),
    ("suffix", Use::Text),
];

/// The indexes of the prompt's fields, in the order of [`FIELDS`].
pub fn find(fields: &Fields) -> Result<Vec<(usize, usize)>, InvalidRequest> {
    let place = |field: &Field| FIELDS.iter().position(|(name, _)| field.name == name.as_bytes());
    let places = fields.list.iter().enumerate().filter_map(|(at, field)| Some((place(field)?, at)));
    let mut found: Vec<_> = places.collect();
    found.sort_unstable();
    for &(place, _) in &found {
        let (kinds, wanted): (&[Kind], _) = match FIELDS[place].0 {
            "messages" | "tools" | "functions" => (&[Kind::Array], "must be a list"),
            "reasoning_effort" => (&[Kind::String, Kind::Number], "must be a string"),
            _ => (&[Kind::String, Kind::Array, Kind::Object], "must be a string or a list"),
        };
        fields.get(FIELDS[place].0, kinds, wanted)?;
    }
    found.retain(|&(_, at)| fields.list[at].node.kind != Kind::Null);
    Ok(found)
}

/// The size of the prompt whose fields [`find`] has `found`.
pub fn measure(api: Api, fields: &Fields, found: &[(usize, usize)]) -> RequestSize {
    let uses = || found.iter().map(|&(place, at)| (FIELDS[place].1, &fields.list[at]));
    let documents = uses().filter(|it| it.0 == Use::Documents).map(|it| it.1.content.items);
    let (documents, mut size) = (documents.max().unwrap_or(1).max(1), RequestSize::default());
    for (usage, Field { name, node, content }) in uses() {
        let times = if usage == Use::Query && content.items <= 1 { documents } else { 1 };
        let (images, image_bytes) =
            if **name == *b"inputs" { markdown_images(node.raw) } else { (0, 0) };
        if usage == Use::Printed || (usage == Use::Documents && api.generates()) {
            size.text_bytes += content.printed_bytes;
        } else {
            size.text_bytes += times * content.text_bytes.saturating_sub(image_bytes);
            size.token_ids += times * content.numbers;
            size.media += times * (content.media + images);
        }
    }
    size
}

/// TGI takes images inside the text, as `![](data:image/png;base64,...)`. Returns their number and bytes.
fn markdown_images(mut text: &[u8]) -> (u64, u64) {
    let (mut images, mut bytes) = (0, 0);
    while let Some(at) = memchr::memmem::find(text, b"![](data:") {
        let Some(length) = memchr::memchr2(b')', b' ', &text[at..]) else { break };
        if text[at + length] == b')' {
            (images, bytes) = (images + 1, bytes + length as u64);
        }
        text = &text[at + length..];
    }
    (images, bytes)
}

impl Inspection<'_> {
    pub(crate) fn prompt_fields(&self) -> impl Iterator<Item = &Field<'_>> {
        self.prompt.iter().map(|&(_, at)| &self.fields.list[at])
    }

    /// The prompt's text, in pieces that are the same however the JSON was written.
    pub fn prompt_text(&self) -> Vec<&[u8]> {
        let mut pieces = Vec::new();
        for Field { node, content, .. } in self.prompt_fields() {
            match &self.fields.contents.texts[content.texts.clone()] {
                [] if content.numbers > 0 => pieces.push(node.raw),
                texts => pieces.extend(texts.iter().map(|text| &**text)),
            }
        }
        pieces
    }

    /// Text that stays the same through a conversation, and differs between most conversations: the id that
    /// the client gave it, or else its first user message. A request that has no messages stands alone.
    pub fn conversation(&self) -> Vec<u8> {
        let given = |name| self.fields.last(name).filter(|node| node.kind == Kind::String);
        if let Some(id) = given("prompt_cache_key") {
            return id.canonical_text().into_owned();
        }
        let mut opening =
            given("user").map_or(Vec::new(), |user| user.canonical_text().into_owned());
        let messages = self.fields.last("messages").or(self.fields.last("input"));
        let (mut text, mut is_user, mut is_found) = (Vec::new(), false, false);
        let _ = json::walk(messages.map_or(&[], |node| node.raw), |node| {
            match (node.depth, node.key) {
                _ if is_found => {}
                (1, _) if is_user => is_found = true,
                (1, _) => text.clear(),
                (2, b"role") => is_user = node.text() == b"user",
                (_, b"content" | b"text") => text.extend_from_slice(&node.canonical_text()),
                _ => {}
            }
        });
        opening.extend(if is_found { text } else { self.prompt_text().concat() });
        opening
    }
}
