//! Backends that come and go.

use crate::harness::*;

#[tokio::test]
async fn every_address_of_a_name_is_a_backend_that_is_called_by_the_name() {
    let mut backend = Backend::start().await;
    let name = backend.url.replace("127.0.0.1", "localhost");
    let gateway =
        Gateway::start(&config("", json!({"pools": {"backends": [], "dns": name}}))).await;
    assert_eq!(gateway.metric("backend_up", &[("backend", &backend.url)]).await, 1.0);
    let _reply = gateway.ask("a", &chat());
    assert_eq!(backend.next().await.headers["host"], name["http://".len()..]);
}

#[tokio::test]
async fn with_no_backend_requests_wait_for_a_cold_start_and_count_as_demand() {
    let mut backend = Backend::start().await;
    let pods = json!({"backends": [], "kubernetes": {"selector": "app=m", "port": 1}, "cold_start_timeout": "1m"});
    let patch = json!({"pools": pods, "classes": [{"name": "only", "queue_timeout": "10ms"}]});
    // Its API server is a loopback port on which nothing listens.
    let access = tempfile::NamedTempFile::new().unwrap();
    let cluster = json!({"name": "c", "cluster": {"server": format!("http://{}", free_address())}});
    let context = json!({"name": "c", "context": {"cluster": "c"}});
    std::fs::write(
        &access,
        json!({"current-context": "c", "clusters": [cluster], "contexts": [context]}).to_string(),
    )
    .unwrap();
    let gateway = Gateway::start_with(
        &config("", patch),
        anteroom(&["serve"]).env("KUBECONFIG", access.path()),
    )
    .await;

    let waking = gateway.queue(gateway.post("a", CHAT, &chat())).await;
    assert_eq!(
        refusal(gateway.post("a", CHAT, &chat()).header("x-anteroom-queue-timeout-ms", 300)).await,
        "503 no_backend"
    );
    assert_eq!(gateway.metric("queue_depth", &[]).await, 1.0);
    std::fs::write(&gateway.file, config(&backend.url, json!({})).to_string()).unwrap();
    backend.next().await.ok();
    assert_eq!(waking.await.unwrap().status(), 200);
}

#[tokio::test]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn ready_pods_are_backends_through_termination_and_an_outage() {
    let (mut cluster, mut first) = (Cluster::start().await, Backend::start().await);
    let port: u16 = first.url.rsplit(':').next().unwrap().parse().unwrap();
    let mut second = Backend::at(&format!("127.0.0.2:{port}")).await;
    let pod = |cluster: &Cluster, name: &str, app: &str, ip: &str, ready: &str| {
        let spec =
            json!({"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]});
        cluster.kubectl("apply -f -", json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": app}}, "spec": spec})).unwrap();
        cluster.set_status(&format!("pod {name}"), json!({"podIP": ip, "podIPs": [{"ip": ip}], "conditions": [{"type": "Ready", "status": ready}]}));
    };
    let pods = json!({"backends": [], "kubernetes": {"namespace": "default", "selector": {"app": "m"}, "port": port}, "ease_in": "1h"});
    let gateway = Gateway::start_with(
        &config("", json!({"pools": pods})),
        anteroom(&["serve"]).env("KUBECONFIG", &cluster.kubeconfig),
    )
    .await;

    let waking = gateway.queue(gateway.post("a", CHAT, &chat())).await;
    pod(&cluster, "stranger", "other", "127.0.0.2", "True");
    pod(&cluster, "second", "m", "127.0.0.2", "False");
    pod(&cluster, "first", "m", "127.0.0.1", "True");
    first.next().await.ok();
    assert_eq!(waking.await.unwrap().status(), 200);
    assert_eq!(gateway.metric("backend_up", &[]).await, 1.0);

    cluster.api_server.signal("KILL");
    gateway.process.stderr.containing("keeping the last list").await;
    let mut streams = Vec::new();
    for _ in 0..3 {
        streams.push(gateway.open_stream(&mut first, "a").await);
    }
    cluster.restart_api_server().await;
    pod(&cluster, "second", "m", "127.0.0.2", "True");
    gateway.reaches("backend_up", &[], 2.0).await;
    // The newcomer is the least loaded, but takes only one to begin with.
    let eased = gateway.open_stream(&mut second, "a").await;
    gateway.round_trip(&mut first, "a").await;
    drop(eased);

    cluster.kubectl("delete pod first --wait=false", "").unwrap();
    gateway.reaches("backend_up", &[], 1.0).await;
    gateway.round_trip(&mut second, "a").await;
    for (stream, reply) in streams {
        stream.finish().await;
        assert_eq!(reply.text().await.unwrap(), DONE);
    }
    gateway.settled().await;
}
