//! Public model names, and backends that differ in their models.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;

use crate::harness::*;

/// Answers as an engine with these models does.
async fn engine(models: &'static [&'static str]) -> String {
    let backend = Backend::vllm(models).await;
    let url = backend.url.clone();
    backend.automate(move |call| async move {
        let model = call.json()["model"].clone();
        pause(5).await;
        call.answer(
            if models.iter().any(|it| model == *it) { 200 } else { 404 },
            json!({"model": model}),
        );
    });
    url
}

fn pool(name: &str, backends: &[&str]) -> Value {
    json!({"name": name, "backends": backends, "max_concurrency_per_backend": 1})
}

#[tokio::test]
async fn a_name_is_rewritten_on_the_way_in_and_restored_on_the_way_out() {
    let models =
        json!([{"name": "chat", "aliases": ["claude-*", "*"], "targets": [{"model": "m"}]}]);
    let (mut backend, gateway) = pair(json!({"models": models})).await;
    for name in ["chat", "claude-\"opus\"", "m"] {
        let reply = gateway.ask("a", &merged(streamed(), json!({"model": name})));
        let call = backend.next().await;
        assert_eq!(call.json()["model"], "m");
        let event = |model| {
            format!(
                "data: {{\"model\":{},\"choices\":[{{\"delta\":{{\"content\":\"m\"}}}}]}}\n\n",
                json!(model)
            )
        };
        call.stream().send([&event("m"), &event("m"), DONE].concat()).await;
        let reply = reply.await.unwrap();
        assert_eq!(header(&reply, "x-anteroom-model"), "m");
        assert_eq!(reply.text().await.unwrap(), [&event(name), &event(name), DONE].concat());
    }
    let (reply, large) = (gateway.ask("a", &chat_with("chat")), "x".repeat(3 << 20));
    backend.next().await.answer(200, json!({"data": large, "model": "m"}));
    assert!(
        reply.await.unwrap().json::<Value>().await.unwrap()
            == json!({"data": large, "model": "chat"})
    );
    let listed = gateway.get("a", "/v1/models").await;
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"]], ["chat", "m"]);
    assert_eq!(
        [&listed["data"][0]["max_model_len"], &listed["data"][1]["max_model_len"]],
        [99, 99]
    );
}

#[tokio::test]
async fn a_canary_gets_its_share_of_conversations_and_keeps_them() {
    let targets = json!([{"model": "old", "weight": 3}, {"model": "new", "weight": 1}]);
    let pools = json!({"models": null, "backends": [engine(&["old", "new"]).await]});
    let gateway = Gateway::start(&config(
        "",
        json!({"pools": pools, "models": [{"name": "chat", "targets": targets}]}),
    ))
    .await;
    let answered_by = async |conversation: usize, turns: usize| {
        let turn = |at| json!({"role": if at % 2 == 0 { "user" } else { "assistant" }, "content": format!("{conversation} {at}")});
        let body = json!({"model": "chat", "messages": (0..turns).map(turn).collect::<Value>()});
        header(&gateway.ask("a", &body).await.unwrap(), "x-anteroom-model")
    };
    let first = join_all((0..100).map(|conversation| answered_by(conversation, 1))).await;
    assert_eq!(first, join_all((0..100).map(|conversation| answered_by(conversation, 5))).await);
    assert!((12..40).contains(&first.iter().filter(|it| *it == "new").count()));
}

#[tokio::test]
async fn a_fallback_serves_what_would_be_refused_but_is_no_way_round_limits_or_lists() {
    let (mut first, second) = (Backend::vllm(&["big"]).await, engine(&["small"]).await);
    let patch = json!({
        "classes": [{"name": "standard", "queue_timeout": "0s"}],
        "pools": [merged(pool("p", &[&first.url]), json!({"health": {"interval": "50ms"}})), pool("q", &[&second])],
        "models": [{"name": "chat", "targets": [{"model": "big"}], "fallbacks": ["small"]}],
        "tenants": [
            {"name": "a", "keys": [key("a")]},
            {"name": "b", "keys": [key("b")], "models": ["chat"]},
            {"name": "c", "keys": [key("c")], "limits": {"requests_per_minute": 1}},
        ],
    });
    let gateway = Gateway::start(&config("", patch)).await;
    let _holding = gateway.ask("a", &chat_with("chat"));
    let _held = first.next().await;
    let falls_back = async |key| {
        let reply = gateway.ask(key, &chat_with("chat")).await.unwrap();
        assert_eq!(header(&reply, "x-anteroom-model"), "small");
        assert_eq!(reply.json::<Value>().await.unwrap()["model"], "chat");
    };
    falls_back("c").await;
    for (key, model, expected) in [
        ("c", "chat", "429 rate_limit_requests"),
        ("b", "chat", "429 queue_timeout"),
        ("b", "big", "403 model_not_allowed"),
    ] {
        assert_eq!(refusal(gateway.post(key, CHAT, &chat_with(model))).await, expected);
    }
    *first.health.lock().unwrap() = 503;
    gateway.reaches("backend_up", &[("pool", "p")], 0.0).await;
    falls_back("a").await;
}

