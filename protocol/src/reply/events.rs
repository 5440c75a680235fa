//! Meters a stream of server-sent events, and passes them on whole.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::framer::{EventFramer, Framed, data_of, events};
use super::template::EventTemplate;
use super::usage::{TokenCounts, Usage};
use crate::Api;
use crate::json::{self, Kind};

/// An event is usually one token, but engines can put several in one. Tokens average fewer bytes than
/// this, so text length over it is a lower bound on the tokens of a stream that reports no usage.
const MOST_BYTES_PER_TOKEN: u64 = 6;
/// The engines that count each choice by itself take far fewer.
const MAX_CHOICES: usize = 1024;

/// An error that the backend sent inside the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamError {
    Overloaded,
    /// The request is at fault.
    Invalid,
    Other,
}

impl StreamError {
    /// From the error as the engine wrote it.
    pub fn of(error: &[u8]) -> Self {
        let (mut is_overloaded, mut is_invalid) = (false, false);
        let _ = json::walk(error, |node| match (node.key, node.text()) {
            // TGI gives 422 in a chat stream whatever the cause, so only its message tells.
            (b"code" | b"http_status_code", _) if node.kind == Kind::Number => {
                is_overloaded |= matches!(node.raw, b"429" | b"503");
                is_invalid |= matches!(node.raw, b"400" | b"413");
            }
            (b"error_type" | b"type", text) => {
                is_overloaded |= text.starts_with(b"overloaded");
                is_invalid |= matches!(text, b"validation" | b"invalid_request_error");
            }
            (b"message", text) => {
                is_overloaded |= text == b"Model is overloaded";
                is_invalid |= text.starts_with(b"Input validation error");
            }
            _ => {}
        });
        match (is_overloaded, is_invalid) {
            (true, _) => Self::Overloaded,
            (_, true) => Self::Invalid,
            _ => Self::Other,
        }
    }
}

pub struct EventMeter {
    api: Api,
    /// We asked for the usage and the client did not.
    hide_usage: bool,
    framer: EventFramer,
    /// Part of the current event has been passed on.
    pub is_mid_event: bool,
    /// The latest event that was a token and nothing else.
    template: EventTemplate,
    chunks: u64,
    text_bytes: u64,
    counts: TokenCounts,
    /// TGI and llama.cpp count each choice by itself.
    by_choice: BTreeMap<u32, TokenCounts>,
    /// The request's sequences, and how many of them share each prompt.
    sequences: (u64, u64),
    /// How many choices have finished, and the latest of them.
    finished: (u64, u32),
    /// llama.cpp's event with a finish reason, until the next shows whether it is to get the `timings`.
    finish: Option<Vec<u8>>,
    pub error: Option<StreamError>,
    /// The API's last event has passed.
    pub is_complete: bool,
}

/// What one event holds.
#[derive(Default)]
struct EventContent<'a> {
    text_bytes: usize,
    texts: usize,
    /// Where its last text lies.
    text: Range<usize>,
    counts: Option<json::Node<'a>>,
    timings: Option<json::Node<'a>>,
    no_choices: bool,
    finishes: u64,
    index: u32,
    is_error: bool,
    is_last: bool,
}

impl EventMeter {
    pub fn new(api: Api, hide_usage: bool) -> Self {
        Self {
            api,
            hide_usage,
            framer: EventFramer::default(),
            is_mid_event: false,
            template: EventTemplate::default(),
            chunks: 0,
            text_bytes: 0,
            counts: TokenCounts::default(),
            by_choice: BTreeMap::new(),
            sequences: (1, 1),
            finished: (0, 0),
            finish: None,
            error: None,
            is_complete: false,
        }
    }

    /// For a request with this many `sequences`, of which `copies` share each prompt.
    pub fn of_sequences(self, sequences: u64, copies: u64) -> Self {
        Self { sequences: (sequences, copies.max(1)), ..self }
    }

    /// Whether a choice that was asked for has no finish reason yet, while another has.
    pub fn lacks_choices(&self) -> bool {
        (1..self.sequences.0).contains(&self.finished.0)
    }

    /// Output tokens seen so far.
    pub fn tokens(&self) -> u64 {
        self.chunks.max(self.text_bytes / MOST_BYTES_PER_TOKEN)
    }

