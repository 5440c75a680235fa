//! Serves the usual requests of an HTTP/1.1 connection, one after another.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use http::StatusCode;
use http_body::Body;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::io::poll_read_buf;

use super::usual::{MAX_HEADERS, recognise};
use super::{Client, LINGER};
use crate::handler::receive;
use crate::inbound::body::Upload;
use crate::lines::write_number;
use crate::process::Watch;
use crate::rejection::Rejection;
use crate::reply::{Reply, ReplyBody};

/// What is read ahead of need. It holds a head, and most bodies with it.
const READ_AHEAD: usize = 8 << 10;
/// The most of a body that is read before it is counted against the memory limits.
const LARGEST_READ: usize = 256 << 10;
/// Pieces of a reply that are ready together are written together, until they pass this size.
const GATHERED: usize = 16 << 10;

pub struct Direct<'a, S> {
    stream: &'a mut S,
    received: BytesMut,
    /// Of the current request's body.
    bytes_left: u64,
    unsent: Vec<u8>,
}

/// Why no more of a reply's body is at hand.
#[derive(PartialEq)]
enum Pause {
    More,
    Ended,
    Broken,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> Direct<'a, S> {
    pub fn new(stream: &'a mut S) -> Self {
        Self { stream, received: BytesMut::new(), bytes_left: 0, unsent: Vec::new() }
    }

    /// Runs until the connection ends, or brings an unusual request. In that case it returns what
    /// has been read of it.
    pub async fn serve(mut self, client: &mut Client) -> Option<Vec<u8>> {
        while poll_fn(|context| self.poll_request(context, client)).await {
            let (received, size) = {
                let mut room = [MaybeUninit::uninit(); MAX_HEADERS];
                let Some((head, size)) = recognise(&self.received, &mut room) else {
                    return Some(self.received.to_vec());
                };
                self.bytes_left = head.length.unwrap_or(0);
                (receive(client.gateway.clone(), client.watch.clone(), &head), size)
            };
            self.received.advance(size);
            client.speaks_http1 = true;
            let reply = match received {
                Ok(mut visit) => {
                    let read = visit.read(&mut self).await;
                    let mut answer = pin!(visit.answer(read));
                    poll_fn(|context| match answer.as_mut().poll(context) {
                        Poll::Ready(reply) => Poll::Ready(Some(reply)),
                        Poll::Pending => self.poll_gone(context).map(|()| None),
                    })
                    .await?
                }
                Err(reply) => reply,
            };
            let is_last = reply.is_last;
            self.send(reply, &client.watch).await.ok()?;
            if self.bytes_left > 0 {
                Box::pin(tokio::time::timeout(LINGER, self.discard_body())).await.ok()?.ok()?;
            }
            if is_last {
                break;
            }
        }
        let _ = self.stream.shutdown().await;
        None
    }

