//! Which backends get work: by their requests beside their peers', and by what their engines do.

use crate::harness::*;

/// Two backends, and a gateway with four tenants.
async fn two() -> (Backend, Backend, Gateway) {
    let (first, second) = (Backend::start().await, Backend::start().await);
    let tenants: Value = ["a", "b", "c", "d"]
        .map(|name| json!({"name": name, "keys": [key(name)]}))
        .into_iter()
        .collect();
    let pool = json!({"backends": [first.url, second.url]});
    let gateway = Gateway::start(&config("", json!({"pools": pool, "tenants": tenants}))).await;
    (first, second, gateway)
}

#[tokio::test]
async fn a_backend_that_fails_fast_in_any_way_soon_gets_no_work_and_charges_nothing() {
    for way in 0..8 {
        let (first, second, gateway) = two().await;
        let failing = first.url.clone();
        first.automate(move |call| async move {
            let error = json!({"error": {"message": "CUDA error", "http_status_code": 422}});
            match way {
                0 => _ = call.stream().send(format!("data: {error}\n\n{DONE}")).await,
                7 => call.respond("<html>CUDA"),
                way => call.answer([200, 424, 500, 404, 408, 302][way - 1], error),
            }
        });
        second.automate(async |call| call.ok());
        let mut failures = 0;
        for key in ["a", "b", "c", "d"].into_iter().cycle().take(20) {
            let (text, charge) = gateway.charge(gateway.ask(key, &chat()).await.unwrap()).await;
            failures += u32::from(text.contains("CUDA"));
            assert_eq!(charge == [0, 0], text.contains("CUDA"));
        }
        // A reply that is garbled is asked of the other backend.
        assert_eq!(
            (failures, gateway.metric("backend_up", &[("backend", &failing)]).await),
            (if way == 7 { 0 } else { 3 }, 0.0),
            "{way}"
        );
    }
}

#[tokio::test]
async fn a_backend_that_rejects_or_never_answers_what_its_peer_serves_soon_gets_no_work() {
    let check = async |hangs: bool| {
        let (first, second, gateway) = two().await;
        first.automate(move |mut call| async move {
            if hangs { call.cancelled().await } else { call.answer(400, json!({})) }
        });
        second.automate(async |call| call.ok());
        let ask = |key| {
            gateway.post(key, CHAT, &chat()).timeout(std::time::Duration::from_millis(1100)).send()
        };
        eventually("an ejection", async || {
            futures_util::future::join_all(["a", "b", "c", "d"].map(ask)).await;
            (gateway.metric("backend_up", &[]).await == 1.0).then_some(())
        })
        .await;
        assert_eq!(ask("a").await.unwrap().status(), 200);
    };
    tokio::join!(check(false), check(true));
}

#[tokio::test]
async fn one_client_s_failures_eject_nothing() {
    let (first, second, gateway) = two().await;
    for backend in [first, second] {
        backend.automate(async |call| {
            if call.json()["poison"] == true { call.answer(500, json!({})) } else { call.ok() }
        });
    }
    for (turn, key) in ["a"; 7].into_iter().chain(["b"]).cycle().take(24).enumerate() {
        let is_poison = key == "a" && turn % 8 != 3;
        let reply = gateway.ask(key, &merged(chat(), json!({"poison": is_poison}))).await.unwrap();
        assert_eq!(
            (reply.status() == 502, gateway.metric("backend_up", &[]).await),
            (is_poison, 2.0)
        );
    }
}

#[tokio::test]
async fn a_backend_whose_tokens_flow_is_up_however_slow_its_health_is() {
    let (mut backend, gateway) =
        pair(json!({"pools": {"health": {"interval": "50ms", "timeout": "1s"}}})).await;
    let (stream, mut reply) = gateway.open_stream(&mut backend, "a").await;
    *backend.health_delay.lock().unwrap() = 600_000;
    for _ in 0..70 {
        stream.send(TOKEN).await;
        reply.chunk().await.unwrap();
        pause(50).await;
    }
    gateway.round_trip(&mut backend, "a").await;
    let has_no_backend = async || {
        let request =
            gateway.post("a", CHAT, &chat()).timeout(std::time::Duration::from_millis(300));
        request.send().await.ok().filter(|reply| reply.status() == 503)
    };
    eventually("silence to take it down", has_no_backend).await;
}

#[tokio::test]
async fn a_sleeping_or_frozen_engine_gets_no_work_until_it_moves_again() {
    let (mut first, mut second) = (Backend::start().await, Backend::start().await);
    let (metrics, url) = (first.metrics.clone(), first.url.clone());
    let show = |awake: u32, tokens: u32| {
        *metrics.lock().unwrap() = format!(
            "vllm:engine_sleep_state{{sleep_state=\"awake\"}} {awake}\nvllm:generation_tokens_total {tokens}\n"
        );
    };
    show(0, 1);
    let gateway =
        Gateway::start(&config("", json!({"pools": {"backends": [url, second.url]}}))).await;
    let is_up = async |value| gateway.reaches("backend_up", &[("backend", &url)], value).await;
    is_up(0.0).await;
    gateway.round_trip(&mut second, "a").await;
    show(1, 1);
    is_up(1.0).await;

    let _reply = gateway.ask("a", &chat());
    let _stuck = first.next().await;
    is_up(0.0).await;
    let _others =
        [gateway.open_stream(&mut second, "a").await, gateway.open_stream(&mut second, "a").await];
    show(1, 2);
    is_up(1.0).await;
}

#[tokio::test]
async fn responses_that_an_engine_has_not_stored_eject_nothing() {
    let (first, second) = (Backend::start().await, Backend::start().await);
    let patch = json!({"pools": {"backends": [first.url, second.url]}, "tenants": [{"name": "a", "keys": [key("a")]}]});
    let gateway = Gateway::start(&config("", patch)).await;
    for backend in [first, second] {
        backend.automate(async |call| {
            let (id, is_unknown) = (
                call.json()["request_id"].clone(),
                call.json()["previous_response_id"].is_string(),
            );
            call.answer(if is_unknown { 404 } else { 200 }, json!({"id": id}));
        });
    }
    let ask = |previous: &Value| {
        go(gateway.post(
            "a",
            "/v1/responses",
            &json!({"input": "x", "previous_response_id": previous}),
        ))
    };
    let id = ask(&Value::Null).await.unwrap().json::<Value>().await.unwrap()["id"].take();
    for previous in [&id, &id, &id, &id, &Value::Null] {
        ask(previous).await.unwrap();
        assert_eq!(gateway.metric("backend_up", &[]).await, 2.0);
    }
}
