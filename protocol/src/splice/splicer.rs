//! Joins the streams of an answer's legs into one, and remembers what the client has been given.
//!
//! Opening events are held back until the first output, and closing events until the last event. So
//! whenever a leg breaks, the client has either nothing or an open answer, and never half of an ending.

use bytes::Bytes;
use serde_json::Value;

use super::continuation::{Continuation, Leg};
use super::edit::{Context, Identity, join};
use super::event::{Role, role_of, text_of, text_pointer};
use super::seam::{Finding, Seam};
use crate::Api;
use crate::json;
use crate::reply::{
    EventFramer, EventTemplate, Framed, MAX_EVENT, Status, StreamError, data_of, error_message,
    events,
};

/// An answer with more text than this, about 250,000 tokens, is not continued.
const MAX_TEXT: usize = 1 << 20;
/// Events held back beyond this are delivered, and the answer is then not continued.
const MAX_STAGED: usize = 64 << 10;

/// What the client has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivered {
    Nothing,
    /// The start of a plain-text answer.
    Text,
    /// Something that cannot be continued, or the whole answer.
    Other,
}

/// Why a leg is of no further use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Break {
    Aborted,
    /// The engine has no room for a later leg.
    Overloaded,
    /// An error of the engine's, with its message.
    Failed(Option<String>),
    /// The engine ignored the text so far and began another answer. The client got none of that.
    StartedAgain,
    /// A stop string was completed across the seam. One more leg is needed, to close the answer.
    Stopped,
}

pub struct Splicer {
    api: Api,
    framer: EventFramer,
    /// The first leg's latest text event.
    template: EventTemplate,
    identity: Identity,
    delivered: Delivered,
    sent: Tally,
    /// Held back, with what they will add to `sent`.
    staged: (Vec<u8>, Tally),
    /// Present from the second leg on.
    leg: Option<Box<(Leg, Option<Seam>)>>,
    stop: Option<String>,
    broken: Option<Break>,
    is_finished: bool,
}

#[derive(Default)]
struct Tally {
    /// As it is written inside a JSON string.
    text: Vec<u8>,
    text_events: u64,
    /// The latest event's, in the APIs that number them.
    number: Option<u64>,
}