    /// Reads ahead. Returns whether the client is still there.
    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        poll_read_buf(Pin::new(&mut self.stream), context, &mut self.received)
            .map(|read| read.is_ok_and(|read| read > 0))
    }

    /// Whether another request has begun, and not the end of the connection.
    fn poll_request(&mut self, context: &mut Context<'_>, client: &mut Client) -> Poll<bool> {
        loop {
            // Some clients end a body with a line break that its length does not count.
            while self.received.starts_with(b"\r\n") {
                self.received.advance(2);
            }
            if !self.received.is_empty() {
                return Poll::Ready(true);
            }
            self.received.reserve(READ_AHEAD);
            match self.poll_receive(context) {
                Poll::Ready(true) => {}
                Poll::Ready(false) => return Poll::Ready(false),
                Poll::Pending => return client.poll_closing(context).map(|()| false),
            }
        }
    }

    /// Ready if the client has hung up. One whose further requests fill the read-ahead is found out
    /// only by writing to it.
    fn poll_gone(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.received.len() < READ_AHEAD {
            if !ready!(self.poll_receive(context)) {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    async fn discard_body(&mut self) -> io::Result<()> {
        let held = self.bytes_left.min(self.received.len() as u64);
        self.received.advance(held as usize);
        let mut rest = (&mut self.stream).take(self.bytes_left - held);
        tokio::io::copy(&mut rest, &mut tokio::io::sink()).await.map(drop)
    }

    /// After an error the connection must be dropped, which tells the client that the reply is cut.
    async fn send(&mut self, reply: Reply, watch: &Watch) -> io::Result<()> {
        let (mut body, is_chunked) = self.write_head(reply);
        loop {
            let pause = poll_fn(|context| self.poll_gather(context, &mut body, is_chunked)).await;
            if pause == Pause::More {
                watch.waiting_for_reader();
            }
            self.stream.write_all(&self.unsent).await?;
            self.stream.flush().await?;
            self.unsent.clear();
            match pause {
                Pause::More => {}
                Pause::Ended => break,
                Pause::Broken => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
        }
        self.unsent.shrink_to(GATHERED);
        Ok(())
    }

    /// Returns the body, and whether it goes in chunks.
    fn write_head(&mut self, reply: Reply) -> (ReplyBody, bool) {
        let (Reply { status, headers, body, .. }, head) = (reply, &mut self.unsent);
        for part in ["HTTP/1.1 ", status.as_str(), " ", status.canonical_reason().unwrap_or("")] {
            head.extend_from_slice(part.as_bytes());
        }
        head.extend_from_slice(b"\r\n");
        head.extend_from_slice(headers.as_bytes());
        let length = body.size_hint().exact();
        match length {
            _ if matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) => {}
            Some(length) => {
                head.extend_from_slice(b"content-length: ");
                write_number(head, length);
                head.extend_from_slice(b"\r\n");
            }
            None => head.extend_from_slice(b"transfer-encoding: chunked\r\n"),
        }
        head.extend_from_slice(b"\r\n");
        (body, length.is_none())
    }

    /// Adds to `unsent` what is ready of the body. Pending only while there is nothing to write.
    fn poll_gather(
        &mut self,
        context: &mut Context<'_>,
        body: &mut ReplyBody,
        is_chunked: bool,
    ) -> Poll<Pause> {
        while !body.is_end_stream() {
            if self.unsent.len() >= GATHERED {
                return Poll::Ready(Pause::More);
            }
            let data = match Pin::new(&mut *body).poll_frame(context) {
                Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Poll::Ready(Some(Err(_))) => return Poll::Ready(Pause::Broken),
                Poll::Ready(None) => break,
                Poll::Pending if self.unsent.is_empty() => {
                    return self.poll_gone(context).map(|()| Pause::Broken);
                }
                Poll::Pending => return Poll::Ready(Pause::More),
            };
            match is_chunked && !data.is_empty() {
                true => write_chunk(&mut self.unsent, &data),
                false => self.unsent.extend_from_slice(&data),
            }
        }
        if is_chunked {
            write_chunk(&mut self.unsent, &[]);
        }
        Poll::Ready(Pause::Ended)
    }
}

fn write_chunk(wire: &mut Vec<u8>, data: &[u8]) {
    use std::io::Write;
    let _ = write!(wire, "{:X}\r\n", data.len());
    wire.extend_from_slice(data);
    wire.extend_from_slice(b"\r\n");
}

impl<S: AsyncRead + AsyncWrite + Unpin> Upload for Direct<'_, S> {
    fn bytes_left(&self) -> Option<u64> {
        Some(self.bytes_left)
    }

    fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        body: &mut BytesMut,
    ) -> Poll<Result<bool, Rejection>> {
        let left = self.bytes_left as usize;
        let read = if body.is_empty() {
            if left > 0 && self.received.is_empty() && !ready!(self.poll_receive(context)) {
                return Poll::Ready(Err(Rejection::BrokenBody));
            }
            if self.received.len() >= left {
                *body = self.received.split_to(left);
            } else {
                body.reserve(left);
                body.put(&mut self.received);
            }
            body.len()
        } else {
            let mut room = body.limit(left.min(LARGEST_READ));
            let read = ready!(poll_read_buf(Pin::new(&mut self.stream), context, &mut room));
            read.ok().filter(|&read| read > 0).ok_or(Rejection::BrokenBody)?
        };
        self.bytes_left -= read as u64;
        Poll::Ready(Ok(self.bytes_left > 0))
    }
}