#[tokio::test]
async fn moving_a_name_by_reload_fails_no_request() {
    let (old, new) = (engine(&["old"]).await, engine(&["new"]).await);
    let setup = |pool_name, url: &str, model| {
        config(
            "",
            json!({"pools": [pool(pool_name, &[url])], "models": [{"name": "chat", "targets": [{"model": model}]}]}),
        )
    };
    let (gateway, is_over) = (
        Arc::new(Gateway::start(&setup("p", &old, "old")).await),
        Arc::new(AtomicBool::new(false)),
    );
    let client = |_| {
        let (gateway, is_over) = (gateway.clone(), is_over.clone());
        tokio::spawn(async move {
            let mut models = Vec::new();
            while !is_over.load(SeqCst) {
                let reply = gateway.ask("a", &chat_with("chat")).await.unwrap();
                assert_eq!(reply.status(), 200, "{}", reply.text().await.unwrap());
                models.push(header(&reply, "x-anteroom-model"));
            }
            models.dedup();
            models
        })
    };
    let clients: Vec<_> = (0..6).map(client).collect();
    // To a new pool while the old one goes, and back to another backend within that pool.
    for next in [setup("q", &new, "new"), setup("q", &old, "old")] {
        gateway.reload(&next).await;
        let served = gateway.metric("requests_total", &[]).await;
        let more = async || {
            (gateway.metric("requests_total", &[]).await > served + 18.0
                || clients.iter().any(|it| it.is_finished()))
            .then_some(())
        };
        eventually("more requests", more).await;
    }
    is_over.store(true, SeqCst);
    for models in join_all(clients).await {
        assert_eq!(models.unwrap(), ["old", "new", "old"]);
    }
}

#[tokio::test]
async fn a_request_goes_only_to_a_backend_with_its_model_and_waits_for_no_other() {
    for listed in [json!(null), json!(["m", "adapter", "other"])] {
        let (mut first, mut second) =
            (Backend::vllm(&["m", "adapter"]).await, Backend::vllm(&["other"]).await);
        let setup = |urls: &[&str]| {
            config("", json!({"pools": [merged(pool("p", urls), json!({"models": listed}))]}))
        };
        let gateway = Gateway::start(&setup(&[&first.url, &second.url])).await;
        let _running = gateway.ask("a", &chat_with("adapter"));
        let running = first.next().await;
        let waiting = gateway.queue(gateway.post("a", CHAT, &chat())).await;
        let _passing = gateway.ask("a", &chat_with("other"));
        let passing = second.next().await;
        let behind = gateway.queue(gateway.post("a", CHAT, &chat_with("other"))).await;
        passing.ok();
        second.next().await.ok();
        assert_eq!((behind.await.unwrap().status().as_u16(), gateway.waiting().await), (200, 1.0));
        running.ok();
        first.next().await.ok();
        assert_eq!(waiting.await.unwrap().status(), 200);

        gateway.reload(&setup(&[&first.url])).await;
        let expected = if listed.is_null() { "404 model_not_found" } else { "503 no_backend" };
        assert_eq!(refusal(gateway.post("a", CHAT, &chat_with("other"))).await, expected);
    }
}

#[tokio::test]
async fn an_adapter_that_was_unloaded_a_moment_ago_is_found_elsewhere() {
    let (mut first, mut second) =
        (Backend::vllm(&["m", "lora"]).await, Backend::vllm(&["m", "lora"]).await);
    let gateway =
        Gateway::start(&config("", json!({"pools": [pool("p", &[&first.url, &second.url])]})))
            .await;
    *first.models.lock().unwrap() = json!([{"id": "m"}]);
    let reply = gateway.ask("a", &chat_with("lora"));
    first.next().await.answer(404, json!({}));
    second.next().await.ok();
    assert_eq!(reply.await.unwrap().status(), 200);
}

#[tokio::test]
async fn tgi_s_adapters_are_held_to_the_key_s_models() {
    let (mut backend, gateway) = pair(json!({"tenants": {"keys": {"models": ["m"]}}})).await;
    let body = json!({"inputs": "x", "parameters": {"adapter_id": "secret"}});
    for path in ["/", "/generate", "/generate_stream"] {
        assert_eq!(refusal(gateway.post("a", path, &body)).await, "403 model_not_allowed");
    }
    let _reply = go(gateway.post("b", "/generate", &body));
    assert_eq!(backend.next().await.json(), body);
}

#[tokio::test]
async fn a_drained_or_removed_backend_shows_until_its_last_request_ends() {
    for is_removed in [false, true] {
        let (mut first, mut second) = (Backend::start().await, Backend::start().await);
        let both = config("", json!({"pools": {"backends": [first.url, second.url]}}));
        let gateway = Gateway::start(&both).await;
        let (stream, reply) = gateway.open_stream(&mut first, "a").await;
        let change = if is_removed {
            json!({"backends": [second.url]})
        } else {
            json!({"drain": [first.url]})
        };
        gateway.reload(&merged(both, json!({"pools": change}))).await;
        let _others = [
            gateway.open_stream(&mut second, "a").await,
            gateway.open_stream(&mut second, "a").await,
        ];
        for gauge in ["in_flight", "backend_draining"] {
            assert_eq!(gateway.metric(gauge, &[("backend", &first.url)]).await, 1.0);
        }
        stream.finish().await;
        assert_eq!(reply.text().await.unwrap(), DONE);
        assert!(!gateway.admin("/metrics").await.text().await.unwrap().contains(&first.url));
    }
}

