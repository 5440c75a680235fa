//! Usage and budgets, and a store that fails.

use futures_util::future::join_all;
use reqwest::Method;

use crate::harness::*;

fn priced(input: &str) -> Value {
    json!({"models": [{"name": "m", "price": {"input": input, "output": 0.6}}]})
}

async fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.ask(key, &chat()).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn usage_equals_the_access_log_after_disconnects_preemptions_and_a_clean_stop() {
    let (usage, ..) =
        usage_after_churn(Database::sqlite(), std::time::Duration::from_secs(3)).await;
    assert!(usage[2] > 0);
}

#[tokio::test]
async fn cost_is_exact_keeps_the_price_of_its_day_and_is_shown_only_to_its_tenant() {
    let (database, url) = (Database::sqlite(), answering().await);
    let tenants = json!([{"name": "a", "keys": [key("a")]}, {"name": "=b", "keys": [key("b")]}]);
    let settings =
        |price| database.config(&url, merged(priced(price), json!({"tenants": tenants})));
    let gateway = Gateway::start(&settings("0.1")).await;
    assert_eq!([status(&gateway, "a").await, status(&gateway, "b").await], [200; 2]);
    std::fs::write(&gateway.file, settings("0.200001").to_string()).unwrap();
    gateway.process.stderr.containing("reloaded").await;
    assert_eq!(status(&gateway, "a").await, 200);
    gateway.has_stored(usage_of(3)).await;

    let csv = gateway.command("usage --from 2020-01 --by key,model --csv").unwrap();
    let expected = "tenant,key,model,requests,input_tokens,cached_tokens,output_tokens,cost\n\
        '=b,b,m,1,37,0,16,0.0000133\na,a,m,2,74,0,32,0.000030300037\n";
    assert_eq!(csv, expected);
    for format in ["", " --json"] {
        let shown = gateway.command(&format!("usage --from 2020-01 --tenant a{format}")).unwrap();
        assert!(shown.contains("0.000030300037") && !shown.contains("=b"), "{shown}");
    }
    assert!(gateway.command("usage --by team").unwrap_err().contains("`by` takes"));
    for words in ["usage --tenant typo", "keys list --tenant typo"] {
        assert!(gateway.command(words).unwrap_err().contains("no tenant called `typo`"));
    }
    gateway.command("usage --tenant a --month 2020-01").unwrap();
    let own = json_of(gateway.look("b", "/v1/usage?from=2020-01&by=key&tenant=a")).await;
    assert_eq!([&own["tenant"]["name"], &own["report"]["data"][0]["tenant"]], ["=b"; 2]);
    assert_eq!(
        [&own["key"]["usage"]["month"]["requests"], &own["report"]["total"]["requests"]],
        [1; 2]
    );
    let overview = gateway.admin_json("/overview/").await;
    assert_eq!(overview["usage"]["tenants"][0]["month"]["input_tokens"], 74);
}

#[tokio::test]
async fn a_budget_says_whose_it_is_outlasts_a_restart_and_only_records_in_dry_run() {
    let (database, url) = (Database::sqlite(), answering().await);
    let of_key = merged(key("b"), json!({"budgets": [{"period": "month", "cost": 0.00001}]}));
    let tenants = json!([
        {"name": "a", "keys": [key("a")], "budgets": [{"period": "month", "tokens": 100}]},
        {"name": "b", "keys": [of_key, key("c")]},
    ]);
    let settings = database.config(&url, merged(priced("0.1"), json!({"tenants": tenants})));
    let gateway = Gateway::start(&settings).await;
    assert_eq!(status(&gateway, "a").await, 200);
    assert_eq!(gateway.metric("budget_used_ratio", &[("tenant", "a")]).await, 0.53);
    assert_eq!(
        json_of(gateway.look("a", "/v1/usage")).await["tenant"]["budgets"][0]["remaining"],
        47
    );
    for (key, expected) in [("a", 200), ("a", 429), ("b", 200), ("b", 429), ("c", 200)] {
        assert_eq!(status(&gateway, key).await, expected, "{key}");
    }
    gateway.stop().await;

    let gateway = Gateway::start(&settings).await;
    for (key, whose) in
        [("a", "of tenant `a`, 100 tokens a month"), ("b", "of key `b` of tenant `b`")]
    {
        let reply = gateway.ask(key, &chat()).await.unwrap();
        assert_eq!(header(&reply, "x-should-retry"), "false");
        let text = reply.text().await.unwrap();
        assert!(
            [whose, "budget_exhausted", "-01T00:00:00Z"].iter().all(|it| text.contains(it)),
            "{text}"
        );
    }
    let dry = Gateway::start(&merged(settings, json!({"mode": "dry-run"}))).await;
    let reply = dry.ask("a", &chat()).await.unwrap();
    assert_eq!(
        (reply.status().as_u16(), header(&reply, "x-anteroom-dry-run")),
        (200, "budget_exhausted".into())
    );
}

