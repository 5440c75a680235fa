//! Serves a client's connection.
//!
//! Nearly every request is of one simple kind, which `usual` recognises and `direct` serves for
//! less than hyper can. At the first of any other kind, the connection goes to hyper for good,
//! and with it every question of framing on which two HTTP servers could differ.

mod direct;
mod general;
pub mod usual;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Fuse;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::sync::WaitForCancellationFutureOwned;

use self::direct::Direct;
pub use self::general::MAX_HEADER_BYTES;
use crate::process::{Phase, Watch};
use crate::state::Gateway;

/// How long an unwanted body is read and thrown away. Closing on a client that is still sending
/// resets the connection, and most clients then never see the reply.
const LINGER: Duration = Duration::from_secs(5);

/// What the requests of one connection share.
struct Client {
    gateway: Arc<Gateway>,
    watch: Arc<Watch>,
    closing: Pin<Box<Fuse<WaitForCancellationFutureOwned>>>,
    is_listening: bool,
    /// Once it has, HTTP/2's preface is an error like any other.
    speaks_http1: bool,
}

impl Client {
    /// Ready once, when the connection is to close as soon as it has nothing more to send.
    fn poll_closing(&mut self, context: &mut Context<'_>) -> Poll<()> {
        // Polling the token takes a lock that all threads share, so not at every chunk.
        let may_close = !self.is_listening || self.gateway.lifecycle.phase() >= Phase::HandingOver;
        self.is_listening = true;
        if may_close { self.closing.as_mut().poll(context) } else { Poll::Pending }
    }
}

pub async fn serve(
    gateway: Arc<Gateway>,
    watch: Arc<Watch>,
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let closing = Box::pin(gateway.lifecycle.closing.clone().cancelled_owned().fuse());
    let mut client = Client { gateway, watch, closing, is_listening: false, speaks_http1: false };
    // Each is boxed, or the task would keep room for the larger.
    let Some(unread) = Box::pin(Direct::new(&mut stream).serve(&mut client)).await else { return };
    let (reader, writer) = tokio::io::split(stream);
    let rewound = tokio::io::join(std::io::Cursor::new(unread).chain(reader), writer);
    Box::pin(general::serve(client, rewound)).await;
}
