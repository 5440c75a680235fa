//! What the controller fetches, and what others read from it. Every server here is the test's own.

use axum::Json;
use axum::extract::Path;
use axum::response::Redirect;
use tokio::net::TcpListener;

use super::site::{Site, object};
use crate::harness::*;

/// The controller allows only 127.0.0.1.
pub async fn it_follows_no_redirect_and_fetches_only_from_listed_networks(webhook: &Webhook) {
    let (site, signals) =
        (Site::new(webhook, "fetching").await, FakeSignals::start(Some(50.0)).await);
    let [listed, unlisted] = [
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        TcpListener::bind("127.0.0.2:0").await.unwrap(),
    ];
    let [redirecting, elsewhere] =
        [&listed, &unlisted].map(|one| format!("http://{}", one.local_addr().unwrap()));
    let redirect = Redirect::temporary(&format!("{}/signals", signals.url));
    tokio::spawn(
        axum::serve(listed, axum::Router::new().fallback(async || redirect)).into_future(),
    );
    let by_name = signals.url.replace("127.0.0.1", "localhost");
    for (name, url, expected) in [
        ("a", redirecting, "answers 307"),
        ("b", elsewhere, "--gateway-networks"),
        ("c", by_name, "reading the pool"),
    ] {
        site.model(name, json!({}), 0.0, json!({"gateways": {"urls": [url]}})).await;
        site.waits_until(name, expected, |it| {
            it["status"]["conditions"].to_string().contains(expected)
        })
        .await;
    }
    let attempt = futures_util::FutureExt::now_or_never(unlisted.accept());
    assert!(attempt.is_none(), "it connected to an address that is not listed");
}

/// Kubernetes's own HPA controller runs hpa.yaml. A stand-in for the metrics adapter serves it the
/// controller's `/metrics`. Of keda.yaml, the trigger is read as KEDA's `metrics-api` scaler would.
pub async fn the_examples_follow_the_recommendation(webhook: &Webhook) {
    const GROUP: &str = "external.metrics.k8s.io";
    let (site, metrics) =
        (Site::new(webhook, "team-a").await, format!("{}/metrics", webhook.admins[0]));
    let answer = async move |Path((namespace, name)): Path<(String, String)>,
                             uri: axum::http::Uri| {
        let selected =
            uri.query().unwrap().split_once("labelSelector=").unwrap().1.replace("%3D", "=\"");
        let series = format!(
            "{name}{{namespace=\"{namespace}\",{}\"}} ",
            selected.split('&').next().unwrap()
        );
        let page = direct().get(metrics).send().await.unwrap().text().await.unwrap();
        let values = page.lines().filter_map(|line| line.strip_prefix(&series));
        let items: Value =
            values.map(|value| json!({"metricName": name, "value": value})).collect();
        Json(
            json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ExternalMetricValueList", "items": items}),
        )
    };
    let discovery = json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": format!("{GROUP}/v1beta1"), "resources": []});
    let routes = axum::Router::new()
        .route(&format!("/apis/{GROUP}/v1beta1"), axum::routing::get(async || Json(discovery)))
        .route(
            &format!("/apis/{GROUP}/v1beta1/namespaces/{{namespace}}/{{name}}"),
            axum::routing::get(answer),
        );
    let (port, _) = serve_tls(routes).await;
    site.create(object(
        "v1",
        "Service",
        "adapter",
        json!({"spec": {"type": "ExternalName", "externalName": "localhost"}}),
    ))
    .await;
    let spec = json!({
        "group": GROUP, "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100, "insecureSkipTLSVerify": true,
        "service": {"namespace": site.namespace, "name": "adapter", "port": port},
    });
    site.create_global(object(
        "apiregistration.k8s.io/v1",
        "APIService",
        &format!("v1beta1.{GROUP}"),
        json!({"spec": spec}),
    ))
    .await;

    site.node(1, 5, json!({})).await;
    site.deploy("llama", 1, site.pod_spec(1, json!({}))).await;
    let signals = FakeSignals::start(Some(50.0)).await;
    let [autoscaler, hpa] = objects(&read("deploy/examples/hpa.yaml")).try_into().unwrap();
    let source = json!({"pool": "p", "gateways": {"urls": [signals.url]}, "windows": {"surge": "2s", "scaleDown": "3s"}});
    site.create(merged(autoscaler, json!({"spec": source}))).await;
    site.create(hpa).await;
    site.has_pods("llama", 5, 0).await;

    let trigger =
        objects(&read("deploy/examples/keda.yaml"))[2]["spec"]["triggers"][0]["metadata"].take();
    let url: reqwest::Url = trigger["url"].as_str().unwrap().parse().unwrap();
    assert_eq!(webhook.get(url.path()).await[trigger["valueLocation"].as_str().unwrap()], 5);
    let is_named = |it: &Value| {
        let host = it["metadata"]["name"].as_str().map(|name| format!("{name}.anteroom"));
        it["kind"] == "Service"
            && host.as_deref() == url.host_str()
            && it["spec"]["ports"][0]["port"] == url.port().unwrap()
    };
    assert!(objects(&finish(&mut helm("template"), "{}").unwrap()).iter().any(is_named));

    signals.set(Some(0.0));
    site.has_pods("llama", 1, 0).await;
}
