//! Relaying a backend's reply to the client, and counting its tokens on the way.

pub mod events;
pub mod headers;
mod mould;
mod relay;
pub mod skim;
mod usage;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{Either, Full};

pub use self::relay::Relay;
use crate::lines::Lines;

/// The gateway's own, or a backend's.
pub type ReplyBody = Either<Full<Bytes>, Box<Relay>>;

pub struct Reply {
    pub status: StatusCode,
    /// All but those that frame the body.
    pub headers: Lines,
    pub body: ReplyBody,
    /// Whether the headers say that the connection closes.
    pub is_last: bool,
}

impl Reply {
    pub fn json(status: StatusCode, body: &serde_json::Value) -> Self {
        let mut headers = Lines::default();
        headers.push("content-type", b"application/json");
        headers::push_date(&mut headers);
        Self { status, headers, body: Either::Left(body.to_string().into()), is_last: false }
    }
}
