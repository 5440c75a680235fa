//! What a tenant can and cannot reach.

use crate::harness::*;

#[tokio::test]
async fn control_routes_and_unmetered_aliases_never_reach_a_backend() {
    let (mut backend, gateway) = pair(json!({})).await;
    let paths = "/invocations /metrics /sleep /flush_cache /slots /completion /chat/completions /props \
        /v1/load_lora_adapter /v1/chat/completions/batch /v1/chat/completions/control /v1/chat/completions/ \
        /v1/chat/completions/../../sleep //v1/chat/completions /v1/chat/%63ompletions /v1/responses/resp_1 /v1/realtime";
    for path in paths.split_whitespace() {
        for method in ["GET", "POST"] {
            let reply = gateway
                .raw(&format!(
                    "{method} {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer sk-a\r\n\r\n"
                ))
                .await;
            assert!(
                reply.starts_with("HTTP/1.1 404") && reply.contains("unknown_route"),
                "{method} {path}: {reply}"
            );
        }
    }
    assert!(backend.pending().is_empty());
}

#[tokio::test]
async fn steering_headers_and_fields_are_stripped_and_the_rest_passes() {
    let (mut backend, gateway) =
        pair(json!({"pools": {"api_key": {"env": "POOL_KEY"}, "isolate_prefix_cache": false}}))
            .await;
    let headers = "x-vllm-priority x-data-parallel-rank x-session-id x-override-priority x-sgl-a x-sglext-a x-body-compressed \
        x-conversation-id x-api-key accept-encoding x-anteroom-other";
    let fields = "priority request_id kv_transfer_params ec_transfer_params rid id_slot session_id routed_dp_rank \
        disagg_prefill_dp_rank bootstrap_host bootstrap_port bootstrap_room";
    let kept = merged(chat(), json!({"top_k": 3, "metadata": {"priority": 1}}));
    let body =
        fields.split_whitespace().fold(kept.clone(), |body, name| merged(body, json!({name: -1})));
    let request = gateway
        .post("a", &format!("{CHAT}?key=sk-a"), &body)
        .header("traceparent", "t")
        .header("x-request-id", "mine");
    let reply =
        go(headers.split_whitespace().fold(request, |request, name| request.header(name, "sk-a")));
    let call = backend.next().await;
    assert_eq!((call.json(), call.path.as_str()), (kept, CHAT));
    assert!(
        !call.headers.values().any(|value| value == "sk-a" || value == "mine"),
        "{:?}",
        call.headers
    );
    assert!(
        call.headers["authorization"] == "Bearer sk-pool" && call.headers["traceparent"] == "t"
    );
    call.ok();
    assert_eq!(
        gateway.logged(&header(&reply.await.unwrap(), "x-request-id")).await["client_request_id"],
        "mine"
    );
}

#[tokio::test]
async fn a_field_that_changes_the_answer_and_cannot_pass_is_refused_by_name() {
    let (mut backend, gateway) = pair(json!({})).await;
    for name in
        "lora lora_path prompt_embeds input_ids background vllm_xargs session_params mm_payload"
            .split(' ')
    {
        let reply = gateway.ask("a", &merged(chat(), json!({name: true}))).await.unwrap();
        assert_eq!(reply.status(), 400);
        assert_eq!(reply.json::<Value>().await.unwrap()["error"]["param"], name);
    }
    let _reply = gateway
        .ask("a", &merged(chat(), json!({"background": false, "lora": [], "lora_path": null})));
    assert!(backend.next().await.json().get("background").is_none());
}

#[tokio::test]
async fn only_the_configured_origins_may_read_replies_and_refusals() {
    let (mut backend, gateway) =
        pair(json!({"http": {"cors_origins": ["https://App.example/"]}})).await;
    let preflight =
        gateway.http.request(reqwest::Method::OPTIONS, format!("http://{}{CHAT}", gateway.address));
    let preflight = preflight
        .header("origin", "https://app.example")
        .header("access-control-request-method", "POST");
    let reply =
        go(preflight.header("access-control-request-headers", "authorization,x-stainless-os"))
            .await
            .unwrap();
    assert_eq!(header(&reply, "access-control-allow-headers"), "authorization,x-stainless-os");
    let refused = go(gateway.post("nobody", CHAT, &chat()).header("origin", "https://app.example"))
        .await
        .unwrap();
    assert_eq!(header(&refused, "access-control-allow-origin"), "https://app.example");
    assert!(header(&refused, "access-control-expose-headers").contains("retry-after-ms"));

    let reply = go(gateway.post("a", CHAT, &chat()).header("origin", "https://other.example"));
    backend
        .next()
        .await
        .respond(([("access-control-allow-origin", "https://other.example")], "{}"));
    assert!(!reply.await.unwrap().headers().contains_key("access-control-allow-origin"));
}

