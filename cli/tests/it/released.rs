//! What release 0.1.0 stored and documented still works. Its files are in `fixtures/0.1.0`, as that
//! release shipped or wrote them. The controller's own tests read its ConfigMaps.

use crate::commands::run;
use crate::examples::{check, files};
use crate::harness::*;

fn fixture(name: &str) -> String {
    read(&format!("cli/tests/fixtures/0.1.0/{name}"))
}

/// The metrics in a fixture that `page` does not declare.
fn missing_metrics(name: &str, page: &str) -> Vec<String> {
    let is_declared =
        |name: &str| page.contains(&format!("# TYPE {} ", name.trim_end_matches("_total")));
    fixture(name).lines().filter(|name| !is_declared(name)).map(str::to_owned).collect()
}

/// Asserts that `new` has every field and value of `old`, and requires no more fields.
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match old {
        Value::Object(fields) => {
            let required =
                |schema: &Value| schema["required"].as_array().cloned().unwrap_or_default();
            assert!(required(new).iter().all(|name| required(old).contains(name)), "{path}");
            let is_compared = |name: &str| name != "description" && name != "required";
            for (name, field) in fields.iter().filter(|(name, _)| is_compared(name)) {
                assert_keeps(field, &new[name], &format!("{path}.{name}"));
            }
        }
        Value::Array(items) => {
            for (at, item) in items.iter().enumerate() {
                assert_keeps(item, &new[at], &format!("{path}[{at}]"));
            }
        }
        Value::Number(_) => assert_eq!(old.as_f64(), new.as_f64(), "{path}"),
        _ => assert_eq!(old, new, "{path}"),
    }
}

#[test]
fn its_examples_and_custom_resources_pass_check() {
    let texts = files("cli/tests/fixtures/0.1.0/examples").chain([fixture("resources.yaml")]);
    let documents: Vec<_> = texts.flat_map(|text| objects(&text)).collect();
    let is_valid = |document: &&Value| condition(document, "Valid", "False").is_none();
    assert_eq!(documents.iter().filter(is_valid).map(check).count(), 6);
    for values in ["chart-values.yaml", "example-values.yaml"] {
        check(&objects(&fixture(values))[0]["gateway"]["config"]);
    }
}

#[test]
fn its_resource_definitions_have_only_been_added_to() {
    let now = objects(&run(&["crds"]).1);
    assert_keeps(&objects(&fixture("crds.yaml")).into(), &now.into(), "");
}

#[test]
fn its_commands_take_the_same_flags() {
    for line in fixture("commands.txt").lines() {
        let mut words = line.split(' ');
        let (ok, help) = run(&[words.next().unwrap(), "--help"]);
        let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
        let flags: Vec<_> = options.flat_map(|line| line.split([' ', ',']).take(3)).collect();
        assert!(ok && words.all(|flag| flags.contains(&flag)), "{line}\n{help}");
    }
}

#[tokio::test]
async fn the_gateway_has_its_metrics() {
    let (redis, (_mock, url)) = (Redis::start().await, mock(&["--step-ms", "1"]).await);
    let pool = json!({"objectives": {"ttft": "3s", "inter_token": "50ms"}, "max_concurrency_per_backend": null});
    let dry = merged(limits(json!({"requests_per_minute": 1})), json!({"mode": "dry-run"}));
    let patches = [json!({"redis": {"url": redis.url()}}), dry];
    let [shared, dry] = patches.map(|patch| merged(config(&url, json!({"pools": pool})), patch));
    let gateways = [Gateway::start(&shared).await, Gateway::start(&dry).await];
    gateways[0].process.signal("HUP");
    eventually("every metric in gateway-metrics.txt", async || {
        let mut page = String::new();
        for gateway in &gateways {
            gateway.ask("a", &streamed()).await.unwrap().text().await.unwrap();
            let reply = direct().get(format!("http://{}/metrics", gateway.admin)).send().await;
            page += &reply.unwrap().text().await.unwrap();
        }
        let missing = missing_metrics("gateway-metrics.txt", &page);
        println!("missing: {missing:?}");
        missing.is_empty().then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn the_controller_has_its_metrics_and_takes_over_its_resources() {
    for values in ["chart-values.yaml", "example-values.yaml"] {
        finish(&mut helm("template"), fixture(values)).unwrap();
    }
    let mut hook = Webhook::start(1, &[]).await;
    let (_manager, signals) = hook.make_busy("x").await;
    eventually("every metric in controller-metrics.txt", async || {
        let page = hook.admin("/metrics").await.text().await.unwrap();
        missing_metrics("controller-metrics.txt", &page).is_empty().then_some(())
    })
    .await;

    hook.controllers[0].signal("TERM");
    hook.controllers[0].exit().await;
    hook.cluster.kubectl("delete gpupolicy,ias --all -A", "").unwrap();
    let resources = objects(&fixture("resources.yaml"));
    for resource in &resources {
        let [kind, name] =
            [&resource["kind"], &resource["metadata"]["name"]].map(|text| text.as_str().unwrap());
        let mut resource = merged(resource.clone(), json!({"metadata": {"resourceVersion": null}}));
        if let Some(urls) = resource.pointer_mut("/spec/gateways/urls") {
            *urls = json!([signals.url]);
        }
        hook.cluster.kubectl("create -f -", &resource).unwrap();
        hook.cluster.set_status(&format!("-n a {kind} {name}"), resource["status"].clone());
        let stored = hook.cluster.kubectl(&format!("get -n a {kind} {name} -o json"), "").unwrap();
        let stored = &objects(&stored)[0];
        assert_eq!([&stored["spec"], &stored["status"]], [&resource["spec"], &resource["status"]]);
    }
    // The ConfigMaps are moved to the present, so that their month and their reservations count.
    let (now, later) = (chrono::Utc::now(), chrono::Utc::now() + chrono::TimeDelta::days(1));
    hook.cluster.kubectl("delete -n anteroom configmap --all", "").unwrap();
    for (name, old, new) in [
        ("spend", "\"2026-12\"", now.format("\"%Y-%m\"")),
        ("reservations", "2026-12-29", later.format("%F")),
    ] {
        let map = objects(
            &read(&format!("controller/fixtures/0.1.0/{name}.yaml")).replace(old, &new.to_string()),
        )
        .remove(0);
        hook.cluster
            .kubectl("create -f -", merged(map, json!({"metadata": {"resourceVersion": null}})))
            .unwrap();
    }
    hook.admins.clear();
    hook.add_controller(&hook.cluster.kubeconfig.clone(), &[]).await;
    // The policy `example` is invalid, so this cap can come only from the spec kept in its status.
    assert_eq!(hook.get("/inventory").await["clusterGpuCap"], 64.0);
    assert_eq!(hook.get("/inventory").await["spendByNamespace"]["b"], 0.27865762188888893);
    signals.set(None);
    let status = eventually("the autoscaler's status to be rewritten", async || {
        let autoscaler = hook.get("/autoscalers").await[0].take();
        condition(&autoscaler, "Active", "False").map(|_| autoscaler["status"].clone())
    })
    .await;
    for field in ["decisions", "startupSeconds"] {
        assert_eq!(status.get(field), Some(&resources[2]["status"][field]));
    }
    hook.cluster.kubectl("delete gpupolicy --all", "").unwrap();
    hook.policy(json!({"namespaces": {"b": {"gpuQuota": 2}}})).await;
    assert!(
        hook.refuses("namespaceQuota", "b", gpu_pod(1, json!({}))).await.contains("2 of namespace")
    );
}