impl Splicer {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            framer: EventFramer::default(),
            template: EventTemplate::default(),
            identity: Identity::default(),
            delivered: Delivered::Nothing,
            sent: Tally::default(),
            staged: Default::default(),
            leg: None,
            stop: None,
            broken: None,
            is_finished: false,
        }
    }

    pub fn delivered(&self) -> Delivered {
        self.delivered
    }

    /// Once this is set, the rest of the leg is ignored.
    pub fn broken(&self) -> Option<&Break> {
        self.broken.as_ref()
    }

    /// Whether the leg has given a finish reason or its last event.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The delivered text as the next leg's prompt has it. Many chat templates trim white space from its end.
    pub fn prefix(&self) -> String {
        unescaped(&self.sent.text).trim_end().to_owned()
    }

    /// The delivered events that had text. Most engines send one for each token.
    pub fn text_events(&self) -> u64 {
        self.sent.text_events
    }

    /// Starts a new leg, and returns its request. `body` is the first leg's, and `kept` is the number of
    /// tokens in [`prefix`](Self::prefix).
    pub fn next_leg(&mut self, request: &Continuation, body: &[u8], kept: u64) -> Option<Bytes> {
        let leg = request.leg(body, &self.prefix(), kept, self.stop.clone())?;
        let (body, seam) = (leg.body.clone(), Seam::new(&unescaped(&self.sent.text), &leg.stops));
        (self.framer, self.staged, self.broken, self.is_finished) = Default::default();
        self.leg = Some(Box::new((Leg { body: Bytes::new(), ..leg }, Some(seam))));
        Some(body)
    }

    /// Returns what the client gets, now that `chunk` has come.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        if self.framer.held() == 0 && self.pass_by_template(&chunk) {
            return chunk;
        }
        let mut output = Vec::new();
        match self.framer.feed(chunk) {
            Framed::Events(whole) => events(&whole).for_each(|event| self.read(event, &mut output)),
            Framed::Piece(_) if self.broken.is_some() => {}
            Framed::Piece(piece) => self.deliver_other(&piece, &mut output),
        }
        output.into()
    }

    /// The leg has ended. Returns what was still held back, unless the leg lacks its end.
    pub fn flush(&mut self) -> Bytes {
        let (rest, mut output) = (self.framer.flush(), Vec::new());
        // A last event needs no blank line after it, but half of an event must not reach the client.
        let is_whole =
            |data: &[u8]| data.trim_ascii() == b"[DONE]" || json::walk(data, |_| {}).is_ok();
        if data_of(&rest).map_or(self.is_finished, |(_, data)| is_whole(data)) {
            self.read(&rest, &mut output);
        }
        if self.is_finished && self.broken.is_none() {
            self.deliver_other(b"", &mut output);
        }
        output.into()
    }

    fn pass_by_template(&mut self, event: &[u8]) -> bool {
        let is_open = self.leg.is_none() && self.staged.0.is_empty() && self.broken.is_none();
        let Some(text) = self.template.text_of(event).filter(|_| is_open) else { return false };
        if self.delivered == Delivered::Text {
            self.sent.text.extend_from_slice(text);
            self.sent.text_events += u64::from(!text.is_empty());
            self.bound_text();
        }
        true
    }

    fn read(&mut self, event: &[u8], output: &mut Vec<u8>) {
        if self.broken.is_some() {
            return;
        }
        if self.pass_by_template(event) {
            return output.extend_from_slice(event);
        }
        let Some((offset, data)) = data_of(event) else { return output.extend_from_slice(event) };
        let is_done = data.trim_ascii() == b"[DONE]";
        match Status::of(self.api, data) {
            Status::Aborted => return self.broken = Some(Break::Aborted),
            // These APIs have a last event of their own, and no client of theirs reads `[DONE]`.
            _ if is_done
                && !self.is_finished
                && self.delivered != Delivered::Other
                && matches!(self.api, Api::Messages | Api::Responses) =>
            {
                return self.broken = Some(Break::Aborted);
            }
            Status::Error(_)
                if self.leg.is_some()
                    && self.delivered == Delivered::Text
                    && StreamError::of(data) == StreamError::Overloaded =>
            {
                return self.broken = Some(Break::Overloaded);
            }
            Status::Error(code) if self.is_engine_fault(code, data) => {
                return self.broken = Some(Break::Failed(error_message(data)));
            }
            Status::Error(_) => {
                self.is_finished = true;
                return self.deliver_other(event, output);
            }
            status => self.is_finished |= is_done || status == Status::Finished,
        }
        // A first leg that cannot be continued passes unread.
        let needs_reading = self.delivered != Delivered::Other || self.leg.is_some();
        let parsed = needs_reading.then(|| serde_json::from_slice::<Value>(data).ok()).flatten();
        let Some(mut value) = parsed.filter(Value::is_object) else {
            return self.deliver_other(event, output);
        };

        let role = role_of(self.api, &value);
        self.is_finished |= role == Role::Last;
        match role {
            Role::Ping => return output.extend_from_slice(event),
            _ if self.leg.is_none() => self.stage_first(event, offset, &value, role),
            _ if !self.check_seam(&mut value, role) => return,
            _ => self.stage_later(&event[..offset], value),
        }
        let is_at_seam = self.leg.as_ref().is_some_and(|leg| leg.1.is_some());
        match role {
            _ if self.staged.0.len() > MAX_STAGED && !self.is_closing(role) => {
                self.deliver_other(b"", output)
            }
            Role::Text if !is_at_seam => self.commit(Delivered::Text, output),
            Role::Last | Role::Other => self.deliver_other(b"", output),
            _ => {}
        }
    }

    /// The Responses API's closing events each repeat the whole text, so they may be large.
    fn is_closing(&self, role: Role) -> bool {
        role == Role::Closing && self.staged.0.len() < MAX_STAGED + 4 * self.sent.text.len()
    }

    /// Whether to retry this error on a new leg. If not, it is passed to the client.
    fn is_engine_fault(&self, code: Option<u16>, data: &[u8]) -> bool {
        match self.delivered {
            Delivered::Nothing => {
                code >= Some(500) && StreamError::of(data) != StreamError::Overloaded
            }
            Delivered::Text => true,
            Delivered::Other => false,
        }
    }

    fn stage_first(&mut self, event: &[u8], offset: usize, value: &Value, role: Role) {
        self.identity.learn(value);
        let text = text_of(self.api, value);
        let number = value["sequence_number"].as_u64().or(value["index"].as_u64());
        self.stage(event, text, number);
        if role == Role::Text && matches!(self.api, Api::Chat | Api::Completions | Api::Messages) {
            let name = text_pointer(self.api).rsplit('/').next().unwrap_or_default().as_bytes();
            let _ = json::walk(event[offset..].trim_ascii_end(), |node| {
                if node.key == name && !node.text().is_empty() {
                    self.template.learn(
                        event,
                        offset + node.value().start + 1..offset + node.value().end - 1,
                    );
                }
            });
        }
    }

    /// Edits a later leg's text for the seam. Returns whether the client is to get the event.
    fn check_seam(&mut self, value: &mut Value, role: Role) -> bool {
        let Some((leg, seam)) = self.leg.as_deref_mut() else { return true };
        let given = text_of(self.api, value).to_owned();
        let text = match seam.as_mut() {
            _ if leg.end.is_some() => "",
            Some(seam) => seam.push(&given),
            None => &given,
        };
        if let Some(place) = value.pointer_mut(text_pointer(self.api)).filter(|_| text != given) {
            *place = text.into();
        }
        // Only a tool call may follow the text at once. Reasoning means that a new answer has begun.
        let is_new_answer =
            role == Role::Other && !value["choices"][0]["delta"]["tool_calls"].is_array();
        match seam.as_ref().map(Seam::finding).filter(|_| leg.end.is_none()) {
            Some(Finding::StartsAgain) => self.broken = Some(Break::StartedAgain),
            Some(_) if is_new_answer => self.broken = Some(Break::StartedAgain),
            Some(Finding::Stops(stop)) => {
                (self.stop, self.broken) = (Some(stop), Some(Break::Stopped))
            }
            Some(Finding::Continues) if !text.is_empty() => *seam = None,
            _ => {}
        }
        let is_wanted = match role {
            Role::Opening => false,
            Role::Text => !text.is_empty(),
            Role::Other => leg.end.is_none(),
            _ => true,
        };
        is_wanted && self.broken.is_none()
    }

    /// `head` is the event up to its data.
    fn stage_later(&mut self, head: &[u8], mut value: Value) {
        let Some((leg, _)) = self.leg.as_deref() else { return };
        let own = text_of(self.api, &value).to_owned();
        let number =
            self.staged.1.number.or(self.sent.number).map_or(0, |last| last.saturating_add(1));
        let text = || unescaped(&self.sent.text) + &unescaped(&self.staged.1.text) + &own;
        join(self.api, &mut value, &Context { identity: &self.identity, leg, number, text: &text });
        self.stage(&[head, format!(" {value}\n\n").as_bytes()].concat(), &own, Some(number));
    }

    fn stage(&mut self, event: &[u8], text: &str, number: Option<u64>) {
        let ((events, tally), quoted) = (&mut self.staged, Value::from(text).to_string());
        events.extend_from_slice(event);
        tally.text.extend_from_slice(&quoted.as_bytes()[1..quoted.len() - 1]);
        tally.text_events += u64::from(!text.is_empty());
        tally.number = number;
    }

    /// Delivers what is staged.
    fn commit(&mut self, delivered: Delivered, output: &mut Vec<u8>) {
        let (events, tally) = std::mem::take(&mut self.staged);
        output.extend(events);
        self.sent.number = tally.number.or(self.sent.number);
        if self.delivered != Delivered::Other {
            self.delivered = delivered;
        }
        // A later leg's closing events may have to repeat the whole text.
        if self.sent.text.len() <= MAX_EVENT {
            self.sent.text.extend(tally.text);
            self.sent.text_events += tally.text_events;
            self.bound_text();
        }
    }

    fn deliver_other(&mut self, bytes: &[u8], output: &mut Vec<u8>) {
        self.commit(Delivered::Other, output);
        self.leg.iter_mut().for_each(|leg| leg.1 = None);
        output.extend_from_slice(bytes);
    }

    fn bound_text(&mut self) {
        if self.sent.text.len() > MAX_TEXT {
            self.delivered = Delivered::Other;
        }
    }
}

fn unescaped(text: &[u8]) -> String {
    String::from_utf8_lossy(&json::unescape(text)).into_owned()
}
