//! The alerts and the Grafana dashboard, against a real Prometheus.

use std::process::Command;

use crate::harness::*;

const ALERTS: &str = "deploy/chart/files/alerts.yaml";

/// The values of every field of this name, at any depth.
fn fields(value: &Value, name: &str) -> Vec<String> {
    let inner: Vec<&Value> = match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(object) => object.values().collect(),
        _ => Vec::new(),
    };
    let own = value[name].as_str().map(str::to_owned);
    own.into_iter().chain(inner.into_iter().flat_map(|value| fields(value, name))).collect()
}

#[test]
fn every_alert_has_a_test_that_fires_it_and_a_runbook_entry() {
    let (runbook, tests) = (read("docs/runbook.md"), read("deploy/alerts.test.yaml"));
    let entries: Vec<_> = runbook.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(fields(&objects(&read(ALERTS))[0], "alert"), entries);
    let tests = objects(&tests).remove(0);
    let cases = tests["tests"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|test| test["alert_rule_test"].as_array().unwrap());
    let fired: Vec<_> = cases
        .filter(|case| case["exp_alerts"][0].is_object())
        .map(|case| &case["alertname"])
        .collect();
    assert!(entries.iter().all(|name| fired.contains(&&json!(name))), "{fired:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Prometheus and a Kubernetes control plane: make e2e"]
async fn every_query_finds_data_in_a_prometheus_that_scrapes_the_product() {
    let (webhook, redis, (_mock, url)) =
        (Webhook::start(1, &[]).await, Redis::start().await, mock(&[]).await);
    let pool = json!({"objectives": {"ttft": "3s", "inter_token": "50ms"}, "max_concurrency_per_backend": null});
    let enforcing =
        config(&url, merged(limits(json!({"requests_per_minute": 1})), json!({"pools": pool})));
    let budgets = json!([{"period": "day", "tokens": 1000}]);
    let dry =
        json!({"mode": "dry-run", "store": {"path": "store.db"}, "tenants": {"budgets": budgets}});
    let patches = [json!({"redis": {"url": redis.url()}}), dry];
    let [enforcing, dry] = patches.map(|patch| merged(enforcing.clone(), patch));
    let gateways = [Gateway::start(&enforcing).await, Gateway::start(&dry).await];
    let _busy = webhook.make_busy("x").await;
    let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    let container = json!({"name": "engine", "image": "vllm:v1", "imageID": "", "ready": false, "restartCount": 1, "lastState": killed});
    let pod = webhook.bound("b", gpu_pod(1, json!({"metadata": {"labels": {"team": "x"}}}))).await;
    webhook.cluster.set_status(
        &format!("pod -n b {}", pod["metadata"]["name"].as_str().unwrap()),
        json!({"containerStatuses": [container]}),
    );

    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    let targets =
        [&gateways[0].admin, &gateways[1].admin, webhook.admins[0].trim_start_matches("http://")];
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [repository(ALERTS)],
        "scrape_configs": [{"job_name": "anteroom", "static_configs": [{"targets": targets}]}],
    });
    std::fs::write(folder.path().join("prometheus.yml"), settings.to_string()).unwrap();
    let mut command = Command::new(rig("prometheus/bin/prometheus"));
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        &address,
    ]);
    let prometheus = Process::start(command.current_dir(&folder));
    prometheus.stderr.containing("ready to receive").await;

    let dashboard: Value = read("deploy/chart/files/grafana.json").parse().unwrap();
    let mut queries = fields(&dashboard, "expr");
    assert!(queries.len() > 20);
    // An alert finds nothing while all is well, so each series that it names is looked for instead.
    let alerts = fields(&objects(&read(ALERTS))[0], "expr").join(" ")
        + " "
        + &fields(&dashboard["templating"], "query").join(" ");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    queries.extend(words.filter(|word| word.starts_with("anteroom")).map(str::to_owned));
    for query in queries {
        let query = query.replace("$pool", ".*").replace("$__rate_interval", "1m");
        let mut url = reqwest::Url::parse(&format!("http://{address}/api/v1/query")).unwrap();
        url.query_pairs_mut().append_pair("query", &query);
        eventually(&query, async || {
            let reply: Value =
                direct().get(url.clone()).send().await.unwrap().json().await.unwrap();
            assert_eq!(reply["status"], "success", "{query}: {reply}");
            let mut series = reply["data"]["result"].as_array()?.iter();
            if series.any(|series| series["value"][1] != "NaN") {
                return Some(());
            }
            for (gateway, key) in
                gateways.iter().flat_map(|gateway| [(gateway, "a"), (gateway, "b")])
            {
                gateway.ask(key, &streamed()).await.unwrap().text().await.unwrap();
            }
            gateways[0].ask("b", &merged(chat(), json!({"model": "absent"}))).await.unwrap();
            None
        })
        .await;
    }
}
