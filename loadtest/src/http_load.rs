//! Replays traffic against an OpenAI-style server, open-loop: each request starts at its
//! scheduled time whatever became of the others.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{Seconds, Signals};
use anyhow::Context;
use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::WORDS;
use crate::retry::Retry;
use crate::score::{Outcome, Record};
use crate::traffic::{BLOCK_TOKENS, Planned};

/// The most requests under way at once. Further ones are counted as failed, not delayed.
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
    /// The measured part of a run.
    pub window: Range<Seconds>,
}

pub fn http_client() -> anyhow::Result<reqwest::Client> {
    // Engines close idle connections after 5 s.
    Ok(reqwest::Client::builder().pool_idle_timeout(Duration::from_secs(3)).build()?)
}

/// How many legs the gateway with this admin URL has cut, which its clients cannot see.
pub async fn preemptions(http: &reqwest::Client, admin: &str) -> anyhow::Result<u64> {
    let signals: Signals = http.get(format!("{admin}/signals")).send().await?.json().await?;
    let classes = signals.pools.iter().flat_map(|pool| &pool.classes);
    Ok(classes.map(|class| class.totals.preemptions).sum())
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
    let too_many = Record {
        outcome: Outcome::Failed("too many open requests".to_owned()),
        ..Record::default()
    };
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

/// The prompt's text, block by block.
fn prompt_blocks(planned: &Planned) -> impl Iterator<Item = String> {
    let starts = (0..planned.prompt).step_by(BLOCK_TOKENS as usize);
    planned.chain().into_iter().zip(starts).map(|(hash, start)| {
        let mut random = SmallRng::seed_from_u64(hash);
        let tokens = BLOCK_TOKENS.min(planned.prompt - start);
        (0..tokens).filter_map(|_| WORDS.choose(&mut random).copied()).collect()
    })
}

impl Target {
    /// The request's path and body.
    fn call(&self, planned: &Planned) -> (&'static str, Value) {
        if planned.is_embedding() {
            let input: Vec<String> = prompt_blocks(planned).collect();
            return ("/v1/embeddings", json!({"model": self.model, "input": input}));
        }
        let mut body = json!({
            "model": self.model,
            "messages": [{"role": "user", "content": prompt_blocks(planned).collect::<String>()}],
            "max_tokens": planned.output,
            "ignore_eos": true,
            "stream": self.streamed,
        });
        if self.streamed {
            body["stream_options"] = json!({"include_usage": true});
        }
        ("/v1/chat/completions", body)
    }

    async fn run(&self, start: Instant, planned: &Planned, record: &mut Record) {
        let (path, body) = self.call(planned);
        loop {
            record.sent = start.elapsed().as_secs_f64();
            let request =
                self.callers[planned.client].request(&self.http, reqwest::Method::POST, path);
            let reply =
                request.header("x-stainless-retry-count", record.retries).json(&body).send().await;
            let (outcome, should_retry, told) = match reply {
                Ok(reply) if !reply.status().is_success() => read_error(reply).await,
                Ok(reply) if body["stream"] == true => {
                    (self.read_stream(start, reply, record).await, false, None)
                }
                Ok(reply) => (read_whole(reply, record).await, false, None),
                Err(_) => (Outcome::Failed("connection".to_owned()), true, None),
            };
            let Some(delay) = self.retry.delay(record.retries, should_retry, told, rand::random())
            else {
                (record.outcome, record.ended) = (outcome, Some(start.elapsed().as_secs_f64()));
                return;
            };
            record.outcome = outcome;
            tokio::time::sleep(Duration::from_secs_f64(delay)).await;
            record.retries += 1;
            record.outcome = Outcome::Unfinished;
        }
    }

    async fn read_stream(
        &self,
        start: Instant,
        reply: reqwest::Response,
        record: &mut Record,
    ) -> Outcome {
        let (mut events, mut chunks) = (reply.bytes_stream().eventsource(), 0u32);
        while let Some(event) = events.next().await {
            let Ok(event) = event else { return Outcome::Failed("broken reply".to_owned()) };
            let Ok(chunk) = serde_json::from_str::<Value>(&event.data) else { continue };
            let choice = &chunk["choices"][0];
            if !chunk["error"].is_null() {
                return Outcome::Failed("error event".to_owned());
            } else if choice["finish_reason"] == "abort" {
                return Outcome::Failed("aborted".to_owned());
            }
            let has_text =
                |name: &&str| choice["delta"][name].as_str().is_some_and(|text| !text.is_empty());
            if ["content", "reasoning", "reasoning_content"].iter().any(has_text) {
                chunks = chunks.saturating_add(1);
                record.progress(start.elapsed().as_secs_f64(), chunks, &self.window);
            }
            count_usage(&chunk, record);
        }
        // Progress was counted in chunks, and the usage has now said how many tokens they held.
        let tokens = |chunk: u32| {
            (u64::from(chunk) * u64::from(record.tokens) / u64::from(chunks.max(1))) as u32
        };
        let Range { start: from, end: to } = record.tokens_in_window;
        record.tokens_in_window = tokens(from)..tokens(to);
        if chunks == 1 && record.tokens > 1 {
            record.first_token = None;
        }
        Outcome::Served
    }
}

async fn read_whole(reply: reqwest::Response, record: &mut Record) -> Outcome {
    let Ok(whole) = reply.json().await else { return Outcome::Failed("broken reply".to_owned()) };
    count_usage(&whole, record);
    Outcome::Served
}

fn count_usage(reply: &Value, record: &mut Record) {
    let count = |at| reply.pointer(at)?.as_u64().map(|count| count as u32);
    record.tokens = count("/usage/completion_tokens").unwrap_or(record.tokens);
    record.cached = count("/usage/prompt_tokens_details/cached_tokens").unwrap_or(record.cached);
}

/// Returns an error reply's outcome, whether an SDK would retry it, and the wait that it asks for.
async fn read_error(reply: reqwest::Response) -> (Outcome, bool, Option<Seconds>) {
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
    let outcome = if matches!(status, 408 | 429 | 503) {
        Outcome::Refused(code)
    } else {
        Outcome::Failed(code)
    };
    (outcome, should_retry, told)
}
