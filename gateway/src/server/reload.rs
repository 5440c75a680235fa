//! Reloads the configuration on SIGHUP, or when it or a file that it names changes.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anteroom_config::Host;
use tokio::signal::unix::{SignalKind, signal};

use super::gateway::Gateway;

/// Polling follows symbolic links, so it sees a ConfigMap being swapped as well as an edit.
const POLL: Duration = Duration::from_millis(250);
/// A refused file is read again, since a secret that it names may appear later. The wait is this plus
/// 20 times as long as the reading took, so that a huge file does not keep a core busy.
const RETRY: Duration = Duration::from_secs(1);

/// Each file's inode, size and change time.
fn stamps(files: &[PathBuf]) -> Vec<Option<(u64, u64, i64, i64)>> {
    let stamp =
        |file| std::fs::metadata(file).ok().map(|m| (m.ino(), m.len(), m.ctime(), m.ctime_nsec()));
    files.iter().map(stamp).collect()
}

pub fn watch(
    gateway: Arc<Gateway>,
    path: Option<PathBuf>,
) -> std::io::Result<impl Future<Output = ()>> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut files = gateway.frontend.routing().config.files.clone();
    let mut loaded = stamps(&files);
    Ok(async move {
        let Some(path) = path else { return };
        let (mut seen, mut retry_at) = (loaded.clone(), None);
        loop {
            let asked = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let previous = std::mem::replace(&mut seen, stamps(&files));
            // A changed file is read once it has been unchanged for one poll, so as not to read half of a write.
            let (is_new, began) = (asked || seen != loaded, Instant::now());
            let is_due = is_new || retry_at.is_some_and(|at| began >= at);
            if !is_due || (!asked && seen != previous) {
                continue;
            }
            loaded = seen.clone();
            let result =
                async { gateway.reconfigure(anteroom_config::load(&path, &Host)?).await }.await;
            // A mistake elsewhere must not keep a revoked key working.
            if result.is_err() {
                gateway.reread_credentials().await;
            }
            retry_at = result.is_err().then(|| began + RETRY + 20 * began.elapsed());
            if is_new || result.is_ok() {
                report(&gateway, &result);
            }
            let named = gateway.frontend.routing().config.files.clone();
            if named != files {
                (loaded, files) = (stamps(&named), named);
            }
        }
    })
}

fn report(gateway: &Gateway, result: &anyhow::Result<()>) {
    match result {
        Ok(()) => tracing::info!("configuration reloaded"),
        Err(error) => tracing::error!(
            why = format!("{error:#}"),
            "configuration refused; the old one still serves"
        ),
    }
    gateway.telemetry.count_reload(result.is_ok());
}
