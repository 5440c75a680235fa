//! The Files and Batch API.

use std::collections::BTreeSet;

use crate::harness::*;

fn chats(count: usize) -> String {
    jsonl(CHAT, (0..count).map(|row| numbered_chat(row, 10, 16)))
}

/// The status and the error code of each line, without repeats.
fn codes(lines: &[Value]) -> Vec<String> {
    let code = |line: &Value| {
        let (response, error) = (&line["response"], &line["response"]["body"]["error"]);
        format!(
            "{} {}",
            response["status_code"],
            error["code"].as_str().or(line["error"]["code"].as_str()).unwrap()
        )
    };
    BTreeSet::from_iter(lines.iter().map(code)).into_iter().collect()
}

async fn round_trip(database: Database) {
    let (_engine, url) = mock(&["--step-ms", "2"]).await;
    let gateway = Gateway::start(&database.config(&url, json!({}))).await;
    let bodies = [
        (CHAT, numbered_chat(0, 10, 50)),
        ("/v1/completions", json!({"model": "m", "prompt": "Once", "max_tokens": 5})),
        ("/v1/embeddings", json!({"model": "m", "input": ["one", "two"]})),
        ("/v1/responses", json!({"model": "m", "input": "Hi", "max_output_tokens": 16})),
    ];
    let mut paths = Vec::new();
    for (url, body) in bodies {
        let file = jsonl(url, [body.clone(), json!({"model": "m", "messages": 7}), body]);
        let saved = format!("\u{feff}{}", file.trim_end().replace('\n', "\r\n\r\n"));
        paths.push(gateway.submit("a", url, &saved).await);
    }
    let mut tokens = 0;
    for path in &paths {
        let [output, errors] = gateway.results("a", path, "completed").await;
        assert_eq!(
            (output.len(), codes(&errors)),
            (2, vec!["400 invalid_request".into()]),
            "{errors:?}"
        );
        let totals = output
            .iter()
            .map(|it| it["response"]["body"]["usage"]["total_tokens"].as_u64().unwrap());
        let total = totals.sum::<u64>();
        assert_eq!(json_of(gateway.look("a", path)).await["usage"]["total_tokens"], total);
        tokens += total;
    }
    assert_eq!(gateway.stored_usage().await[1..].iter().sum::<u64>(), tokens);

    let first = json_of(gateway.look("a", "/v1/batches?limit=3")).await;
    let next = format!("/v1/batches?limit=3&after={}", first["last_id"].as_str().unwrap());
    let last = json_of(gateway.look("a", &next)).await;
    assert_eq!([&first["has_more"], &last["has_more"]], [true, false]);
    assert_eq!(
        [&last["data"][0]["endpoint"], &first["data"][0]["endpoint"]],
        [CHAT, "/v1/responses"]
    );

    let inputs =
        json_of(gateway.look("a", "/v1/files?purpose=batch&order=asc")).await["data"].take();
    assert_eq!(
        (inputs.as_array().unwrap().len(), &inputs[0]["id"]),
        (4, &last["data"][0]["input_file_id"])
    );
    let file = format!("/v1/files/{}", inputs[0]["id"].as_str().unwrap());
    let delete = |key: &str| {
        gateway.http.delete(format!("http://{}{file}", gateway.address)).bearer_auth(key)
    };
    let strangers = [
        gateway.look("b", &file),
        gateway.look("b", &format!("{file}/content")),
        delete("sk-b"),
        gateway.create_batch("b", CHAT, &inputs[0]["id"]),
        gateway.look("b", &paths[0]),
        gateway.post("b", &format!("{}/cancel", paths[0]), &json!({})),
    ];
    for request in strangers {
        assert_eq!(refusal(request).await, "404 not_found");
    }
    for list in ["/v1/files", "/v1/batches"] {
        assert_eq!(json_of(gateway.look("b", list)).await["data"], json!([]));
    }
    json_of(delete("sk-a")).await;
    assert_eq!(refusal(gateway.look("a", &file)).await, "404 not_found");

    let bad = gateway.submit("a", CHAT, &(chats(5000) + "\n{\"custom_id\"\n")).await;
    assert_eq!(gateway.results("a", &bad, "failed").await.map(|it| it.len()), [0, 0]);
    let error = json_of(gateway.look("a", &bad)).await["errors"]["data"][0].take();
    assert_eq!((&error["code"], &error["line"]), (&json!("invalid_json_line"), &json!(5002)));
    assert_eq!(gateway.admin_json("/overview/").await["batches"][0]["tenant"], "a");
}

