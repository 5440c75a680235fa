//! Reads and discards the rest of a request body that is no longer wanted. Closing on a client
//! that is still sending resets the connection, and most clients then never see the reply.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::header::EXPECT;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;

const LINGER: Duration = Duration::from_secs(5);

pub struct Lingering {
    /// `None` once it has ended.
    body: Option<Incoming>,
    /// The client sends nothing until it gets `100 Continue`, which the first read causes.
    awaits_continue: bool,
}

impl Lingering {
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let awaits_continue = request.headers().contains_key(EXPECT);
        request.map(|body| Self { body: Some(body), awaits_continue })
    }
}

impl Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.awaits_continue = false;
        let body = self.body.as_mut().filter(|body| !body.is_end_stream());
        let Some(body) = body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        self.body.take_if(|_| frame.is_none());
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let unread = self.body.take().filter(|body| !body.is_end_stream() && !self.awaits_continue);
        if let Some(mut body) = unread {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}
