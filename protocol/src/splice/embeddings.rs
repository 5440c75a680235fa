//! Sends a long list of embeddings inputs in parts, and joins the replies. Between parts the engine is
//! free for other work.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::json::{self, Kind};
use crate::{Api, Usage, inspect};

/// About 2,000 tokens: enough to keep a GPU efficient, and a few tens of milliseconds of its time.
const PART_BYTES: usize = 8 << 10;

type Object<'a> = BTreeMap<String, &'a RawValue>;

pub struct EmbeddingParts {
    /// The request up to the first input, and its whole `input` list.
    head: Bytes,
    list: Bytes,
    /// Each part's place in that list, and its number of inputs.
    parts: Vec<(Range<usize>, usize)>,
    done: usize,
    /// The reply so far, open inside its `data` list.
    reply: Vec<u8>,
    embeddings: usize,
    prompt_tokens: u64,
}

impl EmbeddingParts {
    /// `None` unless the request is a list of inputs that is worth dividing.
    pub fn of(body: &Bytes) -> Option<Self> {
        let fields = inspect(Api::Embeddings, body).ok()?.fields;
        let format = fields.value("encoding_format");
        let is_json = format.is_null() || format == "float" || format == "base64";
        let list = fields.get("input", &[Kind::Array], "").ok()??.node.raw;
        let (mut parts, mut is_batch) = (Vec::<(Range<usize>, usize)>::new(), true);
        json::walk(list, |node| match (node.depth, parts.last_mut()) {
            (1, _) if !matches!(node.kind, Kind::String | Kind::Array) => is_batch = false,
            (1, Some((part, inputs))) if node.value().end - part.start <= PART_BYTES => {
                (part.end, *inputs) = (node.value().end, *inputs + 1);
            }
            (1, _) => parts.push((node.value(), 1)),
            _ => {}
        })
        .ok()?;
        // Every part repeats the other fields, so they must be small.
        let is_divided =
            is_json && is_batch && parts.len() > 1 && body.len() - list.len() <= PART_BYTES;
        is_divided.then(|| {
            let mut head = fields.with(&[("input", b"[".into())]);
            head.pop();
            let (head, list) = (head.into(), body.slice_ref(list));
            Self { head, list, parts, done: 0, reply: Vec::new(), embeddings: 0, prompt_tokens: 0 }
        })
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    /// The request for the next part, in pieces; `None` when all are done.
    pub fn next_request(&self) -> Option<Vec<Bytes>> {
        let (part, _) = self.parts.get(self.done)?;
        Some(vec![self.head.clone(), self.list.slice(part.clone()), Bytes::from_static(b"]}")])
    }

    pub fn is_done(&self) -> bool {
        self.done == self.parts.len()
    }

    /// Takes the reply to the next part. Returns `None` if it lacks an embedding for each input.
    pub fn push(&mut self, reply: &[u8]) -> Option<()> {
        #[derive(Deserialize)]
        struct Counts {
            prompt_tokens: u32,
        }
        let mut fields: Object = serde_json::from_slice(reply).ok()?;
        let data: Vec<Object> = serde_json::from_str(fields.remove("data")?.get()).ok()?;
        let inputs = self.parts.get(self.done)?.1;
        let mut joined = Vec::new();
        for mut item in (data.len() == inputs).then_some(data)? {
            let index = item
                .remove("index")?
                .get()
                .parse::<usize>()
                .ok()
                .filter(|&index| index < inputs)?;
            joined.push(format!(r#"{{"index":{}{}}}"#, self.embeddings + index, members(&item)));
        }
        let counts = fields
            .remove("usage")
            .and_then(|usage| serde_json::from_str::<Counts>(usage.get()).ok());
        self.prompt_tokens += counts.map_or(0, |counts| u64::from(counts.prompt_tokens));
        self.reply.extend_from_slice(if self.done == 0 { br#"{"data":["# } else { b"," });
        self.reply.extend_from_slice(joined.join(",").as_bytes());
        (self.done, self.embeddings) = (self.done + 1, self.embeddings + inputs);
        if self.is_done() {
            let (tokens, rest) = (self.prompt_tokens, members(&fields));
            let end = format!(
                r#"],"usage":{{"prompt_tokens":{tokens},"total_tokens":{tokens}}}{rest}}}"#
            );
            self.reply.extend_from_slice(end.as_bytes());
        }
        Some(())
    }

    /// Of the parts that are done, if the engine counted.
    pub fn usage(&self) -> Option<Usage> {
        (self.prompt_tokens > 0).then_some(Usage { prompt: self.prompt_tokens, ..Usage::default() })
    }

    /// The reply's bytes since the last call. They are whole once all parts are done.
    pub fn take_reply(&mut self) -> Bytes {
        std::mem::take(&mut self.reply).into()
    }
}

/// Each as `,"name":value`.
fn members(object: &Object) -> String {
    object
        .iter()
        .map(|(name, value)| format!(",{}:{value}", serde_json::Value::from(name.as_str())))
        .collect()
}
