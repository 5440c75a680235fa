//! What is in `deploy/`, on a real control plane.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpListener;

use crate::harness::*;

const AUTOSCALER: &str = "/apis/anteroom.dev/v1alpha1/namespaces/team-a/inferenceautoscalers/llama";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/team-a/deployments/llama";
const PODS: &str = "/api/v1/namespaces/team-a/pods";
/// Slow enough that twice what 8 of them can do is light work.
const ENGINE: &str = "--model llama-3.1-8b --step-ms 60 --prefill-us 6000 --shutdown-timeout 10m";
/// Objectives and queue timeouts are three times the usual, so that a busy host's stalls are
/// small beside them.
const TTFT: &str = "9s";
const INTER_TOKEN: &str = "150ms";
const LONG: Duration = Duration::from_secs(90);

/// The chart with the examples' values, and the vLLM example, on a node with 8 GPUs.
struct Installation {
    kubelet: Kubelet,
    _control_plane: [Process; 2],
    cluster: Cluster,
    url: String,
}

impl Installation {
    async fn start() -> Self {
        let cluster = Cluster::start().await;
        let _control_plane = [cluster.scheduler(), cluster.controller_manager()];
        let kubelet = Kubelet::start(&cluster, ENGINE);
        cluster.node("gpus", json!({}), json!({"nvidia.com/gpu": 8}));
        let secret =
            "secret generic keys -n anteroom --from-literal web=sk-web --from-literal jobs=sk-jobs";
        for what in ["namespace anteroom", "namespace team-a", secret] {
            cluster.kubectl(&format!("create {what}"), "").unwrap();
        }
        let service = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let [engine, clients, admin] = [(); 3].map(|()| free_port());
        let example = |name: &str| {
            read(&format!("deploy/examples/{name}.yaml")).replace("8000", &engine.to_string())
        };
        let own = json!({
            "admin": {"port": admin}, "gateway": {"port": clients}, "policy": {"mode": "Enforce"},
            "webhook": {"failurePolicy": "Fail", "servicePort": service.local_addr().unwrap().port()},
        });
        let mut values = merged(objects(&example("values")).remove(0), own);
        let config = &mut values["gateway"]["config"];
        config["pools"][0]["objectives"] = json!({"ttft": TTFT, "inter_token": INTER_TOKEN});
        config["classes"] = json!([
            {"name": "interactive", "queue_timeout": "6s"}, {"name": "standard", "queue_timeout": "30s"},
        ]);
        cluster.install(&values);
        // Nothing routes a Service's address here.
        let outside = json!({"type": "ExternalName", "externalName": "localhost"});
        cluster.patch("service anteroom-webhook -n anteroom", json!({"spec": outside}));
        tokio::spawn(balance(service, kubelet.webhooks()));
        cluster
            .kubectl(
                "wait -n anteroom deployment --all --for condition=available --timeout 60s",
                "",
            )
            .unwrap();

        let mut workload = objects(&example("vllm"));
        workload[1]["spec"]["windows"] = json!({"scaleDown": "8s"});
        eventually("the webhook", async || cluster.kubectl("apply -f -", &workload[0]).ok()).await;
        cluster
            .kubectl("wait -n team-a deployment llama --for jsonpath={.status.readyReplicas}=1", "")
            .unwrap();
        cluster.apply(&workload[1]);
        let url = format!("http://{}:{clients}", kubelet.started("anteroom-gateway")[0].address);
        Self { kubelet, _control_plane, cluster, url }
    }

    async fn has_ready(&self, count: u64) {
        within(LONG, &format!("{count} replicas"), async || {
            let deployment = self.cluster.api.get(DEPLOYMENT).await;
            let ready = deployment["status"]["readyReplicas"].as_u64().unwrap_or(0);
            (deployment["spec"]["replicas"] == count && ready == count).then_some(())
        })
        .await;
    }

    async fn leader(&self, not: &str) -> String {
        within(LONG, "a leader", async || {
            let mut all = self.kubelet.started("anteroom-controller").into_iter();
            Some(
                all.find(|pod| pod.name != not && pod.log.all().concat().contains("\"leading\""))?
                    .name,
            )
        })
        .await
    }

