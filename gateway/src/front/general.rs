//! Serves HTTP/2, and HTTP/1 in all its forms, with hyper.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use http::header::{self, HeaderName, HeaderValue};
use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use httparse::Header;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Client, LINGER};
use crate::handler::{Head, receive};
use crate::inbound::body::Upload;
use crate::process::{StreamSpawner, Watch};
use crate::rejection::Rejection;
use crate::reply::{Reply, ReplyBody};
use crate::state::Gateway;

/// The most that a request's headers may take. It also bounds each connection's buffers.
pub const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;

pub async fn serve(
    mut client: Client,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let mut builder = auto::Builder::new(StreamSpawner(client.watch.clone()));
    builder.http1().max_buf_size(MAX_HEADER_BYTES).header_read_timeout(None).writev(false);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let builder = if client.speaks_http1 { builder.http1_only() } else { builder };
    let gateway = client.gateway.clone();
    let service = service_fn(move |request| handle(gateway.clone(), request));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    std::future::poll_fn(|context| {
        if client.poll_closing(context).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(context).map(drop)
    })
    .await;
}

async fn handle(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
) -> Result<Response<ReplyBody>, Infallible> {
    let (received, mut upload, mut map) = {
        let (mut head, body) = request.into_parts();
        let awaits_continue = head.headers.contains_key(header::EXPECT);
        let upload = Unread { body: Some(body), awaits_continue };
        let headers: Vec<Header> = (head.headers.iter())
            .map(|(name, value)| Header { name: name.as_str(), value: value.as_bytes() })
            .collect();
        let (method, path, length) = (&head.method, head.uri.path(), upload.bytes_left());
        // For HTTP/2 this runs in the stream's own task, and finds that one's watch.
        let received =
            receive(gateway, Watch::current(), &Head { method, path, headers: &headers, length });
        // Emptied, the map lets go of the connection's buffer, and is used again for the reply.
        head.headers.clear();
        (received, upload, head.headers)
    };
    let Reply { status, headers, body, .. } = match received {
        Ok(mut visit) => {
            let read = visit.read(&mut upload).await;
            visit.answer(read).await
        }
        Err(reply) => reply,
    };
    for (name, value) in headers.iter() {
        if let (Ok(name), Ok(value)) =
            (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
        {
            map.append(name, value);
        }
    }
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, map);
    Ok(response)
}

/// What is not read of it is discarded in the background.
struct Unread {
    body: Option<Incoming>,
    /// The client sends nothing until asked, which the first read does.
    awaits_continue: bool,
}

impl Upload for Unread {
    fn bytes_left(&self) -> Option<u64> {
        self.body.as_ref()?.size_hint().exact()
    }

    fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        whole: &mut BytesMut,
    ) -> Poll<Result<bool, Rejection>> {
        self.awaits_continue = false;
        let left = self.bytes_left().unwrap_or(0);
        if let Some(body) = self.body.as_mut().filter(|body| !body.is_end_stream())
            && let Some(frame) = ready!(Pin::new(body).poll_frame(context))
        {
            let frame = frame.map_err(|_| Rejection::BrokenBody)?;
            whole.reserve(left as usize);
            whole.extend_from_slice(&frame.into_data().unwrap_or_default());
        } else {
            self.body = None;
        }
        Poll::Ready(Ok(self.body.is_some()))
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        let unread = self.body.take().filter(|body| !body.is_end_stream() && !self.awaits_continue);
        if let Some(mut body) = unread {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}
