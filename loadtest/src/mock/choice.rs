//! The text of one choice as it is generated, and how it ends.

use crate::engine::Token;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended by itself.
    Natural,
    /// The text reached this stop string.
    Stop(String),
    /// The request's limit, or the context's.
    Length,
    /// The server is shutting down.
    Abort,
}

/// The strings that end a choice.
#[derive(Default)]
pub struct Stops {
    pub strings: Vec<String>,
    pub include_in_output: bool,
}

pub struct Choice {
    source: Box<dyn Iterator<Item = &'static str> + Send>,
    /// The model ends by itself after this many tokens.
    natural_length: Option<u32>,
    /// ASCII, and bounded by the context length.
    pub text: String,
    /// How many bytes of `text` have been streamed.
    sent: usize,
    pub tokens: u32,
    pub finish: Option<Finish>,
}

impl Choice {
    pub fn new(
        source: impl Iterator<Item = &'static str> + Send + 'static,
        natural_length: Option<u32>,
    ) -> Self {
        let source = Box::new(source);
        Self { source, natural_length, text: String::new(), sent: 0, tokens: 0, finish: None }
    }

    /// Appends the next token. As in vLLM, stop strings are matched in the output alone.
    pub fn push(&mut self, token: Token, stops: &Stops) {
        self.tokens += 1;
        if self.natural_length == Some(0) {
            self.finish = Some(Finish::Natural);
            return;
        }
        let before = self.text.len();
        self.text.extend(self.source.next());
        let find = |stop: &String| {
            let from = before.saturating_sub(stop.len() - 1);
            Some((from + self.text[from..].find(stop)?, stop.clone()))
        };
        if let Some((at, stop)) = stops.strings.iter().find_map(find) {
            self.text.truncate(if stops.include_in_output { at + stop.len() } else { at });
            self.finish = Some(Finish::Stop(stop));
        } else if token.is_last {
            let is_natural = self.natural_length == Some(self.tokens);
            self.finish = Some(if is_natural { Finish::Natural } else { Finish::Length });
        }
    }

    /// The text to stream now. Until the choice ends, vLLM holds back one character less than
    /// the longest stop string, whether or not they could begin one.
    pub fn take_unsent(&mut self, stops: &Stops) -> String {
        let holds_back = self.finish.is_none() && !stops.include_in_output;
        let longest = stops.strings.iter().map(|stop| stop.len() - 1).max();
        let end = self.text.len().saturating_sub(longest.filter(|_| holds_back).unwrap_or(0));
        let from = std::mem::replace(&mut self.sent, end);
        self.text[from.min(end)..end].to_owned()
    }
}
