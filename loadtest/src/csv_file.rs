//! Reads named columns from a CSV file as spreadsheets and data frames save it: with commas,
//! semicolons or tabs, a title above the header, empty rows, extra columns and local numbers.

use std::path::Path;

use anyhow::{Context, bail, ensure};

/// The header must be among this many first lines.
const HEADER_LINES: usize = 20;

/// Reads UTF-8, or the encoding that a byte order mark names.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// One cell of a wanted column.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    column: &'a str,
    pub text: &'a str,
    delimiter: u8,
}

impl Field<'_> {
    /// The text with a decimal point and no thousands separators.
    fn plain(&self) -> Option<String> {
        let text = self.text.replace([' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'], "");
        let Some(comma) = text.rfind(',') else { return Some(text) };
        let comma_is_decimal = match text.rfind('.') {
            Some(point) => point < comma,
            None => self.delimiter != b',' || text.len() - comma != ",000".len(),
        };
        let (grouping, decimal) = if comma_is_decimal { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = text.split_once(decimal).unwrap_or((&text, ""));
        let is_grouped_by_three = whole.split(grouping).skip(1).all(|group| group.len() == 3);
        is_grouped_by_three.then(|| format!("{}.{fraction}", whole.replace(grouping, "")))
    }

    /// A number from 0 to a trillion.
    pub fn number(&self) -> anyhow::Result<f64> {
        let number = self.plain().and_then(|text| text.parse().ok());
        (number.filter(|number| (0.0..=1e12).contains(number))).with_context(|| {
            format!("{} is `{}`, not a number from 0 to a trillion", self.column, self.text)
        })
    }

    /// A whole number, which data frames also write as `374.0`.
    pub fn count(&self) -> anyhow::Result<u32> {
        let Self { column, text, .. } = self;
        let plain = self.plain().unwrap_or_default();
        let may_be_thousands = plain.split_once('.').is_some_and(|(whole, fraction)| {
            whole.len() <= 3 && !whole.starts_with('0') && fraction.len() == 3
        });
        ensure!(!may_be_thousands, "{column} is `{text}`; write it without separators");
        let count = self.number().ok().filter(|count| count.fract() == 0.0);
        Ok(count.with_context(|| format!("{column} is `{text}`, not a whole number"))? as u32)
    }
}

fn records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

/// Where each of `columns` is in `header`, ignoring case, spaces and punctuation.
fn positions<const N: usize>(header: &csv::StringRecord, columns: [&str; N]) -> Option<[usize; N]> {
    let key = |name: &str| name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    let found = columns.map(|column| header.iter().position(|name| key(name) == key(column)));
    found.into_iter().collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Calls `read` on the `columns` of each row. An error names its line.
pub fn rows<const N: usize, T>(
    text: &str,
    columns: [&str; N],
    mut read: impl FnMut([Field; N]) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    for delimiter in *b",;\t|" {
        let mut records = records(text, delimiter);
        let header =
            records.by_ref().take(HEADER_LINES).flatten().find_map(|header| {
                positions(&header, columns).map(|positions| (positions, header))
            });
        let Some((positions, header)) = header else { continue };
        let mut rows = Vec::new();
        for record in records {
            let record = record?;
            if record.iter().all(str::is_empty) || record == header {
                continue;
            }
            let mut read_row = || {
                let surplus = record.iter().skip(header.len()).any(|text| !text.is_empty());
                ensure!(!surplus, "more fields than the header has");
                read(std::array::from_fn(|at| Field {
                    column: columns[at],
                    text: record.get(positions[at]).unwrap_or_default(),
                    delimiter,
                }))
            };
            rows.push(read_row().with_context(|| format!("line {}", line_of(text, &record)))?);
        }
        return Ok(rows);
    }
    bail!("expected a CSV header with the columns {}", columns.join(", "))
}

/// The reader gives a record's position as the end of the one before, so empty lines are skipped.
fn line_of(text: &str, record: &csv::StringRecord) -> usize {
    let (before, rest) =
        text.as_bytes().split_at(record.position().map_or(0, |position| position.byte() as usize));
    let breaks = rest.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    1 + before.iter().chain(breaks).filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(u32, f64)>, String> {
        rows(text, ["tokens", "step_ms"], |[tokens, time]| Ok((tokens.count()?, time.number()?)))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in [
            "tokens,step_ms\n2048,1234.5",
            "Step times\r\n\r\n,Step (ms),Tokens\r\n0,1234.5,2048.0\r\n,,\r\n",
            "sep=;\ntokens;step_ms\n2 048;1.234,5\n",
            "tokens\tstep_ms\n2048\t1234,5\ntokens\tstep_ms\n",
            "tokens,step_ms\n\"2,048\",\"1,234.5\"",
        ] {
            assert_eq!(read(text), Ok(vec![(2048, 1234.5)]), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_or_bad_cell_is_named_with_its_line() {
        for (text, error) in [
            ("tokens;step_ms\n\n2.000;1", "line 3: tokens is `2.000`; write it without separators"),
            (
                "tokens,step_ms\n1,NaN",
                "line 2: step_ms is `NaN`, not a number from 0 to a trillion",
            ),
            ("tokens,step_ms\n1,6,12", "line 2: more fields than the header has"),
            ("tokens\n1", "expected a CSV header with the columns tokens, step_ms"),
        ] {
            assert_eq!(read(text), Err(error.to_owned()));
        }
    }
}