    async fn ask(&self, tokens: u32) -> reqwest::Response {
        let body = json!({"model": "llama-3.1-8b", "max_tokens": tokens, "ignore_eos": true});
        let request = direct().post(format!("{}{CHAT}", self.url));
        request.bearer_auth("sk-web").json(&merged(streamed(), body)).send().await.unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn a_surge_takes_it_to_the_gpus_that_exist_and_it_comes_back_from_zero() {
    let it = Installation::start().await;
    let (api, first_leader) = (&it.cluster.api, it.leader("").await);
    let flags = format!(
        "load --generate tiny --model llama-3.1-8b --rate 36 --duration 70s --json - \
         --ttft {TTFT} --inter-token {INTER_TOKEN} \
         --tenant web,key-env=WEB,share=1 --tenant jobs,key-env=JOBS,share=35 --url"
    );
    let mut command = anteroom(&flags.split_whitespace().collect::<Vec<_>>());
    let mut load = Process::start(command.arg(&it.url).env("WEB", "sk-web").env("JOBS", "sk-jobs"));

    eventually("it to scale", async || {
        (api.get(DEPLOYMENT).await["spec"]["replicas"] == 8).then_some(())
    })
    .await;
    // The leader writes the Event after it scales, so wait for that before killing it.
    eventually("its event", async || {
        it.cluster.kubectl("get events -n team-a", "").unwrap().contains("to 8: ").then_some(())
    })
    .await;
    it.kubelet.kill(&first_leader);
    it.has_ready(8).await;
    let second_leader = it.leader(&first_leader).await;
    let converged = eventually("the status", async || {
        Some(api.get(AUTOSCALER).await)
            .filter(|autoscaler| autoscaler["status"]["readyReplicas"] == 8)
    })
    .await;
    assert_eq!(condition(&converged, "Limited", "True"), Some("FreeGpus"), "{converged:#}");
    throughout(8, async || assert_eq!(api.get(AUTOSCALER).await, converged, "it was rewritten"))
        .await;
    assert!(!load.has_ended());
    assert_eq!([api.list(PODS).await.len(), it.kubelet.started("llama").len()], [8, 8]);
    let shown = it.cluster.kubectl("get ias,events -n team-a", "").unwrap();
    assert!(shown.contains("FreeGpus") && !shown.contains("FailedScheduling"), "{shown}");

    within(LONG, "the surge to end", async || load.has_ended().then_some(())).await;
    let report: Value =
        eventually("its report", async || load.stdout.all().concat().parse().ok()).await;
    let (web, jobs) = (&report["runs"][0]["tenants"][0], &report["runs"][0]["tenants"][1]);
    let count = |figure: &Value| figure.as_f64().unwrap_or(0.0);
    assert!(count(&web["met_objectives"]) >= 0.9 * count(&web["requests"]), "{web}");
    assert!(count(&jobs["refused"]["overloaded"]) > 0.2 * count(&jobs["requests"]), "{jobs}");
    assert_eq!(
        [&report["runs"][0]["failed"], &jobs["refused"]["no_backend"]],
        [&json!({}), &Value::Null]
    );

    // These streams outlast the scale-down to one replica, which must keep a pod that has one.
    let streams = join_all((0..3).map(|_| it.ask(700))).await;
    let streams = tokio::spawn(join_all(streams.into_iter().map(reqwest::Response::text)));
    it.has_ready(1).await;
    let kept = api
        .list(PODS)
        .await
        .into_iter()
        .find(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        .unwrap();
    assert!(
        kept["metadata"]["annotations"]["controller.kubernetes.io/pod-deletion-cost"].as_str()
            > Some("0")
    );
    assert!(!streams.is_finished());
    for text in streams.await.unwrap().into_iter().map(Result::unwrap) {
        assert!(
            text.ends_with(DONE)
                && text.matches("data: ").count() > 665
                && !text.contains("\"error\"")
        );
    }
    it.has_ready(0).await;
    eventually("the pods to go", async || api.list(PODS).await.is_empty().then_some(())).await;
    assert!(it.ask(5).await.text().await.unwrap().ends_with(DONE));
    assert_eq!(api.get(AUTOSCALER).await["status"]["decisions"][0]["reason"], "Waking");

    // With no controller and `failurePolicy: Fail`, only exempt namespaces can create GPU pods.
    it.kubelet.kill(&second_leader);
    let create = |namespace: &str| {
        let pod = gpu_pod(
            1,
            json!({"metadata": {"name": "p", "namespace": namespace, "labels": {"model-version": "1"}}}),
        );
        it.cluster.kubectl("create --dry-run=server -f -", pod)
    };
    assert!(create("team-a").unwrap_err().contains("failed calling webhook"));
    create("kube-system").unwrap();
    let plain = gpu_pod(0, json!({"metadata": {"name": "p"}}));
    it.cluster.kubectl("create -n team-a --dry-run=server -f -", plain).unwrap();
    it.cluster.kubectl(&format!("delete pod -n anteroom {first_leader}"), "").unwrap();
    eventually("a new controller", async || create("team-a").ok()).await;

    let logs = it.kubelet.started("anteroom").into_iter().flat_map(|pod| pod.log.all());
    let forbidden: Vec<_> = logs.filter(|line| line.to_lowercase().contains("forbidden")).collect();
    assert!(forbidden.is_empty(), "{forbidden:#?}");

    // Uninstalling releases what is held, though no controller is left to.
    let held = json!({"metadata": {"name": "held"}, "spec": {"schedulingGates": [{"name": "anteroom.dev/gpu"}, {"name": "other.dev/gate"}]}});
    let held = merged(gpu_pod(1, held), json!({"metadata": {"labels": {"model-version": "1"}}}));
    it.cluster.kubectl("create -n team-a -f -", held).unwrap();
    let mut uninstall = std::process::Command::new(rig("helm/bin/helm"));
    uninstall.args(["uninstall", "anteroom", "--namespace", "anteroom", "--timeout", "60s"]);
    it.cluster.run(uninstall, "").unwrap();
    assert_eq!(
        api.get(&format!("{PODS}/held")).await["spec"]["schedulingGates"],
        json!([{"name": "other.dev/gate"}])
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Kubernetes control plane: make e2e"]
async fn every_manifest_is_accepted_and_the_baseline_refuses_by_itself() {
    let cluster = Cluster::start().await;
    let _manager = cluster.controller_manager();
    // Of other projects' kinds, only the names are checked.
    let keda = ["ScaledObject", "TriggerAuthentication"]
        .map(|kind| definition("keda.sh", "v1alpha1", kind));
    let operator = ["ServiceMonitor", "PrometheusRule"]
        .map(|kind| definition("monitoring.coreos.com", "v1", kind));
    keda.iter().chain(&operator).for_each(|definition| cluster.apply(definition));
    cluster.apply(read("deploy/baseline.yaml"));
    cluster.kubectl("create namespace anteroom", "").unwrap();
    cluster
        .kubectl("label namespace anteroom pod-security.kubernetes.io/enforce=restricted", "")
        .unwrap();

    let everything = json!({
        "serviceMonitor": {"enabled": true}, "prometheusRule": {"enabled": true}, "grafanaDashboard": {"enabled": true},
        "gateway": {"replicas": 3, "env": [{"name": "OTEL_SERVICE_NAME", "value": "llm"}]}, "redis": {"url": "redis://redis:6379", "passwordSecret": "redis"},
        "store": {"urlSecret": "postgres"},
        "image": {"pullSecrets": ["registry"]}, "webhook": {"tenantIsolation": true},
        "autoscaler": {"extraTargets": [{"apiGroup": "example.com", "resource": "fleets"}], "tokenSecretNames": ["token"], "gatewayNetworks": ["10.0.0.0/8", "fd00::/8"]},
    });
    cluster.install(&everything);
    eventually("pods that meet the restricted standard", async || {
        (cluster.api.list("/api/v1/namespaces/anteroom/pods").await.len() == 5).then_some(())
    })
    .await;
    let default =
        cluster.kubectl("get gpupolicy,validatingwebhookconfiguration -o yaml", "").unwrap();
    assert!(
        default.contains("mode: Audit") && default.contains("failurePolicy: Ignore"),
        "{default}"
    );
    let monitor = cluster
        .api
        .get("/apis/monitoring.coreos.com/v1/namespaces/anteroom/servicemonitors/anteroom")
        .await;
    let token = json!({"name": "anteroom-admin", "key": "token"});
    assert_eq!(monitor["spec"]["endpoints"][0]["authorization"]["credentials"], token);
    let selector = monitor["spec"]["selector"]["matchLabels"].as_object().unwrap().iter();
    let selector: Vec<_> =
        selector.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())).collect();
    let scraped =
        cluster.kubectl(&format!("get service -n anteroom -l {}", selector.join(",")), "").unwrap();
    assert!(scraped.contains("gateway-admin") && scraped.contains("controller-admin"), "{scraped}");

    // A tool that only renders the chart gets the same text each time, and a Job that fills in the keys.
    let [rendered, again] = [(); 2].map(|()| finish(&mut helm("template"), "{}").unwrap());
    assert!(rendered == again && !rendered.contains("runAsUser") && !rendered.contains("0.0.0.0"));
    let job = objects(&rendered).into_iter().find(|one| one["kind"] == "Job").unwrap();
    let args = job["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap();
    let args: Vec<_> = args.iter().map(|arg| arg.as_str().unwrap()).collect();
    cluster.patch("secret anteroom-keys -n anteroom", json!({"data": null}));
    let secrets = async || cluster.api.list("/api/v1/namespaces/anteroom/secrets").await;
    let before = secrets().await;
    cluster.run(anteroom(&args), "").unwrap();
    let after = secrets().await;
    assert!(
        after[0]["data"]["token"].is_string()
            && after[0] == before[0]
            && after[1]["data"]["default"].is_string()
    );

    for is_wanted in [true, false] {
        let values = json!({"controller": {"enabled": false, "releasePods": is_wanted}});
        let rendered = finish(&mut helm("template"), values).unwrap();
        assert_eq!(rendered.contains(r#"["release-pods"]"#), is_wanted);
    }

    let volume = json!({"store": {"volume": {"enabled": true, "storageClassName": "fast"}}});
    let rendered = finish(&mut helm("template"), &volume).unwrap();
    assert!(
        ["type: Recreate", "claimName: anteroom-store", "anteroom.db"]
            .iter()
            .all(|it| rendered.contains(it))
    );
    let accepted = cluster.kubectl(
        "apply -n anteroom --dry-run=server -l app.kubernetes.io/component=store -f -",
        rendered,
    );
    assert!(accepted.unwrap().contains("persistentvolumeclaim/anteroom-store"));
    let several = merged(volume, json!({"gateway": {"replicas": 2}}));
    assert!(finish(&mut helm("template"), several).unwrap_err().contains("for one gateway"));
    let as_controller = |flags: &str| {
        let pod = gpu_pod(0, json!({"metadata": {"generateName": "p-"}}));
        let account = "system:serviceaccount:anteroom:anteroom-controller";
        cluster.kubectl(&format!("create -n kube-system --as {account} -f - {flags}"), pod)
    };
    eventually("the controller to be refused a real pod", async || {
        as_controller("").err().filter(|why| why.contains("only as a dry run"))
    })
    .await;
    as_controller("--dry-run=server").unwrap();
    let misspelt = finish(&mut helm("template"), json!({"gateway": {"replica": 3}}));
    assert!(misspelt.unwrap_err().contains("replica"));
    for entry in std::fs::read_dir(repository("deploy/examples")).unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        if objects(&text)[0]["kind"].is_string() {
            cluster.kubectl("apply --dry-run=server -f -", text).unwrap();
        } else {
            finish(&mut helm("template"), text).unwrap();
        }
    }

    let create = |gpus: u32, labels: Value, flags: &str| {
        let pod = gpu_pod(gpus, json!({"metadata": {"generateName": "p-", "labels": labels}}));
        cluster.kubectl(&format!("create -n team-a {flags} -f -"), pod)
    };
    let labelled = || json!({"model-version": "1"});
    let is_refused = async |gpus: u32, labels: Value, why: &str| {
        eventually(why, async || {
            create(gpus, labels.clone(), "--dry-run=server").err().filter(|said| said.contains(why))
        })
        .await
    };
    is_refused(1, json!({}), "needs the label model-version").await;
    is_refused(3, labelled(), "it asks for 3 GPUs").await;
    for _ in 0..2 {
        eventually("a pod within the quota", async || create(2, labelled(), "").ok()).await;
    }
    is_refused(1, labelled(), "exceeded quota: gpus").await;
}
