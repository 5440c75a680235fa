//! A container's command line, with its variables filled in as far as the pod's spec allows.

use std::collections::BTreeMap;

use super::pod::Container;

/// Only so much is read, since variables can multiply a command line's size.
const MAX_WORD: usize = 1 << 16;
const MAX_WORDS: usize = 4096;
const MAX_TEXT: usize = 1 << 20;
/// Flags that start so take no value.
const SWITCHES: [&str; 5] = ["--enable", "--disable", "--enforce", "--trust", "--no-"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Setting<T> {
    #[default]
    Unset,
    /// It is set to something that only the running container knows.
    Unreadable,
    Given(T),
}

impl<T> Setting<T> {
    pub fn given(self) -> Option<T> {
        if let Self::Given(value) = self { Some(value) } else { None }
    }

    pub fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::Unset) { other() } else { self }
    }

    /// Converts the value. One that `read` rejects is unreadable.
    pub fn parse<U>(self, read: impl FnOnce(T) -> Option<U>) -> Setting<U> {
        match self {
            Self::Unset => Setting::Unset,
            Self::Unreadable => Setting::Unreadable,
            Self::Given(value) => read(value).map_or(Setting::Unreadable, Setting::Given),
        }
    }
}

pub struct CommandLine {
    /// Scripts for `sh -c` are split too. A reference that cannot be filled in is left as it is.
    pub words: Vec<String>,
    /// The positions in `words` at which a script's further commands start.
    starts: Vec<usize>,
    /// `None` for a value that is not in the spec.
    variables: BTreeMap<String, Option<String>>,
    /// Whether `envFrom`, or a file that its script reads in, may set further variables.
    pub has_hidden_variables: bool,
    is_cut_short: bool,
}

fn is_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn is_unfilled(text: &str) -> bool {
    text.contains(['$', '`'])
}

fn split(text: &str) -> impl Iterator<Item = String> + use<> {
    let words =
        shlex::split(text).unwrap_or_else(|| text.split_whitespace().map(str::to_owned).collect());
    let words = words.into_iter().map(|word| word.trim_end_matches([';', '&']).to_owned());
    words.filter(|word| !word.is_empty())
}

