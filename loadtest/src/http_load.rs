//! Replays traffic against an OpenAI-style server, open-loop: each request starts at its
//! scheduled time whatever became of the others.

use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::Seconds;
use anyhow::Context;
use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::retry::Retry;
use crate::score::{Fate, Record};
use crate::traffic::{BLOCK_TOKENS, Planned};

/// Each is four bytes, and one token under common tokenizers.
const WORDS: [&str; 32] = [
    " the", " and", " for", " are", " but", " not", " you", " all", " any", " can", " had", " her",
    " was", " one", " our", " out", " day", " get", " has", " him", " his", " how", " man", " new",
    " now", " old", " see", " two", " way", " who", " its", " use",
];
/// Requests under way at once. Further ones are counted as failed, not delayed.
const MAX_OPEN: usize = 50_000;

/// Where one client sends, and as whom.
#[derive(Clone)]
pub struct Caller {
    pub url: String,
    pub key: Option<String>,
    pub class: Option<String>,
}

pub struct Target {
    pub http: reqwest::Client,
    pub model: String,
    /// By client.
    pub callers: Vec<Caller>,
    pub streamed: bool,
    pub retry: Retry,
    /// How long one request may take, retries included.
    pub timeout: Duration,
}

pub fn http_client() -> anyhow::Result<reqwest::Client> {
    // Engines close idle connections after 5 s.
    Ok(reqwest::Client::builder().pool_idle_timeout(Duration::from_secs(3)).build()?)
}

impl Caller {
    fn request(
        &self,
        http: &reqwest::Client,
        method: reqwest::Method,
        path: &str,
    ) -> reqwest::RequestBuilder {
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        let request =
            self.key.iter().fold(http.request(method, format!("{base}{path}")), |request, key| {
                request.bearer_auth(key)
            });
        self.class.iter().fold(request, |request, class| request.header("x-anteroom-class", class))
    }

    /// The first model that the server lists.
    pub async fn first_model(&self, http: &reqwest::Client) -> anyhow::Result<String> {
        let reply = self
            .request(http, reqwest::Method::GET, "/v1/models")
            .timeout(Duration::from_secs(10))
            .send()
            .await?;
        let list: Value = reply.error_for_status()?.json().await?;
        list["data"][0]["id"].as_str().map(str::to_owned).context("it lists no model")
    }
}

/// Returns a record for each planned request. `sent` is called as each one starts.
pub async fn replay(
    target: Arc<Target>,
    planned: &[Planned],
    sent: impl Fn(&Planned),
) -> Vec<Record> {
    let start = Instant::now();
    let too_many =
        Record { fate: Fate::Failed("too many open requests".to_owned()), ..Record::default() };
    let (mut records, mut tasks) = (vec![too_many; planned.len()], JoinSet::new());
    for (index, request) in planned.iter().enumerate() {
        tokio::time::sleep_until(start + Duration::from_secs_f64(request.at)).await;
        while let Some(Ok((index, record))) = tasks.try_join_next() {
            records[index] = record;
        }
        sent(request);
        if tasks.len() < MAX_OPEN {
            let (target, request) = (target.clone(), request.clone());
            tasks.spawn(async move {
                let mut record = Record::default();
                let _ =
                    tokio::time::timeout(target.timeout, target.run(start, &request, &mut record))
                        .await;
                (index, record)
            });
        }
    }
    for (index, record) in tasks.join_all().await {
        records[index] = record;
    }
    records
}

fn prompt_text(planned: &Planned) -> String {
    let blocks = planned.chain().into_iter().flat_map(|hash| {
        let mut random = SmallRng::seed_from_u64(hash);
        (0..BLOCK_TOKENS).filter_map(move |_| WORDS.choose(&mut random).copied())
    });
    blocks.take(planned.prompt as usize).collect()
}

impl Target {
    async fn run(&self, start: Instant, planned: &Planned, record: &mut Record) {
        let mut body = json!({
            "model": self.model,
            "messages": [{"role": "user", "content": prompt_text(planned)}],
            "max_tokens": planned.output,
            "ignore_eos": true,
            "stream": self.streamed,
        });
        if self.streamed {
            body["stream_options"] = json!({"include_usage": true});
        }
        loop {
            record.sent = start.elapsed().as_secs_f64();
            let request = self.callers[planned.client].request(
                &self.http,
                reqwest::Method::POST,
                "/v1/chat/completions",
            );
            let reply =
                request.header("x-stainless-retry-count", record.retries).json(&body).send().await;
            let (fate, should_retry, told) = match reply {
                Ok(reply) if reply.status().is_success() => {
                    (self.read(start, reply, record).await, false, None)
                }
                Ok(reply) => explain(reply).await,
                Err(_) => (Fate::Failed("connection".to_owned()), true, None),
            };
            let Some(delay) = self.retry.delay(record.retries, should_retry, told, rand::random())
            else {
                (record.fate, record.ended) = (fate, Some(start.elapsed().as_secs_f64()));
                return;
            };
            record.fate = fate;
            tokio::time::sleep(Duration::from_secs_f64(delay)).await;
            record.retries += 1;
            record.fate = Fate::Unfinished;
        }
    }

    async fn read(&self, start: Instant, reply: reqwest::Response, record: &mut Record) -> Fate {
        let broken = || Fate::Failed("broken reply".to_owned());
        if !self.streamed {
            return reply.json().await.map_or(broken(), |whole| {
                count_usage(&whole, record);
                Fate::Served
            });
        }
        let mut events = reply.bytes_stream().eventsource();
        while let Some(event) = events.next().await {
            let Ok(event) = event else { return broken() };
            let Ok(chunk) = serde_json::from_str::<Value>(&event.data) else { continue };
            if !chunk["error"].is_null() {
                return Fate::Failed("error event".to_owned());
            }
            let delta = &chunk["choices"][0]["delta"];
            if ["content", "reasoning", "reasoning_content"]
                .iter()
                .any(|name| delta[name].as_str().is_some_and(|text| !text.is_empty()))
            {
                record.first_token.get_or_insert(start.elapsed().as_secs_f64());
                record.tokens = record.tokens.saturating_add(1);
            }
            count_usage(&chunk, record);
        }
        Fate::Served
    }
}

fn count_usage(reply: &Value, record: &mut Record) {
    let count = |at| reply.pointer(at)?.as_u64().map(|count| count as u32);
    record.tokens = count("/usage/completion_tokens").unwrap_or(record.tokens);
    record.cached = count("/usage/prompt_tokens_details/cached_tokens").unwrap_or(record.cached);
}

/// An error reply's meaning, whether an SDK would retry it, and the wait that it asks for.
async fn explain(reply: reqwest::Response) -> (Fate, bool, Option<Seconds>) {
    let status = reply.status().as_u16();
    let header = |name| reply.headers().get(name)?.to_str().ok();
    let number = |name| header(name)?.parse::<f64>().ok();
    let told = number("retry-after-ms").map(|millis| millis / 1000.0).or(number("retry-after"));
    let should_retry = header("x-should-retry").and_then(|flag| flag.parse().ok());
    let should_retry = should_retry.unwrap_or(matches!(status, 408 | 409 | 429 | 500..));
    let body: Value = reply.json().await.unwrap_or_default();
    let code = body["error"]["code"]
        .as_str()
        .map_or(status.to_string(), |code| code.chars().take(40).collect());
    let fate =
        if matches!(status, 408 | 429 | 503) { Fate::Refused(code) } else { Fate::Failed(code) };
    (fate, should_retry, told)
}