    pub fn usage(&self) -> Option<Usage> {
        self.counts.usage().or_else(|| {
            let sum =
                self.by_choice.values().filter_map(|counts| counts.usage()).reduce(|a, b| {
                    Usage {
                        prompt: a.prompt + b.prompt,
                        output: a.output + b.output,
                        cached: a.cached.zip(b.cached).map(|(a, b)| a + b),
                    }
                })?;
            // Copies of a prompt take it from the cache, and it is charged once. TGI makes no copies.
            let (sequences, copies) = self.sequences;
            let copies = if self.by_choice.len() as u64 * copies > sequences { copies } else { 1 };
            let prompt = sum.prompt / copies;
            let cached = sum.cached.map(|cached| cached.saturating_sub(sum.prompt - prompt));
            Some(Usage { prompt, cached, ..sum })
        })
    }

    /// Returns the events that `chunk` completes, less anything the client did not ask for.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        if self.framer.held() == 0 && self.finish.is_none() && self.count_by_template(&chunk) {
            return chunk;
        }
        let mut output = Vec::new();
        match self.framer.feed(chunk) {
            Framed::Events(whole) => {
                for event in events(&whole) {
                    self.pass(event, &mut output);
                    self.is_mid_event = false;
                }
            }
            Framed::Piece(piece) => {
                self.is_mid_event = true;
                output = [&self.finish.take().unwrap_or_default(), &piece[..]].concat();
            }
        }
        output.into()
    }

    /// What is left when the stream has ended.
    pub fn flush(&mut self) -> Bytes {
        let (rest, mut output) = (self.framer.flush(), Vec::new());
        self.pass(&rest, &mut output);
        output.extend(self.finish.take().unwrap_or_default());
        output.into()
    }

    fn count(&mut self, text_bytes: usize) {
        self.chunks += u64::from(text_bytes > 0);
        self.text_bytes += text_bytes as u64;
    }

    /// Counts the event and returns true if it matches the template.
    fn count_by_template(&mut self, event: &[u8]) -> bool {
        self.template.text_of(event).map(|text| self.count(json::unescape(text).len())).is_some()
    }

    /// Meters one event, and adds to `output` what the client is to see now.
    fn pass(&mut self, event: &[u8], output: &mut Vec<u8>) {
        let mut held = self.finish.take().unwrap_or_default();
        let read = self.read(event).filter(|_| self.hide_usage);
        let shown: &[&[u8]] = match &read {
            Some((at, EventContent { counts: Some(node), .. }))
                if self.api == Api::GenerateStream =>
            {
                &[&event[..at + node.value().start], b"null", &event[at + node.value().end..]]
            }
            Some((at, EventContent { counts: Some(_), no_choices: true, timings, .. })) => {
                // Had it not been asked for usage, llama.cpp would have put these in its finishing event.
                if let Some((timings, end)) = timings.zip(memchr::memrchr(b'}', &held)) {
                    held.splice(end..end, [b",", &event[*at..][timings.member()]].concat());
                }
                &[]
            }
            Some((_, EventContent { finishes: 1.., timings: None, .. }))
                if self.api == Api::Chat =>
            {
                self.finish = Some(event.to_vec());
                &[]
            }
            _ => &[event],
        };
        output.extend(held);
        shown.iter().for_each(|piece| output.extend_from_slice(piece));
    }

    /// Meters one event. Unless it is a known kind, returns where its data starts and what that holds.
    fn read<'a>(&mut self, event: &'a [u8]) -> Option<(usize, EventContent<'a>)> {
        if self.count_by_template(event) {
            return None;
        }
        let (offset, data) = data_of(event)?;
        if data.trim_ascii() == b"[DONE]" {
            self.is_complete = true;
            return None;
        }
        let content = parse_event(self.api, data)?;
        self.count(content.text_bytes);
        if content.is_one_token() {
            self.template.learn(event, offset + content.text.start..offset + content.text.end);
        }
        self.is_complete |= content.is_last;
        if content.is_error {
            self.error = Some(StreamError::of(data));
        }
        if content.finishes > 0 {
            self.finished = (self.finished.0 + content.finishes, content.index);
        }
        if let Some(counts) = content.counts.and_then(|node| TokenCounts::parse(node.raw)) {
            let choice = match content.no_choices {
                true => content.timings.map(|_| self.finished.1),
                false => (self.api == Api::Completions).then_some(content.index),
            };
            match choice.filter(|_| self.by_choice.len() < MAX_CHOICES) {
                Some(choice) => _ = self.by_choice.insert(choice, counts),
                None => self.counts = counts.or(self.counts),
            }
        }
        Some((offset, content))
    }
}

