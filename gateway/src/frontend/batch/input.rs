//! Turns a batch's JSONL file into rows, or into a list of its bad lines. Pure: chunks go in, and rows come out.

use std::hash::BuildHasher;

use anteroom_config::Digest;
use anteroom_protocol::{Route, inspect};
use anteroom_store::{NewRow, Row};
use foldhash::HashMap;
use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

const MAX_ROWS: usize = 50_000;
/// Reading stops after this many.
const MAX_MISTAKES: usize = 100;
const MAX_NAME_BYTES: usize = 512;
/// Prompts are compared in steps of this many bytes, or of an eighth of the way so far if that is more.
const PREFIX_STEP: usize = 256;

#[derive(Debug, Serialize)]
pub struct Mistake {
    code: &'static str,
    message: String,
    param: Option<&'static str>,
    line: Option<i64>,
}

impl Mistake {
    pub fn in_file(code: &'static str, message: &str) -> Self {
        Self { code, message: message.to_owned(), param: None, line: None }
    }
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    method: Option<&'a RawValue>,
    url: Option<&'a RawValue>,
    body: Option<&'a RawValue>,
}

pub struct Input {
    route: Route,
    max_line_bytes: usize,
    /// The start of a line that the chunks so far have not ended. It is cut off once it is too long.
    partial: Vec<u8>,
    line: i64,
    /// The line of each `custom_id`.
    ids: HashMap<Digest, i64>,
    /// The model of the first row that names one, and its line.
    model: Option<(String, i64)>,
    mistakes: Vec<Mistake>,
    is_hopeless: bool,
}

/// Hashes of ever longer prefixes of a prompt. In the order of these, prompts that begin alike are neighbours.
fn sort_key(prompt: &[u8]) -> Vec<u8> {
    let (mut key, mut hash, mut start) = (Vec::new(), 0, 0);
    while let Some(step) = prompt.get(start..start + PREFIX_STEP.max(start / 8)) {
        hash = FixedState::with_seed(hash).hash_one(step);
        key.extend_from_slice(&hash.to_be_bytes()[..3]);
        start += step.len();
    }
    key
}

impl Input {
    pub fn new(route: Route, max_line_bytes: usize) -> Self {
        let (partial, ids, mistakes) = Default::default();
        Self {
            route,
            max_line_bytes,
            partial,
            line: 0,
            ids,
            model: None,
            mistakes,
            is_hopeless: false,
        }
    }

    /// Whether reading on would tell the user nothing more.
    pub fn is_hopeless(&self) -> bool {
        self.is_hopeless
    }

