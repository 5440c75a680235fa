//! Reads Prometheus's text format, as engines and GPU exporters write it.
//!
//! Labels are parsed only when asked for, since a page has thousands of lines and a reader
//! wants a handful. Lines that make no sense are skipped.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// Always finite.
    pub value: f64,
    labels: &'a str,
}

pub fn samples(page: &str) -> impl Iterator<Item = Sample<'_>> {
    page.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t'])?);
        let (labels, rest) = match rest.strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest),
        };
        let value =
            rest.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Sample { name, value, labels })
    })
}

impl<'a> Sample<'a> {
    pub fn label(&self, wanted: &str) -> Option<Cow<'a, str>> {
        let mut rest = self.labels;
        loop {
            let (name, quoted) = rest.split_once("=\"")?;
            let mut escaped = false;
            let end = quoted.bytes().position(|byte| {
                let closes = byte == b'"' && !escaped;
                escaped = byte == b'\\' && !escaped;
                closes
            })?;
            if name.trim_matches([',', ' ']) == wanted {
                // A label value's three escapes mean the same in JSON, so a JSON parser reads it.
                let unescaped = || serde_json::from_str(&format!("\"{}\"", &quoted[..end])).ok();
                let unescaped = quoted[..end].contains('\\').then(unescaped).flatten();
                return Some(unescaped.map_or(Cow::Borrowed(&quoted[..end]), Cow::Owned));
            }
            rest = &quoted[end + 1..];
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_may_hold_anything() {
        let page = "# HELP a 1\r\na{x=\"},y=\\\"no\\\\\", y=\"yes\"} 1.5e1 123\r\nb NaN\nc{\n";
        let found: Vec<_> = super::samples(page).collect();
        assert_eq!((found.len(), found[0].name, found[0].value), (1, "a", 15.0));
        assert_eq!(found[0].label("x").unwrap(), "},y=\"no\\");
        assert_eq!(found[0].label("y").unwrap(), "yes");
    }
}
