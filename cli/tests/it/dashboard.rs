//! The dashboards in a real browser.

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>`&amp;";

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_demo_s_first_minute_shows_a_flood_shed_and_the_objectives_kept() {
    let demo = demo();
    let line = demo.stdout.containing("Dashboard").await;
    let browser = Browser::open(line.rsplit(' ').next().unwrap()).await;
    browser.shows("Who is being refused", &["Nobody."]).await;
    browser.shows("Who is being refused", &["backfill", "batch", "gives way"]).await;
    let refused = async || browser.shows("Who is being refused", &[]).await;
    throughout(15, async || assert!(!refused().await.contains("interactive"))).await;
    browser.inspect("demo").await;
    let met = browser.shows("Within objectives", &["%"]).await;
    assert!(
        met.lines().find_map(|line| line.strip_suffix('%')?.parse::<f64>().ok()) >= Some(90.0),
        "{met}"
    );
    assert!(!refused().await.contains("interactive"));
    browser.shows("Tenants", &["chat", "search", "backfill"]).await;
    browser.shows("Backends", &["up", "work/s"]).await;
    browser.shows("Time to first token", &["interactive", "objective 3 s"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_gateway_s_page_takes_a_token_and_shows_names_as_text() {
    let mut backend = Backend::start().await;
    let pool = |name: &str, model: &str| json!({"name": name, "models": [model], "backends": [backend.url]});
    let tenant = json!({"name": format!("{MARKUP}{}", "w".repeat(60)), "limits": {"requests_per_minute": 1}});
    let pools = [pool("p", "m"), pool(&format!("q/?#%{MARKUP}"), "other")];
    let patch = json!({"mode": "dry-run", "admin": {"token": {"env": "ADMIN"}}, "tenants": tenant, "pools": pools});
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    let browser = Browser::open(&format!("http://{}/", gateway.admin)).await;
    browser.shows("", &["Admin token"]).await;
    browser.type_into("#token", "sésame…\n").await;
    browser.shows("", &["That token was refused."]).await;
    browser.type_into("#token", "sesame\n").await;

    for _ in 0..3 {
        gateway.round_trip(&mut backend, "a").await;
    }
    refusal(gateway.post("stolen", CHAT, &chat())).await;
    browser
        .shows(
            "Who would be refused",
            &[MARKUP, "rate_limit_requests", "requests_per_minute", "invalid_api_key"],
        )
        .await;
    browser.shows("Tenants", &[MARKUP, " of 1"]).await;
    browser.type_into("select", "q").await;
    browser.shows("Backends", &[MARKUP]).await;
    assert_eq!(browser.evaluate("document.querySelector('select').selectedIndex").await, 1);
    browser.inspect("dry-run").await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    let page = browser.shows("", &["Dry run"]).await;
    assert!(!page.contains("sk-") && !page.contains("private prompt"), "{page}");

    drop(gateway);
    browser.shows("", &["Not live"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and a Kubernetes control plane: make e2e"]
async fn the_controller_s_page_says_who_was_denied_and_what_holds_scaling_back() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "\u{feff}sesame\n").unwrap();
    let webhook = Webhook::start(1, &["--admin-token-file", token.path().to_str().unwrap()]).await;
    let browser = Browser::open(&webhook.admins[0]).await;
    browser.shows("", &["Admin token"]).await;
    browser.type_into("#token", "sesame\n").await;
    browser.shows("", &["There is no GpuPolicy", "No node offers a GPU."]).await;

    let _busy = webhook.make_busy(MARKUP).await;
    browser.shows("Recent denials", &["admin", "Pod b/pod-", "denied", "gpusPerPod", MARKUP]).await;
    browser.shows("Denials by model", &["llama", "gpusPerPod"]).await;
    browser.shows("Autoscalers", &["a/x", "Quota", "1 to 3"]).await;
    webhook
        .cluster
        .set_status("ias x -n a", json!({"gaveWayTo": [{"autoscaler": "b/chat", "from": 7}]}));
    webhook.cluster.patch("ias x -n a", json!({"spec": {"maxReplicas": 200}}));
    browser.shows("Giving way", &["a/x", "b/chat", "7 before, 3 now"]).await;
    browser.shows("Namespaces", &["3 of 3", "of 5K"]).await;
    browser.shows("Nodes", &["NVIDIA-H100", "3 of 8", "GiB"]).await;

    let quota = json!({"ruleModes": {"vramFit": "Warn"}, "vramFit": true, "models": {"m": {}}, "tenantIsolation": true, "namespaces": {"a": {"gpuQuota": 3}}});
    webhook.policy(merged(quota, json!({"maxGpusPerPod": 1}))).await;
    for _ in 0..2 {
        webhook.create("a", owned("nightly", gpu_pod(1, json!({})))).await.unwrap();
    }
    let large = owned("large", gpu_pod(2, json!({})));
    futures_util::future::join_all((0..210).map(|_| webhook.create("a", large.clone()))).await;
    browser.shows("Recent denials", &["Job a/large", "210", "Pod b/pod-"]).await;
    browser.shows("Held pods", &["Job a/nightly", "2", "namespaceQuota: waiting for room"]).await;
    browser.shows("Not judged", &["Job a/nightly", "does not name its model", "vramFit"]).await;
    browser.shows("Policies", &["Enforce", "Hold", "vramFit: Warn"]).await;
    let tenant = "document.querySelector('[data-label=Tenant]').innerText";
    assert_eq!(browser.evaluate(tenant).await, "a");
    browser.inspect("controller").await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);

    std::fs::write(&token, "rotated").unwrap();
    browser.shows("", &["That token was refused."]).await;
}
