//! Reads request traces: Azure's CSV and Mooncake's JSON lines.

use std::path::Path;
use std::sync::Arc;

use anteroom_admission::Seconds;
use anyhow::{Context, anyhow, ensure};
use chrono::{DateTime, NaiveDateTime};
use serde::Deserialize;
use serde_json::Value;

use crate::csv_file;

/// The tokens that one of Mooncake's `hash_ids` stands for.
pub const BLOCK_TOKENS: u32 = 512;
/// No model has a longer context, and `load` builds each prompt in memory.
const MAX_TOKENS: u32 = 10_000_000;
const AZURE_COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Seconds since the first row.
    pub at: Seconds,
    pub prompt: u32,
    /// 0 for a call to embed the prompt.
    pub output: u32,
    /// An id for each block of the prompt. Rows whose ids begin alike share those blocks.
    pub blocks: Arc<[u64]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub name: String,
    /// In order of time, and never empty.
    pub rows: Vec<Row>,
}

impl Trace {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let text = csv_file::read_text(path)?;
        Self::parse(&name, &text).with_context(|| path.display().to_string())
    }

    pub fn parse(name: &str, text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let rows =
            if text.trim_start().starts_with(['{', '[']) { mooncake(text)? } else { azure(text)? };
        Self::new(name, rows)
    }

    /// Sorts the rows, and counts their times from the first.
    pub fn new(name: &str, mut rows: Vec<Row>) -> anyhow::Result<Self> {
        rows.sort_by(|a, b| a.at.total_cmp(&b.at));
        let start = rows.first().context("the trace has no requests")?.at;
        rows.iter_mut().for_each(|row| row.at -= start);
        Ok(Self { name: name.to_owned(), rows })
    }
}

/// Checks the length of a prompt or a reply, and counts an empty one as one token.
pub fn token_count(count: u32) -> anyhow::Result<u32> {
    ensure!(count <= MAX_TOKENS, "more than {MAX_TOKENS} tokens");
    Ok(count.max(1))
}

/// Reads a count of tokens, which data frames also write as `374.0`.
fn json_tokens(name: &str, value: &Value) -> anyhow::Result<u32> {
    let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
    token_count(count.with_context(|| format!("{name} is `{value}`, not a whole number"))? as u32)
}

fn mooncake(text: &str) -> anyhow::Result<Vec<Row>> {
    #[derive(Deserialize)]
    #[serde(expecting = "one JSON object on each line")]
    struct Line {
        timestamp: f64,
        input_length: Value,
        output_length: Value,
        #[serde(default)]
        hash_ids: Vec<u64>,
    }
    ensure!(
        !text.trim_start().starts_with('['),
        "line 1: expected one JSON object on each line, not a list"
    );
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let read = |text: &str| {
        let line: Line = serde_json::from_str(text)
            .map_err(|error| anyhow!(error.to_string().replace("line 1 ", "")))?;
        anyhow::Ok(Row {
            at: line.timestamp / 1000.0,
            prompt: json_tokens("input_length", &line.input_length)?,
            output: json_tokens("output_length", &line.output_length)?,
            blocks: line.hash_ids.into(),
        })
    };
    lines.map(|(line, number)| read(line).with_context(|| format!("line {number}"))).collect()
}

fn azure(text: &str) -> anyhow::Result<Vec<Row>> {
    let mut origin = None;
    csv_file::rows(text, AZURE_COLUMNS, |[time, prompt, output]| {
        let at = instant(time.text)?;
        Ok(Row {
            at: (at - *origin.get_or_insert(at)).as_seconds_f64(),
            prompt: token_count(prompt.count()?)?,
            output: token_count(output.count()?)?,
            blocks: Default::default(),
        })
    })
}

/// The 2023 traces have no time zone; the 2024 ones do.
fn instant(text: &str) -> anyhow::Result<NaiveDateTime> {
    let iso = text.replacen(' ', "T", 1);
    (iso.parse().or_else(|_| DateTime::parse_from_rfc3339(&iso).map(|zoned| zoned.naive_utc())))
        .map_err(|_| anyhow!("TIMESTAMP is `{text}`, not a time such as 2023-11-16 18:15:46.68"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,374,44\r\n2023-11-16 18:15:50.9305900,396,109";

    #[test]
    fn reads_both_formats() {
        let rows = Trace::parse("t", AZURE).unwrap().rows;
        assert_eq!((rows[1].at, rows[1].prompt, rows[1].output), (4.25, 396, 109));
        assert_eq!(Trace::parse("t", &format!("\u{feff}{AZURE}\n,,\n")).unwrap().rows, rows);
        assert_eq!(Trace::parse("t", &AZURE.replace("374", "374.0")).unwrap().rows, rows);
        assert_eq!(Trace::parse("t", &AZURE.replace(',', ";")).unwrap().rows, rows);
        let line =
            r#"{"timestamp": 3000, "input_length": 600, "output_length": 5, "hash_ids": [0, 7]}"#;
        assert_eq!(*Trace::parse("t", line).unwrap().rows[0].blocks, [0, 7]);
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        let error = |text: &str| format!("{:#}", Trace::parse("t", text).unwrap_err());
        assert_eq!(
            error(&AZURE.replace("396", "many")),
            "line 3: ContextTokens is `many`, not a whole number"
        );
        assert!(
            error("time,in,out").starts_with("expected a CSV header with the columns TIMESTAMP")
        );
        assert!(
            error("\n\n{\"timestamp\": 1}").starts_with("line 3: missing field `input_length`")
        );
    }
}
