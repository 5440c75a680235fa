//! A client of the Files and Batch API, and the runs that tests make small and benchmarks at full size.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use reqwest::RequestBuilder;

use super::*;

/// A JSONL file with the ids `0`, `1` and so on.
pub fn jsonl(url: &str, bodies: impl IntoIterator<Item = Value>) -> String {
    let line = |(id, body): (usize, Value)| {
        json!({"custom_id": id.to_string(), "method": "POST", "url": url, "body": body}).to_string()
            + "\n"
    };
    bodies.into_iter().enumerate().map(line).collect()
}

/// A chat whose prompt shares no prefix with another's. The mock counts four bytes a token.
pub fn numbered_chat(number: usize, prompt: usize, output: usize) -> Value {
    let content = format!("{number:08}{}", " the".repeat(prompt - 2));
    json!({"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": output})
}

impl Gateway {
    /// The file comes before its purpose, as some SDKs send it.
    pub fn upload(&self, key: &str, purpose: &str, file: &str) -> RequestBuilder {
        let part = "--cut\r\ncontent-disposition: form-data; name=";
        let form = format!(
            "{part}\"file\"; filename=\"in.jsonl\"\r\n\r\n{file}\r\n{part}\"purpose\"\r\n\r\n{purpose}\r\n--cut--\r\n"
        );
        let request = direct().post(format!("http://{}/v1/files", self.address));
        let request = request.header("content-type", "multipart/form-data; boundary=cut");
        request.bearer_auth(format!("sk-{key}")).body(form)
    }

    pub fn create_batch(&self, key: &str, url: &str, file_id: &Value) -> RequestBuilder {
        let batch = json!({"input_file_id": file_id, "endpoint": url, "completion_window": "24h"});
        self.post(key, "/v1/batches", &batch)
    }

    /// Uploads a file, makes a batch of it, and returns the batch's path.
    pub async fn submit(&self, key: &str, url: &str, file: &str) -> String {
        let file = json_of(self.upload(key, "batch", file)).await;
        let batch = json_of(self.create_batch(key, url, &file["id"])).await;
        format!("/v1/batches/{}", batch["id"].as_str().unwrap())
    }

    pub async fn batch_when(&self, key: &str, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(path, async || Some(json_of(self.look(key, path)).await).filter(&holds)).await
    }

    /// Waits for the batch to have this status. Returns the lines of its output file and of its error file.
    pub async fn results(&self, key: &str, path: &str, status: &str) -> [Vec<Value>; 2] {
        let batch = self.batch_when(key, path, |batch| batch["status"] == status).await;
        let lines = async |field: &str| {
            let Some(id) = batch[field].as_str() else { return Vec::new() };
            let reply = self.look(key, &format!("/v1/files/{id}/content")).send().await.unwrap();
            reply.text().await.unwrap().lines().map(|line| line.parse().unwrap()).collect()
        };
        let files: [Vec<Value>; 2] = [lines("output_file_id").await, lines("error_file_id").await];
        let ids = BTreeSet::from_iter(files.iter().flatten().map(|it| it["custom_id"].as_str()));
        let counts =
            json!({"total": ids.len(), "completed": files[0].len(), "failed": files[1].len()});
        assert_eq!(
            (&batch["request_counts"], ids.len()),
            (&counts, files[0].len() + files[1].len())
        );
        files
    }

    pub async fn stop(mut self) -> Lines {
        self.process.signal("TERM");
        self.process.stderr.containing("exiting").await;
        assert!(self.process.exit().await.success());
        self.process.stdout.ended().await;
        self.process.stdout.clone()
    }
}

