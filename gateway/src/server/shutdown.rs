//! From start-up to exit: readiness, draining and handing over.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use pingora_core::server::{ExecutionPhase, ShutdownSignal, ShutdownSignalWatch};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::gateway::Gateway;

/// After the last request, how long its final bytes may take to leave.
const FLUSH_TIME: Duration = Duration::from_secs(5);
/// How often a draining gateway forecasts when it will be back.
const FORECAST_INTERVAL: Duration = Duration::from_millis(250);

/// Only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Starting,
    Serving,
    /// A new process has the listeners too. Requests are served, and connections not reused.
    HandingOver,
    /// Readiness fails. Requests are still served, and connections not reused.
    Leaving,
    /// New requests are refused.
    Draining,
}

#[derive(Default)]
pub struct ProcessState {
    phase: AtomicU8,
    closing: CancellationToken,
}

impl ProcessState {
    pub fn phase(&self) -> Phase {
        use Phase::*;
        [Starting, Serving, HandingOver, Leaving, Draining][usize::from(self.phase.load(SeqCst))]
    }

    pub fn advance(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, SeqCst);
    }

    /// Resolves when each connection is to close as soon as it has nothing more to send.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        // A token of the connection's own, since polling one takes its lock at every chunk.
        self.closing.child_token().cancelled_owned()
    }
}

/// Waits for `count` to reach zero, at most `limit`.
async fn until_zero(count: impl Fn() -> usize, limit: Duration) {
    let deadline = Instant::now() + limit;
    while count() > 0 && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Tells pingora to pass the listeners to a new process. The gateway handles all other signals itself.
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
    scratch: Option<std::path::PathBuf>,
) -> std::io::Result<Handover> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let handover = Arc::new(Notify::new());
    let start_handover = handover.clone();
    tokio::spawn(async move {
        let (process, requests) = (&gateway.process, || gateway.telemetry.active_requests());
        let drain = async {
            let quits = tokio::select! { _ = terminate.recv() => false, _ = quit.recv() => true };
            gateway.storage.iter().for_each(|storage| storage.stop_batches());
            let config = &gateway.frontend.routing().config;
            if quits && config.upgrade_socket.is_some() {
                tracing::info!("handing over the listeners");
                process.advance(Phase::HandingOver);
                start_handover.notify_one();
                while pingora
                    .recv()
                    .await
                    .is_ok_and(|phase| !matches!(phase, ExecutionPhase::ShutdownStarted))
                {
                }
                // A connection accepted at the last moment needs time to send its request.
                tokio::time::sleep(Duration::from_secs(1)).await;
                process.closing.cancel();
            } else {
                tracing::info!(requests = requests(), "draining");
                process.advance(Phase::Leaving);
                tokio::time::sleep(config.drain_delay.0).await;
                // Behind a load balancer, another gateway takes a retry at once.
                let has_peers = gateway.scheduler.redis_status().is_some_and(|it| it.gateways > 1);
                let is_alone = config.drain_delay.0.is_zero() && !has_peers;
                let (gateway, longest) = (gateway.clone(), config.drain_timeout.seconds());
                let refuse = move || {
                    let away_for = if is_alone { gateway.scheduler.time_to_finish() } else { 0.0 };
                    gateway.frontend.drain(away_for.min(longest));
                };
                refuse();
                process.advance(Phase::Draining);
                tokio::spawn(async move {
                    loop {
                        tokio::time::sleep(FORECAST_INTERVAL).await;
                        refuse();
                    }
                });
            }
            until_zero(requests, config.drain_timeout.0).await;
            process.closing.cancel();
            if requests() == 0 {
                until_zero(|| gateway.connections.open(), FLUSH_TIME).await;
            }
        };
        tokio::select! { () = drain => {}, _ = interrupt.recv() => {} }
        let redis = tokio::time::timeout(FLUSH_TIME, gateway.scheduler.leave());
        let store = OptionFuture::from(gateway.storage.as_ref().map(|storage| storage.leave()));
        let _ = tokio::join!(redis, store);
        let _ = scratch.map(std::fs::remove_dir_all);
        tracing::info!(unfinished = requests(), "exiting");
        gateway.telemetry.close();
        anteroom_admin::STDERR.close();
        std::process::exit(0);
    });
    Ok(Handover(handover))
}
