//! Reloads the configuration on SIGHUP, or when it or a file that it names changes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::Host;
use tokio::signal::unix::{SignalKind, signal};

use crate::state::Gateway;

/// Polling follows symbolic links, so it sees a ConfigMap being swapped as well as an edit.
const POLL: Duration = Duration::from_millis(250);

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
    let mut files = gateway.plan.load().config.files.clone();
    let mut loaded = stamps(&files);
    Ok(async move {
        let Some(path) = path else { return };
        let mut seen = loaded.clone();
        loop {
            let asked = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let previous = std::mem::replace(&mut seen, stamps(&files));
            // A file is read only once it has stood still, or half of it might be.
            if !asked && (seen == loaded || seen != previous) {
                continue;
            }
            loaded = seen.clone();
            reload(&gateway, &path);
            let named = gateway.plan.load().config.files.clone();
            if named != files {
                (loaded, files) = (stamps(&named), named);
            }
        }
    })
}

fn reload(gateway: &Gateway, path: &Path) {
    let result = anteroom_config::load(path, &Host)
        .map_err(Into::into)
        .and_then(|config| gateway.reconfigure(config));
    match &result {
        Ok(()) => tracing::info!("configuration reloaded"),
        Err(error) => tracing::error!(
            why = format!("{error:#}"),
            "configuration refused; the old one still serves"
        ),
    }
    gateway
        .metrics
        .reloads
        .get_or_create(&[("result", if result.is_ok() { "ok" } else { "refused" })])
        .inc();
    gateway.metrics.config_is_current.set(result.is_ok().into());
}
