//! A stand-in for the kubelet. Each bound pod becomes a process with a loopback address of its
//! own: the chart's pods with their own arguments, files and service account, and any other
//! as `anteroom mock`.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::task::JoinHandle;

use super::*;

/// How long a model takes to load.
const LOADING: Duration = Duration::from_secs(3);

pub struct Kubelet {
    /// By pod name, including pods that have ended.
    pods: Arc<Mutex<BTreeMap<String, Running>>>,
    task: JoinHandle<()>,
}

struct Running {
    process: Process,
    address: String,
    began: Instant,
    is_ready: Option<bool>,
    deleted: Option<Instant>,
    is_signalled: bool,
    _files: tempfile::TempDir,
}

/// What a process logged when it began to listen.
fn ready_line(log: &Lines) -> Option<Value> {
    log.all()
        .iter()
        .find(|line| line.contains(r#""message":"ready""#))
        .map(|line| line.parse().unwrap())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn project(api: &Api, base: &str, source: &Value, folder: &Path, address: &str) {
    let (kind, source) = source.as_object().unwrap().iter().next().unwrap();
    let object =
        api.get(&format!("{base}/{}s/{}", kind.to_lowercase(), text(&source["name"]))).await;
    for (key, value) in object["data"].as_object().unwrap() {
        let content = match kind.as_str() {
            "secret" => BASE64_STANDARD.decode(text(value)).unwrap(),
            _ => text(value).replace("[::]", address).into(),
        };
        let item = items(&source["items"]).find(|item| item["key"] == *key);
        let file = folder.join(item.map_or(key.as_str(), |item| text(&item["path"])));
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, content).unwrap();
    }
}

async fn start(api: &Api, pod: &Value, address: String, engine: &str) -> Running {
    let (files, container) = (tempfile::tempdir().unwrap(), &pod["spec"]["containers"][0]);
    let mut command = anteroom(&[]);
    if text(&container["image"]).starts_with("anteroom:") {
        let base = format!("/api/v1/namespaces/{}", text(&pod["metadata"]["namespace"]));
        for source in items(&pod["spec"]["volumes"][0]["projected"]["sources"]) {
            project(api, &base, source, files.path(), &address).await;
        }
        let path =
            format!("{base}/serviceaccounts/{}/token", text(&pod["spec"]["serviceAccountName"]));
        let token = api.call("POST", &path, &json!({"spec": {}})).await;
        let kubeconfig = files.path().join("kubeconfig");
        std::fs::write(&kubeconfig, api.kubeconfig(text(&token["status"]["token"]))).unwrap();
        let mount = container["volumeMounts"][0]["mountPath"].as_str().unwrap_or("/etc/anteroom");
        let local = |arg: &Value| match text(arg) {
            // A certificate names the address that is listened on, and replicas share one.
            arg if arg.starts_with("--webhook-listen=") => {
                "--webhook-listen=127.0.0.1:0".to_owned()
            }
            arg => arg.replace("[::]", &address).replace(mount, files.path().to_str().unwrap()),
        };
        command.args(items(&container["args"]).map(local)).env("KUBECONFIG", kubeconfig);
    } else {
        let listen = format!("{address}:{}", container["ports"][0]["containerPort"]);
        command.args(["mock", "--listen", &listen]).args(engine.split(' '));
    }
    let (process, began) = (Process::start(&mut command), Instant::now());
    Running {
        process,
        address,
        began,
        is_ready: None,
        deleted: None,
        is_signalled: false,
        _files: files,
    }
}

impl Running {
    /// The URL of its readiness probe; `None` while it is loading or once it has ended.
    fn probe(&mut self, pod: &Value) -> Option<String> {
        let container = &pod["spec"]["containers"][0];
        let probe = &container["readinessProbe"]["httpGet"];
        let port = items(&container["ports"]).find(|port| port["name"] == probe["port"])?;
        let is_up = self.began.elapsed() > LOADING && !self.process.has_ended();
        ready_line(&self.process.stderr).filter(|_| is_up)?;
        Some(format!("http://{}:{}{}", self.address, port["containerPort"], text(&probe["path"])))
    }

    /// Takes the next step of a deletion. Returns whether it has ended.
    fn stop(&mut self, pod: &Value) -> bool {
        let sleep = &pod["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"];
        let since = self.deleted.get_or_insert_with(Instant::now).elapsed().as_secs();
        let has_ended = self.process.has_ended();
        if !has_ended && !self.is_signalled && since >= sleep.as_u64().unwrap_or(0) {
            self.process.signal("TERM");
            self.is_signalled = true;
        }
        has_ended || Some(since) >= pod["metadata"]["deletionGracePeriodSeconds"].as_u64()
    }
}

async fn run(api: Api, pods: Arc<Mutex<BTreeMap<String, Running>>>, engine: String) {
    let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
    loop {
        pause(300).await;
        for pod in api.list("/api/v1/pods?fieldSelector=spec.nodeName!=").await {
            let (name, namespace) =
                (text(&pod["metadata"]["name"]), text(&pod["metadata"]["namespace"]));
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
            if !pods.lock().unwrap().contains_key(name) {
                let address = format!("127.0.1.{}", pods.lock().unwrap().len() + 1);
                let running = start(&api, &pod, address, &engine).await;
                pods.lock().unwrap().insert(name.to_owned(), running);
            }
            if pod["metadata"]["deletionTimestamp"].is_string() {
                if pods.lock().unwrap().get_mut(name).unwrap().stop(&pod) {
                    api.call("DELETE", &path, &json!({"gracePeriodSeconds": 0})).await;
                }
                continue;
            }
            let exit = pods.lock().unwrap().get_mut(name).unwrap().process.status();
            if let Some(exit) = exit.filter(|_| pod["spec"]["restartPolicy"] == "Never") {
                let status = json!({"phase": if exit.success() { "Succeeded" } else { "Failed" }});
                api.call("PATCH", &format!("{path}/status"), &json!({"status": status})).await;
                continue;
            }
            let probe = pods.lock().unwrap().get_mut(name).unwrap().probe(&pod);
            let is_ready = match probe {
                Some(url) => http.get(url).send().await.is_ok_and(|reply| reply.status() == 200),
                None => false,
            };
            let changed = pods.lock().unwrap().get_mut(name).and_then(|own| {
                (own.is_ready.replace(is_ready) != Some(is_ready)).then(|| own.address.clone())
            });
            if let Some(ip) = changed {
                let ready =
                    json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
                let status = json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": [ready]});
                api.call("PATCH", &format!("{path}/status"), &json!({"status": status})).await;
            }
        }
    }
}

/// A pod's process, seen from outside.
pub struct Started {
    pub name: String,
    pub address: String,
    pub log: Lines,
}

impl Kubelet {
    /// `engine` has the flags of each mock.
    pub fn start(cluster: &Cluster, engine: &str) -> Self {
        let pods = Arc::<Mutex<_>>::default();
        Self { task: tokio::spawn(run(cluster.api.clone(), pods.clone(), engine.to_owned())), pods }
    }

    /// Every pod that it has started whose name has this prefix.
    pub fn started(&self, prefix: &str) -> Vec<Started> {
        let pods = self.pods.lock().unwrap();
        let own = pods.iter().filter(|(name, _)| name.starts_with(prefix));
        own.map(|(name, own)| Started {
            name: name.clone(),
            address: own.address.clone(),
            log: own.process.stderr.clone(),
        })
        .collect()
    }

    /// Kills a pod's process, which is not restarted.
    pub fn kill(&self, name: &str) {
        self.pods.lock().unwrap()[name].process.signal("KILL");
    }

    /// Gives the addresses at which the chart's controllers take reviews.
    pub fn webhooks(&self) -> impl Fn() -> Vec<String> + use<> {
        let pods = Arc::downgrade(&self.pods);
        move || {
            let Some(pods) = pods.upgrade() else { return Vec::new() };
            let pods = pods.lock().unwrap();
            let own = pods.iter().filter(|(name, _)| name.contains("controller"));
            own.filter_map(|(_, own)| {
                Some(text(&ready_line(&own.process.stderr)?["listen"]).to_owned())
            })
            .collect()
        }
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.task.abort();
        self.pods.lock().unwrap_or_else(std::sync::PoisonError::into_inner).clear();
    }
}
