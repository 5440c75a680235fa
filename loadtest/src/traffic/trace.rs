//! Reads request traces: Azure's CSV and Mooncake's JSON lines.

use std::path::Path;
use std::sync::Arc;

use anteroom_admission::Seconds;
use anyhow::{Context, anyhow, bail, ensure};
use chrono::{DateTime, NaiveDateTime};
use serde::Deserialize;
use serde_json::Value;

/// The tokens that one of Mooncake's `hash_ids` stands for.
pub const BLOCK_TOKENS: u32 = 512;
/// No model has a longer context, and `load` builds each prompt in memory.
const MAX_TOKENS: u32 = 10_000_000;
const AZURE_COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// From the first row.
    pub at: Seconds,
    pub prompt: u32,
    pub output: u32,
    /// Rows whose lists begin alike share that much of their prompts.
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
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        Self::parse(&name, &text).with_context(|| path.display().to_string())
    }

    pub fn parse(name: &str, text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut rows =
            if text.trim_start().starts_with(['{', '[']) { mooncake(text)? } else { azure(text)? };
        rows.sort_by(|a, b| a.at.total_cmp(&b.at));
        let start = rows.first().context("the trace has no requests")?.at;
        rows.iter_mut().for_each(|row| row.at -= start);
        Ok(Self { name: name.to_owned(), rows })
    }
}

/// Reads a count of tokens, which data frames also write as `374.0`.
fn tokens(name: &str, text: &str) -> anyhow::Result<u32> {
    let count = text.parse::<f64>().ok().filter(|count| *count >= 0.0 && count.fract() == 0.0);
    let count = count.with_context(|| format!("{name} is `{text}`, not a whole number"))?;
    ensure!(count <= MAX_TOKENS.into(), "more than {MAX_TOKENS} tokens");
    Ok((count as u32).max(1))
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
            prompt: tokens("input_length", &line.input_length.to_string())?,
            output: tokens("output_length", &line.output_length.to_string())?,
            blocks: line.hash_ids.into(),
        })
    };
    lines.map(|(line, number)| read(line).with_context(|| format!("line {number}"))).collect()
}

fn azure(text: &str) -> anyhow::Result<Vec<Row>> {
    let mut reader =
        csv::ReaderBuilder::new().flexible(true).trim(csv::Trim::All).from_reader(text.as_bytes());
    let header = reader.headers()?.clone();
    let find = |name: &str| header.iter().position(|column| column.eq_ignore_ascii_case(name));
    let [Some(time), Some(prompt), Some(output)] = AZURE_COLUMNS.map(find) else {
        bail!(
            "line 1: expected the comma-separated header {}, or JSON lines",
            AZURE_COLUMNS.join(",")
        );
    };
    let (mut rows, mut origin) = (Vec::new(), None);
    for record in reader.records() {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let field = |at: usize| record.get(at).unwrap_or_default();
        let count = |at: usize| tokens(&header[at], field(at));
        let mut read = || {
            ensure!(
                record.iter().skip(header.len()).all(str::is_empty),
                "more fields than the header has"
            );
            let at = instant(field(time))?;
            let at = (at - *origin.get_or_insert(at)).as_seconds_f64();
            Ok(Row {
                at,
                prompt: count(prompt)?,
                output: count(output)?,
                blocks: Default::default(),
            })
        };
        rows.push(read().with_context(|| format!("line {}", line_of(text, &record)))?);
    }
    Ok(rows)
}

/// The reader places a record where the previous one ended, before any line breaks.
fn line_of(text: &str, record: &csv::StringRecord) -> usize {
    let (before, rest) =
        text.as_bytes().split_at(record.position().map_or(0, |position| position.byte() as usize));
    let breaks = rest.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    1 + before.iter().chain(breaks).filter(|&&byte| byte == b'\n').count()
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
            error(&AZURE.replace(',', ";"))
                .starts_with("line 1: expected the comma-separated header")
        );
        assert!(
            error("\n\n{\"timestamp\": 1}").starts_with("line 3: missing field `input_length`")
        );
    }
}
