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
    /// `None` for a value that is not in the spec.
    variables: BTreeMap<String, Option<String>>,
    has_env_from: bool,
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

impl CommandLine {
    /// The variable `extra`, if it is set, holds further arguments.
    pub fn of(container: &Container, extra: &str) -> Self {
        let has_env_from = !container.env_from.is_empty();
        let mut line = Self {
            words: Vec::new(),
            variables: BTreeMap::new(),
            has_env_from,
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
        for text in given().chain(&extra) {
            match line.fill(text, &mut room) {
                Some(filled) => {
                    line.words.extend(split(&filled).take(MAX_WORDS - line.words.len()))
                }
                None => line.is_cut_short = true,
            }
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
                None => default.filter(|_| !self.has_env_from),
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
            let letters = flag.chars().map(|letter| if letter == '_' { '-' } else { letter });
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

    /// Whether the words after the first `skipped` may stand for flags that cannot be seen, as
    /// `$EXTRA_ARGS` does.
    pub fn may_hide_flags(&self, skipped: usize) -> bool {
        let takes_value = |word: &str| {
            let is_switch = SWITCHES.iter().any(|switch| word.starts_with(switch));
            word == "serve" || (word.starts_with('-') && !word.contains('=') && !is_switch)
        };
        let mut pairs = self.words.windows(2).skip(skipped);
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
    assert!(line.may_hide_flags(0));
}