#[tokio::test]
async fn each_endpoint_makes_the_round_trip_for_its_own_tenant_alone() {
    tokio::join!(round_trip(Database::sqlite()), async {
        round_trip(Database::postgres().await).await
    });
}

#[tokio::test]
async fn each_row_has_one_result_and_one_charge_whoever_is_killed() {
    let on_postgres = async { batch_under_kills(Database::postgres().await, 900, 400, 3).await };
    tokio::join!(batch_under_kills(Database::sqlite(), 600, 400, 2), on_postgres);
}

#[tokio::test]
async fn rows_outwait_refusals_and_a_stopped_batch_keeps_what_it_has() {
    let (database, mut backend) = (Database::sqlite(), Backend::start().await);
    let classes = json!([{"name": "standard", "queue_timeout": "9s"}, {"name": "last", "queue_timeout": "50ms"}]);
    let patch = merged(one_slot(json!({})), json!({"classes": classes}));
    let gateway = Gateway::start(&database.config(&backend.url, patch)).await;
    // A row that is running when its batch is cancelled may finish, unless it takes 10 minutes.
    for (status, kept) in [("cancelled", 2), ("cancelled", 1), ("expired", 1)] {
        let refused = async || gateway.metric("refused_requests_total", &[("class", "last")]).await;
        let before = refused().await;
        let path = gateway.submit("a", CHAT, &chats(600)).await;
        let first = backend.next().await;
        eventually("a refusal", async || (refused().await > before).then_some(())).await;
        first.ok();
        let mut second = backend.next().await;
        gateway.batch_when("a", &path, |batch| batch["request_counts"]["completed"] == 1).await;
        if status == "cancelled" {
            json_of(gateway.post("a", &format!("{path}/cancel"), &json!({}))).await;
            let has_failed = |batch: &Value| batch["request_counts"]["failed"] != 0;
            assert_eq!(gateway.batch_when("a", &path, has_failed).await["status"], "cancelling");
        }
        if kept == 2 {
            second.ok();
        } else {
            let time = if status == "cancelled" { "cancelling_at" } else { "expires_at" };
            database.run(&format!("UPDATE batches SET {time} = 1")).await;
            second.cancelled().await;
        }
        let [output, errors] = gateway.results("a", &path, status).await;
        assert_eq!(
            (output.len(), errors.len(), codes(&errors)),
            (kept, 600 - kept, vec![format!("null batch_{status}")])
        );
        backend.pending();
    }
    assert_eq!(gateway.stored_usage().await, usage_of(4));
}

#[tokio::test]
async fn rows_wait_for_their_own_model_and_fail_alone_or_with_their_key() {
    let (database, mut backend) = (Database::sqlite(), Backend::start().await);
    let health = backend.health.clone();
    *health.lock().unwrap() = 503;
    let pools = json!([
        {"name": "p", "models": ["m"], "backends": [backend.url], "max_concurrency_per_backend": 1},
        {"name": "q", "models": ["n"], "backends": [answering().await]},
    ]);
    let patch = json!({"pools": pools, "models": [{"name": "m", "fallbacks": ["n"]}]});
    let gateway = Gateway::start(&database.config("", patch)).await;
    let key = gateway.issue(json!({"tenant": "a", "name": "jobs"})).await;
    let path = gateway.submit(&key, CHAT, &chats(30)).await;
    let outcome = async |outcome| gateway.metric("requests_total", &[("outcome", outcome)]).await;
    eventually("a refusal", async || (outcome("no_backend").await > 0.0).then_some(())).await;
    *health.lock().unwrap() = 200;
    backend.next().await.ok();
    gateway.batch_when("a", &path, |batch| batch["request_counts"]["completed"] == 1).await;
    let running = backend.next().await;
    gateway.command("keys revoke --tenant a --name jobs").unwrap();
    gateway.batch_when("a", &path, |batch| batch["request_counts"]["failed"] == 28).await;
    running.ok();
    let [output, errors] = gateway.results("a", &path, "completed").await;
    assert_eq!((output.len(), codes(&errors)), (2, vec!["401 invalid_api_key".into()]));

    let path = gateway.submit("a", CHAT, &chats(1)).await;
    for _ in 0..3 {
        backend.next().await.answer(500, json!({}));
    }
    assert_eq!(codes(&gateway.results("a", &path, "completed").await[1]), ["502 backend_error"]);
    assert_eq!(gateway.stored_usage().await, usage_of(2));
}

