//! hyper's HTTP/1.1 connections to one backend, and a pool of the idle ones.
//!
//! hyper-util's pool would reuse a connection at once after a stream, which llama.cpp cannot take.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, Iter};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::connector::Transport;

/// vLLM, SGLang and llama.cpp close a connection after 5 s of idleness. A request that crossed
/// with that close would fail, and could not safely be sent again.
const MAX_IDLE_TIME: Duration = Duration::from_secs(3);
/// llama.cpp closes a connection after a stream without saying so, just as the freed slot sends
/// the next request. This gives the close time to arrive.
const REST_AFTER_STREAM: Duration = Duration::from_millis(250);
const MAX_IDLE: usize = 1024;
/// Bounds a reply's headers, and how much of its body is read ahead of the client.
const MAX_BUFFER: usize = 64 << 10;

pub type RequestBody = StreamBody<Iter<std::vec::IntoIter<Result<Frame<Bytes>, Infallible>>>>;

pub fn request_body(pieces: &[Bytes]) -> RequestBody {
    let frames: Vec<_> = pieces.iter().map(|piece| Ok(Frame::data(piece.clone()))).collect();
    StreamBody::new(stream::iter(frames))
}

/// Dropping it closes the connection, which makes an engine cancel the work.
pub struct Connection {
    pub sender: SendRequest<RequestBody>,
    pub is_reused: bool,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(transport: Box<dyn Transport>) -> hyper::Result<Self> {
        let handshake = Builder::new().max_buf_size(MAX_BUFFER).handshake(TokioIo::new(transport));
        let (sender, connection) = handshake.await?;
        Ok(Self {
            sender,
            is_reused: false,
            _task: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }
}

/// Each with the time from which it may be used, roughly oldest first.
#[derive(Default)]
pub struct IdleConnections(Mutex<VecDeque<(Connection, Instant)>>);

impl IdleConnections {
    pub fn take(&self) -> Option<Connection> {
        let (mut idle, now) = (self.0.lock(), Instant::now());
        loop {
            let newest = idle.iter().rposition(|(_, from)| *from <= now)?;
            let (connection, from) = idle.remove(newest)?;
            if now - from < MAX_IDLE_TIME && connection.sender.is_ready() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, mut connection: Connection, after_stream: bool) {
        connection.is_reused = true;
        let rest = if after_stream { REST_AFTER_STREAM } else { Duration::ZERO };
        let mut idle = self.0.lock();
        if idle.len() >= MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((connection, Instant::now() + rest));
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn close_stale(&self) {
        self.0.lock().retain(|(_, from)| from.elapsed() < MAX_IDLE_TIME);
    }
}
