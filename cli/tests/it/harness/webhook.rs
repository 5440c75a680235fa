//! Controllers behind a real API server and scheduler.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::net::{TcpListener, TcpStream};

use super::*;

pub struct Webhook {
    pub cluster: Cluster,
    pub controllers: Vec<Process>,
    /// The URL of each controller's admin port.
    pub admins: Vec<String>,
    /// The address at which each takes reviews.
    addresses: Arc<Mutex<Vec<String>>>,
    _scheduler: Process,
    pods: AtomicUsize,
}

/// A pod with one container that asks for so many whole GPUs.
pub fn gpu_pod(gpus: u32, patch: Value) -> Value {
    let container = json!({"name": "engine", "image": "vllm:v1", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
    merged(
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container], "terminationGracePeriodSeconds": 0}}),
        patch,
    )
}

/// A Deployment `x` of that pod.
pub fn deployment(pod: Value) -> Value {
    let labels =
        merged(json!({"app": "x"}), pod["metadata"].get("labels").cloned().unwrap_or(json!({})));
    let spec = json!({"selector": {"matchLabels": {"app": "x"}}, "template": {"metadata": {"labels": labels}, "spec": pod["spec"]}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "x"}, "spec": spec})
}

/// A pod that a Job of this name controls. No such Job exists, so the pod is not replaced.
pub fn owned(job: &str, pod: Value) -> Value {
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": true});
    merged(pod, json!({"metadata": {"ownerReferences": [owner]}}))
}

pub fn is_held(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"].to_string().contains("anteroom.dev/gpu")
}

