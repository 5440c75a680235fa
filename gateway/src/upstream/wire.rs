//! One HTTP/1.1 connection to a backend, read by the task that relays its reply.
//!
//! hyper's client runs each connection in a task of its own, behind a channel. That costs two
//! more wake-ups for every token, which is a fifth of what relaying one takes.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use http::StatusCode;
use httparse::{Header, ParserConfig, Status};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::hop::Words;

/// Reads start small, since most are one event, and double while they come back full.
const FIRST_READ: usize = 4 << 10;
const LARGEST_READ: usize = 128 << 10;
/// Bounds a reply's headers, and any line of its chunk framing.
const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// Up to this size, copying a request into one piece costs less than a gathering write.
const SMALL_REQUEST: usize = 8 << 10;

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

/// What comes next of a reply's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Bytes(u64),
    ChunkSize,
    ChunkBytes(u64),
    ChunkEnd,
    Trailers,
    AllUntilClose,
    Nothing,
}

pub struct Connection {
    transport: Box<dyn Transport>,
    buffer: BytesMut,
    read_size: usize,
    next: Next,
    keeps_alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// The backend did not get the whole request.
    Unsent,
    Unanswered,
}

#[cold]
fn malformed<E>(_: E) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

impl Connection {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            transport: Box::new(transport),
            buffer: BytesMut::new(),
            read_size: FIRST_READ,
            next: Next::Nothing,
            keeps_alive: true,
        }
    }

    /// Whether another request may be sent: the backend has neither closed nor said too much.
    pub fn is_usable(&mut self) -> bool {
        let is_clean = self.keeps_alive && self.is_at_end() && self.buffer.is_empty();
        is_clean && self.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    pub fn is_at_end(&self) -> bool {
        self.next == Next::Nothing
    }

    /// Whether only the closing of the connection ends this reply, as a crash would too.
    pub fn ends_by_closing(&self) -> bool {
        self.next == Next::AllUntilClose
    }

    pub fn bytes_left(&self) -> Option<u64> {
        if let Next::Bytes(left) = self.next { Some(left) } else { None }
    }

    /// Returns when the reply's headers have come, with what `read` makes of them.
    pub async fn send<T>(
        &mut self,
        head: &[u8],
        body: &[Bytes],
        read: impl Fn(&[Header<'_>]) -> T,
    ) -> Result<(StatusCode, T), SendError> {
        self.read_size = FIRST_READ;
        let mut sent = 0;
        // A backend that refuses a large body may answer and close before all of it is sent.
        let is_sent =
            poll_fn(|context| self.poll_write(context, head, body, &mut sent)).await.is_ok();
        self.keeps_alive = is_sent;
        let error = if is_sent { SendError::Unanswered } else { SendError::Unsent };
        loop {
            match self.parse_head(&read).map_err(|_| error)? {
                Some((status, _)) if status.is_informational() => {}
                Some(head) => return Ok(head),
                None => poll_fn(|context| self.poll_more(context)).await.map_err(|_| error)?,
            }
        }
    }

    /// Writes what lies beyond the first `sent` bytes.
    fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        head: &[u8],
        body: &[Bytes],
        sent: &mut usize,
    ) -> Poll<io::Result<()>> {
        let mut transport = Pin::new(&mut *self.transport);
        let pieces = || std::iter::once(head).chain(body.iter().map(AsRef::as_ref));
        let length = pieces().map(<[u8]>::len).sum();
        while *sent < length {
            let written = if length <= SMALL_REQUEST {
                let mut whole = SmallVec::<[u8; SMALL_REQUEST]>::new();
                for piece in pieces() {
                    whole.extend_from_slice(piece);
                }
                transport.as_mut().poll_write(context, &whole[*sent..])
            } else {
                let mut slices: Vec<IoSlice> = pieces().map(IoSlice::new).collect();
                let mut rest = slices.as_mut_slice();
                IoSlice::advance_slices(&mut rest, *sent);
                transport.as_mut().poll_write_vectored(context, rest)
            };
            match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => *sent += written,
            }
        }
        transport.poll_flush(context)
    }

    fn parse_head<T>(
        &mut self,
        read: impl Fn(&[Header<'_>]) -> T,
    ) -> io::Result<Option<(StatusCode, T)>> {
        if self.buffer.is_empty() {
            return Ok(None);
        }
        let mut fields = [MaybeUninit::uninit(); MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        let status = ParserConfig::default().parse_response_with_uninit_headers(
            &mut parsed,
            &self.buffer,
            &mut fields,
        );
        let Status::Complete(length) = status.map_err(malformed)? else { return Ok(None) };
        let headers = &*parsed.headers;
        let declared =
            headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let status = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(malformed)?;
        self.keeps_alive &=
            parsed.version == Some(1) && !Words::of("connection", headers).contains(b"close");
        self.next = match declared {
            _ if status.is_informational() || matches!(status.as_u16(), 204 | 304) => Next::Nothing,
            _ if Words::of("transfer-encoding", headers).contains(b"chunked") => Next::ChunkSize,
            Some(length) => {
                match str::from_utf8(length.value).map_err(malformed)?.parse().map_err(malformed)? {
                    0 => Next::Nothing,
                    length => Next::Bytes(length),
                }
            }
            None => Next::AllUntilClose,
        };
        let headers = read(headers);
        self.buffer.advance(length);
        Ok(Some((status, headers)))
    }

    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        // Starting over keeps the reads within memory that is in the cache.
        let is_reclaimed = self.buffer.is_empty() && self.buffer.try_reclaim(self.read_size);
        if !is_reclaimed && self.buffer.capacity() - self.buffer.len() < self.read_size / 4 {
            self.buffer.reserve(self.read_size);
        }
        let read = ready!(tokio_util::io::poll_read_buf(
            Pin::new(&mut self.transport),
            context,
            &mut self.buffer
        ))?;
        if read >= self.read_size / 2 {
            self.read_size = (self.read_size * 2).min(LARGEST_READ);
        }
        Poll::Ready(Ok(read))
    }

    /// Reads more where more must come.
    fn poll_more(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.buffer.len() > MAX_HEAD {
            return Poll::Ready(Err(malformed(())));
        }
        self.poll_fill(context)
            .map(|read| if read? > 0 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) })
    }

    /// The next piece of the body, or `None` at its end.
    pub fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let held = self.buffer.len() as u64;
            let (taken, next) = match self.next {
                Next::Nothing => return Poll::Ready(Ok(None)),
                Next::AllUntilClose if held == 0 => {
                    if ready!(self.poll_fill(context))? == 0 {
                        (self.next, self.keeps_alive) = (Next::Nothing, false);
                    }
                    continue;
                }
                Next::AllUntilClose => (held, self.next),
                Next::Bytes(left) if left <= held => (left, Next::Nothing),
                Next::ChunkBytes(left) if left <= held => (left, Next::ChunkEnd),
                Next::Bytes(left) if held > 0 => (held, Next::Bytes(left - held)),
                Next::ChunkBytes(left) if held > 0 => (held, Next::ChunkBytes(left - held)),
                _ => {
                    if !self.skip_framing()? {
                        ready!(self.poll_more(context))?;
                    }
                    continue;
                }
            };
            self.next = next;
            return Poll::Ready(Ok(Some(self.buffer.split_to(taken as usize).freeze())));
        }
    }

    /// Consumes one line of chunk framing, if a whole one is next.
    fn skip_framing(&mut self) -> io::Result<bool> {
        let Some(length) = memchr::memchr(b'\n', &self.buffer).map(|at| at + 1) else {
            return Ok(false);
        };
        let line = &self.buffer[..length];
        self.next = match (self.next, line) {
            (Next::ChunkEnd, b"\r\n") => Next::ChunkSize,
            (Next::Trailers, b"\r\n") => Next::Nothing,
            (Next::Trailers, _) => Next::Trailers,
            (Next::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line).map_err(malformed)? {
                    Status::Complete((_, 0)) => Next::Trailers,
                    Status::Complete((_, size)) => Next::ChunkBytes(size),
                    Status::Partial => return Err(malformed(())),
                }
            }
            _ => return Err(malformed(())),
        };
        self.buffer.advance(length);
        Ok(true)
    }

    /// The rest of the body, unless it breaks off or is longer than `limit`.
    pub async fn collect(&mut self, limit: usize) -> Option<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(data) = poll_fn(|context| self.poll_data(context)).await.ok()? {
            (body.len() + data.len() <= limit).then(|| body.extend_from_slice(&data))?;
        }
        Some(body)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Status, body and whether the connection can be used again, for a reply that arrives
    /// `step` bytes at a time from a backend that then closes or stays.
    async fn fetch(reply: &'static str, step: usize, closes: bool) -> Option<(u16, String, bool)> {
        let (ours, mut theirs) = tokio::io::duplex(step);
        let backend = tokio::spawn(async move {
            let _ = theirs.write_all(reply.as_bytes()).await;
            (!closes).then_some(theirs)
        });
        let mut connection = Connection::new(ours);
        let status = connection.send(b"?", &[], |_| ()).await.ok()?.0.as_u16();
        let body = String::from_utf8(connection.collect(100).await?).unwrap();
        let _open = backend.await;
        Some((status, body, connection.is_usable()))
    }

    #[tokio::test]
    async fn every_framing_reads_the_same_however_it_arrives() {
        let replies = [
            ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello", false, true),
            ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello", true, false),
            (
                "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: Close\r\n\r\nhello",
                false,
                false,
            ),
            (
                "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
                false,
                true,
            ),
            ("HTTP/1.0 200 OK\r\n\r\nhello", true, false),
        ];
        for (reply, closes, is_usable) in replies {
            for step in 1..=reply.len() {
                assert_eq!(
                    fetch(reply, step, closes).await,
                    Some((200, "hello".to_owned(), is_usable)),
                    "{reply:?} by {step}"
                );
            }
        }
    }

    #[tokio::test]
    async fn a_request_arrives_whole_however_little_is_taken_at_a_time() {
        for (size, step) in [(100, 7), (SMALL_REQUEST, 1000), (SMALL_REQUEST, 1 << 20)] {
            let (ours, mut theirs) = tokio::io::duplex(step);
            let body = [(0..size).map(|at| at as u8).collect(), Bytes::new(), "end".into()];
            let expected = [b"head", &*body.concat()].concat();
            let backend = tokio::spawn(async move {
                let mut request = vec![0; size + 7];
                theirs.read_exact(&mut request).await.unwrap();
                let reply = "HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n\
                             HTTP/1.1 204 None\r\nX-Kept: 2\r\n\r\n";
                theirs.write_all(reply.as_bytes()).await.unwrap();
                request
            });
            let head =
                Connection::new(ours).send(b"head", &body, |all| all[0].name.to_owned()).await;
            assert_eq!(head, Ok((StatusCode::NO_CONTENT, "X-Kept".to_owned())));
            assert_eq!(backend.await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_reply_that_is_cut_or_malformed_is_an_error() {
        let replies = [
            "SSH-2.0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: -5\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhello\r\n0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfffffffffffffffff\r\n",
        ];
        for reply in replies {
            assert_eq!(fetch(reply, 1000, true).await, None, "{reply:?}");
        }
    }
}