    /// Returns the rows that this chunk completes; none once there is a mistake. Feed a line break last.
    pub fn feed(&mut self, chunk: &[u8]) -> Vec<NewRow> {
        let mut rows = Vec::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            if self.partial.len() <= self.max_line_bytes {
                self.partial.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") && !self.is_hopeless {
                self.line += 1;
                let text = std::mem::take(&mut self.partial);
                match self.read(&text) {
                    Ok(row) => rows.extend(row),
                    Err(mistake) => self.mistakes.push(mistake),
                }
                self.is_hopeless |= self.mistakes.len() >= MAX_MISTAKES;
            }
        }
        if self.mistakes.is_empty() { rows } else { Vec::new() }
    }

    /// The number of rows and their model, or all that is wrong.
    pub fn finish(self) -> Result<(i64, Option<String>), Vec<Mistake>> {
        match (self.mistakes.is_empty(), self.ids.len()) {
            (false, _) => Err(self.mistakes),
            (true, 0) => Err(vec![Mistake::in_file("empty_file", "The file has no requests.")]),
            (true, rows) => Ok((rows as i64, self.model.map(|(model, _)| model))),
        }
    }

    /// `None` for a blank line.
    fn read(&mut self, text: &[u8]) -> Result<Option<NewRow>, Mistake> {
        let line = self.line;
        let mistake = |code, param, message: &str| {
            Err(Mistake {
                code,
                message: format!("Line {line} {message}."),
                param,
                line: Some(line),
            })
        };
        let bad_json = |message: &str| mistake("invalid_json_line", None, message);
        if line == 1 && matches!(text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            self.is_hopeless = true;
            return bad_json("is in UTF-16; save the file as UTF-8");
        }
        if text.len() > self.max_line_bytes {
            return mistake(
                "body_too_large",
                None,
                &format!("is over {} bytes", self.max_line_bytes),
            );
        }
        let Ok(text) = str::from_utf8(text) else {
            return bad_json("is not UTF-8; save the file as UTF-8");
        };
        // Files that were joined have a byte order mark on later lines too.
        let text = text.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
        if text.is_empty() {
            return Ok(None);
        }
        if !text.starts_with('{') {
            return bad_json("is not a JSON object; write each request as one object on one line");
        }
        let fields: Line = match serde_json::from_str(text) {
            Ok(fields) => fields,
            Err(error) => {
                let why = error.to_string().replace(" line 1 ", " ");
                return bad_json(&format!("is not one whole JSON object: {why}"));
            }
        };
        let string = |field: Option<&RawValue>| serde_json::from_str::<String>(field?.get()).ok();
        let is_name = |name: &String| (1..=MAX_NAME_BYTES).contains(&name.len());
        let Some(id) = string(fields.custom_id).filter(is_name) else {
            let message = format!("needs a `custom_id`: a string of 1 to {MAX_NAME_BYTES} bytes");
            return mistake("invalid_custom_id", Some("custom_id"), &message);
        };
        let first = *self.ids.entry(Digest::of(id.as_bytes())).or_insert(line);
        if first != line {
            let message = format!("has the same `custom_id` as line {first}");
            return mistake("duplicate_custom_id", Some("custom_id"), &message);
        }
        if self.ids.len() > MAX_ROWS {
            self.is_hopeless = true;
            return mistake(
                "too_many_tasks",
                None,
                &format!("is past the limit of {MAX_ROWS} requests"),
            );
        }
        if !string(fields.method).is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return mistake("invalid_method", Some("method"), "needs the `method` POST");
        }
        if string(fields.url).as_deref() != Some(self.route.path) {
            let message = format!("needs the batch's endpoint, {}, as its `url`", self.route.path);
            return mistake("url_mismatch", Some("url"), &message);
        }
        let Some(body) = fields.body.map(RawValue::get).filter(|body| body.starts_with('{')) else {
            return mistake("invalid_request", Some("body"), "needs a `body` that is an object");
        };
        // A body that cannot be inspected fails by itself when it runs, as it would outside a batch.
        let request = inspect(self.route.api, body.as_bytes()).ok();
        if request.as_ref().is_some_and(|request| request.streamed) {
            return mistake(
                "invalid_request",
                Some("body.stream"),
                "asks for a stream; omit `stream`",
            );
        }
        let is_plain = |model: &&str| model.len() <= MAX_NAME_BYTES && !model.contains('\0');
        if let Some(model) = request.as_ref().and_then(|it| it.model.as_deref()).filter(is_plain) {
            let (first, at) = self.model.get_or_insert_with(|| (model.to_owned(), line));
            if first != model {
                let message = format!("names another model than line {at}; a batch is for one");
                return mistake("model_mismatch", Some("body.model"), &message);
            }
        }
        let prompt = request.map(|request| request.prompt_text().concat()).unwrap_or_default();
        let row = Row { line, custom_id: json!(id).to_string(), body: body.into() };
        Ok(Some(NewRow { sort_key: sort_key(&prompt), row }))
    }
}