#[tokio::test]
async fn a_request_that_waited_while_its_budget_ran_out_is_refused() {
    let (database, mut backend) = (Database::sqlite(), Backend::start().await);
    let patch = merged(
        one_slot(json!({})),
        json!({"tenants": {"budgets": [{"period": "month", "tokens": 1}]}}),
    );
    let gateway = Gateway::start(&database.config(&backend.url, patch)).await;
    let (first, call) = (gateway.ask("a", &chat()), backend.next().await);
    let second = gateway.queue(gateway.post("a", CHAT, &chat())).await;
    call.ok();
    assert_eq!(first.await.unwrap().status(), 200);
    assert_eq!(error(second.await.unwrap()).await, "429 budget_exhausted");
}

#[tokio::test]
async fn gateways_share_keys_and_budgets_and_serve_on_while_postgresql_is_down() {
    let (mut database, url) = (Database::postgres().await, answering().await);
    let settings =
        database.config(&url, json!({"tenants": {"budgets": [{"period": "month", "tokens": 50}]}}));
    let gateways = join_all((0..3).map(|_| Gateway::start(&settings))).await;
    let issued = gateways[0].issue(json!({"tenant": "b", "name": "ci"})).await;
    let all_answer = async |key: &str, path: &str, holds: &dyn Fn(Value) -> bool| {
        for gateway in &gateways {
            let answer =
                async || gateway.look(key, path).send().await.unwrap().json().await.unwrap();
            eventually(path, async || holds(answer().await).then_some(())).await;
        }
    };
    all_answer(&issued, "/v1/models", &|reply| reply["object"] == "list").await;
    assert_eq!(status(&gateways[1], "a").await, 200);
    all_answer("a", "/v1/usage", &|usage| usage["tenant"]["budgets"][0]["used"] == 53).await;

    database.stop().await;
    for gateway in &gateways {
        assert_eq!([status(gateway, &issued).await, status(gateway, "a").await], [200, 429]);
        gateway.reaches("store_up", &[], 0.0).await;
    }
    let (late, files) =
        tokio::join!(Gateway::start(&settings), refusal(gateways[0].look("a", "/v1/files")));
    assert_eq!(files, "503 store_unavailable");
    assert_eq!([status(&late, "b").await, status(&late, &issued).await], [200, 503]);
    database.start().await;
    for gateway in gateways.iter().chain([&late]) {
        gateway.reaches("usage_unwritten", &[], 0.0).await;
    }
    assert_eq!(late.stored_usage().await, usage_of(5));
    json_of(gateways[2].as_admin(Method::DELETE, "/keys/b/ci")).await;
    all_answer(&issued, "/v1/models", &|reply| reply["error"]["code"] == "invalid_api_key").await;
}