#[tokio::test]
async fn tenants_take_turns_with_a_few_rows_each_in_the_queue() {
    let (database, mut backend) = (Database::sqlite(), Backend::start().await);
    let gateway = Gateway::start(&database.config(&backend.url, one_slot(json!({})))).await;
    for (key, first, waiting) in [("a", 0, 8.0), ("b", 1000, 16.0)] {
        gateway
            .submit(key, CHAT, &jsonl(CHAT, (first..first + 200).map(|n| numbered_chat(n, 30, 16))))
            .await;
        gateway.reaches("queue_depth", &[("class", "batch")], waiting).await;
    }
    let mut of_b = 0;
    for _ in 0..14 {
        let call = backend.next().await;
        of_b +=
            u32::from(call.json()["messages"][0]["content"].as_str().unwrap().starts_with("00001"));
        call.ok();
    }
    assert!((5..=8).contains(&of_b), "{of_b}");
}

#[tokio::test]
async fn rows_keep_to_limits_model_lists_and_budgets() {
    let (database, url) = (Database::sqlite(), answering().await);
    let tenant = |name, own| merged(json!({"name": name, "keys": [key(name)]}), own);
    let tenants = [
        tenant("a", json!({"limits": {"requests_per_minute": 600, "burst_requests": 2}})),
        tenant("b", json!({"models": ["n"]})),
        tenant("c", json!({"budgets": [{"period": "month", "tokens": 1}]})),
    ];
    let patch = json!({"tenants": tenants, "pools": {"models": ["m", "n"]}});
    let gateway = Gateway::start(&database.config(&url, patch)).await;
    let (began, mut paths) = (std::time::Instant::now(), Vec::new());
    assert_eq!(gateway.ask("c", &chat()).await.unwrap().status(), 200);
    for key in ["a", "b", "c"] {
        paths.push(gateway.submit(key, CHAT, &chats(22)).await);
    }
    assert_eq!(gateway.results("a", &paths[0], "completed").await[0].len(), 22);
    assert!(began.elapsed().as_secs_f64() >= 2.0);
    for (key, path, code) in
        [("b", &paths[1], "403 model_not_allowed"), ("c", &paths[2], "429 budget_exhausted")]
    {
        let [output, errors] = gateway.results(key, path, "completed").await;
        assert_eq!((output.len(), codes(&errors)), (0, vec![code.into()]));
    }
}

#[tokio::test]
async fn batches_pass_a_budget_by_at_most_one_row() {
    let (database, backend) = (Database::sqlite(), Backend::start().await);
    let of_key = merged(key("b"), json!({"budgets": [{"period": "month", "cost": 0.002}]}));
    let tenants = json!([
        {"name": "a", "keys": [key("a"), key("c")], "budgets": [{"period": "month", "tokens": 2000}]},
        {"name": "b", "keys": [of_key]},
    ]);
    let patch = json!({"tenants": tenants, "models": [{"name": "m", "price": {"output": 1}}]});
    let gateway = Gateway::start(&database.config(&backend.url, patch)).await;
    backend.automate(async |call| {
        pause(100).await;
        call.answer(200, json!({"usage": {"prompt_tokens": 10, "completion_tokens": 500}}));
    });
    let file = jsonl(CHAT, (0..100).map(|row| numbered_chat(row, 10, 500)));
    let served = async |key| {
        let path = gateway.submit(key, CHAT, &file).await;
        let [output, errors] = gateway.results(key, &path, "completed").await;
        assert_eq!(codes(&errors), ["429 budget_exhausted"]);
        output.len()
    };
    let (a, b, c) = tokio::join!(served("a"), served("b"), served("c"));
    assert_eq!([a + c, b], [4, 4]);
}

