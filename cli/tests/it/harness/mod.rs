//! Starting processes, and waiting for things to come true.

mod backend;
mod browser;
mod database;
mod gateway;
mod jobs;
mod kubelet;
mod kubernetes;
mod redis;
mod signals;
mod tls;
mod webhook;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use backend::*;
pub use browser::*;
pub use database::*;
pub use gateway::*;
pub use jobs::*;
pub use kubelet::*;
pub use kubernetes::*;
pub use redis::*;
pub use serde_json::{Value, json};
pub use signals::*;
pub use tls::*;
pub use webhook::*;

/// How long anything that should happen may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub async fn pause(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    within(PATIENCE, what, check).await
}

pub async fn within<T>(
    patience: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(start.elapsed() < patience, "gave up waiting for {what}");
        pause((start.elapsed().as_millis() as u64 / 20).clamp(10, 200)).await;
    }
}

/// The binary under test: the one that `ANTEROOM_BINARY` names, or else cargo's.
pub fn binary() -> String {
    std::env::var("ANTEROOM_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_anteroom").to_owned())
}

pub fn anteroom(args: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(args);
    command
}

#[derive(Clone, Default)]
pub struct Lines(Arc<Mutex<Vec<String>>>);

impl Lines {
    fn follow(source: impl Read + Send + 'static) -> Self {
        let lines = Self::default();
        let sink = lines.clone();
        std::thread::spawn(move || {
            BufReader::new(source)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| sink.0.lock().unwrap().push(line))
        });
        lines
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    /// Returns when the process has closed this output, and all of it has been read.
    pub async fn ended(&self) {
        eventually("the output to end", async || (Arc::strong_count(&self.0) == 1).then_some(()))
            .await;
    }

    pub async fn containing(&self, text: &str) -> String {
        eventually(&format!("a line with {text}"), async || {
            assert!(
                Arc::strong_count(&self.0) > 1 || self.all().iter().any(|line| line.contains(text)),
                "the process ended without {text}"
            );
            self.all().into_iter().find(|line| line.contains(text))
        })
        .await
    }
}

/// A child that is killed when the test ends, and whose log is shown if the test fails.
pub struct Process {
    child: Child,
    pub stdout: Lines,
    pub stderr: Lines,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!("{:?} is needed; make installs it: {error}", command.get_program())
        });
        let (stdout, stderr) = (
            Lines::follow(child.stdout.take().unwrap()),
            Lines::follow(child.stderr.take().unwrap()),
        );
        Self { child, stdout, stderr }
    }

    /// The line that an anteroom command logs when it is listening.
    pub async fn ready(&self) -> Value {
        serde_json::from_str(&self.stderr.containing(r#""message":"ready""#).await).unwrap()
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process to exit", async || self.child.try_wait().unwrap()).await
    }

    pub fn has_ended(&mut self) -> bool {
        self.status().is_some()
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn memory(&self, figure: &str) -> u64 {
        memory_of(self.id(), figure)
    }
}

/// A figure in bytes from a process's status, such as `VmRSS`.
pub fn memory_of(id: u32, figure: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.stderr.all();
        if std::thread::panicking() {
            eprintln!("{}", log[log.len().saturating_sub(15)..].join("\n"));
        } else {
            assert!(!log.iter().any(|line| line.contains("panicked at")), "{log:#?}");
        }
    }
}

/// `anteroom mock`, and its URL.
pub async fn mock(flags: &[&str]) -> (Process, String) {
    let listen = if flags.contains(&"--listen") { &[][..] } else { &["--listen", "127.0.0.1:0"] };
    let process = Process::start(anteroom(&["mock", "--model", "m"]).args(listen).args(flags));
    let url = format!("http://{}", process.ready().await["listen"].as_str().unwrap());
    (process, url)
}

pub fn demo() -> Process {
    let mut demo = anteroom(&["demo", "--port", "0", "--admin-port", "0", "--duration", "3m"]);
    // A demo that is killed leaves its store behind.
    Process::start(demo.env("TMPDIR", env!("CARGO_TARGET_TMPDIR")))
}

/// An address on which nothing listens.
pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// Each in turn, from below the kernel's own range: a port of that range, once let go, may be
/// given to another socket before its server has started.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id() % 100 * 100;
    (0..10_000)
        .map(|_| 20_000 + ((start + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16)
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("no port is free")
}

/// A certificate for 127.0.0.1 and its key, as files in `folder`.
pub fn certificate(folder: &std::path::Path) -> (std::path::PathBuf, std::path::PathBuf) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (folder.join("cert.pem"), folder.join("key.pem"));
    std::fs::write(&cert, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    (cert, key)
}

/// A client that uses no proxy.
pub fn direct() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Clients whose requests are plain HTTP/1.1, HTTP/1.1 that offers an upgrade, and HTTP/2.
pub fn every_protocol() -> [reqwest::Client; 3] {
    let builder = || reqwest::Client::builder().no_proxy();
    let upgrade = [(reqwest::header::UPGRADE, "h2c".parse().unwrap())].into_iter().collect();
    let http2 = builder().http2_prior_knowledge().http2_initial_stream_window_size(65_535);
    [builder(), builder().default_headers(upgrade), http2].map(|builder| builder.build().unwrap())
}

/// A client that trusts only this certificate.
pub fn trusting(cert: &std::path::Path) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_pem(&std::fs::read(cert).unwrap()).unwrap()])
}

/// A file of the repository.
pub fn repository(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

/// A file under `.rigs`, where `scripts/rig` installs outside servers.
pub fn rig(path: &str) -> std::path::PathBuf {
    repository(".rigs").join(path)
}

/// Runs a command to its end. Returns all that it printed, as an error if it failed.
pub fn finish(command: &mut Command, input: impl ToString) -> Result<String, String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // It may end without reading.
    let _ = child.stdin.take().unwrap().write_all(input.to_string().as_bytes());
    let output = child.wait_with_output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

/// The documents of a YAML text.
pub fn objects(text: &str) -> Vec<Value> {
    anteroom_config::yaml::documents(text)
        .unwrap()
        .iter()
        .map(|document| document.to_json())
        .collect()
}
