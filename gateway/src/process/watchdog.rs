//! Ends connections and streams whose client has stopped sending or reading.
//!
//! When a client stops reading, the reply's body is no longer polled, so it cannot time
//! itself out. It leaves a deadline here instead, and the task around it is dropped when that
//! passes. For HTTP/1.1 the task is the connection; for HTTP/2 it is one stream, so that a slow
//! reader does not take its neighbours with it.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use anteroom_config::Http;
use parking_lot::Mutex;

use crate::alarm::Alarm;

const NEVER: u64 = u64::MAX;
/// The write timeout, counted from when the task next rests. Most pieces are taken before that.
const ONCE_BLOCKED: u64 = NEVER - 1;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

tokio::task_local! {
    static CURRENT: Arc<Watch>;
}

pub struct Watch {
    idle_timeout: Duration,
    write_timeout: Duration,
    /// In milliseconds from `ORIGIN`.
    deadline: AtomicU64,
    /// HTTP/2 streams, each under a watch of its own.
    streams: AtomicUsize,
    expired: AtomicBool,
    /// Passed from one request to the next, which then need not set a timer.
    pub spare_alarm: Mutex<Alarm>,
}

fn millis_from_now(span: Duration) -> u64 {
    (ORIGIN.elapsed() + span).as_millis() as u64
}

impl Watch {
    pub fn new(limits: &Http) -> Arc<Self> {
        Self::with(limits.idle_timeout.0, limits.write_timeout.0)
    }

    fn with(idle_timeout: Duration, write_timeout: Duration) -> Arc<Self> {
        let deadline = millis_from_now(idle_timeout).into();
        Arc::new(Self {
            idle_timeout,
            write_timeout,
            deadline,
            streams: 0.into(),
            expired: false.into(),
            spare_alarm: Mutex::default(),
        })
    }

    /// The watch over the running task.
    pub fn current() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Self::new(&Http::default()))
    }

    pub fn waiting_for_backend(&self) {
        self.deadline.store(NEVER, Relaxed);
    }

    pub fn waiting_for_reader(&self) {
        self.deadline.store(ONCE_BLOCKED, Relaxed);
    }

    pub fn idle(&self) {
        self.deadline.store(millis_from_now(self.idle_timeout), Relaxed);
    }

    pub fn has_expired(&self) -> bool {
        self.expired.load(Relaxed)
    }

    /// Runs `task` until it ends or a deadline passes. Deadlines move with every chunk, so the
    /// timer does not follow them: it sleeps no longer than the nearest could be away.
    pub async fn guard(self: Arc<Self>, task: impl Future) {
        let shortest = self.idle_timeout.min(self.write_timeout);
        let mut task = pin!(CURRENT.scope(self.clone(), task));
        let (mut alarm, mut next_look) = (Alarm::default(), Instant::now() + shortest);
        std::future::poll_fn(|context| {
            if task.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            if self.deadline.load(Relaxed) == ONCE_BLOCKED {
                self.deadline.store(millis_from_now(self.write_timeout), Relaxed);
            }
            loop {
                ready!(alarm.poll_until(context, next_look.into()));
                let deadline = if self.streams.load(Relaxed) > 0 {
                    NEVER
                } else {
                    self.deadline.load(Relaxed)
                };
                let left =
                    Duration::from_millis(deadline.saturating_sub(millis_from_now(Duration::ZERO)));
                if left.is_zero() {
                    self.expired.store(true, Relaxed);
                    return Poll::Ready(());
                }
                next_look = Instant::now() + left.min(shortest);
            }
        })
        .await;
    }
}

/// Runs each HTTP/2 stream of a connection under a watch of its own.
#[derive(Clone)]
pub struct StreamSpawner(pub Arc<Watch>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamSpawner {
    fn execute(&self, stream: F) {
        // Boxed, or each future around it would keep room for a copy.
        let (connection, stream) = (self.0.clone(), Box::pin(stream));
        connection.streams.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            Watch::with(connection.idle_timeout, connection.write_timeout).guard(stream).await;
            connection.idle();
            connection.streams.fetch_sub(1, Relaxed);
        });
    }
}