#[tokio::test]
async fn headers_of_one_connection_and_a_backend_s_own_limits_go_no_further() {
    let (mut backend, gateway) = pair(limits(json!({"requests_per_minute": 60}))).await;
    let hop = [("connection", "keep-alive, X-Hop"), ("x-hop", "1"), ("proxy-authorization", "p")];
    let sent =
        hop.into_iter().chain([("x-kept", "1"), ("x-kept", "2"), ("content-type", "text/x")]);
    let request = gateway.post("a", CHAT, &chat());
    let reply = go(sent.fold(request, |request, (name, value)| request.header(name, value)));
    let call = backend.next().await;
    let all = |name| call.headers.get_all(name).iter().collect::<Vec<_>>();
    assert!(hop.iter().all(|(name, _)| all(*name).is_empty()), "{:?}", call.headers);
    assert_eq!(all("x-kept"), ["1", "2"]);
    assert_eq!(all("content-type"), ["application/json"]);

    let own =
        [("x-ratelimit-limit-requests", "7"), ("x-ratelimit-limit-tokens", "7"), ("x-engine", "e")];
    call.respond((hop, own, "{}"));
    let reply = reply.await.unwrap();
    let absent =
        ["x-hop", "proxy-authorization", "x-ratelimit-limit-tokens", "x-kept", "authorization"];
    assert!(absent.iter().all(|name| !reply.headers().contains_key(*name)), "{reply:?}");
    assert_eq!(
        ["x-ratelimit-limit-requests", "x-engine"].map(|name| header(&reply, name)),
        ["60", "e"]
    );
}

#[tokio::test]
async fn a_key_sees_and_reaches_only_its_models() {
    let (mut first, mut second) = (Backend::start().await, Backend::start().await);
    let patch = json!({
        "pools": [{"name": "p", "backends": [first.url]}, {"name": "q", "models": ["org/big"], "backends": [second.url]}],
        "tenants": [{"name": "t", "keys": [merged(key("a"), json!({"models": ["m"]})), merged(key("b"), json!({"pool": "q"}))]}],
    });
    let gateway = Gateway::start(&config("", patch)).await;
    let get = async |key: &str, path: &str| {
        let request = gateway.http.get(format!("http://{}/v1/models{path}", gateway.address));
        request
            .header("x-api-key", format!("sk-{key}"))
            .send()
            .await
            .unwrap()
            .json::<Value>()
            .await
            .unwrap()
    };
    assert_eq!(
        get("a", "").await["data"],
        json!([{"id": "m", "object": "model", "created": 0, "owned_by": "p", "max_model_len": 99}])
    );
    assert_eq!(get("b", "/org%2Fbig").await["id"], "org/big");
    assert_eq!(get("a", "/org/big").await["error"]["code"], "model_not_found");
    for (model, expected) in [
        (json!("org/big"), "403 model_not_allowed"),
        (json!("nope"), "404 model_not_found"),
        (json!(null), "400 invalid_request"),
    ] {
        assert_eq!(
            refusal(gateway.post("a", CHAT, &merged(chat(), json!({"model": model})))).await,
            expected
        );
    }
    gateway.round_trip(&mut first, "a").await;
    let _reply = go(gateway.post("b", "/generate", &json!({"inputs": "x"})));
    assert_eq!(second.next().await.path, "/generate");
}

#[tokio::test]
async fn errors_have_the_shape_of_the_api_that_was_called() {
    let (_backend, gateway) = pair(json!({})).await;
    let body = async |path| {
        go(gateway.post("nobody", path, &chat())).await.unwrap().json::<Value>().await.unwrap()
    };
    let (openai, anthropic, tgi) =
        (body(CHAT).await, body("/v1/messages").await, body("/generate").await);
    assert_eq!(openai["error"]["code"], "invalid_api_key");
    assert!(
        anthropic["type"] == "error"
            && anthropic["error"]["type"] == "authentication_error"
            && anthropic["request_id"].is_string()
    );
    assert!(
        tgi["error"].is_string()
            && tgi["error_type"].is_string()
            && tgi["code"] == "invalid_api_key"
    );
}
