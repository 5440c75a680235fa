//! Nothing of one tenant's reaches another.

use crate::harness::*;

#[tokio::test]
async fn caches_are_isolated_when_there_are_several_tenants() {
    let alone = json!({"tenants": [{"name": "a", "keys": [key("a")]}]});
    for (patch, is_isolated) in [
        (json!({}), true),
        (alone, false),
        (json!({"pools": {"isolate_prefix_cache": false}}), false),
    ] {
        let (mut backend, gateway) = pair(patch).await;
        let _reply = gateway.ask("a", &chat());
        assert_eq!(backend.next().await.json()["cache_salt"].is_string(), is_isolated);
    }
}

#[tokio::test]
async fn salts_and_media_ids_are_scoped_to_their_tenant() {
    let (mut backend, gateway) = pair(json!({})).await;
    let mut seen = Vec::new();
    for (key, id) in [("a", "x"), ("a", "x"), ("a", "y"), ("b", "x")] {
        let messages = json!([{"role": "user", "content": [{"type": "image_url", "image_url": null, "uuid": id}]}]);
        let _reply =
            gateway.ask(key, &merged(chat(), json!({"cache_salt": id, "messages": messages})));
        let body = backend.next().await.json();
        seen.push([body["cache_salt"].clone(), body["messages"][0]["content"][0]["uuid"].clone()]);
    }
    for at in [0, 1] {
        let [own, again, another, theirs] = [0, 1, 2, 3].map(|turn| &seen[turn][at]);
        assert!(own == again && own != another && own != theirs && own != "x");
    }
    let result =
        json!({"type": "function_call_output", "output": [{"type": "input_image", "uuid": "x"}]});
    let _reply = go(gateway.post("a", "/v1/responses", &json!({"model": "m", "input": [result]})));
    assert_eq!(backend.next().await.json()["input"][0]["output"][0]["uuid"], seen[0][1]);
}

#[tokio::test]
async fn cache_counts_are_passed_on_only_from_an_engine_that_honours_the_salt() {
    for (mut backend, shown) in [(Backend::vllm(&["m"]).await, 30), (Backend::start().await, 0)] {
        let gateway = Gateway::start(&config(&backend.url, json!({}))).await;
        let usage = |cached| json!({"choices": [], "usage": {"prompt_tokens": 37, "prompt_tokens_details": {"cached_tokens": cached}}});
        let reply = gateway.ask("a", &chat());
        backend.next().await.answer(200, usage(30));
        let reply = reply.await.unwrap();
        assert_eq!(gateway.logged(&header(&reply, "x-request-id")).await["cached_tokens"], shown);
        assert_eq!(reply.json::<Value>().await.unwrap(), usage(shown));

        let reply = gateway
            .ask("a", &merged(streamed(), json!({"stream_options": {"include_usage": true}})));
        backend.next().await.stream().send(format!("data: {}\n\n{DONE}", usage(30))).await;
        assert_eq!(
            reply.await.unwrap().text().await.unwrap(),
            format!("data: {}\n\n{DONE}", usage(shown))
        );
    }
}

#[tokio::test]
async fn a_stored_response_belongs_to_its_tenant_and_returns_to_its_backend_through_any_gateway() {
    let (mut first, mut second) = (Backend::start().await, Backend::start().await);
    let setup = config("", json!({"pools": {"backends": [first.url, second.url]}}));
    let (gateway, other) = (Gateway::start(&setup).await, Gateway::start(&setup).await);
    let ask = |previous: Option<&str>| json!({"model": "m", "input": "x", "previous_response_id": previous});
    let _busy = gateway.open_stream(&mut first, "a").await;
    let mut ids = Vec::new();
    for key in ["a", "b"] {
        let reply = go(gateway.post(key, "/v1/responses", &ask(None)));
        let call = second.next().await;
        let engine_id = call.json()["request_id"].as_str().unwrap().to_owned();
        call.answer(200, json!({"id": engine_id}));
        ids.push((
            reply.await.unwrap().json::<Value>().await.unwrap()["id"].as_str().unwrap().to_owned(),
            engine_id,
        ));
    }
    let [(id, engine_id), (theirs, their_engine_id)] = &ids[..] else { panic!() };

    let reply = go(other.post("a", "/v1/responses", &ask(Some(id))));
    let call = second.next().await;
    assert_eq!(call.json()["previous_response_id"], *engine_id);
    call.answer(200, json!({"previous_response_id": engine_id}));
    assert_eq!(reply.await.unwrap().json::<Value>().await.unwrap()["previous_response_id"], *id);

    let [forged, unmarked] =
        [engine_id, "resp_1"].map(|other| theirs.replace(their_engine_id, other));
    for stolen in [id, engine_id, &forged, &unmarked] {
        let request = gateway.post("b", "/v1/responses", &ask(Some(stolen)));
        assert_eq!(refusal(request).await, "404 previous_response_not_found");
    }
}