#[tokio::test]
async fn abandoned_reports_hold_up_no_revocation_and_nobody_else_s_report() {
    let database = Database::postgres().await;
    let gateway = Gateway::start(&database.config(&answering().await, json!({}))).await;
    gateway.issue(json!({"tenant": "a", "name": "ci"})).await;
    // While this holds, a report's statement cannot end.
    let mut lock = database.run("BEGIN; LOCK TABLE usage").await;
    let mut running = async || {
        let count = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM pg_locks WHERE NOT granted");
        count.fetch_one(&mut lock).await.unwrap()
    };
    let report = |key| gateway.look(key, "/v1/usage?by=key");
    for _ in 0..12 {
        report("a").timeout(std::time::Duration::from_millis(50)).send().await.unwrap_err();
    }
    let others = [report("b"), gateway.as_admin(Method::GET, "/usage")];
    let others = others.map(|request| tokio::spawn(json_of(request)));
    eventually("one report of each", async || (running().await == 3).then_some(())).await;
    json_of(gateway.as_admin(Method::DELETE, "/keys/a/ci")).await;
    drop(lock);
    join_all(others).await.into_iter().for_each(|report| drop(report.unwrap()));
    json_of(report("a")).await;
}

#[tokio::test]
async fn a_locked_file_and_a_full_disk_are_named_and_lose_nothing() {
    let (database, url) = (Database::sqlite(), answering().await);
    // A limit on the size of files stands in for the disk. Its signal is ignored, so that writes fail.
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$0\" serve \"$@\"", &binary()]);
    let gateway = Gateway::start_with(&database.config(&url, json!({})), &mut command).await;
    let allow = |bytes| {
        let id = gateway.process.id() as i32;
        rlimit::prlimit(id, rlimit::Resource::FSIZE, Some((bytes, rlimit::INFINITY)), None)
            .unwrap();
    };
    allow(0);
    assert_eq!(status(&gateway, "a").await, 200);
    gateway.process.stderr.containing("disk is full").await;
    assert_eq!(refusal(gateway.upload("a", "batch", "{}")).await, "503 store_unavailable");
    allow(rlimit::INFINITY);
    gateway.process.stderr.containing("the store is back").await;

    let lock = database.run("BEGIN IMMEDIATE").await;
    assert_eq!(status(&gateway, "a").await, 200);
    gateway.process.stderr.containing("has locked the database").await;
    drop(lock);
    gateway.has_stored(usage_of(2)).await;
}

#[tokio::test]
async fn a_newer_schema_or_a_corrupt_file_stops_the_start_and_is_left_alone() {
    let database = Database::sqlite();
    let settings = database.config("http://127.0.0.1:1", json!({}));
    Gateway::start(&settings).await.stop().await;
    let refuses = |why: &str| {
        let (file, before) =
            (database.file().with_extension("yaml"), std::fs::read(database.file()).unwrap());
        std::fs::write(&file, settings.to_string()).unwrap();
        let said =
            finish(anteroom(&["serve", "--config"]).arg(file).env("ADMIN", "x"), "").unwrap_err();
        assert!(said.contains(why) && said.contains("anteroom.db"), "{said}");
        assert!(std::fs::read(database.file()).unwrap() == before);
    };
    let newer = database.run("UPDATE migrations SET version = 1000 WHERE version = 1").await;
    sqlx::Connection::close(newer).await.unwrap();
    refuses("newer than this release");
    std::fs::write(database.file(), "not a database\n".repeat(100)).unwrap();
    refuses("corrupt");
}

#[tokio::test]
async fn what_needs_a_store_says_so() {
    let (_backend, gateway) = pair(json!({"admin": {"token": {"env": "ADMIN"}}})).await;
    let mut said =
        Vec::from_iter(["usage", "keys list"].map(|words| gateway.command(words).unwrap_err()));
    for path in ["/v1/files", "/v1/batches", "/v1/usage"] {
        said.push(gateway.look("a", path).send().await.unwrap().text().await.unwrap());
    }
    let budget =
        config("http://x", json!({"tenants": {"budgets": [{"period": "day", "tokens": 1}]}}));
    said.push(finish(&mut anteroom(&["check", "/dev/stdin"]), budget).unwrap_err());
    assert!(said.iter().all(|text| text.contains("needs `store`")), "{said:#?}");
}