#[test]
fn check_reports_each_name_that_nothing_serves() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let check = |pool_models: Value, patch: Value| {
        let config =
            config("http://engine", merged(patch, json!({"pools": {"models": pool_models}})));
        std::fs::write(&file, config.to_string()).unwrap();
        finish(anteroom(&["check"]).arg(file.path()), "")
    };
    let mistakes = [
        (
            json!({"models": [{"name": "c", "targets": [{"model": "x"}]}]}),
            "models[0].targets[0].model",
        ),
        (json!({"models": [{"name": "m", "fallbacks": ["x"]}]}), "models[0].fallbacks[0]"),
        (json!({"tenants": {"models": ["x"]}}), "tenants[0].models[0]"),
        (json!({"tenants": {"keys": {"models": ["m", "x"]}}}), "tenants[0].keys[0].models[1]"),
    ];
    for (patch, field) in mistakes {
        assert!(check(json!(["m"]), patch.clone()).unwrap_err().contains(field));
        assert!(check(json!(null), patch).is_ok());
    }
}

#[tokio::test]
async fn a_stream_falls_back_when_its_engine_says_in_it_that_it_is_full() {
    let (full, mut spare) = (Backend::vllm(&["big"]).await, Backend::vllm(&["small"]).await);
    let models = json!([{"name": "m", "targets": [{"model": "big"}], "fallbacks": ["small"]}]);
    let pools = [pool("p", &[&full.url]), pool("q", &[&spare.url])];
    let classes = json!([{"name": "standard", "queue_timeout": "0s"}]);
    let gateway =
        Gateway::start(&config("", json!({"pools": pools, "models": models, "classes": classes})))
            .await;
    let event = "data: {\"error\":\"Model is overloaded\",\"error_type\":\"overloaded\"}\n\n";
    full.automate(move |call| async move { _ = call.stream().send(event).await });
    let (_stream, reply) = gateway.open_stream(&mut spare, "a").await;
    assert_eq!(header(&reply, "x-anteroom-model"), "small");
}

#[tokio::test]
async fn on_tgi_s_own_routes_an_adapter_answers_under_any_of_its_names_and_the_base_under_none() {
    let mut backend = Backend::start().await;
    *backend.models.lock().unwrap() = json!([{"id": "base", "owned_by": "base"}]);
    let patch = json!({
        "pools": {"models": ["base", "ad"]},
        "models": [{"name": "tuned", "targets": [{"model": "ad"}]}],
        "tenants": {"keys": {"pool": "p", "models": ["ad", "tuned"]}},
    });
    let gateway = Gateway::start(&config(&backend.url, patch)).await;
    gateway.reaches("backend_up", &[], 1.0).await;
    for name in [
        json!({"model": "ad"}),
        json!({"model": "tuned"}),
        json!({"parameters": {"adapter_id": "tuned"}}),
    ] {
        let _reply = go(gateway.post("a", "/generate", &merged(json!({"inputs": "x"}), name)));
        assert_eq!(backend.next().await.json()["parameters"]["adapter_id"], "ad");
    }
    for (path, body) in [("/generate", json!({"inputs": "x"})), (CHAT, chat_with("tgi"))] {
        assert_eq!(refusal(gateway.post("a", path, &body)).await, "403 model_not_allowed");
    }
}

#[tokio::test]
async fn sglang_s_adapters_go_by_both_their_names_and_show_no_path() {
    let mut backend = Backend::start().await;
    let adapter = json!({"id": "ad", "owned_by": "sglang", "parent": "m", "root": "/srv/ad"});
    *backend.models.lock().unwrap() = json!([{"id": "m", "owned_by": "sglang"}, adapter]);
    let gateway = Gateway::start(&config(&backend.url, json!({"pools": {"models": null}}))).await;
    let _reply = gateway.ask("a", &chat_with("m:ad"));
    assert_eq!(backend.next().await.json()["model"], "m:ad");
    assert!(!gateway.get("a", "/v1/models").await.to_string().contains("/srv"));
}

#[tokio::test]
async fn tei_s_model_is_learned_from_its_info_and_it_answers_for_no_other() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let page = |body: Value| axum::routing::any(async move || axum::Json(body));
    let tei = axum::Router::new()
        .route("/info", page(json!({"model_id": "bge"})))
        .route("/v1/embeddings", page(json!({"data": []})));
    tokio::spawn(axum::serve(listener, tei).into_future());
    let gateway = Gateway::start(&config(&url, json!({"pools": {"models": null}}))).await;
    let embed = |model| gateway.post("a", "/v1/embeddings", &json!({"model": model, "input": "x"}));
    assert_eq!(embed("bge").send().await.unwrap().status(), 200);
    assert_eq!(refusal(embed("e5")).await, "404 model_not_found");
}
