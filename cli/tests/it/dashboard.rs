//! The dashboards in a real browser.

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>`&amp;";

const UNSERVED: &str = "Who is not served";

async fn page_of(gateway: &Gateway) -> Browser {
    Browser::open(&format!("http://{}/", gateway.admin)).await
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_demo_s_first_minute_shows_a_flood_shed_and_the_objectives_kept() {
    let demo = demo();
    let line = demo.stdout.containing("Dashboard").await;
    let browser = Browser::open(line.rsplit(' ').next().unwrap()).await;
    browser.shows("", &["Nothing is wrong."]).await;
    browser.shows(UNSERVED, &["backfill", "batch", "gives way"]).await;
    let refused = async || browser.shows(UNSERVED, &[]).await;
    throughout(15, async || assert!(!refused().await.contains("interactive"))).await;
    browser.inspect("demo").await;
    let met = browser.shows("Served in time", &["%"]).await;
    assert!(
        met.lines().find_map(|line| line.strip_suffix('%')?.parse::<f64>().ok()) >= Some(90.0),
        "{met}"
    );
    assert!(!refused().await.contains("interactive"));
    browser.shows("Tenants", &["chat", "search", "backfill"]).await;
    browser.shows("Usage", &["chat", "Tokens this month"]).await;
    browser.shows("Backends", &["up", " ms"]).await;
    browser.shows("Time to first token", &["interactive", "objective 3 s"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_gateway_s_page_takes_a_token_and_keeps_predictions_apart_from_refusals() {
    let mut backend = Backend::start().await;
    let pool = |name: &str, model: &str| json!({"name": name, "models": [model], "backends": [backend.url]});
    let tenant = json!({"name": format!("{MARKUP}{}", "w".repeat(60)), "limits": {"requests_per_minute": 1}});
    let pools = [pool("p", "m"), pool(&format!("q/?#%{MARKUP}"), "other")];
    let patch = json!({"mode": "dry-run", "admin": {"token": {"env": "ADMIN"}}, "tenants": tenant, "pools": pools});
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    let browser = page_of(&gateway).await;
    browser.shows("", &["Admin token"]).await;
    browser.click("#pause").await;
    browser.type_into("#token", "sésame…\n").await;
    browser.shows("", &["That token was refused."]).await;
    browser.evaluate(r"document.querySelector('#token').value = 'ses\x01ame'").await;
    browser.type_into("#token", "\n").await;
    browser.shows("", &["control character", "Admin token"]).await;
    browser.type_into("#token", "sesame\n").await;
    browser.shows("Who would be refused", &["Cannot tell"]).await;
    browser.click("#pause").await;

    for _ in 0..3 {
        gateway.round_trip(&mut backend, "a").await;
    }
    refusal(gateway.post("stolen", CHAT, &chat())).await;
    let real = browser.shows(UNSERVED, &["invalid_api_key"]).await;
    let predicted = browser
        .shows("Who would be refused", &[MARKUP, "the tenant's requests_per_minute of 1"])
        .await;
    assert!(
        !real.contains("rate_limit") && !predicted.contains("invalid_api_key"),
        "{real}{predicted}"
    );
    browser.shows("Tenants", &[MARKUP, "0 of 1 requests left"]).await;

    browser.click("a[aria-current=false]").await;
    browser.shows("Backends", &[MARKUP]).await;
    browser.reload().await;
    browser.shows("Backends", &[MARKUP]).await;
    browser.inspect("dry-run").await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    let page = browser.shows("", &["Dry run"]).await;
    assert!(!page.contains("sk-") && !page.contains("private prompt"), "{page}");

    browser.click("#pause").await;
    drop(gateway);
    browser.shows("", &["Paused. Not live"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_first_screen_says_what_is_wrong_in_any_pool() {
    let (mut backend, (dying, url)) = (Backend::start().await, mock(&[]).await);
    let pools = json!([
        {"name": "first", "models": ["other"], "backends": [backend.url], "max_concurrency_per_backend": 1},
        {"name": "second", "models": ["m"], "backends": [url]},
    ]);
    let gateway = Gateway::start(&config("", json!({"pools": pools, "drain_delay": "60s"}))).await;
    let browser = page_of(&gateway).await;
    assert_eq!(gateway.ask("a", &chat()).await.unwrap().status(), 200);
    browser.shows("Served in time", &["100%"]).await;
    browser.shows("", &["Nothing is wrong."]).await;

    drop(dying);
    browser.shows("", &["Pool second. No backend is up.", "was lost at", "refus"]).await;
    browser.shows("Served in time", &["\n0%", "worst pool: second"]).await;
    for status in [500, 404] {
        let reply = gateway.ask("b", &chat_with("other"));
        backend.next().await.answer(status, json!({"error": {"message": "no"}}));
        assert!(!reply.await.unwrap().status().is_success());
    }
    let failed = async || browser.evaluate("document.querySelectorAll('.tile .bad').length").await;
    eventually("the tile of failures", async || (failed().await == 2).then_some(())).await;
    browser
        .shows(UNSERVED, &["b / b", "backend_error", "rejected it with 404", &backend.url])
        .await;

    let _running = (gateway.ask("a", &chat_with("other")), backend.next().await);
    let impatient =
        gateway.post("b", CHAT, &chat_with("other")).header("x-anteroom-queue-timeout-ms", "0");
    assert!(refusal(impatient).await.starts_with("429"));
    browser.shows(UNSERVED, &["the fixed cap is reached", "max_concurrency_per_backend"]).await;
    browser.shows("Backends", &["1, cap 1", "Full: the fixed cap is reached"]).await;
    browser.inspect("trouble").await;
    assert!(browser.bottom_of(UNSERVED).await <= 800.0);

    gateway.process.signal("TERM");
    assert!(!browser.shows("", &["Draining", "shutting down"]).await.contains("Live"));
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn each_limit_shows_whose_it_is_on_gateways_that_share_them() {
    let (redis, mut backend) = (Redis::start().await, Backend::start().await);
    let own = json!({"limits": {"tokens_per_minute": 60, "burst_tokens": 300}, "keys": {"limits": {"requests_per_minute": 1}}});
    let patch = merged(sharing(json!({"url": redis.url()})), json!({"tenants": own}));
    let settings = config(&backend.url, patch);
    let gateways = [Gateway::start(&settings).await, Gateway::start(&settings).await];
    joined(&gateways).await;
    let ([gateway, other], browser) = (&gateways, page_of(&gateways[0]).await);

    let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
    browser.shows("Tenants", &["of 300 tokens left", "key a: 0 of 1 requests left"]).await;
    let refused = other.post("a", CHAT, &chat()).send().await.unwrap();
    let id = header(&refused, "x-request-id");
    assert!(refused.text().await.unwrap().contains("this key's `requests_per_minute` of 1"));
    assert_eq!(other.logged(&id).await["limit"], "key.requests_per_minute");
    stream.send(USAGE.replace("\"completion_tokens\":", "\"completion_tokens\":60")).await;
    stream.send(DONE).await;
    drop(stream);
    reply.text().await.unwrap();
    browser.shows("Tenants", &["tokens over", "repaid in"]).await;

    refusal(gateway.post("a", CHAT, &chat())).await;
    browser.shows(UNSERVED, &["a / a", "It is over the "]).await;
    browser.shows("", &["one gateway among 2"]).await;
    browser.inspect("limits").await;
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn a_request_can_be_looked_up_and_a_refresh_keeps_focus_and_selection() {
    let (mut backend, gateway) = pair(one_slot(json!({}))).await;
    let browser = page_of(&gateway).await;
    let (stream, _reply) = gateway.open_stream(&mut backend, "a").await;
    let waiter = gateway.queue(gateway.post("b", CHAT, &chat())).await;
    stream.finish().await;
    backend.next().await.ok();
    let id = header(&waiter.await.unwrap(), "x-request-id");
    gateway.settled().await;
    browser.shows("A request", &[]).await;
    browser.shows("Pools", &["1 of 1"]).await;
    browser.type_into("#request", &format!(" {id}\n")).await;
    browser
        .shows(
            "A request",
            &["b / b", "200 ok", "Waited: every slot is taken", &format!("Ran on {}", backend.url)],
        )
        .await;

    refusal(gateway.post("stolen", CHAT, &chat())).await;
    browser.shows("Recent refusals and failures", &["invalid_api_key"]).await;
    let select = "(document.querySelector('a').focus(), \
        getSelection().selectAllChildren([...document.querySelectorAll('td code')].at(-1)), `${getSelection()}`)";
    let selected = browser.evaluate(select).await;
    refusal(gateway.post("a", CHAT, &chat_with("unknown"))).await;
    browser.shows(UNSERVED, &["model_not_found", "(unknown)"]).await;
    assert_eq!(selected.as_str().map(str::len), Some(id.len()));
    assert_eq!(
        browser.evaluate("[document.activeElement.text, `${getSelection()}`]").await,
        json!(["p", selected])
    );
}

#[tokio::test]
#[ignore = "needs Chromium and llama.cpp: make e2e"]
async fn the_page_says_why_a_real_engine_is_full_and_when_it_is_lost() {
    let port = free_port();
    let flags = format!(
        "--alias m --host 127.0.0.1 --port {port} --metrics --offline --no-ui --ctx-size 2048 --parallel 1 --threads 1"
    );
    let mut command = std::process::Command::new(rig("llama/bin/llama-server"));
    let engine =
        Process::start(command.arg("--model").arg(rig("model/smol.gguf")).args(flags.split(' ')));
    let patch = json!({"pools": {"max_concurrency_per_backend": null}});
    let gateway = Gateway::start(&config(&format!("http://127.0.0.1:{port}"), patch)).await;
    let browser = page_of(&gateway).await;
    browser.shows("Backends", &["It has room"]).await;
    let long = merged(streamed(), json!({"max_tokens": 1500, "ignore_eos": true}));
    let send =
        || gateway.post("a", CHAT, &long).header("x-anteroom-queue-timeout-ms", "2000").send();
    let replies: Vec<_> = (0..12).map(|_| tokio::spawn(send())).collect();
    let shown = browser.shows("Backends", &["Full: "]).await;
    assert!(
        ["every slot", "queue of its own", "not yet run"].iter().any(|it| shown.contains(it)),
        "{shown}"
    );
    browser.inspect("llama").await;
    drop((engine, replies));
    browser.shows("", &["Pool p. No backend is up.", "was lost at"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make e2e"]
async fn the_report_s_plots_are_whole_and_readable_on_a_phone() {
    let folder = tempfile::tempdir().unwrap();
    let (settings, report) =
        (folder.path().join("anteroom.yaml"), folder.path().join("report.html"));
    let tenant =
        json!({"name": "the-recommendations-team-s-nightly-evaluation-of-every-candidate-model"});
    std::fs::write(&settings, config("http://engine", json!({"tenants": tenant})).to_string())
        .unwrap();
    let mut command =
        anteroom(&["simulate", "--duration", "10s", "--load", "0.2,0.4,0.6,0.8,1,1.2,1.5,2,3"]);
    finish(command.arg("--config").arg(settings).arg("--html").arg(&report), "").unwrap();
    let browser = Browser::open(&format!("file://{}", report.display())).await;
    browser.shows("", &["objective, 3 s", "ceiling"]).await;
    let strokes = "[...document.querySelectorAll('svg')[2].querySelectorAll('polyline')].map(it => it.getAttribute('stroke'))";
    assert_eq!(browser.evaluate(&format!("new Set({strokes}).size")).await, 9);
    browser.photograph("report").await;
    browser.resize(390).await;
    let faults = "[...document.querySelectorAll('svg text')].filter(text => { \
        const [own, plot] = [text, text.closest('svg')].map(it => it.getBoundingClientRect()); \
        return own.right > plot.right || own.left < plot.left || Math.min(own.height, own.width * 3) < 12; \
        }).map(text => text.textContent)";
    assert_eq!(browser.evaluate(faults).await, json!([]));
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
