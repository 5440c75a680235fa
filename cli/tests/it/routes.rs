//! What a tenant can and cannot reach.

use crate::harness::*;

#[tokio::test]
async fn control_routes_and_unmetered_aliases_never_reach_a_backend() {
    let (mut backend, gateway) = pair(json!({})).await;
    let paths = "/ /invocations /metrics /sleep /flush_cache /slots /completion /chat/completions /tokenize /pooling \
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
    let (mut backend, gateway) = pair(json!({"pools": {"api_key": {"env": "POOL_KEY"}}})).await;
    let headers = "x-vllm-priority x-data-parallel-rank x-session-id x-override-priority x-sgl-a x-sglext-a x-body-compressed \
        x-conversation-id x-api-key accept-encoding x-anteroom-other";
    let fields = "priority request_id kv_transfer_params ec_transfer_params vllm_xargs prompt_embeds rid lora_path session_params \
        custom_logit_processor extra_key input_ids id_slot lora response_fields background";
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
async fn a_cache_salt_is_scoped_to_its_tenant() {
    for isolate in [false, true] {
        let (mut backend, gateway) =
            pair(json!({"pools": {"isolate_prefix_cache": isolate}})).await;
        let mut salts = Vec::new();
        for (key, salt) in [
            ("a", json!("x")),
            ("a", json!("x")),
            ("a", json!("y")),
            ("b", json!("x")),
            ("a", json!(null)),
        ] {
            let _reply = gateway.ask(key, &merged(chat(), json!({"cache_salt": salt})));
            let call = backend.next().await;
            assert!(!call.headers.contains_key("authorization"));
            salts.push(call.json()["cache_salt"].clone());
        }
        assert!(
            salts[0] == salts[1] && salts[0] != salts[2] && salts[0] != salts[3] && salts[0] != "x"
        );
        assert_eq!(salts[4].is_string(), isolate);
    }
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
