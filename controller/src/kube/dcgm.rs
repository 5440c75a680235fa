//! Reads the memory in use on each GPU from DCGM exporters.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::exposition::samples;
use anteroom_config::policy::Dcgm;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1;
use kube::api::ListParams;

use super::{Cluster, Object, fetch};
use crate::inventory::GIB;

/// The exporter's own default refresh interval.
const INTERVAL: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 9400;
const CONCURRENCY: usize = 64;

/// Bytes in use, by the GPU's index. With pod attribution a device has one line for each pod.
fn used_memory(page: &str) -> Vec<f64> {
    let used = samples(page).filter(|sample| {
        sample.name == "DCGM_FI_DEV_FB_USED" && sample.label("GPU_I_ID").is_none()
    });
    let by_index: BTreeMap<u8, f64> = used
        .filter_map(|sample| {
            Some((sample.label("gpu")?.parse().ok()?, sample.value * GIB / 1024.0))
        })
        .collect();
    by_index.into_values().collect()
}

pub async fn run(cluster: Arc<Cluster>) {
    loop {
        tokio::time::sleep(POLL).await;
        let source = cluster.cache.read().inventory.settings.dcgm.clone();
        let Some(source) = source.filter(|_| cluster.is_ready()) else { continue };
        let mut readings = scrape(&cluster, &source).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "DCGM exporters cannot be listed");
            BTreeMap::new()
        });
        // A node with no reading falls back to the estimate.
        for (name, node) in &mut cluster.cache.write().inventory.nodes {
            node.measured = readings.remove(name).unwrap_or_default();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn scrape(cluster: &Cluster, source: &Dcgm) -> kube::Result<BTreeMap<String, Vec<f64>>> {
    let selection = ListParams::default().labels(&source.selector).match_any();
    let pods = cluster.api::<v1::Pod>(Some(&source.namespace)).list(&selection).await?;
    let port = source.port.unwrap_or(DEFAULT_PORT);
    let read = |Object { json: pod, .. }| async move {
        let address = SocketAddr::new(pod["status"]["podIP"].as_str()?.parse().ok()?, port);
        let url = format!("http://{address}/metrics");
        let page = cluster.http.page(&url, None, TIMEOUT, fetch::MAX_PAGE).await.ok()?;
        let node = pod["spec"]["nodeName"].as_str()?.to_owned();
        Some((node, used_memory(&String::from_utf8_lossy(&page))))
    };
    let readings = stream::iter(pods.items).map(read).buffer_unordered(CONCURRENCY);
    Ok(readings.filter_map(std::future::ready).collect().await)
}

#[test]
fn dcgm_gives_one_reading_for_each_whole_gpu() {
    let line = |labels: &str, mib: u32| format!("DCGM_FI_DEV_FB_USED{{{labels}}} {mib}\n");
    let page = line(r#"gpu="1""#, 2048)
        + &line(r#"gpu="0",pod="a""#, 1024)
        + &line(r#"gpu="0",pod="b""#, 1024)
        + &line(r#"gpu="2",GPU_I_ID="3""#, 1);
    assert_eq!(used_memory(&page), [GIB, 2.0 * GIB]);
}