/// Splits a script at each `;`, `&`, `|` and line end that is not quoted, and drops its comments.
fn commands(script: &str) -> Vec<&str> {
    let (bytes, mut all) = (script.as_bytes(), Vec::new());
    let (mut start, mut at, mut closers) = (0, 0, Vec::new());
    while let Some(&letter) = bytes.get(at) {
        let (before, after) = (at.checked_sub(1).map_or(b' ', |at| bytes[at]), bytes.get(at + 1));
        match (closers.last().copied(), letter) {
            (Some(closer), _) if closer == letter => _ = closers.pop(),
            (Some(b'\''), _) => {}
            (_, b'\\') => at += 1,
            (_, b'(') if before == b'$' => closers.push(b')'),
            (Some(b'"'), _) => {}
            (_, b'\'' | b'"' | b'`') => closers.push(letter),
            (None, b'#') if before.is_ascii_whitespace() => {
                all.push(&script[start..at]);
                at = script[at..].find('\n').map_or(script.len(), |length| at + length);
                start = at;
            }
            // A redirection, as in `2>&1`.
            (None, b'&') if before == b'>' || after == Some(&b'>') => {}
            (None, b';' | b'&' | b'|' | b'\n') => {
                all.push(&script[start..at]);
                start = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    all.push(&script[start..]);
    all
}

/// Whether a command takes variables from a file, other than a Python environment's.
fn reads_variables(command: &str) -> bool {
    let mut words =
        command.split_whitespace().skip_while(|word| ["then", "else", "do", "{"].contains(word));
    match words.next() {
        Some("source" | "." | "eval") => !command.trim_end().ends_with("activate"),
        Some("export") => words.any(|word| word.starts_with(['$', '`'])),
        _ => false,
    }
}

impl CommandLine {
    /// The rest of the command that has the word at this position.
    pub fn command_from(&self, at: usize) -> &[String] {
        let next = self.starts.partition_point(|start| *start <= at);
        &self.words[at..self.starts.get(next).copied().unwrap_or(self.words.len())]
    }

    /// Drops every word but those, so that other programs' flags are not read.
    pub fn narrow_to(&mut self, at: usize) {
        self.words = self.command_from(at).to_vec();
        self.starts.clear();
    }

    /// The variable `extra`, if it is set, holds further arguments.
    pub fn of(container: &Container, extra: &str) -> Self {
        let mut line = Self {
            words: Vec::new(),
            variables: BTreeMap::new(),
            starts: Vec::new(),
            has_hidden_variables: !container.env_from.is_empty(),
            is_cut_short: false,
        };
        let mut room = MAX_TEXT;
        for variable in container.env.iter().take(MAX_WORDS) {
            let value =
                line.fill(&variable.value, &mut room).filter(|_| variable.value_from.is_none());
            line.variables.insert(variable.name.clone(), value);
        }
        let given = || container.command.iter().chain(&container.args).take(MAX_WORDS);
        let scripts =
            given().filter(|text| text.len() <= MAX_WORD && text.contains(char::is_whitespace));
        line.has_hidden_variables |=
            scripts.clone().flat_map(|script| commands(script)).any(reads_variables);
        for word in scripts.flat_map(|script| split(script)).take(MAX_WORDS) {
            let assigned = word.split_once('=').filter(|(name, _)| name.chars().all(is_name));
            if let Some((name, value)) = assigned {
                // Of two values, a script may take either.
                let is_only = !line.variables.contains_key(name);
                let value = line.fill(value, &mut room).filter(|_| is_only);
                line.variables.insert(name.to_owned(), value);
            }
        }
        let extra = line.variables.contains_key(extra).then(|| format!("$({extra})"));
        let mut is_value = false;
        for text in given().chain(&extra) {
            let filled = line.fill(text, &mut room);
            line.is_cut_short |= filled.is_none();
            let filled = filled.unwrap_or_default();
            // A flag's value, such as a chat template, is no script.
            let parts =
                if is_value || text.starts_with('-') { vec![&*filled] } else { commands(&filled) };
            for (index, part) in parts.into_iter().enumerate() {
                if index > 0 && line.starts.last() != Some(&line.words.len()) {
                    line.starts.push(line.words.len());
                }
                line.words.extend(split(part).take(MAX_WORDS - line.words.len()));
            }
            is_value = text.starts_with("--") && text.len() > 2 && !text.contains('=');
        }
        line.is_cut_short |= line.words.len() == MAX_WORDS;
        line
    }

    /// Fills in `$(NAME)`, `$NAME`, `${NAME}` and `${NAME:-DEFAULT}`. Returns `None` if the result
    /// is too long, or more than is left of `room`.
    fn fill(&self, text: &str, room: &mut usize) -> Option<String> {
        let mut parts = text.split('$');
        let mut filled = parts.next()?.to_owned();
        for part in parts {
            let enclosed = |open: char, close: char| part.strip_prefix(open)?.split_once(close);
            let bare = || part.split_at(part.find(|letter| !is_name(letter)).unwrap_or(part.len()));
            let (inner, rest) = enclosed('(', ')').or(enclosed('{', '}')).unwrap_or_else(bare);
            let (name, default) = inner
                .split_once(":-")
                .map_or((inner, None), |(name, default)| (name, Some(default)));
            let value = match self.variables.get(name) {
                Some(Some(value)) if value.is_empty() => default.or(Some("")),
                Some(value) => value.as_deref(),
                None => default.filter(|_| !self.has_hidden_variables),
            };
            filled.extend(value.map_or(["$", part], |value| [value, rest]));
            if filled.len() > MAX_WORD {
                break;
            }
        }
        *room = room.checked_sub(filled.len().min(MAX_WORD))?;
        Some(filled).filter(|filled| filled.len() <= MAX_WORD)
    }

    /// The position of the last flag of this name, and its value if that follows a `=`.
    fn find(&self, name: &str) -> Option<(usize, Option<&str>)> {
        self.words.iter().enumerate().rev().find_map(|(at, word)| {
            let flag = word.strip_prefix('-')?.trim_start_matches('-');
            let (flag, value) =
                flag.split_once('=').map_or((flag, None), |(flag, value)| (flag, Some(value)));
            // vLLM takes the fields of a JSON value as `--name.field`.
            let letters = flag
                .split('.')
                .next()?
                .chars()
                .map(|letter| if letter == '_' { '-' } else { letter });
            letters.eq(name.chars()).then_some((at, value))
        })
    }

    pub fn has_flag(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn has_variable_starting(&self, prefix: &str) -> bool {
        self.variables.keys().any(|name| name.starts_with(prefix))
    }

    /// The value of the flag `--some-name`, or else of the variable `SOME_NAME`, as TGI and NIM read it.
    pub fn setting(&self, name: &str) -> Setting<&str> {
        let value = match self.find(name) {
            Some((at, value)) => value.or(self.words.get(at + 1).map(String::as_str)),
            None => match self.variables.get(&name.to_ascii_uppercase().replace('-', "_")) {
                Some(value) => value.as_deref(),
                None => return Setting::Unset,
            },
        };
        match value {
            Some("") => Setting::Unset,
            Some(value) if !is_unfilled(value) => Setting::Given(value),
            _ => Setting::Unreadable,
        }
    }

    /// Whether some words may stand for flags that cannot be seen, as
    /// `$EXTRA_ARGS` does.
    pub fn may_hide_flags(&self) -> bool {
        let takes_value = |word: &str| {
            let is_switch = SWITCHES.iter().any(|switch| word.starts_with(switch));
            word == "serve" || (word.starts_with('-') && !word.contains('=') && !is_switch)
        };
        let mut pairs = self.words.windows(2);
        self.is_cut_short
            || pairs.any(|pair| pair[1].starts_with(['$', '`']) && !takes_value(&pair[0]))
    }
}

#[test]
fn variables_cannot_multiply_a_command_line_without_bound() {
    let word = |count| "$(A)".repeat(count);
    let env = serde_json::json!([{"name": "A", "value": "a ".repeat(128)}]);
    let container =
        serde_json::json!({"args": [word(16_000), "kept", word(200), word(200)], "env": env});
    let line = CommandLine::of(&serde_json::from_value(container).unwrap(), "");
    assert_eq!((line.words[0].as_str(), line.words.len()), ("kept", MAX_WORDS));
    assert!(line.may_hide_flags());
}
