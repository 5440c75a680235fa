//! Reloading, stopping, and what an operator sees.

use crate::harness::*;

#[tokio::test]
async fn sigterm_fails_readiness_finishes_what_it_took_and_exits() {
    let (mut backend, mut gateway) = pair(one_slot(json!({}))).await;
    let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
    let queued = gateway.queue(gateway.post("b", CHAT, &chat())).await;
    gateway.process.signal("TERM");
    eventually("readiness to fail", async || {
        (gateway.admin("/readyz").await.status() == 503).then_some(())
    })
    .await;
    eventually("draining to begin", async || {
        (refusal(gateway.post("nobody", CHAT, &chat())).await == "503 draining").then_some(())
    })
    .await;
    let refused = gateway.ask("a", &chat()).await.unwrap();
    assert!(header(&refused, "retry-after-ms").parse::<u32>().unwrap() >= 2500);
    assert_eq!(error(refused).await, "503 draining");
    assert_eq!(gateway.admin("/healthz").await.status(), 200);
    stream.finish().await;
    assert_eq!(reply.text().await.unwrap(), DONE);
    backend.next().await.ok();
    assert_eq!(gateway.charge(queued.await.unwrap()).await.1, [37, 16]);
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn a_reload_keeps_streams_waiters_and_bucket_levels() {
    let patch = merged(one_slot(json!({})), limits(json!({"requests_per_minute": 1})));
    let (mut backend, gateway) = pair(patch.clone()).await;
    let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
    let queued = gateway.queue(gateway.post("b", CHAT, &chat())).await;
    gateway.process.signal("HUP");
    gateway.reaches("config_reloads_total", &[("result", "ok")], 1.0).await;
    assert_eq!(gateway.waiting().await, 1.0);

    let wider =
        config(&backend.url, merged(patch, json!({"pools": {"max_concurrency_per_backend": 2}})));
    std::fs::write(&gateway.file, wider.to_string()).unwrap();
    backend.next().await.ok();
    assert_eq!(queued.await.unwrap().status(), 200);
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "429 rate_limit_requests");
    stream.finish().await;
    assert_eq!(reply.text().await.unwrap(), DONE);
    gateway.settled().await;
}

#[tokio::test]
async fn a_configmap_swap_reloads_and_a_bad_file_leaves_the_old_one_serving() {
    let (mut backend, folder) = (Backend::start().await, tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    let publish = |version: &str, text: String| {
        std::fs::create_dir(at(version)).unwrap();
        std::fs::write(at(version).join("anteroom.yaml"), text).unwrap();
        std::os::unix::fs::symlink(version, at("..new")).unwrap();
        std::fs::rename(at("..new"), at("..data")).unwrap();
    };
    publish("1", config(&backend.url, json!({})).to_string());
    std::os::unix::fs::symlink("..data/anteroom.yaml", at("anteroom.yaml")).unwrap();
    let gateway = Gateway::from_file(at("anteroom.yaml")).await;

    publish("2", "pools: []\nmodee: dry-run\n".to_owned());
    gateway.process.stderr.containing("anteroom.yaml:2: modee: unknown field").await;
    gateway.reaches("config_is_current", &[], 0.0).await;
    gateway.round_trip(&mut backend, "a").await;

    publish("3", config(&backend.url, json!({"tenants": {"keys": [key("new")]}})).to_string());
    gateway.reaches("config_is_current", &[], 1.0).await;
    gateway.round_trip(&mut backend, "new").await;
    assert_eq!(refusal(gateway.post("a", CHAT, &chat())).await, "401 invalid_api_key");
}

#[tokio::test]
async fn each_request_logs_one_line_with_no_key_and_no_prompt() {
    let tenant = "qu\"ote\\ {x}";
    let (mut backend, gateway) = pair(json!({"tenants": {"name": tenant}})).await;
    let line =
        gateway.logged(&header(&gateway.round_trip(&mut backend, "a").await, "x-request-id")).await;
    let expected = json!({"tenant": tenant, "key": "a", "class": "standard", "model": "m", "outcome": "ok", "status": 200, "queue_ms": 0.0, "output_tokens": 16});
    assert_eq!(merged(line.clone(), expected), line);
    assert_eq!(gateway.metric("requests_total", &[("tenant", tenant)]).await, 1.0);

    refusal(gateway.post("wrong", CHAT, &chat())).await;
    refusal(gateway.post("a", "/sk-a/private", &chat())).await;
    refusal(gateway.post("a", CHAT, &json!({"model": "sk-a"}))).await;
    gateway.process.stdout.containing("model_not_found").await;
    assert_eq!(gateway.process.stdout.all().len(), 4);
    let metrics = gateway.admin("/metrics").await.text().await.unwrap();
    let everything = [gateway.process.stdout.all(), gateway.process.stderr.all(), vec![metrics]]
        .concat()
        .concat();
    assert!(!everything.contains("sk-") && !everything.contains("private"));
}

#[tokio::test]
async fn off_loopback_the_admin_port_needs_a_token_for_all_but_health() {
    for token in [json!(null), json!({"env": "ADMIN"})] {
        let (_backend, gateway) =
            pair(json!({"admin": {"listen": "0.0.0.0:0", "token": token}})).await;
        for (path, status) in
            [("/healthz", 200), ("/readyz", 200), ("/metrics", 401), ("/signals", 401)]
        {
            assert_eq!(gateway.admin(path).await.status(), status, "{path}");
        }
        for (bearer, opens) in [("sesame", token.is_object()), ("wrong", false)] {
            let reply = gateway
                .http
                .get(format!("http://{}/signals", gateway.admin))
                .bearer_auth(bearer)
                .send()
                .await
                .unwrap();
            assert_eq!(reply.status().is_success(), opens);
        }
    }
    let (_backend, gateway) =
        pair(json!({"admin": {"listen": "0.0.0.0:0", "public_metrics": true}})).await;
    assert_eq!(
        [gateway.admin("/metrics").await.status(), gateway.admin("/signals").await.status()],
        [200, 401]
    );
}

#[tokio::test]
async fn a_secret_that_comes_after_the_file_that_names_it_is_taken_up() {
    let (backend, gateway) = pair(json!({})).await;
    let next = config(&backend.url, json!({"admin": {"token": {"file": "token"}}}));
    std::fs::write(&gateway.file, next.to_string()).unwrap();
    gateway.reaches("config_is_current", &[], 0.0).await;
    std::fs::write(gateway.file.with_file_name("token"), "sesame").unwrap();
    gateway.reaches("config_is_current", &[], 1.0).await;
    assert_eq!(gateway.admin("/signals").await.status(), 401);
}
