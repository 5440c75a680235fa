use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anteroom_config::{Host, Span};
use anteroom_gateway::{Addresses, Launch};
use anteroom_loadtest::engine::{EngineSpec, Profile};
use anteroom_loadtest::http_load::{self, Caller, Target};
use anteroom_loadtest::mock;
use anteroom_loadtest::report::{Report, Run};
use anteroom_loadtest::retry::Retry;
use anteroom_loadtest::score::Scorer;
use anteroom_loadtest::traffic::{Client, Kind, Schedule, Timing};
use serde_json::json;
use tokio::net::TcpListener;

const MODEL: &str = "demo";
const ENGINES: usize = 2;
/// Slower than the default engine, so that the traffic is light work for a laptop.
const SLOWDOWN: f64 = 2.0;
const ROUND: f64 = 60.0;
/// Each tenant's class, its load as a fraction of capacity, and when in each round it sends.
const TENANTS: [(&str, &str, f64, std::ops::Range<f64>); 4] = [
    ("chat", "interactive", 0.1, 0.0..ROUND),
    ("search", "standard", 0.05, 0.0..ROUND),
    ("backfill", "batch", 3.0, 10.0..40.0),
    ("launch", "interactive", 0.35, 25.0..35.0),
];
/// Batch replies are longer than the others by this many tokens.
const BATCH_EXTRA: u32 = 300;
/// The rows of the job that `backfill` gives to the Batch API.
const JOB_ROWS: usize = 20;

/// Run a gateway, simulated engines and mixed traffic on loopback
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anteroom demo --duration 2m")]
pub struct Args {
    /// The port for clients; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The port for the dashboard and metrics
    #[arg(long, default_value_t = 9090)]
    admin_port: u16,
    /// Stop by itself after this long
    #[arg(long, value_name = "TIME", default_value = "1h")]
    duration: Span,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    crate::log::start(tracing::Level::WARN);
    let runtime = tokio::runtime::Runtime::new()?;
    let profile = EngineSpec::shipped()[0].profile()?.slowed(SLOWDOWN);
    let mut backends = Vec::new();
    for _ in 0..ENGINES {
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        backends.push(format!("http://{}", listener.local_addr()?));
        let options = mock::Options::new(MODEL, profile.clone());
        runtime.spawn(mock::serve(listener, options, std::future::pending()));
    }
    let roles = TENANTS.iter().map(|role| (role.0, role.1)).chain([("you", "interactive")]);
    let (keys, tenants): (Vec<_>, Vec<_>) = roles
        .map(|(name, class)| {
            let (key, digest) = crate::key::generate();
            let limits = (name == "you").then(|| json!({"requests_per_minute": 20, "tokens_per_minute": 20_000}));
            let budgets = json!([{"period": "day", "tokens": if name == "you" { 50_000 } else { 500_000_000 }}]);
            (key, json!({"name": name, "class": class, "limits": limits, "budgets": budgets, "keys": [{"name": "demo", "sha256": digest}]}))
        })
        .unzip();
    let folder = tempfile::tempdir()?;
    let scratch = Some(folder.path().to_owned());
    let document = json!({
        "listen": SocketAddr::from(([127, 0, 0, 1], args.port)),
        "admin": {"listen": SocketAddr::from(([127, 0, 0, 1], args.admin_port))},
        "access_log": false,
        "drain_timeout": "1s",
        "classes": [
            {"name": "interactive", "queue_timeout": "2s"},
            {"name": "standard", "queue_timeout": "10s"},
            {"name": "batch", "queue_timeout": "20s", "min_share": 0.05, "best_effort": true},
        ],
        "pools": [{"name": MODEL, "backends": backends, "objectives": {"ttft": "3s", "inter_token": "50ms"}}],
        "store": {"path": folder.path().join("demo.db")},
        "models": [{"name": MODEL, "price": {"input": 0.20, "cached_input": 0.02, "output": 0.60}}],
        "tenants": tenants,
    });
    let config = anteroom_config::parse(&document.to_string(), Path::new("demo"), &Host)?;
    let handle = runtime.handle().clone();
    let on_ready = move |addresses| {
        handle.spawn(async move {
            let played =
                tokio::time::timeout(args.duration.0, play(addresses, keys, profile)).await;
            drop(folder);
            std::process::exit(played.map_or(0, |result| result.is_err().into()));
        });
    };
    let served =
        anteroom_gateway::serve(Launch { config, path: None, upgrade: false, scratch }, on_ready);
    served.map_err(|error| {
        error.context("the demo cannot start; --port and --admin-port choose other ports")
    })
}

