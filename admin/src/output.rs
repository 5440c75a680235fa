//! Log output that never blocks its writers. A thread does the writing, and lines that it cannot take or
//! cannot write are dropped and counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

/// About 25 MB.
const MAX_BUFFERED_LINES: usize = 65_536;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The process's own log.
pub static STDERR: LazyLock<Output> = LazyLock::new(|| Output::start("log", io::stderr()));

pub struct Output {
    lines: NonBlocking,
    failed: Arc<AtomicU64>,
    worker: Mutex<Option<WorkerGuard>>,
}

impl Output {
    pub fn start(thread: &str, sink: impl Write + Send + 'static) -> Self {
        let failed = Arc::<AtomicU64>::default();
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_BUFFERED_LINES);
        let (lines, worker) = builder.thread_name(thread).finish(Counting(sink, failed.clone()));
        Self { lines, failed, worker: Mutex::new(Some(worker)) }
    }

    /// Takes one whole line in each write.
    pub fn writer(&self) -> NonBlocking {
        self.lines.clone()
    }

    pub fn dropped_lines(&self) -> u64 {
        self.lines.error_counter().dropped_lines() as u64 + self.failed.load(Relaxed)
    }

    /// Writes out the buffered lines, unless the output is stuck. Later lines are lost.
    pub fn close(&self) {
        let (worker, (done, closed)) = (self.worker.lock().take(), mpsc::channel::<()>());
        std::thread::spawn(move || drop((worker, done)));
        let _ = closed.recv_timeout(CLOSE_TIMEOUT);
    }
}

/// Counts the lines that its sink refuses, as a full disk does.
struct Counting<W>(W, Arc<AtomicU64>);

impl<W: Write> Write for Counting<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.1.fetch_add(self.0.write_all(line).is_err().into(), Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let _ = self.0.flush();
        Ok(())
    }
}
