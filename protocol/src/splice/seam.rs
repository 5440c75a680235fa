//! Checks the first text of a new leg against the text that the client already has.

/// A leg that begins with this much of the answer's own beginning has started again. Less may be chance.
const OPENING_CHARS: usize = 48;
/// An answer that has already repeated this much of its beginning may well do so again.
const REPEATED_CHARS: usize = 16;

pub struct Seam {
    /// White space that the client has and the leg's prompt lacks, so that the model may write it again. Last first.
    repeated_space: Vec<char>,
    /// The answer's beginning, unless it is too short or the answer repeats it anyway.
    opening: Option<String>,
    /// Stop strings whose start the client already has, each with the length of that start. An engine
    /// looks for them only in new text.
    open_stops: Vec<(String, usize)>,
    /// The leg's text so far.
    text: String,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// More text is needed to tell.
    Undecided,
    Continues,
    StartsAgain,
    /// The leg completes this stop string.
    Stops(String),
}

impl Seam {
    pub fn new(delivered: &str, stops: &[String]) -> Self {
        let answer = delivered.trim_start();
        let opening: String = answer.trim_end().chars().take(OPENING_CHARS).collect();
        let start: String = opening.chars().take(REPEATED_CHARS).collect();
        let is_telling =
            opening.chars().count() == OPENING_CHARS && answer.rfind(&start) == Some(0);
        let open_stops = stops.iter().flat_map(|stop| {
            let starts = stop.char_indices().skip(1).map(|(length, _)| length);
            starts
                .filter(|&length| delivered.ends_with(&stop[..length]))
                .map(|length| (stop.clone(), length))
        });
        Self {
            repeated_space: delivered[delivered.trim_end().len()..].chars().rev().collect(),
            opening: is_telling.then_some(opening),
            open_stops: open_stops.collect(),
            text: String::new(),
        }
    }

    /// Takes the leg's next text. Returns it less any white space that the client already has.
    pub fn push<'a>(&mut self, mut text: &'a str) -> &'a str {
        while let Some((space, next)) =
            self.repeated_space.pop_if(|_| !text.is_empty()).zip(text.chars().next())
        {
            match space == next {
                true => text = &text[next.len_utf8()..],
                false => self.repeated_space.clear(),
            }
        }
        self.text.push_str(text);
        text
    }

    pub fn finding(&self) -> Finding {
        let (text, words) = (self.text.as_str(), self.text.trim_start());
        let rests = || self.open_stops.iter().map(|(stop, length)| (stop, &stop[*length..]));
        if let Some((stop, _)) = rests().find(|(_, rest)| text.starts_with(rest)) {
            return Finding::Stops(stop.clone());
        }
        match &self.opening {
            Some(opening) if words.starts_with(opening) => Finding::StartsAgain,
            Some(opening) if opening.starts_with(words) => Finding::Undecided,
            _ if !self.repeated_space.is_empty()
                || rests().any(|(_, rest)| rest.starts_with(text)) =>
            {
                Finding::Undecided
            }
            _ => Finding::Continues,
        }
    }
}
