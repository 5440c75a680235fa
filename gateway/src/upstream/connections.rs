//! Opens HTTP/1.1 connections to one backend and keeps idle ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anteroom_config::BackendUrl;
use anyhow::Context;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::Settings;
use crate::inbound::rewrite::Spliced;

/// vLLM, SGLang and llama.cpp close a connection after 5 s of idleness. A request that crossed
/// with that close would fail, and could not safely be sent again.
const MAX_IDLE_TIME: Duration = Duration::from_secs(3);
/// llama.cpp closes a connection after a stream without saying so, just as the freed slot sends
/// the next request. This gives the close time to arrive.
const REST_AFTER_STREAM: Duration = Duration::from_millis(250);
const MAX_IDLE: usize = 1024;
/// Bounds what one reply holds in memory on its way through.
const MAX_READ_BUFFER: usize = 128 << 10;

pub type Sender = SendRequest<Spliced>;

/// Each with the time from which it may be used, roughly oldest first.
#[derive(Default)]
pub struct Idle(Mutex<VecDeque<(Sender, Instant)>>);

impl Idle {
    pub fn take(&self) -> Option<Sender> {
        let (mut idle, now) = (self.0.lock(), Instant::now());
        loop {
            let newest = idle.iter().rposition(|(_, from)| *from <= now)?;
            let (sender, from) = idle.remove(newest)?;
            if sender.is_ready() && now - from < MAX_IDLE_TIME {
                return Some(sender);
            }
        }
    }

    pub fn put(&self, sender: Sender, after_stream: bool) {
        let mut idle = self.0.lock();
        if idle.len() >= MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((
            sender,
            Instant::now() + if after_stream { REST_AFTER_STREAM } else { Duration::ZERO },
        ));
    }

    pub fn close_stale(&self) {
        self.0.lock().retain(|(_, from)| from.elapsed() < MAX_IDLE_TIME);
    }
}

pub async fn connect(
    url: &BackendUrl,
    server_name: &str,
    settings: &Settings,
) -> anyhow::Result<Sender> {
    let open = async {
        let stream = TcpStream::connect((url.host.as_str(), url.port)).await?;
        stream.set_nodelay(true)?;
        match settings.tls.as_ref().filter(|_| url.tls) {
            Some(tls) => {
                start(tls.connect(server_name.to_owned().try_into()?, stream).await?).await
            }
            None => start(stream).await,
        }
    };
    tokio::time::timeout(settings.pool.timeouts.connect.0, open)
        .await
        .context("connecting timed out")?
}

async fn start(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<Sender> {
    let mut builder = http1::Builder::new();
    let (sender, connection) =
        builder.max_buf_size(MAX_READ_BUFFER).handshake(TokioIo::new(stream)).await?;
    // Ends when the sender, or a reply that is still coming, is dropped.
    tokio::spawn(connection);
    Ok(sender)
}
