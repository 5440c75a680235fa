//! Mistakes in a file that a user wrote.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// From 1; absent when the mistake concerns the file as a whole.
    pub line: Option<u64>,
    /// A path such as `pools[0].name`; empty for the whole document.
    pub field: String,
    pub message: String,
}

impl Problem {
    pub fn new(field: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { line: None, field: field.into(), message: message.to_string() }
    }

    /// Whether this problem's field is `field` or lies within it.
    pub(crate) fn is_within(&self, field: &str) -> bool {
        self.field
            .strip_prefix(field)
            .is_some_and(|rest| field.is_empty() || rest.is_empty() || rest.starts_with(['.', '[']))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => f.write_str(&self.message),
            field => write!(f, "{field}: {}", self.message),
        }
    }
}

/// Every mistake in one file, shown one to a line as `file:line: field: message`.
#[derive(Clone, Debug)]
pub struct Problems {
    pub file: String,
    pub list: Vec<Problem>,
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = (self.list.iter())
            .map(|problem| match problem.line {
                Some(line) => format!("{}:{line}: {problem}", self.file),
                None => format!("{}: {problem}", self.file),
            })
            .collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}
