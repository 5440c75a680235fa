//! The gateway within its process's limits: descriptors, log output, key files and Redis at start.

use std::collections::BTreeSet;
use std::io::Read;
use std::panic::AssertUnwindSafe;
use std::process::{Command, Stdio};

use futures_util::FutureExt;
use tokio::net::TcpStream;

use crate::harness::*;

/// Its process has descriptors for fewer than 100 clients.
async fn short_of_descriptors(setup: &Value) -> Gateway {
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$0" serve "$@""#, &binary()]);
    Gateway::start_with(setup, &mut limited).await
}

#[tokio::test]
async fn descriptors_bound_the_requests_on_backends_and_not_those_that_wait() {
    for (cap, is_refused) in [(1, false), (1000, true)] {
        let mut backend = Backend::start().await;
        let patch =
            json!({"pools": {"max_concurrency_per_backend": cap}, "tenants": {"class": "batch"}});
        let gateway = short_of_descriptors(&config(&backend.url, patch)).await;
        let http = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
        let post = || http.post(format!("http://{}{CHAT}", gateway.address)).bearer_auth("sk-a");
        // The first opens the connection that all share.
        let mut replies = vec![go(post().json(&chat()))];
        let first = backend.next().await;
        replies.extend((1..300).map(|_| go(post().json(&chat()))));
        eventually("all to wait, or one to be refused", async || {
            let refused = gateway.metric("requests_total", &[]).await;
            (refused > 0.0 || gateway.waiting().await == 299.0).then_some(())
        })
        .await;
        backend.automate(async |call| call.ok());
        first.ok();
        let mut statuses = BTreeSet::new();
        for reply in replies {
            statuses.insert(reply.await.unwrap().status().as_u16());
        }
        assert_eq!(Vec::from_iter(statuses), if is_refused { vec![200, 429] } else { vec![200] });
    }
}

