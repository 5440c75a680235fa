//! Meters a stream of server-sent events, and passes them on whole.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::framer::{EventFramer, Framed, data_of, event_ends};
use super::template::EventTemplate;
use super::usage::{TokenCounts, Usage};
use crate::Api;
use crate::json::{self, Kind};

/// An event is usually one token, but engines can put several in one. Tokens average fewer bytes than
/// this, so text length over it is a lower bound on the tokens of a stream that reports no usage.
const MOST_BYTES_PER_TOKEN: u64 = 6;
/// vLLM takes no more prompts in one request.
const MAX_PROMPTS: usize = 1024;

/// An error that the backend sent inside the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamError {
    Overloaded,
    Other,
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
    /// TGI counts each prompt of a completion by itself.
    by_prompt: BTreeMap<u32, TokenCounts>,
    pub error: Option<StreamError>,
    /// The API's last event has passed.
    pub is_complete: bool,
}

/// What one event holds.
#[derive(Default)]
struct EventContent<'a> {
    text_bytes: usize,
    /// Where its last text lies.
    text: Range<usize>,
    counts: Option<json::Node<'a>>,
    no_choices: bool,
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
            by_prompt: BTreeMap::new(),
            error: None,
            is_complete: false,
        }
    }

    /// Output tokens seen so far.
    pub fn tokens(&self) -> u64 {
        self.chunks.max(self.text_bytes / MOST_BYTES_PER_TOKEN)
    }

    pub fn usage(&self) -> Option<Usage> {
        self.counts.usage().or_else(|| {
            self.by_prompt.values().filter_map(|counts| counts.usage()).reduce(|a, b| Usage {
                prompt: a.prompt + b.prompt,
                output: a.output + b.output,
                cached: a.cached.zip(b.cached).map(|(a, b)| a + b),
            })
        })
    }

    /// Returns the events that `chunk` completes, less anything the client did not ask for.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        if self.framer.held() == 0 && self.count_by_template(&chunk) {
            return chunk;
        }
        let complete = match self.framer.feed(chunk) {
            Framed::Events(events) => events,
            Framed::Piece(piece) => {
                self.is_mid_event = true;
                return piece;
            }
        };
        let (mut edited, mut copied, mut start) = (Vec::new(), 0, 0);
        for end in event_ends(&complete) {
            if let Some((gone, with)) = self.read(&complete[start..end]) {
                edited.extend_from_slice(&complete[copied..start + gone.start]);
                edited.extend_from_slice(with);
                copied = start + gone.end;
            }
            (start, self.is_mid_event) = (end, false);
        }
        if copied == 0 {
            return complete;
        }
        edited.extend_from_slice(&complete[copied..]);
        edited.into()
    }

    /// What is left when the stream has ended without a final blank line.
    pub fn flush(&mut self) -> Bytes {
        let rest = self.framer.flush();
        match self.read(&rest) {
            Some((gone, with)) => [&rest[..gone.start], with, &rest[gone.end..]].concat().into(),
            None => rest,
        }
    }

    fn count(&mut self, text_bytes: usize) {
        self.chunks += u64::from(text_bytes > 0);
        self.text_bytes += text_bytes as u64;
    }

    /// Counts the event and returns true if it matches the template.
    fn count_by_template(&mut self, event: &[u8]) -> bool {
        self.template.text_of(event).map(|text| self.count(text.len())).is_some()
    }

    /// Meters one event. If the client must not see all of it, returns a range and its replacement.
    fn read(&mut self, event: &[u8]) -> Option<(Range<usize>, &'static [u8])> {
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
            self.error = Some(if says_overloaded(data) {
                StreamError::Overloaded
            } else {
                StreamError::Other
            });
        }
        let node = content.counts?;
        let counts = TokenCounts::parse(node.raw)?;
        if self.api == Api::Completions && !content.no_choices && self.by_prompt.len() < MAX_PROMPTS
        {
            self.by_prompt.insert(content.index, counts);
        } else {
            self.counts = counts.or(self.counts);
        }
        match (self.hide_usage, self.api) {
            (true, Api::GenerateStream) => {
                Some((offset + node.value().start..offset + node.value().end, b"null"))
            }
            (true, _) if content.no_choices => Some((0..event.len(), b"")),
            _ => None,
        }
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
        (b"index", Kind::Number) if node.depth == 3 && api == Api::Completions => {
            content.index = serde_json::from_slice(node.raw).unwrap_or(0);
        }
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
            self.text_bytes += node.text().len();
            self.text = node.value().start + 1..node.value().end - 1;
        }
    }

    fn is_one_token(&self) -> bool {
        let has_one_text = self.text_bytes > 0 && self.text_bytes == self.text.len();
        has_one_text && self.counts.is_none() && !self.is_error && !self.is_last
    }
}

/// Whether an error event means overload. SGLang and vLLM give a status code; TGI only a message.
pub fn says_overloaded(data: &[u8]) -> bool {
    let mut found = false;
    let _ = json::walk(data, |node| {
        found |= match node.key {
            b"code" | b"http_status_code" => matches!(node.raw, b"429" | b"503"),
            b"error_type" | b"type" => node.text().starts_with(b"overloaded"),
            b"message" => node.text() == b"Model is overloaded",
            _ => false,
        };
    });
    found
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
            let without: String = capture
                .split_inclusive("\n\n")
                .filter(|event| !event.contains("\"usage\""))
                .collect();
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
            Some(StreamError::Other)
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