pub fn controller(kubeconfig: &std::path::Path, flags: &[&str]) -> Process {
    let mut command = anteroom(&["controller", "--namespace", "anteroom"]);
    command.args(["--webhook-listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]);
    Process::start(command.args(flags).env("KUBECONFIG", kubeconfig))
}

/// Stands in for the Service: each connection goes to the next replica that takes it.
pub async fn balance(listener: TcpListener, replicas: impl Fn() -> Vec<String>) {
    for turn in 0.. {
        let (mut client, _) = listener.accept().await.unwrap();
        let replicas = replicas();
        for replica in
            replicas.iter().cycle().skip(turn % replicas.len().max(1)).take(replicas.len())
        {
            if let Ok(mut server) = TcpStream::connect(replica).await {
                [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
                break;
            }
        }
    }
}

async fn admin_get(admin: &str, path: &str) -> reqwest::Response {
    direct().get(format!("{admin}{path}")).bearer_auth("sesame").send().await.unwrap()
}

pub fn node_in<'a>(inventory: &'a Value, name: &str) -> Option<&'a Value> {
    inventory["nodes"].as_array()?.iter().find(|node| node["name"] == name)
}

impl Webhook {
    /// Needs a runtime with worker threads, since kubectl is waited for on the test's own.
    pub async fn start(replicas: usize, flags: &[&str]) -> Self {
        let cluster = Cluster::start().await;
        cluster.apply(finish(&mut anteroom(&["crds"]), "").unwrap());
        cluster.kubectl("wait --for condition=established crd --all", "").unwrap();
        for name in ["anteroom", "a", "b"] {
            cluster.kubectl(&format!("create namespace {name}"), "").unwrap();
        }
        for class in ["low --value -1", "high --value 100"] {
            cluster.kubectl(&format!("create priorityclass {class}"), "").unwrap();
        }
        let service = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let rendered =
            finish(helm("template").args(["--show-only", "templates/webhooks.yaml"]), "{}")
                .unwrap();
        for mut object in objects(&rendered) {
            for hook in object["webhooks"].as_array_mut().unwrap() {
                let path = hook["clientConfig"]["service"]["path"].as_str().unwrap();
                let url = format!("https://{}{path}", service.local_addr().unwrap());
                (hook["clientConfig"], hook["failurePolicy"]) =
                    (json!({"url": url}), json!("Fail"));
            }
            cluster.apply(object);
        }
        let (addresses, kubeconfig) =
            (Arc::<Mutex<Vec<String>>>::default(), cluster.kubeconfig.clone());
        let known = addresses.clone();
        tokio::spawn(balance(service, move || known.lock().unwrap().clone()));
        let (controllers, admins, _scheduler) = (Vec::new(), Vec::new(), cluster.scheduler());
        let mut this = Self { cluster, controllers, admins, addresses, _scheduler, pods: 0.into() };
        for _ in 0..replicas {
            this.add_controller(&kubeconfig, flags).await;
        }
        eventually("the webhook to be trusted", async || {
            this.dry_run("a", gpu_pod(0, json!({}))).await.ok()
        })
        .await;
        this
    }

    pub async fn add_controller(&mut self, kubeconfig: &std::path::Path, flags: &[&str]) {
        let process = controller(kubeconfig, flags);
        let ready = process.ready().await;
        self.addresses.lock().unwrap().push(ready["listen"].as_str().unwrap().to_owned());
        self.admins.push(format!("http://{}", ready["admin"].as_str().unwrap()));
        self.controllers.push(process);
    }

    /// Kills the controller that was started first, which is the leader.
    pub fn kill_leader(&mut self) {
        assert!(self.controllers[0].stderr.all().concat().contains("\"leading\""));
        drop((
            self.controllers.remove(0),
            self.admins.remove(0),
            self.addresses.lock().unwrap().remove(0),
        ));
    }

    /// Applies the policy `p`, and returns the message in its status.
    pub async fn policy(&self, spec: Value) -> String {
        self.named_policy("p", merged(json!({"mode": "Enforce"}), spec)).await
    }

    pub async fn named_policy(&self, name: &str, spec: Value) -> String {
        let all = "/apis/anteroom.dev/v1alpha1/gpupolicies";
        let (path, api) = (format!("{all}/{name}"), &self.cluster.api);
        let mut policy = json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": name}, "spec": spec});
        eventually("the policy to be stored", async || {
            let version = api.get(&path).await["metadata"]["resourceVersion"].take();
            let (method, path) =
                if version.is_null() { ("POST", all) } else { ("PUT", path.as_str()) };
            policy["metadata"]["resourceVersion"] = version;
            let reply = api.call(method, path, &policy).await;
            assert!(reply["kind"] == "GpuPolicy" || reply["code"] == 409, "{reply}");
            reply.get("spec").map(drop)
        })
        .await;
        eventually("the policy to be read", async || {
            let policy = api.get(&path).await;
            let condition = &policy["status"]["conditions"][0];
            (condition["observedGeneration"] == policy["metadata"]["generation"])
                .then(|| condition["message"].as_str().unwrap().to_owned())
        })
        .await
    }

    /// From the API server, or from a controller's admin port.
    pub async fn get(&self, path: &str) -> Value {
        match path.starts_with("/api") {
            true => self.cluster.api.get(path).await,
            false => self.admin(path).await.json().await.unwrap(),
        }
    }

    pub async fn admin(&self, path: &str) -> reqwest::Response {
        admin_get(&self.admins[0], path).await
    }

    /// Waits until every controller's `/inventory` passes `check`.
    pub async fn inventory_shows(&self, what: &str, check: impl Fn(&Value) -> bool) {
        for admin in &self.admins {
            let read = async || admin_get(admin, "/inventory").await.json().await.unwrap();
            eventually(what, async || check(&read().await).then_some(())).await;
        }
    }

    /// Creates a node with GPUs, and waits for the controllers to see it.
    pub async fn node(&self, name: &str, labels: Value, resources: Value) {
        self.cluster.node(name, labels, resources);
        self.inventory_shows("the node", |all| node_in(all, name).is_some()).await;
    }

    async fn post(&self, namespace: &str, pod: Value, query: &str) -> Result<Value, String> {
        let pod = merged(
            json!({"metadata": {"name": format!("pod-{}", self.pods.fetch_add(1, SeqCst))}}),
            pod,
        );
        let path = format!("/api/v1/namespaces/{namespace}/pods{query}");
        let reply = self.cluster.api.call("POST", &path, &pod).await;
        if reply["kind"] == "Pod" { Ok(reply) } else { Err(reply["message"].to_string()) }
    }

    /// The pod as it was stored, or why it was refused.
    pub async fn create(&self, namespace: &str, pod: Value) -> Result<Value, String> {
        self.post(namespace, pod, "").await
    }

    /// The same as `create`, as a dry run.
    pub async fn dry_run(&self, namespace: &str, pod: Value) -> Result<Value, String> {
        self.post(namespace, pod, "?dryRun=All").await
    }

    pub async fn refuses(&self, rule: &str, namespace: &str, pod: Value) -> String {
        let why = self.create(namespace, pod).await.expect_err(rule);
        assert!(why.contains(&format!("- {rule}: ")) && why.matches("\\n- ").count() == 1, "{why}");
        why
    }

    /// Creates a pod, and returns it once it is bound and the controllers count it on its node.
    pub async fn bound(&self, namespace: &str, pod: Value) -> Value {
        let name = self.create(namespace, pod).await.unwrap()["metadata"]["name"].take();
        let path = format!("/api/v1/namespaces/{namespace}/pods/{}", name.as_str().unwrap());
        let read =
            async || Some(self.get(&path).await).filter(|pod| pod["spec"]["nodeName"].is_string());
        let pod = eventually("the pod to be bound", read).await;
        let node = pod["spec"]["nodeName"].as_str().unwrap();
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName={node}");
        let pods = self.cluster.api.list(&path).await;
        let is_counted = |resource: &Value| {
            let limits =
                pods.iter().map(|pod| &pod["spec"]["containers"][0]["resources"]["limits"]);
            let units = limits.filter_map(|all| all[resource["name"].as_str()?].as_str());
            resource["used"] == units.map(|units| units.parse::<f64>().unwrap()).sum::<f64>()
        };
        self.inventory_shows("the pod", |all| {
            node_in(all, node)
                .is_none_or(|node| node["resources"].as_array().unwrap().iter().all(is_counted))
        })
        .await;
        pod
    }

    pub async fn lands_on(&self, namespace: &str, pod: Value) -> Value {
        self.bound(namespace, pod).await["spec"]["nodeName"].take()
    }

    /// Creates a node, a denial that quotes `label`, and an autoscaler at its quota. The result
    /// keeps the autoscaler's signals and the controller manager running.
    pub async fn make_busy(&self, label: &str) -> (Process, FakeSignals) {
        let (manager, signals) =
            (self.cluster.controller_manager(), FakeSignals::start(Some(50.0)).await);
        let product =
            json!({"nvidia.com/gpu.product": "NVIDIA-H100", "nvidia.com/gpu.memory": "81559"});
        self.node("n", product, json!({"nvidia.com/gpu": 8})).await;
        let llama = json!({"parameters": 8, "layers": 32, "hiddenSize": 4096, "heads": 32, "contextLength": 8192});
        let policy = json!({
            "maxGpusPerPod": 2, "requiredLabels": [{"key": "team", "allowed": ["x", label]}], "models": {"llama": llama},
            "namespaces": {"a": {"gpuQuota": 3, "monthlyBudget": 5000}}, "budget": {"pricePerGpuHour": 100},
        });
        self.policy(policy).await;
        self.create("b", gpu_pod(4, json!({"metadata": {"labels": {"model": "llama"}}})))
            .await
            .unwrap_err();
        let pod = gpu_pod(1, json!({"metadata": {"labels": {"team": "x"}}}));
        self.cluster.apply(merged(deployment(pod), json!({"metadata": {"namespace": "a"}})));
        self.cluster.apply(signals.autoscaler("a", json!({})));
        (manager, signals)
    }

    /// The writes to these resources that the API server has served, by its own metrics.
    pub fn writes(&self, resources: &[&str]) -> f64 {
        let metrics = self.cluster.kubectl("get --raw /metrics", "").unwrap();
        let counted = metrics.lines().filter(|line| {
            line.starts_with("apiserver_request_total{")
                && resources.iter().any(|name| line.contains(&format!(",resource=\"{name}\"")))
                && !["GET", "LIST", "WATCH"]
                    .iter()
                    .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
        });
        counted.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub async fn delete_pods(&self) {
        self.cluster
            .kubectl("delete pods --all --all-namespaces --force --wait=false", "")
            .unwrap();
        self.inventory_shows("no pods", |all| all["heldByNamespace"] == json!({})).await;
    }
}
