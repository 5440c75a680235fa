//! Checks the first text of a new leg against the text that the client already has.

/// A leg has started again if it begins with the answer so far, or with this much of it.
const OPENING_CHARS: usize = 48;
/// Less than a word, such as "ha", "1" or "**", is often followed by itself.
const LEAST_LETTERS: usize = 3;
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
        let opening: String = delivered.trim_end().chars().take(OPENING_CHARS).collect();
        let start: String = opening.trim_start().chars().take(REPEATED_CHARS).collect();
        // An answer that repeats itself leaves a space between, and one that starts again does not. So even one
        // word tells, unless the answer began with a space.
        let is_telling = match opening.starts_with(char::is_whitespace) {
            true => opening.chars().count() == OPENING_CHARS,
            false => opening.chars().filter(|char| char.is_alphabetic()).count() >= LEAST_LETTERS,
        };
        let is_telling = is_telling && delivered.trim_start().rfind(&start) == Some(0);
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
        let text = self.text.as_str();
        let rests = || self.open_stops.iter().map(|(stop, length)| (stop, &stop[*length..]));
        if let Some((stop, _)) = rests().find(|(_, rest)| text.starts_with(rest)) {
            return Finding::Stops(stop.clone());
        }
        match &self.opening {
            Some(opening) if text.starts_with(opening) => Finding::StartsAgain,
            Some(opening) if opening.starts_with(text) => Finding::Undecided,
            _ if !self.repeated_space.is_empty()
                || rests().any(|(_, rest)| rest.starts_with(text)) =>
            {
                Finding::Undecided
            }
            _ => Finding::Continues,
        }
    }
}
