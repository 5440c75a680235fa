//! Reads the memory in use on each GPU from DCGM exporters.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::exposition::samples;
use anteroom_config::policy::Dcgm;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;

use crate::fetch;
use crate::state::Controller;

/// As often as the exporter refreshes.
const INTERVAL: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 9400;
const AT_ONCE: usize = 64;

/// Bytes in use, by the GPU's index. With pod attribution a device has one line for each pod.
pub fn used_memory(page: &str) -> Vec<f64> {
    let used = samples(page).filter(|sample| {
        sample.name == "DCGM_FI_DEV_FB_USED" && sample.label("GPU_I_ID").is_none()
    });
    let by_index: BTreeMap<u8, f64> = used
        .filter_map(|sample| {
            Some((sample.label("gpu")?.parse().ok()?, sample.value * crate::GIB / 1024.0))
        })
        .collect();
    by_index.into_values().collect()
}

pub async fn keep(controller: Arc<Controller>) {
    loop {
        tokio::time::sleep(POLL).await;
        let Some(source) = controller
            .view
            .read()
            .inventory
            .settings
            .dcgm
            .clone()
            .filter(|_| controller.is_ready())
        else {
            continue;
        };
        let mut readings = scrape(&controller, &source).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "DCGM exporters cannot be listed");
            BTreeMap::new()
        });
        // A node with no reading falls back to the estimate.
        controller
            .view
            .write()
            .inventory
            .nodes
            .iter_mut()
            .for_each(|(name, node)| node.measured = readings.remove(name).unwrap_or_default());
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn scrape(
    controller: &Controller,
    source: &Dcgm,
) -> kube::Result<BTreeMap<String, Vec<f64>>> {
    let pods = Api::<Pod>::namespaced(controller.client.clone(), &source.namespace)
        .list(&ListParams::default().labels(&source.selector).match_any())
        .await?;
    let port = source.port.unwrap_or(DEFAULT_PORT);
    let read = |pod: Pod| async move {
        let (node, address) =
            (pod.spec?.node_name?, SocketAddr::new(pod.status?.pod_ip?.parse().ok()?, port));
        let page = fetch::page(
            controller.http.get(format!("http://{address}/metrics")).timeout(TIMEOUT),
            fetch::MAX_PAGE,
        )
        .await
        .ok()?;
        Some((node, used_memory(&String::from_utf8_lossy(&page))))
    };
    Ok(stream::iter(pods.items)
        .map(read)
        .buffer_unordered(AT_ONCE)
        .filter_map(std::future::ready)
        .collect()
        .await)
}
