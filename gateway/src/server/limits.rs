//! Fits the gateway's bounds to what the process is allowed, and keeps connections within them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use anteroom_config::{ByteSize, Http};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

/// Descriptors for listeners, files, Redis and the like, and for each thread's runtime.
const OWN_DESCRIPTORS: u64 = 48;
const DESCRIPTORS_PER_THREAD: u64 = 4;
/// What an open stream takes, with some to spare.
const BYTES_PER_CONNECTION: u64 = 64 << 10;
/// A fifth of the descriptors, and at most this many, are kept for probes, idle connections and the admin port.
const MAX_RESERVED_DESCRIPTORS: u64 = 1024;

#[derive(Clone, Copy)]
pub struct ProcessLimits {
    /// Of client connections, and as many again for requests that have been given a backend.
    pub connections: usize,
    /// Waiters too. Those that share an HTTP/2 connection take memory, but no descriptor.
    pub requests: usize,
    pub admin_connections: usize,
    body_memory: u64,
}

impl ProcessLimits {
    /// Raises the soft limit on descriptors first, since the usual one is 1,024.
    pub fn read(threads: usize) -> Self {
        let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
        let cgroup = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
        let memory = cgroup.trim().parse().unwrap_or(u64::MAX);
        let spare =
            descriptors.saturating_sub(OWN_DESCRIPTORS + DESCRIPTORS_PER_THREAD * threads as u64);
        let reserved = (spare / 5).min(MAX_RESERVED_DESCRIPTORS);
        let requests = (memory / 2 / BYTES_PER_CONNECTION).clamp(1, u32::MAX.into());
        Self {
            connections: ((spare - reserved) / 2).clamp(1, requests) as usize,
            requests: requests as usize,
            admin_connections: (reserved / 4).max(2) as usize,
            body_memory: memory / 4,
        }
    }

    pub fn fit(&self, http: &mut Http) {
        http.max_buffered_bytes = http.max_buffered_bytes.min(ByteSize(self.body_memory));
        http.max_body_bytes = http.max_body_bytes.min(http.max_buffered_bytes);
    }
}

/// The open connections of one port. At the bound, the oldest that has shown no valid key makes way for a new one.
pub struct Connections {
    most: usize,
    open: AtomicUsize,
    serial: AtomicU64,
    /// Oldest first, each with whether it has shown a key.
    tasks: Mutex<BTreeMap<u64, (AbortHandle, Arc<AtomicBool>)>>,
}

/// Counts as an open connection until it is dropped.
struct Slot(Arc<Connections>, u64);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.tasks.lock().remove(&self.1);
        self.0.open.fetch_sub(1, SeqCst);
    }
}

impl Connections {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, open: 0.into(), serial: 0.into(), tasks: Mutex::default() })
    }

    pub fn open(&self) -> usize {
        self.open.load(SeqCst)
    }

    /// Runs `serve` in a task, or drops it if there is no room. It sets `is_known` once it has shown a key.
    /// `configured` is a bound that applies as well as the process's.
    pub fn spawn(
        self: &Arc<Self>,
        configured: usize,
        is_known: Arc<AtomicBool>,
        serve: impl Future + Send + 'static,
    ) {
        let most = self.most.min(configured);
        let (slot, serve) = (Slot(self.clone(), self.serial.fetch_add(1, SeqCst)), Box::pin(serve));
        if self.open.fetch_add(1, SeqCst) >= most {
            let mut oldest_first = std::iter::from_fn(|| self.tasks.lock().pop_first());
            let Some((_, (task, _))) =
                oldest_first.find(|(_, (_, is_known))| !is_known.load(SeqCst))
            else {
                return tracing::warn!(
                    most,
                    "connections are at `http.max_connections`, or at what the process's limits allow"
                );
            };
            task.abort();
        }
        let serial = slot.1;
        let task = tokio::spawn(async move {
            let _slot = slot;
            serve.await;
        });
        let mut tasks = self.tasks.lock();
        tasks.insert(serial, (task.abort_handle(), is_known));
        // It may have ended already, and looked for its entry too soon.
        if tasks.len() > 2 * self.open() {
            tasks.retain(|_, (task, _)| !task.is_finished());
        }
    }
}