#[tokio::test]
async fn large_rows_that_cannot_start_hold_up_no_other_batch() {
    let (database, down) = (Database::sqlite(), Backend::start().await);
    *down.health.lock().unwrap() = 503;
    let pools = json!([
        {"name": "p", "models": ["m"], "backends": [answering().await]},
        {"name": "q", "models": ["n"], "backends": [down.url]},
    ]);
    let patch = json!({"pools": pools, "store": {"max_running_rows": 8}});
    let gateway = Gateway::start(&database.config("", patch)).await;
    let large = |row| merged(numbered_chat(row, 40_000, 16), json!({"model": "n"}));
    gateway.submit("a", CHAT, &jsonl(CHAT, (0..3).map(large))).await;
    let refused = async || gateway.metric("requests_total", &[("outcome", "no_backend")]).await;
    eventually("a refusal", async || (refused().await > 0.0).then_some(())).await;
    for key in ["b", "a"] {
        let path = gateway.submit(key, CHAT, &chats(5)).await;
        assert_eq!(gateway.results(key, &path, "completed").await[0].len(), 5);
    }
}

#[tokio::test]
async fn a_tenant_s_files_are_bounded_and_expire() {
    let database = Database::sqlite();
    let patch = json!({"store": {"max_bytes_per_tenant": "1MiB"}});
    let gateway = Gateway::start(&database.config(&answering().await, patch)).await;
    let text = "0123456789".repeat(70_000);
    assert_eq!(refusal(gateway.upload("a", "fine-tune", "{}")).await, "400 invalid_request");
    assert_eq!(refusal(gateway.post("a", "/v1/files", &json!({}))).await, "400 invalid_request");
    let id = json_of(gateway.upload("a", "batch", &text)).await["id"].take();
    let content = || gateway.look("a", &format!("/v1/files/{}/content", id.as_str().unwrap()));
    assert!(content().send().await.unwrap().text().await.unwrap() == text);
    assert_eq!(refusal(gateway.upload("a", "batch", &text)).await, "413 storage_full");
    json_of(gateway.upload("b", "batch", &text)).await;
    database.run("UPDATE files SET expires_at = 1").await;
    assert_eq!(refusal(content()).await, "404 not_found");
    json_of(gateway.upload("a", "batch", &text)).await;
}

#[tokio::test]
async fn only_a_backlog_that_would_miss_its_window_is_unmet_demand() {
    let (database, backend) = (Database::sqlite(), Backend::start().await);
    let gateway = Gateway::start(&database.config(&backend.url, one_slot(json!({})))).await;
    backend.automate(async |call| {
        pause(250).await;
        call.ok();
    });
    gateway.submit("a", CHAT, &chats(2000)).await;
    let batch = async || gateway.admin_json("/overview/").await["batches"][0].clone();
    eventually("its pace", async || batch().await["rows_per_second"].as_f64()).await;
    let class = async || gateway.admin_json("/signals").await["pools"][0]["classes"][2].take();
    assert_eq!(class().await["refused_requests"], 0);

    database.run(&format!("UPDATE batches SET expires_at = {}", anteroom_store::now() + 100)).await;
    let late = async || Some(class().await).filter(|it| it["refused_requests"].as_u64() > Some(30));
    let late = eventually("unmet demand", late).await;
    assert!(late["offered_work"].as_f64() > late["dispatched_work"].as_f64(), "{late}");
    gateway.reaches("batches_late", &[], 1.0).await;
}