/// Runs a batch of `rows` rows of about `bytes` each. On the way a random gateway is killed and replaced `kills`
/// times, and PostgreSQL is restarted once. Checks that each row has one result and one charge, and returns the
/// most that any gateway's memory grew.
pub async fn batch_under_kills(
    mut database: Database,
    rows: usize,
    bytes: usize,
    kills: u64,
) -> u64 {
    let backend = Backend::start().await;
    let settings = database.config(&backend.url, json!({"access_log": false}));
    backend.automate(async |call| {
        pause(rand::random_range(0..50)).await;
        call.ok();
    });
    let start = async || {
        let gateway = Gateway::start(&settings).await;
        (gateway.process.memory("VmRSS"), gateway)
    };
    let growth = |(before, gateway): &(u64, Gateway)| gateway.process.memory("VmHWM") - before;
    let count = if database.is_postgres() { 3 } else { 1 };
    let mut gateways = join_all((0..count).map(|_| start())).await;
    let file = jsonl(CHAT, (0..rows).map(|row| numbered_chat(row, bytes / 4 - 33, 16)));
    let path = gateways[0].1.submit("a", CHAT, &file).await;
    let reaches = async |gateway: &Gateway, rows: u64| {
        within(10 * PATIENCE, "the batch to go on", async || {
            let batch: Value = gateway.look("a", &path).send().await.unwrap().json().await.unwrap();
            (batch["request_counts"]["completed"].as_u64()? >= rows).then_some(())
        })
        .await
    };
    let mut most = 0;
    for kill in 0..kills {
        let (victim, part) = (rand::random_range(0..count), rows as u64 / (kills + 1));
        reaches(&gateways[victim].1, kill * part + rand::random_range(0..part)).await;
        most = most.max(growth(&gateways.remove(victim)));
        gateways.push(start().await);
        if kill == kills / 2 && database.is_postgres() {
            database.stop().await;
            database.start().await;
        }
    }
    let gateway = &gateways[0].1;
    reaches(gateway, rows as u64).await;
    assert_eq!(gateway.results("a", &path, "completed").await.map(|it| it.len()), [rows, 0]);
    assert_eq!(gateway.stored_usage().await, usage_of(rows as u64));
    gateways.iter().map(growth).fold(most, u64::max)
}

/// Sends streams of two classes to a small engine for at least `time`, beside a batch, and drops a third of them
/// part way. Stops the gateway, and checks that its store equals its access log. Returns that usage, and how
/// many preemptions and disconnects there were.
pub async fn usage_after_churn(database: Database, time: Duration) -> ([u64; 3], u64, u64) {
    let (_engine, url) = mock(&["--step-ms", "5"]).await;
    let tenant = |name, class| json!({"name": name, "class": class, "keys": [key(name)]});
    let tenants = [tenant("a", "batch"), tenant("b", "interactive")];
    let patch = json!({"tenants": tenants, "pools": {"max_concurrency_per_backend": 4}});
    let settings = database.config(&url, patch);
    let (gateway, began) = (Gateway::start(&settings).await, Instant::now());
    gateway.submit("a", CHAT, &jsonl(CHAT, (0..5000).map(|row| numbered_chat(row, 20, 40)))).await;
    let has_churned = async || {
        let closed = gateway.metric("requests_total", &[("outcome", "client_closed")]).await;
        closed > 0.0 && gateway.metric("preemptions_total", &[]).await > 0.0
    };
    let client = async |(key, output, gap)| {
        while began.elapsed() < time || !has_churned().await {
            assert!(began.elapsed() < time + PATIENCE, "nothing was preempted");
            pause(rand::random_range(0..gap)).await;
            let body = merged(
                numbered_chat(rand::random_range(0..50), 100, output),
                json!({"stream": true}),
            );
            let answer =
                async { gateway.post(key, CHAT, &body).send().await.unwrap().bytes().await };
            let patience = if rand::random_ratio(1, 3) { rand::random_range(0..200) } else { 5000 };
            let _ = tokio::time::timeout(Duration::from_millis(patience), answer).await;
        }
    };
    join_all([("a", 150, 50), ("b", 20, 1500)].repeat(4).into_iter().map(client)).await;
    let lines =
        Vec::from_iter(gateway.stop().await.all().iter().map(|it| it.parse::<Value>().unwrap()));
    let sum = |name: &str| lines.iter().filter_map(|line| line[name].as_u64()).sum::<u64>();
    // With no backend, so that the batch does not go on.
    let reader = Gateway::start(&merged(settings, json!({"pools": {"drain": [url]}}))).await;
    let stored = reader.stored_usage().await;
    assert_eq!(stored[1..], [sum("prompt_tokens"), sum("output_tokens")]);
    let closed = lines.iter().filter(|line| line["outcome"] == "client_closed").count();
    (stored, sum("preemptions"), closed as u64)
}
