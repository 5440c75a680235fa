//! Cuts a stream of bytes into whole server-sent events.

use bytes::{Bytes, BytesMut};

/// An event larger than this is passed on in pieces, unread.
pub const MAX_EVENT: usize = 4 << 20;

#[derive(Default)]
pub struct EventFramer {
    /// The start of an event whose end has not arrived.
    partial: BytesMut,
}

pub enum Framed {
    /// Any number of whole events.
    Events(Bytes),
    /// The start or the middle of an event that is too large to hold.
    Piece(Bytes),
}

impl EventFramer {
    pub fn held(&self) -> usize {
        self.partial.len()
    }

    pub fn feed(&mut self, chunk: Bytes) -> Framed {
        if self.partial.is_empty() && chunk.ends_with(b"\n\n") {
            return Framed::Events(chunk);
        }
        // A blank line takes up to three bytes, of which two may have come before.
        let from = self.partial.len().saturating_sub(2);
        self.partial.extend_from_slice(&chunk);
        match event_ends(&self.partial[from..]).last() {
            Some(end) => Framed::Events(self.partial.split_to(from + end).freeze()),
            None if self.partial.len() > MAX_EVENT => {
                Framed::Piece(self.partial.split_to(self.partial.len() - 2).freeze())
            }
            None => Framed::Events(Bytes::new()),
        }
    }

    /// What is left when the stream has ended without a final blank line.
    pub fn flush(&mut self) -> Bytes {
        self.partial.split().freeze()
    }
}

/// The position after each blank line.
pub fn event_ends(bytes: &[u8]) -> impl Iterator<Item = usize> {
    memchr::memchr_iter(b'\n', bytes)
        .filter(|&at| matches!(bytes[..at], [.., b'\n'] | [.., b'\n', b'\r']))
        .map(|at| at + 1)
}

/// Each whole event, with its blank line.
pub fn events(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    event_ends(bytes).scan(0, |start, end| Some(&bytes[std::mem::replace(start, end)..end]))
}

/// The event's data and where it starts. Engines write one data line, and write it last.
pub fn data_of(event: &[u8]) -> Option<(usize, &[u8])> {
    let starts = std::iter::once(0).chain(memchr::memchr_iter(b'\n', event).map(|at| at + 1));
    let at = starts.into_iter().find(|&at| event[at..].starts_with(b"data:"))? + b"data:".len();
    let line = &event[at..];
    Some((at, &line[..memchr::memchr(b'\n', line).unwrap_or(line.len())]))
}