async fn play(addresses: Addresses, keys: Vec<String>, profile: Profile) -> anyhow::Result<()> {
    let (url, key) = (format!("http://{}", addresses.listen), &keys[TENANTS.len()]);
    let admin = addresses.admin.map(|address| format!("http://{address}")).unwrap_or_default();
    crate::say(format!(
        "Anteroom stands in front of {ENGINES} simulated engines. Each minute, from second 10 to 40, a batch\n\
         tenant floods them with three times their capacity. From second 25 to 35 interactive traffic\n\
         surges, and batch requests are paused to make room. Ctrl-C stops it.\n\n\
         Dashboard  {admin}/\nYour key   {key}\nUsage      anteroom usage --url {admin}\n\n\
         curl -N {url}/v1/chat/completions -H 'Authorization: Bearer {key}' \\\n  \
         -d '{{\"model\": \"{MODEL}\", \"stream\": true, \"messages\": [{{\"role\": \"user\", \"content\": \"Hello\"}}]}}'\n"
    ))?;
    let backfill = TENANTS.iter().zip(&keys).find(|(role, _)| role.1 == "batch");
    tokio::spawn(submit_job(url.clone(), backfill.map_or(key, |(_, key)| key).clone()));
    let target = Arc::new(Target {
        http: http_load::http_client()?,
        model: MODEL.to_owned(),
        callers: keys
            .into_iter()
            .map(|key| Caller { url: url.clone(), key: Some(key), class: None })
            .collect(),
        streamed: true,
        retry: Retry::default(),
        timeout: Duration::from_secs(120),
        window: 0.0..ROUND,
    });
    let (chat, mut jobs) = (Kind::Chat.generate(1), Kind::Chat.generate(2));
    jobs.rows.iter_mut().for_each(|row| row.output += BATCH_EXTRA);
    tokio::spawn(announce_preemptions(admin));
    let clients = TENANTS.map(|(name, class, ..)| Client {
        class: Some(class.to_owned()),
        ..Client::new(name, 1.0)
    });
    let scorer =
        Scorer { ttft: 3.0, inter_token: 0.05, profile, servers: ENGINES, window: 0.0..ROUND };
    for round in 1.. {
        let schedule = TENANTS.into_iter().enumerate().fold(
            Schedule::new(round),
            |schedule, (client, (_, class, load, when))| {
                let shares: [f64; TENANTS.len()] =
                    std::array::from_fn(|other| u8::from(other == client).into());
                let trace = if class == "batch" { &jobs } else { &chat };
                let capacity = trace.capacity(&scorer.profile) * ENGINES as f64;
                schedule.add(trace, Timing::Poisson(load * capacity), when, &shares)
            },
        );
        let (planned, target, clients, scorer) =
            (schedule.build(), target.clone(), clients.clone(), scorer.clone());
        tokio::spawn(async move {
            let records = http_load::replay(target, &planned, |_| {}).await;
            let run = Run::new(format!("minute {round}"), &scorer, &clients, &planned, &records);
            crate::say(Report::new(String::new(), true, &scorer, vec![run]).table() + "\n")
        });
        tokio::time::sleep(Duration::from_secs_f64(ROUND)).await;
    }
    Ok(())
}

/// Uploads a small file and makes a batch of it, so that the dashboard has one to show.
async fn submit_job(url: String, key: String) -> anyhow::Result<()> {
    let (http, endpoint) = (http_load::http_client()?, "/v1/chat/completions");
    let rows = Vec::from_iter((0..JOB_ROWS).map(|row| {
        let messages = json!([{"role": "user", "content": format!("Summarise report {row}.")}]);
        let body = json!({"model": MODEL, "messages": messages, "max_tokens": 40});
        json!({"custom_id": row.to_string(), "method": "POST", "url": endpoint, "body": body})
            .to_string()
    }));
    let part = "--cut\r\ncontent-disposition: form-data; name=";
    let form = format!(
        "{part}\"purpose\"\r\n\r\nbatch\r\n{part}\"file\"; filename=\"demo.jsonl\"\r\n\r\n{}\r\n--cut--\r\n",
        rows.join("\n")
    );
    let post = |path: &str| http.post(format!("{url}{path}")).bearer_auth(&key);
    let upload = post("/v1/files").header("content-type", "multipart/form-data; boundary=cut");
    let file: serde_json::Value = upload.body(form).send().await?.json().await?;
    let batch =
        json!({"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"});
    post("/v1/batches").json(&batch).send().await?.error_for_status()?;
    Ok(())
}

/// Says whenever the gateway's signals show that more batch requests have given way.
async fn announce_preemptions(admin: String) -> anyhow::Result<()> {
    let (http, mut announced) = (http_load::http_client()?, 0);
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    for second in 0.. {
        seconds.tick().await;
        let preemptions = http_load::preemptions(&http, &admin).await?;
        let more = preemptions - std::mem::replace(&mut announced, preemptions);
        if more > 0 {
            let second = second % ROUND as u64;
            crate::say(format!(
                "Second {second}: paused {more} of the batch requests to make room."
            ))?;
        }
    }
    Ok(())
}
