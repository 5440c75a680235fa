//! Ends connections and streams whose client has stopped sending or reading.
//!
//! When a client stops reading, hyper stops polling the reply's body, so a timeout inside the body
//! would never fire. The watchdog sits around the whole task instead, and drops it. For HTTP/1.1 the
//! task is the connection. For HTTP/2 it is one stream, so a slow reader does not end its neighbours.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anteroom_config::Http;
use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::lifecycle::ReplyBody;

tokio::task_local! {
    static CURRENT: Arc<Watchdog>;
}

/// What the task is waiting for.
#[derive(Clone, Copy)]
enum Awaiting {
    /// The client's next request, since this time.
    Request(Instant),
    /// The gateway or a backend, which have timeouts of their own.
    Reply,
    /// The client, to take what was written. The time starts when the task first blocks on that.
    Reader(Option<Instant>),
}

pub struct Watchdog {
    idle_timeout: Duration,
    write_timeout: Duration,
    awaiting: Mutex<Awaiting>,
    /// Open HTTP/2 streams. While there are any, the connection is not idle.
    streams: AtomicUsize,
    /// Wakes the connection's task when a stream ends.
    waker: AtomicWaker,
    timed_out: Arc<AtomicBool>,
}

impl Watchdog {
    pub fn new(limits: &Http) -> Arc<Self> {
        Self::with(limits.idle_timeout.0, limits.write_timeout.0)
    }

    fn with(idle_timeout: Duration, write_timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            idle_timeout,
            write_timeout,
            awaiting: Awaiting::Request(Instant::now()).into(),
            streams: 0.into(),
            waker: AtomicWaker::new(),
            timed_out: Arc::default(),
        })
    }

    /// The watchdog around the running task.
    pub fn current() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Self::new(&Http::default()))
    }

    /// Stops the idle timeout. Returns a flag that is set if the watchdog drops the task.
    pub fn begin_request(&self) -> Arc<AtomicBool> {
        *self.awaiting.lock() = Awaiting::Reply;
        self.timed_out.clone()
    }

    /// Applies the write timeout to a reply, and starts the idle timeout at its end.
    pub fn watch(self: Arc<Self>, body: ReplyBody) -> WatchedBody {
        *self.awaiting.lock() = Awaiting::Reader(None);
        WatchedBody { body, watchdog: self }
    }

    fn become_idle(&self) {
        *self.awaiting.lock() = Awaiting::Request(Instant::now());
    }

    fn deadline(&self) -> Option<Instant> {
        match &mut *self.awaiting.lock() {
            Awaiting::Reply => None,
            Awaiting::Request(since) => {
                (self.streams.load(SeqCst) == 0).then(|| *since + self.idle_timeout)
            }
            Awaiting::Reader(since) => {
                Some(*since.get_or_insert_with(Instant::now) + self.write_timeout)
            }
        }
    }

    /// Runs `task` until it ends or a deadline passes.
    pub async fn guard(self: Arc<Self>, task: impl Future) {
        let mut task = pin!(CURRENT.scope(self.clone(), task));
        let mut timer = pin!(sleep(self.idle_timeout));
        std::future::poll_fn(|context| {
            self.waker.register(context.waker());
            if task.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            let Some(deadline) = self.deadline() else { return Poll::Pending };
            if timer.deadline() != deadline {
                timer.as_mut().reset(deadline);
            }
            ready!(timer.as_mut().poll(context));
            self.timed_out.store(true, SeqCst);
            Poll::Ready(())
        })
        .await;
    }
}

pub struct WatchedBody {
    body: ReplyBody,
    watchdog: Arc<Watchdog>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = <ReplyBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        *self.watchdog.awaiting.lock() =
            if frame.is_ready() { Awaiting::Reader(None) } else { Awaiting::Reply };
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        self.watchdog.become_idle();
    }
}

/// Runs each HTTP/2 stream of a connection under a watchdog of its own.
#[derive(Clone)]
pub struct StreamSpawner(pub Arc<Watchdog>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamSpawner {
    fn execute(&self, stream: F) {
        // Boxed, or each future around it would keep room for a copy.
        let (connection, stream) = (self.0.clone(), Box::pin(stream));
        connection.streams.fetch_add(1, SeqCst);
        tokio::spawn(async move {
            Watchdog::with(connection.idle_timeout, connection.write_timeout).guard(stream).await;
            connection.become_idle();
            connection.streams.fetch_sub(1, SeqCst);
            connection.waker.wake();
        });
    }
}
