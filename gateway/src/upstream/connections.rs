//! Opens HTTP/1.1 connections to one backend and keeps idle ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anteroom_config::BackendUrl;
use anyhow::Context;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::Settings;
use super::wire::Connection;

/// vLLM, SGLang and llama.cpp close a connection after 5 s of idleness. A request that crossed
/// with that close would fail, and could not safely be sent again.
const MAX_IDLE_TIME: Duration = Duration::from_secs(3);
/// llama.cpp closes a connection after a stream without saying so, just as the freed slot sends
/// the next request. This gives the close time to arrive.
const REST_AFTER_STREAM: Duration = Duration::from_millis(250);
const MAX_IDLE: usize = 1024;

/// Each with the time from which it may be used, roughly oldest first.
#[derive(Default)]
pub struct Idle(Mutex<VecDeque<(Connection, Instant)>>);

impl Idle {
    pub fn take(&self) -> Option<Connection> {
        let (mut idle, now) = (self.0.lock(), Instant::now());
        loop {
            let newest = idle.iter().rposition(|(_, from)| *from <= now)?;
            let (mut connection, from) = idle.remove(newest)?;
            if now - from < MAX_IDLE_TIME && connection.is_usable() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, connection: Connection, after_stream: bool) {
        let mut idle = self.0.lock();
        if idle.len() >= MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((
            connection,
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
) -> anyhow::Result<Connection> {
    let open = async {
        let stream = TcpStream::connect((url.host.as_str(), url.port)).await?;
        stream.set_nodelay(true)?;
        match settings.tls.as_ref().filter(|_| url.tls) {
            Some(tls) => {
                Ok(Connection::new(tls.connect(server_name.to_owned().try_into()?, stream).await?))
            }
            None => anyhow::Ok(Connection::new(stream)),
        }
    };
    tokio::time::timeout(settings.pool.timeouts.connect.0, open)
        .await
        .context("connecting timed out")?
}
