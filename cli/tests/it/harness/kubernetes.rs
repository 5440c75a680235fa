//! A real control plane with no kubelet: etcd and the API server.

use std::path::PathBuf;
use std::process::Command;

use super::*;

pub struct Cluster {
    pub api_server: Process,
    api_command: Command,
    _etcd: Process,
    pub api: Api,
    pub kubeconfig: PathBuf,
    folder: tempfile::TempDir,
}

fn program(name: &str, flags: &str) -> Command {
    let mut command = Command::new(rig("kubernetes/bin").join(name));
    command.args(flags.split_whitespace());
    command
}

/// helm on the chart, with values from standard input.
pub fn helm(verb: &str) -> Command {
    let mut command = Command::new(rig("helm/bin/helm"));
    command.args([verb, "anteroom"]).arg(repository("deploy/chart"));
    command.args(["--namespace", "anteroom", "--values", "-"]);
    command
}

/// The API server, as its administrator.
#[derive(Clone)]
pub struct Api {
    url: String,
    authority: String,
    http: reqwest::Client,
}

impl Api {
    pub fn kubeconfig(&self, token: &str) -> String {
        let access = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": self.authority}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        access.to_string()
    }

    pub async fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
        let request = request.bearer_auth("sesame").header("content-type", kind).json(body);
        request.send().await.unwrap().json().await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, &json!({})).await
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path).await["items"].take()).unwrap()
    }
}

/// Checks again and again that something stays true, where the right behaviour is to do nothing.
pub async fn throughout(seconds: u64, mut check: impl AsyncFnMut()) {
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end {
        check().await;
        pause(200).await;
    }
}

/// A CustomResourceDefinition that checks none of its fields.
pub fn definition(group: &str, version: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// The reason of an object's condition, if it has this status.
pub fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a str> {
    let mut all = object["status"]["conditions"].as_array()?.iter();
    all.find(|condition| condition["type"] == kind && condition["status"] == status)?["reason"]
        .as_str()
}

impl Cluster {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (at, (cert, key)) = (folder.path().display(), certificate(folder.path()));
        let [store, peer, api] = [(); 3].map(|()| free_address());
        let etcd = format!(
            "--data-dir {at}/etcd --unsafe-no-fsync --listen-client-urls http://{store} --advertise-client-urls http://{store} \
             --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} --initial-cluster default=http://{peer}"
        );
        std::fs::write(folder.path().join("tokens"), "sesame,admin,admin,system:masters\n")
            .unwrap();
        let (cert, key, port) = (cert.display(), key.display(), api.rsplit(':').next().unwrap());
        let mut api_command = program(
            "kube-apiserver",
            &format!(
                "--etcd-servers http://{store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} \
             --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --tls-cert-file {cert} --tls-private-key-file {key} \
             --token-auth-file {at}/tokens --authorization-mode RBAC --service-account-issuer https://{api} \
             --service-account-key-file {cert} --service-account-signing-key-file {key} \
             --enable-admission-plugins ExtendedResourceToleration --disable-admission-plugins ServiceAccount,TaintNodesByCondition"
            ),
        );
        let kubeconfig = folder.path().join("kubeconfig");
        let http = trusting(&folder.path().join("cert.pem")).build().unwrap();
        let api = Api { url: format!("https://{api}"), authority: cert.to_string(), http };
        std::fs::write(&kubeconfig, api.kubeconfig("sesame")).unwrap();
        let _etcd = Process::start(&mut program("etcd", &etcd));
        let api_server = Process::start(&mut api_command);
        let cluster = Self { api, _etcd, api_server, api_command, kubeconfig, folder };
        cluster.ready().await;
        cluster
    }

    pub fn scheduler(&self) -> Process {
        let flags = "--secure-port 0 --leader-elect=false --kubeconfig";
        Process::start(program("kube-scheduler", flags).arg(&self.kubeconfig))
    }

    /// Makes the pods of Deployments and Jobs.
    pub fn controller_manager(&self) -> Process {
        let flags = "--secure-port 0 --leader-elect=false --controllers deployment,replicaset,resourcequota,job --kube-api-qps 100 --kube-api-burst 200 --kubeconfig";
        Process::start(program("kube-controller-manager", flags).arg(&self.kubeconfig))
    }

    /// Makes pods' claims from their templates, and runs HPAs once a second.
    pub fn claim_and_hpa_manager(&self) -> Process {
        let flags = "--secure-port 0 --leader-elect=false --controllers resourceclaim-controller,horizontalpodautoscaling \
            --horizontal-pod-autoscaler-sync-period 1s --kubeconfig";
        Process::start(program("kube-controller-manager", flags).arg(&self.kubeconfig))
    }

    async fn ready(&self) {
        eventually("the API server", async || {
            self.kubectl("get --raw /readyz", "")
                .and(self.kubectl("get namespace default", ""))
                .ok()
        })
        .await;
    }

    pub async fn restart_api_server(&mut self) {
        self.api_server.exit().await;
        self.api_server = Process::start(&mut self.api_command);
        self.ready().await;
    }

    /// All that it printed, as an error if it failed.
    pub fn kubectl(&self, words: &str, input: impl ToString) -> Result<String, String> {
        self.run(program("kubectl", words), input)
    }

    pub fn run(&self, mut command: Command, input: impl ToString) -> Result<String, String> {
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.folder.path());
        finish(&mut command, input)
    }

    pub fn apply(&self, objects: impl ToString) {
        self.kubectl("apply -f -", objects).unwrap();
    }

    pub fn patch(&self, object: &str, patch: Value) {
        self.kubectl(&format!("patch {object} --type merge --patch-file /dev/stdin"), patch)
            .unwrap();
    }

    /// Installs the chart as `anteroom`, with these values.
    pub fn install(&self, values: &Value) {
        self.run(helm("install"), values).unwrap();
    }

    pub fn node(&self, name: &str, labels: Value, resources: Value) {
        let labels = merged(json!({"kubernetes.io/hostname": name}), labels);
        let resources = merged(json!({"cpu": "64", "memory": "1Ti", "pods": "500"}), resources);
        let status = json!({"capacity": resources, "allocatable": resources});
        self.kubectl("create -f -", json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})).unwrap();
    }

    /// Sets a status, as a kubelet or a controller would.
    pub fn set_status(&self, object: &str, status: Value) {
        self.patch(&format!("{object} --subresource status"), json!({"status": status}));
    }
}
