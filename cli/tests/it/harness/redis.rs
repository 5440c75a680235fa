//! Redis and Valkey servers, and gateways that share one.

use std::process::Command;

use futures_util::future::join_all;

use super::*;

pub struct Redis {
    pub process: Process,
    pub port: String,
    command: Command,
    _folder: tempfile::TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::with("redis-server".as_ref(), "", &[]).await
    }

    /// `PORT` in the settings stands for its port.
    pub async fn with(program: &std::path::Path, settings: &str, flags: &[&str]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
        let settings =
            format!("bind 127.0.0.1\nport PORT\nsave \"\"\n{settings}\n").replace("PORT", &port);
        let settings = if flags.contains(&"--sentinel") {
            settings.replace("save \"\"\n", "")
        } else {
            settings
        };
        std::fs::write(folder.path().join("server.conf"), settings).unwrap();
        let mut command = Command::new(program);
        command.arg(folder.path().join("server.conf")).args(flags).current_dir(&folder);
        let redis = Self { process: Process::start(&mut command), port, command, _folder: folder };
        redis.listening().await;
        redis
    }

    async fn listening(&self) {
        eventually("Redis to listen", async || {
            std::net::TcpStream::connect(format!("127.0.0.1:{}", self.port)).ok()
        })
        .await;
    }

    pub async fn restart(&mut self) {
        self.process.exit().await;
        self.process = Process::start(&mut self.command);
        self.listening().await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn cli(&self, command: &str) -> String {
        let output = Command::new("redis-cli")
            .args(["-p", &self.port])
            .args(command.split(' '))
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub async fn has_no_leases(&self) {
        eventually("every lease to be gone", async || {
            self.cli("keys *:leases").is_empty().then_some(())
        })
        .await;
    }
}

/// A patch for a gateway that shares through `redis`. A busy test machine needs a long timeout.
pub fn sharing(redis: Value) -> Value {
    json!({"threads": 1, "redis": merged(json!({"timeout": "5s"}), redis)})
}

/// Three gateways that have all heard of each other.
pub async fn three(config: &Value) -> Vec<Gateway> {
    let gateways = join_all((0..3).map(|_| Gateway::start(config))).await;
    joined(&gateways).await;
    gateways
}

pub async fn joined(gateways: &[Gateway]) {
    for gateway in gateways {
        gateway.reaches("redis_fallback", &[], 0.0).await;
        gateway.reaches("replicas", &[], gateways.len() as f64).await;
    }
}
