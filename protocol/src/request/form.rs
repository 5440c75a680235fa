//! Audio uploads, which are multipart forms.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use serde_json::{Map, Value};

use super::steering::steers_the_engine;
use crate::InvalidRequest;

/// Whisper's encoder makes this many positions of a second of sound, and others about as many.
pub const TOKENS_PER_SECOND: f64 = 50.0;
/// Of compressed sound at 128 kbit/s. It is only an estimate, until the engine reports the duration.
const ASSUMED_BYTES_PER_SECOND: f64 = 16_000.0;
const MAX_PARTS: usize = 512;
const USAGE_SWITCH: &str = "stream_include_usage";

pub struct Form {
    boundary: String,
    parts: Vec<Part>,
}

struct Part {
    name: String,
    is_file: bool,
    /// As lines.
    headers: Vec<u8>,
    data: Bytes,
}

impl Part {
    fn text(name: &str, text: &str) -> Self {
        let headers = format!("content-disposition: form-data; name=\"{name}\"\r\n").into();
        Self { name: name.to_owned(), is_file: false, headers, data: text.to_owned().into() }
    }

    /// As engines read a form's booleans.
    fn is_true(&self) -> bool {
        ["true", "1", "yes", "on", "t", "y"]
            .iter()
            .any(|it| self.data.eq_ignore_ascii_case(it.as_bytes()))
    }
}

impl Form {
    pub fn parse(content_type: &str, body: Bytes) -> Result<Self, InvalidRequest> {
        let invalid = |why: &dyn std::fmt::Display| {
            InvalidRequest::new(
                None,
                format!("The body must be a multipart form with a `file`: {why}."),
            )
        };
        let boundary = multer::parse_boundary(content_type).map_err(|error| invalid(&error))?;
        let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), &boundary);
        let read = async {
            let mut parts = Vec::new();
            while let Some(field) = form.next_field().await?.filter(|_| parts.len() <= MAX_PARTS) {
                // Parsers differ on odd headers, so the engine gets only what was read here.
                let quoted = |text: &str| {
                    text.replace(|it: char| it.is_control() || "\"\\;".contains(it), "_")
                };
                let name = quoted(field.name().unwrap_or_default());
                let file = field.file_name().map(|it| format!("; filename=\"{}\"", quoted(it)));
                let kind = field
                    .content_type()
                    .map(|it| format!("content-type: {}\r\n", it.essence_str()));
                let [file, kind] = [file, kind].map(Option::unwrap_or_default);
                parts.push(Part {
                    headers: format!(
                        "content-disposition: form-data; name=\"{name}\"{file}\r\n{kind}"
                    )
                    .into(),
                    name,
                    is_file: field.file_name().is_some(),
                    data: field.bytes().await?,
                });
            }
            Ok::<_, multer::Error>(parts)
        };
        // The whole body is there, so reading never waits.
        let parts = read.now_or_never().unwrap_or(Err(multer::Error::IncompleteStream));
        let parts = parts.map_err(|error| invalid(&error))?;
        if parts.len() > MAX_PARTS || parts.iter().any(|part| part.name.is_empty()) {
            return Err(invalid(&format!("it has over {MAX_PARTS} parts, or one with no name")));
        }
        if parts.iter().filter(|part| part.name == "model").count() > 1 {
            return Err(InvalidRequest::new(Some("model".to_owned()), "`model` is given twice."));
        }
        Ok(Self { boundary, parts })
    }

    /// Its fields as a JSON object, for [`inspect`](crate::inspect).
    pub fn as_json(&self) -> Bytes {
        let field = |part: &Part| {
            let text = String::from_utf8_lossy(&part.data);
            let value = match part.name.as_str() {
                "stream" => part.is_true().into(),
                "n" | "max_completion_tokens" => text.parse().unwrap_or(Value::from(&*text)),
                _ => text.into(),
            };
            (part.name.clone(), value)
        };
        let fields = self.parts.iter().filter(|part| !part.is_file || part.name == "model");
        Value::from(fields.map(field).collect::<Map<_, _>>()).to_string().into()
    }

    /// An estimate of the tokens in its sound.
    pub fn audio_tokens(&self) -> u64 {
        let seconds = |part: &Part| {
            part.data.len() as f64
                / wav_bytes_per_second(&part.data).unwrap_or(ASSUMED_BYTES_PER_SECOND)
        };
        let all: f64 = self.parts.iter().filter(|part| part.is_file).map(seconds).sum();
        (all * TOKENS_PER_SECOND).ceil() as u64
    }

    /// Whether the client has asked for a stream's usage.
    pub fn asks_for_usage(&self) -> bool {
        self.parts.iter().rfind(|part| part.name == USAGE_SWITCH).is_some_and(Part::is_true)
    }

    /// The body for the backend, with the same boundary. It names `model`, if that is given.
    pub fn rewrite(mut self, model: Option<&str>, is_streamed: bool) -> Vec<Bytes> {
        let set =
            [model.map(|model| ("model", model)), is_streamed.then_some((USAGE_SWITCH, "true"))];
        self.parts.retain(|part| {
            !steers_the_engine(part.name.as_bytes())
                && set.iter().flatten().all(|it| it.0 != part.name)
        });
        self.parts.extend(set.into_iter().flatten().map(|(name, text)| Part::text(name, text)));
        let (mut pieces, delimiter) = (Vec::new(), format!("--{}", self.boundary));
        for Part { headers, data, .. } in self.parts {
            let head = [delimiter.as_bytes(), b"\r\n", &headers, b"\r\n"].concat();
            pieces.extend([head.into(), data, Bytes::from_static(b"\r\n")]);
        }
        pieces.push(format!("{delimiter}--\r\n").into());
        pieces
    }
}

/// Of uncompressed WAV, by the fields that a decoder goes by. The header's own figure may say anything.
fn wav_bytes_per_second(file: &[u8]) -> Option<f64> {
    let mut chunks = file.strip_prefix(b"RIFF")?.get(8..)?;
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    while !chunks.starts_with(b"fmt ") {
        chunks = chunks.get(8 + number(chunks.get(4..8)?).next_multiple_of(2)..)?;
    }
    let format = chunks.get(8..24)?;
    let [coding, channels, rate, bits] = [0..2, 2..4, 4..8, 14..16].map(|at| number(&format[at]));
    let bytes = channels as f64 * rate as f64 * bits as f64 / 8.0;
    (matches!(coding, 1 | 3 | 6 | 7 | 0xfffe) && bytes > 0.0).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wav_s_rate_is_read_past_other_chunks_and_not_from_its_stated_byte_rate() {
        let format = [
            &b"fmt \x10\0\0\0\x01\0\x02\0"[..],
            &44_100u32.to_le_bytes(),
            &[0xff; 4],
            b"\x04\0\x10\0",
        ]
        .concat();
        let file = [&b"RIFF\0\0\0\0WAVEJUNK\x03\0\0\0abc\0"[..], &format].concat();
        assert_eq!(wav_bytes_per_second(&file), Some(176_400.0));
        assert!((0..file.len()).all(|end| wav_bytes_per_second(&file[..end]).is_none()));
    }
}