/// A file gives the same verdict wherever its chunks end.
#[cfg(feature = "fuzz")]
pub fn fuzz_batch_input(file: &[u8]) {
    let verdict = |chunk: usize| {
        let mut input = Input::new(Route::find("/v1/chat/completions")?, 1024);
        file.chunks(chunk).chain([&b"\n"[..]]).for_each(|chunk| _ = input.feed(chunk));
        Some(input.finish().map_err(|all| Vec::from_iter(all.iter().map(|it| (it.line, it.code)))))
    };
    assert_eq!(verdict(usize::MAX), verdict(7));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(id: &str, prompt: &str) -> String {
        let body = json!({"model": "m", "prompt": prompt});
        json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body})
            .to_string()
    }

    fn read(file: &[u8], chunk: usize) -> Result<Vec<NewRow>, Vec<(&'static str, Option<i64>)>> {
        let mut input = Input::new(Route::find("/v1/completions").unwrap(), 4000);
        let chunks = file.chunks(chunk).chain([&b"\n"[..]]);
        let rows: Vec<_> = chunks.flat_map(|chunk| input.feed(chunk)).collect();
        let found = |list: Vec<Mistake>| Vec::from_iter(list.iter().map(|it| (it.code, it.line)));
        assert_eq!(input.finish().map_err(found)?.0, rows.len() as i64);
        Ok(rows)
    }

    #[test]
    fn a_file_as_people_save_it_gives_the_same_rows_wherever_chunks_end() {
        let [a, b] = [line("a", "é"), line("b", "two")];
        let messy = format!("\u{feff}{a}\r\n\r\n \t\n\u{feff}  {b} ");
        let clean = read(format!("{a}\n{b}\n").as_bytes(), 1000).unwrap();
        for chunk in 1..=messy.len() {
            let rows = read(messy.as_bytes(), chunk).unwrap();
            assert_eq!(Vec::from_iter(rows.iter().map(|it| it.row.line)), [1, 4]);
            assert!(rows.iter().map(|it| &it.row.body).eq(clean.iter().map(|it| &it.row.body)));
        }
    }

    #[test]
    fn each_bad_line_is_named_by_its_number() {
        let cases = [
            ("{".to_owned(), "invalid_json_line"),
            ("[1, 2, 3, 4]".to_owned(), "invalid_json_line"),
            (line("b", "x") + &line("c", "x"), "invalid_json_line"),
            (line("a", "x"), "duplicate_custom_id"),
            (line("b", "x").replace(r#""b""#, "7"), "invalid_custom_id"),
            (line("b", "x").replace("POST", "GET"), "invalid_method"),
            (line("b", "x").replace("completions", "embeddings"), "url_mismatch"),
            (line("b", "x").replace("body", "boy"), "invalid_request"),
            (line("b", "x").replace(r#""m""#, r#""m","stream":true"#), "invalid_request"),
            (line("b", "x").replace(r#""m""#, r#""n""#), "model_mismatch"),
            (line("b", &"x".repeat(9000)), "body_too_large"),
        ];
        for (bad, code) in cases {
            let file = format!("{}\n\n{bad}\n{}", line("a", "x"), line("z", "x"));
            assert_eq!(read(file.as_bytes(), 700).err().unwrap(), [(code, Some(3))], "{bad}");
        }
        assert_eq!(read(b"\r\n\n", 9).err().unwrap(), [("empty_file", None)]);
        assert_eq!(read(b"\xff\xfe{\0\n\0{\0", 9).err().unwrap(), [("invalid_json_line", Some(1))]);
        assert_eq!(read(&b"x\n".repeat(500), 9).err().unwrap().len(), MAX_MISTAKES);
    }

    #[test]
    fn rows_that_share_a_prefix_become_neighbours() {
        let prompt = |n: usize| {
            let [system, document] = [n % 3, n % 15].map(|part| format!("{part:04} ").repeat(200));
            format!("{system}{document}question {n}")
        };
        let file: String = (0..150).map(|n| line(&n.to_string(), &prompt(n)) + "\n").collect();
        let mut rows = read(file.as_bytes(), 5000).unwrap();
        rows.sort_by_key(|it| (it.sort_key.clone(), it.row.line));
        let runs =
            |parts: i64| rows.chunk_by(|a, b| a.row.line % parts == b.row.line % parts).count();
        assert_eq!([runs(3), runs(15)], [3, 15]);
    }
}