fn parse_event(api: Api, data: &[u8]) -> Option<EventContent<'_>> {
    let mut content = EventContent::default();
    json::walk(data, |node| match (node.key, node.kind) {
        // The Responses API repeats all its text in later events, but never as a `delta`.
        (b"delta", Kind::String) => content.add_text(&node),
        (
            b"content" | b"text" | b"reasoning" | b"reasoning_content" | b"arguments" | b"thinking"
            | b"partial_json",
            Kind::String,
        ) if api != Api::Responses => content.add_text(&node),
        (b"choices", Kind::Array) if node.depth == 1 => content.no_choices = node.is_empty_array(),
        (b"index", Kind::Number) if node.depth == 3 => {
            content.index = serde_json::from_slice(node.raw).unwrap_or(0);
        }
        (b"finish_reason", Kind::String) if node.depth == 3 => {
            content.finishes += u64::from(!node.text().is_empty())
        }
        (b"timings", Kind::Object) if node.depth == 1 => content.timings = Some(node),
        (b"error", Kind::Object | Kind::String) if node.depth <= 2 => content.is_error = true,
        (b"generated_text", Kind::String) if node.depth == 1 => content.is_last = true,
        (b"type", Kind::String) if node.depth == 1 => {
            content.is_error |= node.text() == b"error";
            content.is_last |= matches!(
                node.text(),
                b"message_stop" | b"response.completed" | b"response.incomplete"
            );
        }
        (key, Kind::Object) if node.depth <= 2 && TokenCounts::is_field(key) => {
            content.counts = Some(node)
        }
        _ => {}
    })
    .ok()?;
    Some(content)
}

