//! From start-up to exit: readiness, draining and handing over.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use pingora_core::server::{ExecutionPhase, ShutdownSignal, ShutdownSignalWatch};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, broadcast};
use tokio_util::sync::CancellationToken;

use crate::state::Gateway;

/// After the last request, how long its final bytes may take to leave.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// Only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Starting,
    Serving,
    /// A new process has the listeners too. Requests are served, and connections not reused.
    HandingOver,
    /// The same, with readiness failing.
    Leaving,
    /// New requests are refused.
    Draining,
}

#[derive(Default)]
pub struct Lifecycle {
    phase: AtomicU8,
    pub requests: Count,
    pub connections: Count,
    /// Tells each connection to close once it has nothing more to send.
    pub closing: CancellationToken,
}

impl Lifecycle {
    pub fn phase(&self) -> Phase {
        use Phase::*;
        [Starting, Serving, HandingOver, Leaving, Draining][usize::from(self.phase.load(SeqCst))]
    }

    pub fn advance(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, SeqCst);
    }
}

#[derive(Default)]
pub struct Count(AtomicUsize);

impl Count {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn enter(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, SeqCst);
    }

    /// Waits for it to reach zero, at most `limit`.
    async fn emptied(&self, limit: Duration) {
        let empty = async {
            while self.get() > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(limit, empty).await;
    }
}

/// The one thing that pingora is asked to do about a signal: pass on the listeners.
pub struct Handover(Arc<Notify>);

#[async_trait]
impl ShutdownSignalWatch for Handover {
    async fn recv(&self) -> ShutdownSignal {
        self.0.notified().await;
        ShutdownSignal::GracefulUpgrade
    }
}

/// SIGTERM drains, SIGQUIT hands over to `serve --upgrade` and drains, and SIGINT exits at once.
pub fn listen(
    gateway: Arc<Gateway>,
    mut pingora: broadcast::Receiver<ExecutionPhase>,
) -> std::io::Result<Handover> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let handover = Arc::new(Notify::new());
    let start_handover = handover.clone();
    tokio::spawn(async move {
        let lifecycle = &gateway.lifecycle;
        let drain = async {
            let quits = tokio::select! { _ = terminate.recv() => false, _ = quit.recv() => true };
            let plan = gateway.plan.load_full();
            if quits && plan.config.upgrade_socket.is_some() {
                tracing::info!("handing over the listeners");
                lifecycle.advance(Phase::HandingOver);
                start_handover.notify_one();
                while pingora
                    .recv()
                    .await
                    .is_ok_and(|phase| !matches!(phase, ExecutionPhase::ShutdownStarted))
                {
                }
                // Connections accepted at the last moment have yet to show their request.
                tokio::time::sleep(Duration::from_secs(1)).await;
                lifecycle.closing.cancel();
            } else {
                tracing::info!(requests = lifecycle.requests.get(), "draining");
                lifecycle.advance(Phase::Leaving);
                tokio::time::sleep(plan.config.drain_delay.0).await;
                lifecycle.advance(Phase::Draining);
            }
            lifecycle.requests.emptied(plan.config.drain_timeout.0).await;
            lifecycle.closing.cancel();
            if lifecycle.requests.get() == 0 {
                lifecycle.connections.emptied(FLUSH_TIME).await;
            }
        };
        tokio::select! { () = drain => {}, _ = interrupt.recv() => {} }
        if let Some(store) = &gateway.store {
            let _ = tokio::time::timeout(FLUSH_TIME, store.leave()).await;
        }
        tracing::info!(unfinished = lifecycle.requests.get(), "exiting");
        gateway.access_log.close();
        std::process::exit(0);
    });
    Ok(Handover(handover))
}
