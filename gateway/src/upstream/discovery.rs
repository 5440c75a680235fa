//! Finds a pool's backends in DNS or among Kubernetes pods.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use anteroom_config::{BackendUrl, Kubernetes};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};

const DNS_INTERVAL: Duration = Duration::from_secs(2);
const KUBERNETES_RETRY: Duration = Duration::from_secs(5);
const MAX_BACKENDS: usize = 10_000;

/// Each backend's server name and its URL; `None` when the source could not be asked.
pub type Found = Option<Vec<(String, BackendUrl)>>;

pub async fn follow_dns(url: BackendUrl, report: impl Fn(Found)) {
    let mut was_failing = false;
    loop {
        let resolved = tokio::net::lookup_host((url.host.as_str(), url.port)).await;
        if let (Err(error), false) =
            (&resolved, std::mem::replace(&mut was_failing, resolved.is_err()))
        {
            tracing::warn!(name = url.host, %error, "the name does not resolve; keeping the backends that answer");
        }
        let addresses = resolved
            .ok()
            .map(|all| all.map(|address| address.ip()).take(MAX_BACKENDS).collect::<BTreeSet<_>>());
        let backend = |address: std::net::IpAddr| {
            (url.host.clone(), BackendUrl { host: address.to_string(), ..url.clone() })
        };
        report(addresses.map(|addresses| addresses.into_iter().map(backend).collect()));
        tokio::time::sleep(DNS_INTERVAL).await;
    }
}

/// A pod's address while it should get new work.
fn serving_address(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    status.pod_ip.clone().filter(|_| is_ready)
}

/// Watches pods, not endpoints: it needs no Service, and sees a pod terminate at once.
pub async fn follow_pods(source: Kubernetes, report: impl Fn(Found)) {
    let client = loop {
        match kube::Client::try_default().await {
            Ok(client) => break client,
            Err(error) => tracing::warn!(%error, "no Kubernetes configuration was found"),
        }
        report(None);
        tokio::time::sleep(KUBERNETES_RETRY).await;
    };
    let namespace =
        source.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
    let selection = watcher::Config::default().labels(&source.selector.to_string());
    let mut events =
        pin!(watcher(Api::<Pod>::namespaced(client, &namespace), selection).default_backoff());
    // A new listing replaces the old one only when it is complete.
    let (mut ready, mut listing) = (BTreeMap::new(), BTreeMap::new());
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Init) => {
                listing.clear();
                continue;
            }
            Ok(watcher::Event::InitApply(pod)) => {
                listing.extend(serving_address(&pod).map(|address| (pod.name_any(), address)));
                continue;
            }
            Ok(watcher::Event::InitDone) => ready = std::mem::take(&mut listing),
            Ok(watcher::Event::Apply(pod)) => match serving_address(&pod) {
                Some(address) => _ = ready.insert(pod.name_any(), address),
                None => _ = ready.remove(&pod.name_any()),
            },
            Ok(watcher::Event::Delete(pod)) => _ = ready.remove(&pod.name_any()),
            Err(error) => {
                tracing::warn!(%error, namespace, "watching pods failed; keeping the last list");
                report(None);
                continue;
            }
        }
        let url = |host: &String| BackendUrl {
            tls: false,
            host: host.clone(),
            port: source.port.get(),
            prefix: String::new(),
        };
        let addresses: BTreeSet<&String> = ready.values().take(MAX_BACKENDS).collect();
        report(Some(addresses.into_iter().map(|host| (host.clone(), url(host))).collect()));
    }
}
