//! A real control plane with no kubelet: etcd and the API server.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::*;

pub struct Cluster {
    pub api_server: Process,
    api_command: Command,
    _etcd: Process,
    pub url: String,
    pub kubeconfig: PathBuf,
    folder: tempfile::TempDir,
}

fn program(name: &str, flags: &str) -> Command {
    let mut command = Command::new(rig("kubernetes/bin").join(name));
    command.args(flags.split_whitespace());
    command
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
             --disable-admission-plugins ServiceAccount,TaintNodesByCondition"
            ),
        );
        let kubeconfig = folder.path().join("kubeconfig");
        let access = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{api}"), "certificate-authority": cert.to_string()}}],
            "users": [{"name": "test", "user": {"token": "sesame"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        std::fs::write(&kubeconfig, access.to_string()).unwrap();
        let _etcd = Process::start(&mut program("etcd", &etcd));
        let cluster = Self {
            url: format!("https://{api}"),
            _etcd,
            api_server: Process::start(&mut api_command),
            api_command,
            kubeconfig,
            folder,
        };
        cluster.ready().await;
        cluster
    }

    pub fn scheduler(&self) -> Process {
        Process::start(
            program("kube-scheduler", "--secure-port 0 --leader-elect=false --kubeconfig")
                .arg(&self.kubeconfig),
        )
    }

    pub fn http(&self) -> reqwest::Client {
        trusting(&self.folder.path().join("cert.pem")).build().unwrap()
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
        let mut command = program("kubectl", words);
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.folder.path());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() { Ok(printed) } else { Err(printed) }
    }

    /// Does the kubelet's part.
    pub fn set_status(&self, object: &str, status: Value) {
        self.kubectl(
            &format!("patch {object} --subresource status --type merge --patch-file /dev/stdin"),
            json!({"status": status}),
        )
        .unwrap();
    }
}
