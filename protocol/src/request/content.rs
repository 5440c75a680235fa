//! Measures what is nested in a request's fields as an engine will see it, during the one walk over the body.

use std::borrow::Cow;
use std::ops::Range;

use crate::json::{Kind, Node};

/// Strings after this many are measured, but are no part of the prompt's hash.
const MAX_TEXTS: usize = 16_384;
pub const MAX_MEDIA_IDS: usize = 4096;
/// Fields of a message's parts are at depth 5. Anything deeper is the client's own JSON, such as a tool's input,
/// which templates print with its names.
const CLIENT_JSON_DEPTH: usize = 6;
/// Quotes, colon and comma.
const PUNCTUATION_BYTES: u64 = 4;

/// Totals over everything nested in a field.
#[derive(Clone, Default)]
pub struct Content {
    pub text_bytes: u64,
    /// Its size if a template prints it as JSON.
    pub printed_bytes: u64,
    pub media: u64,
    /// Numbers inside lists. In a prompt these are token ids.
    pub numbers: u64,
    /// Items of the field's own list that are not numbers. In `prompt` each is a separate prompt.
    pub items: u64,
    /// Its places in [`Contents::texts`] and [`Contents::media_ids`].
    pub texts: Range<usize>,
    pub media_ids: Range<usize>,
}

#[derive(Default)]
pub struct Contents<'a> {
    /// The strings that make two prompts the same to an engine.
    pub texts: Vec<Cow<'a, [u8]>>,
    /// The `uuid` of message parts, under which vLLM caches media for anyone who names it.
    pub media_ids: Vec<Node<'a>>,
    current: Content,
    /// Every `uuid` that may turn out to be a part's.
    uuids: Vec<Node<'a>>,
    pub has_too_many_ids: bool,
    /// Where each of the field's first media starts, and its size.
    media: Vec<(usize, u64)>,
    /// The depth and the size of the latest string that is media if its object is a medium's.
    inline: Option<(usize, u64)>,
    /// The depth of the latest `"type": "text"`, while its object is open.
    plain_text_at: Option<usize>,
}

impl<'a> Contents<'a> {
    /// Takes each value of the body in the order of the walk.
    pub fn add(&mut self, node: &Node<'a>) {
        let (name, content) = (node.name(), &mut self.current);
        let size = match node.kind {
            Kind::String => node.text_bytes(),
            Kind::Object | Kind::Array => 0,
            _ => node.raw.len(),
        } as u64;
        content.printed_bytes += name.len() as u64 + size + PUNCTUATION_BYTES;
        content.items += u64::from(node.depth == 2 && name.is_empty() && node.kind != Kind::Number);
        content.numbers += u64::from(node.kind == Kind::Number && name.is_empty());
        if node.depth >= CLIENT_JSON_DEPTH && !name.is_empty() {
            content.text_bytes +=
                name.len() as u64 + if node.kind == Kind::String { 0 } else { size };
        }
        if *name == *b"uuid" && node.kind != Kind::Null && node.depth <= CLIENT_JSON_DEPTH {
            self.has_too_many_ids |= self.uuids.len() + self.media_ids.len() >= MAX_MEDIA_IDS;
            self.uuids.extend((!self.has_too_many_ids).then_some(*node));
        }
        match node.kind {
            Kind::String => self.add_string(node, &name, size),
            Kind::Object => self.end_object(node, &name),
            Kind::Array if matches!(&*name, b"content" | b"output") => {
                let within =
                    self.uuids.partition_point(|id| id.member().start < node.value().start);
                let of_parts = self.uuids.drain(within..).filter(|id| id.depth == node.depth + 2);
                self.media_ids.extend(of_parts);
            }
            _ => {}
        }
    }

    fn add_string(&mut self, node: &Node<'a>, name: &[u8], size: u64) {
        let text = node.text();
        let is_unbroken = || memchr::memchr(b' ', text).is_none();
        let is_url =
            || [b"data:", b"http:", b"https", b"file:"].iter().any(|it| text.starts_with(*it));
        match name {
            b"image_url" | b"video_url" | b"audio_url" | b"file_data" | b"file_url"
                if node.depth >= 3 && (is_url() || name == b"file_data") && is_unbroken() =>
            {
                self.add_medium(node, size);
                return self.hash(node);
            }
            b"url" if is_url() && is_unbroken() => self.inline = Some((node.depth, size)),
            b"data" if is_unbroken() => self.inline = Some((node.depth, size)),
            b"type" if text == b"text" => self.plain_text_at = Some(node.depth),
            _ => {}
        }
        self.current.text_bytes += size;
        // Clients move cache markers, and change a string into a list of parts, from one turn to the next.
        // vLLM drops Claude Code's attribution, which may differ in every request.
        if !matches!(name, b"type" | b"role" | b"ttl") && !text.starts_with(b"x-anthropic-billing")
        {
            self.hash(node);
        }
    }

    fn hash(&mut self, node: &Node<'a>) {
        if self.texts.len() < MAX_TEXTS && !node.text().is_empty() {
            self.texts.push(node.canonical_text());
        }
    }

    /// The length of an image or a clip says nothing of its tokens, so it is taken out of the text.
    fn end_object(&mut self, node: &Node, name: &[u8]) {
        let depth = node.depth;
        let inline = self.inline.take_if(|(at, _)| *at > depth).filter(|(at, _)| *at == depth + 1);
        let is_text = self.plain_text_at.take_if(|at| *at > depth).is_some();
        let is_medium = matches!(
            name,
            b"image_url"
                | b"video_url"
                | b"audio_url"
                | b"input_audio"
                | b"input_video"
                | b"source"
        );
        if let Some((_, size)) = inline.filter(|_| is_medium && !is_text && depth >= 3) {
            self.current.text_bytes -= size;
            self.add_medium(node, size);
        }
        // A template prints a tool's arguments as text, whatever their fields are called.
        if matches!(name, b"input" | b"arguments") {
            let within = self.media.partition_point(|(start, _)| *start < node.value().start);
            for (_, size) in self.media.drain(within..) {
                (self.current.text_bytes, self.current.media) =
                    (self.current.text_bytes + size, self.current.media - 1);
            }
        }
    }

    fn add_medium(&mut self, node: &Node, size: u64) {
        self.current.media += 1;
        self.media.extend((self.media.len() < MAX_TEXTS).then_some((node.member().start, size)));
    }

    /// The totals of the top-level field that has just ended.
    pub fn end_field(&mut self) -> Content {
        let (texts, ids) = (self.texts.len(), self.media_ids.len());
        let next = Content { texts: texts..texts, media_ids: ids..ids, ..Content::default() };
        let mut content = std::mem::replace(&mut self.current, next);
        (content.texts.end, content.media_ids.end, self.inline) = (texts, ids, None);
        self.uuids.clear();
        self.media.clear();
        content
    }
}
