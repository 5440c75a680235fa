//! The same traffic under both modes, against simulated engines.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::harness::*;

/// By tenant and reason, the share of all requests.
type Shares = BTreeMap<(String, String), f64>;

struct Case {
    engine: &'static [&'static str],
    patch: Value,
    /// Tenant `a` sends this many, this many milliseconds apart, with so many tokens in and out.
    traffic: (usize, u64, usize, u64),
}

impl Case {
    /// Who was refused, or in dry-run would have been, by the access log.
    async fn refusals(&self, mode: &str) -> Shares {
        let ((_mock, url), folder) = (mock(self.engine).await, tempfile::tempdir().unwrap());
        let store = json!({"path": folder.path().join("store.db")});
        let patch = merged(self.patch.clone(), json!({"mode": mode, "threads": 1, "store": store}));
        let (gateway, (count, gap, prompt, output)) =
            (Gateway::start(&config(&url, patch)).await, self.traffic);
        let ask = async |at: usize| {
            pause(at as u64 * gap).await;
            let content = format!("{at} {}", "the ".repeat(prompt));
            let body =
                merged(streamed(), json!({"messages": {"content": content}, "max_tokens": output}));
            let reply = gateway.ask("a", &body).await.unwrap();
            let id = header(&reply, "x-request-id");
            assert!(mode == "enforce" || reply.status() == 200);
            reply.text().await.unwrap();
            gateway.logged(&id).await
        };
        let mut shares = Shares::new();
        for line in join_all((0..count).map(ask)).await {
            let code = line[if mode == "enforce" { "outcome" } else { "dry_run" }].as_str();
            let reason = match code {
                None | Some("ok" | "queued") => continue,
                // Both say that there was no capacity: on arrival, or after a wait.
                Some("queue_timeout") => "overloaded",
                Some(code) => code,
            };
            *shares.entry((line["tenant"].as_str().unwrap().into(), reason.into())).or_default() +=
                1.0 / count as f64;
        }
        shares
    }

    /// The share may be too low by as much as the dry run says that it cannot tell, which is at most `doubt`.
    async fn is_predicted_as(&self, reason: &str, doubt: f64) {
        let (real, mut predicted) =
            tokio::join!(self.refusals("enforce"), self.refusals("dry-run"));
        println!("{reason}: {real:?} refused, {predicted:?} predicted");
        let [cause, unknown] = [reason, "unknown"].map(|code| ("a".to_owned(), code.to_owned()));
        let unknown = predicted.remove(&unknown).unwrap_or(0.0);
        assert!(
            [&real, &predicted].iter().all(|shares| shares.keys().eq([&cause])) && unknown <= doubt
        );
        assert!((-0.1..=0.1 + unknown).contains(&(real[&cause] - predicted[&cause])));
    }
}

const QUICK: &[&str] = &["--step-ms", "1"];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the machine to itself: make e2e"]
async fn dry_run_predicts_overload() {
    let pool = json!({"max_concurrency_per_backend": null, "objectives": {"ttft": "3s", "inter_token": "50ms"}});
    let case = Case {
        engine: &["--prefill-us", "400"],
        patch: json!({"pools": pool}),
        traffic: (100, 200, 1000, 100),
    };
    // With nothing held back, no reply ends until the last request has come.
    case.is_predicted_as("overloaded", 0.7).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the machine to itself: make e2e"]
async fn dry_run_predicts_a_cap() {
    let classes = json!([{"name": "standard", "queue_timeout": "2s"}]);
    let patch = merged(limits(json!({"max_concurrency": 1})), json!({"classes": classes}));
    Case { engine: &["--step-ms", "10"], patch, traffic: (40, 150, 50, 100) }
        .is_predicted_as("rate_limit_concurrency", 0.1)
        .await;
}

#[tokio::test]
async fn dry_run_predicts_a_bucket() {
    let patch = limits(json!({"tokens_per_minute": 60, "burst_tokens": 2000}));
    Case { engine: QUICK, patch, traffic: (40, 50, 100, 5) }
        .is_predicted_as("rate_limit_tokens", 0.0)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the machine to itself: make e2e"]
async fn dry_run_predicts_a_budget() {
    let patch = json!({"tenants": {"budgets": [{"period": "month", "tokens": 2000}]}});
    Case { engine: QUICK, patch, traffic: (40, 100, 100, 5) }
        .is_predicted_as("budget_exhausted", 0.0)
        .await;
}

#[tokio::test]
async fn dry_run_says_that_it_cannot_tell_for_a_model_that_only_some_backends_have() {
    let (mut first, second) = (Backend::vllm(&["m", "adapter"]).await, Backend::vllm(&["m"]).await);
    let pool = json!({"backends": [first.url, second.url], "models": null});
    let gateway =
        Gateway::start(&config("", merged(one_slot(pool), json!({"mode": "dry-run"})))).await;
    eventually("both lists", async || gateway.admin("/readyz").await.error_for_status().ok()).await;
    let _running = (gateway.ask("a", &chat_with("adapter")), first.next().await);
    let reply = gateway.ask("a", &chat_with("adapter"));
    first.next().await.ok();
    assert_eq!(header(&reply.await.unwrap(), "x-anteroom-dry-run"), "unknown");
}

#[tokio::test]
async fn a_budget_s_refusal_is_logged_with_whose_it_is_and_the_model() {
    let budgets = json!({"budgets": [{"period": "day", "tokens": 1}]});
    let (mut backend, gateway) =
        pair(json!({"store": {"path": "store.db"}, "tenants": budgets})).await;
    gateway.round_trip(&mut backend, "a").await.text().await.unwrap();
    let line =
        gateway.logged(&header(&gateway.ask("a", &chat()).await.unwrap(), "x-request-id")).await;
    assert_eq!(
        [&line["outcome"], &line["limit"], &line["model"]],
        ["budget_exhausted", "tenant.budgets", "m"]
    );
}

#[tokio::test]
async fn in_dry_run_a_real_failure_is_not_blamed_on_a_predicted_limit() {
    let (mut backend, gateway) =
        pair(merged(limits(json!({"requests_per_minute": 0})), json!({"mode": "dry-run"}))).await;
    let _reply = gateway.ask("a", &chat());
    backend.next().await.answer(500, json!({}));
    let cause = async || {
        let mut overview: Value = gateway.admin("/overview/").await.json().await.unwrap();
        overview["causes"].get_mut(0).map(Value::take)
    };
    let cause = eventually("the failure to show", cause).await;
    assert_eq!([&cause["code"], &cause["limit"]], [&json!("backend_error"), &Value::Null]);
}
