//! Things die under load, one after another.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::harness::*;

/// Clients that stream without pause, behind a load balancer that the test tells where to send.
#[derive(Clone, Default)]
struct Load {
    targets: Arc<Mutex<Vec<String>>>,
    served: Arc<AtomicUsize>,
    /// The gateway that was asked, and what went wrong.
    failed: Arc<Mutex<Vec<(String, String)>>>,
    stopped: Arc<AtomicBool>,
}

impl Load {
    fn start(gateways: &[Gateway]) -> Self {
        let load = Self::default();
        load.aim(gateways.iter());
        for client in 0..9 {
            let (load, http) = (load.clone(), gateways[0].http.clone());
            tokio::spawn(async move {
                while !load.stopped.load(SeqCst) {
                    let target =
                        load.targets.lock().unwrap().iter().cycle().nth(client).unwrap().clone();
                    let request = http
                        .post(format!("http://{target}{CHAT}"))
                        .bearer_auth("sk-a")
                        .json(&streamed());
                    match async { request.send().await?.text().await }.await {
                        Ok(text) if text.ends_with(DONE) => _ = load.served.fetch_add(1, SeqCst),
                        other => {
                            let what = other.map_or_else(
                                |error| format!("{error:?}"),
                                |text| text.trim().lines().last().unwrap_or_default().to_owned(),
                            );
                            load.failed.lock().unwrap().push((target, what));
                            pause(100).await;
                        }
                    }
                }
            });
        }
        load
    }

    fn aim<'a>(&self, gateways: impl Iterator<Item = &'a Gateway>) {
        *self.targets.lock().unwrap() = gateways.map(|gateway| gateway.address.clone()).collect();
    }

    /// Lets a few rounds of requests through, and returns those that failed since the last call.
    async fn goes_on(&self) -> Vec<(String, String)> {
        let before = self.served.load(SeqCst);
        eventually("requests to be served", async || {
            (self.served.load(SeqCst) > before + 27).then_some(())
        })
        .await;
        std::mem::take(&mut self.failed.lock().unwrap())
    }

    async fn is_unharmed(&self, by: &str) {
        assert_eq!(self.goes_on().await, [], "{by}");
    }

    async fn stop(&self, gateways: &[Gateway], redis: &Redis) {
        self.stopped.store(true, SeqCst);
        for gateway in gateways {
            gateway.settled().await;
            gateway.reaches("leases", &[], 0.0).await;
        }
        redis.has_no_leases().await;
    }
}

/// Every kind of shared limit is in play, with room for the load.
fn setup(backends: &[&str], redis: Value) -> Value {
    let limits = json!({"requests_per_minute": 100_000, "tokens_per_minute": 10_000_000, "max_concurrency": 12});
    let patch = json!({"pools": {"backends": backends, "max_concurrency_per_backend": 9}, "tenants": {"class": "batch", "limits": limits}});
    config("", merged(sharing(merged(json!({"timeout": "500ms"}), redis)), patch))
}

