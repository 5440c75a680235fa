//! A store for gateways: a SQLite file, or a PostgreSQL server.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};

use super::*;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Database {
    /// `None` for SQLite, and while PostgreSQL is stopped.
    server: Option<Process>,
    port: Option<u16>,
    folder: tempfile::TempDir,
}

impl Database {
    pub fn sqlite() -> Self {
        Self { server: None, port: None, folder: tempfile::tempdir().unwrap() }
    }

    pub async fn postgres() -> Self {
        let mut this = Self::sqlite();
        this.port = Some(free_port());
        if is_root() {
            std::os::unix::fs::chown(&this.folder, Some(NOBODY), None).unwrap();
        }
        let mut create = this.program("initdb");
        create.args([
            "--no-sync",
            "--auth=trust",
            "--username=anteroom",
            "--no-locale",
            "-EUTF8",
            "data",
        ]);
        tokio::task::spawn_blocking(move || finish(&mut create, "")).await.unwrap().unwrap();
        std::fs::write(this.folder.path().join("url"), this.url()).unwrap();
        this.start().await;
        this
    }

    /// Debian keeps the server's programs off the path.
    fn program(&self, name: &str) -> Command {
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
        let paths = versions.map(|version| version.unwrap().path().join("bin").join(name));
        let mut command =
            Command::new(paths.filter(|path| path.exists()).max().unwrap_or(name.into()));
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.folder);
        command
    }

    pub async fn start(&mut self) {
        let port = self.port.unwrap().to_string();
        let flags = ["-D", "data", "-h", "127.0.0.1", "-p", &port, "-k", ""];
        let server = Process::start(self.program("postgres").args(flags));
        server.stderr.containing("ready to accept connections").await;
        self.server = Some(server);
    }

    /// As in a crash: the next start recovers from the log.
    pub async fn stop(&mut self) {
        let mut server = self.server.take().unwrap();
        server.signal("QUIT");
        server.exit().await;
    }

    pub fn is_postgres(&self) -> bool {
        self.port.is_some()
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("anteroom.db")
    }

    fn url(&self) -> String {
        match self.port {
            Some(port) => format!("postgres://anteroom@127.0.0.1:{port}/postgres"),
            None => format!("sqlite:{}", self.file().display()),
        }
    }

    /// A gateway's configuration with this store, and the admin token `sesame`.
    pub fn config(&self, backend: &str, patch: Value) -> Value {
        let store = match self.port {
            Some(_) => json!({"url": {"file": self.folder.path().join("url")}}),
            None => json!({"path": self.file()}),
        };
        let own = json!({"store": store, "threads": 1, "admin": {"token": {"env": "ADMIN"}}});
        config(backend, merged(own, patch))
    }

    /// Runs statements. The connection that it returns holds any transaction that they have begun.
    pub async fn run(&self, statements: &str) -> AnyConnection {
        sqlx::any::install_default_drivers();
        let mut connection = AnyConnection::connect(&self.url()).await.unwrap();
        connection.execute(AssertSqlSafe(statements)).await.unwrap();
        connection
    }
}

fn is_root() -> bool {
    std::fs::metadata("/proc/self").unwrap().uid() == 0
}

impl Drop for Database {
    /// A server that is killed would leave its shared memory behind.
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            server.signal("QUIT");
            let _ = server.child.wait();
        }
    }
}

impl Gateway {
    pub fn as_admin(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.admin)).bearer_auth("sesame")
    }

    pub async fn admin_json(&self, path: &str) -> Value {
        json_of(self.as_admin(reqwest::Method::GET, path)).await
    }

    /// Issues a key with these fields, and returns its secret without the `sk-`.
    pub async fn issue(&self, fields: Value) -> String {
        let issued = json_of(self.as_admin(reqwest::Method::POST, "/keys").json(&fields)).await;
        issued["key"].as_str().unwrap()["sk-".len()..].to_owned()
    }

    /// Runs an `anteroom` command that talks to its admin port.
    pub fn command(&self, words: &str) -> Result<String, String> {
        let mut command = anteroom(&words.split(' ').collect::<Vec<_>>());
        command.args(["--url", &format!("http://{}", self.admin)]);
        finish(command.env("ANTEROOM_ADMIN_TOKEN", "sesame"), "")
    }

    /// The requests, input tokens and output tokens in the store.
    pub async fn stored_usage(&self) -> [u64; 3] {
        let total = self.admin_json("/usage?from=2020-01").await["total"].take();
        ["requests", "input_tokens", "output_tokens"].map(|name| total[name].as_u64().unwrap())
    }

    /// A GET to the client port.
    pub fn look(&self, key: &str, path: &str) -> reqwest::RequestBuilder {
        self.http.get(format!("http://{}{path}", self.address)).bearer_auth(format!("sk-{key}"))
    }

    pub async fn has_stored(&self, usage: [u64; 3]) {
        let what = format!("the store to hold {usage:?}");
        eventually(&what, async || (self.stored_usage().await == usage).then_some(())).await;
    }
}

/// The body of a reply that must be a success.
pub async fn json_of(request: reqwest::RequestBuilder) -> Value {
    let reply = request.send().await.unwrap();
    let (status, text) = (reply.status(), reply.text().await.unwrap());
    assert!(status.is_success(), "{status}: {text}");
    text.parse().unwrap()
}

/// The URL of a backend that answers every call at once, with 37 tokens in and 16 out.
pub async fn answering() -> String {
    let backend = Backend::start().await;
    let url = backend.url.clone();
    backend.automate(async |call| call.ok());
    url
}

/// What so many calls to that backend come to.
pub fn usage_of(calls: u64) -> [u64; 3] {
    [calls, 37 * calls, 16 * calls]
}