#[tokio::test]
async fn idle_sockets_with_no_key_crowd_out_no_client_backend_or_operator() {
    let mut backend = Backend::start().await;
    let setup = config(&backend.url, json!({"pools": {"health": {"interval": "50ms"}}}));
    let gateway = short_of_descriptors(&setup).await;
    let (stream, reply) = gateway.open_stream(&mut backend, "a").await;
    let mut idle = Vec::new();
    for address in [&gateway.address, &gateway.admin].into_iter().cycle().take(800) {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    gateway.round_trip(&mut backend, "b").await;
    stream.finish().await;
    assert_eq!(reply.text().await.unwrap(), DONE);
    assert_eq!(gateway.metric("backend_up", &[]).await, 1.0);
    assert!(!gateway.process.stderr.all().concat().contains("out of rotation"));
}

#[tokio::test]
async fn a_head_that_is_too_large_or_has_no_one_host_is_refused() {
    let (_backend, gateway) = pair(json!({})).await;
    let padding = format!("host: x\r\n{}", format!("x-pad: {}\r\n", "x".repeat(1024)).repeat(66));
    for (lines, status) in [
        ("host: x\r\n", 200),
        ("", 400),
        ("host: x\r\nhost: y\r\n", 400),
        ("host: a b\r\n", 400),
        (&padding, 431),
    ] {
        let reply = gateway
            .raw(&format!("GET /v1/models HTTP/1.1\r\n{lines}authorization: Bearer sk-a\r\n\r\n"))
            .await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
    }
}

#[tokio::test]
async fn a_full_pipe_and_a_full_disk_stop_nothing_and_lost_lines_are_counted() {
    let (mut backend, file) = (Backend::start().await, tempfile::NamedTempFile::new().unwrap());
    let (listen, admin) = (free_address(), free_address());
    // Each warning about this list is a long line, and together they are more than a pipe holds.
    let unserved: Value =
        (0..150).map(|at| format!("{at:01000}")).chain(["m".to_owned()]).collect();
    let patch =
        json!({"listen": listen, "admin": {"listen": admin}, "tenants": {"models": unserved}});
    std::fs::write(&file, config(&backend.url, patch).to_string()).unwrap();
    let disk = std::fs::File::create("/dev/full").unwrap();
    let mut child = anteroom(&["serve", "--config"])
        .arg(file.path())
        .stdout(disk)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let checked = AssertUnwindSafe(async move {
        let get =
            async |path: &str| direct().get(format!("http://{admin}{path}")).send().await.ok();
        eventually("readiness", async || get("/readyz").await.filter(|it| it.status() == 200))
            .await;
        let reply =
            go(direct().post(format!("http://{listen}{CHAT}")).bearer_auth("sk-a").json(&chat()));
        backend.next().await.ok();
        assert_eq!(reply.await.unwrap().status(), 200);
        let is_counted = |page: &String| page.contains("anteroom_access_log_dropped_lines_total 1");
        eventually("the lost line to count", async || {
            get("/metrics").await?.text().await.ok().filter(is_counted)
        })
        .await;
    })
    .catch_unwind()
    .await;
    child.kill().unwrap();
    child.wait().unwrap();
    checked.unwrap();
    let mut written = String::new();
    child.stderr.unwrap().read_to_string(&mut written).unwrap();
    assert!(written.contains("nothing serves") && !written.contains(r#""message":"ready""#));
}

#[tokio::test]
async fn deleting_or_emptying_a_key_s_file_revokes_it_even_beside_another_mistake() {
    let (mut backend, folder) = (Backend::start().await, tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    let keys = ["a", "b"].map(|name| {
        std::fs::write(at(name), format!("sk-{name}\n")).unwrap();
        json!({"name": name, "file": at(name)})
    });
    let setup =
        config(&backend.url, json!({"anonymous": true, "tenants": [{"name": "t", "keys": keys}]}));
    let gateway = Gateway::start(&setup).await;
    let is_refused = async |gateway: &Gateway, key| {
        gateway.get(key, "/v1/models").await["error"]["code"] == "invalid_api_key"
    };
    std::fs::remove_file(at("a")).unwrap();
    eventually("the key to fail", async || is_refused(&gateway, "a").await.then_some(())).await;
    gateway.process.stderr.containing("key `a` of tenant `t` is revoked").await;
    gateway.round_trip(&mut backend, "b").await;

    std::fs::write(&gateway.file, "pools: [").unwrap();
    gateway.reaches("config_is_current", &[], 0.0).await;
    std::fs::write(at("b"), "").unwrap();
    eventually("the last key to fail", async || is_refused(&gateway, "b").await.then_some(()))
        .await;
    assert!(is_refused(&Gateway::start(&setup).await, "a").await);
}

#[tokio::test]
async fn with_no_replicas_given_it_is_not_ready_until_redis_has_answered() {
    let (mut redis, backend, file) =
        (Redis::start().await, Backend::start().await, tempfile::NamedTempFile::new().unwrap());
    redis.process.signal("KILL");
    redis.process.exit().await;
    let (listen, admin) = (free_address(), free_address());
    let patch =
        merged(sharing(json!({"url": redis.url()})), limits(json!({"requests_per_minute": 60})));
    let setup =
        config(&backend.url, merged(patch, json!({"listen": listen, "admin": {"listen": admin}})));
    std::fs::write(&file, setup.to_string()).unwrap();
    let process = Process::start(anteroom(&["serve", "--config"]).arg(file.path()));
    process.stderr.containing("not ready until Redis answers").await;
    let readiness = eventually("the admin port", async || {
        direct().get(format!("http://{admin}/readyz")).send().await.ok()
    });
    assert_eq!(readiness.await.status(), 503);
    let request =
        || direct().post(format!("http://{listen}{CHAT}")).bearer_auth("sk-a").json(&chat());
    let refused = eventually("the client port", async || request().send().await.ok()).await;
    assert_eq!(error(refused).await, "503 limits_unavailable");
    redis.restart().await;
    assert_eq!(Gateway::adopt(process).await.admin("/readyz").await.status(), 200);
}

#[tokio::test]
async fn the_manual_s_redis_acl_is_enough() {
    let manual = read("docs/replicas.md");
    let rules = manual
        .lines()
        .find_map(|line| line.strip_prefix("ACL SETUSER "))
        .unwrap()
        .replace("PASSWORD", "sesame");
    let (redis, mut backend) = (
        Redis::with("redis-server".as_ref(), &format!("user {rules}"), &[]).await,
        Backend::start().await,
    );
    let login =
        json!({"url": redis.url().replace("//", "//anteroom@"), "password": {"env": "ADMIN"}});
    let limited =
        limits(json!({"requests_per_minute": 60, "tokens_per_minute": 6000, "max_concurrency": 1}));
    let gateway = Gateway::start(&config(&backend.url, merged(sharing(login), limited))).await;
    gateway.round_trip(&mut backend, "a").await;
    redis.has_no_leases().await;
    assert_eq!(
        (gateway.metric("redis_failures_total", &[]).await, redis.cli("acl log").as_str()),
        (0.0, "")
    );
}

#[tokio::test]
async fn idle_sockets_make_way_at_the_configured_bound_too() {
    let (mut backend, gateway) = pair(json!({"http": {"max_connections": 5}})).await;
    let _idle =
        futures_util::future::join_all((0..5).map(|_| TcpStream::connect(&gateway.address))).await;
    gateway.reaches("connections", &[], 5.0).await;
    gateway.round_trip(&mut backend, "a").await;
}

#[tokio::test]
async fn a_client_that_leaves_while_redis_is_asked_pays_nothing() {
    let redis = Redis::start().await;
    let patch =
        merged(sharing(json!({"url": redis.url()})), limits(json!({"requests_per_minute": 1})));
    let (mut backend, gateway) = pair(patch).await;
    joined(std::slice::from_ref(&gateway)).await;
    redis.cli("client pause 60000 write");
    let leaving = gateway.ask("a", &chat());
    gateway.reaches("active_requests", &[], 1.0).await;
    leaving.abort();
    gateway.reaches("active_requests", &[], 0.0).await;
    redis.cli("client unpause");
    assert!(backend.pending().is_empty());
    backend.automate(async |call| call.ok());
    let is_served = async || gateway.ask("a", &chat()).await.unwrap().error_for_status().ok();
    eventually("the refund", is_served).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn the_controller_s_metrics_are_closed_off_loopback_and_idle_sockets_shut_out_no_probe() {
    let hook = Webhook::start(1, &[]).await;
    for (flags, status) in [(&[][..], 401), (&["--public-metrics"], 200)] {
        let mut command =
            anteroom(&["controller", "--namespace", "anteroom", "--admin-listen", "0.0.0.0:0"]);
        command
            .args(["--webhook-listen", "127.0.0.1:0"])
            .args(flags)
            .env("KUBECONFIG", &hook.cluster.kubeconfig);
        let process = Process::start(&mut command);
        let admin =
            process.ready().await["admin"].as_str().unwrap().replace("0.0.0.0", "127.0.0.1");
        let mut idle = Vec::new();
        for _ in 0..300 {
            idle.push(TcpStream::connect(&admin).await.unwrap());
        }
        assert_eq!(
            direct().get(format!("http://{admin}/metrics")).send().await.unwrap().status(),
            status
        );
    }
}
