//! One case's part of a control plane that many share: a namespace, and nodes that only it uses.

use std::time::Duration;

use crate::harness::*;

/// Many cases run at once.
const PATIENCE: Duration = Duration::from_secs(180);
pub const GPU: &str = "nvidia.com/gpu";

#[derive(Clone)]
pub struct Site<'a> {
    pub webhook: &'a Webhook,
    pub namespace: &'a str,
    /// The value of the label `site` on its nodes.
    nodes: &'a str,
}

/// The path of all objects of this one's kind.
fn collection(object: &Value) -> String {
    let (version, kind) =
        (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}"));
    let (root, suffix) = (
        if version == "v1" { "api" } else { "apis" },
        if kind.ends_with('s') { "es" } else { "s" },
    );
    format!("/{root}/{version}{}/{}{suffix}", scope.unwrap_or_default(), kind.to_lowercase())
}

pub fn object(version: &str, kind: &str, name: &str, fields: Value) -> Value {
    merged(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}), fields)
}

impl<'a> Site<'a> {
    pub async fn new(webhook: &'a Webhook, namespace: &'a str) -> Self {
        let site = Self { webhook, namespace, nodes: namespace };
        site.create_global(object("v1", "Namespace", namespace, json!({}))).await;
        site
    }

    /// Another namespace on the same nodes.
    pub async fn neighbour(&self, namespace: &'a str) -> Self {
        Self { nodes: self.nodes, ..Self::new(self.webhook, namespace).await }
    }

    pub fn api(&self) -> &Api {
        &self.webhook.cluster.api
    }

    /// It tries again, since the object's kind may be new.
    pub async fn create_global(&self, object: Value) {
        let request = async || self.api().call("POST", &collection(&object), &object).await;
        let what = format!("{object} to be created");
        within(PATIENCE, &what, async || (request().await["kind"] == object["kind"]).then_some(()))
            .await;
    }

    pub async fn create(&self, object: Value) {
        self.create_global(merged(object, json!({"metadata": {"namespace": self.namespace}})))
            .await;
    }

    pub async fn node(&self, number: u32, gpus: u32, patch: Value) -> String {
        let name = format!("{}-{number}", self.nodes);
        let amounts = json!({"cpu": "64", "memory": "1Ti", "pods": "500", GPU: gpus});
        let node = json!({"metadata": {"labels": {"site": self.nodes}}, "status": {"capacity": amounts, "allocatable": amounts}});
        self.create_global(object("v1", "Node", &name, merged(node, patch))).await;
        name
    }

    /// The spec of a pod for its nodes.
    pub fn pod_spec(&self, gpus: u32, patch: Value) -> Value {
        merged(
            gpu_pod(gpus, json!({"spec": {"nodeSelector": {"site": self.nodes}}}))["spec"].take(),
            patch,
        )
    }

    pub async fn deploy(&self, name: &str, replicas: u32, pod_spec: Value) {
        let labels = json!({"app": name});
        let template = json!({"metadata": {"labels": labels}, "spec": pod_spec});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        self.create(object("apps/v1", "Deployment", name, json!({"spec": spec}))).await;
    }

    /// Creates an autoscaler for the target of this name, with this demand in replicas.
    pub async fn autoscale(&self, name: &str, demand: f64, patch: Value) -> FakeSignals {
        let signals = FakeSignals::start(Some(demand)).await;
        let autoscaler =
            signals.autoscaler(self.namespace, merged(json!({"targetRef": {"name": name}}), patch));
        self.create(merged(autoscaler, json!({"metadata": {"name": name}}))).await;
        signals
    }

    /// A Deployment at zero, of pods with one GPU, and its autoscaler.
    pub async fn model(&self, name: &str, pod: Value, demand: f64, patch: Value) -> FakeSignals {
        self.deploy(name, 0, self.pod_spec(1, pod)).await;
        self.autoscale(name, demand, patch).await
    }

    pub async fn resource_quota(&self, spec: Value) {
        self.create(object("v1", "ResourceQuota", "q", json!({"spec": spec}))).await;
    }

    pub async fn autoscaler(&self, name: &str) -> Value {
        let path = format!(
            "/apis/anteroom.dev/v1alpha1/namespaces/{}/inferenceautoscalers/{name}",
            self.namespace
        );
        self.api().get(&path).await
    }

    /// The status, once it has this many replicas and a limit of this reason.
    pub async fn stops_at(&self, name: &str, replicas: u32, reason: &str) -> Value {
        let is_there = |it: &Value| {
            it["status"]["replicas"] == replicas && condition(it, "Limited", "True") == Some(reason)
        };
        self.waits_until(name, &format!("{replicas} by {reason}"), is_there).await
    }

    pub async fn waits_until(
        &self,
        name: &str,
        what: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Value {
        let began = std::time::Instant::now();
        loop {
            let mut found = self.autoscaler(name).await;
            if check(&found) {
                return found["status"].take();
            }
            assert!(
                began.elapsed() < PATIENCE,
                "{}/{name} did not come to {what}: {:#}",
                self.namespace,
                found["status"]
            );
            pause(400).await;
        }
    }

    pub async fn pods(&self, name: &str) -> Vec<Value> {
        self.api()
            .list(&format!("/api/v1/namespaces/{}/pods?labelSelector=app={name}", self.namespace))
            .await
    }

    /// Waits until the target has exactly so many pods with a node, and so many without.
    pub async fn has_pods(&self, name: &str, bound: usize, unbound: usize) -> Vec<Value> {
        let what = format!(
            "{}/{name} to have {bound} pods with a node and {unbound} without",
            self.namespace
        );
        within(PATIENCE, &what, async || {
            pause(200).await;
            let pods = self.pods(name).await;
            let with_node = pods.iter().filter(|pod| pod["spec"]["nodeName"].is_string()).count();
            ((with_node, pods.len()) == (bound, bound + unbound)).then_some(pods)
        })
        .await
    }

    /// Checks that the autoscaler leaves the count as it is.
    pub async fn stays_at(&self, name: &str, replicas: u32, seconds: u64) {
        throughout(seconds, async || {
            let status = self.autoscaler(name).await["status"].take();
            assert_eq!(status["replicas"], replicas, "{}/{name}: {status:#}", self.namespace);
            pause(300).await;
        })
        .await;
    }

    pub fn pod_path(&self, pod: &Value) -> String {
        format!(
            "/api/v1/namespaces/{}/pods/{}",
            self.namespace,
            pod["metadata"]["name"].as_str().unwrap()
        )
    }

    pub async fn has_event(&self, reason: &str) -> bool {
        let path =
            format!("/api/v1/namespaces/{}/events?fieldSelector=reason={reason}", self.namespace);
        !self.api().list(&path).await.is_empty()
    }
}

/// Reports a pod ready, as its kubelet would.
pub async fn make_ready(api: &Api, path: &str) {
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    api.call("PATCH", &format!("{path}/status"), &json!({"status": status})).await;
}
