//! Reads YAML into types and reports every mistake, not just the first, with its line.
//!
//! Serde stops at the first error. So the offending node is cut out of the document and the
//! rest is read again, until it reads cleanly or nothing is left.

use std::fmt;

use serde::de::{DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::{Spanned, UserMessageFormatter};

use crate::Problem;

/// Each mistake costs one more reading of the document.
const MAX_MISTAKES: usize = 50;

/// One YAML document, with the line of every node.
#[derive(Clone, Debug)]
pub struct Document {
    line: u64,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    Scalar(Value),
    /// Items keep their index in the file, so that it survives the removal of earlier ones.
    List(Vec<(usize, Document)>),
    Map(Vec<(String, Document)>),
}

/// Splits `text` into its documents, leaving out empty ones.
pub fn documents(text: &str) -> Result<Vec<Document>, Problem> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        // Room for a few hundred thousand keys that share their limits through one anchor.
        budget: serde_saphyr::budget! {
            max_nodes: 20_000_000,
            max_events: 40_000_000,
            max_aliases: 1_000_000,
            max_merge_keys: 1_000_000,
            max_documents: 100_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let mut message = error.render_with_formatter(&UserMessageFormatter);
        // Text pasted from a web page often has no-break spaces, which are invisible.
        if let Some(before) = text.lines().position(|line| line.contains('\u{a0}')) {
            message += &format!(
                "; line {} has a no-break space, which is not a space to YAML",
                before + 1
            );
        }
        Problem {
            line: error.location().map(|location| location.line()),
            ..Problem::new("", message)
        }
    })
}

impl Document {
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The document as JSON. A field with no value counts as absent.
    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(|(_, item)| item.to_json()).collect(),
            Content::Map(fields) => (fields.iter())
                .map(|(name, field)| (name.clone(), field.to_json()))
                .filter(|(_, value)| !value.is_null())
                .collect(),
        }
    }

    /// Reads a `T` and passes it to `check`, which returns the mistakes that types cannot show.
    pub fn read<T: DeserializeOwned>(
        &self,
        check: impl FnOnce(&mut T) -> Vec<Problem>,
    ) -> Result<T, Vec<Problem>> {
        let mut rest = std::borrow::Cow::Borrowed(self);
        let mut problems: Vec<Problem> = Vec::new();
        let mut intact = true;
        let mut found = None;
        while found.is_none() && problems.len() < MAX_MISTAKES {
            match serde_path_to_error::deserialize::<_, T>(rest.to_json()) {
                Ok(value) => found = Some(value),
                Err(error) => {
                    let path: Vec<&Segment> = error.path().iter().collect();
                    let mut field = String::new();
                    let removed = rest.to_mut().remove_at(&path, &mut field);
                    intact &= !matches!(path.last(), Some(Segment::Seq { .. }));
                    if !problems.iter().any(|earlier| earlier.is_within(&field)) {
                        problems.push(Problem::new(field, reword(&error.inner().to_string())));
                    }
                    if !removed {
                        break;
                    }
                }
            }
        }
        // With an item gone from a list, `check` would blame the wrong indexes.
        if let Some(value) = found.as_mut().filter(|_| intact) {
            let mut more = check(value);
            more.retain(|new| !problems.iter().any(|earlier| earlier.is_within(&new.field)));
            problems.extend(more);
        }
        match found {
            Some(value) if problems.is_empty() => Ok(value),
            _ => {
                for problem in &mut problems {
                    problem.line = Some(self.line_of(&problem.field));
                }
                problems.sort_by_key(|problem| problem.line);
                Err(problems)
            }
        }
    }

    /// Removes the node at `path`, and spells the path as it stands in the file into `field`.
    fn remove_at(&mut self, path: &[&Segment], field: &mut String) -> bool {
        fn descend<K>(
            children: &mut Vec<(K, Document)>,
            at: usize,
            path: &[&Segment],
            field: &mut String,
        ) -> bool {
            if !children[at].1.remove_at(path, field) {
                children.remove(at);
            }
            true
        }
        match (&mut self.content, path) {
            (Content::List(items), [Segment::Seq { index }, path @ ..]) if *index < items.len() => {
                field.push_str(&format!("[{}]", items[*index].0));
                descend(items, *index, path, field)
            }
            (Content::Map(fields), [Segment::Map { key }, path @ ..]) => {
                let Some(at) = fields.iter().position(|(name, _)| name == key) else {
                    return false;
                };
                field.push_str(if field.is_empty() { "" } else { "." });
                field.push_str(key);
                descend(fields, at, path, field)
            }
            _ => false,
        }
    }

    /// The line of `field`, or of the nearest enclosing node that the file has.
    pub(crate) fn line_of(&self, field: &str) -> u64 {
        let field = field.trim_start_matches('.');
        let child = match &self.content {
            Content::Scalar(_) => None,
            Content::List(items) => field.strip_prefix('[').and_then(|rest| {
                let (index, rest) = rest.split_once(']')?;
                Some((&items.get(index.parse::<usize>().ok()?)?.1, rest))
            }),
            Content::Map(fields) => fields.iter().find_map(|(name, child)| {
                let rest = field.strip_prefix(name.as_str())?;
                (rest.is_empty() || rest.starts_with(['.', '['])).then_some((child, rest))
            }),
        };
        child.map_or(self.line, |(child, rest)| child.line_of(rest))
    }
}

/// Rewords serde's messages for people who write YAML. A misplaced string is not quoted back,
/// because it may be a secret.
fn reword(message: &str) -> String {
    let message = match message.strip_prefix("invalid type: string ") {
        Some(rest) => format!("found text{}", &rest[rest.rfind(", expected").unwrap_or(0)..]),
        None => message.to_owned(),
    };
    [
        ("invalid type: ", "found "),
        ("invalid value: ", "found "),
        ("expected u64", "expected a whole number, 0 or more"),
        ("expected u32", "expected a whole number from 0 to 4294967295"),
        ("expected u16", "expected a whole number from 0 to 65535"),
        ("expected f64", "expected a number"),
        ("expected a sequence", "expected a list"),
        ("expected a string", "expected text (put it in quotes)"),
        ("invalid socket address syntax", "expected an IP address and port, as in 0.0.0.0:8080"),
    ]
    .iter()
    .fold(message, |text, (serde, ours)| text.replace(serde, ours))
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let node = Spanned::<Content>::deserialize(input)?;
        Ok(Self { line: node.referenced.line(), content: node.value })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Content, E> {
            Ok(Content::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = input.next_element()? {
            items.push((items.len(), item));
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Content, A::Error> {
        let mut fields = Vec::new();
        while let Some((name, field)) = input.next_entry::<Spanned<String>, Document>()? {
            fields.push((name.value, Document { line: name.referenced.line(), ..field }));
        }
        Ok(Content::Map(fields))
    }
}