impl EventContent<'_> {
    fn add_text(&mut self, node: &json::Node) {
        if !node.text().is_empty() {
            self.text_bytes += node.text_bytes();
            self.texts += 1;
            self.text = node.value().start + 1..node.value().end - 1;
        }
    }

    fn is_one_token(&self) -> bool {
        self.texts == 1
            && self.finishes == 0
            && self.counts.is_none()
            && !self.is_error
            && !self.is_last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VLLM: &str = include_str!("../../fixtures/vllm-chat-stream.sse");
    const LLAMA: &str = include_str!("../../fixtures/llama-cpp-chat-stream.sse");

    fn run(api: Api, hide_usage: bool, pieces: &[&str]) -> (String, EventMeter) {
        let mut meter = EventMeter::new(api, hide_usage);
        let mut out: Vec<Bytes> =
            pieces.iter().map(|piece| meter.feed(piece.to_string().into())).collect();
        out.push(meter.flush());
        (String::from_utf8(out.concat()).unwrap(), meter)
    }

    fn counted(meter: &EventMeter) -> (u64, u64) {
        meter.usage().map(|usage| (usage.prompt, usage.output)).unwrap()
    }

    #[test]
    fn real_streams_give_the_same_bytes_and_charge_at_every_split() {
        for (capture, newline) in [(VLLM, "\n"), (VLLM, "\r\n"), (LLAMA, "\n")] {
            let mut without = String::new();
            for event in capture.split_inclusive("\n\n") {
                match (event.contains("\"usage\""), event.find(",\"timings\"")) {
                    (true, Some(at)) => without.replace_range(without.len() - 3.., &event[at..]),
                    (true, None) => {}
                    (false, _) => without += event,
                }
            }
            let (stream, without) =
                (capture.replace('\n', newline), without.replace('\n', newline));
            for at in (0..stream.len()).filter(|at| at % 7 == 0 || stream.len() - at < 700) {
                for (hide_usage, expected) in [(false, &stream), (true, &without)] {
                    let (out, meter) = run(Api::Chat, hide_usage, &[&stream[..at], &stream[at..]]);
                    assert_eq!(
                        (&out, counted(&meter), meter.tokens()),
                        (expected, (37, 16), 16),
                        "split at {at}"
                    );
                    assert!(meter.is_complete);
                }
            }
        }
    }

    #[test]
    fn most_events_of_real_streams_are_known_by_their_template() {
        for capture in [VLLM, LLAMA] {
            let mut meter = EventMeter::new(Api::Chat, false);
            let known = capture.split_inclusive("\n\n").filter(|event| {
                let is_known = meter.template.text_of(event.as_bytes()).is_some();
                meter.feed(event.to_string().into());
                is_known
            });
            assert!(known.count() >= 13);
        }
    }

    #[test]
    fn events_that_hold_more_than_one_text_are_read_in_full_each_time() {
        let event = |more: &str| format!("data: {{{more}\"text\":\"abc\"}}\n\n");
        let two = event(r#""reasoning":"123456789","#);
        assert_eq!(run(Api::Chat, false, &[&two, &two, &two]).1.tokens(), 6);
        let usage = event(r#""choices":[],"usage":{"prompt_tokens":1},"#);
        assert_eq!(run(Api::Chat, true, &[&usage, &usage]).0, "");
    }

    #[test]
    fn anthropic_input_includes_what_was_cached() {
        let (_, meter) = run(
            Api::Messages,
            false,
            &[
                "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":1,\"cache_read_input_tokens\":36,\"output_tokens\":0}}}\n\n",
                ": ping\n\nevent: message_delta\ndata: {\"usage\":{\"output_tokens\":9}}\n\n",
            ],
        );
        assert_eq!(counted(&meter), (37, 9));
    }

    #[test]
    fn tgi_completions_add_up_their_prompts() {
        let last = |index| {
            format!(
                "data:{{\"choices\":[{{\"index\":{index},\"text\":\"a\"}}],\"usage\":{{\"prompt_tokens\":5,\"completion_tokens\":7}}}}\n\n"
            )
        };
        let (out, meter) = run(Api::Completions, true, &[&last(0), &last(1)]);
        assert_eq!((out, counted(&meter)), (last(0) + &last(1), (10, 14)));
    }

    #[test]
    fn llama_cpp_s_choices_add_up_and_share_their_prompt() {
        let choice = |index| {
            let usage = r#"{"choices":[],"usage":{"prompt_tokens":31,"completion_tokens":7}}"#;
            format!(
                "data: {{\"choices\":[{{\"finish_reason\":\"stop\",\"index\":{index}}}]}}\n\ndata: {usage}\n\n"
            )
        };
        let mut meter = EventMeter::new(Api::Chat, false).of_sequences(2, 2);
        meter.feed(choice(1).into());
        assert!(meter.lacks_choices());
        meter.feed(choice(0).replace("\"usage\"", "\"timings\":{},\"usage\"").into());
        assert!(!meter.lacks_choices());
        assert_eq!(counted(&meter), (31, 7));
        let mut meter = EventMeter::new(Api::Chat, false).of_sequences(2, 2);
        meter
            .feed((choice(1) + &choice(0)).replace("\"usage\"", "\"timings\":{},\"usage\"").into());
        assert_eq!(counted(&meter), (31, 14));
    }

    #[test]
    fn batched_chunks_are_counted_by_their_length() {
        let event = format!(
            "data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n",
            "word ".repeat(600)
        );
        assert_eq!(run(Api::Chat, true, &[&event]).1.tokens(), 500);
    }

    #[test]
    fn each_engine_s_overload_is_told_from_other_errors() {
        let fault = |data: &str| run(Api::Chat, false, &[&format!("data: {data}\n\n")]).1.error;
        assert_eq!(
            fault(r#"{"error":{"message":"Model is overloaded","http_status_code":422}}"#),
            Some(StreamError::Overloaded)
        );
        assert_eq!(
            fault(r#"{"error":"Model is overloaded","error_type":"overloaded"}"#),
            Some(StreamError::Overloaded)
        );
        assert_eq!(
            fault(r#"{"error":{"message":"The request queue is full.","code":503}}"#),
            Some(StreamError::Overloaded)
        );
        assert_eq!(
            fault(r#"{"error":{"message":"too long","code":400}}"#),
            Some(StreamError::Invalid)
        );
        assert_eq!(fault(r#"{"choices":[{"delta":{"content":"error"}}],"error":null}"#), None);
    }

    #[test]
    fn an_endless_event_is_passed_on_and_not_held() {
        let piece = "x".repeat(1 << 20);
        let mut meter = EventMeter::new(Api::Chat, false);
        let passed: usize = (0..20).map(|_| meter.feed(piece.clone().into()).len()).sum();
        assert!(passed >= 15 << 20 && meter.framer.held() <= crate::reply::MAX_EVENT);
    }
}
