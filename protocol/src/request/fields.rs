//! The top-level fields of a JSON object, with typed access that names the field in its errors.

use std::borrow::Cow;

use serde_json::Value;

use super::content::{Content, Contents};
use crate::InvalidRequest;
use crate::json::{self, Kind, Node};

/// Bounds the work and memory spent on an object's members. No API has a fifth as many.
const MAX_FIELDS: usize = 512;
const MAX_PARSED: usize = 16 << 10;

/// An object's members.
#[derive(Default)]
pub struct Fields<'a> {
    /// The object's own name, for errors; empty for the body itself.
    parent: &'static str,
    pub source: &'a [u8],
    pub list: Vec<Field<'a>>,
    pub contents: Contents<'a>,
}

pub struct Field<'a> {
    pub name: Cow<'a, [u8]>,
    pub node: Node<'a>,
    pub content: Content,
}

impl<'a> Fields<'a> {
    pub fn parse(parent: &'static str, source: &'a [u8]) -> Result<Self, InvalidRequest> {
        let (mut list, mut contents, mut root) = (Vec::new(), Contents::default(), Kind::Null);
        json::walk(source, |node| {
            contents.add(&node);
            match node.depth {
                0 => root = node.kind,
                1 if list.len() <= MAX_FIELDS => {
                    list.push(Field { name: node.name(), node, content: contents.end_field() });
                }
                _ => {}
            }
        })
        .map_err(|error| {
            InvalidRequest::new(None, format!("The body is not valid JSON: {error}."))
        })?;
        if root != Kind::Object {
            return Err(InvalidRequest::new(None, "The body must be a JSON object."));
        }
        if list.len() > MAX_FIELDS {
            return Err(InvalidRequest::new(
                None,
                format!("An object has over {MAX_FIELDS} fields."),
            ));
        }
        Ok(Self { parent, source, list, contents })
    }

    #[cold]
    pub fn invalid(&self, name: &str, what: &str) -> InvalidRequest {
        let path = if self.parent.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.parent)
        };
        InvalidRequest::new(Some(path.clone()), format!("`{path}` {what}."))
    }

    /// The field `name`, which must be of one of `kinds`; `wanted` says so in the error. Null counts
    /// as absent. A repeated field is refused, since an engine might read the other copy.
    pub fn get(
        &self,
        name: &str,
        kinds: &[Kind],
        wanted: &str,
    ) -> Result<Option<&Field<'a>>, InvalidRequest> {
        let mut matches = self.list.iter().filter(|field| field.name == name.as_bytes());
        match (matches.next(), matches.next()) {
            (_, Some(_)) => Err(self.invalid(name, "is given twice")),
            (Some(field), _) if kinds.contains(&field.node.kind) => Ok(Some(field)),
            (Some(field), _) if field.node.kind != Kind::Null => Err(self.invalid(name, wanted)),
            _ => Ok(None),
        }
    }

    pub fn text(&self, name: &str) -> Result<Option<Cow<'a, str>>, InvalidRequest> {
        let field = self.get(name, &[Kind::String], "must be a string")?;
        Ok(field.map(|field| match json::unescape(field.node.text()) {
            Cow::Borrowed(text) => String::from_utf8_lossy(text),
            Cow::Owned(text) => String::from_utf8_lossy(&text).into_owned().into(),
        }))
    }

    pub fn flag(&self, name: &str) -> Result<bool, InvalidRequest> {
        let field = self.get(name, &[Kind::Bool], "must be true or false")?;
        Ok(field.is_some_and(|field| field.node.raw == b"true"))
    }

    pub fn object(&self, name: &'static str) -> Result<Self, InvalidRequest> {
        let field = self.get(name, &[Kind::Object], "must be an object")?;
        field.map_or(Ok(Self::default()), |field| Self::parse(name, field.node.raw))
    }

    pub fn last(&self, name: &str) -> Option<&Node<'a>> {
        self.list.iter().rfind(|field| field.name == name.as_bytes()).map(|field| &field.node)
    }

    /// Whether the field is there, and neither null nor an empty list.
    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some_and(|node| node.kind != Kind::Null && !node.is_empty_array())
    }

    /// A field, parsed; null if it is absent. One that is too large to parse cheaply reads as `true`.
    pub fn value(&self, name: &str) -> Value {
        let Some(node) = self.last(name) else { return Value::Null };
        let parsed = (node.raw.len() <= MAX_PARSED).then(|| serde_json::from_slice(node.raw).ok());
        parsed.flatten().unwrap_or(Value::Bool(true))
    }

    /// The object with these fields set to this JSON text, and the others as they were written.
    pub fn with(&self, edits: &[(&str, Vec<u8>)]) -> Vec<u8> {
        let is_kept = |field: &&Field| edits.iter().all(|(name, _)| field.name != name.as_bytes());
        let kept =
            self.list.iter().filter(is_kept).map(|field| self.source[field.node.member()].to_vec());
        let added =
            edits.iter().map(|(name, value)| [b"\"", name.as_bytes(), b"\":", value].concat());
        [b"{", &kept.chain(added).collect::<Vec<_>>().join(&b',')[..], b"}"].concat()
    }

    /// The largest of these fields. A negative one, which means "no limit", makes it absent.
    pub fn largest(&self, names: &[&str]) -> Result<Option<u64>, InvalidRequest> {
        const WANTED: &str = "must be a whole number";
        let (mut largest, mut unlimited) = (None, false);
        for name in names {
            let Some(field) = self.get(name, &[Kind::Number], WANTED)? else { continue };
            let number =
                serde_json::from_slice::<f64>(field.node.raw).ok().filter(|n| n.fract() == 0.0);
            let number = number.ok_or_else(|| self.invalid(name, WANTED))?;
            unlimited |= number < 0.0;
            largest = largest.max(Some(u64::from(number as u32)));
        }
        Ok(largest.filter(|_| !unlimited))
    }
}