#[tokio::test]
async fn no_request_fails_but_those_on_a_killed_process() {
    let (mut redis, (first, first_url), (_second, second_url)) =
        (Redis::start().await, mock(&[]).await, mock(&[]).await);
    let setup = setup(&[&first_url, &second_url], json!({"url": redis.url()}));
    let mut gateways = three(&setup).await;
    let load = Load::start(&gateways);
    load.is_unharmed("nothing").await;

    redis.process.signal("KILL");
    load.is_unharmed("killing Redis").await;
    redis.restart().await;
    joined(&gateways).await;
    redis.process.signal("STOP");
    gateways[0].reaches("redis_fallback", &[], 1.0).await;
    load.is_unharmed("freezing Redis").await;
    redis.process.signal("CONT");
    joined(&gateways).await;
    assert_eq!([redis.cli("flushall"), redis.cli("script flush")], ["OK", "OK"]);
    load.is_unharmed("flushing Redis").await;

    gateways[2].process.signal("KILL");
    load.aim(gateways[..2].iter());
    assert!(load.goes_on().await.iter().all(|(target, _)| *target == gateways[2].address));
    gateways[2] = Gateway::start(&setup).await;
    load.aim(gateways.iter());
    joined(&gateways).await;

    first.signal("KILL");
    let cut = load.goes_on().await;
    assert!(
        cut.len() <= 9 && cut.iter().all(|(_, last)| last.contains(r#""code":"backend_error""#)),
        "{cut:?}"
    );

    let draining = merged(setup.clone(), json!({"drain_delay": "1s"}));
    for turn in 0..3 {
        std::fs::write(&gateways[turn].file, draining.to_string()).unwrap();
        gateways[turn].process.stderr.containing("configuration reloaded").await;
        gateways[turn].process.signal("TERM");
        eventually("readiness to fail", async || {
            (gateways[turn].admin("/readyz").await.status() == 503).then_some(())
        })
        .await;
        load.aim(gateways.iter().filter(|gateway| gateway.address != gateways[turn].address));
        assert!(gateways[turn].process.exit().await.success());
        gateways[turn] = Gateway::start(&setup).await;
        load.aim(gateways.iter());
        load.is_unharmed("a restart").await;
    }
    load.stop(&gateways, &redis).await;
}

#[tokio::test]
async fn handing_over_the_socket_loses_no_request() {
    let (redis, (_mock, url), folder) =
        (Redis::start().await, mock(&[]).await, tempfile::tempdir().unwrap());
    let shared = setup(&[&url], json!({"url": redis.url()}));
    let place = json!({"listen": free_address(), "admin": {"listen": free_address()}, "upgrade_socket": folder.path().join("upgrade")});
    let mut gateways = vec![
        Gateway::start(&merged(shared.clone(), place)).await,
        Gateway::start(&shared).await,
        Gateway::start(&shared).await,
    ];
    let load = Load::start(&gateways);
    let long =
        gateways[0].ask("b", &merged(streamed(), json!({"max_tokens": 1200}))).await.unwrap();

    let successor =
        Process::start(anteroom(&["serve", "--upgrade", "--config"]).arg(&gateways[0].file));
    successor.stderr.containing("send SIGQUIT").await;
    gateways[0].process.signal("QUIT");
    assert!(long.text().await.unwrap().ends_with(DONE));
    assert!(gateways[0].process.exit().await.success());
    load.is_unharmed("the handover").await;
    let _old = std::mem::replace(&mut gateways[0], Gateway::adopt(successor).await);
    assert!(gateways[0].metric("requests_total", &[("outcome", "ok")]).await > 0.0);
    load.stop(&gateways, &redis).await;
}

#[tokio::test]
#[ignore = "needs Valkey: make e2e"]
async fn a_sentinel_failover_loses_no_request() {
    let (valkey, (_mock, url)) = (rig("valkey/bin/valkey-server"), mock(&[]).await);
    let master = Redis::with(&valkey, "repl-diskless-sync-delay 0", &[]).await;
    let replica = Redis::with(&valkey, &format!("replicaof 127.0.0.1 {}", master.port), &[]).await;
    eventually("replication", async || {
        replica.cli("info replication").contains("master_link_status:up").then_some(())
    })
    .await;
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\nrequirepass sesame",
        master.port
    );
    let sentinel = Redis::with(&valkey, &watch, &["--sentinel"]).await;
    sentinel.process.stdout.containing("+slave").await;
    let through = json!({"sentinel": {"master": "main", "urls": [sentinel.url()], "password": {"env": "ADMIN"}}});
    let gateways = three(&setup(&[&url], through)).await;
    let load = Load::start(&gateways);
    load.is_unharmed("nothing").await;
    master.process.signal("KILL");
    sentinel.process.stdout.containing("+switch-master").await;
    joined(&gateways).await;
    load.is_unharmed("the failover").await;
    assert_eq!(replica.cli("hlen anteroom:v1:gateways"), "3");
    load.stop(&gateways, &replica).await;
}
